/* What a product does to its result by itself: it writes a gradient in f32, adds that to the total
 * of the micro-batches, or adds a bias, on the CPU only in bf16. Each saves a kernel's pass over
 * the result. */
#include "codegen/schedule.h"

/* The row of the one op that uses the result of `op`, if that is in the same job; otherwise NULL.
 */
static const ap_op_def *follow(ap_program *program, MlirOperation op, MlirOperation *out_user) {
  ap_job_key job = ap_job_of(op);
  *out_user = ap_only_user(mlirOperationGetResult(op, 0));
  const ap_op_def *def = ap_row_of(program, *out_user);
  return def && ap_is_in_job(*out_user, &job) ? def : NULL;
}

/* The other operand of `sum`, if it is a bias for the product's `result`; otherwise null. With a
 * pending sum, a rank might have nothing to multiply. */
static MlirValue bias_in(ap_program *program, const ap_op *product, MlirOperation sum,
                         MlirValue result) {
  MlirValue bias =
      mlirOperationGetOperand(sum, mlirValueEqual(mlirOperationGetOperand(sum, 0), result));
  MlirOperation maker = ap_producer_of(bias);
  const ap_type *rows = ap_result_of(product), *type;
  bool fits = ap_value_type(program, bias, &type) == AP_OK && type->rank == 1 &&
              type->shape[0] == rows->shape[rows->rank - 1] && !rows->layout.pending &&
              ap_type_elements(product->tensors[0]) > 0 &&
              (!maker.ptr || mlirOperationIsBeforeInBlock(maker, product->handle));
  return fits ? bias : (MlirValue){0};
}

/* --amp adds an f32 bias in f32, between two casts. A product takes it in bf16 and rounds once, as
 * under autocast. */
static ap_status narrow_bias(ap_program *program, const ap_op *product) {
  MlirOperation widen, sum, narrow;
  const ap_op_def *def = follow(program, product->handle, &widen);
  def = def && def->converts ? follow(program, widen, &sum) : NULL;
  def = def && def->adds ? follow(program, sum, &narrow) : NULL;
  MlirValue result = mlirOperationGetResult(product->handle, 0);
  if (!def || !def->converts ||
      !mlirTypeEqual(mlirValueGetType(result), mlirValueGetType(mlirOperationGetResult(narrow, 0))))
    return AP_OK;
  MlirValue bias = bias_in(program, product, sum, mlirOperationGetResult(widen, 0));
  ap_builder b = ap_builder_at(program, product->handle);
  if (!bias.ptr || ap_type_of(&b, bias)->dtype != AP_F32)
    return b.status;
  bias = ap_build_cast(&b, bias, AP_BF16);
  b.before = narrow;
  MlirValue biased = AP_ADD(&b, result, bias);
  AP_TRY(b.status);
  mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(narrow, 0), biased);
  mlirOperationDestroy(narrow);
  mlirOperationDestroy(sum);
  mlirOperationDestroy(widen);
  return AP_OK;
}

ap_status ap_narrow_biases(ap_schedule *s) {
  AP_FOR_EACH_OP (handle, ap_body_of(s->function)) {
    ap_op op;
    if (!ap_has_form(s->program, handle, AP_FORM_CONTRACT))
      continue;
    AP_TRY(ap_read_op(s->program, handle, &op));
    if (ap_result_of(&op)->dtype == AP_BF16)
      AP_TRY(narrow_bias(s->program, &op));
  }
  return AP_OK;
}

static void write_instead(ap_value *result, ap_value *target) {
  ap_value *skipped = result->written_as ? result->written_as : result;
  skipped->is_stored = skipped->in_memory = false;
  result->written_as = target;
  target->is_stored = target->in_memory = target->needs_no_stage = true;
}

static bool is_last_term(const ap_value *value) {
  return value->total && value->num_users == 1 && !value->is_returned;
}

void ap_choose_epilogue(ap_schedule *s, const ap_op *op) {
  ap_value *result = ap_result_value(s, op, 0), *written = result;
  MlirOperation user;
  const ap_op_def *def = follow(s->program, op->handle, &user);
  ap_value *next = def && mlirOperationGetNumResults(user) == 1
                       ? ap_value_of(s, mlirOperationGetResult(user, 0))
                       : NULL;
  if (next && def->adds &&
      (s->options.target == AP_TARGET_CUDA || result->type->dtype == AP_BF16)) {
    MlirValue bias = bias_in(s->program, op, user, result->handle);
    if (!bias.ptr)
      return;
    result->bias = ap_value_of(s, bias);
    ap_put_in_memory(s, result->bias);
    write_instead(result, next);
    return;
  }
  /* A cast that fuses into its users is cheaper than a result of twice the size. The forward pass
   * keeps the rounding that the program has written. */
  ap_role role = ap_role_of(op->handle);
  if (next && def->converts && next->type->dtype == AP_F32 &&
      (next->in_memory || is_last_term(next)) &&
      (role == AP_ROLE_BACKWARD || role == AP_ROLE_WEIGHT_GRAD))
    write_instead(result, written = next);
  if (is_last_term(written) && written->type->dtype == AP_F32 &&
      ap_attr_of(written->total->op, "kind")->number == AP_SUM) {
    write_instead(result, written->total);
    written->total = NULL;
  }
}
