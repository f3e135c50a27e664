/* Turns each reshard into the collectives and local ops of its steps. */
#include "passes/reshard/reshards.h"

static ap_status lower(ap_program *program, MlirOperation reshard) {
  MlirValue source = mlirOperationGetOperand(reshard, 0), stops[AP_MAX_ROUTE_STEPS];
  const ap_type *from, *to;
  AP_TRY(ap_value_type(program, source, &from));
  AP_TRY(ap_value_type(program, mlirOperationGetResult(reshard, 0), &to));
  if (!ap_type_equal(from, to) && !ap_is_laid_out_reshard(program, reshard))
    return ap_fail_at(program, mlirOperationGetLocation(reshard),
                      "this reshard lacks a layout on one side; run --ap-propagate first");

  ap_route route = {0};
  if (!ap_type_equal(from, to)) {
    ap_find_route(program, from, &to->layout, &route);
    AP_TRY(ap_build_route(program, reshard, source, &route, true, stops));
  }
  mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(reshard, 0),
                                route.num_steps > 0 ? stops[route.num_steps - 1] : source);
  mlirOperationDestroy(reshard);
  return AP_OK;
}

AP_DEFINE_PASS(ap_lower_reshard) {
  (void)options;
  ap_operations reshards = {0};
  AP_TRY(ap_list_reshards(program, function, &reshards));
  for (int64_t i = 0; i < reshards.count; i++)
    AP_TRY(lower(program, reshards.items[i]));
  return AP_OK;
}
