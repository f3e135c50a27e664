#include "ir/placement.h"

#include "base/checked.h"

/* Both bound the search on meshes with many axes; ordinary ops have a handful of placements. */
enum { MAX_OPTIONS = 16, MAX_TRIES = 1024 };

typedef struct options {
  int count;
  ap_axes at[MAX_OPTIONS];
} options;

typedef struct search {
  const ap_op *op;
  const ap_mesh *mesh;
  int num_suggestions;
  const ap_suggestion *suggestions;
  ap_placement_visitor visit;
  void *context;

  ap_rule rule;
  options options[AP_MAX_FACTORS];
  ap_axes chosen[AP_MAX_FACTORS];
  ap_axis_set required; /* skip placements that use none of these, unless it is empty */
  ap_axis_set placed;   /* the axes that some placement has used */
  int tries;
  bool done;
  ap_placement placement;
} search;

static void offer(options *list, ap_axes axes) {
  for (int i = 0; i < list->count; i++)
    if (list->at[i] == axes)
      return;
  if (axes && list->count < MAX_OPTIONS)
    list->at[list->count++] = axes;
}

static void offer_with_prefixes(options *list, ap_axes axes) {
  for (int count = ap_axes_count(axes); count > 0; count--)
    offer(list, ap_axes_take(axes, count));
}

/* Deals a dim's axes to its factors, moving on from each once it is cut into single elements. */
static void offer_dim(search *s, ap_factors factors, ap_axes axes) {
  for (; factors && axes; factors &= factors - 1) {
    int factor = __builtin_ctz(factors);
    int count = ap_axes_count(axes), taken = 1;
    while (taken < count &&
           (!(factors & (factors - 1)) ||
            ap_mesh_parts(s->mesh, ap_axes_take(axes, taken)) != s->rule.sizes[factor]))
      taken++;
    offer_with_prefixes(&s->options[factor], ap_axes_take(axes, taken));
    axes = ap_axes_drop(axes, taken);
  }
}

/* Where two operands split one factor over different axes, it can take both. */
static void offer_joins(options *list) {
  int count = list->count;
  for (int i = 0; i < count; i++)
    for (int j = 0; j < count; j++)
      if (!(ap_axes_set(list->at[i]) & ap_axes_set(list->at[j])))
        offer(list, ap_axes_join(list->at[i], list->at[j]));
}

static void gather_options(search *s) {
  for (int factor = 0; factor < s->rule.num_factors; factor++)
    s->options[factor].count = 0;
  for (int i = 0; i < s->num_suggestions; i++) {
    const ap_suggestion *suggestion = &s->suggestions[i];
    if (suggestion->layout->mesh != s->mesh)
      continue;
    for (int dim = 0; dim < s->op->tensors[suggestion->tensor]->rank; dim++)
      offer_dim(s, s->rule.dims[suggestion->tensor][dim], suggestion->layout->dims[dim]);
  }
  for (int factor = 0; s->rule.is_heavy && factor < s->rule.num_factors; factor++)
    offer_joins(&s->options[factor]);
}

/* The factors' blocks are the dim's blocks only if each factor above a split one is cut into
 * single elements, and if an uneven cut lands where the dim's own would. */
static bool derive_dim(const search *s, ap_factors factors, int64_t size, ap_axes *out_axes) {
  int64_t above = 1, parts_above = 1;
  *out_axes = 0;
  for (; factors; factors &= factors - 1) {
    int factor = __builtin_ctz(factors);
    int64_t own = s->rule.sizes[factor];
    int64_t parts = ap_mesh_parts(s->mesh, s->chosen[factor]);
    *out_axes = ap_axes_join(*out_axes, s->chosen[factor]);
    if (parts > 1 && own != size) {
      bool lands = own % parts == 0 || (above == 1 && ap_ceil_div(own, parts) * (size / own) ==
                                                          ap_ceil_div(size, parts));
      if (parts_above != above || !lands)
        return false;
    } else if (parts > 1 && parts_above > 1) {
      return false;
    }
    above *= own;
    parts_above *= parts;
  }
  return true;
}

static ap_axis_set axes_of_factors(const search *s, ap_factors factors) {
  ap_axis_set set = 0;
  for (int factor = 0; factor < s->rule.num_factors; factor++)
    if (factors >> factor & 1)
      set |= ap_axes_set(s->chosen[factor]);
  return set;
}

static void keep_suggested(const search *s, int tensor, ap_layout *layout) {
  for (int i = s->num_suggestions - 1; i >= 0; i--)
    if (s->suggestions[i].tensor == tensor && s->suggestions[i].layout->mesh == s->mesh)
      *layout = *s->suggestions[i].layout;
}

