#include "tools/autopar/watchdog.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/checked.h"
#include "runtime/session/session.h"
#include "tools/autopar/signals.h"

/* For the ranks to end by themselves, with a message that names their collective. */
static const double grace_seconds = 1;
/* Shorter than the second between mpirun's SIGTERM and its SIGKILL. */
static const double notable_wait_seconds = 0.5;

/* A rank that is still in a step which another has finished, or -1. */
static int64_t find_straggler(const ap_session *session, int64_t *out_step) {
  *out_step = 0;
  for (int64_t rank = 0; rank < session->num_ranks; rank++)
    *out_step = ap_max(*out_step, session->last_finished[rank]);
  for (int64_t rank = 0; rank < session->num_ranks; rank++)
    if (session->last_finished[rank] < *out_step)
      return rank;
  return -1;
}

static void end_process(const char *message) {
  fprintf(stderr, "autopar: %s\n", message);
  _exit(EXIT_FAILURE);
}

static void *watch_threads(void *argument) {
  watchdog *dog = argument;
  const ap_session *session = dog->session;
  double timeout = session->config.timeout_seconds;
  ap_patience clock = ap_patience_start();
  double last_healthy = 0, last_level = 0;
  for (int64_t watched_step = 0, step;
       !ap_bell_wait(&dog->dismissal, 0, false, clock.last_look + AP_PATIENCE_TICK_SECONDS);
       watched_step = step) {
    double now = ap_patience_spent(&clock);
    int64_t straggler = find_straggler(session, &step);
    if (straggler < 0 || step != watched_step)
      last_level = now;
    if (!session->has_first_failure)
      last_healthy = now;
    if (now - last_healthy > grace_seconds)
      end_process(session->first_failure.message);
    if (now == last_healthy && now - last_level > timeout + grace_seconds) {
      ap_error err;
      ap_error_set(&err,
                   "timed out after %g s at the end of step %" PRId64 ", waiting for rank %" PRId64,
                   timeout, step, straggler);
      end_process(err.message);
    }
  }
  return NULL;
}

static void note_wait(void *context, const ap_wait_place *place, double waited_seconds) {
  watchdog *dog = context;
  if (dog->has_spoken || waited_seconds < notable_wait_seconds || !signals_received())
    return;
  dog->has_spoken = true;
  fprintf(stderr, "note: rank %" PRId64 " is told to stop while it waits in %s\n",
          dog->session->first_rank, ap_wait_phrase(place).text);
}

/* Without a thread to spare, the run goes unwatched. */
void watchdog_start(ap_session *session, watchdog *out_dog) {
  *out_dog = (watchdog){.session = session};
  session->observer = (ap_wait_observer){note_wait, out_dog};
  out_dog->has_thread =
      session->num_ranks > 1 && pthread_create(&out_dog->thread, NULL, watch_threads, out_dog) == 0;
}

void watchdog_stop(watchdog *dog) {
  dog->session->observer = (ap_wait_observer){0};
  ap_bell_ring(&dog->dismissal);
  if (dog->has_thread)
    pthread_join(dog->thread, NULL);
}
