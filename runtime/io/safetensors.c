#include "runtime/io/safetensors.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/hash.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/io/reader.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tensors are stored as they are in memory");

enum { LENGTH_BYTES = 8, MOST_HEADER_BYTES = 100000000, MOST_HEADER_VALUES = 1 << 22 };
enum { CHUNK_BYTES = 1 << 15 };
static const char metadata_key[] = "__metadata__";

typedef enum number_kind { SIGNED, UNSIGNED, IEEE_FLOAT, BRAIN_FLOAT, E4M3, E5M2 } number_kind;

typedef struct stored_dtype {
  const char *name;
  number_kind kind;
  int bytes;
} stored_dtype;

/* Starts with the rows of ap_dtype. */
static const stored_dtype dtypes[] = {
    {"F32", IEEE_FLOAT, 4}, {"BF16", BRAIN_FLOAT, 2}, {"I64", SIGNED, 8},   {"BOOL", UNSIGNED, 1},
    {"F64", IEEE_FLOAT, 8}, {"F16", IEEE_FLOAT, 2},   {"I32", SIGNED, 4},   {"I16", SIGNED, 2},
    {"I8", SIGNED, 1},      {"U64", UNSIGNED, 8},     {"U32", UNSIGNED, 4}, {"U16", UNSIGNED, 2},
    {"U8", UNSIGNED, 1},    {"F8_E4M3", E4M3, 1},     {"F8_E5M2", E5M2, 1}};

const char *ap_stored_dtype_name(ap_dtype dtype) { return dtypes[dtype].name; }

static const stored_dtype *find_dtype(const char *name) {
  for (int i = 0; i < AP_COUNT(dtypes); i++)
    if (strcmp(dtypes[i].name, name) == 0)
      return &dtypes[i];
  return NULL;
}

struct ap_tensor_file {
  const char *path;
  void *mapping;    /* NULL if the bytes are the reader's or the caller's */
  ap_reader reader; /* of what cannot be mapped */
  const char *bytes;
  int64_t size, data_start;
  json_t *header, *metadata;
  bool avoids_mapping;
  bool is_on_disk;    /* `bytes` is only the header, and the reader stays open */
  struct stat opened; /* then the file as it was at first */
};

/* An entry that no plan could use is still valid: its rank or dtype matter only if it is wanted. */
static ap_status read_entry(const ap_tensor_file *file, const char *name, json_t *entry,
                            ap_error *err, ap_stored_tensor *tensor) {
  json_t *shape = NULL;
  json_int_t begin = 0, end = 0;
  *tensor = (ap_stored_tensor){.name = name};
  if (json_unpack(entry, "{sssos[II!]}", "dtype", &tensor->dtype, "shape", &shape, "data_offsets",
                  &begin, &end) != 0 ||
      !json_is_array(shape) || begin < 0 || end < begin)
    return ap_fail(err, AP_INVALID, "'%.200s' lacks a valid dtype, shape or data_offsets", name);
  if (end > file->size - file->data_start)
    return ap_fail(err, AP_INVALID, "the file is cut short: it lacks %" PRId64 " bytes of '%.200s'",
                   (int64_t)end - ap_max(begin, file->size - file->data_start), name);
  tensor->file = file;
  tensor->offset = file->data_start + begin;
  tensor->data = file->is_on_disk ? NULL : file->bytes + tensor->offset;
  tensor->bytes = end - begin;
  tensor->rank = (int)json_array_size(shape);

  const stored_dtype *dtype = find_dtype(tensor->dtype);
  int64_t bytes = dtype ? dtype->bytes : 0;
  for (int dim = 0; dim < tensor->rank; dim++) {
    const json_t *size = json_array_get(shape, (size_t)dim);
    if (!json_is_integer(size) || json_integer_value(size) < 0 ||
        !ap_checked_mul(bytes, json_integer_value(size), &bytes))
      return ap_fail(err, AP_INVALID, "the shape of '%.200s' is not valid", name);
    if (dim < AP_COUNT(tensor->shape))
      tensor->shape[dim] = json_integer_value(size);
  }
  if (dtype && bytes != end - begin)
    return ap_fail(err, AP_INVALID, "'%.200s' has %" PRId64 " bytes, but its shape needs %" PRId64,
                   name, (int64_t)(end - begin), bytes);
  return AP_OK;
}

