#include "runtime/checkpoint/index.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/hash.h"
#include "base/map.h"
#include "runtime/io/safetensors.h"

static const char format_name[] = "autopar-checkpoint";
static const char *const role_names[] = {
    [AP_BINDING_PARAM] = "parameter", [AP_BINDING_STATE] = "state", [AP_BINDING_BUFFER] = "buffer"};

int64_t ap_saved_blocks(const ap_saved_tensor *tensor, int dim) {
  return ap_ceil_div(tensor->type.shape[dim], tensor->block[dim]);
}

int64_t ap_saved_piece_at(const ap_saved_tensor *tensor, const ap_box *box) {
  int64_t block = 0;
  for (int dim = 0; dim < box->rank; dim++)
    block = block * ap_saved_blocks(tensor, dim) + box->dims[dim].offset / tensor->block[dim];
  return block * tensor->addends;
}

ap_box ap_saved_piece_box(const ap_saved_tensor *tensor, int64_t piece) {
  ap_box box = {.rank = tensor->type.rank};
  int64_t block = piece / tensor->addends;
  for (int dim = box.rank - 1; dim >= 0; dim--) {
    int64_t offset = block % ap_saved_blocks(tensor, dim) * tensor->block[dim];
    box.dims[dim] =
        (ap_range){offset, ap_min(tensor->block[dim], tensor->type.shape[dim] - offset)};
    block /= ap_saved_blocks(tensor, dim);
  }
  return box;
}

ap_phrase ap_shard_name(int64_t rank, uint64_t checksum) {
  ap_phrase name;
  snprintf(name.text, sizeof name.text, "autopar-rank-%" PRId64 "-%016" PRIx64 ".safetensors", rank,
           checksum);
  return name;
}

static ap_phrase seal_of(uint64_t checksum) {
  ap_phrase seal;
  snprintf(seal.text, sizeof seal.text, "\"checksum\": \"%016" PRIx64 "\"}\n", checksum);
  return seal;
}

void ap_checkpoint_index_seal(ap_text *text) {
  ap_text_puts(text, seal_of(ap_hash(text->data, text->length)).text);
}

/* Writing. jansson's builders fail on a NULL part, so a failure shows at the outermost value. */

static json_t *integers(const int64_t *values, int64_t count) {
  json_t *array = json_array();
  for (int64_t i = 0; i < count; i++)
    if (json_array_append_new(array, json_integer(values[i])) != 0) {
      json_decref(array);
      return NULL;
    }
  return array;
}

/* Takes `value`. */
static void append_value(ap_text *text, const char *before, json_t *value, size_t flags) {
  char *encoded = json_dumps(value, flags | JSON_ENCODE_ANY);
  text->failed |= !encoded;
  ap_text_printf(text, "%s%s", before, encoded ? encoded : "");
  free(encoded);
  json_decref(value);
}

/* Version 2 adds only buffers and frozen weights, so a checkpoint without any stays readable by
 * earlier releases. */
static int version_of(const ap_checkpoint_index *index) {
  for (int64_t i = 0; i < index->num_tensors; i++)
    if (index->tensors[i].role == AP_BINDING_BUFFER)
      return AP_CHECKPOINT_VERSION;
  return index->num_frozen > 0 ? AP_CHECKPOINT_VERSION : 1;
}

static json_t *describe_head(const ap_checkpoint_index *index) {
  json_t *notes = json_object();
  for (int64_t i = 0; notes && i < index->num_notes; i++)
    if (json_object_set_new(notes, index->notes[i].name, json_string(index->notes[i].value)) != 0) {
      json_decref(notes);
      notes = NULL;
    }
  return json_pack("{sssisIsIssso}", "format", format_name, "version", version_of(index), "step",
                   (json_int_t)index->steps_done, "seed", (json_int_t)index->seed, "optimizer",
                   index->optimizer, "notes", notes);
}

