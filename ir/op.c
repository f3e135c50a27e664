#include "ir/op.h"

#include <inttypes.h>

#include "dialects/access.h"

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

static ap_status decode(ap_program *program, const ap_op_def *def, MlirOperation handle,
                        ap_op *out_op) {
  ap_error *err = &program->error;
  ap_attr *attrs;
  const ap_type **tensors;
  AP_TRY_NEW(&program->arena, attrs, AP_MAX_ATTRS, err);
  AP_TRY(ap_located(program, mlirOperationGetLocation(handle),
                    ap_read_op_attrs(def, handle, attrs, err, out_op)));
  /* One more, so that an op without tensors has an address of its own too. */
  AP_TRY_NEW(&program->arena, tensors, out_op->num_operands + out_op->num_results + 1, err);
  for (int i = 0; i < out_op->num_operands + out_op->num_results; i++)
    AP_TRY(ap_value_type(program, ap_tensor_value(out_op, i), &tensors[i]));
  out_op->tensors = tensors;
  return AP_OK;
}

static ap_status refuse_foreign_op(ap_program *program, MlirOperation handle) {
  MlirLocation location = mlirOperationGetLocation(handle);
  if (mlirOperationGetNumRegions(handle) > 0)
    return ap_fail_at(program, location,
                      "'%.*s' is control flow, which autopar cannot run: a training step must be "
                      "straight-line code",
                      AP_REF_ARGS(ap_name_of(handle)));
  return ap_fail_at(program, location, "'%.*s' is not an op that autopar can compile",
                    AP_REF_ARGS(ap_name_of(handle)));
}

/* As a key, it ends after the op's last type. */
typedef struct signature {
  const ap_op_def *def;
  intptr_t num_operands, num_results;
  MlirAttribute attrs[AP_MAX_ATTRS];
  MlirType types[AP_MAX_TENSORS];
} signature;

ap_status ap_read_op(ap_program *program, MlirOperation handle, ap_op *out_op) {
  signature key;
  key.def = ap_row_of(program, handle);
  if (!key.def)
    return refuse_foreign_op(program, handle);
  ap_bridge_types(handle, AP_MAX_TENSORS, key.types, &key.num_operands, &key.num_results);
  intptr_t num_tensors = key.num_operands + key.num_results;
  if (num_tensors > AP_MAX_TENSORS)
    return decode(program, key.def, handle, out_op);
  for (int i = 0; i < AP_MAX_ATTRS; i++)
    key.attrs[i] =
        key.def->attrs[i].name ? ap_get(handle, key.def->attrs[i].name) : mlirAttributeGetNull();

  ap_op *known = ap_map_insert(&program->signatures, &program->arena, &key,
                               offsetof(signature, types) + (size_t)num_tensors * sizeof(MlirType),
                               sizeof *known, NULL);
  if (!known)
    return ap_out_of_memory(&program->error);
  if (!known->tensors)
    AP_TRY(decode(program, key.def, handle, known));
  *out_op = *known;
  out_op->handle = handle;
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