/* Negative if the file does not start with a length that a header can have. */
static int64_t header_bytes(const ap_tensor_file *file) {
  uint64_t length = UINT64_MAX;
  if (file->size >= LENGTH_BYTES)
    memcpy(&length, file->bytes, LENGTH_BYTES);
  return length > MOST_HEADER_BYTES ? -1 : (int64_t)length;
}

/* A parsed value takes a hundred times the bytes of its shortest text. */
static int64_t most_values_in(const char *json, int64_t length) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i++)
    count += json[i] == ',' || json[i] == '[' || json[i] == '{';
  return count;
}

static ap_status parse_header(ap_tensor_file *file, ap_error *err) {
  int64_t length = header_bytes(file);
  bool has_header = file->size > LENGTH_BYTES && file->bytes[LENGTH_BYTES] == '{';
  if (length < 0 && has_header && !file->bytes[LENGTH_BYTES - 1])
    return ap_fail(err, AP_INVALID, "the safetensors header is over the limit of 100 MB");
  if (length <= 0 || (length > file->size - LENGTH_BYTES && !has_header))
    return ap_fail(err, AP_INVALID, "expected a safetensors file, but this is %s",
                   file->size == 0 ? "empty"
                                   : "cut short, or something else, such as what torch.save() "
                                     "writes or a Git LFS pointer");
  if (length > file->size - LENGTH_BYTES)
    return ap_fail(err, AP_INVALID, "the file is cut short inside its safetensors header");
  if (most_values_in(file->bytes + LENGTH_BYTES, length) > MOST_HEADER_VALUES)
    return ap_fail(err, AP_INVALID, "the safetensors header is over the limit of %d values",
                   MOST_HEADER_VALUES);
  file->data_start = LENGTH_BYTES + length;
  json_error_t fault;
  file->header = json_loadb(file->bytes + LENGTH_BYTES, (size_t)length,
                            JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &fault);
  if (!json_is_object(file->header))
    return ap_fail(err, AP_INVALID, "the safetensors header is not valid: %s",
                   file->header ? "it is not an object" : fault.text);
  file->metadata = json_incref(json_object_get(file->header, metadata_key));
  json_object_del(file->header, metadata_key);
  return AP_OK;
}

static ap_status check_entries(const ap_tensor_file *file, ap_error *err) {
  const char *name;
  json_t *entry;
  json_object_foreach(file->header, name, entry) {
    ap_stored_tensor tensor;
    AP_TRY(read_entry(file, name, entry, err, &tensor));
  }
  return AP_OK;
}

static ap_status named(const ap_tensor_file *file, ap_status status, ap_error *err) {
  if (status != AP_OK)
    ap_error_prefix(err, "%s", file->path);
  return status;
}

static ap_status read_up_to(ap_tensor_file *file, int64_t size, ap_error *err) {
  AP_TRY(ap_reader_fill(&file->reader, size, err));
  file->bytes = file->reader.bytes.data;
  file->size = (int64_t)file->reader.bytes.length;
  return AP_OK;
}

static ap_status read_header(ap_tensor_file *file, ap_error *err) {
  AP_TRY(read_up_to(file, LENGTH_BYTES, err));
  int64_t length = header_bytes(file);
  AP_TRY(read_up_to(file, LENGTH_BYTES + (length > 0 ? length : 1), err));
  return named(file, parse_header(file, err), err);
}

