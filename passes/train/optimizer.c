/* Appends gradient clipping and the update of each parameter on the param-grad list, with PyTorch's
 * arithmetic. State becomes further arguments, laid out like the gradient. A parameter with no
 * gradient is left alone: no decay, no state, no traffic. Under --amp, a step whose
 * gradients are not finite changes nothing, buffers included. */
#include <math.h>

#include "base/checked.h"
#include "ir/buffers.h"
#include "passes/train/hyperparameters.h"

static const char norm_reason[] = "the gradients' norm";

/* The scalars that the updates on one mesh share. */
typedef struct mesh_scalars {
  const ap_mesh *mesh;
  MlirValue squares[1 << AP_MAX_AXES]; /* by the axes over which they are pending */
  MlirValue clip, is_finite, skipped;  /* the last two only under --amp */
  MlirValue group_table;
  ap_hyperparameters *groups; /* those of the options, and then each group's */
} mesh_scalars;

typedef struct entry {
  MlirOperation op;
  MlirValue param, gradient;
  mesh_scalars *scalars;
  int64_t group; /* -1 for none */
} entry;

typedef struct optimizer {
  ap_program *program;
  MlirOperation function;
  const ap_option_values *options;
  int64_t num_groups;
  bool has_group_table;
  ap_builder builder;
  AP_VEC(entry) entries;
  AP_VEC(mesh_scalars *) meshes;
  ap_map by_mesh;
  ap_attributes arguments;
} optimizer;

static ap_status add_entry(optimizer *o, MlirOperation op) {
  ap_program *program = o->program;
  entry e = {op, mlirOperationGetOperand(op, 0), mlirOperationGetOperand(op, 1), NULL, -1};
  AP_TRY(ap_read_group(o->function, mlirBlockArgumentGetArgNumber(e.param), &program->error,
                       &e.group));
  const ap_mesh *mesh = ap_type_of(&o->builder, e.param)->layout.mesh;
  bool added;
  e.scalars = ap_map_insert(&o->by_mesh, &program->arena, &mesh, sizeof(const ap_mesh *),
                            sizeof *e.scalars, &added);
  if (!e.scalars)
    return ap_out_of_memory(&program->error);
  e.scalars->mesh = mesh;
  if (added) {
    AP_TRY_NEW(&program->arena, e.scalars->groups, o->num_groups + 1, &program->error);
    AP_TRY_PUSH(&program->arena, &o->meshes, &program->error, e.scalars);
  }
  AP_TRY_PUSH(&program->arena, &o->entries, &program->error, e);
  return o->builder.status;
}

static void start_entry(optimizer *o, const entry *e) {
  ap_builder_inherit(&o->builder, e->op, AP_ROLE_OPTIMIZER);
  o->builder.mesh = e->scalars->mesh;
}

static MlirValue add_to(ap_builder *b, MlirValue total, MlirValue part) {
  return total.ptr ? AP_ADD(b, total, part) : part;
}

/* A gradient's square is pending over exactly the axes that split it, so each element counts once
 * however many copies it has, and one all-reduce serves a whole mesh. */
static MlirValue mesh_square(ap_builder *b, const mesh_scalars *scalars) {
  ap_layout all = {.mesh = scalars->mesh};
  for (int pending = 0; pending < AP_COUNT(scalars->squares); pending++)
    if (scalars->squares[pending].ptr)
      all.pending |= (ap_axis_set)pending;
  MlirValue total = {0};
  for (int pending = 0; pending < AP_COUNT(scalars->squares); pending++)
    if (scalars->squares[pending].ptr)
      total = add_to(b, total, ap_build_reshard(b, scalars->squares[pending], &all, norm_reason));
  return total.ptr ? ap_build_resolved(b, total, norm_reason) : total;
}

static MlirValue add_argument(optimizer *o, const char *name, const char *mark, MlirType type) {
  ap_program *program = o->program;
  if (!name ||
      !AP_PUSH(&program->arena, &o->arguments, ap_name_dictionary(program->context, name, mark)))
    ap_builder_check(&o->builder, ap_out_of_memory(&program->error));
  if (o->builder.status != AP_OK)
    return (MlirValue){0};
  return mlirBlockAddArgument(ap_body_of(o->function), type, o->builder.location);
}

static MlirValue add_state_named(optimizer *o, const char *name, MlirValue like) {
  return like.ptr ? add_argument(o, name, "ap.state", mlirValueGetType(like)) : like;
}

