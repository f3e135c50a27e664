/* Work outside a step on which all ranks must come to one answer, in threads or in processes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/session/session.h"

typedef struct sharing {
  char *entries;
  int64_t bytes;
} sharing;

static ap_status share_rank(ap_session *session, ap_executor *executor, void *context,
                            ap_error *err) {
  const sharing *s = context;
  return ap_processes_gather(session, executor, s->entries + executor->rank * s->bytes, s->bytes,
                             s->entries, err);
}

ap_status ap_session_share(ap_session *session, void *entries, int64_t bytes, ap_error *err) {
  if (!session->launcher)
    return AP_OK;
  return ap_session_each_rank(session, share_rank, &(sharing){entries, bytes}, err);
}

ap_status ap_session_agree(ap_session *session, int64_t own, ap_error *err, int64_t *out_largest) {
  *out_largest = own;
  AP_TAKE_TURN(session, err);
  if (!session->launcher)
    return AP_OK;
  session->votes[session->first_rank] = own;
  AP_TRY(ap_session_share(session, session->votes, sizeof *session->votes, err));
  for (int64_t rank = 0; rank < session->plan->world_size; rank++)
    *out_largest = ap_max(*out_largest, session->votes[rank]);
  return AP_OK;
}

typedef struct attempt {
  ap_rank_task *task;
  void *context;
  ap_error *errors; /* by rank of the world */
} attempt;

static ap_status attempt_rank(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  (void)err;
  const attempt *a = context;
  session->votes[executor->rank] =
      a->task(session, executor, a->context, &a->errors[executor->rank]);
  return AP_OK;
}

static ap_status attempt_in(ap_session *session, attempt *a, ap_error *err) {
  AP_TRY(ap_session_each_rank(session, attempt_rank, a, err));
  AP_TRY(ap_session_share(session, session->votes, sizeof *session->votes, err));
  for (int64_t rank = 0; rank < session->plan->world_size; rank++) {
    if (session->votes[rank] == AP_OK)
      continue;
    AP_TRY(ap_session_share(session, a->errors, sizeof *a->errors, err));
    *err = a->errors[rank];
    /* Its machine may be the cause. */
    if (session->launcher && rank > 0)
      ap_error_prefix(err, "rank %" PRId64, rank);
    return (ap_status)session->votes[rank];
  }
  return AP_OK;
}

ap_status ap_session_attempt(ap_session *session, ap_rank_task *task, void *context,
                             ap_error *err) {
  attempt a = {task, context, calloc((size_t)session->plan->world_size, sizeof *a.errors)};
  ap_status status = a.errors ? attempt_in(session, &a, err) : ap_out_of_memory(err);
  free(a.errors);
  return status;
}
