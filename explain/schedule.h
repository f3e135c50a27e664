/* The predicted step as lanes of jobs, one for each program. */
#ifndef AP_EXPLAIN_SCHEDULE_H
#define AP_EXPLAIN_SCHEDULE_H

#include "timing/prediction.h"

typedef struct lane {
  const ap_plan_program *program;
  const ap_program_times *times;
  char *roles;         /* by job: its kind, or for a transfer the kind of the job that it feeds */
  double *work_before; /* by instruction, and one past the last: seconds of compute */
} lane;

typedef struct schedule {
  ap_prediction prediction;
  lane *lanes; /* by program */
  double length;
} schedule;

/* For a checked plan. `arena` owns the result. */
AP_NODISCARD ap_status schedule_simulate(const ap_plan *plan, ap_arena *arena, ap_error *err,
                                         schedule *out_schedule);

#endif
