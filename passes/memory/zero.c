/* ZeRO. Each gradient is reduced onto one more split of its parameter, and the optimizer, which
 * works in the gradient's layout, then keeps its state that way and gathers the updated parameter.
 *
 * Stage 1 reduces after the backward pass. Stage 2 reduces each gradient as it appears, in every
 * micro-batch. Stage 3 also stores each weight split, trained or not. So does every stage under
 * --amp, where the passes need only a bf16 copy of it whole. */
#include "passes/memory/zero.h"

#include "passes/layout/held.h"

/* Prefers a dim that divides evenly, since only equal blocks have named collectives; then one whose
 * new blocks lie in its old ones; then the smallest block. False for a scalar, which stays whole.
 */
static bool choose_split(const ap_type *type, ap_axis_set axis, ap_layout *out_layout) {
  const ap_mesh *mesh = type->layout.mesh;
  int best_grade = -1;
  int64_t smallest = 0;
  for (int dim = 0; dim < type->rank; dim++) {
    ap_type split = *type;
    split.layout = ap_layout_resolved(type->layout);
    split.layout.dims[dim] = ap_axes_join(type->layout.dims[dim], ap_axes_of(axis));
    int64_t parts = ap_mesh_parts(mesh, split.layout.dims[dim]);
    int64_t block = ap_type_block_elements(&split);
    int grade = type->shape[dim] % parts == 0
                    ? 2
                    : block < ap_type_block_elements(type) &&
                          ap_cuts_nest(type->shape[dim],
                                       ap_mesh_parts(mesh, type->layout.dims[dim]), parts);
    if (grade > best_grade || (grade == best_grade && block < smallest)) {
      best_grade = grade;
      smallest = block;
      *out_layout = split.layout;
    }
  }
  return best_grade >= 0;
}

typedef AP_VEC(const char *) axis_names;

static ap_status add_axes(ap_program *program, const ap_mesh *mesh, ap_axis_set axes,
                          const char *left_out, axis_names *names) {
  for (int axis = 0; axis < mesh->num_axes; axis++)
    if (axes >> axis & 1 && !(left_out && strcmp(left_out, mesh->axis_names[axis]) == 0))
      AP_TRY_PUSH(&program->arena, names, &program->error, mesh->axis_names[axis]);
  return AP_OK;
}

/* Those that split the first batch tensor that has any, and that of context parallelism; or the
 * only axis that there is. Sequence parallelism splits only activations, between its
 * tensor-parallel products. */
static ap_status default_axes(const ap_zero_state *zero, axis_names *names) {
  ap_program *program = zero->program;
  MlirBlock body = ap_body_of(zero->function);
  for (intptr_t i = 0; names->count == 0 && i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    if (ap_argument_is(zero->function, i, "ap.batch"))
      AP_TRY(add_axes(program, type->layout.mesh, ap_layout_split_axes(&type->layout),
                      zero->options->sequence_axis, names));
  }
  MlirStringRef context = ap_string_of(ap_get(zero->function, AP_SPLIT_CONTEXT));
  for (int64_t i = 0; context.length > 0 && i < program->meshes.count; i++) {
    const ap_mesh *mesh = program->meshes.items[i];
    int axis = ap_mesh_axis(mesh, context.data, context.length);
    AP_TRY(add_axes(program, mesh, axis < 0 ? 0 : 1U << axis, NULL, names));
  }
  if (names->count > 0)
    return AP_OK;
  if (program->meshes.items[0]->num_axes != 1)
    return ap_fail(&program->error, AP_INVALID,
                   "--zero needs --zero-axis: no axis splits the batch");
  return add_axes(program, program->meshes.items[0], 1, NULL, names);
}

static ap_status named_axes(ap_program *program, const char *list, axis_names *names) {
  char *rest = ap_arena_string(&program->arena, list, strlen(list));
  if (!rest)
    return ap_out_of_memory(&program->error);
  while (rest) {
    const char *name = strsep(&rest, "+,");
    AP_TRY(ap_require_axis(program, "zero-axis", name));
    AP_TRY_PUSH(&program->arena, names, &program->error, name);
  }
  return AP_OK;
}

static ap_status list_params(ap_zero_state *zero, const axis_names *names) {
  ap_program *program = zero->program;
  MlirBlock body = ap_body_of(zero->function);
  ap_held_layouts held;
  AP_TRY(ap_read_held_layouts(program, zero->options, &held));
  bool is_last_stage = zero->options->zero == 3;
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    ap_zero_param param = {.value = mlirBlockGetArgument(body, i)};
    AP_TRY(ap_value_type(program, param.value, &param.type));
    const ap_layout *layout = &param.type->layout;
    for (int64_t j = 0; j < names->count; j++)
      param.axis |= ap_axis_named(layout->mesh, names->items[j]);
    param.axis &= ap_mesh_wide_axes(layout->mesh) & ~ap_layout_split_axes(layout);
    bool is_split = is_last_stage ? ap_is_weight(zero->function, i)
                                  : ap_argument_is(zero->function, i, "ap.param");
    if (!is_split || !param.axis || !choose_split(param.type, param.axis, &param.split))
      continue;
    if (is_last_stage)
      AP_TRY(ap_zero_weigh_table(zero, &param,
                                 ap_held_layout(&held, zero->function, i, layout->mesh)));
    ap_zero_param *kept = ap_map_insert(&zero->params, &program->arena, &param.value,
                                        sizeof param.value, sizeof param, NULL);
    if (!kept)
      return ap_out_of_memory(&program->error);
    *kept = param;
    AP_TRY_PUSH(&program->arena, &zero->list, &program->error, kept);
  }
  return AP_OK;
}

