#include "runtime/plan/collective.h"

#include "base/checked.h"
#include "runtime/plan/plan.h"

/* Whether the blocks of `knife` cut every block of `type` into dense runs. */
static bool cuts_into_runs(const ap_type *type, const ap_type *knife) {
  bool has_rows = false;
  for (int dim = 0; dim < type->rank; dim++) {
    int64_t own = ap_type_block_extent(type, dim), other = ap_type_block_extent(knife, dim);
    if (has_rows && other < type->shape[dim] && other % own != 0)
      return false;
    has_rows |= ap_min(own, other) > 1;
  }
  return true;
}

/* Whether the group's axes split `type` in the group's own order. */
static bool in_group_order(const ap_type *type, ap_axes group) {
  ap_axes order = 0;
  for (int dim = 0; dim < type->rank; dim++)
    order = ap_axes_join(order, ap_axes_filter(type->layout.dims[dim], ap_axes_set(group)));
  return order == group;
}

int64_t ap_collective_scratch_bytes(ap_step_kind kind, const ap_type *from, const ap_type *to) {
  ap_step step;
  if (kind == AP_STEP_ALL_REDUCE || kind == AP_STEP_BROADCAST || ap_type_elements(from) == 0 ||
      !ap_step_match(kind, from, to, &step))
    return 0;
  int64_t packed = cuts_into_runs(from, to) ? 0 : ap_type_block_bytes(from);
  int64_t staged = ap_type_block_bytes(to);
  int64_t addends = kind == AP_STEP_EXCHANGE ? ap_mesh_parts(from->layout.mesh, step.group) : 1;
  if (addends > 1) {
    bool fits = ap_checked_mul(staged, addends, &staged) &&
                ap_checked_add(staged, ap_round_up(packed, AP_BUFFER_ALIGNMENT), &staged);
    return fits ? staged : INT64_MAX;
  }
  if (cuts_into_runs(to, from) && (kind != AP_STEP_ALL_TO_ALL || in_group_order(from, step.group)))
    staged = 0;
  return ap_max(packed, staged);
}
