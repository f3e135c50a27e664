/* Takes a program back to one device: no mesh, no layout, no reshard. `--check` runs the result. */
#include "ir/placement.h"
#include "passes/passes.h"

AP_DEFINE_PASS(ap_strip_layouts) {
  (void)options;
  static const ap_layout none = {0};
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++)
    AP_TRY(ap_set_layout(program, mlirBlockGetArgument(body, i), &none));

  ap_operations ops;
  AP_TRY(ap_list_operations(body, &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count - 1; i++) {
    ap_op op;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    mlirOperationRemoveAttributeByName(op.handle, ap_ref(AP_COMPUTES_IN));
    for (int j = 0; j < op.num_results; j++)
      AP_TRY(ap_set_layout(program, mlirOperationGetResult(op.handle, j), &none));
    if (ap_changes_layout(op.def)) {
      mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op.handle, 0),
                                    mlirOperationGetOperand(op.handle, 0));
      mlirOperationDestroy(op.handle);
    }
  }
  mlirOperationRemoveAttributeByName(function, ap_ref("ap.progress"));
  ap_program_erase_meshes(program, program->meshes.count);
  return ap_function_retype(program, function, NULL, NULL);
}