typedef struct resplit {
  const ap_zero_state *zero;
  const ap_zero_param *param;
  MlirOperation entry;
  const char *reason;
  ap_builder builder;
} resplit;

static void go_to(resplit *r, MlirOperation producer) {
  bool is_late = r->zero->options->zero == 1 || !producer.ptr;
  ap_builder_inherit(&r->builder, producer.ptr ? producer : r->entry,
                     is_late ? AP_ROLE_OPTIMIZER : AP_ROLE_BACKWARD);
  r->builder.before = is_late ? r->entry : mlirOperationGetNextInBlock(producer);
  if (is_late)
    r->builder.origin.segment = mlirAttributeGetNull();
}

/* Goes back behind the reshards that resolved the gradient, so that it is never whole. */
static MlirValue split_gradient(resplit *r, MlirValue gradient) {
  ap_builder *b = &r->builder;
  MlirOperation producer = ap_producer_of(gradient);
  const ap_op_def *def = ap_row_of(b->program, producer);
  if (def && def->adds && !ap_type_of(b, gradient)->layout.pending &&
      ap_has_form(b->program, ap_producer_of(mlirOperationGetOperand(producer, 1)),
                  AP_FORM_RESHARD) &&
      mlirTypeEqual(mlirValueGetType(mlirOperationGetOperand(producer, 0)),
                    mlirValueGetType(gradient)) &&
      mlirTypeEqual(mlirValueGetType(mlirOperationGetOperand(producer, 1)),
                    mlirValueGetType(gradient))) {
    MlirValue first = split_gradient(r, mlirOperationGetOperand(producer, 0));
    MlirValue second = split_gradient(r, mlirOperationGetOperand(producer, 1));
    go_to(r, producer);
    return AP_ADD(b, first, second);
  }
  MlirValue source =
      def && def->form == AP_FORM_RESHARD ? mlirOperationGetOperand(producer, 0) : gradient;
  go_to(r, producer);
  const ap_op_def *maker = ap_row_of(b->program, ap_producer_of(source));
  if (r->param->moves_rows && maker && maker->scatters)
    return ap_zero_table_gradient(b, r->param, ap_producer_of(source));
  MlirValue split = ap_build_reshard(b, source, &r->param->split, r->reason);
  if (b->status == AP_OK && r->zero->options->zero > 1 && !mlirValueEqual(split, source))
    ap_set(ap_producer_of(split), AP_TRANSIENT, mlirUnitAttrGet(b->program->context));
  return split;
}

static ap_status split_entry(ap_zero_state *zero, MlirOperation entry) {
  ap_program *program = zero->program;
  MlirValue value = mlirOperationGetOperand(entry, 0);
  resplit r = {zero, ap_zero_param_of(zero, value), entry, NULL, ap_builder_at(program, entry)};
  if (!r.param)
    return AP_OK;
  const char *name =
      ap_function_name(program, zero->function, AP_ARGUMENTS, mlirBlockArgumentGetArgNumber(value));
  r.reason = name ? ap_arena_printf(&program->arena, "the gradient of %s, for ZeRO", name) : NULL;
  if (!r.reason)
    return ap_out_of_memory(&program->error);
  MlirValue split = split_gradient(&r, mlirOperationGetOperand(entry, 1));
  AP_TRY(r.builder.status);
  mlirOperationSetOperand(entry, 1, split);
  /* The update takes its scope from the entry, and the gather after it is bucketed by that. */
  if (r.builder.origin.scope.ptr)
    ap_set(entry, "ap.scope", r.builder.origin.scope);
  return AP_OK;
}

AP_DEFINE_PASS(ap_zero) {
  ap_zero_state zero = {.program = program, .function = function, .options = &options->values};
  const char *axis = options->values.zero_axis;
  if (options->values.zero == 0)
    return ap_fail(&program->error, AP_INVALID, "name a stage with the option zero");
  if (ap_get(function, "ap.learning_rate").ptr)
    return ap_fail(&program->error, AP_INVALID,
                   "--zero comes too late: the function has its optimizer");
  AP_TRY(ap_apply_placements(program, function));
  ap_erase_unused(program, function, false);
  axis_names axes = {0};
  AP_TRY(axis ? named_axes(program, axis, &axes) : default_axes(&zero, &axes));
  ap_stamp_roles(program, function);
  AP_TRY(list_params(&zero, &axes));
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_has_form(program, op, AP_FORM_PARAM_GRAD) && mlirOperationGetNumOperands(op) == 2)
      AP_TRY(split_entry(&zero, op));
  if (options->values.zero == 3 || options->values.amp)
    AP_TRY(ap_zero_split_params(&zero));
  ap_erase_unused(program, function, false);
  return ap_restore_result_layouts(program, function);
}
