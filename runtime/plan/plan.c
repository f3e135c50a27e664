/* The lifetime of a plan, and what the public interface shows of it. */
#include "runtime/plan/plan.h"

#include <stdlib.h>
#include <string.h>

#include "autopar/runtime.h"
#include "runtime/plan/query.h"

void ap_plan_destroy(ap_plan *plan) {
  if (plan)
    ap_arena_release(&plan->arena);
  free(plan);
}

bool ap_plan_tensor(const ap_plan *plan, int64_t index, ap_tensor_info *out_info) {
  if (index < 0 || index >= plan->num_tensors)
    return false;
  const ap_binding *binding = ap_tensor_binding(plan, index);
  const ap_type *type = &plan->types[binding->type];
  *out_info = (ap_tensor_info){.name = binding->name,
                               .role = binding->role,
                               .is_batch = binding->is_batch,
                               .dtype = type->dtype,
                               .rank = type->rank,
                               .bytes = ap_type_elements(type) * ap_dtype_bytes(type->dtype)};
  memcpy(out_info->shape, type->shape, sizeof type->shape);
  return true;
}

double ap_plan_learning_rate(const ap_plan *plan) { return plan->learning_rate; }
