/* Appends gradient clipping and the update of each parameter on the param-grad list. State becomes
 * further arguments, laid out like the gradient. A parameter with no gradient is left alone: no
 * decay, no state, no traffic. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "passes/train/optimizer.h"

static const char update_reason[] = "the optimizer's update";

static ap_status find_own_function(optimizer *o, MlirAttribute symbol,
                                   const ap_update_function **out_function) {
  ap_program *program = o->program;
  bool added;
  ap_update_function *f =
      ap_map_insert(&o->functions, &program->arena, &symbol, sizeof symbol, sizeof *f, &added);
  *out_function = f;
  if (!f || !added)
    return f ? AP_OK : ap_out_of_memory(&program->error);
  bool is_symbol = mlirAttributeIsAFlatSymbolRef(symbol);
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (is_symbol && ap_is_function(op) && ap_get(op, AP_UPDATE_FUNCTION).ptr &&
        mlirStringRefEqual(ap_string_of(ap_get(op, "sym_name")),
                           mlirFlatSymbolRefAttrGetValue(symbol)))
      return ap_read_update_function(program, op, f);
  return ap_fail(&program->error, AP_INVALID,
                 "ap.optimizer must name a private func.func that has the attribute ap.optimizer");
}

static ap_status find_function(optimizer *o, entry *e) {
  ap_program *program = o->program;
  ap_update *u = &e->update;
  MlirAttribute symbol = ap_function_get(
      o->function, AP_ARGUMENTS, mlirBlockArgumentGetArgNumber(e->param), AP_UPDATE_FUNCTION);
  program->error_location = mlirValueGetLocation(e->param);
  if (!symbol.ptr && o->options->optimizer == AP_OPTIMIZER_OWN)
    return ap_fail(&program->error, AP_INVALID,
                   "--optimizer own needs an ap.optimizer on each parameter, and this has none");
  if (!symbol.ptr) {
    ap_update_function *f = &o->built_ins[u->group >= 0];
    u->function = f;
    return f->body.ptr ? AP_OK
                       : ap_make_built_in(program, o->options, u->group >= 0,
                                          mlirOperationGetLocation(o->function), f);
  }
  AP_TRY(find_own_function(o, symbol, &u->function));
  const ap_type *type = ap_type_of(&o->builder, e->param), *taken = u->function->types[AP_WEIGHT];
  if (!ap_is_elementwise(u->function) && !ap_type_same_shape(type, taken))
    return ap_fail(&program->error, AP_INVALID,
                   "this parameter is %s, but its update function takes %s",
                   ap_shape_phrase(type).text, ap_shape_phrase(taken).text);
  if (u->function->num_settings > 0 && u->group < 0)
    return ap_fail(&program->error, AP_INVALID,
                   "this parameter needs an ap.group, since its update function takes settings");
  return AP_OK;
}

static ap_status add_entry(optimizer *o, MlirOperation op) {
  ap_program *program = o->program;
  entry e = {.op = op,
             .param = mlirOperationGetOperand(op, 0),
             .gradient = mlirOperationGetOperand(op, 1)};
  AP_TRY(ap_read_group(o->function, mlirBlockArgumentGetArgNumber(e.param), &program->error,
                       &e.update.group));
  if (o->options->optimizer != AP_OPTIMIZER_NONE) {
    AP_TRY(find_function(o, &e));
    o->num_settings = ap_max(o->num_settings, e.update.function->num_settings);
  }
  const ap_mesh *mesh = ap_type_of(&o->builder, e.param)->layout.mesh;
  bool added;
  e.scalars = ap_map_insert(&o->by_mesh, &program->arena, &mesh, sizeof(const ap_mesh *),
                            sizeof *e.scalars, &added);
  if (!e.scalars)
    return ap_out_of_memory(&program->error);
  e.scalars->mesh = e.update.home = mesh;
  if (added)
    AP_TRY_PUSH(&program->arena, &o->meshes, &program->error, e.scalars);
  AP_TRY_PUSH(&program->arena, &o->entries, &program->error, e);
  return o->builder.status;
}

MlirValue ap_add_optimizer_argument(optimizer *o, const char *name, const char *mark,
                                    MlirType type) {
  ap_program *program = o->program;
  if (!name ||
      !AP_PUSH(&program->arena, &o->arguments, ap_name_dictionary(program->context, name, mark)))
    ap_builder_check(&o->builder, ap_out_of_memory(&program->error));
  if (o->builder.status != AP_OK)
    return (MlirValue){0};
  return mlirBlockAddArgument(ap_body_of(o->function), type, o->builder.location);
}

static MlirValue add_group_table(optimizer *o, const ap_mesh *mesh) {
  ap_type type = {.dtype = AP_F32,
                  .rank = 2,
                  .shape = {o->num_groups, o->num_settings},
                  .layout = {.mesh = mesh}};
  MlirType handle = {0};
  ap_builder_check(&o->builder, ap_type_handle(o->program, &type, &handle));
  bool is_copy = o->has_group_table;
  o->has_group_table = true;
  return ap_add_optimizer_argument(o, AP_GROUP_TABLE, is_copy ? "ap.copy" : NULL, handle);
}

static ap_status add_state(optimizer *o, entry *e, int state) {
  ap_program *program = o->program;
  ap_update *u = &e->update;
  const char *name =
      ap_function_name(program, o->function, AP_ARGUMENTS, mlirBlockArgumentGetArgNumber(e->param));
  name = name ? ap_arena_printf(&program->arena, "%s.%s", name, u->function->state_names[state])
              : NULL;
  ap_type type = ap_state_type(u->function, state, ap_type_of(&o->builder, u->values[AP_GRADIENT]));
  MlirType handle;
  AP_TRY(ap_type_handle(program, &type, &handle));
  u->values[AP_FIRST_STATE + state] = ap_add_optimizer_argument(o, name, "ap.state", handle);
  return o->builder.status;
}

static ap_status start_update(optimizer *o, entry *e) {
  ap_program *program = o->program;
  ap_builder *b = &o->builder;
  ap_update *u = &e->update;
  mesh_scalars *s = e->scalars;
  int64_t num_values = u->function->num_arguments + u->function->num_ops;
  const intptr_t key[] = {(intptr_t)u->function, (intptr_t)s, u->group};
  u->shared = ap_map_insert(&o->shared, &program->arena, key, sizeof key,
                            (size_t)num_values * sizeof *u->shared, NULL);
  if (!u->shared)
    return ap_out_of_memory(&program->error);
  AP_TRY_NEW(&program->arena, u->values, 2 * num_values, &program->error);
  if (u->function->num_settings > 0 && !s->group_table.ptr)
    s->group_table = add_group_table(o, s->mesh);
  u->table = s->group_table;
  u->skipped = s->skipped;
  ap_build_shared_values(b, u);

  MlirValue gradient = ap_build_cast(b, e->gradient, AP_F32);
  u->values[AP_GRADIENT] = s->clip.ptr ? AP_MUL(b, gradient, s->clip) : gradient;
  MlirValue weight = ap_build_reshard(b, e->param, &ap_type_of(b, gradient)->layout, update_reason);
  u->values[AP_WEIGHT] = ap_build_cast(b, weight, AP_F32);
  for (int i = 0; i < u->function->num_states; i++)
    AP_TRY(add_state(o, e, i));
  return b->status;
}

static MlirValue next_unless_skipped(ap_builder *b, entry *e, int argument) {
  MlirValue next = ap_build_next(b, &e->update, argument), old = e->update.values[argument];
  return e->scalars->updates.ptr && !mlirValueEqual(next, old)
             ? ap_build_select(b, e->scalars->updates, next, old)
             : next;
}

/* Every next value is made before any is stored. */
static ap_status finish_update(optimizer *o, entry *e) {
  enum { MOST = 2 * AP_MAX_RESULTS };
  ap_builder *b = &o->builder;
  int num_states = e->update.function->num_states, count = 0;
  MlirValue *pairs;
  AP_TRY_NEW(&o->program->arena, pairs, 2 * (int64_t)num_states + 2, &o->program->error);
  for (int i = AP_FIRST_STATE; i < AP_FIRST_STATE + num_states; i++) {
    pairs[count] = e->update.values[i];
    pairs[count + 1] = next_unless_skipped(b, e, i);
    count += mlirValueEqual(pairs[count], pairs[count + 1]) ? 0 : 2;
  }
  const ap_type *stored = ap_type_of(b, e->param);
  MlirValue next = ap_build_cast(b, next_unless_skipped(b, e, AP_WEIGHT), stored->dtype);

  /* State does not wait for a parameter that has to be gathered. */
  bool is_gathered = !ap_layout_equal(&ap_type_of(b, next)->layout, &stored->layout);
  while (count >= MOST || (count > 0 && is_gathered)) {
    int taken = (int)ap_min(count, MOST);
    AP_BUILD(b, "ap.update", .num_operands = taken, .operands = pairs);
    pairs += taken;
    count -= taken;
  }
  pairs[count++] = e->param;
  pairs[count++] = ap_build_reshard(b, next, &stored->layout, update_reason);
  AP_BUILD(b, "ap.update", .num_operands = count, .operands = pairs);
  return b->status;
}

