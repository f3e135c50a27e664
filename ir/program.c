#include "ir/program.h"

#include <stdio.h>

#include "base/checked.h"

static ap_status copy_name(ap_program *program, MlirStringRef name, const char **out_copy) {
  if (memchr(name.data, 0, name.length))
    return ap_fail(&program->error, AP_INVALID, "a name cannot hold a zero byte");
  *out_copy = ap_arena_string(&program->arena, name.data, name.length);
  return *out_copy ? AP_OK : ap_out_of_memory(&program->error);
}

static ap_status read_mesh(ap_program *program, MlirOperation op) {
  ap_error *err = &program->error;
  MlirAttribute axes = ap_get(op, "axes"), shape = ap_get(op, "shape"), ranks = ap_get(op, "ranks");
  intptr_t num_axes = mlirArrayAttrGetNumElements(axes);
  if (num_axes != mlirDenseArrayGetNumElements(shape))
    return ap_fail(err, AP_INVALID, "the mesh has %td axes, but its shape has %td sizes", num_axes,
                   mlirDenseArrayGetNumElements(shape));
  if (num_axes > AP_MAX_AXES)
    return ap_fail(err, AP_INVALID, "the mesh is over the limit of %d axes", AP_MAX_AXES);
  if (program->meshes.count == AP_MAX_MESHES)
    return ap_fail(err, AP_INVALID, "the program is over the limit of %d meshes", AP_MAX_MESHES);

  MlirStringRef name = ap_string_of(ap_get(op, "sym_name"));
  ap_mesh *mesh = ap_map_insert(&program->meshes_by_name, &program->arena, name.data, name.length,
                                sizeof *mesh, NULL);
  if (!mesh)
    return ap_out_of_memory(err);
  AP_TRY(copy_name(program, name, &mesh->name));
  mesh->num_axes = (int)num_axes;
  for (int axis = 0; axis < mesh->num_axes; axis++) {
    AP_TRY(copy_name(program, ap_string_of(mlirArrayAttrGetElement(axes, axis)),
                     &mesh->axis_names[axis]));
    mesh->shape[axis] = mlirDenseI64ArrayGetElement(shape, axis);
  }
  int64_t num_ranks = ranks.ptr ? mlirDenseArrayGetNumElements(ranks) : 0;
  if (ranks.ptr) {
    int64_t *listed;
    AP_TRY_NEW(&program->arena, listed, num_ranks, err);
    for (int64_t i = 0; i < num_ranks; i++)
      listed[i] = mlirDenseI64ArrayGetElement(ranks, i);
    mesh->ranks = listed;
  }
  AP_TRY(ap_mesh_finish(mesh, num_ranks, &program->arena, err));
  program->total_span += mesh->highest_rank - mesh->lowest_rank;
  if (program->total_span > AP_MAX_TOTAL_SPAN)
    return ap_fail(err, AP_INVALID, "together, the meshes reach over the limit of %d ranks",
                   AP_MAX_TOTAL_SPAN);
  AP_TRY_PUSH(&program->arena, &program->meshes, err, mesh);
  return AP_OK;
}

ap_status ap_program_open(ap_program *program, MlirOperation module) {
  MlirContext context = mlirOperationGetContext(module);
  *program = (ap_program){.context = context,
                          .module = module,
                          .op_table = ap_op_table_of(context),
                          .error_location = mlirOperationGetLocation(module)};
  AP_FOR_EACH_OP (op, ap_body_of(module))
    if (ap_is(op, "ap.mesh"))
      AP_TRY(ap_located(program, mlirOperationGetLocation(op), read_mesh(program, op)));
  return AP_OK;
}

void ap_program_close(ap_program *program) { ap_arena_release(&program->arena); }

int64_t ap_world_size(const ap_program *program) {
  int64_t size = 0;
  for (int64_t i = 0; i < program->meshes.count; i++)
    size = ap_max(size, program->meshes.items[i]->highest_rank + 1);
  return size;
}

