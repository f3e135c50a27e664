/* Writes where a plan holds its tensors as options, which is how passes get their arguments. */
#include "autopar/compiler.h"
#include "runtime/plan/query.h"

static ap_status add_copy(ap_options *options, const char *name, const ap_type *type,
                          ap_error *err) {
  ap_text rule = {0};
  ap_text_printf(&rule, "%s:%s=", type->layout.mesh->name, name);
  for (int dim = 0; dim < type->rank; dim++) {
    ap_text_puts(&rule, dim ? "," : "");
    ap_axes_print(&rule, type->layout.mesh, type->layout.dims[dim]);
  }
  ap_status status =
      rule.failed ? ap_out_of_memory(err) : ap_options_set(options, "held", rule.data, err);
  ap_text_release(&rule);
  return status;
}

ap_status ap_options_share_state(ap_options *options, const ap_plan *plan, ap_error *err) {
  if (!options || !plan)
    return ap_fail(err, AP_INVALID, "the options or the plan are null");
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    const ap_binding *binding = &plan->bindings[i];
    const ap_type *type = &plan->types[binding->type];
    if (ap_role_is_held(binding->role) && !binding->is_batch && !type->layout.pending)
      AP_TRY(add_copy(options, binding->name, type, err));
  }
  return AP_OK;
}
