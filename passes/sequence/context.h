/* What the parts of --ap-context-parallel share:
 *
 *   context_parallel.c    the pass, which finds the sequence's ops and splits them
 *   context_attention.c   how an attention's queries meet the other ranks' keys */
#ifndef AP_PASSES_SEQUENCE_CONTEXT_H
#define AP_PASSES_SEQUENCE_CONTEXT_H

#include "ir/ops/attention.h"
#include "passes/passes.h"

typedef struct ap_context_split {
  const ap_option_values *options;
  const char *axis;
  int64_t blocks;
  bool is_zigzag; /* otherwise the tokens stay in their order */
} ap_context_split;

/* 0 on a mesh that lacks the axis, or has it in another size. */
static inline ap_axes ap_context_axes(const ap_context_split *split, const ap_mesh *mesh) {
  ap_axes axes = ap_axes_of(ap_axis_named(mesh, split->axis));
  return ap_mesh_parts(mesh, axes) == split->blocks ? axes : 0;
}

/* The method that was asked for, if the op allows it, or else the one with the least traffic. */
ap_context_method ap_choose_context_method(ap_builder *builder, const ap_context_split *split,
                                           const ap_op *op);
/* The dim of an attention's tensor that is to come split under that method, or -1. */
int ap_context_dim(const ap_op *op, ap_context_method method, int tensor);
/* The attention again, from operands that are split so. Its result is split likewise. */
MlirValue ap_build_context_attention(ap_builder *builder, const ap_context_split *split,
                                     const ap_op *op, ap_context_method method,
                                     const MlirValue *operands);

#endif
