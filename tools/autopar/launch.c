#include "tools/autopar/launch.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/session/session.h"

/* The plan, the seed and the learning rates are the session's to compare. */
enum { STEPS, INPUT, OUTPUT, GRADS, CHECK, CHECKPOINT, EVERY, RESUME, NUM_COMPARED };
static const char *const compared_flags[NUM_COMPARED] = {[STEPS] = "steps",
                                                         [INPUT] = "input",
                                                         [OUTPUT] = "output",
                                                         [GRADS] = "grads",
                                                         [CHECK] = "check",
                                                         [CHECKPOINT] = "checkpoint",
                                                         [EVERY] = "checkpoint-every",
                                                         [RESUME] = "resume"};

ap_status launch_compare_flags(ap_session *session, const command *c, ap_error *err) {
  if (!session->launcher)
    return AP_OK;
  const int64_t own[NUM_COMPARED] = {[STEPS] = c->steps,
                                     [INPUT] = c->num_inputs > 0,
                                     [OUTPUT] = c->output != NULL,
                                     [GRADS] = c->grads,
                                     [CHECK] = c->check,
                                     [CHECKPOINT] = c->checkpoint != NULL,
                                     [EVERY] = c->checkpoint_every,
                                     [RESUME] = c->resume != NULL};
  int64_t (*all)[NUM_COMPARED];
  AP_TRY_NEW(&session->arena, all, session->plan->world_size, err);
  memcpy(all[session->first_rank], own, sizeof own);
  AP_TRY(ap_session_share(session, all, sizeof *all, err));
  for (int64_t rank = 1; rank < session->plan->world_size; rank++)
    for (int i = 0; i < NUM_COMPARED; i++)
      if (all[rank][i] != all[0][i]) {
        session->failed = true;
        return ap_fail(err, AP_INVALID,
                       "rank %" PRId64 " and rank 0 differ in --%s; every process needs the same",
                       rank, compared_flags[i]);
      }
  return AP_OK;
}

ap_status launch_follow(ap_session *session, int64_t *number, ap_error *err) {
  return ap_session_broadcast(session, number, sizeof *number, err);
}

ap_status launch_fail_together(ap_session *session, ap_status status, ap_error *err) {
  if (!session->launcher)
    return status;
  ap_error first = session->first_rank == 0 ? *err : (ap_error){""};
  AP_TRY(ap_session_broadcast(session, &first, sizeof first, err));
  session->failed = true;
  *err = first;
  return status;
}

static ap_status meet_at_end(ap_session *session, ap_error *err) {
  int64_t ignored;
  ap_status status = ap_session_agree(session, 0, err, &ignored);
  if (status != AP_OK)
    ap_error_prefix(err, "at the end of the run");
  return status;
}

/* The wait at exit, which is MPI's, has no timeout. After this one it is short. */
ap_status launch_conclude(ap_session *session, ap_status status, ap_error *err) {
  if (!session || !session->launcher)
    return status;
  if (status == AP_OK)
    return meet_at_end(session, err);
  ap_session_abandon(session, err);
  return status;
}

const char *launch_advice(const command *c) {
  ap_launcher launcher;
  ap_error ignored;
  return command_reads_standard_input(c) && ap_launcher_detect(&ignored, &launcher) == AP_OK &&
                 launcher.is_mpirun && launcher.rank == 1
             ? "note: mpirun gives its standard input to rank 0 alone; name a file instead\n"
             : "";
}

/* Rank 0 prints before the others hear of it, since the launcher ends it once they have exited. */
void launch_print_failure(const ap_error *err, const char *advice) {
  ap_launcher launcher;
  ap_error ignored;
  bool is_launched = ap_launcher_detect(&ignored, &launcher) == AP_OK && launcher.world_size > 1;
  if (launcher.rank == 0)
    fprintf(stderr, "autopar: %s\n%s", err->message, advice);
  if (is_launched && !ap_mpi_is_running())
    ap_launcher_withdraw(&launcher, err);
  if (is_launched && !ap_mpi_compare_last_words(err) && launcher.rank > 0)
    fprintf(stderr, "autopar: %s\n%s", err->message, advice);
}
