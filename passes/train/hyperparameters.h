/* The scalars of a parameter's update. The options fix them, unless the parameter has an
 * `ap.group`: then they are that row of an input, and may change from step to step. */
#ifndef AP_PASSES_TRAIN_HYPERPARAMETERS_H
#define AP_PASSES_TRAIN_HYPERPARAMETERS_H

#include "passes/passes.h"

#define AP_GROUP_TABLE "optimizer.groups"

enum { AP_MAX_GROUPS = 1 << 16 };

/* The columns of that input, which docs/ops.md describes. It holds 1 - beta, of which f32 keeps the
 * digits that matter. */
typedef enum ap_group_column {
  AP_GROUP_RATE,
  AP_GROUP_DECAY,
  AP_GROUP_PENALTY,
  AP_GROUP_MOMENTUM,
  AP_GROUP_NESTEROV,
  AP_GROUP_BETA1_REST,
  AP_GROUP_BETA2_REST,
  AP_GROUP_EPS,
  AP_GROUP_EARLIER_STEPS,
  AP_NUM_GROUP_COLUMNS,
} ap_group_column;

typedef struct ap_coefficient {
  double fixed;
  MlirValue fed; /* null if it is fixed */
} ap_coefficient;

typedef struct ap_hyperparameters {
  MlirValue rate;
  ap_coefficient penalty; /* times the weight, it joins the gradient */
  /* SGD */
  ap_coefficient momentum;
  MlirValue is_nesterov; /* null for never */
  /* AdamW */
  ap_coefficient betas[2], rests[2];
  MlirValue shrink, step_size, correction, eps;
} ap_hyperparameters;

/* `skipped` counts the steps that left out their update, and may be null. */
ap_hyperparameters ap_fixed_hyperparameters(ap_builder *builder, const ap_option_values *options,
                                            MlirValue skipped);
ap_hyperparameters ap_fed_hyperparameters(ap_builder *builder, ap_optimizer optimizer,
                                          MlirValue table, int64_t group, MlirValue skipped);

MlirValue ap_build_times(ap_builder *builder, MlirValue x, ap_coefficient coefficient);

/* The argument's `ap.group`, or -1 if it has none. */
AP_NODISCARD ap_status ap_read_group(MlirOperation function, int64_t argument, ap_error *err,
                                     int64_t *out_group);

#endif
