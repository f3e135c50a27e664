/* Rewrites what any front end may have written into forms that run better.
 *
 * Besides the patterns of ir/patterns/, it keeps the channels last between convolutions: the
 * transpose after one moves past the ops that work in any order, until it meets its inverse. */
#include "ir/marks.h"
#include "ir/patterns/patterns.h"
#include "ir/rule.h"
#include "passes/passes.h"

typedef struct simplifier {
  ap_program *program;
  ap_builder builder;
  ap_map channels_last; /* the results of convolutions, and what is computed in their order */
} simplifier;

static void mark(simplifier *s, MlirValue value) {
  if (!ap_map_insert(&s->channels_last, &s->program->arena, &value, sizeof value, 0, NULL))
    ap_builder_check(&s->builder, ap_out_of_memory(&s->program->error));
}

static bool is_marked(const simplifier *s, MlirValue value) {
  return ap_map_find(&s->channels_last, &value, sizeof value);
}

static bool is_transposed(simplifier *s, MlirValue value, ap_op *out_transpose) {
  const ap_op_def *def = ap_row_of(s->program, ap_producer_of(value));
  return def && def->permutes && !ap_type_of(&s->builder, value)->layout.mesh &&
         ap_builder_check(&s->builder,
                          ap_read_op(s->program, ap_producer_of(value), out_transpose));
}

static ap_type permuted(const ap_type *type, const ap_dims *perm) {
  ap_type moved = {.dtype = type->dtype, .rank = type->rank};
  for (int dim = 0; dim < perm->count; dim++)
    moved.shape[dim] = type->shape[perm->at[dim]];
  return moved;
}

/* One transpose in all, or none. */
static MlirValue transposed(simplifier *s, MlirValue value, ap_dims perm) {
  ap_op earlier;
  if (is_transposed(s, value, &earlier)) {
    value = ap_tensor_value(&earlier, 0);
    for (int dim = 0; dim < perm.count; dim++)
      perm.at[dim] = ap_attr_of(&earlier, "perm")->dims.at[perm.at[dim]];
  }
  bool moves = false;
  for (int dim = 0; dim < perm.count; dim++)
    moves |= perm.at[dim] != dim;
  return moves ? ap_build_transpose(&s->builder, value, perm) : value;
}

static bool is_elementwise(const ap_op *op) {
  if (op->def->form != AP_FORM_ELEMENTS || op->def->is_random || op->def->is_declared ||
      !op->def->rule)
    return false;
  ap_rule own, plain = {0};
  ap_describe_rule(op, 0, &own);
  for (int i = 0; i < op->num_operands; i++)
    if (op->tensors[i]->rank > ap_result_of(op)->rank)
      return false;
  ap_elementwise_rule(op, &plain);
  return !own.positional &&
         memcmp(own.dims, plain.dims, (size_t)(op->num_operands + 1) * sizeof *own.dims) == 0;
}

/* The op's attributes for operands whose dim i has become dim perm[i]. */
static void rename_dims(const ap_op *op, const ap_dims *perm, ap_attr *attrs) {
  memcpy(attrs, op->attrs, AP_MAX_ATTRS * sizeof *attrs);
  if (op->def->form == AP_FORM_REDUCE) {
    ap_dims *dims = &attrs[ap_attr_of(op, "dims") - op->attrs].dims;
    for (int i = 0; i < dims->count; i++)
      dims->at[i] = perm->at[dims->at[i]];
    attrs[ap_attr_of(op, "keep_dims") - op->attrs] = (ap_attr){"keep_dims", .number = 1};
  } else if (op->def->follows_order || op->def->joins) {
    attrs[ap_attr_of(op, "dim") - op->attrs].number = perm->at[ap_attr_of(op, "dim")->number];
  }
}

static MlirValue compute_before(simplifier *s, const ap_op *op, const ap_dims *perm) {
  ap_builder *b = &s->builder;
  ap_dims back = {.count = perm->count};
  for (int dim = 0; dim < perm->count; dim++)
    back.at[perm->at[dim]] = dim;
  MlirValue operands[AP_MAX_OPERANDS], result;
  for (int i = 0; i < op->num_operands; i++) {
    operands[i] = ap_tensor_value(op, i);
    for (int rank = op->tensors[i]->rank; rank > 0 && rank < perm->count; rank++)
      operands[i] = ap_build_unsqueeze(b, operands[i], 0);
    if (op->tensors[i]->rank > 0)
      operands[i] = transposed(s, operands[i], back);
  }
  ap_attr attrs[AP_MAX_ATTRS];
  ap_op moved = *op;
  moved.attrs = attrs;
  rename_dims(op, perm, attrs);
  ap_type like =
      op->def->form == AP_FORM_REDUCE ? *ap_result_of(op) : permuted(ap_result_of(op), &back);
  ap_build_again(b, &moved, operands, &like, &result);
  if (result.ptr && ap_get(op->handle, AP_KEEP_F32).ptr)
    ap_set(ap_producer_of(result), AP_KEEP_F32, ap_get(op->handle, AP_KEEP_F32));
  mark(s, result);
  return ap_build_reshape_like(b, ap_build_transpose(b, result, *perm), ap_result_of(op));
}

static MlirValue move_transpose(simplifier *s, const ap_op *op) {
  for (int i = 0; i < op->num_operands; i++) {
    ap_op transpose;
    if (!is_transposed(s, ap_tensor_value(op, i), &transpose) ||
        !is_marked(s, ap_tensor_value(&transpose, 0)))
      continue;
    if (op->def->permutes)
      return transposed(s, ap_tensor_value(op, 0), ap_attr_of(op, "perm")->dims);
    if (op->def->form == AP_FORM_REDUCE || op->def->follows_order || op->def->joins ||
        (op->tensors[i]->rank == ap_result_of(op)->rank && is_elementwise(op)))
      return compute_before(s, op, &ap_attr_of(&transpose, "perm")->dims);
  }
  return (MlirValue){0};
}

/* Also through the layers of a block that is written with the channels last. */
static void pass_mark_on(simplifier *s, const ap_op *op) {
  bool is_last = op->def->convolves;
  for (int i = 0; i < op->num_operands && !op->def->permutes; i++)
    is_last |=
        op->tensors[i]->rank == ap_result_of(op)->rank && is_marked(s, ap_tensor_value(op, i));
  if (is_last)
    mark(s, mlirOperationGetResult(op->handle, 0));
}

AP_DEFINE_PASS(ap_simplify) {
  (void)options;
  simplifier s = {.program = program};
  ap_operations ops;
  bool has_changed = false;
  if (ap_function_progress(function) != AP_WRITTEN)
    return AP_OK;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++) {
    ap_op op;
    if (!ap_row_of(program, ops.items[i]) || mlirOperationGetNumResults(ops.items[i]) != 1)
      continue;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    if (ap_result_of(&op)->layout.mesh)
      continue;
    s.builder = ap_builder_at(program, op.handle);
    MlirValue better = ap_recognize(&s.builder, &op);
    better = better.ptr || s.channels_last.count == 0 ? better : move_transpose(&s, &op);
    if (!better.ptr)
      pass_mark_on(&s, &op);
    AP_TRY(s.builder.status);
    if (better.ptr)
      mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op.handle, 0), better);
    has_changed |= better.ptr != NULL;
  }
  if (!has_changed)
    return AP_OK;
  /* A draw's number does not depend on what is erased. */
  ap_number_random_ops(program, function);
  ap_erase_unused(program, function, false);
  return ap_function_retype(program, function, NULL, NULL);
}
