#include "codegen/schedules.h"

#include "base/checked.h"

/* Adds the stage's n-th job of a role, if it has that many. Micro-batches go in groups of one for
 * each stage, and a group passes through all of the stage's chunks before the next begins. */
static void add(ap_stage_jobs *jobs, ap_role role, int64_t n) {
  if (n < 0 || n >= jobs->num_chunks * jobs->num_micro_batches)
    return;
  int64_t first = n / (jobs->num_stages * jobs->num_chunks) * jobs->num_stages;
  int64_t group = ap_min(jobs->num_stages, jobs->num_micro_batches - first);
  int64_t within = n - first * jobs->num_chunks, pass = within / group;
  jobs->list[jobs->count++] = (ap_stage_job){
      role, first + within % group, role == AP_ROLE_FORWARD ? pass : jobs->num_chunks - 1 - pass};
}

/* `ahead` forwards, then one forward and one backward in turn, each weight gradient `behind` its
 * backward; none for -1. */
static void alternate(ap_stage_jobs *jobs, int64_t ahead, int64_t behind) {
  int64_t total = jobs->num_chunks * jobs->num_micro_batches;
  for (int64_t n = -ahead; n < total + ap_max(behind, 0); n++) {
    add(jobs, AP_ROLE_FORWARD, n + ahead);
    add(jobs, AP_ROLE_BACKWARD, n);
    if (behind >= 0)
      add(jobs, AP_ROLE_WEIGHT_GRAD, n - behind);
  }
}

/* Enough forwards to fill the time until the first backward comes back. */
static int64_t warm_up(const ap_stage_jobs *jobs) {
  int64_t later = jobs->num_stages - jobs->stage - 1;
  return jobs->num_chunks == 1 ? later : 2 * later + (jobs->num_chunks - 1) * jobs->num_stages;
}

static void forwards_then_backwards(ap_stage_jobs *jobs) {
  alternate(jobs, jobs->num_chunks * jobs->num_micro_batches, -1);
}

/* With several chunks on a stage, this is the interleaved schedule. */
static void one_forward_one_backward(ap_stage_jobs *jobs) { alternate(jobs, warm_up(jobs), -1); }

/* ZB-H1: later stages put off more weight gradients, which fill the end of the step. */
static void zero_bubble(ap_stage_jobs *jobs) { alternate(jobs, warm_up(jobs), jobs->stage); }

/* Adds the next job of a role and chunk, if there is one. `done` counts them. */
static void add_next(ap_stage_jobs *jobs, int64_t (*done)[2], ap_role role, int64_t chunk) {
  int64_t *count = &done[role - AP_ROLE_FORWARD][chunk];
  if (*count < jobs->num_micro_batches)
    jobs->list[jobs->count++] = (ap_stage_job){role, (*count)++, chunk};
}

/* ZB-V (Qi et al., 2024). A stage has an early chunk and a late one, whose backward comes soon
 * after its forward, so the pipeline fills and drains with no gap, in the memory of 1F1B. */
static void zero_bubble_v(ap_stage_jobs *jobs) {
  enum { EARLY, LATE };
  if (jobs->num_chunks != 2) {
    zero_bubble(jobs);
    return;
  }
  int64_t done[3][2] = {{0}}, before = jobs->stage, rest = jobs->num_stages - before;
  /* With too few micro-batches the pattern stays, and has holes. */
  int64_t total = ap_max(jobs->num_micro_batches, 2 * jobs->num_stages - 1);
  for (int64_t i = 0; i < 2 * rest - 1 + before; i++) {
    if (i >= 2 * rest - 1)
      add_next(jobs, done, AP_ROLE_FORWARD, LATE);
    add_next(jobs, done, AP_ROLE_FORWARD, EARLY);
  }
  for (int64_t i = 0; i < total - before; i++) {
    for (ap_role role = AP_ROLE_FORWARD; i >= rest && role <= AP_ROLE_WEIGHT_GRAD; role++)
      add_next(jobs, done, role, EARLY);
    for (ap_role role = AP_ROLE_FORWARD; role <= AP_ROLE_WEIGHT_GRAD; role++)
      add_next(jobs, done, role, LATE);
  }
  for (int64_t i = 0; i < jobs->num_stages; i++) {
    add_next(jobs, done, AP_ROLE_BACKWARD, EARLY);
    add_next(jobs, done, i < before ? AP_ROLE_BACKWARD : AP_ROLE_WEIGHT_GRAD, i < before);
  }
  for (int64_t i = 0; i < 2 * before; i++)
    add_next(jobs, done, AP_ROLE_WEIGHT_GRAD, i < before);
}

#define ROW(name, splits_backward, list) {(name), (splits_backward), (list)},

const ap_job_schedule *ap_find_job_schedule(MlirStringRef name) {
  static const ap_job_schedule schedules[] = {AP_SCHEDULES(ROW)};
  for (int i = 0; i < AP_COUNT(schedules); i++)
    if (ap_ref_is(name, schedules[i].name))
      return &schedules[i];
  return NULL;
}