static json_t *describe_shard(int64_t rank, const ap_shard *shard) {
  if (shard->bytes == 0)
    return json_null();
  return json_pack("{sssIso}", "file", ap_shard_name(rank, shard->checksum).text, "bytes",
                   (json_int_t)shard->bytes, "checksum",
                   json_sprintf("%016" PRIx64, shard->checksum));
}

static json_t *describe_tensor(const ap_saved_tensor *tensor) {
  const ap_type *type = &tensor->type;
  return json_pack("{sssssssososs*so}", "name", tensor->name, "role", role_names[tensor->role],
                   "dtype", ap_stored_dtype_name(type->dtype), "shape",
                   integers(type->shape, type->rank), "block", integers(tensor->block, type->rank),
                   "pending",
                   tensor->addends > 1 ? ap_reduction_name(type->layout.reduction) : NULL, "shards",
                   integers(tensor->shards, tensor->num_pieces));
}

static json_t *describe_frozen(const ap_frozen_tensor *tensor) {
  return json_pack("{sssIso}", "name", tensor->name, "bytes", (json_int_t)tensor->bytes, "checksum",
                   json_sprintf("%016" PRIx64, tensor->checksum));
}

ap_status ap_checkpoint_index_encode(const ap_checkpoint_index *index, ap_error *err,
                                     ap_text *out_text) {
  ap_text *text = out_text;
  *text = (ap_text){0};
  append_value(text, "{", describe_head(index), JSON_EMBED);
  ap_text_puts(text, ",\n\"shards\": [");
  for (int64_t i = 0; i < index->num_shards; i++)
    append_value(text, i ? ",\n  " : "\n  ", describe_shard(i, &index->shards[i]), 0);
  ap_text_puts(text, "],\n\"tensors\": [");
  for (int64_t i = 0; i < index->num_tensors; i++)
    append_value(text, i ? ",\n  " : "\n  ", describe_tensor(&index->tensors[i]), 0);
  for (int64_t i = 0; i < index->num_frozen; i++)
    append_value(text, i ? ",\n  " : "],\n\"frozen\": [\n  ", describe_frozen(&index->frozen[i]),
                 0);
  ap_text_puts(text, "],\n");
  ap_checkpoint_index_seal(text);
  if (text->failed)
    return ap_fail(err, AP_INVALID, "cannot make the index: a name or a note is not UTF-8");
  if (text->length > AP_MAX_INDEX_BYTES)
    return ap_fail(err, AP_INVALID, "the index would be over the limit of %d bytes",
                   AP_MAX_INDEX_BYTES);
  return AP_OK;
}

/* Reading. */

typedef struct reader {
  ap_arena *arena;
  ap_error *err;
  ap_checkpoint_index *index;
  ap_map names;
} reader;

static ap_status refuse(reader *r, const char *part) {
  return ap_fail(r->err, AP_INVALID, "the index is damaged: %s is not valid", part);
}

static ap_status keep_text(reader *r, const char *text, const char **out_kept) {
  *out_kept = ap_arena_string(r->arena, text, strlen(text));
  return *out_kept ? AP_OK : ap_out_of_memory(r->err);
}

static bool read_integers(const json_t *array, int64_t count, int64_t least, int64_t most,
                          int64_t *values) {
  bool valid = json_is_array(array) && (int64_t)json_array_size(array) == count;
  for (int64_t i = 0; valid && i < count; i++) {
    const json_t *value = json_array_get(array, (size_t)i);
    values[i] = json_integer_value(value);
    valid = json_is_integer(value) && values[i] >= least && values[i] <= most;
  }
  return valid;
}

static ap_status read_notes(reader *r, json_t *object) {
  ap_setting *notes;
  AP_TRY_NEW(r->arena, notes, (int64_t)json_object_size(object), r->err);
  r->index->notes = notes;
  const char *name;
  json_t *value;
  json_object_foreach(object, name, value) {
    if (!json_is_string(value))
      return refuse(r, "a note");
    ap_setting *note = &notes[r->index->num_notes++];
    AP_TRY(keep_text(r, name, &note->name));
    AP_TRY(keep_text(r, json_string_value(value), &note->value));
  }
  return AP_OK;
}

