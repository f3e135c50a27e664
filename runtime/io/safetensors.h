/* safetensors files: a little-endian length, a JSON header of that length, then the tensors' bytes.
 */
#ifndef AP_RUNTIME_IO_SAFETENSORS_H
#define AP_RUNTIME_IO_SAFETENSORS_H

#include "autopar/tensor.h"
#include "runtime/io/file.h"

typedef struct ap_tensor_file ap_tensor_file;

/* Valid while its file is open. */
typedef struct ap_stored_tensor {
  const char *name;
  const char *dtype; /* as the file spells it, such as "F16" */
  int rank;
  int64_t shape[AP_MAX_DIMS + 1];
  const ap_tensor_file *file;
  int64_t offset;   /* in the file */
  const char *data; /* may be unaligned; NULL in a file that is not mapped */
  int64_t bytes;
} ap_stored_tensor;

/* Maps the file and checks its header. Borrows `path`. Messages name the file. */
AP_NODISCARD ap_status ap_tensor_file_open(const char *path, ap_error *err,
                                           ap_tensor_file **out_file);
/* The same for a file that others may change meanwhile, where a mapping could give a bus error. */
AP_NODISCARD ap_status ap_tensor_file_open_unmapped(const char *path, ap_error *err,
                                                    ap_tensor_file **out_file);
/* The same for a file in memory. Borrows `bytes` and `name`. */
AP_NODISCARD ap_status ap_tensor_file_view(const void *bytes, size_t size, const char *name,
                                           ap_error *err, ap_tensor_file **out_file);
/* Accepts NULL. */
void ap_tensor_file_close(ap_tensor_file *file);

/* As messages call it. */
const char *ap_tensor_file_name(const ap_tensor_file *file);

/* The name after one that it gave, or for NULL the first. NULL after the last. */
const char *ap_tensor_file_next(const ap_tensor_file *file, const char *name);
/* NULL if the file's metadata has no such text. */
const char *ap_tensor_file_metadata(const ap_tensor_file *file, const char *key);

/* For a file opened as unmapped: whether `path` names it, and whether all that has been read from
 * it is as it was at the opening. A file that a rename has replaced lives on. */
bool ap_tensor_file_is_at(const ap_tensor_file *file, const char *path);
AP_NODISCARD ap_status ap_tensor_file_check_unchanged(const ap_tensor_file *file, ap_error *err);

/* Equal in processes that have opened one file, be it over a network. 0 for a stream. */
uint64_t ap_tensor_file_identity(const ap_tensor_file *file);

/* The message for a missing tensor suggests the nearest name. */
AP_NODISCARD ap_status ap_tensor_file_find(const ap_tensor_file *file, const char *name,
                                           ap_error *err, ap_stored_tensor *out_tensor);

/* As "F32". */
const char *ap_stored_dtype_name(ap_dtype dtype);

/* ap_hash() of the tensor's first `bytes`. */
AP_NODISCARD ap_status ap_stored_tensor_hash(const ap_stored_tensor *tensor, int64_t bytes,
                                             ap_error *err, uint64_t *out_hash);

/* Reads `count` elements from number `first` on, as `dtype`. Floats are rounded; a value that is
 * finite but beyond their range, or that an integer or an i1 cannot hold exactly, is refused.
 * Messages name the file. */
AP_NODISCARD ap_status ap_stored_tensor_convert(const ap_stored_tensor *tensor, int64_t first,
                                                int64_t count, ap_dtype dtype, void *target,
                                                ap_error *err);

/* Takes elements that have been read out of the process's resident memory. They stay readable. */
void ap_tensor_file_release(const ap_tensor_file *file, const ap_stored_tensor *tensor,
                            int64_t first, int64_t end);

typedef struct ap_tensor_entry {
  const char *name;
  ap_dtype dtype;
  int rank;
  const int64_t *shape;
} ap_tensor_entry;

/* The start of a file whose tensors' bytes follow in the entries' order. Fails if two entries have
 * one name. The caller releases `*out_header`. */
AP_NODISCARD ap_status ap_tensor_file_header(const ap_tensor_entry *entries, int64_t num_entries,
                                             ap_error *err, ap_text *out_header);

#endif
