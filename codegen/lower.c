/* Runs the stages of schedule.h. */
#include "codegen/lower.h"

#include "codegen/emit.h"

static ap_status plan_for_ranks(ap_schedule *s, ap_timeline *timeline) {
  AP_TRY(ap_build_timeline(s, timeline));
  AP_TRY(ap_place_buffers(s, timeline));
  return ap_emit_program(s, timeline);
}

ap_status ap_lower_to_plan(ap_program *program, MlirOperation function, ap_lowering options) {
  ap_schedule s = {.program = program,
                   .arena = &program->arena,
                   .err = &program->error,
                   .function = function,
                   .options = options};
  ap_timelines timelines;
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (!ap_is(op, "ap.mesh") && !ap_is(op, "func.func"))
      return ap_fail_at(program, mlirOperationGetLocation(op),
                        "a program holds meshes and functions, not '%.*s'",
                        AP_REF_ARGS(ap_name_of(op)));
  AP_TRY(ap_narrow_biases(&s));
  AP_TRY(ap_choose_stored_values(&s));
  AP_TRY(ap_list_bindings(&s));
  AP_TRY(ap_fuse(&s));
  AP_TRY(ap_list_actions(&s));
  AP_TRY(ap_order_jobs(&s));
  AP_TRY(ap_list_rank_kinds(&s, &timelines));
  AP_TRY(ap_emit_shared(&s));
  for (int64_t i = 0; i < timelines.count; i++) {
    ap_status status = plan_for_ranks(&s, &timelines.items[i]);
    ap_arena_release(&timelines.items[i].arena);
    AP_TRY(status);
  }
  mlirOperationDestroy(function);
  return AP_OK;
}