/* The name must be the one that we would give, so an index cannot point outside its folder. */
static bool read_shard(json_t *entry, int64_t rank, ap_shard *shard) {
  const char *file, *checksum;
  json_int_t bytes;
  if (json_unpack(entry, "{sssIss}", "file", &file, "bytes", &bytes, "checksum", &checksum) != 0)
    return json_is_null(entry);
  *shard = (ap_shard){bytes, strtoull(checksum, NULL, 16)};
  return bytes > 0 && strcmp(file, ap_shard_name(rank, shard->checksum).text) == 0;
}

static bool read_type(json_t *entry, ap_saved_tensor *tensor) {
  const char *role, *dtype, *pending = ap_reduction_name(AP_SUM);
  json_t *shape, *block;
  if (json_unpack(entry, "{sssssssosos?s}", "name", &tensor->name, "role", &role, "dtype", &dtype,
                  "shape", &shape, "block", &block, "pending", &pending) != 0 ||
      json_array_size(shape) > AP_MAX_DIMS)
    return false;
  ap_type *type = &tensor->type;
  type->rank = (int)json_array_size(shape);
  while (type->dtype < AP_I1 && strcmp(dtype, ap_stored_dtype_name(type->dtype)) != 0)
    type->dtype++;
  ap_reduction reduction = AP_SUM;
  while (reduction < AP_MIN && strcmp(pending, ap_reduction_name(reduction)) != 0)
    reduction++;
  tensor->role = AP_BINDING_PARAM;
  for (int i = 0; i < AP_COUNT(role_names); i++)
    if (role_names[i] && strcmp(role, role_names[i]) == 0)
      tensor->role = (ap_binding_role)i;
  ap_error ignored;
  bool valid = strcmp(dtype, ap_stored_dtype_name(type->dtype)) == 0 &&
               strcmp(pending, ap_reduction_name(reduction)) == 0 &&
               strcmp(role, role_names[tensor->role]) == 0 &&
               read_integers(shape, type->rank, 0, AP_MAX_ELEMENTS, type->shape) &&
               read_integers(block, type->rank, 1, AP_MAX_ELEMENTS, tensor->block) &&
               ap_type_check(type, &ignored) == AP_OK;
  type->layout.reduction = reduction;
  return valid;
}

static ap_status read_tensor(reader *r, json_t *entry, ap_saved_tensor *tensor) {
  if (!read_type(entry, tensor))
    return refuse(r, "a tensor's name or type");
  AP_TRY(keep_text(r, tensor->name, &tensor->name));
  bool is_new;
  if (!ap_map_insert(&r->names, r->arena, tensor->name, strlen(tensor->name), 1, &is_new))
    return ap_out_of_memory(r->err);

  const json_t *shards = json_object_get(entry, "shards");
  int64_t blocks = 1;
  for (int dim = 0; dim < tensor->type.rank; dim++)
    blocks *= ap_saved_blocks(tensor, dim);
  tensor->num_pieces = (int64_t)json_array_size(shards);
  tensor->addends =
      json_object_get(entry, "pending") ? ap_max(tensor->num_pieces / ap_max(blocks, 1), 1) : 1;
  AP_TRY_NEW(r->arena, tensor->shards, tensor->num_pieces, r->err);
  bool valid = is_new && read_integers(shards, blocks * tensor->addends, 0,
                                       r->index->num_shards - 1, tensor->shards);
  for (int64_t i = 0; valid && i < tensor->num_pieces; i++)
    valid = r->index->shards[tensor->shards[i]].bytes > 0;
  if (!valid)
    return ap_fail(r->err, AP_INVALID, "the index is damaged: the entry of '%.200s' is not valid",
                   tensor->name);
  return AP_OK;
}