static bool names_symbol(MlirOperation module, const char *name) {
  AP_FOR_EACH_OP (op, ap_body_of(module))
    if (ap_ref_is(ap_string_of(ap_get(op, "sym_name")), name))
      return true;
  return false;
}

ap_status ap_program_add_mesh(ap_program *program, const char *name, const ap_mesh *axes) {
  MlirContext context = program->context;
  for (int suffix = 1; name && names_symbol(program->module, name); suffix++)
    name = ap_arena_printf(&program->arena, "%s%d", name, suffix);
  if (!name)
    return ap_out_of_memory(&program->error);
  MlirNamedAttribute attributes[] = {
      ap_named(context, "sym_name", ap_string_attr(context, name)),
      ap_named(context, "axes",
               ap_axes_attr(context, axes, ap_axes_of((1U << axes->num_axes) - 1))),
      ap_named(context, "shape", mlirDenseI64ArrayGet(context, axes->num_axes, axes->shape)),
      ap_named(context, "ranks",
               mlirDenseI64ArrayGet(context, axes->ranks ? axes->size : 0, axes->ranks))};
  MlirOperationState state =
      mlirOperationStateGet(ap_ref("ap.mesh"), mlirOperationGetLocation(program->module));
  mlirOperationStateAddAttributes(&state, AP_COUNT(attributes) - !axes->ranks, attributes);
  MlirOperation op = mlirOperationCreate(&state);
  MlirOperation before = mlirBlockGetFirstOperation(ap_body_of(program->module));
  while (ap_is(before, "ap.mesh"))
    before = mlirOperationGetNextInBlock(before);
  mlirBlockInsertOwnedOperationBefore(ap_body_of(program->module), before, op);
  return read_mesh(program, op);
}

void ap_program_erase_meshes(ap_program *program, int64_t count) {
  for (MlirOperation op = mlirBlockGetFirstOperation(ap_body_of(program->module)), next;
       op.ptr && count > 0; op = next) {
    next = mlirOperationGetNextInBlock(op);
    if (ap_is(op, "ap.mesh")) {
      mlirOperationDestroy(op);
      count--;
    }
  }
}

bool ap_program_is_lowered(const ap_program *program) {
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (ap_is(op, "plan.header"))
      return true;
  return false;
}

ap_status ap_find_mesh(ap_program *program, MlirAttribute symbol, const ap_mesh **out_mesh) {
  MlirStringRef name = mlirFlatSymbolRefAttrGetValue(symbol);
  if (name.length == 0)
    name = ap_ref("");
  *out_mesh = ap_map_find(&program->meshes_by_name, name.data, name.length);
  if (*out_mesh)
    return AP_OK;
  ap_nearest nearest = {0};
  AP_TRY(copy_name(program, name, &nearest.wanted));
  for (int64_t i = 0; i < program->meshes.count; i++)
    ap_nearest_offer(&nearest, program->meshes.items[i]->name);
  ap_error_set(&program->error, "no ap.mesh declares @%s", nearest.wanted);
  ap_nearest_suggest(&nearest, &program->error);
  return AP_INVALID;
}

ap_status ap_find_axis(const ap_mesh *mesh, MlirStringRef name, ap_error *err, int *out_axis) {
  *out_axis = ap_mesh_axis(mesh, name.data, name.length);
  if (*out_axis >= 0)
    return AP_OK;
  ap_phrase wanted;
  snprintf(wanted.text, sizeof wanted.text, "%.*s", AP_REF_ARGS(name));
  ap_nearest nearest = {.wanted = wanted.text};
  for (int axis = 0; axis < mesh->num_axes; axis++)
    ap_nearest_offer(&nearest, mesh->axis_names[axis]);
  ap_error_set(err, "mesh @%s has no axis '%s'", mesh->name, wanted.text);
  ap_nearest_suggest(&nearest, err);
  return AP_INVALID;
}