static MlirValue add_group_table(optimizer *o, const ap_mesh *mesh) {
  ap_type type = {.dtype = AP_F32,
                  .rank = 2,
                  .shape = {o->num_groups, AP_NUM_GROUP_COLUMNS},
                  .layout = {.mesh = mesh}};
  MlirType handle = {0};
  ap_builder_check(&o->builder, ap_type_handle(o->program, &type, &handle));
  bool is_copy = o->has_group_table;
  o->has_group_table = true;
  return add_argument(o, AP_GROUP_TABLE, is_copy ? "ap.copy" : NULL, handle);
}

static void use_square(optimizer *o, mesh_scalars *s, MlirValue square) {
  ap_builder *b = &o->builder;
  b->mesh = s->mesh;
  square = ap_build_reshard(b, square, &(ap_layout){.mesh = s->mesh}, norm_reason);
  if (o->options->amp) {
    s->is_finite = ap_build_compare(b, AP_LT, square, ap_build_constant(b, AP_F32, INFINITY));
    s->skipped = add_state_named(o, "optimizer.skipped_steps", ap_build_constant(b, AP_I64, 0));
  }
  if (o->options->clip_norm == 0)
    return;
  MlirValue norm = ap_build_unary(b, "ap.sqrt", square);
  norm = AP_ADD(b, norm, ap_build_constant(b, AP_F32, 1e-6));
  MlirValue clip = AP_DIV(b, ap_build_constant(b, AP_F32, o->options->clip_norm), norm);
  s->clip = ap_build_binary(b, "ap.min", clip, ap_build_constant(b, AP_F32, 1));
}

/* Every mesh gets the same bits, so all clip alike and skip together. */
static void build_norm(optimizer *o) {
  ap_builder *b = &o->builder;
  for (int64_t i = 0; i < o->entries.count; i++) {
    const entry *e = &o->entries.items[i];
    start_entry(o, e);
    if (ap_argument_is(o->function, mlirBlockArgumentGetArgNumber(e->param), "ap.copy"))
      continue;
    MlirValue gradient = ap_build_cast(b, e->gradient, AP_F32);
    MlirValue square = ap_build_sum_all(b, AP_MUL(b, gradient, gradient));
    MlirValue *group = &e->scalars->squares[ap_type_of(b, square)->layout.pending];
    *group = add_to(b, *group, square);
  }

  b->location = mlirOperationGetLocation(o->function);
  ap_layout home = {.mesh = b->mesh};
  MlirValue total = {0};
  for (int64_t i = 0; i < o->meshes.count; i++) {
    MlirValue part = mesh_square(b, o->meshes.items[i]);
    if (part.ptr)
      total = add_to(b, total, ap_build_reshard(b, part, &home, norm_reason));
  }
  for (int64_t i = 0; i < o->meshes.count; i++)
    use_square(o, o->meshes.items[i], total);
}

/* A mesh with buffers may have no parameter, and so no scalars of its own. */
static MlirValue is_finite_on(optimizer *o, const ap_mesh *mesh) {
  const mesh_scalars *s = ap_map_find(&o->by_mesh, &mesh, sizeof(const ap_mesh *));
  return ap_build_reshard(&o->builder, (s ? s : o->meshes.items[0])->is_finite,
                          &(ap_layout){.mesh = mesh}, norm_reason);
}

/* This comes before the parameters' updates, since a next value may read a parameter. */
static ap_status keep_buffers_on_skip(optimizer *o) {
  ap_builder *b = &o->builder;
  ap_operations updates;
  AP_TRY(ap_list_buffer_updates(o->program, o->function, &updates));
  for (int64_t i = 0; i < updates.count; i++) {
    MlirOperation op = updates.items[i];
    ap_builder_inherit(b, op, AP_ROLE_OPTIMIZER);
    for (intptr_t j = 0; j < mlirOperationGetNumOperands(op); j += 2) {
      MlirValue old = mlirOperationGetOperand(op, j);
      const ap_layout *stored = &ap_type_of(b, old)->layout;
      b->mesh = stored->mesh;
      MlirValue next = ap_build_select(b, is_finite_on(o, stored->mesh),
                                       mlirOperationGetOperand(op, j + 1), old);
      next = ap_build_reshard(b, next, stored, "the next value of a buffer");
      AP_TRY(b->status);
      mlirOperationSetOperand(op, j + 1, next);
    }
    ap_set_role(op, AP_ROLE_OPTIMIZER);
    mlirOperationMoveBefore(op, b->before);
  }
  return AP_OK;
}

