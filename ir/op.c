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

const ap_op_def *ap_step_row(const ap_op_table *table, ap_step_kind kind) {
  for (int group = 0; group < table->num_groups; group++)
    for (const ap_op_def *def = table->groups[group]; def->name; def++)
      if (def->is_step && def->step == kind)
        return def;
  return NULL;
}

static const ap_op_def *row_named(ap_program *program, MlirIdentifier name) {
  bool added = true;
  const ap_op_def **known = ap_map_insert(&program->rows, &program->arena, &name, sizeof name,
                                          sizeof(const ap_op_def *), &added);
  const ap_op_def *def =
      known && !added ? *known : ap_find_row(program->op_table, mlirIdentifierStr(name));
  if (known)
    *known = def;
  return def;
}

const ap_op_def *ap_row_of(ap_program *program, MlirOperation handle) {
  if (!handle.ptr)
    return NULL;
  MlirIdentifier name = mlirOperationGetName(handle);
  struct ap_recent_row *recent = &program->recent_rows[(uintptr_t)name.ptr % AP_RECENT_ROWS];
  if (recent->name.ptr != name.ptr)
    *recent = (struct ap_recent_row){name, row_named(program, name)};
  return recent->def;
}

bool ap_only_moves_or_casts(const ap_op *op) {
  ap_op_form form = op->def->form;
  bool moves = form == AP_FORM_RESHAPE || ap_changes_layout(op->def) ||
               (form == AP_FORM_VIEW && !op->def->repeats_operand);
  return op->num_operands == 1 && op->num_results == 1 && (moves || op->def->converts) &&
         ap_dtype_is_float(op->tensors[0]->dtype) && ap_dtype_is_float(op->tensors[1]->dtype);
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

/* As a key, it ends after the last of its parts. */
typedef struct signature {
  const ap_op_def *def;
  intptr_t num_operands, num_results;
  MlirType parts[AP_MAX_TENSORS + AP_MAX_ATTRS]; /* the types, and then the attributes' addresses */
} signature;

ap_status ap_read_op(ap_program *program, MlirOperation handle, ap_op *out_op) {
  signature key;
  key.def = ap_row_of(program, handle);
  if (!key.def)
    return refuse_foreign_op(program, handle);
  ap_bridge_types(handle, AP_MAX_TENSORS, key.parts, &key.num_operands, &key.num_results);
  size_t num_parts = (size_t)(key.num_operands + key.num_results);
  if (num_parts > AP_MAX_TENSORS)
    return decode(program, key.def, handle, out_op);
  for (int i = 0; i < AP_MAX_ATTRS && key.def->attrs[i].name; i++)
    key.parts[num_parts++].ptr = ap_get(handle, key.def->attrs[i].name).ptr;

  ap_op *known = ap_map_insert(&program->signatures, &program->arena, &key,
                               offsetof(signature, parts) + num_parts * sizeof *key.parts,
                               sizeof *known, NULL);
  if (!known)
    return ap_out_of_memory(&program->error);
  if (!known->tensors)
    AP_TRY(decode(program, key.def, handle, known));
  *out_op = *known;
  out_op->handle = handle;
  return AP_OK;
}
