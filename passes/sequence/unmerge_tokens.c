/* Models merge the batch and the sequence into one dim of rows, as for a mixture of experts. No
 * layout can split the sequence within that dim. So the ops that treat such rows alike are built
 * again with both dims, and the merge moves past them until it meets its inverse. */
#include "ir/ops/attention.h"
#include "ir/patterns/matching.h"
#include "ir/rule.h"
#include "passes/passes.h"

typedef struct unmerging {
  ap_builder builder;
  ap_map lengths; /* of the sequences */
} unmerging;

/* The dims that dim 0 of a merged value stands for: the batch and the sequence, in either order,
 * and the rows of one token if it has several. None if the value is not merged. */
static ap_dims merged_dims(unmerging *u, MlirValue value) {
  MlirOperation reshape = ap_producer_of(value);
  const ap_type *to = ap_type_of(&u->builder, value);
  if (!ap_has_form(u->builder.program, reshape, AP_FORM_RESHAPE) || to->layout.mesh)
    return AP_NO_DIMS;
  const ap_type *from = ap_type_of(&u->builder, mlirOperationGetOperand(reshape, 0));
  if (from->rank < 2 || to->rank < 1 || to->rank + 2 > AP_MAX_DIMS || ap_type_elements(from) == 0)
    return AP_NO_DIMS;
  int64_t tokens = from->shape[0] * from->shape[1];
  bool has_sequence = ap_map_find(&u->lengths, &from->shape[0], sizeof(int64_t)) ||
                      ap_map_find(&u->lengths, &from->shape[1], sizeof(int64_t));
  if (!has_sequence || to->shape[0] % tokens != 0)
    return AP_NO_DIMS;
  ap_dims dims = AP_DIMS(from->shape[0], from->shape[1], to->shape[0] / tokens);
  dims.count -= to->shape[0] == tokens;
  return dims;
}

static ap_type unmerged_type(const ap_type *type, const ap_dims *leading) {
  ap_type own = {.dtype = type->dtype, .rank = type->rank + leading->count - 1};
  memcpy(own.shape, leading->at, (size_t)leading->count * sizeof *own.shape);
  memcpy(own.shape + leading->count, type->shape + 1, (size_t)(type->rank - 1) * sizeof *own.shape);
  return own;
}

/* False for an attribute that may name dims in another way. */
static bool shift_attribute(const ap_attr_spec *spec, const ap_dims *leading, ap_attr *attr) {
  int added = leading->count - 1;
  bool is_start = strcmp(spec->name, "starts") == 0;
  if (strcmp(spec->name, "dim") == 0) {
    attr->number += added;
  } else if (strcmp(spec->name, "dims") == 0) {
    for (int i = 0; i < attr->dims.count; i++)
      attr->dims.at[i] += added;
  } else if (is_start || strcmp(spec->name, "ends") == 0) {
    memmove(attr->dims.at + added, attr->dims.at, (size_t)attr->dims.count * sizeof *attr->dims.at);
    attr->dims.count += added;
    for (int i = 0; i < leading->count; i++)
      attr->dims.at[i] = is_start ? 0 : leading->at[i];
  } else {
    return spec->kind != AP_ATTR_INTS && spec->kind != AP_ATTR_RAW;
  }
  return true;
}

/* The op on unmerged rows, before it is built. */
typedef struct draft {
  ap_op op;
  ap_trail trail;
  ap_attr attrs[AP_MAX_ATTRS];
  ap_type types[AP_MAX_TENSORS];
  const ap_type *tensors[AP_MAX_TENSORS];
} draft;

