/* Ops as work for the model of time. */
#ifndef AP_PASSES_WORK_H
#define AP_PASSES_WORK_H

#include "ir/op.h"
#include "passes/options.h"
#include "timing/costs.h"

/* The cluster that was named, or else the target's default. */
static inline const ap_cluster *ap_cluster_in(const ap_option_values *values) {
  return values->cluster ? values->cluster : ap_default_cluster(values->target);
}

/* The whole of an op with results, on one device. An element-wise op mostly fuses
 * with its neighbours, so only its result counts. */
ap_work ap_work_of(const ap_op *op, const ap_option_values *values);

/* Its gradient's arithmetic, as a multiple of its own. Bit i of `wanted` is for operand i. */
double ap_backward_factor(const ap_op *op, uint64_t wanted);

#endif
