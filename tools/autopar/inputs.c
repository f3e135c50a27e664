#include "tools/autopar/inputs.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

#include "ir/labels.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

static bool is_fed(const inputs *in, const ap_tensor_info *info) {
  if (info->role == AP_BINDING_BUFFER)
    return !ap_map_find(&in->resumed_buffers, info->name, strlen(info->name));
  return info->role == AP_BINDING_INPUT || (info->role == AP_BINDING_PARAM && !in->is_resumed);
}

static bool has_batches(const ap_tensor_info *info, const ap_stored_tensor *stored) {
  return info->is_batch && stored->rank == info->rank + 1;
}

static bool needs_converting(const ap_tensor_info *info, const ap_stored_tensor *stored) {
  return strcmp(stored->dtype, ap_stored_dtype_name(info->dtype)) != 0;
}

static ap_phrase shape_phrase(int rank, const int64_t *shape) {
  ap_text text = {0};
  for (int dim = 0; dim < rank; dim++)
    ap_text_printf(&text, "%s%" PRId64, dim ? ", " : "", shape[dim]);
  ap_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "[%s]", text.data ? text.data : "");
  ap_text_release(&text);
  return phrase;
}

static ap_status check_shape(const ap_tensor_info *info, const ap_stored_tensor *stored,
                             ap_error *err) {
  int skipped = has_batches(info, stored);
  if (stored->rank - skipped != info->rank ||
      memcmp(stored->shape + skipped, info->shape, (size_t)info->rank * sizeof *info->shape) != 0)
    return ap_fail(err, AP_INVALID, "%s: '%s' has the shape %s, but the program needs %s%s",
                   ap_tensor_file_name(stored->file), info->name,
                   shape_phrase(stored->rank, stored->shape).text,
                   shape_phrase(info->rank, info->shape).text,
                   info->is_batch ? ", or that after a leading dim of steps" : "");
  return AP_OK;
}

/* NULL unless the files give the argument. */
static const ap_stored_tensor *stored_of(const inputs *in, const ap_tensor_info *info) {
  return is_fed(in, info) ? ap_map_find(&in->stored, info->name, strlen(info->name)) : NULL;
}

/* NULL unless the files have a batch of the tensor for each step. */
static const ap_stored_tensor *batches_of(const inputs *in, const ap_tensor_info *info) {
  const ap_stored_tensor *stored = stored_of(in, info);
  return stored && has_batches(info, stored) ? stored : NULL;
}

ap_status inputs_seek(inputs *in, const command *c, const ap_plan *plan, int64_t first_batch,
                      ap_error *err) {
  in->first_batch = first_batch;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    const ap_stored_tensor *stored = batches_of(in, &info);
    if (!stored || stored->shape[0] - first_batch >= c->steps)
      continue;
    char used[64] = "";
    if (first_batch > 0)
      snprintf(used, sizeof used, " after the checkpoint's %" PRId64, first_batch);
    return ap_fail(err, AP_INVALID,
                   "%s: '%s' holds a batch for each of %" PRId64
                   " steps, too few for --steps %" PRId64 "%s",
                   ap_tensor_file_name(stored->file), info.name, stored->shape[0], c->steps, used);
  }
  return AP_OK;
}

/* A sum, since strategies may list the tensors in different orders. */
ap_status inputs_fingerprint(const inputs *in, const ap_plan *plan, ap_error *err,
                             uint64_t *out_fingerprint) {
  *out_fingerprint = 0;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    const ap_stored_tensor *stored = batches_of(in, &info);
    uint64_t hash = 0;
    if (stored)
      AP_TRY(ap_stored_tensor_hash(stored, stored->bytes / stored->shape[0], err, &hash));
    *out_fingerprint += hash;
  }
  return AP_OK;
}

/* A weight stored in bytes means nothing without its scale. Data, such as an image, may be bytes,
 * and an 8-bit float with no scale is its own value. */
