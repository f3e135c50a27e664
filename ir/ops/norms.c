/* Softmax and the norms. Each expands to local ops around a few numbers for each row, in f32, so
 * that splitting the row's dim moves only those numbers. */
#include <math.h>

#include "ir/ops/rows.h"

static ap_status softmax_shape(const ap_op *op, ap_type *results, ap_error *err) {
  AP_TRY(ap_expect_dim(op->tensors[0], ap_attr_of(op, "dim")->number, err));
  return ap_float_shape(op, results, err);
}

static void row_rule(const ap_op *op, ap_rule *rule, int64_t dim, int64_t num_statistics) {
  ap_elementwise_rule(op, rule);
  rule->statistics = rule->dims[0][dim];
  rule->statistic_bytes = num_statistics * ap_dtype_bytes(AP_F32);
}

static void softmax_rule(const ap_op *op, ap_rule *rule) {
  row_rule(op, rule, ap_attr_of(op, "dim")->number, 2);
}

static void softmax_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  int dim = (int)ap_attr_of(x->op, "dim")->number;
  if (x->op->tensors[0]->shape[dim] == 0) {
    x->result = x->operands[0];
    return;
  }
  MlirValue values = ap_build_cast(b, x->operands[0], AP_F32);
  MlirValue top = ap_build_statistic(b, values, AP_REDUCE_MAX, dim, "the maximum of ap.softmax");
  MlirValue weights = ap_build_unary(b, "ap.exp", AP_SUB(b, values, top));
  MlirValue total = ap_build_statistic(b, weights, AP_REDUCE_SUM, dim, "the sum of ap.softmax");
  x->result = ap_build_cast(b, AP_DIV(b, weights, total), x->op->tensors[0]->dtype);
}

static void softmax_gradient(ap_backward *g) {
  ap_builder *b = g->builder;
  MlirValue y = ap_build_cast(b, g->result, AP_F32), grad = ap_build_cast(b, g->grad, AP_F32);
  MlirValue mean =
      ap_build_statistic(b, AP_MUL(b, grad, y), AP_REDUCE_SUM,
                         (int)ap_attr_of(g->op, "dim")->number, "the gradient of ap.softmax");
  g->grads[0] = ap_build_cast(b, AP_MUL(b, y, AP_SUB(b, grad, mean)), g->op->tensors[0]->dtype);
}

/* Only a layer norm has a bias, and only it takes the mean out. */
static bool is_layer_norm(const ap_op *op) { return op->num_operands == 3; }
enum { SAVED_SCALE, SAVED_MEAN };

static double eps_of(const ap_op *op) {
  const ap_attr *eps = ap_attr_of(op, "eps");
  return eps->name ? eps->real : 1e-5;
}

static ap_status norm_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *x = op->tensors[0];
  if (!(eps_of(op) >= 0 && isfinite(eps_of(op))))
    return ap_fail(err, AP_INVALID, "needs a finite eps, 0 or more");
  for (int i = 1; i < op->num_operands; i++) {
    const char *what = i == 1 ? "its weight" : "its bias";
    const ap_type *vector = op->tensors[i];
    AP_TRY(ap_expect_float(vector, what, err));
    if (x->rank == 0 || vector->rank != 1 || vector->shape[0] != x->shape[x->rank - 1])
      return ap_fail(err, AP_INVALID, "needs %s, %s, to be as long as the last dim of %s", what,
                     ap_shape_phrase(vector).text, ap_shape_phrase(x).text);
  }
  return ap_float_shape(op, results, err);
}

static void norm_rule(const ap_op *op, ap_rule *rule) {
  row_rule(op, rule, op->tensors[0]->rank - 1, is_layer_norm(op) ? 2 : 1);
}

static MlirValue row_mean(ap_builder *b, MlirValue x, const char *reason) {
  return ap_build_statistic(b, x, AP_REDUCE_MEAN, ap_type_of(b, x)->rank - 1, reason);
}

