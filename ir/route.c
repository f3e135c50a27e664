#include "ir/route.h"

#include "base/checked.h"

enum {
  /* Below this, the latency of a second collective outweighs sending a block once to each copy. */
  LARGE_FAN_OUT_BYTES = 64 << 10,
  /* Bounds the search on meshes with many axes. Layouts near the target's are tried first. */
  MAX_TRIES = 20000,
};

typedef struct draft {
  ap_route route;
  int num_exchanges;
  double crossing_bytes; /* in large blocks between meshes, which are often on other nodes */
  ap_type at;
  bool impossible;
} draft;

/* The fewest elements of its new block that a rank already holds. Where neither list of axes
 * starts with the other, some rank's two blocks are apart. */
static double least_overlap(const ap_type *from, const ap_type *to) {
  const ap_mesh *mesh = to->layout.mesh;
  if (from->layout.mesh != mesh)
    return 0;
  ap_axis_set wide = ap_mesh_wide_axes(mesh);
  double elements = 1;
  for (int dim = 0; dim < to->rank; dim++) {
    ap_axes old = ap_axes_filter(from->layout.dims[dim], wide);
    ap_axes new = ap_axes_filter(to->layout.dims[dim], wide);
    int64_t size = to->shape[dim];
    int64_t old_parts = ap_mesh_parts(mesh, old), new_parts = ap_mesh_parts(mesh, new);
    int64_t last_in_group = old_parts / new_parts - 1;
    if (ap_axes_start_with(new, old) && ap_cuts_nest(size, old_parts, new_parts))
      elements *= (double)ap_type_block_extent(to, dim);
    else if (ap_axes_start_with(old, new))
      elements *= (double)ap_cut_range(size, old_parts, last_in_group).extent;
    else
      return 0;
  }
  return elements;
}

static double step_bytes(const ap_step *step, const ap_type *from, const ap_type *to) {
  double block = (double)ap_type_block_bytes(to);
  double addends = (double)ap_mesh_parts(from->layout.mesh,
                                         ap_axes_of(from->layout.pending & ~to->layout.pending));
  if (step->kind == AP_STEP_ALL_REDUCE)
    return 2 * block * (addends - 1) / addends;
  return addends * block - least_overlap(from, to) * (double)ap_dtype_bytes(to->dtype);
}

static void append(draft *d, const ap_layout *layout) {
  if (ap_layout_equal(&d->at.layout, layout))
    return;
  ap_type to = ap_type_in(&d->at, layout);
  ap_step step;
  if (!ap_step_classify(&d->at, &to, &step)) {
    d->impossible = true;
    return;
  }
  if (step.kind < (int)AP_NUM_COLLECTIVES) {
    d->route.bytes += step_bytes(&step, &d->at, &to);
    if (d->at.layout.mesh != layout->mesh && ap_type_block_bytes(&d->at) >= LARGE_FAN_OUT_BYTES)
      d->crossing_bytes += step_bytes(&step, &d->at, &to);
    d->route.num_collectives++;
    d->num_exchanges += step.kind == AP_STEP_EXCHANGE;
  }
  d->route.stops[d->route.num_steps++] = *layout;
  d->at = to;
}

static bool is_named_or_local(const ap_type *from, const ap_layout *layout) {
  ap_type to = ap_type_in(from, layout);
  ap_step step;
  return ap_step_classify(from, &to, &step) && step.kind != AP_STEP_EXCHANGE;
}

/* Dropping first what the target does not need often leaves a named collective. */
static ap_layout sliced_towards(const ap_layout *from, const ap_layout *to) {
  ap_layout sliced = *from;
  ap_axis_set copies = ap_layout_copy_axes(from);
  for (int dim = 0; dim < AP_MAX_DIMS; dim++) {
    int count = ap_axes_count(from->dims[dim]);
    if (!ap_axes_start_with(to->dims[dim], from->dims[dim]))
      continue;
    while (count < ap_axes_count(to->dims[dim]) &&
           copies & ap_axes_set(ap_axes_one(ap_axes_at(to->dims[dim], count))))
      count++;
    sliced.dims[dim] = ap_axes_take(to->dims[dim], count);
  }
  return sliced;
}

/* A large block for many copies on another mesh crosses once, in parts, and is gathered there.
 * Ranks in both meshes would receive what they hold, so overlapping meshes go straight. */