/* Counts a skipped step on every mesh, and gives the function one more result that reports it. */
static ap_status report_skip(optimizer *o, ap_attributes *results) {
  ap_builder *b = &o->builder;
  ap_program *program = o->program;
  MlirOperation exit = ap_return_of(o->function);
  intptr_t count = mlirOperationGetNumOperands(exit);
  MlirValue *returned;
  AP_TRY_NEW(&program->arena, returned, count + 1, &program->error);
  for (intptr_t i = 0; i < count; i++)
    returned[i] = mlirOperationGetOperand(exit, i);
  for (int64_t i = 0; i < o->meshes.count; i++) {
    const mesh_scalars *s = o->meshes.items[i];
    b->mesh = s->mesh;
    returned[count] = ap_build_compare(b, AP_EQ, s->is_finite, ap_build_constant(b, AP_I1, 0));
    MlirValue next = AP_ADD(b, s->skipped, ap_build_cast(b, returned[count], AP_I64));
    AP_BUILD(b, "ap.update", AP_OPERANDS(s->skipped, next));
  }
  AP_TRY(b->status);
  mlirOperationSetOperands(exit, count + 1, returned);
  AP_TRY_PUSH(&program->arena, results, &program->error,
              ap_name_dictionary(program->context, "optimizer.skipped", "ap.skipped"));
  return AP_OK;
}

static const ap_hyperparameters *hyperparameters_of(optimizer *o, const entry *e) {
  ap_builder *b = &o->builder;
  mesh_scalars *s = e->scalars;
  ap_hyperparameters *h = &s->groups[e->group + 1];
  if (h->rate.ptr)
    return h;
  if (e->group < 0) {
    *h = ap_fixed_hyperparameters(b, o->options, s->skipped);
    return h;
  }
  if (!s->group_table.ptr)
    s->group_table = add_group_table(o, s->mesh);
  *h = ap_fed_hyperparameters(b, o->options->optimizer, s->group_table, e->group, s->skipped);
  return h;
}

static MlirValue add_state(optimizer *o, const entry *e, MlirValue gradient, const char *suffix) {
  ap_program *program = o->program;
  const char *name =
      ap_function_name(program, o->function, AP_ARGUMENTS, mlirBlockArgumentGetArgNumber(e->param));
  name = name ? ap_arena_printf(&program->arena, "%s.%s", name, suffix) : NULL;
  return add_state_named(o, name, gradient);
}

/* Pairs of a state and its next value. */
typedef struct update {
  int count;
  MlirValue operands[2 * AP_MAX_RESULTS];
} update;

static MlirValue blend_state(optimizer *o, update *u, MlirValue state, ap_coefficient keep,
                             MlirValue news) {
  ap_builder *b = &o->builder;
  u->operands[u->count++] = state;
  return u->operands[u->count++] = AP_ADD(b, ap_build_times(b, state, keep), news);
}

static MlirValue sgd(optimizer *o, const entry *e, const ap_hyperparameters *h, MlirValue weight,
                     MlirValue gradient, update *u) {
  ap_builder *b = &o->builder;
  MlirValue direction = gradient;
  if (o->options->momentum != 0) {
    MlirValue buffer = add_state(o, e, gradient, "momentum_buffer");
    direction = blend_state(o, u, buffer, h->momentum, gradient);
    if (h->momentum.fed.ptr) /* PyTorch leaves the buffer alone while the momentum is 0. */
      u->operands[u->count - 1] =
          ap_build_select(b, ap_build_cast(b, h->momentum.fed, AP_I1), direction, buffer);
    if (h->is_nesterov.ptr) {
      MlirValue ahead = AP_ADD(b, gradient, ap_build_times(b, direction, h->momentum));
      direction = ap_build_select(b, h->is_nesterov, ahead, direction);
    }
  }
  return AP_SUB(b, weight, AP_MUL(b, direction, h->rate));
}

static MlirValue adamw(optimizer *o, const entry *e, const ap_hyperparameters *h, MlirValue weight,
                       MlirValue gradient, update *u) {
  ap_builder *b = &o->builder;
  MlirValue mean = add_state(o, e, gradient, "exp_avg");
  MlirValue square = add_state(o, e, gradient, "exp_avg_sq");
  mean = blend_state(o, u, mean, h->betas[0], ap_build_times(b, gradient, h->rests[0]));
  square = blend_state(o, u, square, h->betas[1],
                       ap_build_times(b, AP_MUL(b, gradient, gradient), h->rests[1]));
  MlirValue spread = AP_MUL(b, ap_build_unary(b, "ap.sqrt", square), h->correction);
  MlirValue direction = AP_DIV(b, mean, AP_ADD(b, spread, h->eps));
  MlirValue shrunk = AP_MUL(b, weight, h->shrink);
  return AP_SUB(b, shrunk, AP_MUL(b, direction, h->step_size));
}

