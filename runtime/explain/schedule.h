/* A step played in simulated time, with a lane for each program.
 *
 * A matrix product takes as long as it has operations, and all else takes no time. A sender never
 * waits; what it sends holds back the job that needs it. */
#ifndef AP_RUNTIME_EXPLAIN_SCHEDULE_H
#define AP_RUNTIME_EXPLAIN_SCHEDULE_H

#include "runtime/plan/plan.h"

/* Instructions of one job that run without a pause. A lane's stretches cover its step, in order. */
typedef struct stretch {
  int64_t job, first, count;
  double start, end;
} stretch;

typedef struct lane {
  const ap_plan_program *program;
  char *roles;         /* by job: its kind, or for a transfer the kind of the job that it feeds */
  double *work_before; /* by instruction, and one past the last */
  AP_VEC(stretch) stretches;
  double busy;
} lane;

typedef struct schedule {
  lane *lanes; /* by program */
  double length;
  double bubble; /* the part of all lanes' time that is idle */
} schedule;

/* For a checked plan. `arena` owns the result. */
AP_NODISCARD ap_status schedule_simulate(const ap_plan *plan, ap_arena *arena, ap_error *err,
                                         schedule *out_schedule);

#endif
