/* Leaves only ops that each rank runs on its own blocks, with explicit reshards between them. */
#include "passes/passes.h"

AP_DEFINE_PASS(ap_partition) {
  (void)options;
  if (ap_function_progress(function) != AP_PARTITIONED)
    AP_TRY(ap_apply_placements(program, function));

  /* An expansion may hold ops that expand in turn, so the walk steps back to the last op it kept.
   */
  MlirBlock body = ap_body_of(function);
  MlirOperation kept = {0};
  for (;;) {
    MlirOperation handle =
        kept.ptr ? mlirOperationGetNextInBlock(kept) : mlirBlockGetFirstOperation(body);
    if (!handle.ptr)
      break;
    const ap_op_def *def = ap_row_of(program, handle);
    ap_expansion expansion = {0};
    ap_op op;
    if (def && def->expand) {
      AP_TRY(ap_read_op(program, handle, &op));
      AP_TRY(ap_expand(program, &op, &expansion));
    }
    if (expansion.result.ptr)
      mlirOperationDestroy(handle);
    else
      kept = handle;
  }
  ap_function_set_progress(function, AP_PARTITIONED);
  ap_erase_unused(program, function, false);
  return AP_OK;
}
