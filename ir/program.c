#include "ir/program.h"

#include <stdio.h>

#include "dialects/bridge.h"
#include "ir/declared/table.h"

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

ap_status ap_read_axes(const ap_mesh *mesh, MlirAttribute names, ap_error *err, ap_axes *out_axes) {
  *out_axes = 0;
  for (intptr_t i = 0; i < mlirArrayAttrGetNumElements(names); i++) {
    int axis;
    AP_TRY(ap_find_axis(mesh, ap_string_of(mlirArrayAttrGetElement(names, i)), err, &axis));
    if (ap_axes_set(*out_axes) >> axis & 1)
      return ap_fail(err, AP_INVALID, "the layout uses axis '%s' twice", mesh->axis_names[axis]);
    *out_axes = ap_axes_join(*out_axes, ap_axes_one(axis));
  }
  return AP_OK;
}

MlirAttribute ap_axes_attr(MlirContext context, const ap_mesh *mesh, ap_axes axes) {
  MlirAttribute names[AP_MAX_AXES];
  int count = ap_axes_count(axes);
  for (int i = 0; i < count; i++)
    names[i] = ap_string_attr(context, mesh->axis_names[ap_axes_at(axes, i)]);
  return mlirArrayAttrGet(context, count, names);
}

ap_status ap_read_layout(ap_program *program, MlirAttribute attribute, int rank,
                         ap_layout *out_layout) {
  ap_error *err = &program->error;
  ap_dist_fields fields;
  *out_layout = (ap_layout){0};
  if (!ap_bridge_dist_read(attribute, &fields))
    return ap_fail(err, AP_INVALID, "a tensor's encoding must be an #ap.dist layout");
  AP_TRY(ap_find_mesh(program, fields.mesh, &out_layout->mesh));
  if (mlirArrayAttrGetNumElements(fields.dims) != rank)
    return ap_fail(err, AP_INVALID, "the tensor has %d dims, but its layout lists %td", rank,
                   mlirArrayAttrGetNumElements(fields.dims));
  for (int dim = 0; dim < rank; dim++)
    AP_TRY(ap_read_axes(out_layout->mesh, mlirArrayAttrGetElement(fields.dims, dim), err,
                        &out_layout->dims[dim]));
  ap_axes pending;
  AP_TRY(ap_read_axes(out_layout->mesh, fields.pending, err, &pending));
  out_layout->pending = ap_axes_set(pending);
  for (ap_reduction reduction = AP_SUM; reduction <= AP_MIN; reduction++)
    if (ap_ref_is(ap_string_of(fields.reduction), ap_reduction_name(reduction)))
      out_layout->reduction = reduction;
  return AP_OK;
}

MlirAttribute ap_layout_attr(MlirContext context, const ap_layout *layout, int rank) {
  MlirAttribute dims[AP_MAX_DIMS];
  for (int dim = 0; dim < rank; dim++)
    dims[dim] = ap_axes_attr(context, layout->mesh, layout->dims[dim]);
  return ap_bridge_dist_get((ap_dist_fields){
      .mesh = mlirFlatSymbolRefAttrGet(context, ap_ref(layout->mesh->name)),
      .dims = mlirArrayAttrGet(context, rank, dims),
      .reduction = ap_string_attr(context, ap_reduction_name(layout->reduction)),
      .pending = ap_axes_attr(context, layout->mesh, ap_axes_of(layout->pending))});
}

static MlirType element_handle(MlirContext context, ap_dtype dtype) {
  if (ap_dtype_is_float(dtype))
    return dtype == AP_F32 ? mlirF32TypeGet(context) : mlirBF16TypeGet(context);
  return mlirIntegerTypeGet(context, dtype == AP_I64 ? 64 : 1);
}

ap_status ap_read_shape(MlirType handle, ap_error *err, ap_type *out_type) {
  if (!mlirTypeIsATensor(handle))
    return ap_fail(err, AP_INVALID, "expected a tensor; a scalar is written tensor<f32>");
  if (!mlirShapedTypeHasStaticShape(handle))
    return ap_fail(err, AP_INVALID, "dynamic shapes are not supported: give every dim a size");
  *out_type = (ap_type){.rank = (int)mlirShapedTypeGetRank(handle)};
  MlirType element = mlirShapedTypeGetElementType(handle);
  while (out_type->dtype <= AP_I1 &&
         !mlirTypeEqual(element, element_handle(mlirTypeGetContext(handle), out_type->dtype)))
    out_type->dtype++;
  for (int dim = 0; dim < out_type->rank && dim < AP_MAX_DIMS; dim++)
    out_type->shape[dim] = mlirShapedTypeGetDimSize(handle, dim);
  return ap_type_check(out_type, err);
}

ap_status ap_read_type(ap_program *program, MlirType handle, const ap_type **out_type) {
  const ap_type *known = ap_map_find(&program->types, &handle, sizeof handle);
  if (!known) {
    ap_type type;
    AP_TRY(ap_read_shape(handle, &program->error, &type));
    MlirAttribute encoding = mlirRankedTensorTypeGetEncoding(handle);
    if (encoding.ptr) {
      AP_TRY(ap_read_layout(program, encoding, type.rank, &type.layout));
      AP_TRY(ap_type_check(&type, &program->error));
    }
    ap_type *added =
        ap_map_insert(&program->types, &program->arena, &handle, sizeof handle, sizeof type, NULL);
    if (!added)
      return ap_out_of_memory(&program->error);
    *added = type;
    known = added;
  }
  *out_type = known;
  return AP_OK;
}

ap_status ap_value_type(ap_program *program, MlirValue value, const ap_type **out_type) {
  ap_status status = ap_read_type(program, mlirValueGetType(value), out_type);
  return status == AP_OK ? status : ap_located(program, mlirValueGetLocation(value), status);
}

ap_status ap_type_handle(ap_program *program, const ap_type *type, MlirType *out_handle) {
  MlirContext context = program->context;
  MlirType *handle = ap_map_insert(&program->type_handles, &program->arena, type, sizeof *type,
                                   sizeof *handle, NULL);
  if (!handle)
    return ap_out_of_memory(&program->error);
  if (!handle->ptr) {
    AP_TRY(ap_type_check(type, &program->error));
    *handle = mlirRankedTensorTypeGet(type->rank, type->shape, element_handle(context, type->dtype),
                                      type->layout.mesh
                                          ? ap_layout_attr(context, &type->layout, type->rank)
                                          : mlirAttributeGetNull());
  }
  *out_handle = *handle;
  return AP_OK;
}

ap_status ap_set_layout(ap_program *program, MlirValue value, const ap_layout *layout) {
  const ap_type *before;
  AP_TRY(ap_value_type(program, value, &before));
  ap_type after = ap_type_in(before, layout);
  MlirType handle;
  AP_TRY(ap_type_handle(program, &after, &handle));
  mlirValueSetType(value, handle);
  return AP_OK;
}
