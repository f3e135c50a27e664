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
                                     [INPUT] = c->input != NULL,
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

static ap_status follow_on_rank(ap_session *session, ap_executor *executor, void *number,
                                ap_error *err) {
  return ap_processes_broadcast(session, executor, number, sizeof(int64_t), err);
}

ap_status launch_follow(ap_session *session, int64_t *number, ap_error *err) {
  return session->launcher ? ap_session_each_rank(session, follow_on_rank, number, err) : AP_OK;
}

static ap_status meet_on_rank(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  (void)context;
  int64_t *all;
  AP_TRY_NEW(&session->arena, all, session->plan->world_size, err);
  ap_status status = ap_processes_gather(session, executor, all, sizeof *all, all, err);
  if (status != AP_OK)
    ap_error_prefix(err, "at the end of the run");
  return status;
}

/* The wait at exit, which is MPI's, has no timeout. After this one it is short. */
ap_status launch_conclude(ap_session *session, ap_status status, ap_error *err) {
  if (!session || !session->launcher)
    return status;
  if (status == AP_OK)
    return ap_session_each_rank(session, meet_on_rank, NULL, err);
  ap_session_abandon(session, err);
  return status;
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
