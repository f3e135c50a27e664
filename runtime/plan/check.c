#include "runtime/plan/check.h"

static ap_status check_in(ap_plan *plan, ap_arena *scratch, ap_error *err) {
  AP_TRY(ap_check_structure(plan, err));
  AP_TRY(ap_link_copies(plan, scratch, err));
  for (int64_t i = 0; i < plan->num_programs; i++) {
    AP_TRY(ap_check_rings(plan, &plan->programs[i], scratch, err));
    AP_TRY(ap_check_buckets(plan, &plan->programs[i], scratch, err));
  }
  AP_TRY(ap_check_collectives(plan, NULL, NULL, scratch, err));
  for (int64_t i = 0; i < plan->num_programs; i++) {
    ap_arena_release(scratch);
    AP_TRY(ap_check_streams(plan, &plan->programs[i], scratch, err));
  }
  return AP_OK;
}

ap_status ap_plan_check(ap_plan *plan, ap_error *err) {
  ap_arena scratch = {0};
  ap_status status = check_in(plan, &scratch, err);
  ap_arena_release(&scratch);
  return status;
}