static void norm_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  const ap_op *op = x->op;
  MlirValue centered = ap_build_cast(b, x->operands[0], AP_F32);
  if (is_layer_norm(op)) {
    x->saved[SAVED_MEAN] = row_mean(b, centered, "the mean of ap.layer_norm");
    centered = AP_SUB(b, centered, x->saved[SAVED_MEAN]);
  }
  MlirValue variance = row_mean(b, AP_MUL(b, centered, centered), "the variance of a norm");
  MlirValue spread = AP_ADD(b, variance, ap_build_constant(b, AP_F32, eps_of(op)));
  spread = ap_build_unary(b, "ap.sqrt", spread);
  x->saved[SAVED_SCALE] = AP_DIV(b, ap_build_constant(b, AP_F32, 1), spread);

  MlirValue y = AP_MUL(b, centered, x->saved[SAVED_SCALE]);
  y = AP_MUL(b, y, ap_build_cast(b, x->operands[1], AP_F32));
  if (is_layer_norm(op))
    y = AP_ADD(b, y, ap_build_cast(b, x->operands[2], AP_F32));
  x->result = ap_build_cast(b, y, op->tensors[0]->dtype);
}

static MlirValue sum_like(ap_builder *b, MlirValue x, const ap_type *like) {
  return ap_build_cast(b, ap_build_sum_to(b, x, like), like->dtype);
}

/* The weight's gradient comes first, so that all the work along rows is adjacent and fuses. */
static void norm_gradient(ap_backward *g) {
  ap_builder *b = g->builder;
  const ap_op *op = g->op;
  MlirValue grad = ap_build_cast(b, g->grad, AP_F32);
  MlirValue normed = ap_build_cast(b, g->operands[0], AP_F32);
  if (is_layer_norm(op))
    normed = AP_SUB(b, normed, g->saved[SAVED_MEAN]);
  normed = AP_MUL(b, normed, g->saved[SAVED_SCALE]);
  if (ap_wants(g, 1))
    g->grads[1] = sum_like(b, AP_MUL(b, grad, normed), op->tensors[1]);
  if (ap_wants(g, 2))
    g->grads[2] = sum_like(b, grad, op->tensors[2]);
  if (!ap_wants(g, 0))
    return;

  const char *reason = "the gradient of a norm";
  MlirValue scaled = AP_MUL(b, grad, ap_build_cast(b, g->operands[1], AP_F32));
  MlirValue along = row_mean(b, AP_MUL(b, scaled, normed), reason);
  if (is_layer_norm(op))
    scaled = AP_SUB(b, scaled, row_mean(b, scaled, reason));
  MlirValue rest = AP_SUB(b, scaled, AP_MUL(b, normed, along));
  g->grads[0] = ap_build_cast(b, AP_MUL(b, rest, g->saved[SAVED_SCALE]), op->tensors[0]->dtype);
}

static ap_operand_hint norm_hint(const ap_op *op, int operand) {
  (void)op;
  return (ap_operand_hint){.is_known = operand > 0, .center = operand == 1, .spread = 0.1};
}

#define NORM(op_name, count)                                                                       \
  {.name = (op_name),                                                                              \
   .form = AP_FORM_COMPOSITE,                                                                      \
   AP_TAKES(count),                                                                                \
   .attrs = {{.name = "eps", .kind = AP_ATTR_REAL, .optional = true}},                             \
   .shape = norm_shape,                                                                            \
   .rule = norm_rule,                                                                              \
   .gradient = norm_gradient,                                                                      \
   .gradient_needs_expansion = true,                                                               \
   .expand = norm_expand,                                                                          \
   .hint = norm_hint}

const ap_op_def ap_norm_rows[] = {
    {.name = "ap.softmax",
     .form = AP_FORM_COMPOSITE,
     AP_TAKES(1),
     .attrs = {{.name = "dim", .kind = AP_ATTR_INT}},
     .shape = softmax_shape,
     .rule = softmax_rule,
     .gradient = softmax_gradient,
     .expand = softmax_expand},
    NORM("ap.layer_norm", 3),
    NORM("ap.rms_norm", 2),
    {0},
};
