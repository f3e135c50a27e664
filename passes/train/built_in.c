/* SGD and AdamW as update functions of scalars, with PyTorch's arithmetic. */
#include "passes/train/update.h"

/* The settings of a group, which docs/reference/optimizers.md describes. They hold 1 - beta, of
 * which f32 keeps the digits that matter. */
enum {
  RATE,
  DECAY,
  PENALTY,
  MOMENTUM,
  NESTEROV,
  BETA1_REST,
  BETA2_REST,
  EPS,
  EARLIER_STEPS,
  NUM_SETTINGS,
};

typedef struct maker {
  ap_builder *b;
  const ap_option_values *options;
  bool reads_group;
  MlirValue weight, gradient, states[2], settings[NUM_SETTINGS];
  MlirValue next[3];
} maker;

static MlirValue one_minus(ap_builder *b, MlirValue x) {
  return AP_SUB(b, ap_build_constant(b, AP_F32, 1), x);
}

static MlirValue times(const maker *m, MlirValue x, MlirValue setting, double fixed) {
  return m->reads_group ? AP_MUL(m->b, x, setting) : ap_build_scale(m->b, x, fixed);
}

static MlirValue rate_of(const maker *m) {
  return m->reads_group ? m->settings[RATE] : AP_BUILD(m->b, "ap.learning_rate");
}

static MlirValue with_penalty(const maker *m, double fixed) {
  if (!m->reads_group && fixed <= 0)
    return m->gradient;
  return AP_ADD(m->b, m->gradient, times(m, m->weight, m->settings[PENALTY], fixed));
}

static void sgd(maker *m) {
  ap_builder *b = m->b;
  MlirValue rate = rate_of(m), momentum = m->settings[MOMENTUM];
  MlirValue gradient = with_penalty(m, m->options->weight_decay), direction = gradient;
  if (m->options->momentum != 0)
    direction = m->next[1] =
        AP_ADD(b, times(m, m->states[0], momentum, m->options->momentum), gradient);
  if (m->options->momentum != 0 && m->reads_group) {
    /* PyTorch leaves the buffer alone while the momentum is 0. */
    m->next[1] = ap_build_select(b, ap_build_cast(b, momentum, AP_I1), direction, m->states[0]);
    MlirValue ahead = AP_ADD(b, gradient, AP_MUL(b, direction, momentum));
    direction =
        ap_build_select(b, ap_build_cast(b, m->settings[NESTEROV], AP_I1), ahead, direction);
  }
  m->next[0] = AP_SUB(b, m->weight, AP_MUL(b, direction, rate));
}

static MlirValue bias_correction(const maker *m, int moment) {
  ap_builder *b = m->b;
  if (!m->reads_group)
    return AP_BUILD(b, "ap.bias_correction",
                    .attrs = {{"beta", .real = m->options->betas[moment]}});
  MlirValue earlier = ap_build_cast(b, m->settings[EARLIER_STEPS], AP_I64);
  return AP_BUILD(
      b, "ap.bias_correction",
      AP_OPERANDS(ap_build_unary(b, "ap.neg", earlier), m->settings[BETA1_REST + moment]));
}

static MlirValue blend(const maker *m, int moment, MlirValue news) {
  MlirValue rest = m->settings[BETA1_REST + moment];
  double beta = m->options->betas[moment];
  news = times(m, news, rest, 1 - beta);
  return AP_ADD(m->b, times(m, m->states[moment], rest.ptr ? one_minus(m->b, rest) : rest, beta),
                news);
}

static void adamw(maker *m) {
  ap_builder *b = m->b;
  double decay = m->options->weight_decay >= 0 ? m->options->weight_decay : AP_ADAMW_DECAY;
  MlirValue rate = rate_of(m);
  MlirValue shrink = one_minus(b, times(m, rate, m->settings[DECAY], decay));
  MlirValue first = bias_correction(m, 0), second = bias_correction(m, 1);
  MlirValue step_size = AP_DIV(b, rate, first);
  MlirValue root = ap_build_unary(b, "ap.sqrt", second);
  MlirValue correction = AP_DIV(b, ap_build_constant(b, AP_F32, 1), root);
  MlirValue eps = m->reads_group ? m->settings[EPS] : ap_build_constant(b, AP_F32, m->options->eps);

  MlirValue gradient = with_penalty(m, 0);
  MlirValue mean = m->next[1] = blend(m, 0, gradient);
  MlirValue square = m->next[2] = blend(m, 1, AP_MUL(b, gradient, gradient));
  MlirValue spread = AP_MUL(b, ap_build_unary(b, "ap.sqrt", square), correction);
  MlirValue direction = AP_DIV(b, mean, AP_ADD(b, spread, eps));
  MlirValue shrunk = AP_MUL(b, m->weight, shrink);
  m->next[0] = AP_SUB(b, shrunk, AP_MUL(b, direction, step_size));
}

ap_status ap_make_built_in(ap_program *program, const ap_option_values *options, bool reads_group,
                           MlirLocation location, ap_update_function *out_function) {
  static const char *sgd_states[] = {"momentum_buffer"}, *adam_states[] = {"exp_avg", "exp_avg_sq"};
  bool is_sgd = options->optimizer == AP_OPTIMIZER_SGD;
  MlirBlock body = mlirBlockCreate(0, NULL, NULL);
  *out_function = (ap_update_function){.body = body,
                                       .num_states = is_sgd ? options->momentum != 0 : 2,
                                       .state_names = is_sgd ? sgd_states : adam_states};
  MlirType scalar;
  AP_TRY(ap_type_handle(program, &(ap_type){.dtype = AP_F32}, &scalar));
  ap_builder b = {.program = program, .block = body, .location = location};
  maker m = {.b = &b, .options = options, .reads_group = reads_group};
  m.weight = mlirBlockAddArgument(body, scalar, location);
  m.gradient = mlirBlockAddArgument(body, scalar, location);
  for (int i = 0; i < out_function->num_states; i++)
    m.states[i] = mlirBlockAddArgument(body, scalar, location);
  for (int i = 0; reads_group && i < NUM_SETTINGS; i++)
    m.settings[i] = mlirBlockAddArgument(body, scalar, location);
  (is_sgd ? sgd : adamw)(&m);
  AP_TRY(b.status);
  return ap_index_update_function(program, m.next, out_function);
}
