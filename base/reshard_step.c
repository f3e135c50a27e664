#include "base/reshard_step.h"

#include "base/checked.h"

const char *ap_step_name(ap_step_kind kind) {
  static const char *const names[AP_NUM_STEP_KINDS] = {
      "all_reduce", "all_gather",  "reduce_scatter", "all_to_all", "broadcast",
      "exchange",   "local_slice", "local_pad",      "relabel"};
  return names[kind];
}

/* How two layouts on one grid differ, axes of size 1 aside. */
typedef struct difference {
  ap_axes left, joined;       /* the axes that leave, and that join, the ends of dims */
  ap_axis_set resolved, made; /* the axes that stop, and that start, being pending */
  bool only_ends;             /* no dim both loses and gains axes */
  bool nests;                 /* in each dim, every smaller block lies in its larger one */
  bool even;                  /* the dims that change are cut into equal blocks */
} difference;

static difference compare(const ap_type *from, const ap_type *to) {
  const ap_mesh *mesh = to->layout.mesh;
  ap_axis_set wide = ap_mesh_wide_axes(mesh);
  ap_axis_set before = from->layout.pending & wide, after = to->layout.pending & wide;
  ap_axis_set kept = from->layout.reduction == to->layout.reduction ? before & after : 0;
  difference d = {.resolved = before & ~kept,
                  .made = after & ~kept,
                  .only_ends = true,
                  .nests = true,
                  .even = true};
  for (int dim = 0; dim < from->rank; dim++) {
    ap_axes old = ap_axes_filter(from->layout.dims[dim], wide);
    ap_axes new = ap_axes_filter(to->layout.dims[dim], wide);
    if (old == new)
      continue;
    int shared = ap_axes_count(ap_axes_common_prefix(old, new));
    ap_axes left = ap_axes_drop(old, shared), joined = ap_axes_drop(new, shared);
    d.only_ends &= !left || !joined;
    d.left = ap_axes_join(d.left, left);
    d.joined = ap_axes_join(d.joined, joined);
    int64_t old_parts = ap_mesh_parts(mesh, old), new_parts = ap_mesh_parts(mesh, new);
    int64_t fine = ap_max(old_parts, new_parts);
    d.nests &= ap_cuts_nest(from->shape[dim], ap_min(old_parts, new_parts), fine);
    d.even &= from->shape[dim] % fine == 0;
  }
  return d;
}

static bool match_on_one_grid(ap_step_kind kind, const difference *d, ap_axes *out_group) {
  bool same_pending = !d->resolved && !d->made;
  if (!d->only_ends || !d->nests)
    return false;
  switch (kind) {
  case AP_STEP_ALL_REDUCE:
    *out_group = ap_axes_of(d->resolved);
    return d->resolved && !d->made && !d->left && !d->joined;
  case AP_STEP_ALL_GATHER:
    *out_group = d->left;
    return d->left && !d->joined && same_pending && d->even;
  case AP_STEP_REDUCE_SCATTER:
    *out_group = d->joined;
    return d->joined && ap_axes_set(d->joined) == d->resolved && !d->made && !d->left && d->even;
  case AP_STEP_ALL_TO_ALL:
    *out_group = d->joined;
    return d->left && ap_axes_set(d->left) == ap_axes_set(d->joined) && same_pending && d->even;
  case AP_STEP_LOCAL_SLICE:
    return d->joined && !d->left && same_pending;
  case AP_STEP_LOCAL_PAD:
    *out_group = ap_axes_of(d->made);
    return d->made && !d->resolved && !d->joined && !(ap_axes_set(d->left) & ~d->made);
  case AP_STEP_RELABEL:
    return !d->left && !d->joined && same_pending;
  default:
    return false;
  }
}

static bool same_block(const ap_type *a, const ap_type *b, int64_t rank) {
  ap_box x, y;
  if (!ap_type_block(a, rank, &x) || !ap_type_block(b, rank, &y))
    return false;
  ap_box shared = ap_box_intersect(&x, &y);
  int64_t elements = ap_box_elements(&shared);
  return elements == ap_box_elements(&x) && elements == ap_box_elements(&y);
}