static ap_status check_not_quantized(const inputs *in, const ap_plan *plan,
                                     const ap_tensor_info *info, const ap_stored_tensor *stored,
                                     ap_error *err) {
  bool is_integer = strchr("IU", *stored->dtype);
  if (info->is_batch || !ap_dtype_is_float(info->dtype) ||
      !(is_integer || strncmp(stored->dtype, "F8", 2) == 0))
    return AP_OK;
  const char *scale = input_files_find_scale(&in->files, plan, stored->name);
  bool is_weight = info->role == AP_BINDING_PARAM || strstr(info->name, "weight");
  if (!scale && !(is_integer && is_weight && strcmp(stored->dtype + 1, "8") == 0))
    return AP_OK;
  return ap_fail(err, AP_INVALID,
                 "%s: '%.200s' is quantized to %s%s%.200s%s, and autopar reads only plain weights; "
                 "dequantize it first",
                 ap_tensor_file_name(stored->file), stored->name, stored->dtype,
                 scale ? " with '" : "", scale ? scale : "", scale ? "'" : "");
}

static ap_status find_stored(inputs *in, const ap_plan *plan, const ap_tensor_info *info,
                             ap_error *err) {
  ap_stored_tensor *stored =
      ap_map_insert(&in->stored, &in->arena, info->name, strlen(info->name), sizeof *stored, NULL);
  if (!stored)
    return ap_out_of_memory(err);
  AP_TRY(input_files_find(&in->files, plan, info->name, err, stored));
  AP_TRY(check_not_quantized(in, plan, info, stored, err));
  return check_shape(info, stored, err);
}

ap_status inputs_open(const command *c, const ap_plan *plan, ap_error *err, inputs *in) {
  enum { MOST_NOTES = 4 };
  for (int i = 0; i < c->num_inputs; i++)
    AP_TRY(input_files_add(&in->files, c->inputs[i], err));
  int64_t converted = 0;
  ap_tensor_info info;
  for (int64_t i = 0; c->num_inputs > 0 && ap_plan_tensor(plan, i, &info); i++) {
    if (!is_fed(in, &info))
      continue;
    AP_TRY(find_stored(in, plan, &info, err));
    const ap_stored_tensor *stored = stored_of(in, &info);
    if (!c->is_follower && needs_converting(&info, stored) && converted++ < MOST_NOTES)
      fprintf(stderr, "note: converting '%s' from %s to %s\n", ap_name_phrase(info.name).text,
              stored->dtype, ap_stored_dtype_name(info.dtype));
  }
  if (!c->is_follower && converted > MOST_NOTES)
    fprintf(stderr, "note: converting %" PRId64 " more\n", converted - MOST_NOTES);
  return inputs_seek(in, c, plan, 0, err);
}

void inputs_close(inputs *in) {
  input_files_close(&in->files);
  ap_checkpoint_close(in->checkpoint);
  ap_arena_release(&in->arena);
  *in = (inputs){0};
}

ap_status inputs_compare_files(inputs *in, ap_session *session, ap_error *err) {
  uint64_t identity = 0;
  for (int64_t i = 0; i < in->files.files.count; i++) {
    uint64_t own = ap_tensor_file_identity(in->files.files.items[i]);
    identity += own ? own : (uint64_t)session->first_rank;
  }
  int64_t dissenter;
  AP_TRY(ap_session_find_dissent(session, identity, err, &dissenter));
  in->are_common = dissenter == 0;
  return AP_OK;
}

/* A program does not mark its frozen weights. They are the float tensors that are no batch, where
 * it marks its batch at all. Scalars and the optimizer's table are settings. */
static bool is_frozen(const inputs *in, const ap_plan *plan, const ap_tensor_info *info) {
  if (!in->marks_frozen || info->role != AP_BINDING_INPUT || info->is_batch || info->rank == 0 ||
      !ap_dtype_is_float(info->dtype) || strcmp(info->name, "optimizer.groups") == 0)
    return false;
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].is_batch)
      return true;
  return strstr(info->name, "weight") || strstr(info->name, "bias");
}