/* The list may be absent. */
static ap_status read_frozen(reader *r, const json_t *list) {
  ap_checkpoint_index *index = r->index;
  index->num_frozen = (int64_t)json_array_size(list);
  AP_TRY_NEW(r->arena, index->frozen, index->num_frozen, r->err);
  for (int64_t i = 0; i < index->num_frozen; i++) {
    const char *name, *checksum;
    json_int_t bytes;
    if (json_unpack(json_array_get(list, (size_t)i), "{sssIss}", "name", &name, "bytes", &bytes,
                    "checksum", &checksum) != 0)
      return refuse(r, "a frozen tensor's entry");
    index->frozen[i] = (ap_frozen_tensor){.bytes = bytes, .checksum = strtoull(checksum, NULL, 16)};
    AP_TRY(keep_text(r, name, &index->frozen[i].name));
  }
  return AP_OK;
}

static ap_status read_index(reader *r, json_t *root) {
  const char *format, *optimizer;
  json_int_t version, step, seed;
  json_t *notes, *shards, *tensors;
  if (json_unpack(root, "{sssI}", "format", &format, "version", &version) != 0 ||
      strcmp(format, format_name) != 0 || version < 1)
    return refuse(r, "its format or version");
  if (version > AP_CHECKPOINT_VERSION)
    return ap_fail(r->err, AP_INVALID,
                   "the checkpoint has version %" PRId64
                   ", and this autopar reads up to version %d",
                   (int64_t)version, AP_CHECKPOINT_VERSION);
  /* Half of the range leaves room for any further steps. */
  if (json_unpack(root, "{sIsIsssososo}", "step", &step, "seed", &seed, "optimizer", &optimizer,
                  "notes", &notes, "shards", &shards, "tensors", &tensors) != 0 ||
      step < 0 || step > INT64_MAX / 2 || !json_is_object(notes) || !json_is_array(shards) ||
      !json_is_array(tensors))
    return refuse(r, "its step, seed, optimizer or one of its lists");

  ap_checkpoint_index *index = r->index;
  index->steps_done = step;
  index->seed = seed;
  AP_TRY(keep_text(r, optimizer, &index->optimizer));
  AP_TRY(read_notes(r, notes));
  index->num_shards = (int64_t)json_array_size(shards);
  AP_TRY_NEW(r->arena, index->shards, index->num_shards, r->err);
  for (int64_t i = 0; i < index->num_shards; i++)
    if (!read_shard(json_array_get(shards, (size_t)i), i, &index->shards[i]))
      return refuse(r, "a shard's entry");
  index->num_tensors = (int64_t)json_array_size(tensors);
  AP_TRY_NEW(r->arena, index->tensors, index->num_tensors, r->err);
  for (int64_t i = 0; i < index->num_tensors; i++)
    AP_TRY(read_tensor(r, json_array_get(tensors, (size_t)i), &index->tensors[i]));
  return read_frozen(r, json_object_get(root, "frozen"));
}

ap_status ap_checkpoint_index_decode(const char *bytes, size_t size, ap_arena *arena, ap_error *err,
                                     ap_checkpoint_index *out_index) {
  size_t seal_size = strlen(seal_of(0).text), sealed = size > seal_size ? size - seal_size : 0;
  *out_index = (ap_checkpoint_index){.checksum = ap_hash(bytes, sealed)};
  if (sealed == 0 || memcmp(bytes + sealed, seal_of(out_index->checksum).text, seal_size) != 0)
    return ap_fail(err, AP_INVALID,
                   "the index is damaged, cut short or edited: its checksum does not match");
  reader r = {.arena = arena, .err = err, .index = out_index};
  json_t *root = json_loadb(bytes, size, JSON_REJECT_DUPLICATES, NULL);
  ap_status status = root ? read_index(&r, root) : refuse(&r, "its JSON");
  json_decref(root);
  return status;
}