static bool derive_layouts(search *s) {
  const ap_op *op = s->op;
  for (int tensor = 0; tensor < op->num_operands + op->num_results; tensor++) {
    ap_layout *layout = &s->placement.layouts[tensor];
    ap_factors own = 0;
    *layout = (ap_layout){.mesh = s->mesh};
    for (int dim = 0; dim < op->tensors[tensor]->rank; dim++) {
      ap_factors factors = s->rule.dims[tensor][dim];
      own |= factors;
      if (!derive_dim(s, factors, op->tensors[tensor]->shape[dim], &layout->dims[dim]))
        return false;
    }
    if (tensor >= op->num_operands)
      *layout = ap_layout_with_pending(
          *layout, axes_of_factors(s, ~(own | s->rule.statistics)) & ~ap_layout_split_axes(layout),
          s->rule.reduction);
    else if (s->rule.unread >> tensor & 1)
      keep_suggested(s, tensor, layout);
  }
  return true;
}

static void measure(search *s) {
  ap_placement *placement = &s->placement;
  placement->is_heavy = s->rule.is_heavy;
  placement->parts = 1;
  for (int factor = 0; factor < s->rule.num_factors; factor++) {
    ap_axes axes = s->chosen[factor];
    if (s->rule.routed >> factor & 1)
      axes = ap_axes_filter(axes, ~axes_of_factors(s, ~s->rule.routed));
    placement->parts *= ap_max(1, ap_min(s->rule.sizes[factor], ap_mesh_parts(s->mesh, axes)));
  }

  ap_axis_set across = axes_of_factors(s, s->rule.statistics);
  placement->statistic_bytes = 0;
  if (!across)
    return;
  ap_type input = ap_type_in(s->op->tensors[0], &placement->layouts[0]);
  int64_t bytes = 2 * s->rule.statistic_bytes;
  for (int dim = 0; dim < input.rank; dim++)
    if (!(s->rule.dims[0][dim] & s->rule.statistics))
      bytes *= ap_type_block_extent(&input, dim);
  placement->statistic_bytes = bytes - bytes / ap_mesh_parts(s->mesh, ap_axes_of(across));
}

/* Adds or removes axes that stay pending from a group of operands to the results. */
static void toggle_carried(search *s, uint64_t group, ap_axis_set carried) {
  for (int tensor = 0; tensor < s->op->num_operands + s->op->num_results; tensor++) {
    ap_layout *layout = &s->placement.layouts[tensor];
    if (tensor >= s->op->num_operands || group >> tensor & 1)
      *layout = ap_layout_with_pending(*layout, layout->pending ^ carried, s->rule.reduction);
  }
}

static void visit_carrying(search *s, uint64_t group, ap_axis_set free_axes) {
  options sets = {0};
  ap_axis_set any = 0, all = ~0U;
  for (int i = 0; i < s->num_suggestions; i++) {
    const ap_layout *layout = s->suggestions[i].layout;
    int tensor = s->suggestions[i].tensor;
    if (layout->mesh != s->mesh || !layout->pending || layout->reduction != s->rule.reduction)
      continue;
    if (tensor < s->op->num_operands && group >> tensor & 1) {
      any |= layout->pending;
      all &= layout->pending;
    }
    offer(&sets, layout->pending & free_axes);
  }
  offer(&sets, any & free_axes);
  offer(&sets, all & free_axes);

  options carried = {0};
  for (int i = 0; i < sets.count; i++)
    offer(&carried, sets.at[i] & any);
  s->placement.carries = true;
  for (int i = 0; i < carried.count && !s->done; i++) {
    toggle_carried(s, group, carried.at[i]);
    s->done = !s->visit(s->context, &s->placement);
    toggle_carried(s, group, carried.at[i]);
  }
}

static void visit_chosen(search *s, ap_axis_set used) {
  s->tries++;
  if ((s->required && !(used & s->required)) || !derive_layouts(s))
    return;
  measure(s);
  s->placed |= used;
  for (int i = 0; i < AP_MAX_LINEAR_GROUPS && s->rule.linear[i]; i++)
    visit_carrying(s, s->rule.linear[i], ~used);
  s->placement.carries = false;
  s->done = s->done || !s->visit(s->context, &s->placement);
}

/* Past the limit of tries only the whole option is left, which always fits. */
static void choose_from(search *s, int factor, ap_axis_set used) {
  if (s->done)
    return;
  if (factor == s->rule.num_factors) {
    visit_chosen(s, used);
    return;
  }
  const options *list = &s->options[factor];
  for (int i = 0; i < list->count && s->tries < MAX_TRIES; i++) {
    ap_axis_set axes = ap_axes_set(list->at[i]);
    s->chosen[factor] = list->at[i];
    if (!(axes & used) || s->rule.routed >> factor & 1)
      choose_from(s, factor + 1, used | axes);
  }
  s->chosen[factor] = 0;
  choose_from(s, factor + 1, used);
}

/* An axis that fits nowhere under the rule would be gathered. Moving it to another factor moves
 * less, and keeps the work split. */
