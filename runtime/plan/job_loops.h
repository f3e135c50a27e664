/* A list of jobs as loops, which is how files and the dialect keep it: a schedule's steady state
 * takes the same room for any number of micro-batches. */
#ifndef AP_RUNTIME_PLAN_JOB_LOOPS_H
#define AP_RUNTIME_PLAN_JOB_LOOPS_H

#include "runtime/plan/plan.h"

/* Runs its jobs `turns` times. Each turn adds `step` to their micro-batches. */
typedef struct ap_job_loop {
  int64_t turns, step;
  int64_t num_jobs;
  const ap_job *jobs;
} ap_job_loop;

typedef AP_VEC(ap_job_loop) ap_job_loops;

/* The loops point into `jobs`. Jobs that repeat nothing make loops of one turn. False if memory ran
 * out. */
bool ap_roll_jobs(const ap_job *jobs, int64_t count, ap_arena *arena, ap_job_loops *out_loops);

/* Gives the program its jobs. `*total_jobs` counts those of the plan, and is held to AP_MAX_JOBS.
 */
AP_NODISCARD ap_status ap_unroll_jobs(const ap_job_loops *loops, int64_t *total_jobs,
                                      ap_arena *arena, ap_error *err, ap_plan_program *program);

#endif
