/* Decides whether a plan's steps are replayed as CUDA graphs. NCCL needs all ranks to capture
 * alike, so if one cannot, all go on with eager steps. The first step is always eager: NCCL sets up
 * its connections then, which it cannot do in a capture. */
#include <stdlib.h>
#include <string.h>

#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* A graph takes memory for each call. A step this long is not held up by its launches. */
enum { LONGEST_CAPTURED_STEP = 1 << 17 };

static bool is_wanted(const ap_session *session) {
  const char *setting = getenv("AUTOPAR_CUDA_GRAPHS");
  bool wanted = !session->ranks->times && !(setting && strcmp(setting, "0") == 0);
  for (int64_t i = 0; i < session->plan->num_programs; i++)
    wanted &= ap_step_length(&session->plan->programs[i]) <= LONGEST_CAPTURED_STEP;
  return wanted;
}

static ap_status capture_rank(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  (void)session, (void)context;
  return ap_executor_capture(executor, err);
}

static void drop_graph(void *context, int64_t member, int64_t members) {
  (void)members;
  ap_executor_drop_graph(&((ap_session *)context)->ranks[member]);
}

ap_status ap_session_capture(ap_session *session, ap_error *err) {
  ap_hosted_plan *hosted = session->hosted;
  if (!session->ranks->device->table->gpu || !hosted->has_run || hosted->has_tried_capture)
    return AP_OK;
  hosted->has_tried_capture = true;
  int64_t any_declines;
  AP_TRY(ap_session_agree(session, !is_wanted(session), err, &any_declines));
  ap_status status = any_declines ? AP_OK : ap_session_attempt(session, capture_rank, NULL, err);
  if (status == AP_OK || session->failed)
    return status;
  ap_session_run_team(session, drop_graph, session);
  ap_error note = *err;
  ap_error_prefix(&note, "steps are launched call by call, since no CUDA graph could be captured");
  return ap_session_warn(session, note.message, err);
}
