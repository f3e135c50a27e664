/* Builders of the ops in sequences.c, for a function that has layouts. */
#ifndef AP_IR_OPS_SEQUENCES_H
#define AP_IR_OPS_SEQUENCES_H

#include "ir/builder.h"

/* `x`, whose dim is whole, in the zigzag order of that many blocks and split over `axes`. */
MlirValue ap_build_zigzag(ap_builder *builder, MlirValue x, int dim, int64_t blocks, ap_axes axes);
/* The reverse, with the dim whole. `reason` is that of the gather, if it needs one. */
MlirValue ap_build_true_order(ap_builder *builder, MlirValue x, int dim, int64_t blocks,
                              const char *reason);

/* Each rank's block of the dim from `start` on, as a block of a dim of `size`; zeros beyond it. */
MlirValue ap_build_block_slice(ap_builder *builder, MlirValue x, int dim, int64_t start,
                               int64_t size);
/* Joins such slices again. */
MlirValue ap_build_block_concat(ap_builder *builder, int count, const MlirValue *parts, int dim);
/* Each rank gets the block of the one before it. */
MlirValue ap_build_rotate(ap_builder *builder, MlirValue x, int dim);
/* In f32, of two values in one layout. The sum so far is stored, so its terms can be freed. */
MlirValue ap_build_running_sum(ap_builder *builder, MlirValue sum, MlirValue term);

#endif
