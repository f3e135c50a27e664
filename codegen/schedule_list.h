/* The pipeline schedules, for the flag and for schedules.c: a name, whether the backward pass is
 * split into B and W, and the function there that lists a stage's jobs. Free of MLIR. */
#ifndef AP_CODEGEN_SCHEDULE_LIST_H
#define AP_CODEGEN_SCHEDULE_LIST_H

#include <stdbool.h>
#include <string.h>

/* Its chunks go down the stages and back up. */
#define AP_V_SCHEDULE "zbv"
#define AP_ZERO_BUBBLE_SCHEDULE "zb"

#define AP_SCHEDULES(ROW)                                                                          \
  ROW("fthenb", false, forwards_then_backwards)                                                    \
  ROW("1f1b", false, one_forward_one_backward)                                                     \
  ROW("vpp", false, one_forward_one_backward)                                                      \
  ROW(AP_ZERO_BUBBLE_SCHEDULE, true, zero_bubble)                                                  \
  ROW(AP_V_SCHEDULE, true, zero_bubble_v)

#define AP_DEFAULT_SCHEDULE "1f1b"

/* These take NULL for the default. */
static inline bool ap_is_v_schedule(const char *name) {
  return name && strcmp(name, AP_V_SCHEDULE) == 0;
}

#define AP_SPLITS_IF_NAMED(own, splits, ...) || ((splits) && strcmp(name, own) == 0)
static inline bool ap_splits_backward(const char *name) {
  return name && (false AP_SCHEDULES(AP_SPLITS_IF_NAMED));
}

#endif
