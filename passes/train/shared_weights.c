/* A weight that several stages use has a copy on each. The copies' gradients are summed once, on
 * the first stage that has the weight, and every copy gets those same bits, so the copies never
 * drift. */
#include "passes/passes.h"

static ap_layout gradient_layout(ap_builder *b, MlirOperation entry) {
  MlirValue last = mlirOperationGetOperand(entry, mlirOperationGetNumOperands(entry) - 1);
  return ap_layout_resolved(ap_type_of(b, last)->layout);
}

static ap_status sum_gradients(ap_program *program, MlirOperation function,
                               const ap_operations *entries) {
  static const char reason[] = "the gradient of a weight that stages share";
  ap_builder b = ap_builder_at(program, ap_return_of(function));
  ap_builder_inherit(&b, entries->items[0], AP_ROLE_OPTIMIZER);
  ap_layout home = gradient_layout(&b, entries->items[0]);
  b.mesh = home.mesh;
  MlirValue total = {0};
  for (int64_t i = 0; i < entries->count; i++) {
    if (mlirOperationGetNumOperands(entries->items[i]) < 2)
      continue;
    MlirValue part =
        ap_build_reshard(&b, mlirOperationGetOperand(entries->items[i], 1), &home, reason);
    total = total.ptr ? AP_ADD(&b, total, part) : part;
  }
  for (int64_t i = 0; total.ptr && i < entries->count; i++) {
    MlirOperation entry = entries->items[i];
    ap_layout own = gradient_layout(&b, entry);
    ap_builder_inherit(&b, entry, AP_ROLE_OPTIMIZER);
    MlirValue operands[] = {mlirOperationGetOperand(entry, 0),
                            ap_build_reshard(&b, total, &own, reason)};
    AP_TRY(b.status);
    mlirOperationSetOperands(entry, 2, operands);
    mlirOperationMoveBefore(entry, b.before);
  }
  return b.status;
}

ap_status ap_sum_shared_gradients(ap_program *program, MlirOperation function) {
  ap_map by_name = {0};
  AP_VEC(ap_operations *) shared = {0};
  AP_FOR_EACH_OP (op, ap_body_of(function)) {
    if (!ap_has_form(program, op, AP_FORM_PARAM_GRAD))
      continue;
    const char *name =
        ap_function_name(program, function, AP_ARGUMENTS,
                         mlirBlockArgumentGetArgNumber(mlirOperationGetOperand(op, 0)));
    ap_operations *entries =
        name ? ap_map_insert(&by_name, &program->arena, name, strlen(name), sizeof *entries, NULL)
             : NULL;
    if (!entries)
      return ap_out_of_memory(&program->error);
    AP_TRY_PUSH(&program->arena, entries, &program->error, op);
    if (entries->count == 2)
      AP_TRY_PUSH(&program->arena, &shared, &program->error, entries);
  }
  for (int64_t i = 0; i < shared.count; i++)
    AP_TRY(sum_gradients(program, function, shared.items[i]));
  return AP_OK;
}