/* The entries of a round take each phase together. */
static ap_status build_updates(optimizer *o, entry *const *round, int64_t count) {
  for (int phase = AP_BEFORE_DEALT; phase <= AP_AFTER_DEALT; phase++)
    for (int64_t i = 0; i < count; i++) {
      start_entry(o, round[i]);
      if (phase == AP_BEFORE_DEALT)
        AP_TRY(start_update(o, round[i]));
      ap_build_update_phase(&o->builder, &round[i]->update, (ap_update_phase)phase);
      if (phase == AP_AFTER_DEALT)
        AP_TRY(finish_update(o, round[i]));
    }
  return AP_OK;
}

static ap_status lone_mesh(optimizer *o, int64_t rank, const ap_mesh **out_mesh) {
  ap_program *program = o->program;
  const ap_mesh **known =
      ap_map_insert(&o->lone_meshes, &program->arena, &rank, sizeof rank, sizeof(ap_mesh *), NULL);
  const char *name = ap_arena_printf(&program->arena, "optimizer.rank%" PRId64, rank);
  if (!known || !name)
    return ap_out_of_memory(&program->error);
  if (!*known) {
    ap_mesh one = {.num_axes = 1, .axis_names = {"one"}, .shape = {1}, .size = 1, .ranks = &rank};
    AP_TRY(ap_program_add_mesh(program, name, &one));
    *known = program->meshes.items[program->meshes.count - 1];
  }
  *out_mesh = *known;
  return AP_OK;
}

