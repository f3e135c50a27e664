/* Runs one rank's program. All is derived once, so a step only walks a list of calls. */
#ifndef AP_RUNTIME_EXECUTOR_EXECUTOR_H
#define AP_RUNTIME_EXECUTOR_EXECUTOR_H

#include "runtime/executor/call.h"
#include "runtime/plan/forecast.h"

/* The caller sets the fields above the gap and zeroes the rest; all of those are borrowed. */
typedef struct ap_executor {
  const ap_plan *plan;
  const ap_plan_program *program;
  const ap_groupings *groupings;
  int64_t rank;
  ap_device *device;
  ap_endpoint *endpoint;

  ap_arena arena;
  ap_calls calls;
  int64_t *first_call; /* by instruction, and one past the last */
  ap_figures counted;  /* the traffic and the products of the last step's calls */
  /* NULL unless steps are timed: when each instruction of the last step began, then when the last
   * ended. */
  double *times;
} ap_executor;

/* Whether or not it fails, the caller ends with ap_executor_release(). */
AP_NODISCARD ap_status ap_executor_prepare(ap_executor *executor, ap_error *err);
void ap_executor_release(ap_executor *executor);

/* Makes room for `times`. */
AP_NODISCARD ap_status ap_executor_start_timing(ap_executor *executor, ap_error *err);

/* Writes `control`, runs the jobs, drains the streams and reads `control` back. */
AP_NODISCARD ap_status ap_executor_step(ap_executor *executor, ap_control *control, ap_error *err);

#endif