static ap_layout scattered_for_fan_out(const ap_type *from, const ap_layout *to) {
  ap_type target = ap_type_in(from, to);
  ap_axes copies = ap_axes_of(ap_layout_copy_axes(to) & ap_mesh_wide_axes(to->mesh));
  int64_t receivers = ap_mesh_parts(to->mesh, copies);
  int64_t holders =
      ap_mesh_parts(from->layout.mesh, ap_axes_of(ap_layout_copy_axes(&from->layout)));
  ap_layout best = *to;
  if (receivers <= holders || ap_type_block_bytes(&target) < LARGE_FAN_OUT_BYTES ||
      ap_mesh_overlap(from->layout.mesh, to->mesh))
    return best;
  int64_t smallest = ap_type_block_elements(&target);
  for (int dim = 0; dim < from->rank; dim++) {
    int64_t parts = ap_mesh_parts(to->mesh, to->dims[dim]);
    ap_type scattered = target;
    scattered.layout.dims[dim] = ap_axes_join(to->dims[dim], copies);
    if (ap_cuts_nest(from->shape[dim], parts, parts * receivers) &&
        ap_type_block_elements(&scattered) < smallest) {
      smallest = ap_type_block_elements(&scattered);
      best = scattered.layout;
    }
  }
  return best;
}

/* One hop that makes no axis pending. */
static void append_move(draft *d, const ap_layout *to) {
  if (!is_named_or_local(&d->at, to) && d->at.layout.mesh == to->mesh) {
    ap_layout layout = sliced_towards(&d->at.layout, to);
    ap_type sliced = ap_type_in(&d->at, &layout);
    ap_step step;
    if (ap_step_match(AP_STEP_LOCAL_SLICE, &d->at, &sliced, &step) &&
        is_named_or_local(&sliced, to))
      append(d, &layout);
  } else if (d->at.layout.mesh != to->mesh && !d->at.layout.pending) {
    ap_layout scattered = scattered_for_fan_out(&d->at, to);
    append(d, &scattered);
  }
  append(d, to);
}

typedef struct search {
  const ap_type *from;
  const ap_layout *to;
  ap_axis_set kept; /* pending from start to end */
  draft reduced, best;
  int tries;
} search;

typedef void (*layout_visitor)(search *s, const ap_layout *layout);

/* Visits `layout` with every choice of `axes` added to the ends of its dims from `first` on. */
static void visit_refinements(search *s, ap_layout layout, int first, ap_axis_set axes,
                              layout_visitor visit) {
  visit(s, &layout);
  ap_type type = ap_type_in(s->from, &layout);
  for (int dim = first; dim < type.rank; dim++) {
    if (ap_type_block_extent(&type, dim) <= 1)
      continue;
    for (int axis = 0; axis < layout.mesh->num_axes && s->tries < MAX_TRIES; axis++) {
      if (!(axes >> axis & 1))
        continue;
      ap_layout finer = layout;
      finer.dims[dim] = ap_axes_join(layout.dims[dim], ap_axes_one(axis));
      visit_refinements(s, finer, dim, axes & ~(1U << axis), visit);
    }
  }
}

static bool is_better(const draft *a, const draft *b) {
  if (a->impossible || b->impossible)
    return !a->impossible;
  if (a->route.bytes != b->route.bytes)
    return a->route.bytes < b->route.bytes;
  if (a->crossing_bytes != b->crossing_bytes)
    return a->crossing_bytes < b->crossing_bytes;
  if (a->route.num_collectives != b->route.num_collectives)
    return a->route.num_collectives < b->route.num_collectives;
  if (a->num_exchanges != b->num_exchanges)
    return a->num_exchanges < b->num_exchanges;
  return a->route.num_steps < b->route.num_steps;
}

/* `arrival` is where the data moves to, before the target's new axes become pending. */
static void try_arrival(search *s, const ap_layout *arrival) {
  draft d = s->reduced;
  s->tries++;
  append_move(&d, arrival);
  append(&d, s->to);
  if (is_better(&d, &s->best))
    s->best = d;
}

