/* What the two halves of ZeRO share: zero.c splits gradients, and so state; zero_params.c splits
 * parameters. */
#ifndef AP_PASSES_MEMORY_ZERO_H
#define AP_PASSES_MEMORY_ZERO_H

#include "passes/passes.h"

typedef struct ap_zero_param {
  MlirValue value;
  const ap_type *type; /* as its users compute with it */
  ap_layout split;
  ap_axis_set axis;
  bool moves_rows;     /* a table that stays split, while the rows that are looked up travel */
  bool stays;          /* its gathered value serves the backward pass too */
  unsigned wide_roles; /* bit i: an op of role i needs more of it than bf16 holds */
  MlirValue narrow;    /* its block in bf16, once that is made */
} ap_zero_param;

typedef struct ap_zero_state {
  ap_program *program;
  MlirOperation function;
  const ap_option_values *options;
  ap_map params; /* by value; only those that can be split further */
  AP_VEC(ap_zero_param *) list;
} ap_zero_state;

static inline ap_zero_param *ap_zero_param_of(const ap_zero_state *zero, MlirValue value) {
  return ap_map_find(&zero->params, &value, sizeof value);
}

/* Such as a norm's weight or a bias: all of a model's together are not worth freeing. */
static inline bool ap_is_small_vector(const ap_type *type) {
  return type->rank == 1 && type->shape[0] <= 1 << 16;
}

/* Sets `moves_rows`, and the split that goes with it, where that moves fewer bytes. The split in
 * which a session holds the table, if there is one, decides instead. */
AP_NODISCARD ap_status ap_zero_weigh_table(ap_zero_state *zero, ap_zero_param *param,
                                           const ap_layout *held);
/* For such a table: its gradient, made in its split from the operands of `scatter`. */
MlirValue ap_zero_table_gradient(ap_builder *builder, const ap_zero_param *param,
                                 MlirOperation scatter);

/* Stores each parameter split, and gathers it where it is used. */
AP_NODISCARD ap_status ap_zero_split_params(ap_zero_state *zero);

#endif
