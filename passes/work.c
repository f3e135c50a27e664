#include "passes/work.h"

#include "codegen/lower.h"
#include "passes/passes.h"

ap_work ap_work_of(const ap_op *op, const ap_option_values *values) {
  if (!op->def->flops) {
    bool is_free = op->def->form == AP_FORM_VIEW || op->def->form == AP_FORM_RESHAPE ||
                   ap_changes_layout(op->def);
    bool reads_all = op->def->form != AP_FORM_ELEMENTS && op->num_operands > 0;
    double bytes = ap_type_whole_bytes(ap_result_of(op)) +
                   (reads_all ? ap_type_whole_bytes(op->tensors[0]) : 0);
    return (ap_work){.kind = AP_WORK_KERNEL, .bytes = is_free ? 0 : bytes};
  }
  ap_dtype dtype = values->amp && op->def->amp == AP_AMP_OPERANDS ? AP_BF16 : op->tensors[0]->dtype;
  ap_work work = {.kind = op->def->attends ? AP_WORK_ATTENTION : AP_WORK_PRODUCT,
                  .precision = ap_precision_of(dtype, values->switches),
                  .flops = op->def->flops(op)};
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    work.bytes += (double)ap_type_elements(op->tensors[i]) * (double)ap_dtype_bytes(dtype);
  return work;
}

double ap_backward_factor(const ap_op *op, uint64_t wanted) {
  return op->def->attends ? 2 * (wanted != 0) : __builtin_popcountll(wanted & 3);
}

static ap_status note_trained(ap_program *program, ap_map *trained, MlirValue value) {
  return ap_map_insert(trained, &program->arena, &value, sizeof value, 0, NULL)
             ? AP_OK
             : ap_out_of_memory(&program->error);
}

/* Before any pass splits, repeats or recomputes an op, since none of that is useful work. */
AP_DEFINE_PASS(ap_count_flops) {
  const ap_option_values *values = &options->values;
  MlirBlock body = ap_body_of(function);
  ap_map trained = {0};
  double flops = 0;
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++)
    if (values->optimizer != AP_FORWARD_ONLY && ap_argument_is(function, i, "ap.param"))
      AP_TRY(note_trained(program, &trained, mlirBlockGetArgument(body, i)));
  AP_FOR_EACH_OP (handle, body) {
    const ap_op_def *def = ap_row_of(program, handle);
    uint64_t wanted = 0;
    for (intptr_t i = 0; def && i < mlirOperationGetNumOperands(handle); i++) {
      MlirValue operand = mlirOperationGetOperand(handle, i);
      wanted |= (uint64_t)(ap_map_find(&trained, &operand, sizeof operand) != NULL) << i;
    }
    for (intptr_t i = 0; wanted && def->gradient && i < mlirOperationGetNumResults(handle); i++)
      AP_TRY(note_trained(program, &trained, mlirOperationGetResult(handle, i)));
    if (!def || !def->flops || ap_role_of(handle) != AP_ROLE_FORWARD)
      continue;
    ap_op op;
    AP_TRY(ap_read_op(program, handle, &op));
    flops += def->flops(&op) * (1 + ap_backward_factor(&op, wanted));
  }
  flops *= values->independent ? (double)values->micro_batches : 1;
  ap_set(function, AP_MODEL_FLOPS, ap_real_attr(program->context, flops));
  return AP_OK;
}
