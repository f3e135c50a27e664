/* Writes --mesh and --shard into the program, and checks what its signature says. */
#include <fnmatch.h>

#include "base/unicode.h"
#include "ir/buffers.h"
#include "ir/marks.h"
#include "ir/seeds.h"
#include "passes/train/update.h"

static ap_status check_mark(MlirAttribute mark, const char *name, ap_error *err) {
  if (!mark.ptr || mlirAttributeIsAUnit(mark) || mlirAttributeIsABool(mark))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "%s takes no value", name);
}

static ap_status check_name(ap_program *program, MlirOperation function, ap_side side,
                            int64_t index, ap_map *seen) {
  ap_error *err = &program->error;
  MlirAttribute given = ap_function_get(function, side, index, "ap.name");
  MlirStringRef text = ap_string_of(given);
  if (given.ptr && (text.length == 0 || memchr(text.data, 0, text.length)))
    return ap_fail(err, AP_INVALID, "ap.name must be text, and not empty");
  if (text.length > AP_MAX_NAME_BYTES)
    return ap_fail(err, AP_INVALID, "ap.name is over the limit of %d bytes", AP_MAX_NAME_BYTES);
  if (!ap_utf8_is_valid(text.data, text.length))
    return ap_fail(err, AP_INVALID,
                   "the name '%.*s' is not in UTF-8, which tensor files and reports need; save the "
                   "program as UTF-8",
                   AP_REF_ARGS(text));
  const char *name = ap_function_name(program, function, side, index);
  bool added;
  if (!name || !ap_map_insert(seen, &program->arena, name, strlen(name), 0, &added))
    return ap_out_of_memory(err);
  if (!added && (side == AP_RESULTS || !ap_argument_is(function, index, "ap.copy")))
    return ap_fail(err, AP_INVALID, "two %s are named '%s'",
                   side == AP_RESULTS ? "results" : "arguments", name);
  return AP_OK;
}

static ap_status check_tied(MlirAttribute names, ap_error *err) {
  bool is_valid = !names.ptr || mlirAttributeIsAArray(names);
  for (intptr_t i = 0; names.ptr && is_valid && i < mlirArrayAttrGetNumElements(names); i++) {
    MlirStringRef name = ap_string_of(mlirArrayAttrGetElement(names, i));
    is_valid = name.length > 0 && !memchr(name.data, 0, name.length);
  }
  return is_valid ? AP_OK : ap_fail(err, AP_INVALID, "ap.tied must be a list of names");
}

static ap_status check_buffer(ap_program *program, MlirOperation function, int64_t index,
                              const ap_type *type) {
  ap_error *err = &program->error;
  MlirAttribute mark = ap_function_get(function, AP_ARGUMENTS, index, AP_BUFFER);
  bool is_stored =
      ap_argument_is(function, index, "ap.param") || ap_argument_is(function, index, "ap.state");
  AP_TRY(check_mark(mark, AP_BUFFER, err));
  if (!ap_is_set(mark) && !is_stored &&
      ap_is_updated(program, mlirBlockGetArgument(ap_body_of(function), index)))
    return ap_fail(err, AP_INVALID, "ap.update writes this argument, so mark it ap.buffer");
  if (ap_is_set(mark) && (is_stored || ap_argument_is(function, index, "ap.batch")))
    return ap_fail(err, AP_INVALID,
                   "an ap.buffer cannot also be an ap.param, an ap.batch or an ap.state");
  if (ap_is_set(mark) && type->layout.pending && type->layout.reduction != AP_SUM)
    return ap_fail(err, AP_INVALID, "an ap.buffer can have a sum pending, but no max or min");
  return AP_OK;
}

/* An output file holds results and buffers side by side. */
static ap_status check_buffer_name(ap_program *program, MlirOperation function, int64_t index,
                                   const ap_map *results) {
  const char *name = ap_function_name(program, function, AP_ARGUMENTS, index);
  if (!name)
    return ap_out_of_memory(&program->error);
  if (ap_map_find(results, name, strlen(name)))
    return ap_fail(&program->error, AP_INVALID, "a buffer and a result are both named '%s'", name);
  return AP_OK;
}

