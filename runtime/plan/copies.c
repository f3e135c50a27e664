/* Finds the bindings that are copies of one tensor: those of one name and role. */
#include <string.h>

#include "base/map.h"
#include "runtime/plan/check.h"

ap_status ap_link_copies(ap_plan *plan, ap_arena *scratch, ap_error *err) {
  ap_map latest_by_name[AP_NUM_BINDING_ROLES] = {0};
  plan->num_tensors = 0;
  AP_TRY_NEW(&plan->arena, plan->first_copies, plan->num_bindings, err);
  AP_TRY_NEW(&plan->arena, plan->next_copies, plan->num_bindings, err);
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    const ap_binding *binding = &plan->bindings[i];
    plan->next_copies[i] = -1;
    if (binding->role == AP_BINDING_SKIPPED)
      continue;
    bool is_first;
    int64_t *latest = ap_map_insert(&latest_by_name[binding->role], scratch, binding->name,
                                    strlen(binding->name), sizeof *latest, &is_first);
    if (!latest)
      return ap_out_of_memory(err);
    if (is_first) {
      plan->first_copies[plan->num_tensors++] = *latest = i;
      continue;
    }
    const ap_type *type = &plan->types[binding->type];
    const ap_type *known = &plan->types[plan->bindings[*latest].type];
    if (type->dtype != known->dtype || !ap_type_same_shape(type, known))
      return ap_fail(err, AP_INVALID, "one copy of '%.200s' is %s, and another %s", binding->name,
                     ap_shape_phrase(known).text, ap_shape_phrase(type).text);
    plan->next_copies[*latest] = i;
    *latest = i;
  }
  return AP_OK;
}