static void build_update(optimizer *o, const entry *e) {
  static const char reason[] = "the optimizer's update";
  ap_builder *b = &o->builder;
  start_entry(o, e);
  const ap_hyperparameters *h = hyperparameters_of(o, e);
  const ap_type *stored = ap_type_of(b, e->param);
  MlirValue gradient = ap_build_cast(b, e->gradient, AP_F32);
  if (e->scalars->clip.ptr)
    gradient = AP_MUL(b, gradient, e->scalars->clip);
  MlirValue weight = ap_build_reshard(b, e->param, &ap_type_of(b, gradient)->layout, reason);
  weight = ap_build_cast(b, weight, AP_F32);
  if (h->penalty.fed.ptr || h->penalty.fixed != 0)
    gradient = AP_ADD(b, gradient, ap_build_times(b, weight, h->penalty));

  update u = {0};
  MlirValue next =
      (o->options->optimizer == AP_OPTIMIZER_SGD ? sgd : adamw)(o, e, h, weight, gradient, &u);
  for (int i = 0; e->scalars->is_finite.ptr && i < u.count; i += 2)
    u.operands[i + 1] = ap_build_select(b, e->scalars->is_finite, u.operands[i + 1], u.operands[i]);
  if (e->scalars->is_finite.ptr)
    next = ap_build_select(b, e->scalars->is_finite, next, weight);
  next = ap_build_cast(b, next, stored->dtype);

  /* State does not wait for a parameter that has to be gathered. */
  if (u.count > 0 && !ap_layout_equal(&ap_type_of(b, next)->layout, &stored->layout)) {
    AP_BUILD(b, "ap.update", .num_operands = u.count, .operands = u.operands);
    u.count = 0;
  }
  u.operands[u.count++] = e->param;
  u.operands[u.count++] = ap_build_reshard(b, next, &stored->layout, reason);
  AP_BUILD(b, "ap.update", .num_operands = u.count, .operands = u.operands);
}

static ap_status check_options(const ap_options *options, ap_error *err) {
  static const struct {
    const char *name, *optimizer_name;
    ap_optimizer optimizer;
  } own[] = {{"betas", "adamw", AP_OPTIMIZER_ADAMW},
             {"eps", "adamw", AP_OPTIMIZER_ADAMW},
             {"momentum", "sgd", AP_OPTIMIZER_SGD}};
  if (options->values.optimizer == AP_FORWARD_ONLY)
    return ap_fail(err, AP_INVALID, "name an optimizer: none, sgd or adamw");
  for (int i = 0; options->values.optimizer != AP_OPTIMIZER_NONE && i < AP_COUNT(own); i++)
    if (ap_options_get(options, own[i].name) && options->values.optimizer != own[i].optimizer)
      return ap_fail(err, AP_INVALID, "--%s would have no effect: it belongs to --optimizer %s",
                     own[i].name, own[i].optimizer_name);
  return AP_OK;
}

AP_DEFINE_PASS(ap_optimize) {
  const ap_option_values *values = &options->values;
  AP_TRY(check_options(options, &program->error));
  if (ap_get(function, "ap.learning_rate").ptr)
    return ap_fail(&program->error, AP_INVALID, "the function already has an optimizer");
  ap_set(function, "ap.learning_rate", ap_real_attr(program->context, values->learning_rate));
  if (program->meshes.count > 0)
    ap_function_set_progress(function, AP_PROPAGATED);
  ap_stamp_roles(program, function);
  AP_TRY(ap_sum_shared_gradients(program, function));
  if (values->optimizer == AP_OPTIMIZER_NONE)
    return AP_OK;

  optimizer o = {.program = program,
                 .function = function,
                 .options = values,
                 .builder = ap_builder_at(program, ap_return_of(function))};
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(ap_body_of(function)); i++) {
    int64_t group;
    AP_TRY(ap_read_group(function, i, &program->error, &group));
    o.num_groups = ap_max(o.num_groups, group + 1);
  }
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_has_form(program, op, AP_FORM_PARAM_GRAD) && mlirOperationGetNumOperands(op) == 2)
      AP_TRY(add_entry(&o, op));
  if ((values->clip_norm > 0 || values->amp) && o.entries.count > 0)
    build_norm(&o);
  if (values->amp && o.entries.count > 0)
    AP_TRY(keep_buffers_on_skip(&o));
  for (int64_t i = 0; i < o.entries.count; i++)
    build_update(&o, &o.entries.items[i]);
  ap_attributes results = {0};
  if (values->amp && o.entries.count > 0)
    AP_TRY(report_skip(&o, &results));
  AP_TRY(o.builder.status);
  return ap_function_retype(program, function, &o.arguments, &results);
}
