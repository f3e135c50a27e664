#include "runtime/host/team.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/host/bell.h"

/* Kernels keep tiles on the stack, so its size should not depend on the user's limits. */
enum { STACK_BYTES = 8 << 20 };

typedef struct member {
  ap_team *team;
  pthread_t thread;
  ap_bell start;
} member;

struct ap_team {
  bool spin;
  ap_team_task *task; /* NULL tells the members to leave */
  void *context;
  int64_t num_running, num_started;
  _Atomic int64_t unfinished;
  ap_bell finished;
  member members[];
};

static void *serve(void *argument) {
  member *self = argument;
  ap_team *team = self->team;
  for (uint32_t served = 0;; served++) {
    ap_bell_wait(&self->start, served, team->spin, INFINITY);
    if (!team->task)
      return NULL;
    team->task(team->context, self - team->members, team->num_running);
    if (atomic_fetch_sub(&team->unfinished, 1) == 1)
      ap_bell_ring(&team->finished);
  }
}

ap_status ap_team_start(int64_t size, bool spin, ap_error *err, ap_team **out_team) {
  *out_team = NULL;
  pthread_attr_t attributes;
  ap_team *team = calloc(1, sizeof *team + (size_t)size * sizeof *team->members);
  if (!team || pthread_attr_init(&attributes) != 0) {
    free(team);
    return ap_out_of_memory(err);
  }
  team->spin = spin;
  team->num_started = 1;
  int error = pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (!error && team->num_started < size) {
    member *next = &team->members[team->num_started];
    next->team = team;
    error = pthread_create(&next->thread, &attributes, serve, next);
    team->num_started += !error;
  }
  pthread_attr_destroy(&attributes);
  if (error) {
    ap_team_stop(team);
    return ap_fail(err, AP_UNAVAILABLE, "cannot start %" PRId64 " threads: %s", size,
                   strerror(error));
  }
  *out_team = team;
  return AP_OK;
}

void ap_team_stop(ap_team *team) {
  if (!team)
    return;
  team->task = NULL;
  for (int64_t i = 1; i < team->num_started; i++)
    ap_bell_ring(&team->members[i].start);
  for (int64_t i = 1; i < team->num_started; i++)
    pthread_join(team->members[i].thread, NULL);
  free(team);
}

void ap_team_run(ap_team *team, int64_t members, ap_team_task *task, void *context) {
  team->task = task;
  team->context = context;
  team->num_running = members;
  uint32_t peeked = ap_bell_peek(&team->finished);
  atomic_store(&team->unfinished, members - 1);
  for (int64_t i = 1; i < members; i++)
    ap_bell_ring(&team->members[i].start);
  task(context, 0, members);
  if (members > 1)
    ap_bell_wait(&team->finished, peeked, team->spin, INFINITY);
}