static void try_arrivals(search *s) {
  if (s->reduced.impossible ||
      (!s->best.impossible && s->reduced.route.bytes > s->best.route.bytes))
    return;
  ap_layout arrival = ap_layout_with_pending(*s->to, s->kept, s->to->reduction);
  ap_axis_set made = s->to->pending & ~s->kept;
  if (s->reduced.at.layout.mesh == s->to->mesh) {
    ap_layout in_place = arrival;
    for (int dim = 0; dim < s->from->rank; dim++)
      in_place.dims[dim] =
          ap_axes_join(arrival.dims[dim], ap_axes_filter(s->reduced.at.layout.dims[dim], made));
    try_arrival(s, &in_place);
  }
  visit_refinements(s, arrival, 0, made & ap_mesh_wide_axes(s->to->mesh), try_arrival);
}

/* Scatters the reduction over the pending axes that `splits` uses, and all-reduces the others. */
static void try_reduction(search *s, const ap_layout *splits) {
  const ap_layout *from = &s->from->layout;
  ap_layout scattered = ap_layout_with_pending(
      *splits, from->pending & ~ap_layout_split_axes(splits), from->reduction);
  ap_layout reduced = ap_layout_with_pending(*splits, s->kept, from->reduction);
  s->tries++;
  s->reduced = (draft){.at = *s->from};
  append_move(&s->reduced, &scattered);
  append(&s->reduced, &reduced);
  try_arrivals(s);
}

/* The source's splits, and after them the target's, as far as `axes` reach. */
static ap_layout refined_like_target(const search *s, ap_axis_set axes) {
  ap_layout splits = s->from->layout;
  for (int dim = 0; splits.mesh == s->to->mesh && dim < s->from->rank; dim++)
    splits.dims[dim] = ap_axes_join(splits.dims[dim], ap_axes_filter(s->to->dims[dim], axes));
  return splits;
}

static void search_routes(search *s) {
  const ap_layout *from = &s->from->layout;
  if (from->mesh == s->to->mesh && from->reduction == s->to->reduction)
    s->kept = from->pending & s->to->pending;
  ap_axis_set wide = ap_mesh_wide_axes(from->mesh);
  ap_axis_set resolved = from->pending & ~s->kept;
  s->best.impossible = true;
  s->reduced = (draft){.at = *s->from};

  /* Every addend may go straight to its receiver only if they fit in a buffer of the source's size.
   */
  ap_type target = ap_type_in(s->from, s->to);
  if (!(resolved & wide) ||
      ap_type_block_elements(&target) <=
          ap_type_block_elements(s->from) / ap_mesh_parts(from->mesh, ap_axes_of(resolved)))
    try_arrivals(s);
  if (!(resolved & wide))
    return;

  ap_axis_set axes = resolved | ap_layout_copy_axes(from);
  ap_layout guided = refined_like_target(s, axes);
  try_reduction(s, &guided);
  visit_refinements(s, guided, 0, axes & wide & ~ap_layout_split_axes(&guided), try_reduction);
  visit_refinements(s, *from, 0, axes & wide, try_reduction);
}

void ap_plan_route(const ap_type *from, const ap_layout *to, ap_route *out_route) {
  draft single = {.at = *from};
  append(&single, to);
  if (!single.impossible && single.route.num_collectives == 0) {
    *out_route = single.route;
    return;
  }
  /* Meshes that differ only in names are one grid, with named collectives between them. */
  ap_layout renamed = *to;
  if (ap_mesh_same_grid(from->layout.mesh, to->mesh))
    renamed.mesh = from->layout.mesh;
  search s = {.from = from, .to = &renamed};
  search_routes(&s);
  append(&s.best, to);
  *out_route = s.best.route;
}

void ap_find_route(ap_program *program, const ap_type *from, const ap_layout *to,
                   ap_route *out_route) {
  struct {
    ap_type from;
    ap_layout to;
  } key = {*from, *to};
  bool added = true;
  ap_route *known =
      ap_map_insert(&program->routes, &program->arena, &key, sizeof key, sizeof *known, &added);
  if (known && !added)
    *out_route = *known;
  else
    ap_plan_route(from, to, out_route);
  if (known && added)
    *known = *out_route;
}

double ap_route_bytes(ap_program *program, const ap_type *type, const ap_layout *from,
                      const ap_layout *to) {
  if (ap_layout_equal(from, to))
    return 0;
  ap_type source = ap_type_in(type, from);
  ap_route route;
  ap_find_route(program, &source, to, &route);
  return route.bytes;
}
