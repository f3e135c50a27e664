/* A step of a plan, played on a described cluster with a clock for each stream of each program. */
#ifndef AP_TIMING_PREDICTION_H
#define AP_TIMING_PREDICTION_H

#include "timing/pricing.h"

/* From the start of its first piece of work to the end of its last. */
typedef struct ap_job_time {
  double start, end;
} ap_job_time;

typedef struct ap_program_times {
  const ap_price *prices; /* by instruction */
  ap_job_time *jobs;
  double busy;
} ap_program_times;

/* The step is the sum of the work, the bubble and the exposed communication, each of which is the
 * mean over the programs. */
typedef struct ap_prediction {
  const ap_cluster *cluster;
  double step_seconds;
  double work_seconds[AP_NUM_WORK_KINDS]; /* those of collectives are mostly hidden */
  double bubble_seconds;                  /* idle, even if collectives took no time */
  double exposed_seconds;                 /* what collectives add */
  double mfu;
  int64_t peak_bytes;
  bool fits;
  ap_program_times *programs;
} ap_prediction;

/* For a checked plan, on its cluster or else the default one. `arena` owns the result. */
AP_NODISCARD ap_status ap_predict(const ap_plan *plan, ap_arena *arena, ap_error *err,
                                  ap_prediction *out_prediction);

#endif
