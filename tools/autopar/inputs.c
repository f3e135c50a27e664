#include "tools/autopar/inputs.h"

#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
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

static ap_status check_shape(const inputs *in, const ap_tensor_info *info,
                             const ap_stored_tensor *stored, ap_error *err) {
  int skipped = has_batches(info, stored);
  if (stored->rank - skipped != info->rank ||
      memcmp(stored->shape + skipped, info->shape, (size_t)info->rank * sizeof *info->shape) != 0)
    return ap_fail(err, AP_INVALID, "%s: '%s' has the shape %s, but the program needs %s%s",
                   in->path, info->name, shape_phrase(stored->rank, stored->shape).text,
                   shape_phrase(info->rank, info->shape).text,
                   info->is_batch ? ", or that after a leading dim of steps" : "");
  return AP_OK;
}

/* Leaves `out_stored->name` NULL unless the file has a batch of the tensor for each step. */
static ap_status find_batches(const inputs *in, const ap_tensor_info *info, ap_error *err,
                              ap_stored_tensor *out_stored) {
  *out_stored = (ap_stored_tensor){0};
  if (in->file && is_fed(in, info))
    AP_TRY(ap_tensor_file_find(in->file, info->name, err, out_stored));
  if (!has_batches(info, out_stored))
    out_stored->name = NULL;
  return AP_OK;
}

ap_status inputs_seek(inputs *in, const command *c, const ap_plan *plan, int64_t first_batch,
                      ap_error *err) {
  in->first_batch = first_batch;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    ap_stored_tensor stored;
    AP_TRY(find_batches(in, &info, err, &stored));
    if (!stored.name || stored.shape[0] - first_batch >= c->steps)
      continue;
    char used[64] = "";
    if (first_batch > 0)
      snprintf(used, sizeof used, " after the checkpoint's %" PRId64, first_batch);
    return ap_fail(err, AP_INVALID,
                   "%s: '%s' holds a batch for each of %" PRId64
                   " steps, too few for --steps %" PRId64 "%s",
                   in->path, info.name, stored.shape[0], c->steps, used);
  }
  return AP_OK;
}

/* A sum, since strategies may list the tensors in different orders. */
ap_status inputs_fingerprint(const inputs *in, const ap_plan *plan, ap_error *err,
                             uint64_t *out_fingerprint) {
  *out_fingerprint = 0;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    ap_stored_tensor stored;
    AP_TRY(find_batches(in, &info, err, &stored));
    if (stored.name)
      *out_fingerprint += ap_hash(stored.data, (size_t)(stored.bytes / stored.shape[0]));
  }
  return AP_OK;
}

ap_status inputs_open(const command *c, const ap_plan *plan, ap_error *err, inputs *in) {
  enum { MOST_NOTES = 4 };
  if (!c->input)
    return AP_OK;
  AP_TRY(ap_tensor_file_open(c->input, err, &in->file));
  in->path = ap_tensor_file_name(in->file);
  if (strcmp(c->input, "-") == 0 || stat(c->input, &in->opened) != 0)
    in->opened = (struct stat){0};
  int64_t converted = 0;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    if (!is_fed(in, &info))
      continue;
    ap_stored_tensor stored;
    AP_TRY(ap_tensor_file_find(in->file, info.name, err, &stored));
    AP_TRY(check_shape(in, &info, &stored, err));
    in->has_batches |= has_batches(&info, &stored);
    if (!c->is_follower && needs_converting(&info, &stored) && converted++ < MOST_NOTES)
      fprintf(stderr, "note: converting '%s' from %s to %s\n", ap_name_phrase(info.name).text,
              stored.dtype, ap_stored_dtype_name(info.dtype));
  }
  if (!c->is_follower && converted > MOST_NOTES)
    fprintf(stderr, "note: converting %" PRId64 " more\n", converted - MOST_NOTES);
  return inputs_seek(in, c, plan, 0, err);
}

void inputs_close(inputs *in) {
  ap_tensor_file_close(in->file);
  ap_checkpoint_close(in->checkpoint);
  ap_arena_release(&in->arena);
}