static ap_status leave_on_disk(ap_tensor_file *file, ap_error *err) {
  if (fstat(file->reader.descriptor, &file->opened) != 0)
    return ap_fail(err, AP_IO, "%s: cannot read it: %s", file->path, strerror(errno));
  AP_TRY(read_header(file, err));
  file->is_on_disk = true;
  file->size = file->opened.st_size;
  return AP_OK;
}

/* A stream is read only as far as its header says, since it may have no end. */
static ap_status read_stream(ap_tensor_file *file, ap_error *err) {
  AP_TRY(read_header(file, err));
  int64_t data_bytes = 0;
  const char *name;
  json_t *entry;
  json_object_foreach(file->header, name, entry) {
    const json_t *end = json_array_get(json_object_get(entry, "data_offsets"), 1);
    data_bytes = ap_max(data_bytes, json_integer_value(end));
  }
  if (data_bytes > ap_machine_memory_bytes())
    return ap_fail(err, AP_NO_MEMORY,
                   "%s: its %" PRId64 " bytes of tensors are over the limit for a stream, which is "
                   "the available memory; give it as a file",
                   file->path, data_bytes);
  return read_up_to(file, file->data_start + data_bytes, err);
}

static ap_status load(ap_tensor_file *file, ap_error *err) {
  ap_reader *reader = &file->reader;
  if (file->size < 0) {
    AP_TRY(ap_reader_open(file->path, err, reader));
    file->path = reader->name;
    if (file->avoids_mapping && reader->file_bytes > 0)
      return leave_on_disk(file, err);
    void *mapping = reader->file_bytes > 0 ? mmap(NULL, (size_t)reader->file_bytes, PROT_READ,
                                                  MAP_PRIVATE, reader->descriptor, 0)
                                           : MAP_FAILED;
    if (mapping == MAP_FAILED)
      return read_stream(file, err);
    file->bytes = file->mapping = mapping;
    file->size = reader->file_bytes;
    ap_reader_close(reader);
  }
  return named(file, parse_header(file, err), err);
}

/* `source` has a path, and its bytes, or a size of -1 if they are still to be loaded. */
static ap_status open_file(ap_tensor_file source, ap_error *err, ap_tensor_file **out_file) {
  ap_tensor_file *file = *out_file = malloc(sizeof *file);
  if (!file)
    return ap_out_of_memory(err);
  *file = source;
  file->reader.descriptor = -1;
  ap_status status = load(file, err);
  if (status == AP_OK)
    status = named(file, check_entries(file, err), err);
  if (status != AP_OK) {
    ap_tensor_file_close(file);
    *out_file = NULL;
  }
  return status;
}

ap_status ap_tensor_file_open(const char *path, ap_error *err, ap_tensor_file **out_file) {
  return open_file((ap_tensor_file){.path = path, .size = -1}, err, out_file);
}

ap_status ap_tensor_file_open_unmapped(const char *path, ap_error *err, ap_tensor_file **out_file) {
  return open_file((ap_tensor_file){.path = path, .size = -1, .avoids_mapping = true}, err,
                   out_file);
}

ap_status ap_tensor_file_view(const void *bytes, size_t size, const char *name, ap_error *err,
                              ap_tensor_file **out_file) {
  ap_tensor_file source = {.path = name, .bytes = bytes, .size = (int64_t)size};
  return open_file(source, err, out_file);
}

void ap_tensor_file_close(ap_tensor_file *file) {
  if (!file)
    return;
  if (file->mapping)
    munmap(file->mapping, (size_t)file->size);
  ap_reader_close(&file->reader);
  json_decref(file->header);
  json_decref(file->metadata);
  free(file);
}

const char *ap_tensor_file_name(const ap_tensor_file *file) { return file->path; }

const char *ap_tensor_file_next(const ap_tensor_file *file, const char *name) {
  return json_object_iter_key(
      name ? json_object_iter_next(file->header, json_object_key_to_iter(name))
           : json_object_iter(file->header));
}

