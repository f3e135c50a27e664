/* The bytes that a stage's tensors take over a simulated step. */
#ifndef AP_EXPLAIN_MEMORY_H
#define AP_EXPLAIN_MEMORY_H

#include "explain/schedule.h"

enum { MEMORY_SLICES = 480 };

typedef struct memory_curve {
  int64_t resident;            /* inputs, parameters and optimizer state */
  int64_t live[MEMORY_SLICES]; /* the most in each equal slice of the step, `resident` included */
  int64_t highest;
} memory_curve;

/* `length` is that of the lane's schedule. */
AP_NODISCARD ap_status memory_follow(const ap_plan *plan, const lane *l, double length,
                                     ap_error *err, memory_curve *out_curve);

#endif
