/* Decides whether a plan's steps are replayed as CUDA graphs. NCCL needs all ranks to capture
 * alike, so if one cannot, all go on with eager steps. The first step is always eager: NCCL sets up
 * its connections then, which it cannot do in a capture. */
#include <stdlib.h>
#include <string.h>

#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* A graph takes memory for each call. A step this long is not held up by its launches. */
enum { LONGEST_CAPTURED_STEP = 1 << 17 };

/* A replayed step cannot be abandoned, and mpirun leaves 2 s for it and the save. */
static const double longest_awaited_seconds = 0.5;

static bool is_too_long_to_await(const ap_session *session) {
  int64_t done = session->steps.count;
  return session->ranks->gate &&
         (done == 0 || session->steps.items[done - 1].seconds > longest_awaited_seconds);
}

static bool is_wanted(const ap_session *session) {
  const char *setting = getenv("AUTOPAR_CUDA_GRAPHS");
  bool wanted = !session->ranks->times && !(setting && strcmp(setting, "0") == 0);
  for (int64_t i = 0; i < session->plan->num_programs; i++) {
    const ap_plan_program *program = &session->plan->programs[i];
    wanted &= ap_step_length(program) <= LONGEST_CAPTURED_STEP;
    /* A test or a round makes the host wait, which a graph cannot. */
    for (int64_t j = 0; j < program->num_instructions; j++)
      wanted &= program->instructions[j].opcode != AP_OP_TEST &&
                program->instructions[j].opcode != AP_OP_ROUND;
  }
  return wanted;
}

typedef struct capture {
  ap_status status;
  ap_error err;
} capture;

/* A failure inside NCCL takes the communicators with it, so eager steps cannot follow. */
static ap_status capture_rank(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  capture *own = (capture *)context + (executor - session->ranks);
  own->status = ap_executor_capture(executor, &own->err);
  if (own->status == AP_OK || executor->endpoint->table->drain(executor->endpoint, err) == AP_OK)
    return AP_OK;
  *err = own->err;
  ap_error_prefix(err, "capturing a CUDA graph, which AUTOPAR_CUDA_GRAPHS=0 turns off");
  return own->status;
}

static ap_status tell_outcome(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  const capture *own = (capture *)context + (executor - session->ranks);
  *err = own->err;
  return own->status;
}

static ap_status capture_all(ap_session *session, ap_error *err) {
  capture *captures = calloc((size_t)session->num_ranks, sizeof *captures);
  ap_status status =
      captures ? ap_session_each_rank(session, capture_rank, captures, err) : ap_out_of_memory(err);
  if (status == AP_OK)
    status = ap_session_attempt(session, tell_outcome, captures, err);
  free(captures);
  return status;
}

static void drop_graph(void *context, int64_t member, int64_t members) {
  (void)members;
  ap_executor_drop_graph(&((ap_session *)context)->ranks[member]);
}

ap_status ap_session_capture(ap_session *session, ap_error *err) {
  ap_hosted_plan *hosted = session->hosted;
  if (!session->ranks->device->table->gpu || !hosted->has_run || hosted->has_tried_capture)
    return AP_OK;
  enum { NONE, TOO_LONG, UNWANTED };
  int64_t objection = !is_wanted(session)             ? UNWANTED
                      : is_too_long_to_await(session) ? TOO_LONG
                                                      : NONE;
  AP_TRY(ap_session_agree(session, objection, err, &objection));
  /* The first step's time includes NCCL's setting up. */
  hosted->has_tried_capture = objection != TOO_LONG || session->steps.count > 1;
  ap_status status = objection != NONE ? AP_OK : capture_all(session, err);
  if (status == AP_OK || session->failed)
    return status;
  ap_session_run_team(session, drop_graph, session);
  ap_error note = *err;
  ap_error_prefix(&note, "steps are launched call by call, since no CUDA graph could be captured");
  return ap_session_warn(session, note.message, err);
}