static ap_status check_argument(ap_program *program, MlirOperation function, int64_t index,
                                ap_map *names) {
  ap_error *err = &program->error;
  const ap_type *type;
  MlirAttribute param = ap_function_get(function, AP_ARGUMENTS, index, "ap.param");
  MlirAttribute batch = ap_function_get(function, AP_ARGUMENTS, index, "ap.batch");
  AP_TRY(ap_value_type(program, mlirBlockGetArgument(ap_body_of(function), index), &type));
  AP_TRY(check_name(program, function, AP_ARGUMENTS, index, names));
  int64_t group;
  AP_TRY(ap_read_group(function, index, err, &group));
  AP_TRY(check_mark(param, "ap.param", err));
  AP_TRY(check_mark(batch, "ap.batch", err));
  AP_TRY(check_mark(ap_function_get(function, AP_ARGUMENTS, index, AP_FROZEN), AP_FROZEN, err));
  if (ap_argument_is(function, index, AP_FROZEN) &&
      (ap_is_set(param) || ap_is_set(batch) || ap_argument_is(function, index, AP_BUFFER)))
    return ap_fail(err, AP_INVALID, "ap.frozen cannot go with ap.param, ap.batch or ap.buffer");
  if (!ap_is_set(param) && ap_function_get(function, AP_ARGUMENTS, index, AP_UPDATE_FUNCTION).ptr)
    return ap_fail(err, AP_INVALID, "ap.optimizer belongs on an ap.param");
  AP_TRY(check_tied(ap_function_get(function, AP_ARGUMENTS, index, "ap.tied"), err));
  if (ap_is_set(param) && !ap_dtype_is_float(type->dtype))
    return ap_fail(err, AP_INVALID, "an ap.param must be f32 or bf16");
  if (ap_is_set(batch) && (type->rank == 0 || ap_is_set(param)))
    return ap_fail(err, AP_INVALID, "an ap.batch needs a dim 0, and cannot be an ap.param");
  return check_buffer(program, function, index, type);
}

static ap_status check_signature(ap_program *program, MlirOperation function) {
  MlirBlock body = ap_body_of(function);
  ap_map arguments = {0}, results = {0};
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++)
    AP_TRY(ap_located(program, mlirValueGetLocation(mlirBlockGetArgument(body, i)),
                      check_argument(program, function, i, &arguments)));
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(ap_return_of(function)); i++)
    AP_TRY(check_name(program, function, AP_RESULTS, i, &results));
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++)
    if (ap_argument_is(function, i, AP_BUFFER))
      AP_TRY(ap_located(program, mlirValueGetLocation(mlirBlockGetArgument(body, i)),
                        check_buffer_name(program, function, i, &results)));
  return AP_OK;
}

/* On the argument's own mesh if that has the axes, or else on the only mesh that does. */
static ap_status resolve_rule(ap_program *program, const ap_shard_rule *rule, const ap_mesh *own,
                              ap_layout *out_layout) {
  static const ap_mesh no_mesh = {.name = "(none; name one with --mesh)"};
  ap_error *err = &program->error;
  if (program->meshes.count == 0) {
    AP_TRY(ap_rule_layout(&no_mesh, rule, err, out_layout));
    out_layout->mesh = NULL;
    return AP_OK;
  }
  if (own && ap_rule_layout(own, rule, err, out_layout) == AP_OK)
    return AP_OK;
  const ap_mesh *found = NULL;
  for (int64_t i = 0; i < program->meshes.count; i++) {
    if (ap_rule_layout(program->meshes.items[i], rule, err, out_layout) != AP_OK)
      continue;
    if (found)
      return ap_fail(err, AP_INVALID,
                     "it fits both @%s and @%s; give the argument a layout in "
                     "the program to choose",
                     found->name, out_layout->mesh->name);
    found = out_layout->mesh;
  }
  return ap_rule_layout(found ? found
                        : own ? own
                              : program->meshes.items[0],
                        rule, err, out_layout);
}

static ap_status shard_argument(ap_program *program, MlirOperation function, int64_t index,
                                const ap_option_values *options, bool *matched) {
  ap_error *err = &program->error;
  MlirValue argument = mlirBlockGetArgument(ap_body_of(function), index);
  const char *name = ap_function_name(program, function, AP_ARGUMENTS, index);
  const ap_type *type;
  const ap_shard_rule *last = NULL;
  if (!name)
    return ap_out_of_memory(err);
  AP_TRY(ap_value_type(program, argument, &type));
  for (int64_t i = 0; i < options->shards.count; i++) {
    const ap_shard_rule *rule = &options->shards.items[i];
    if (strcmp(rule->glob, name) != 0 && fnmatch(rule->glob, name, 0) != 0)
      continue;
    if (rule->num_dims != type->rank)
      return ap_fail_at(program, mlirValueGetLocation(argument),
                        "--shard '%s' lists %d dims, but it matches '%s', which has %d", rule->text,
                        rule->num_dims, name, type->rank);
    matched[i] = true;
    last = rule;
  }
  if (!last)
    return AP_OK;
  ap_layout layout;
  ap_status status = resolve_rule(program, last, type->layout.mesh, &layout);
  if (status == AP_OK)
    return ap_set_layout(program, argument, &layout);
  ap_error_prefix(err, "--shard '%s'", last->text);
  return ap_located(program, mlirValueGetLocation(argument), status);
}

