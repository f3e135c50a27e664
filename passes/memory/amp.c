/* Mixed precision. Matrix products and attention read and write bf16, and so do the activations
 * that follow them. Weights stay f32 and are converted where a product reads them, so their
 * gradients and updates are f32; sums, norms and the loss keep their statistics in f32. */
#include "passes/passes.h"

typedef struct lowering {
  ap_program *program;
  ap_map lowered; /* the values that were f32 and are bf16 now */
  ap_map casts;   /* by value, dtype and chunk */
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

static bool reaches_softmax(MlirValue value) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    if (ap_is(user, "ap.softmax"))
      return true;
    if (ap_is(user, "ap.reshape"))
      AP_FOR_EACH_USE (next, mlirOperationGetResult(user, 0))
        if (ap_is(mlirOpOperandGetOwner(next), "ap.softmax"))
          return true;
  }
  return false;
}

/* Models mask scores with the least f32, which bf16 rounds to -inf: a row of that gives NaN. */
static bool masks_scores(MlirOperation op) {
  return (ap_is(op, "ap.add") || ap_is(op, "ap.select")) &&
         reaches_softmax(mlirOperationGetResult(op, 0));
}

/* An op that cannot mix its operands' types computes in f32 and rounds once. The casts fuse away.
 */
static ap_status compute_wide(lowering *l, ap_builder *b, const ap_op *op) {
  AP_TRY(widen_operands(l, b, op));
  if (ap_result_of(op)->dtype != AP_F32 || ap_result_of(op)->rank == 0 || masks_scores(op->handle))
    return AP_OK;
  MlirValue result = mlirOperationGetResult(op->handle, 0);
  b->before = mlirOperationGetNextInBlock(op->handle);
  MlirValue narrow = ap_build_cast(b, result, AP_BF16);
  AP_TRY(b->status);
  mlirValueReplaceAllUsesExcept(result, narrow, 1, (MlirOperation[]){ap_producer_of(narrow)});
  return mark_lowered(l, narrow);
}

/* The op's own shape check says what it gives for its new operands, or that it cannot take them. */
static ap_status lower_op(lowering *l, MlirOperation handle) {
  ap_program *program = l->program;
  ap_builder b = ap_builder_at(program, handle);
  ap_op op;
  AP_TRY(ap_read_op(program, handle, &op));
  /* Such results of an embedder's op are likely to be statistics or the loss. */
  if (op.def->is_declared && (op.num_results > 1 || ap_result_of(&op)->rank < op.tensors[0]->rank))
    return widen_operands(l, &b, &op);
  if (op.num_results != 1)
    return ap_fail_at(program, b.location, "--amp must come before differentiation and partition");
  for (int i = 0; op.def->amp == AP_AMP_OPERANDS && i < op.num_operands; i++)
    if (op.tensors[i]->dtype == AP_F32)
      AP_TRY(convert_operand(l, &b, handle, i, AP_BF16));
  AP_TRY(ap_read_op(program, handle, &op));

  const ap_type *written = ap_result_of(&op);
  ap_type inferred = *written;
  if (op.def->amp == AP_AMP_RESULT && written->dtype == AP_F32)
    inferred.dtype = AP_BF16;
  if (op.def->shape(&op, &inferred, &program->error) != AP_OK)
    return compute_wide(l, &b, &op);
  if (inferred.dtype == written->dtype)
    return AP_OK;
  MlirType narrow;
  inferred.layout = written->layout;
  AP_TRY(ap_type_handle(program, &inferred, &narrow));
  mlirValueSetType(mlirOperationGetResult(handle, 0), narrow);
  return mark_lowered(l, mlirOperationGetResult(handle, 0));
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

ap_status ap_amp(ap_program *program, MlirOperation function, const ap_options *options) {
  (void)options;
  if (ap_function_progress(function) != AP_WRITTEN)
    return ap_fail(&program->error, AP_INVALID, "--amp comes too late: layouts are propagated");
  lowering l = {.program = program};
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count - 1; i++)
    AP_TRY(lower_op(&l, ops.items[i]));
  return restore_results(&l, function);
}
