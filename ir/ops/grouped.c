/* Products in which each row names its own matrix of a stack, as tokens choose experts. A row whose
 * id names none gives zeros. With the stack split, each rank serves the ids of its own matrices.
 * They run as the ops of routing.h. */
#include <math.h>

#include "ir/ops/rows.h"

enum { ROWS, OTHER, IDS, RESULT };

static bool is_transposed(const ap_op *op) { return ap_attr_of(op, "transpose_b")->number; }
static int64_t width_of(const ap_type *rows) { return rows->shape[rows->rank - 1]; }

static ap_status check_rows(const ap_op *op, int operand, ap_error *err) {
  const ap_type *rows = op->tensors[operand], *ids = op->tensors[IDS];
  AP_TRY(ap_expect_float(rows, "its rows", err));
  AP_TRY(ap_expect_same_dtype(op->tensors[ROWS], op->tensors[OTHER], err));
  AP_TRY(ap_expect_dtype(ids, AP_I64, "its ids, the third operand", err));
  if (rows->rank != ids->rank + 1 ||
      memcmp(rows->shape, ids->shape, (size_t)ids->rank * sizeof *ids->shape) != 0)
    return ap_fail(err, AP_INVALID, "needs an id for each row of %s, not %s",
                   ap_shape_phrase(rows).text, ap_shape_phrase(ids).text);
  return AP_OK;
}

static ap_status matmul_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *rows = op->tensors[ROWS], *stack = op->tensors[OTHER];
  AP_TRY(check_rows(op, ROWS, err));
  if (stack->rank != 3 || stack->shape[1 + is_transposed(op)] != width_of(rows))
    return ap_fail(err, AP_INVALID, "cannot multiply the rows of %s by the matrices of %s",
                   ap_shape_phrase(rows).text, ap_shape_phrase(stack).text);
  results[0] = *rows;
  results[0].shape[rows->rank - 1] = stack->shape[2 - is_transposed(op)];
  return AP_OK;
}

static ap_status outer_shape(const ap_op *op, ap_type *results, ap_error *err) {
  AP_TRY(check_rows(op, ROWS, err));
  AP_TRY(check_rows(op, OTHER, err));
  results[0] = (ap_type){
      .dtype = AP_F32,
      .rank = 3,
      .shape = {results[0].shape[0], width_of(op->tensors[ROWS]), width_of(op->tensors[OTHER])}};
  return AP_OK;
}

/* The stack's dims 1 and 2 are the widths of the tensors `first` and `second`. */
typedef struct roles {
  int stack, first, second;
} roles;

static roles roles_of(const ap_op *op) {
  if (!op->def->picks_matrix)
    return (roles){RESULT, ROWS, OTHER};
  return is_transposed(op) ? (roles){OTHER, RESULT, ROWS} : (roles){OTHER, ROWS, RESULT};
}

static void grouped_rule(const ap_op *op, ap_rule *rule) {
  roles r = roles_of(op);
  const ap_type *stack = op->tensors[r.stack];
  int last = op->tensors[IDS]->rank;
  for (int dim = 0; dim < last; dim++)
    rule->dims[r.first][dim] = rule->dims[r.second][dim] = rule->dims[IDS][dim] =
        ap_rule_factor(rule, op->tensors[IDS]->shape[dim]);
  rule->positional = rule->routed = rule->dims[r.stack][0] = ap_rule_factor(rule, stack->shape[0]);
  rule->dims[r.first][last] = rule->dims[r.stack][1] = ap_rule_factor(rule, stack->shape[1]);
  rule->dims[r.second][last] = rule->dims[r.stack][2] = ap_rule_factor(rule, stack->shape[2]);
  rule->linear[0] = 1 << ROWS;
  rule->linear[1] = 1 << OTHER;
  rule->is_heavy = true;
}

MlirValue ap_build_grouped_matmul(ap_builder *builder, MlirValue rows, MlirValue matrices,
                                  MlirValue ids, bool transpose_b) {
  return AP_BUILD(builder, "ap.grouped_matmul", AP_OPERANDS(rows, matrices, ids),
                  .attrs = {{"transpose_b", .number = transpose_b}});
}

static void matmul_gradient(ap_backward *g) {
  const MlirValue *x = g->operands;
  bool swaps = is_transposed(g->op);
  if (ap_wants(g, ROWS))
    g->grads[ROWS] = ap_build_grouped_matmul(g->builder, g->grad, x[OTHER], x[IDS], !swaps);
  if (ap_wants(g, OTHER))
    g->grads[OTHER] =
        AP_BUILD(g->builder, "ap.grouped_outer",
                 AP_OPERANDS(swaps ? g->grad : x[ROWS], swaps ? x[ROWS] : g->grad, x[IDS]),
                 .like = g->op->tensors[OTHER]);
}

/* A single row becomes a list of one, which can be sorted. */
static void grouped_expand(ap_expansion *x) {
  if (x->op->tensors[IDS]->rank > 0)
    return;
  MlirValue operands[RESULT];
  roles r = roles_of(x->op);
  for (int i = ROWS; i < RESULT; i++)
    operands[i] = i == r.stack ? x->operands[i] : ap_build_unsqueeze(x->builder, x->operands[i], 0);
  ap_build_again(x->builder, x->op, operands, r.stack == RESULT ? ap_result_of(x->op) : NULL,
                 &x->result);
  x->result = ap_build_reshape_like(x->builder, x->result, ap_result_of(x->op));
}

static double grouped_flops(const ap_op *op) {
  const int64_t *stack = op->tensors[roles_of(op).stack]->shape;
  return 2 * (double)ap_type_elements(op->tensors[IDS]) * (double)stack[1] * (double)stack[2];
}

static ap_operand_hint matmul_hint(const ap_op *op, int operand) {
  if (operand == IDS)
    return (ap_operand_hint){.is_known = true, .index_bound = op->tensors[OTHER]->shape[0]};
  return (ap_operand_hint){.is_known = true,
                           .weights_only = true,
                           .spread = 1 / sqrt((double)ap_max(width_of(op->tensors[ROWS]), 1))};
}

#define GROUPED(op_name, ...)                                                                      \
  {.name = (op_name),                                                                              \
   .form = AP_FORM_KERNEL,                                                                         \
   AP_TAKES(3),                                                                                    \
   .rule = grouped_rule,                                                                           \
   .expand = grouped_expand,                                                                       \
   .is_grouped = true,                                                                             \
   .flops = grouped_flops,                                                                         \
   .work = "a grouped product",                                                                    \
   __VA_ARGS__}

const ap_op_def ap_grouped_rows[] = {
    GROUPED("ap.grouped_matmul", .attrs = {{.name = "transpose_b", .optional = true}},
            .shape = matmul_shape, .gradient = matmul_gradient, .hint = matmul_hint,
            .amp = AP_AMP_OPERANDS, .picks_matrix = true),
    GROUPED("ap.grouped_outer", .shape = outer_shape),
    {0},
};
