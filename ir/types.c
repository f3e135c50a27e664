/* Between MLIR's tensor types, with their #ap.dist, and ours. */
#include "dialects/bridge.h"
#include "ir/program.h"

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