static bool has_wrong_id(const ap_stored_tensor *stored, int64_t bound, int64_t first,
                         int64_t end) {
  int64_t values[1024];
  ap_error ignored;
  for (int64_t count; first < end; first += count) {
    count = ap_min(end - first, AP_COUNT(values));
    if (ap_stored_tensor_convert(stored, first, count, AP_I64, values, &ignored) != AP_OK)
      return true;
    for (int64_t i = 0; i < count; i++)
      if (values[i] >= bound || (values[i] < 0 && values[i] != AP_IGNORED_LABEL))
        return true;
  }
  return false;
}

bool inputs_look_wrong(const inputs *in, const ap_session *session, int64_t step) {
  const ap_plan *plan = session->plan;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    const ap_stored_tensor *stored = info.dtype == AP_I64 ? batches_of(in, &info) : NULL;
    if (!stored)
      continue;
    int64_t count = info.bytes / ap_dtype_bytes(info.dtype);
    int64_t start = (in->first_batch + step) * count, share = ap_ceil_div(count, plan->world_size);
    int64_t first = start + ap_min(session->first_rank * share, count);
    int64_t end = ap_min(first + session->num_ranks * share, start + count);
    if (has_wrong_id(stored, ap_tensor_binding(plan, i)->index_bound, first, end))
      return true;
  }
  return false;
}

/* One step's part of a stored tensor. */
typedef struct stored_batch {
  const ap_stored_tensor *stored;
  ap_dtype dtype;
  int64_t start;
  input_flaw *flaw;
} stored_batch;

/* The ranks' threads may all find one. */
static void keep_first(input_flaw *flaw, ap_status status, const ap_error *error) {
  ap_status none = AP_OK;
  if (status != AP_OK && atomic_compare_exchange_strong(&flaw->status, &none, status))
    flaw->error = *error;
}

static ap_status read_run(void *context, int64_t first, int64_t count, void *target,
                          ap_error *err) {
  const stored_batch *b = context;
  if (b->flaw->status == AP_OK)
    keep_first(b->flaw,
               ap_stored_tensor_convert(b->stored, b->start + first, count, b->dtype, target, err),
               err);
  return AP_OK;
}

ap_status inputs_feed(const inputs *in, ap_session *session, int64_t tensor, int64_t step,
                      input_flaw *flaw, ap_error *err, bool *out_fed) {
  ap_tensor_info info;
  *out_fed = ap_plan_tensor(session->plan, tensor, &info) && is_fed(in, &info) &&
             (step == 0 ? info.role != AP_BINDING_INPUT || !ap_session_is_fed(session, tensor)
                        : info.is_batch && batches_of(in, &info));
  if (!*out_fed)
    return AP_OK;
  const ap_stored_tensor *stored = stored_of(in, &info);
  bool frozen = is_frozen(in, session->plan, &info);
  if (!stored)
    return ap_session_feed_from_seed(session, tensor, frozen, err);
  int64_t number = has_batches(&info, stored) ? in->first_batch + step : 0;
  stored_batch batch = {stored, info.dtype, number * (info.bytes / ap_dtype_bytes(info.dtype)),
                        flaw};
  AP_TRY(ap_session_feed_runs(session, tensor,
                              &(ap_element_source){read_run, &batch, in->are_common, frozen}, err));
  /* That explains any other flaw. */
  if (ap_tensor_file_check_unchanged(stored->file, &flaw->error) != AP_OK)
    flaw->status = AP_IO;
  return AP_OK;
}

ap_status inputs_feed_frozen(const inputs *in, ap_session *session, ap_error *err) {
  input_flaw flaw = {0};
  ap_tensor_info info;
  for (int64_t i = 0; flaw.status == AP_OK && ap_plan_tensor(session->plan, i, &info); i++) {
    bool fed;
    if (stored_of(in, &info) && is_frozen(in, session->plan, &info))
      AP_TRY(inputs_feed(in, session, i, 0, &flaw, err, &fed));
  }
  *err = flaw.error;
  return flaw.status;
}
