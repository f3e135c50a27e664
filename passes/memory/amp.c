/* Mixed precision. Matrix products and attention read and write bf16, and so do the activations
 * that follow them. Weights stay f32 and are converted where a product reads them, so their
 * gradients and updates are f32; sums, norms and the loss keep their statistics in f32. */
#include "ir/buffers.h"
#include "passes/passes.h"

typedef struct lowering {
  ap_program *program;
  ap_map lowered; /* the values that were f32 and are bf16 now */
  ap_map casts;   /* by value, dtype and chunk */
  ap_map state;   /* the values that become part of a buffer's next value, element by element */
} lowering;

static bool is_lowered(const lowering *l, MlirValue value) {
  return ap_map_find(&l->lowered, &value, sizeof value);
}

static ap_status mark_lowered(lowering *l, MlirValue value) {
  return ap_map_insert(&l->lowered, &l->program->arena, &value, sizeof value, 0, NULL)
             ? AP_OK
             : ap_out_of_memory(&l->program->error);
}

static ap_status convert_operand(lowering *l, ap_builder *b, MlirOperation op, int operand,
                                 ap_dtype dtype) {
  struct {
    MlirValue value;
    MlirAttribute chunk;
    int64_t dtype;
  } key = {mlirOperationGetOperand(op, operand), b->origin.chunk, dtype};
  MlirValue *cast =
      ap_map_insert(&l->casts, &l->program->arena, &key, sizeof key, sizeof *cast, NULL);
  if (!cast)
    return ap_out_of_memory(&l->program->error);
  if (!cast->ptr)
    *cast = ap_build_cast(b, key.value, dtype);
  AP_TRY(b->status);
  mlirOperationSetOperand(op, operand, *cast);
  return AP_OK;
}

static ap_status widen_operands(lowering *l, ap_builder *b, const ap_op *op) {
  for (int i = 0; i < op->num_operands; i++)
    if (is_lowered(l, mlirOperationGetOperand(op->handle, i)))
      AP_TRY(convert_operand(l, b, op->handle, i, AP_F32));
  return AP_OK;
}

/* A running average that was rounded to bf16 at every step would lose its small terms. */
static ap_status find_state(lowering *l, const ap_operations *ops) {
  ap_program *program = l->program;
  for (int64_t i = ops->count - 1; i >= 0; i--) {
    MlirOperation op = ops->items[i];
    const ap_op_def *def = ap_row_of(program, op);
    bool carries =
        def && l->state.count > 0 &&
        (def->form == AP_FORM_ELEMENTS || def->form == AP_FORM_VIEW ||
         def->form == AP_FORM_RESHAPE || ap_changes_layout(def)) &&
        ap_map_find(&l->state, (MlirValue[]){mlirOperationGetResult(op, 0)}, sizeof(MlirValue));
    if (!carries && !ap_updates_buffers(program, op))
      continue;
    for (intptr_t j = 0; j < mlirOperationGetNumOperands(op); j++) {
      MlirValue operand = mlirOperationGetOperand(op, j);
      if (!ap_map_insert(&l->state, &program->arena, &operand, sizeof operand, 0, NULL))
        return ap_out_of_memory(&program->error);
    }
  }
  return AP_OK;
}

static bool is_read_as_scores(ap_program *program, MlirValue value, bool through_reshape) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    const ap_op_def *def = ap_row_of(program, user);
    if (def && (def->amp == AP_AMP_SCORES ||
                (through_reshape && def->form == AP_FORM_RESHAPE &&
                 is_read_as_scores(program, mlirOperationGetResult(user, 0), false))))
      return true;
  }
  return false;
}

/* An op that cannot mix its operands' types computes in f32 and rounds once. The casts fuse away.
 * Models mask scores with the least f32, which bf16 rounds to -inf, so masked scores stay f32. */
