#include "base/checked.h"
#include "search/strategy.h"

static const char *const usual_names[AP_NUM_AXIS_ROLES] = {"pp", "dp", "ep", "cp", "tp"};

typedef struct lister {
  const ap_model *model;
  ap_arena *arena;
  ap_error *err;
  ap_grids *grids;
  const char *names[AP_NUM_AXIS_ROLES];
  bool is_wanted[AP_NUM_AXIS_ROLES]; /* a given flag or layout names it */
  ap_map tensor_axes;                /* by degree and name */
} lister;

const char *ap_axis_of(const ap_grid *grid, ap_axis_role role) {
  for (int axis = 0; axis < grid->mesh.num_axes; axis++)
    if (grid->roles[axis] == role)
      return grid->mesh.axis_names[axis];
  return NULL;
}

static ap_spread spread_over(const lister *l, const ap_grid *grid, unsigned roles) {
  ap_axis_set axes = 0;
  for (int axis = 0; axis < grid->mesh.num_axes; axis++)
    axes |= (roles >> grid->roles[axis] & 1) << axis;
  return ap_spread_of(l->model->cluster, &grid->mesh, ap_axes_of(axes));
}

typedef struct tensor_axis {
  ap_splits splits;
  const ap_model_totals *totals;
} tensor_axis;

static ap_status find_splits(lister *l, ap_grid *grid) {
  const char *name = ap_axis_of(grid, AP_TENSOR);
  struct {
    const char *name;
    int64_t degree;
  } key = {name, grid->degrees[AP_TENSOR]};
  bool is_new;
  tensor_axis *axis =
      ap_map_insert(&l->tensor_axes, l->arena, &key, sizeof key, sizeof *axis, &is_new);
  if (!axis)
    return ap_out_of_memory(l->err);
  if (is_new) {
    AP_TRY(ap_choose_splits(l->model, name ? name : "", key.degree, &axis->splits));
    AP_TRY(ap_count_totals(l->model, &axis->splits, &axis->totals));
  }
  grid->splits = &axis->splits;
  grid->totals = axis->totals;
  return AP_OK;
}

/* `grid` has its finished mesh and the roles. */
static ap_status add_grid(lister *l, ap_grid grid) {
  for (int role = 0; role < AP_NUM_AXIS_ROLES; role++) {
    grid.spreads[role] = spread_over(l, &grid, 1U << role);
    grid.degrees[role] = ap_max(grid.degrees[role], grid.spreads[role].members);
  }
  grid.expert_copies = spread_over(l, &grid, 1 << AP_DATA | 1 << AP_CONTEXT);
  grid.copies = spread_over(l, &grid, 1 << AP_DATA | 1 << AP_CONTEXT | 1 << AP_EXPERT);
  AP_TRY(find_splits(l, &grid));
  ap_grid *kept = ap_arena_copy(l->arena, &grid, 1, sizeof grid);
  return kept && AP_PUSH(l->arena, l->grids, kept) ? AP_OK : ap_out_of_memory(l->err);
}

static int role_named(const lister *l, const char *name) {
  for (int role = 0; role < AP_NUM_AXIS_ROLES; role++)
    if (strcmp(l->names[role], name) == 0)
      return role;
  return -1;
}

/* An axis with a name of its own is for data if it splits the batch, and else for tensors. */
static void want_axis(lister *l, const char *name, bool splits_batch) {
  int role = role_named(l, name);
  if (role < 0) {
    role = splits_batch ? AP_DATA : AP_TENSOR;
    l->names[role] = l->is_wanted[role] ? l->names[role] : name;
  }
  l->is_wanted[role] = true;
}

static void read_wishes(lister *l) {
  const ap_option_values *o = l->model->options;
  const char *const given[AP_NUM_AXIS_ROLES] = {[AP_PIPELINE] = o->pipeline_axis,
                                                [AP_CONTEXT] = o->context_axis,
                                                [AP_TENSOR] = o->sequence_axis};
  for (int role = 0; role < AP_NUM_AXIS_ROLES; role++) {
    l->names[role] = given[role] ? given[role] : usual_names[role];
    l->is_wanted[role] = given[role];
  }
  l->is_wanted[AP_PIPELINE] |= o->chunks > 1 || ap_is_v_schedule(o->schedule);
  l->is_wanted[AP_CONTEXT] |= o->context_method != AP_CONTEXT_CHEAPEST;
  for (int64_t i = 0; i < l->model->num_arguments; i++) {
    const ap_model_value *argument = l->model->values.items[i];
    for (int dim = 0; argument->rule && dim < argument->rule->num_dims; dim++)
      for (int j = 0; j < argument->rule->num_axes[dim]; j++)
        want_axis(l, argument->rule->axes[dim][j], argument->is_batch && dim == 0);
  }
}

