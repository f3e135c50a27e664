/* A token has a row for each expert that it chooses. So it is gathered before it is repeated, and
 * the experts' results are summed over the ranks after they are summed over its rows. */
#include "passes/experts/experts.h"

#include "ir/rule.h"

enum { MOST_OPS_AWAY = 6 };

bool ap_is_light(const ap_op *op) {
  const ap_op_def *def = op->def;
  return op->num_results == 1 && !def->is_routed && !def->is_random && !def->is_lazy &&
         !def->varies_by_micro_batch && !def->collects &&
         (def->form == AP_FORM_ELEMENTS || def->form == AP_FORM_VIEW ||
          def->form == AP_FORM_RESHAPE || def->form == AP_FORM_REDUCE);
}

static bool read_producer(ap_program *program, MlirValue value, ap_op *out_op) {
  return ap_row_of(program, ap_producer_of(value)) &&
         ap_read_op(program, ap_producer_of(value), out_op) == AP_OK;
}

/* `*out_builds_again` says whether the producer's operands are the cheaper ones to gather. */
static double least_bytes(ap_program *program, MlirValue value, ap_axis_set axes, int depth,
                          bool *out_builds_again) {
  const ap_type *type;
  ap_op op;
  *out_builds_again = false;
  if (ap_value_type(program, value, &type) != AP_OK ||
      !(axes & ~ap_layout_copy_axes(&type->layout)))
    return 0;
  double own = (double)ap_type_block_bytes(type), theirs = 0;
  if (depth == MOST_OPS_AWAY || !read_producer(program, value, &op) ||
      !(ap_changes_layout(op.def) ? op.tensors[0]->layout.mesh == type->layout.mesh
                                  : ap_is_light(&op)))
    return own;
  bool ignored;
  for (int i = 0; i < op.num_operands && theirs < own; i++)
    theirs += least_bytes(program, ap_tensor_value(&op, i), axes, depth + 1, &ignored);
  *out_builds_again = theirs < own;
  return theirs < own ? theirs : own;
}

double ap_gathered_bytes(ap_program *program, MlirValue value, ap_axis_set axes) {
  bool ignored;
  return least_bytes(program, value, axes, 0, &ignored);
}

static MlirValue gather(ap_builder *b, MlirValue value, ap_axis_set axes, int depth) {
  ap_type like = *ap_type_of(b, value);
  like.layout = ap_layout_without(like.layout, axes);
  bool builds_again;
  ap_op op;
  least_bytes(b->program, value, axes, depth, &builds_again);
  if (builds_again && read_producer(b->program, value, &op)) {
    MlirValue operands[AP_MAX_OPERANDS] = {{0}};
    for (int i = 0; i < op.num_operands; i++)
      operands[i] = gather(b, ap_tensor_value(&op, i), axes, depth + 1);
    ap_build_again(b, &op, operands, &like, &value);
  }
  return ap_build_reshard(b, value, &like.layout, "each rank's experts choose among all tokens");
}

MlirValue ap_build_gathered(ap_builder *builder, MlirValue value, ap_axis_set axes) {
  return gather(builder, value, axes, 0);
}

/* The operands that are pending together with this one, or 0. */
static uint64_t linear_group(const ap_op *op, int operand) {
  ap_rule rule;
  ap_describe_rule(op, 0, &rule);
  for (int i = 0; i < AP_MAX_LINEAR_GROUPS && rule.reduction == AP_SUM; i++)
    if (rule.linear[i] >> operand & 1)
      return rule.linear[i];
  return 0;
}

static bool widens_unsorted(const ap_op *op, int depth) {
  return depth == 0 && op->def->converts && ap_result_of(op)->dtype == AP_F32;
}

static bool all_uses_shrink(ap_program *program, MlirValue value, ap_axis_set axes, int depth) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    int operand = (int)mlirOpOperandGetOperandNumber(use);
    ap_op op;
    if (depth == MOST_OPS_AWAY || !ap_row_of(program, user) ||
        ap_read_op(program, user, &op) != AP_OK || !ap_is_light(&op) ||
        !(widens_unsorted(&op, depth) || linear_group(&op, operand)))
      return false;
    for (int i = 0; i < op.num_operands; i++)
      if (i != operand && ap_gathered_bytes(program, ap_tensor_value(&op, i), axes) >=
                              (double)ap_type_block_bytes(op.tensors[operand]))
        return false;
    if (ap_type_elements(ap_result_of(&op)) >= ap_type_elements(op.tensors[operand]) &&
        !all_uses_shrink(program, mlirOperationGetResult(user, 0), axes, depth + 1))
      return false;
  }
  return true;
}

static MlirValue build_pending(ap_builder *b, const ap_op *op, int operand, MlirValue pending,
                               ap_axis_set axes, int depth) {
  ap_type like = *ap_result_of(op);
  like.layout = ap_layout_without(like.layout, axes);
  if (widens_unsorted(op, depth)) {
    MlirOperation unsort = ap_producer_of(pending);
    like.layout = ap_type_of(b, pending)->layout;
    return ap_build_unsort(b, mlirOperationGetOperand(unsort, 0),
                           mlirOperationGetOperand(unsort, 1), &like);
  }
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, result = {0};
  for (int i = 0; i < op->num_operands; i++) {
    operands[i] = i == operand ? pending : ap_build_gathered(b, ap_tensor_value(op, i), axes);
    ap_layout layout = ap_type_of(b, operands[i])->layout;
    layout = ap_layout_with_pending(layout, layout.pending | axes, AP_SUM);
    if (linear_group(op, operand) >> i & 1)
      operands[i] = ap_build_reshard(b, operands[i], &layout, NULL);
  }
  return ap_build_again(b, op, operands, &like, &result);
}

static ap_status sum_late(ap_program *program, MlirOperation reshard, ap_axis_set axes, int depth) {
  MlirValue summed = mlirOperationGetResult(reshard, 0);
  if (!all_uses_shrink(program, summed, axes, depth))
    return AP_OK;
  while (ap_is_used(summed)) {
    MlirOpOperand use = mlirValueGetFirstUse(summed);
    ap_op op;
    AP_TRY(ap_read_op(program, mlirOpOperandGetOwner(use), &op));
    ap_builder b = ap_builder_at(program, op.handle);
    MlirValue pending = build_pending(&b, &op, (int)mlirOpOperandGetOperandNumber(use),
                                      mlirOperationGetOperand(reshard, 0), axes, depth);
    MlirValue later = ap_build_layout_op(&b, "ap.reshard", pending, &ap_result_of(&op)->layout,
                                         "the results of all ranks' experts");
    AP_TRY(b.status);
    mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op.handle, 0), later);
    mlirOperationDestroy(op.handle);
    AP_TRY(sum_late(program, ap_producer_of(later), axes, depth + 1));
  }
  return AP_OK;
}

ap_status ap_sum_late(ap_program *program, MlirOperation reshard, ap_axis_set axes) {
  return sum_late(program, reshard, axes, 0);
}
