/* Feeds a tensor from a safetensors file, of which each rank reads only its own block. */
#include <inttypes.h>

#include "runtime/io/safetensors.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

typedef struct window {
  const char *path, *name;
  const int64_t *start;
  const ap_type *type;
  ap_tensor_file *file;
  ap_stored_tensor stored;
} window;

static ap_status open_window(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  window *w = context;
  if (executor != session->ranks)
    return AP_OK;
  AP_TRY(ap_tensor_file_open_unmapped(w->path, err, &w->file));
  AP_TRY(ap_tensor_file_find(w->file, w->name, err, &w->stored));
  bool fits = w->stored.rank == w->type->rank;
  for (int dim = 0; fits && dim < w->type->rank; dim++) {
    int64_t room = w->stored.shape[dim] - w->type->shape[dim];
    fits = w->start ? w->start[dim] >= 0 && w->start[dim] <= room : room == 0;
  }
  if (!fits)
    return ap_fail(err, AP_INVALID, "%s: '%.200s' does not have the shape of the plan's %s",
                   w->path, w->name, ap_shape_phrase(w->type).text);
  return AP_OK;
}

static ap_status read_window(void *context, int64_t first, int64_t count, void *target,
                             ap_error *err) {
  const window *w = context;
  const ap_type *type = w->type;
  int64_t run = 1; /* of elements that are neighbours in the file too */
  for (int dim = type->rank - 1; dim >= 0; dim--) {
    run *= type->shape[dim];
    if (type->shape[dim] != w->stored.shape[dim])
      break;
  }
  for (int64_t done = 0, length; done < count; done += length) {
    int64_t rest = first + done, index = 0, stride = 1;
    length = ap_min(run - rest % run, count - done);
    for (int dim = type->rank - 1; dim >= 0; dim--) {
      index += (rest % type->shape[dim] + (w->start ? w->start[dim] : 0)) * stride;
      rest /= type->shape[dim];
      stride *= w->stored.shape[dim];
    }
    AP_TRY(ap_stored_tensor_convert(&w->stored, index, length, type->dtype,
                                    (char *)target + done * ap_dtype_bytes(type->dtype), err));
  }
  return AP_OK;
}

static ap_status check_unchanged(ap_session *session, ap_executor *executor, void *context,
                                 ap_error *err) {
  return executor == session->ranks ? ap_tensor_file_check_unchanged(((window *)context)->file, err)
                                    : AP_OK;
}

static ap_status feed_window(ap_session *session, int64_t tensor, window *w, ap_error *err) {
  AP_TRY(ap_session_attempt(session, open_window, w, err));
  AP_TRY(ap_session_feed_runs(session, tensor,
                              &(ap_element_source){read_window, w, .is_common = true}, err));
  return ap_session_attempt(session, check_unchanged, w, err);
}

ap_status ap_session_feed_stored(ap_session *session, int64_t tensor, const char *path,
                                 const char *name, const int64_t *start, ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  if (!path || !name)
    return ap_fail(err, AP_INVALID, "the path or the name is null");
  window w = {
      .path = path, .name = name, .start = start, .type = ap_tensor_type(session->plan, tensor)};
  ap_status status = feed_window(session, tensor, &w, err);
  ap_tensor_file_close(w.file);
  return status;
}
