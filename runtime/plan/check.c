#include "runtime/plan/check.h"

ap_status ap_plan_check(const ap_plan *plan, ap_error *err) {
  AP_TRY(ap_check_structure(plan, err));
  ap_arena scratch = {0};
  ap_status status = ap_check_collectives(plan, &scratch, err);
  for (int64_t i = 0; status == AP_OK && i < plan->num_programs; i++) {
    ap_arena_release(&scratch);
    status = ap_check_streams(plan, &plan->programs[i], &scratch, err);
  }
  ap_arena_release(&scratch);
  return status;
}
