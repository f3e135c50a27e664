/* Between the attributes that a row declares and their values. */
#include "ir/op.h"

const ap_attr *ap_attr_of(const ap_op *op, const char *name) {
  int i = 0;
  while (i + 1 < AP_MAX_ATTRS && strcmp(op->def->attrs[i].name, name) != 0)
    i++;
  return &op->attrs[i];
}

static bool read_ints(MlirAttribute attribute, ap_dims *out_dims) {
  bool dense = mlirAttributeIsADenseI64Array(attribute);
  if (!dense && !mlirAttributeIsAArray(attribute))
    return false;
  intptr_t count =
      dense ? mlirDenseArrayGetNumElements(attribute) : mlirArrayAttrGetNumElements(attribute);
  if (count > AP_MAX_DIMS)
    return false;
  out_dims->count = (int)count;
  for (intptr_t i = 0; i < count; i++)
    if (dense)
      out_dims->at[i] = mlirDenseI64ArrayGetElement(attribute, i);
    else if (!ap_read_integer(mlirArrayAttrGetElement(attribute, i), &out_dims->at[i]))
      return false;
  return true;
}

static bool read_attr(const ap_attr_spec *spec, MlirAttribute raw, ap_attr *attr) {
  switch (spec->kind) {
  case AP_ATTR_FLAG:
    attr->number = ap_is_set(raw);
    return mlirAttributeIsAUnit(raw) || mlirAttributeIsABool(raw);
  case AP_ATTR_INT:
    return ap_read_integer(raw, &attr->number);
  case AP_ATTR_INTS:
    return read_ints(raw, &attr->dims);
  case AP_ATTR_REAL:
    if (mlirAttributeIsAFloat(raw))
      attr->real = mlirFloatAttrGetValueDouble(raw);
    else if (ap_read_integer(raw, &attr->number))
      attr->real = (double)attr->number;
    else
      return false;
    return true;
  case AP_ATTR_WORD:
    while (spec->words[attr->number] && !ap_ref_is(ap_string_of(raw), spec->words[attr->number]))
      attr->number++;
    return spec->words[attr->number];
  default:
    return true;
  }
}

static ap_status refuse_attr(const ap_attr_spec *spec, const char *problem, ap_error *err) {
  static const char *const forms[] = {[AP_ATTR_FLAG] = ", a flag",
                                      [AP_ATTR_INT] = ", an integer",
                                      [AP_ATTR_INTS] = ", a short list of integers",
                                      [AP_ATTR_REAL] = ", a number",
                                      [AP_ATTR_WORD] = ", one of",
                                      [AP_ATTR_RAW] = ""};
  ap_error_set(err, "%s '%s'%s", problem, spec->name, forms[spec->kind]);
  for (const char *const *word = spec->words; word && *word; word++) {
    ap_error so_far = *err;
    ap_error_set(err, "%s \"%s\"", so_far.message, *word);
  }
  return AP_INVALID;
}

ap_status ap_read_op_attrs(const ap_op_def *def, MlirOperation handle, ap_attr *attrs,
                           ap_error *err, ap_op *out_op) {
  intptr_t num_operands = mlirOperationGetNumOperands(handle);
  intptr_t num_results = mlirOperationGetNumResults(handle);
  AP_TRY(ap_check_arity(def, num_operands, num_results, err));
  *out_op = (ap_op){def, handle, (int)num_operands, (int)num_results, NULL, attrs};
  for (int i = 0; i < AP_MAX_ATTRS && def->attrs[i].name; i++) {
    const ap_attr_spec *spec = &def->attrs[i];
    MlirAttribute raw = ap_get(handle, spec->name);
    attrs[i] = (ap_attr){.name = raw.ptr ? spec->name : NULL, .raw = raw};
    if (!raw.ptr && !spec->optional)
      return refuse_attr(spec, "needs the attribute", err);
    if (raw.ptr && !read_attr(spec, raw, &attrs[i]))
      return refuse_attr(spec, "has a wrong value for", err);
  }
  return AP_OK;
}

MlirAttribute ap_encode_attr(MlirContext context, const ap_attr_spec *spec, const ap_attr *attr) {
  MlirAttribute items[AP_MAX_DIMS];
  switch (spec->kind) {
  case AP_ATTR_FLAG:
    return attr->number ? mlirUnitAttrGet(context) : mlirAttributeGetNull();
  case AP_ATTR_INT:
    return ap_int_attr(context, attr->number);
  case AP_ATTR_INTS:
    for (int i = 0; i < attr->dims.count; i++)
      items[i] = ap_int_attr(context, attr->dims.at[i]);
    return mlirArrayAttrGet(context, attr->dims.count, items);
  case AP_ATTR_REAL:
    return ap_real_attr(context, attr->real);
  case AP_ATTR_WORD:
    return ap_string_attr(context, spec->words[attr->number]);
  default:
    return attr->raw;
  }
}

ap_reduction ap_reduce_of(const ap_op *op, unsigned *out_dims) {
  const ap_dims *dims = &ap_attr_of(op, "dims")->dims;
  int64_t kind = ap_attr_of(op, "kind")->number;
  *out_dims = 0;
  for (int i = 0; i < dims->count; i++)
    *out_dims |= 1U << dims->at[i];
  return kind == AP_REDUCE_MAX ? AP_MAX : kind == AP_REDUCE_MIN ? AP_MIN : AP_SUM;
}
