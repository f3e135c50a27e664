/* Cross entropy. With the vocabulary split, three numbers a row travel and the logits stay put. */
#include "ir/labels.h"
#include "ir/ops/rows.h"

enum { SAVED_TOP, SAVED_TOTAL, SAVED_COUNT };

/* The loss may be f32 for bf16 logits. */
static ap_status cross_entropy_shape(const ap_op *op, ap_type *results, ap_error *err) {
  ap_type rows = *op->tensors[0];
  AP_TRY(ap_expect_float(&rows, "its logits", err));
  AP_TRY(ap_expect_dtype(op->tensors[1], AP_I64, "its labels", err));
  rows.rank--;
  if (rows.rank < 0 || rows.shape[rows.rank] == 0 || !ap_type_same_shape(&rows, op->tensors[1]))
    return ap_fail(err, AP_INVALID, "needs logits [..., V] and labels [...], not %s and %s",
                   ap_shape_phrase(op->tensors[0]).text, ap_shape_phrase(op->tensors[1]).text);
  results[0] = (ap_type){.dtype = results[0].dtype == AP_F32 ? AP_F32 : rows.dtype};
  return AP_OK;
}

static void cross_entropy_rule(const ap_op *op, ap_rule *rule) {
  int last = op->tensors[1]->rank;
  ap_rule_each_dim(rule, op, 0);
  memcpy(rule->dims[1], rule->dims[0], (size_t)last * sizeof(ap_factors));
  rule->statistics = rule->dims[0][last];
  rule->statistic_bytes = 3 * ap_dtype_bytes(AP_F32);
  rule->is_heavy = true;
}

static MlirValue is_counted(ap_builder *b, MlirValue labels) {
  return ap_build_compare(b, AP_NE, labels, ap_build_constant(b, AP_I64, AP_IGNORED_LABEL));
}

static MlirValue or_zero(ap_builder *b, MlirValue condition, MlirValue x) {
  return ap_build_select(b, condition, x, ap_build_scalar(b, x, 0));
}

static void cross_entropy_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  const ap_type *type = x->op->tensors[0];
  int last = type->rank - 1;
  MlirValue count = ap_build_sum_all(b, ap_build_cast(b, is_counted(b, x->operands[1]), AP_I64));
  count = ap_build_resolved(b, count, "the count of labels of ap.cross_entropy");
  x->saved[SAVED_COUNT] = ap_build_cast(b, count, AP_F32);

  MlirValue logits = ap_build_cast(b, x->operands[0], AP_F32);
  MlirValue top = x->saved[SAVED_TOP] =
      ap_build_statistic(b, logits, AP_REDUCE_MAX, last, "the maximum of ap.cross_entropy");
  MlirValue labels = ap_build_unsqueeze(b, x->operands[1], last);
  MlirValue counted = is_counted(b, labels);
  labels = AP_BUILD(b, "ap.check_index", AP_OPERANDS(or_zero(b, counted, labels)),
                    .attrs = {{"bound", .number = type->shape[last]}});
  MlirValue shifted = AP_SUB(b, logits, top);
  MlirValue hit = ap_build_compare(b, AP_EQ, ap_build_iota(b, type, last), labels);

  /* Both sums before either is resolved, so that one pass over the logits makes them. */
  MlirValue total =
      ap_build_reduce(b, ap_build_unary(b, "ap.exp", shifted), AP_REDUCE_SUM, AP_DIMS(last), true);
  MlirValue picked =
      ap_build_reduce(b, or_zero(b, hit, shifted), AP_REDUCE_SUM, AP_DIMS(last), true);
  total = x->saved[SAVED_TOTAL] = ap_build_resolved(b, total, "the sum of ap.cross_entropy");
  picked = ap_build_resolved(b, picked, "the label's logit of ap.cross_entropy");

  MlirValue losses = or_zero(b, counted, AP_SUB(b, ap_build_unary(b, "ap.log", total), picked));
  ap_dims all = {.count = type->rank};
  for (int dim = 0; dim < all.count; dim++)
    all.at[dim] = dim;
  x->result = ap_build_reduce_into(b, AP_DIV(b, losses, x->saved[SAVED_COUNT]), AP_REDUCE_SUM, all,
                                   false, ap_result_of(x->op)->dtype);
}

static void cross_entropy_gradient(ap_backward *g) {
  ap_builder *b = g->builder;
  const ap_type *type = g->op->tensors[0];
  int last = type->rank - 1;
  MlirValue share = AP_DIV(b, ap_build_cast(b, g->grad, AP_F32), g->saved[SAVED_COUNT]);
  MlirValue labels = ap_build_unsqueeze(b, g->operands[1], last);
  MlirValue weight = or_zero(b, is_counted(b, labels), share);
  MlirValue scale = AP_DIV(b, weight, g->saved[SAVED_TOTAL]);
  MlirValue shifted = AP_SUB(b, ap_build_cast(b, g->operands[0], AP_F32), g->saved[SAVED_TOP]);
  MlirValue pushed = AP_MUL(b, ap_build_unary(b, "ap.exp", shifted), scale);
  MlirValue hit = ap_build_compare(b, AP_EQ, ap_build_iota(b, type, last), labels);
  g->grads[0] = ap_build_cast(b, AP_SUB(b, pushed, or_zero(b, hit, weight)), type->dtype);
}

static ap_operand_hint cross_entropy_hint(const ap_op *op, int operand) {
  const ap_type *logits = op->tensors[0];
  return (ap_operand_hint){.is_known = operand == 1,
                           .index_bound = logits->shape[logits->rank - 1]};
}

const ap_op_def ap_loss_rows[] = {
    {.name = "ap.cross_entropy",
     .checks_index = true,
     .form = AP_FORM_COMPOSITE,
     AP_TAKES(2),
     .shape = cross_entropy_shape,
     .rule = cross_entropy_rule,
     .gradient = cross_entropy_gradient,
     .gradient_needs_expansion = true,
     .expand = cross_entropy_expand,
     .hint = cross_entropy_hint},
    {0},
};