const char *ap_tensor_file_metadata(const ap_tensor_file *file, const char *key) {
  return json_string_value(json_object_get(file->metadata, key));
}

bool ap_tensor_file_is_at(const ap_tensor_file *file, const char *path) {
  struct stat info;
  return file->is_on_disk && stat(path, &info) == 0 && info.st_dev == file->opened.st_dev &&
         info.st_ino == file->opened.st_ino;
}

uint64_t ap_tensor_file_identity(const ap_tensor_file *file) {
  const struct stat *info = &file->opened;
  const int64_t marks[] = {(int64_t)info->st_ino, info->st_size,        info->st_mtim.tv_sec,
                           info->st_mtim.tv_nsec, info->st_ctim.tv_sec, info->st_ctim.tv_nsec};
  return file->is_on_disk ? ap_hash(marks, sizeof marks) : 0;
}

static ap_status refuse_rewritten(const ap_tensor_file *file, ap_error *err) {
  return ap_fail(err, AP_IO, "%s: the file was rewritten while the run was reading it", file->path);
}

/* A write sets the time before it changes any byte. */
ap_status ap_tensor_file_check_unchanged(const ap_tensor_file *file, ap_error *err) {
  const struct stat *then = &file->opened;
  struct stat now;
  if (file->is_on_disk &&
      (fstat(file->reader.descriptor, &now) != 0 || now.st_size != then->st_size ||
       now.st_mtim.tv_sec != then->st_mtim.tv_sec || now.st_mtim.tv_nsec != then->st_mtim.tv_nsec))
    return refuse_rewritten(file, err);
  return AP_OK;
}

ap_status ap_tensor_file_find(const ap_tensor_file *file, const char *name, ap_error *err,
                              ap_stored_tensor *out_tensor) {
  json_t *entry = json_object_get(file->header, name);
  if (!entry) {
    ap_nearest nearest = {.wanted = name};
    const char *known;
    json_object_foreach(file->header, known, entry) { ap_nearest_offer(&nearest, known); }
    ap_error_set(err, "%s: there is no tensor '%.200s'", file->path, name);
    ap_nearest_suggest(&nearest, err);
    return AP_INVALID;
  }
  AP_TRY(read_entry(file, name, entry, err, out_tensor));
  if (out_tensor->rank > AP_COUNT(out_tensor->shape))
    return ap_fail(err, AP_INVALID, "%s: '%.200s' is over the limit of %d dims", file->path, name,
                   AP_MAX_DIMS);
  if (!find_dtype(out_tensor->dtype))
    return ap_fail(err, AP_INVALID, "%s: '%.200s' has the dtype %.20s, which cannot be read",
                   file->path, name, out_tensor->dtype);
  return AP_OK;
}

static ap_status read_bytes(const ap_stored_tensor *tensor, int64_t start, int64_t size,
                            char *target, ap_error *err) {
  const ap_tensor_file *file = tensor->file;
  if (!file->is_on_disk && size > 0)
    memcpy(target, tensor->data + start, (size_t)size);
  for (int64_t done = 0; file->is_on_disk && done < size;) {
    ssize_t got = pread(file->reader.descriptor, target + done, (size_t)(size - done),
                        tensor->offset + start + done);
    if (got == 0)
      return refuse_rewritten(file, err);
    if (got < 0 && errno != EINTR)
      return ap_fail(err, AP_IO, "%s: cannot read it: %s", file->path, strerror(errno));
    done += ap_max(got, 0);
  }
  return AP_OK;
}

