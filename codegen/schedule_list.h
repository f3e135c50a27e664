/* The pipeline schedules, for the flag and for schedules.c: a name, whether the backward pass is
 * split into B and W, and the function there that lists a stage's jobs. Free of MLIR. */
#ifndef AP_CODEGEN_SCHEDULE_LIST_H
#define AP_CODEGEN_SCHEDULE_LIST_H

/* Its chunks go down the stages and back up. */
#define AP_V_SCHEDULE "zbv"

#define AP_SCHEDULES(ROW)                                                                          \
  ROW("fthenb", false, forwards_then_backwards)                                                    \
  ROW("1f1b", false, one_forward_one_backward)                                                     \
  ROW("vpp", false, one_forward_one_backward)                                                      \
  ROW("zb", true, zero_bubble)                                                                     \
  ROW(AP_V_SCHEDULE, true, zero_bubble_v)

#define AP_DEFAULT_SCHEDULE "1f1b"

#endif
