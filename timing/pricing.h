/* What each instruction of a plan does, and how long it takes on the rank with the most of it. */
#ifndef AP_TIMING_PRICING_H
#define AP_TIMING_PRICING_H

#include "timing/costs.h"

typedef struct ap_price {
  ap_work work;
  double seconds; /* a named bucket's are all its first member's */
} ap_price;

/* By instruction, in `arena`. Routing is taken to be even, and both sides of a choice to run. */
AP_NODISCARD ap_status ap_price_program(const ap_plan *plan, const ap_plan_program *program,
                                        const ap_cluster *cluster, ap_arena *arena, ap_error *err,
                                        ap_price **out_prices);

#endif
