#include "passes/pipeline/pipeline.h"

bool ap_is_heavy_op(ap_program *program, MlirOperation op) {
  const ap_op_def *def = ap_row_of(program, op);
  return def && (def->form == AP_FORM_CONTRACT || def->form == AP_FORM_REDUCE ||
                 def->form == AP_FORM_KERNEL);
}

static bool leads_only_to_weights(ap_program *program, const ap_map *set, MlirOperation op) {
  for (intptr_t i = 0; i < mlirOperationGetNumResults(op); i++)
    AP_FOR_EACH_USE (use, mlirOperationGetResult(op, i)) {
      MlirOperation user = mlirOpOperandGetOwner(use);
      bool follows = ap_is_in(set, user) && !ap_is_heavy_op(program, user) &&
                     !ap_row_of(program, user)->frees_terms &&
                     ap_job_of(user).chunk == ap_job_of(op).chunk;
      if (!follows && ap_job_of(user).role != AP_ROLE_OPTIMIZER)
        return false;
    }
  return mlirOperationGetNumResults(op) > 0;
}

ap_status ap_find_weight_gradients(ap_program *program, const ap_operations *ops, ap_map *out_set) {
  *out_set = (ap_map){0};
  for (int64_t i = ops->count - 1; i >= 0; i--) {
    ap_role role = ap_role_of(ops->items[i]);
    if (role == AP_ROLE_WEIGHT_GRAD ||
        (role == AP_ROLE_BACKWARD && leads_only_to_weights(program, out_set, ops->items[i])))
      AP_TRY(ap_put_in(program, out_set, ops->items[i]));
  }
  return AP_OK;
}
