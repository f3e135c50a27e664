#include "ir/patterns/matching.h"

#include <math.h>

#include "ir/marks.h"

bool ap_made_by(ap_builder *builder, MlirValue value, const char *name, ap_op *out_op) {
  return value.ptr && ap_is(ap_producer_of(value), name) &&
         !ap_type_of(builder, value)->layout.mesh &&
         ap_builder_check(builder, ap_read_op(builder->program, ap_producer_of(value), out_op));
}

double ap_number_behind(ap_builder *builder, MlirValue value) {
  MlirOperation op = ap_producer_of(value);
  const ap_op_def *def = ap_row_of(builder->program, op);
  if (def && (def->converts || def->repeats_operand || ap_changes_layout(def)))
    return ap_number_behind(builder, mlirOperationGetOperand(op, 0));
  if (!ap_is(op, "ap.constant") || !mlirDenseElementsAttrIsSplat(ap_get(op, "value")))
    return NAN;
  MlirAttribute number = mlirDenseElementsAttrGetSplatValue(ap_get(op, "value"));
  ap_dtype dtype = ap_type_of(builder, value)->dtype;
  if (ap_dtype_is_float(dtype))
    return mlirFloatAttrGetValueDouble(number);
  int64_t integer = mlirIntegerAttrGetValueInt(number);
  return (double)(dtype == AP_I1 ? integer != 0 : integer);
}

double ap_number_of(ap_builder *builder, MlirValue value) {
  ap_op op;
  return ap_made_by(builder, value, "ap.constant", &op) ? ap_number_behind(builder, value) : NAN;
}

MlirValue ap_keeping_f32(MlirValue built, const ap_op *like) {
  if (built.ptr && ap_get(like->handle, AP_KEEP_F32).ptr)
    ap_set(ap_producer_of(built), AP_KEEP_F32, ap_get(like->handle, AP_KEEP_F32));
  return built;
}
