#include "passes/train/hyperparameters.h"

MlirValue ap_build_times(ap_builder *builder, MlirValue x, ap_coefficient coefficient) {
  return coefficient.fed.ptr ? AP_MUL(builder, x, coefficient.fed)
                             : ap_build_scale(builder, x, coefficient.fixed);
}

static MlirValue one_minus(ap_builder *b, MlirValue x) {
  return AP_SUB(b, ap_build_constant(b, AP_F32, 1), x);
}

static void correct_bias(ap_builder *b, ap_hyperparameters *h, const MlirValue unbias[2]) {
  h->step_size = AP_DIV(b, h->rate, unbias[0]);
  MlirValue root = ap_build_unary(b, "ap.sqrt", unbias[1]);
  h->correction = AP_DIV(b, ap_build_constant(b, AP_F32, 1), root);
}

ap_hyperparameters ap_fixed_hyperparameters(ap_builder *builder, const ap_option_values *options,
                                            MlirValue skipped) {
  ap_hyperparameters h = {.rate = AP_BUILD(builder, "ap.learning_rate")};
  bool has_decay = options->weight_decay >= 0;
  if (options->optimizer == AP_OPTIMIZER_SGD) {
    h.penalty.fixed = has_decay ? options->weight_decay : 0;
    h.momentum.fixed = options->momentum;
    return h;
  }
  h.shrink =
      one_minus(builder, ap_build_scale(builder, h.rate, has_decay ? options->weight_decay : 0.01));
  MlirValue unbias[2];
  for (int i = 0; i < 2; i++) {
    h.betas[i].fixed = options->betas[i];
    h.rests[i].fixed = 1 - options->betas[i];
    unbias[i] = AP_BUILD(builder, "ap.bias_correction", .num_operands = skipped.ptr != NULL,
                         .operands = &skipped, .attrs = {{"beta", .real = options->betas[i]}});
  }
  correct_bias(builder, &h, unbias);
  h.eps = ap_build_constant(builder, AP_F32, options->eps);
  return h;
}

static MlirValue cell(ap_builder *b, MlirValue table, int64_t group, ap_group_column column) {
  MlirValue one = ap_build_slice(b, table, AP_DIMS(group, column), AP_DIMS(group + 1, column + 1));
  return ap_build_sum_all(b, one);
}

ap_hyperparameters ap_fed_hyperparameters(ap_builder *builder, ap_optimizer optimizer,
                                          MlirValue table, int64_t group, MlirValue skipped) {
  ap_builder *b = builder;
  ap_hyperparameters h = {.rate = cell(b, table, group, AP_GROUP_RATE)};
  h.penalty.fed = cell(b, table, group, AP_GROUP_PENALTY);
  if (optimizer == AP_OPTIMIZER_SGD) {
    h.momentum.fed = cell(b, table, group, AP_GROUP_MOMENTUM);
    h.is_nesterov = ap_build_cast(b, cell(b, table, group, AP_GROUP_NESTEROV), AP_I1);
    return h;
  }
  h.shrink = one_minus(b, AP_MUL(b, h.rate, cell(b, table, group, AP_GROUP_DECAY)));
  MlirValue earlier = ap_build_cast(b, cell(b, table, group, AP_GROUP_EARLIER_STEPS), AP_I64);
  MlirValue uncounted =
      skipped.ptr ? AP_SUB(b, skipped, earlier) : ap_build_unary(b, "ap.neg", earlier);
  MlirValue unbias[2];
  for (int i = 0; i < 2; i++) {
    h.rests[i].fed = cell(b, table, group, i == 0 ? AP_GROUP_BETA1_REST : AP_GROUP_BETA2_REST);
    h.betas[i].fed = one_minus(b, h.rests[i].fed);
    unbias[i] = AP_BUILD(b, "ap.bias_correction", AP_OPERANDS(uncounted, h.rests[i].fed));
  }
  correct_bias(b, &h, unbias);
  h.eps = cell(b, table, group, AP_GROUP_EPS);
  return h;
}

ap_status ap_read_group(MlirOperation function, int64_t argument, ap_error *err,
                        int64_t *out_group) {
  MlirAttribute group = ap_function_get(function, AP_ARGUMENTS, argument, "ap.group");
  *out_group = ap_count_of(group);
  if (!group.ptr)
    return AP_OK;
  if (*out_group < 0 || *out_group >= AP_MAX_GROUPS ||
      !ap_argument_is(function, argument, "ap.param"))
    return ap_fail(err, AP_INVALID, "ap.group belongs on an ap.param, and is from 0 to %d",
                   AP_MAX_GROUPS - 1);
  return AP_OK;
}
