/* --lr-schedule: the part of the learning rate that each step gets. */
#ifndef AP_TOOLS_AUTOPAR_LR_SCHEDULE_H
#define AP_TOOLS_AUTOPAR_LR_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/layout.h"

/* {0} is constant. */
typedef struct lr_schedule {
  int64_t warmup_steps;
  bool decays;
  int64_t total_steps; /* warm-up included; 0 for the length of the run */
  double floor;        /* the part at which the decay ends */
} lr_schedule;

AP_NODISCARD ap_status lr_schedule_parse(const char *text, ap_error *err,
                                         lr_schedule *out_schedule);

/* One spelling for each schedule; empty for a constant one. */
ap_phrase lr_schedule_phrase(const lr_schedule *schedule);

/* For the step that follows `done` others, in a run that ends after `run_steps`. */
double lr_schedule_factor(const lr_schedule *schedule, int64_t done, int64_t run_steps);

#endif