static bool is_dealt(const entry *e) {
  const ap_update_function *f = e->update.function;
  return f->first_dealt < f->num_ops && e->scalars->mesh && e->scalars->mesh->size > 1;
}

static int by_falling_size(const void *left, const void *right) {
  const entry *a = *(entry *const *)left, *b = *(entry *const *)right;
  int64_t first = ap_type_elements(a->update.function->types[AP_WEIGHT]),
          second = ap_type_elements(b->update.function->types[AP_WEIGHT]);
  return first != second ? (first < second) - (first > second) : (a > b) - (a < b);
}

/* In each round, every rank multiplies for one parameter, and all for about as long. */
static ap_status deal_updates(optimizer *o, const mesh_scalars *s) {
  AP_VEC(entry *) dealt = {0};
  for (entry *e = o->entries.items; e < o->entries.items + o->entries.count; e++)
    if (e->scalars == s && is_dealt(e))
      AP_TRY_PUSH(&o->program->arena, &dealt, &o->program->error, e);
  if (dealt.count == 0)
    return AP_OK;
  qsort(dealt.items, (size_t)dealt.count, sizeof(entry *), by_falling_size);
  for (int64_t i = 0; i < dealt.count; i++)
    AP_TRY(lone_mesh(o, ap_mesh_rank(s->mesh, i % s->mesh->size), &dealt.items[i]->update.own));
  for (int64_t i = 0; i < dealt.count; i += s->mesh->size)
    AP_TRY(build_updates(o, dealt.items + i, ap_min(s->mesh->size, dealt.count - i)));
  return AP_OK;
}

static ap_status append_optimizer(optimizer *o) {
  const ap_option_values *values = o->options;
  MlirBlock body = ap_body_of(o->function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    int64_t group;
    AP_TRY(ap_read_group(o->function, i, &o->program->error, &group));
    o->num_groups = ap_max(o->num_groups, group + 1);
  }
  AP_FOR_EACH_OP (op, body)
    if (ap_has_form(o->program, op, AP_FORM_PARAM_GRAD) && mlirOperationGetNumOperands(op) == 2)
      AP_TRY(add_entry(o, op));
  if (o->entries.count == 0)
    return AP_OK;
  AP_TRY(ap_guard_updates(o));
  if (values->optimizer == AP_OPTIMIZER_NONE)
    return AP_OK;
  for (entry *e = o->entries.items; e < o->entries.items + o->entries.count; e++)
    if (!is_dealt(e))
      AP_TRY(build_updates(o, &e, 1));
  for (int64_t i = 0; i < o->meshes.count; i++)
    AP_TRY(deal_updates(o, o->meshes.items[i]));
  if (values->amp)
    ap_report_skip(o);
  return AP_OK;
}

static ap_status check_options(const ap_options *options, ap_error *err) {
  static const struct {
    const char *name, *optimizer_name;
    ap_optimizer optimizer;
  } own[] = {{"betas", "adamw", AP_OPTIMIZER_ADAMW},
             {"eps", "adamw", AP_OPTIMIZER_ADAMW},
             {"momentum", "sgd", AP_OPTIMIZER_SGD}};
  if (options->values.optimizer == AP_FORWARD_ONLY)
    return ap_fail(err, AP_INVALID, "name an optimizer: none, sgd, adamw or own");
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
  optimizer o = {.program = program,
                 .function = function,
                 .options = values,
                 .builder = ap_builder_at(program, ap_return_of(function))};
  ap_status status = append_optimizer(&o);
  for (int i = 0; i < AP_COUNT(o.built_ins); i++)
    if (o.built_ins[i].body.ptr)
      mlirBlockDestroy(o.built_ins[i].body);
  AP_TRY(status);
  AP_TRY(o.builder.status);
  return ap_function_retype(program, function, &o.arguments, &o.results);
}