static void offer_displaced(search *s) {
  ap_axes axes = ap_axes_of(s->required);
  for (int factor = 0; factor < s->rule.num_factors; factor++) {
    options *list = &s->options[factor];
    options before = *list;
    before.at[ap_min(before.count++, MAX_OPTIONS - 1)] = 0;
    for (int i = 0; i < ap_min(before.count, MAX_OPTIONS); i++)
      for (int j = 0; j <= ap_axes_count(axes); j++) {
        ap_axes added = j == 0 ? axes : ap_axes_one(ap_axes_at(axes, j - 1));
        ap_axes joined = ap_axes_join(before.at[i], added);
        if (!(ap_axes_set(before.at[i]) & s->required) && !(s->rule.statistics >> factor & 1) &&
            ap_mesh_parts(s->mesh, joined) <= s->rule.sizes[factor])
          offer(list, joined);
      }
  }
}

static void search_variants(search *s) {
  s->rule.has_another = true;
  for (int variant = 0; s->rule.has_another && !s->done; variant++) {
    ap_describe_rule(s->op, variant, &s->rule);
    gather_options(s);
    if (s->required)
      offer_displaced(s);
    s->tries = 0;
    choose_from(s, 0, 0);
  }
}

void ap_visit_placements(const ap_op *op, const ap_mesh *mesh, int num_suggestions,
                         const ap_suggestion *suggestions, ap_placement_visitor visit,
                         void *context) {
  /* Set field by field: the tables are large, and only their used parts are ever read. */
  search s;
  s.op = op;
  s.mesh = mesh;
  s.num_suggestions = num_suggestions;
  s.suggestions = suggestions;
  s.visit = visit;
  s.context = context;
  s.required = s.placed = 0;
  s.done = false;
  search_variants(&s);

  for (int i = 0; i < num_suggestions && !s.done; i++)
    if (suggestions[i].layout->mesh == mesh && !(s.rule.unread >> suggestions[i].tensor & 1))
      s.required |= ap_layout_split_axes(suggestions[i].layout);
  s.required &= ~s.placed & ap_mesh_wide_axes(mesh);
  if (s.required)
    search_variants(&s);
}

typedef struct match {
  const ap_op *op;
  const ap_layout *layouts;
  ap_placement *nearest;
  int best_score;
  bool exact;
} match;

/* Operands outweigh results, so that a mistake is blamed on the result where it can be. */
static bool compare_placement(void *context, const ap_placement *placement) {
  match *m = context;
  int num_tensors = m->op->num_operands + m->op->num_results, score = 0, equal = 0;
  for (int tensor = 0; tensor < num_tensors; tensor++)
    if (ap_layout_equal(&placement->layouts[tensor], &m->layouts[tensor])) {
      score += tensor < m->op->num_operands ? AP_MAX_RESULTS + 1 : 1;
      equal++;
    }
  if (score > m->best_score) {
    m->best_score = score;
    memcpy(m->nearest->layouts, placement->layouts, (size_t)num_tensors * sizeof(ap_layout));
    m->nearest->parts = placement->parts;
    m->nearest->statistic_bytes = placement->statistic_bytes;
    m->nearest->carries = placement->carries;
    m->nearest->is_heavy = placement->is_heavy;
  }
  m->exact = equal == num_tensors;
  return !m->exact;
}

bool ap_match_placement(const ap_op *op, const ap_layout *layouts, ap_placement *out_placement) {
  ap_suggestion suggestions[AP_MAX_TENSORS];
  int num_tensors = op->num_operands + op->num_results;
  for (int tensor = 0; tensor < num_tensors; tensor++)
    suggestions[tensor] = (ap_suggestion){tensor, &layouts[tensor]};
  match m = {.op = op, .layouts = layouts, .nearest = out_placement, .best_score = -1};
  ap_visit_placements(op, layouts[op->num_operands].mesh, num_tensors, suggestions,
                      compare_placement, &m);
  return m.exact;
}

ap_status ap_read_placement(ap_program *program, const ap_op *op, ap_layout *out_layouts) {
  MlirLocation location = mlirOperationGetLocation(op->handle);
  MlirAttribute recorded = ap_get(op->handle, AP_COMPUTES_IN);
  int num_tensors = op->num_operands + op->num_results;
  if (recorded.ptr &&
      (!mlirAttributeIsAArray(recorded) || mlirArrayAttrGetNumElements(recorded) != num_tensors))
    return ap_fail_at(program, location, "%s must list a layout for each operand and result",
                      AP_COMPUTES_IN);
  for (int tensor = 0; tensor < num_tensors; tensor++) {
    out_layouts[tensor] = op->tensors[tensor]->layout;
    if (recorded.ptr)
      AP_TRY(ap_located(program, location,
                        ap_read_layout(program, mlirArrayAttrGetElement(recorded, tensor),
                                       op->tensors[tensor]->rank, &out_layouts[tensor])));
  }
  return AP_OK;
}

void ap_record_placement(const ap_op *op, const ap_layout *layouts) {
  MlirContext context = mlirOperationGetContext(op->handle);
  MlirAttribute attributes[AP_MAX_TENSORS];
  int num_tensors = op->num_operands + op->num_results;
  for (int i = 0; i < num_tensors; i++)
    attributes[i] = ap_layout_attr(context, &layouts[i], op->tensors[i]->rank);
  ap_set(op->handle, AP_COMPUTES_IN, mlirArrayAttrGet(context, num_tensors, attributes));
}