static ap_status refuse_unmatched(ap_program *program, MlirOperation function,
                                  const ap_shard_rule *rule) {
  ap_nearest nearest = {.wanted = rule->glob, .is_glob = true};
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(ap_body_of(function)); i++) {
    const char *name = ap_function_name(program, function, AP_ARGUMENTS, i);
    if (name)
      ap_nearest_offer(&nearest, name);
  }
  ap_error_set(&program->error, "--shard '%s' matches no argument", rule->text);
  ap_nearest_suggest(&nearest, &program->error);
  return AP_INVALID;
}

static bool is_axis(const char *name, const char *axis) { return name && strcmp(name, axis) == 0; }

/* -1 unless --mesh has the axis and no other flag has a use for it. */
static int spare_axis(const ap_option_values *values, const char *name) {
  if (!values->mesh || is_axis(values->pipeline_axis, name) ||
      is_axis(values->sequence_axis, name) || is_axis(values->context_axis, name))
    return -1;
  return ap_mesh_axis(values->mesh, name, strlen(name));
}

/* Those that split the arguments with the mark ap.batch, or those without. */
static ap_status named_axes(ap_program *program, MlirOperation function, bool of_batch,
                            ap_axis_set *named) {
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    if (ap_argument_is(function, i, "ap.batch") == of_batch)
      *named |= ap_layout_split_axes(&type->layout);
  }
  return AP_OK;
}

/* The axes `dp` and `ep` of --mesh split the batch if they have no other use, or their ranks would
 * repeat each other's work. A layout that was given stays. */
static ap_status split_batch(ap_program *program, MlirOperation function,
                             const ap_option_values *values) {
  const int axes[] = {spare_axis(values, "dp"), spare_axis(values, "ep")};
  ap_axis_set named = 0;
  AP_TRY(named_axes(program, function, false, &named));
  AP_TRY(named_axes(program, function, true, &named));
  ap_layout rows = {0};
  for (int i = 0; i < AP_COUNT(axes); i++)
    if (axes[i] >= 0 && !(named >> axes[i] & 1))
      rows.dims[0] = ap_axes_join(rows.dims[0], ap_axes_one(axes[i]));
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; rows.dims[0] && i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    rows.mesh = program->meshes.items[0];
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    if (ap_argument_is(function, i, "ap.batch") && !type->layout.mesh)
      AP_TRY(ap_set_layout(program, mlirBlockGetArgument(body, i), &rows));
  }
  return AP_OK;
}

static bool is_stack_of_experts(ap_program *program, MlirValue value) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    const ap_op_def *def = ap_row_of(program, user);
    if (def && (def->converts ? is_stack_of_experts(program, mlirOperationGetResult(user, 0))
                              : def->picks_matrix && mlirOpOperandGetOperandNumber(use) == 1))
      return true;
  }
  return false;
}

/* An axis `ep` that splits no weight deals out the experts, and leaves their other splits. */
static ap_status split_experts(ap_program *program, MlirOperation function,
                               const ap_option_values *values) {
  int axis = spare_axis(values, "ep");
  ap_axis_set named = 0;
  AP_TRY(named_axes(program, function, false, &named));
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; axis >= 0 && !(named >> axis & 1) && i < mlirBlockGetNumArguments(body);
       i++) {
    MlirValue argument = mlirBlockGetArgument(body, i);
    const ap_type *type;
    if (!is_stack_of_experts(program, argument) || ap_argument_is(function, i, "ap.batch"))
      continue;
    AP_TRY(ap_value_type(program, argument, &type));
    ap_layout layout = type->layout;
    layout.mesh = program->meshes.items[0];
    layout.dims[0] = ap_axes_join(layout.dims[0], ap_axes_one(axis));
    AP_TRY(ap_set_layout(program, argument, &layout));
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_annotate) {
  const ap_option_values *values = &options->values;
  AP_TRY(check_signature(program, function));
  AP_TRY(ap_choose_seeds(program, function));
  if (values->mesh && program->meshes.count > 0)
    return ap_fail(&program->error, AP_INVALID,
                   "--mesh is for a program that declares none, but this one declares @%s",
                   program->meshes.items[0]->name);
  if (values->mesh)
    AP_TRY(ap_program_add_mesh(program, "m", values->mesh));
  bool is_late = ap_function_progress(function) != AP_WRITTEN;
  if (values->shards.count == 0 && (!values->mesh || is_late))
    return AP_OK;
  if (is_late)
    return ap_fail(&program->error, AP_INVALID, "--shard comes too late: layouts are propagated");

  bool *matched;
  AP_TRY_NEW(&program->arena, matched, values->shards.count, &program->error);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(ap_body_of(function)); i++)
    AP_TRY(shard_argument(program, function, i, values, matched));
  for (int64_t i = 0; i < values->shards.count; i++)
    if (!matched[i])
      return refuse_unmatched(program, function, &values->shards.items[i]);
  AP_TRY(split_batch(program, function, values));
  AP_TRY(split_experts(program, function, values));
  return ap_restore_result_layouts(program, function);
}