ap_status ap_stored_tensor_hash(const ap_stored_tensor *tensor, int64_t bytes, ap_error *err,
                                uint64_t *out_hash) {
  ap_hasher *hasher = ap_hasher_create();
  ap_status status = hasher ? AP_OK : ap_out_of_memory(err);
  char chunk[CHUNK_BYTES];
  for (int64_t at = 0; status == AP_OK && at < bytes; at += CHUNK_BYTES) {
    int64_t size = ap_min(bytes - at, CHUNK_BYTES);
    status = read_bytes(tensor, at, size, chunk, err);
    if (status == AP_OK)
      ap_hasher_add(hasher, chunk, (size_t)size);
  }
  *out_hash = status == AP_OK ? ap_hasher_result(hasher) : 0;
  ap_hasher_destroy(hasher);
  return status;
}

static double half_to_double(uint64_t bits) {
  int exponent = (int)(bits >> 10 & 31);
  double fraction = (double)(bits & 1023);
  double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                : exponent == 0 ? fraction * 0x1p-24
                                : (1024 + fraction) * (double)(1 << exponent) * 0x1p-25;
  return bits >> 15 ? -size : size;
}

/* It has no infinity, and one NaN of each sign. */
static double e4m3_to_double(uint64_t bits) {
  int exponent = (int)(bits >> 3 & 15);
  double fraction = (double)(bits & 7);
  double size = (bits & 127) == 127 ? NAN
                : exponent == 0     ? fraction * 0x1p-9
                                    : (8 + fraction) * (double)(1 << exponent) * 0x1p-10;
  return bits >> 7 ? -size : size;
}

typedef struct number {
  double real;
  int64_t integer;
  bool is_integer; /* `integer` holds it exactly */
} number;

static number read_number(const stored_dtype *dtype, const char *data) {
  union {
    uint64_t bits;
    float f32;
    double f64;
  } stored = {0};
  memcpy(&stored, data, (size_t)dtype->bytes);
  if (dtype->kind == UNSIGNED)
    return (number){(double)stored.bits, (int64_t)stored.bits, stored.bits <= INT64_MAX};
  if (dtype->kind == SIGNED) {
    int unused = 64 - 8 * dtype->bytes;
    int64_t integer = (int64_t)(stored.bits << unused) >> unused;
    return (number){(double)integer, integer, true};
  }
  double real = dtype->kind == BRAIN_FLOAT ? ap_bf16_to_float((uint16_t)stored.bits)
                : dtype->kind == E4M3      ? e4m3_to_double(stored.bits)
                : dtype->kind == E5M2      ? half_to_double(stored.bits << 8)
                : dtype->bytes == 2        ? half_to_double(stored.bits)
                : dtype->bytes == 4        ? stored.f32
                                           : stored.f64;
  int64_t integer = fabs(real) < 0x1p63 ? (int64_t)real : 0;
  return (number){real, integer, (double)integer == real};
}

/* The largest values of f32 round up to infinity in bf16. */
static bool overflows(ap_dtype dtype, double value) {
  return fabs(value) > FLT_MAX ||
         (dtype == AP_BF16 && isinf(ap_bf16_to_float(ap_float_to_bf16((float)value))));
}

static ap_status convert_run(const ap_stored_tensor *tensor, const char *data, int64_t first,
                             int64_t count, ap_dtype dtype, void *target, ap_error *err) {
  const stored_dtype *stored = find_dtype(tensor->dtype);
  for (int64_t i = 0; i < count; i++) {
    number n = read_number(stored, data + i * stored->bytes);
    if (ap_dtype_is_float(dtype) && isfinite(n.real) && overflows(dtype, n.real))
      return ap_fail(err, AP_INVALID, "element %" PRId64 " of '%.200s' is %g, too large for %s",
                     first + i, tensor->name, n.real, ap_dtype_name(dtype));
    if (ap_dtype_is_float(dtype))
      ap_element_set(dtype, target, i, n.real);
    else if (n.is_integer && dtype == AP_I64)
      ((int64_t *)target)[i] = n.integer;
    else if (n.is_integer && (n.integer == 0 || n.integer == 1))
      ((uint8_t *)target)[i] = (uint8_t)n.integer;
    else
      return ap_fail(err, AP_INVALID, "element %" PRId64 " of '%.200s' is %g, which is not an %s",
                     first + i, tensor->name, n.real, ap_dtype_name(dtype));
  }
  return AP_OK;
}

