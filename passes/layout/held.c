/* Most often a later plan chooses the layouts that the first one did. Where its shapes lead to
 * others, it reshards on the way in and out. */
#include "passes/layout/held.h"

#include <inttypes.h>
#include <stdio.h>

#include "ir/buffers.h"

static const char reason[] = "the layout in which the session holds it";

static const ap_mesh *mesh_named(const ap_program *program, const char *name, size_t length) {
  for (int64_t i = 0; i < program->meshes.count; i++)
    if (ap_ref_is(mlirStringRefCreate(name, length), program->meshes.items[i]->name))
      return program->meshes.items[i];
  return NULL;
}

ap_status ap_read_held_layouts(ap_program *program, const ap_option_values *options,
                               ap_held_layouts *out_held) {
  *out_held = (ap_held_layouts){0};
  for (int64_t i = 0; i < options->held.count; i++) {
    const ap_shard_rule *rule = &options->held.items[i];
    size_t length = strcspn(rule->glob, ":");
    const ap_mesh *mesh = mesh_named(program, rule->glob, length);
    const char *name = rule->glob + length + 1;
    ap_layout layout;
    if (!mesh)
      continue;
    AP_TRY(ap_rule_layout(mesh, rule, &program->error, &layout));
    ap_layouts *copies = ap_map_insert(&out_held->by_name, &program->arena, name, strlen(name),
                                       sizeof *copies, NULL);
    if (!copies || !AP_PUSH(&program->arena, copies, layout))
      return ap_out_of_memory(&program->error);
  }
  return AP_OK;
}

const ap_layouts *ap_held_copies(const ap_held_layouts *held, MlirOperation function,
                                 int64_t argument) {
  MlirStringRef name = ap_string_of(ap_function_get(function, AP_ARGUMENTS, argument, "ap.name"));
  char unnamed[32];
  if (name.length == 0) {
    snprintf(unnamed, sizeof unnamed, "arg%" PRId64, argument);
    name = ap_ref(unnamed);
  }
  const ap_layouts *copies = ap_map_find(&held->by_name, name.data, name.length);
  return copies && (ap_is_weight(function, argument) ||
                    ap_argument_is(function, argument, AP_BUFFER) ||
                    ap_argument_is(function, argument, "ap.state"))
             ? copies
             : NULL;
}

const ap_layout *ap_held_layout(const ap_held_layouts *held, MlirOperation function,
                                int64_t argument, const ap_mesh *mesh) {
  const ap_layouts *copies = ap_held_copies(held, function, argument);
  for (int64_t i = 0; copies && i < copies->count; i++)
    if (copies->items[i].mesh == mesh)
      return &copies->items[i];
  return NULL;
}

/* `wanted` is the layout that the argument had. */
static ap_status bridge_use(ap_program *program, MlirValue argument, MlirOperation user,
                            intptr_t operand, const ap_layout *wanted) {
  if (!ap_row_of(program, user) || (ap_has_form(program, user, AP_FORM_PARAM_GRAD) && operand == 0))
    return AP_OK;
  ap_builder b = ap_builder_at(program, user);
  bool is_written = ap_has_form(program, user, AP_FORM_UPDATE) && operand % 2 == 0;
  MlirValue moved = is_written ? ap_build_reshard(&b, mlirOperationGetOperand(user, operand + 1),
                                                  &ap_type_of(&b, argument)->layout, reason)
                               : ap_build_reshard(&b, argument, wanted, reason);
  AP_TRY(b.status);
  mlirOperationSetOperand(user, operand + is_written, moved);
  return AP_OK;
}

static ap_status keep_layout(ap_program *program, MlirValue argument, const ap_layout *wanted,
                             const ap_layout *held) {
  typedef struct use {
    MlirOperation user;
    intptr_t operand;
  } use;
  AP_VEC(use) uses = {0};
  AP_FOR_EACH_USE (each, argument)
    AP_TRY_PUSH(&program->arena, &uses, &program->error,
                ((use){mlirOpOperandGetOwner(each), mlirOpOperandGetOperandNumber(each)}));
  AP_TRY(ap_set_layout(program, argument, held));
  for (int64_t i = 0; i < uses.count; i++)
    AP_TRY(bridge_use(program, argument, uses.items[i].user, uses.items[i].operand, wanted));
  return AP_OK;
}

AP_DEFINE_PASS(ap_keep_layouts) {
  ap_held_layouts held;
  AP_TRY(ap_read_held_layouts(program, &options->values, &held));
  AP_TRY(ap_apply_placements(program, function));
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    const ap_layout *layout = ap_held_layout(&held, function, i, type->layout.mesh);
    bool fits = layout;
    for (int dim = type->rank; fits && dim < AP_MAX_DIMS; dim++)
      fits = !layout->dims[dim];
    if (fits && !ap_layout_equal(layout, &type->layout))
      AP_TRY(keep_layout(program, mlirBlockGetArgument(body, i), &type->layout, layout));
  }
  return ap_restore_result_layouts(program, function);
}
