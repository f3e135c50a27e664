/* Pipeline schedules. Each is one function that lists a stage's jobs in the order that it prefers.
 */
#ifndef AP_CODEGEN_SCHEDULES_H
#define AP_CODEGEN_SCHEDULES_H

#include "codegen/schedule_list.h"
#include "ir/origin.h"

typedef struct ap_stage_job {
  ap_role role;
  int64_t micro_batch;
  int64_t chunk; /* among the stage's own */
} ap_stage_job;

typedef struct ap_stage_jobs {
  int64_t stage, num_stages, num_chunks, num_micro_batches;
  int64_t count;
  ap_stage_job *list; /* has room for one job of each role, chunk and micro-batch */
} ap_stage_jobs;

typedef struct ap_job_schedule {
  const char *name;
  bool splits_backward; /* into B and W */
  void (*list)(ap_stage_jobs *jobs);
} ap_job_schedule;

/* NULL if there is none of that name. */
const ap_job_schedule *ap_find_job_schedule(MlirStringRef name);

#endif
