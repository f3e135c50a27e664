/* Views that need no copy.
 *
 * A kernel that takes strided tensors reads through a transpose, and writes its result in the order
 * that a transpose wants it in. A slice that is one run of its operand's bytes is those bytes. The
 * operands of a concat that are runs of its result are made there. */
#include "codegen/schedule.h"

static bool keeps_last_dim(const ap_value *value) {
  if (!value->op || !value->op->def->permutes)
    return false;
  const ap_dims *perm = &ap_attr_of(value->op, "perm")->dims;
  return perm->count > 0 && perm->at[perm->count - 1] == perm->count - 1;
}

static bool is_strided_result(const ap_schedule *s, const ap_value *value) {
  for (int i = 0; value->op && i < value->op->num_results; i++)
    if (ap_result_value(s, value->op, i) == value)
      return ap_takes_strided(value->op, value->op->num_operands + i);
  return false;
}

static void choose_strided_operand(ap_schedule *s, ap_value *operand) {
  if (keeps_last_dim(operand) && !operand->in_memory) {
    operand->is_read_through = true;
    ap_put_in_memory(s, ap_operand_value(s, operand->op, 0));
  } else if (!is_strided_result(s, operand)) {
    ap_put_in_memory(s, operand);
  }
}

static void choose_strided_result(const ap_schedule *s, ap_value *transposed) {
  ap_value *result = ap_operand_value(s, transposed->op, 0);
  if (!transposed->in_memory || result->is_read_dense || result->transposed ||
      !is_strided_result(s, result))
    return;
  result->transposed = transposed;
  transposed->part_of = result;
  transposed->needs_no_stage = true;
}

ap_strided_value ap_strided_value_of(const ap_schedule *s, const ap_value *value) {
  ap_strided_value found = {.stored = value};
  for (int dim = 0; dim < value->type->rank; dim++)
    found.order[dim] = dim;
  if (!value->transposed && !value->is_read_through)
    return found;
  found.stored = value->transposed ? value->transposed : ap_operand_value(s, value->op, 0);
  const ap_dims *perm =
      &ap_attr_of(value->transposed ? value->transposed->op : value->op, "perm")->dims;
  for (int dim = 0; dim < perm->count; dim++)
    if (value->transposed)
      found.order[dim] = (int)perm->at[dim];
    else
      found.order[perm->at[dim]] = dim;
  return found;
}

void ap_choose_aliases(ap_schedule *s) {
  for (const ap_op *op = s->ops; op < s->ops + s->num_ops; op++)
    for (int i = 0; i < op->num_operands; i++)
      if (ap_takes_strided(op, i))
        choose_strided_operand(s, ap_operand_value(s, op, i));
  for (const ap_op *op = s->ops; op < s->ops + s->num_ops; op++)
    if (op->def->permutes && keeps_last_dim(ap_result_value(s, op, 0)))
      choose_strided_result(s, ap_result_value(s, op, 0));
}
