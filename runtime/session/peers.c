/* What a caller needs to keep its own objects alike in all processes, and in a later session. */
#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

int64_t ap_session_processes(const ap_session *session) {
  AP_AWAIT_TURN(session);
  return session->launcher ? session->plan->world_size : 1;
}

ap_status ap_session_all_gather(ap_session *session, const int64_t *own, int64_t count,
                                int64_t *all, ap_error *err) {
  AP_TAKE_TURN(session, err);
  if (count < 0 || count > INT32_MAX)
    return ap_fail(err, AP_INVALID, "cannot gather %" PRId64 " numbers", count);
  if (count == 0)
    return AP_OK;
  int64_t bytes = count * (int64_t)sizeof *own;
  memcpy(all + session->first_rank * count, own, (size_t)bytes);
  return ap_session_share(session, all, bytes, err);
}

ap_status ap_session_from_first(ap_session *session, void *data, int64_t bytes, ap_error *err) {
  AP_TAKE_TURN(session, err);
  if (bytes < 0)
    return ap_fail(err, AP_INVALID, "cannot send %" PRId64 " bytes", bytes);
  return ap_session_broadcast(session, data, bytes, err);
}

/* The binding in which the rank has all of the tensor, or -1. */
static int64_t whole_copy(const ap_plan *plan, int64_t tensor, int64_t rank) {
  for (int64_t copy = plan->first_copies[tensor]; copy >= 0; copy = plan->next_copies[copy]) {
    const ap_type *type = &plan->types[plan->bindings[copy].type];
    ap_box box;
    if (!type->layout.pending && ap_type_block(type, rank, &box) &&
        ap_box_elements(&box) == ap_type_elements(type))
      return copy;
  }
  return -1;
}

bool ap_plan_is_replicated(const ap_plan *plan, int64_t tensor) {
  bool is_whole = tensor >= 0 && tensor < plan->num_tensors;
  for (int64_t rank = 0; is_whole && rank < plan->world_size; rank++)
    is_whole = whole_copy(plan, tensor, rank) >= 0;
  return is_whole;
}

typedef struct local_read {
  int64_t binding, bytes;
  void *data;
} local_read;

static ap_status read_local(ap_session *session, ap_executor *executor, void *context,
                            ap_error *err) {
  (void)session;
  const local_read *r = context;
  return executor->device->table->read(executor->device, r->data,
                                       ap_bound_region(executor, r->binding).data, r->bytes, err);
}

ap_status ap_session_fetch_local(ap_session *session, int64_t tensor, void *data, int64_t bytes,
                                 ap_error *err) {
  AP_TAKE_TURN(session, err);
  if (!session->launcher)
    return ap_session_fetch(session, tensor, data, bytes, err);
  AP_TRY(ap_session_check_tensor(session, tensor, &bytes, err));
  AP_TRY(ap_session_check_fetchable(session, tensor, err));
  if (bytes == 0)
    return AP_OK;
  int64_t copy = whole_copy(session->plan, tensor, session->first_rank);
  if (copy < 0)
    return ap_fail(err, AP_UNAVAILABLE, "other processes hold parts of '%.200s'",
                   ap_tensor_binding(session->plan, tensor)->name);
  return ap_session_each_rank(session, read_local, &(local_read){copy, bytes, data}, err);
}

ap_status ap_session_set_steps_done(ap_session *session, int64_t steps, ap_error *err) {
  AP_TAKE_TURN(session, err);
  if (steps < 0 || steps > INT64_MAX / 2)
    return ap_fail(err, AP_INVALID, "%" PRId64 " is no count of steps", steps);
  session->steps_before = steps;
  session->steps.count = 0;
  return AP_OK;
}

int64_t ap_checksum(const void *data, size_t bytes) { return (int64_t)ap_hash(data, bytes); }