/* The group is the copy axes on which all the source's ranks agree. They must be one to a group,
 * and each must hold its group's block. */
static bool match_broadcast(const ap_type *from, const ap_type *to, ap_step *step) {
  const ap_mesh *source = from->layout.mesh, *target = to->layout.mesh;
  if (from->layout.pending || to->layout.pending || source->size >= target->size)
    return false;
  ap_axis_set agreed = ap_layout_copy_axes(&to->layout) & ap_mesh_wide_axes(target);
  int64_t first = ap_mesh_position(target, ap_mesh_rank(source, 0));
  for (int64_t i = 0; i < source->size; i++) {
    int64_t rank = ap_mesh_rank(source, i);
    if (!same_block(from, to, rank))
      return false;
    for (int axis = 0; axis < target->num_axes; axis++)
      if (ap_mesh_index(target, ap_mesh_position(target, rank), ap_axes_one(axis)) !=
          ap_mesh_index(target, first, ap_axes_one(axis)))
        agreed &= ~(1U << axis);
  }
  step->group = ap_axes_of(agreed);
  step->root = ap_mesh_index(target, first, step->group);
  return source->size * ap_mesh_parts(target, step->group) == target->size;
}

static bool match_exchange(const ap_layout *from, const ap_layout *to, ap_step *step) {
  step->group = ap_axes_of(from->pending & ~to->pending);
  return !to->pending || (from->mesh == to->mesh && from->reduction == to->reduction &&
                          !(to->pending & ~from->pending));
}

bool ap_step_match(ap_step_kind kind, const ap_type *from, const ap_type *to, ap_step *out_step) {
  *out_step = (ap_step){.kind = kind};
  if (kind == AP_STEP_EXCHANGE)
    return match_exchange(&from->layout, &to->layout, out_step);
  if (kind == AP_STEP_BROADCAST)
    return match_broadcast(from, to, out_step);
  bool one_grid = kind == AP_STEP_RELABEL ? ap_mesh_same_grid(from->layout.mesh, to->layout.mesh)
                                          : from->layout.mesh == to->layout.mesh;
  if (!one_grid)
    return false;
  difference d = compare(from, to);
  return match_on_one_grid(kind, &d, &out_step->group);
}

bool ap_step_classify(const ap_type *from, const ap_type *to, ap_step *out_step) {
  static const ap_step_kind best_first[] = {
      AP_STEP_RELABEL,    AP_STEP_LOCAL_SLICE, AP_STEP_LOCAL_PAD,
      AP_STEP_ALL_REDUCE, AP_STEP_ALL_GATHER,  AP_STEP_REDUCE_SCATTER,
      AP_STEP_ALL_TO_ALL, AP_STEP_BROADCAST,   AP_STEP_EXCHANGE};
  for (int i = 0; i < AP_COUNT(best_first); i++)
    if (ap_step_match(best_first[i], from, to, out_step))
      return true;
  return false;
}

int64_t ap_step_received_bytes(const ap_step *step, const ap_type *from, const ap_type *to,
                               int64_t rank) {
  ap_box wanted, held;
  if (step->kind >= (int)AP_NUM_COLLECTIVES || !ap_type_block(to, rank, &wanted))
    return 0;
  int64_t item = ap_dtype_bytes(to->dtype);
  int64_t bytes = ap_box_elements(&wanted) * item;
  bool reduces = step->kind == AP_STEP_ALL_REDUCE || step->kind == AP_STEP_REDUCE_SCATTER ||
                 step->kind == AP_STEP_EXCHANGE;
  int64_t addends = reduces ? ap_mesh_parts(from->layout.mesh, step->group) : 1;
  if (step->kind == AP_STEP_ALL_REDUCE)
    return 2 * bytes - ap_ceil_div(2 * bytes, addends);

  if (!ap_checked_mul(bytes, addends, &bytes))
    return INT64_MAX;
  if (!ap_type_block(from, rank, &held))
    return bytes;
  ap_box own = ap_box_intersect(&wanted, &held);
  return bytes - ap_box_elements(&own) * item;
}
