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

/* Since when something has had its value. */
typedef struct streak {
  int64_t value;
  double start;
} streak;

/* A value of 0 stands for nothing, which has no length. */
static double length_of(streak *s, int64_t value, double now) {
  if (value == 0 || value != s->value)
    *s = (streak){value, now};
  return now - s->start;
}

typedef struct watch {
  ap_session *session;
  streak failure, lag, wait;
  bool has_noted_wait;
} watch;

static ap_status check_session(watch *w, double now, ap_error *err) {
  ap_session *session = w->session;
  double timeout = session->config.timeout_seconds;
  if (session->has_first_failure) {
    *err = session->first_failure;
    return length_of(&w->failure, 1, now) > grace_seconds ? AP_FAILED : AP_OK;
  }
  int64_t step, straggler = find_straggler(session, &step);
  if (length_of(&w->lag, straggler < 0 ? 0 : step, now) > timeout + grace_seconds)
    return ap_fail(err, AP_FAILED,
                   "timed out after %g s at the end of step %" PRId64 ", waiting for rank %" PRId64,
                   timeout, step, straggler);

  ap_wait_place place;
  int64_t postings = ap_wait_board_read(&session->board, &place);
  double waited = length_of(&w->wait, place.call ? postings : 0, now);
  if (waited > timeout + grace_seconds)
    return ap_fail(err, AP_FAILED, "rank %" PRId64 ": timed out after %g s in %s",
                   session->first_rank, timeout, ap_wait_phrase(&place).text);
  if (waited > notable_wait_seconds && signals_received() && !w->has_noted_wait) {
    w->has_noted_wait = true;
    fprintf(stderr, "note: rank %" PRId64 " is told to stop while it waits in %s\n",
            session->first_rank, ap_wait_phrase(&place).text);
  }
  return AP_OK;
}

static void *keep_watch(void *argument) {
  watchdog *dog = argument;
  watch w = {.session = dog->session};
  ap_patience clock = ap_patience_start();
  ap_error err;
  while (!ap_bell_wait(&dog->dismissal, 0, false, clock.last_look + AP_PATIENCE_TICK_SECONDS))
    if (check_session(&w, ap_patience_spent(&clock), &err) != AP_OK) {
      fprintf(stderr, "autopar: %s\n", err.message);
      _exit(EXIT_FAILURE);
    }
  return NULL;
}

/* Without a thread to spare, the run goes unwatched. */
void watchdog_start(ap_session *session, watchdog *out_dog) {
  *out_dog = (watchdog){.session = session};
  out_dog->has_thread = session->plan->world_size > 1 &&
                        pthread_create(&out_dog->thread, NULL, keep_watch, out_dog) == 0;
}

void watchdog_stop(watchdog *dog) {
  ap_bell_ring(&dog->dismissal);
  if (dog->has_thread)
    pthread_join(dog->thread, NULL);
}