static int64_t most_parts(const ap_model *m, ap_axis_role role, const int64_t *degrees) {
  /* Each half of the causal work needs a token, and each stage a product. */
  switch (role) {
  case AP_PIPELINE:
    return m->layers.count > 1 ? m->layers.count : m->heavy_ops;
  case AP_DATA:
    return m->rows;
  case AP_EXPERT:
    return ap_min(m->experts, m->rows / degrees[AP_DATA]);
  case AP_CONTEXT:
    return m->tokens / 2;
  default:
    return INT64_MAX;
  }
}

/* The tensor axis is the innermost, since it talks the most. */
static ap_status add_orders(lister *l, const int64_t *degrees) {
  static const ap_axis_role orders[][AP_NUM_AXIS_ROLES] = {
      {AP_PIPELINE, AP_DATA, AP_EXPERT, AP_CONTEXT, AP_TENSOR},
      {AP_DATA, AP_PIPELINE, AP_EXPERT, AP_CONTEXT, AP_TENSOR}};
  int64_t inner = degrees[AP_EXPERT] * degrees[AP_CONTEXT] * degrees[AP_TENSOR];
  bool order_matters =
      degrees[AP_PIPELINE] > 1 && degrees[AP_DATA] > 1 &&
      (double)inner < l->model->cluster->ranks_per_node &&
      (double)(inner * degrees[AP_PIPELINE] * degrees[AP_DATA]) > l->model->cluster->ranks_per_node;
  for (int i = 0; i <= order_matters; i++) {
    ap_grid grid = {0};
    for (const ap_axis_role *role = orders[i]; role < orders[i] + AP_NUM_AXIS_ROLES; role++)
      if (degrees[*role] > 1) {
        grid.roles[grid.mesh.num_axes] = *role;
        grid.mesh.axis_names[grid.mesh.num_axes] = l->names[*role];
        grid.mesh.shape[grid.mesh.num_axes++] = degrees[*role];
      }
    AP_TRY(ap_mesh_finish(&grid.mesh, 0, l->arena, l->err));
    AP_TRY(add_grid(l, grid));
  }
  return AP_OK;
}

static ap_status deal_ranks(lister *l, int64_t *degrees, int role, int64_t ranks) {
  if (role == AP_TENSOR) {
    degrees[role] = ranks;
    return ranks > 1 || !l->is_wanted[role] ? add_orders(l, degrees) : AP_OK;
  }
  int64_t most = ap_min(ranks, ap_max(most_parts(l->model, role, degrees), 1));
  for (degrees[role] = 1 + l->is_wanted[role]; degrees[role] <= most; degrees[role]++)
    if (ranks % degrees[role] == 0)
      AP_TRY(deal_ranks(l, degrees, role + 1, ranks / degrees[role]));
  return AP_OK;
}

/* An axis whose name tells nothing is tried for data and, if no other is, for tensors. */
static ap_status cast_axes(lister *l, ap_grid grid, int axis, bool has_tensor_axis) {
  if (axis == grid.mesh.num_axes)
    return add_grid(l, grid);
  int named = role_named(l, grid.mesh.axis_names[axis]);
  if (named < 0 && !has_tensor_axis) {
    grid.roles[axis] = AP_TENSOR;
    AP_TRY(cast_axes(l, grid, axis + 1, true));
  }
  grid.roles[axis] = named < 0 ? AP_DATA : named;
  return cast_axes(l, grid, axis + 1, has_tensor_axis);
}

/* The layouts are the program's, so only the estimate needs the roles. */
static ap_status add_written(lister *l) {
  const ap_program *program = l->model->program;
  ap_grid grid = {.mesh = *program->meshes.items[0], .is_written = true};
  grid.degrees[AP_PIPELINE] = program->meshes.count;
  ap_axis_set data = 0;
  for (int64_t i = 0; i < l->model->num_arguments; i++) {
    const ap_model_value *argument = l->model->values.items[i];
    if (argument->is_batch && argument->type->layout.mesh == program->meshes.items[0])
      data |= ap_axes_set(argument->type->layout.dims[0]);
  }
  for (int axis = 0; axis < grid.mesh.num_axes; axis++) {
    int named = role_named(l, grid.mesh.axis_names[axis]);
    grid.roles[axis] = data >> axis & 1                    ? AP_DATA
                       : named >= 0 && l->is_wanted[named] ? named
                                                           : AP_TENSOR;
  }
  return add_grid(l, grid);
}

ap_status ap_list_grids(const ap_model *model, int64_t ranks, ap_grids *out_grids) {
  *out_grids = (ap_grids){0};
  lister l = {.model = model,
              .arena = &model->program->arena,
              .err = &model->program->error,
              .grids = out_grids};
  read_wishes(&l);
  const ap_mesh *given = model->options->mesh;
  if (given) {
    const char *tensor = l.names[AP_TENSOR];
    return cast_axes(&l, (ap_grid){.mesh = *given}, 0,
                     ap_mesh_axis(given, tensor, strlen(tensor)) >= 0);
  }
  if (model->program->meshes.count > 0)
    return add_written(&l);
  int64_t degrees[AP_NUM_AXIS_ROLES];
  return deal_ranks(&l, degrees, 0, ranks);
}