static ap_status compute_wide(lowering *l, ap_builder *b, const ap_op *op) {
  AP_TRY(widen_operands(l, b, op));
  b->before = mlirOperationGetNextInBlock(op->handle);
  for (int i = 0; i < op->num_results; i++) {
    const ap_type *type = op->tensors[op->num_operands + i];
    MlirValue result = mlirOperationGetResult(op->handle, i);
    if (type->dtype != AP_F32 || type->rank == 0 ||
        ap_map_find(&l->state, &result, sizeof result) ||
        (op->def->amp == AP_AMP_MASKS && is_read_as_scores(l->program, result, true)))
      continue;
    MlirValue narrow = ap_build_cast(b, result, AP_BF16);
    AP_TRY(b->status);
    mlirValueReplaceAllUsesExcept(result, narrow, 1, (MlirOperation[]){ap_producer_of(narrow)});
    AP_TRY(mark_lowered(l, narrow));
  }
  return AP_OK;
}

static bool stays_wide(const ap_op *op) {
  return op->def->amp == AP_AMP_WIDE_IF_REDUCING &&
         (op->num_results > 1 || ap_result_of(op)->rank < op->tensors[0]->rank);
}

static ap_status retype_results(lowering *l, const ap_op *op, ap_type *inferred) {
  for (int i = 0; i < op->num_results; i++) {
    const ap_type *written = op->tensors[op->num_operands + i];
    if (inferred[i].dtype == written->dtype)
      continue;
    MlirType narrow;
    inferred[i].layout = written->layout;
    AP_TRY(ap_type_handle(l->program, &inferred[i], &narrow));
    mlirValueSetType(mlirOperationGetResult(op->handle, i), narrow);
    AP_TRY(mark_lowered(l, mlirOperationGetResult(op->handle, i)));
  }
  return AP_OK;
}

/* The op's own shape check says what it gives for its new operands, or that it cannot take them. */
static ap_status lower_op(lowering *l, MlirOperation handle) {
  ap_program *program = l->program;
  ap_builder b = ap_builder_at(program, handle);
  ap_op op;
  AP_TRY(ap_read_op(program, handle, &op));
  if (stays_wide(&op) || ap_updates_buffers(program, handle))
    return widen_operands(l, &b, &op);
  if (op.num_results == 0)
    return ap_fail_at(program, b.location, "--amp must come before differentiation and partition");
  for (int i = 0; op.def->amp == AP_AMP_OPERANDS && i < op.num_operands; i++)
    if (op.tensors[i]->dtype == AP_F32)
      AP_TRY(convert_operand(l, &b, handle, i, AP_BF16));
  AP_TRY(ap_read_op(program, handle, &op));

  ap_type inferred[AP_MAX_RESULTS];
  for (int i = 0; i < op.num_results; i++) {
    inferred[i] = *op.tensors[op.num_operands + i];
    if (op.def->amp == AP_AMP_RESULT && inferred[i].dtype == AP_F32)
      inferred[i].dtype = AP_BF16;
  }
  if (op.def->shape(&op, inferred, &program->error) != AP_OK)
    return compute_wide(l, &b, &op);
  return retype_results(l, &op, inferred);
}

/* Results keep the types that they were written with. */
static ap_status restore_results(lowering *l, MlirOperation function) {
  MlirOperation exit = ap_return_of(function);
  MlirType signature = mlirTypeAttrGetValue(ap_get(function, "function_type"));
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(exit); i++) {
    MlirValue value = mlirOperationGetOperand(exit, i);
    if (!is_lowered(l, value))
      continue;
    ap_builder b = ap_builder_at(l->program, ap_producer_of(value));
    b.before = exit;
    value = ap_build_cast(&b, value, AP_F32);
    AP_TRY(b.status);
    mlirValueSetType(value, mlirFunctionTypeGetResult(signature, i));
    mlirOperationSetOperand(exit, i, value);
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_amp) {
  (void)options;
  if (ap_function_progress(function) != AP_WRITTEN)
    return ap_fail(&program->error, AP_INVALID, "--amp comes too late: layouts are propagated");
  lowering l = {.program = program};
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  AP_TRY(find_state(&l, &ops));
  for (int64_t i = 0; i < ops.count - 1; i++)
    AP_TRY(lower_op(&l, ops.items[i]));
  return restore_results(&l, function);
}