/* A file that was replaced by a rename lives on, and so does one that was only touched. */
bool inputs_were_rewritten(const inputs *in) {
  struct stat now;
  return S_ISREG(in->opened.st_mode) && stat(in->path, &now) == 0 &&
         now.st_dev == in->opened.st_dev && now.st_ino == in->opened.st_ino &&
         now.st_size != in->opened.st_size;
}

static bool has_wrong_element(const ap_stored_tensor *stored, ap_dtype dtype, int64_t bound,
                              int64_t first, int64_t end) {
  int64_t values[1024];
  ap_error ignored;
  for (int64_t count; first < end; first += count) {
    count = ap_min(end - first, AP_COUNT(values));
    if (ap_stored_tensor_convert(stored, first, count, dtype, values, &ignored) != AP_OK)
      return true;
    for (int64_t i = 0; dtype == AP_I64 && i < count; i++)
      if (values[i] >= bound || (values[i] < 0 && values[i] != AP_IGNORED_LABEL))
        return true;
  }
  return false;
}

static bool can_be_wrong(const ap_tensor_info *info, const ap_stored_tensor *stored) {
  return info->dtype == AP_F32 ? strcmp(stored->dtype, "F64") == 0
                               : info->dtype == AP_I64 || needs_converting(info, stored);
}

bool inputs_look_wrong(const inputs *in, const ap_session *session, int64_t step) {
  const ap_plan *plan = session->plan;
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    ap_stored_tensor stored;
    ap_error ignored;
    if (!info.is_batch || find_batches(in, &info, &ignored, &stored) != AP_OK || !stored.name ||
        !can_be_wrong(&info, &stored))
      continue;
    int64_t count = info.bytes / ap_dtype_bytes(info.dtype);
    int64_t start = (in->first_batch + step) * count, share = ap_ceil_div(count, plan->world_size);
    int64_t first = start + ap_min(session->first_rank * share, count);
    int64_t end = ap_min(first + session->num_ranks * share, start + count);
    if (has_wrong_element(&stored, info.dtype, ap_tensor_binding(plan, i)->index_bound, first, end))
      return true;
    ap_tensor_file_release(in->file, &stored, first, end);
  }
  return false;
}

/* One step's part of a stored tensor. */
typedef struct stored_batch {
  const inputs *in;
  const ap_stored_tensor *stored;
  ap_dtype dtype;
  int64_t start;
  bool converts;
} stored_batch;

static ap_status read_run(void *context, int64_t first, int64_t count, void *target,
                          ap_error *err) {
  const stored_batch *b = context;
  int64_t item = ap_dtype_bytes(b->dtype);
  if (!b->converts) {
    memcpy(target, b->stored->data + (b->start + first) * item, (size_t)(count * item));
    return AP_OK;
  }
  ap_status status =
      ap_stored_tensor_convert(b->stored, b->start + first, count, b->dtype, target, err);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", b->in->path);
  return status;
}

static void release_runs(void *context, int64_t first, int64_t end) {
  const stored_batch *b = context;
  ap_tensor_file_release(b->in->file, b->stored, b->start + first, b->start + end);
}

ap_status inputs_feed(const inputs *in, const ap_plan *plan, ap_session *session, int64_t tensor,
                      int64_t step, ap_error *err, bool *out_fed) {
  ap_tensor_info info;
  *out_fed = false;
  if (!ap_plan_tensor(plan, tensor, &info) || !is_fed(in, &info) ||
      (step > 0 && !(in->file && info.is_batch)))
    return AP_OK;
  if (!in->file) {
    *out_fed = true;
    return ap_session_feed_seeded(session, tensor, err);
  }
  ap_stored_tensor stored;
  AP_TRY(ap_tensor_file_find(in->file, info.name, err, &stored));
  *out_fed = step == 0 || has_batches(&info, &stored);
  if (!*out_fed)
    return AP_OK;
  int64_t number = has_batches(&info, &stored) ? in->first_batch + step : 0;
  stored_batch batch = {in, &stored, info.dtype, number * (info.bytes / ap_dtype_bytes(info.dtype)),
                        needs_converting(&info, &stored)};
  return ap_session_feed_runs(session, tensor, &(ap_element_source){read_run, release_runs, &batch},
                              err);
}
