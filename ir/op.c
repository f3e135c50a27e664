#include "ir/op.h"

#include <inttypes.h>

const ap_op_def *ap_find_row(const ap_op_table *table, MlirStringRef name) {
  for (int group = 0; group < table->num_groups; group++)
    for (const ap_op_def *def = table->groups[group]; def->name; def++)
      if (ap_ref_is(name, def->name))
        return def;
  return NULL;
}

const ap_op_def *ap_row_of(ap_program *program, MlirOperation handle) {
  if (!handle.ptr)
    return NULL;
  MlirIdentifier name = mlirOperationGetName(handle);
  bool added = true;
  const ap_op_def **known = ap_map_insert(&program->rows, &program->arena, &name, sizeof name,
                                          sizeof(const ap_op_def *), &added);
  const ap_op_def *def =
      known && !added ? *known : ap_find_row(program->op_table, mlirIdentifierStr(name));
  if (known)
    *known = def;
  return def;
}

bool ap_only_moves_or_casts(const ap_op *op) {
  ap_op_form form = op->def->form;
  bool moves = form == AP_FORM_RESHAPE || ap_changes_layout(op->def) ||
               (form == AP_FORM_VIEW && !op->def->repeats_operand);
  return op->num_operands == 1 && op->num_results == 1 && (moves || ap_is(op->handle, "ap.cast")) &&
         ap_dtype_is_float(op->tensors[0]->dtype) && ap_dtype_is_float(op->tensors[1]->dtype);
}

const ap_attr *ap_attr_of(const ap_op *op, const char *name) {
  int i = 0;
  while (i + 1 < AP_MAX_ATTRS && strcmp(op->def->attrs[i].name, name) != 0)
    i++;
  return &op->attrs[i];
}

static bool read_int(MlirAttribute attribute, int64_t *out_number) {
  if (!mlirAttributeIsAInteger(attribute) || mlirAttributeIsABool(attribute))
    return false;
  MlirType type = mlirAttributeGetType(attribute);
  if (mlirTypeIsAInteger(type) &&
      (!mlirIntegerTypeIsSignless(type) || mlirIntegerTypeGetWidth(type) > 64))
    return false;
  *out_number = mlirIntegerAttrGetValueInt(attribute);
  return true;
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
    else if (!read_int(mlirArrayAttrGetElement(attribute, i), &out_dims->at[i]))
      return false;
  return true;
}

static bool read_attr(const ap_attr_spec *spec, MlirAttribute raw, ap_attr *attr) {
  switch (spec->kind) {
  case AP_ATTR_FLAG:
    attr->number = ap_is_set(raw);
    return mlirAttributeIsAUnit(raw) || mlirAttributeIsABool(raw);
  case AP_ATTR_INT:
    return read_int(raw, &attr->number);
  case AP_ATTR_INTS:
    return read_ints(raw, &attr->dims);
  case AP_ATTR_REAL:
    if (mlirAttributeIsAFloat(raw))
      attr->real = mlirFloatAttrGetValueDouble(raw);
    else if (read_int(raw, &attr->number))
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

ap_status ap_check_arity(const ap_op_def *def, int64_t num_operands, int64_t num_results,
                         ap_error *err) {
  if (num_operands < def->min_operands || num_operands > def->max_operands) {
    if (def->min_operands == def->max_operands)
      return ap_fail(err, AP_INVALID, "takes %d operands, not %" PRId64, def->min_operands,
                     num_operands);
    return ap_fail(err, AP_INVALID, "takes from %d to a limit of %d operands, not %" PRId64,
                   def->min_operands, def->max_operands, num_operands);
  }
  int least = def->shape != NULL, most = def->max_results ? def->max_results : least;
  if (num_results < least || num_results > most)
    return ap_fail(err, AP_INVALID, "cannot have %" PRId64 " results", num_results);
  return AP_OK;
}

ap_status ap_read_op_attrs(const ap_op_def *def, MlirOperation handle, ap_error *err,
                           ap_op *out_op) {
  AP_TRY(ap_check_arity(def, mlirOperationGetNumOperands(handle),
                        mlirOperationGetNumResults(handle), err));
  out_op->def = def;
  out_op->handle = handle;
  out_op->num_operands = (int)mlirOperationGetNumOperands(handle);
  out_op->num_results = (int)mlirOperationGetNumResults(handle);
  for (int i = 0; i < AP_MAX_ATTRS && def->attrs[i].name; i++) {
    const ap_attr_spec *spec = &def->attrs[i];
    MlirAttribute raw = ap_get(handle, spec->name);
    out_op->attrs[i] = (ap_attr){.name = raw.ptr ? spec->name : NULL, .raw = raw};
    if (!raw.ptr && !spec->optional)
      return refuse_attr(spec, "needs the attribute", err);
    if (raw.ptr && !read_attr(spec, raw, &out_op->attrs[i]))
      return refuse_attr(spec, "has a wrong value for", err);
  }
  return AP_OK;
}

ap_status ap_read_op(ap_program *program, MlirOperation handle, ap_op *out_op) {
  const ap_op_def *def = ap_row_of(program, handle);
  MlirLocation location = mlirOperationGetLocation(handle);
  if (!def && mlirOperationGetNumRegions(handle) > 0)
    return ap_fail_at(program, location,
                      "'%.*s' is control flow, which autopar cannot run: a training step must be "
                      "straight-line code",
                      AP_REF_ARGS(ap_name_of(handle)));
  if (!def)
    return ap_fail_at(program, location, "'%.*s' is not an op that autopar can compile",
                      AP_REF_ARGS(ap_name_of(handle)));
  AP_TRY(ap_located(program, location, ap_read_op_attrs(def, handle, &program->error, out_op)));
  for (int i = 0; i < out_op->num_operands; i++)
    AP_TRY(ap_value_type(program, mlirOperationGetOperand(handle, i), &out_op->tensors[i]));
  for (int i = 0; i < out_op->num_results; i++)
    AP_TRY(ap_value_type(program, mlirOperationGetResult(handle, i),
                         &out_op->tensors[out_op->num_operands + i]));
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