ap_status ap_stored_tensor_convert(const ap_stored_tensor *tensor, int64_t first, int64_t count,
                                   ap_dtype dtype, void *target, ap_error *err) {
  const stored_dtype *stored = find_dtype(tensor->dtype);
  int64_t item = stored->bytes;
  if (stored == &dtypes[dtype])
    return read_bytes(tensor, first * item, count * item, target, err);
  char chunk[CHUNK_BYTES];
  for (int64_t done = 0, run; done < count; done += run) {
    run = ap_min(count - done, CHUNK_BYTES / item);
    AP_TRY(read_bytes(tensor, (first + done) * item, run * item, chunk, err));
    char *next = (char *)target + done * ap_dtype_bytes(dtype);
    AP_TRY(
        named(tensor->file, convert_run(tensor, chunk, first + done, run, dtype, next, err), err));
  }
  return AP_OK;
}

/* Reading one page may map its neighbours too, up to a huge page. */
void ap_tensor_file_release(const ap_tensor_file *file, const ap_stored_tensor *tensor,
                            int64_t first, int64_t end) {
  const int64_t huge_page = 2 << 20, item = find_dtype(tensor->dtype)->bytes;
  int64_t start = tensor->offset;
  int64_t from = ap_max((start + first * item) / huge_page - 1, 0) * huge_page;
  int64_t to = ap_min(ap_round_up(start + end * item, huge_page) + huge_page, file->size);
  if (file->mapping)
    madvise((char *)file->mapping + from, (size_t)(to - from), MADV_DONTNEED);
}

static ap_status describe_entry(json_t *header, const ap_tensor_entry *entry, int64_t *offset,
                                ap_error *err) {
  if (json_object_get(header, entry->name) || strcmp(entry->name, metadata_key) == 0)
    return ap_fail(err, AP_INVALID, "the name '%.200s' is taken, but a file has each name once",
                   entry->name);
  int64_t begin = *offset, bytes = ap_dtype_bytes(entry->dtype);
  json_t *shape = json_array();
  int failed = 0;
  for (int dim = 0; dim < entry->rank; dim++) {
    failed |= json_array_append_new(shape, json_integer(entry->shape[dim]));
    failed |= !ap_checked_mul(bytes, entry->shape[dim], &bytes);
  }
  failed |= !ap_checked_add(begin, bytes, offset);
  failed |=
      json_object_set_new(header, entry->name,
                          json_pack("{sssos[II]}", "dtype", dtypes[entry->dtype].name, "shape",
                                    shape, "data_offsets", (json_int_t)begin, (json_int_t)*offset));
  if (failed)
    return ap_fail(err, AP_INVALID, "cannot store '%.200s': it is too large, or not named in UTF-8",
                   entry->name);
  return AP_OK;
}

ap_status ap_tensor_file_header(const ap_tensor_entry *entries, int64_t num_entries, ap_error *err,
                                ap_text *out_header) {
  *out_header = (ap_text){0};
  json_t *header = json_object();
  ap_status status = AP_OK;
  for (int64_t i = 0, offset = 0; status == AP_OK && i < num_entries; i++)
    status = describe_entry(header, &entries[i], &offset, err);
  char *text = status == AP_OK ? json_dumps(header, JSON_COMPACT) : NULL;
  json_decref(header);
  if (!text)
    return status == AP_OK ? ap_out_of_memory(err) : status;
  int64_t length = ap_round_up((int64_t)strlen(text), LENGTH_BYTES);
  ap_text_append(out_header, &length, LENGTH_BYTES);
  ap_text_printf(out_header, "%-*s", (int)length, text);
  free(text);
  return out_header->failed ? ap_out_of_memory(err) : AP_OK;
}