/* The op's own shape check says whether it takes the further dims. */
static bool make_draft(const ap_op *op, int operand, const ap_dims *leading, draft *d) {
  if (op->def->is_declared || ap_changes_layout(op->def) ||
      !ap_follow_dim(op, operand, 0, &d->trail) || d->trail.is_positional ||
      d->trail.dims[op->num_operands] != 0)
    return false;
  for (int i = 0; i <= op->num_operands; i++) {
    const ap_type *type = op->tensors[i];
    if (d->trail.dims[i] > 0 ||
        (d->trail.dims[i] == 0 &&
         (type->shape[0] != op->tensors[operand]->shape[0] || type->rank + 2 > AP_MAX_DIMS)))
      return false;
    d->types[i] = d->trail.dims[i] == 0 ? unmerged_type(type, leading) : *type;
    d->tensors[i] = &d->types[i];
  }
  memcpy(d->attrs, op->attrs, sizeof d->attrs);
  for (int i = 0; i < AP_MAX_ATTRS; i++)
    if (d->attrs[i].name && !shift_attribute(&op->def->attrs[i], leading, &d->attrs[i]))
      return false;
  d->op = *op;
  d->op.attrs = d->attrs;
  d->op.tensors = d->tensors;
  ap_type result = d->types[op->num_operands];
  ap_error unused;
  return op->def->shape(&d->op, &result, &unused) == AP_OK &&
         ap_type_same_shape(&result, &d->types[op->num_operands]);
}

static MlirValue reshaped(unmerging *u, MlirValue value, const ap_type *like) {
  if (merged_dims(u, value).count > 0)
    value = mlirOperationGetOperand(ap_producer_of(value), 0);
  return ap_build_reshape_like(&u->builder, value, like);
}

/* Null if the op stays as it is. */
static MlirValue unmerge(unmerging *u, const ap_op *op) {
  int operand = 0;
  while (operand < op->num_operands && merged_dims(u, ap_tensor_value(op, operand)).count == 0)
    operand++;
  if (operand >= op->num_operands || ap_result_of(op)->layout.mesh)
    return (MlirValue){0};
  if (op->def->form == AP_FORM_RESHAPE)
    return reshaped(u, ap_tensor_value(op, 0), ap_result_of(op));
  ap_dims leading = merged_dims(u, ap_tensor_value(op, operand));
  draft d;
  if (!make_draft(op, operand, &leading, &d))
    return (MlirValue){0};
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, result;
  for (int i = 0; i < op->num_operands; i++)
    operands[i] = d.trail.dims[i] == 0 ? reshaped(u, ap_tensor_value(op, i), &d.types[i])
                                       : ap_tensor_value(op, i);
  ap_keeping_f32(ap_build_again(&u->builder, &d.op, operands, &d.types[op->num_operands], &result),
                 op);
  return ap_build_reshape_like(&u->builder, result, ap_result_of(op));
}

static ap_status add_length(ap_program *program, ap_map *lengths, MlirValue value, int dim) {
  const ap_type *type;
  AP_TRY(ap_value_type(program, value, &type));
  if (dim < type->rank && type->shape[dim] > 1 &&
      !ap_map_insert(lengths, &program->arena, &type->shape[dim], sizeof(int64_t), 0, NULL))
    return ap_out_of_memory(&program->error);
  return AP_OK;
}

/* As context parallelism finds them. */
static ap_status find_lengths(ap_program *program, MlirOperation function, ap_map *lengths) {
  MlirBlock body = ap_body_of(function);
  AP_FOR_EACH_OP (op, body) {
    const ap_op_def *def = ap_row_of(program, op);
    if (def && def->attends)
      AP_TRY(add_length(program, lengths, mlirOperationGetOperand(op, AP_Q), AP_TOKENS));
  }
  bool attends = lengths->count > 0;
  for (intptr_t i = 0; !attends && i < mlirBlockGetNumArguments(body); i++)
    if (ap_argument_is(function, i, "ap.batch"))
      AP_TRY(add_length(program, lengths, mlirBlockGetArgument(body, i), 1));
  return AP_OK;
}

AP_DEFINE_PASS(ap_unmerge_tokens) {
  (void)options;
  unmerging u = {0};
  ap_operations ops;
  if (ap_function_progress(function) != AP_WRITTEN)
    return AP_OK;
  /* A draw keeps its number, and its elements their order, so it gives the same mask. */
  ap_number_random_ops(program, function);
  AP_TRY(find_lengths(program, function, &u.lengths));
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++) {
    ap_op op;
    if (!ap_row_of(program, ops.items[i]) || mlirOperationGetNumResults(ops.items[i]) != 1)
      continue;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    u.builder = ap_builder_at(program, op.handle);
    MlirValue better = unmerge(&u, &op);
    AP_TRY(u.builder.status);
    if (better.ptr)
      mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op.handle, 0), better);
  }
  ap_erase_unused(program, function, false);
  return ap_function_retype(program, function, NULL, NULL);
}
