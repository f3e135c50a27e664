#include "ir/checks.h"

#include <stdio.h>

#include "dialects/access.h"
#include "dialects/bridge.h"
#include "ir/buffers.h"
#include "ir/origin.h"
#include "ir/placement.h"

/* Attributes with a dot belong to others. Any other unknown one is most likely misspelt. */
ap_status ap_check_attr_names(const ap_op_def *def, MlirOperation handle, ap_error *err) {
  MlirAttribute all = ap_bridge_attributes(handle);
  for (intptr_t i = 0; i < mlirDictionaryAttrGetNumElements(all); i++) {
    MlirStringRef name = mlirIdentifierStr(mlirDictionaryAttrGetElement(all, i).name);
    bool known = memchr(name.data, '.', name.length);
    for (int j = 0; j < AP_MAX_ATTRS && def->attrs[j].name; j++)
      known |= ap_ref_is(name, def->attrs[j].name);
    if (known)
      continue;
    ap_phrase wanted;
    snprintf(wanted.text, sizeof wanted.text, "%.*s", AP_REF_ARGS(name));
    ap_nearest nearest = {.wanted = wanted.text};
    for (int j = 0; j < AP_MAX_ATTRS && def->attrs[j].name; j++)
      ap_nearest_offer(&nearest, def->attrs[j].name);
    ap_error_set(err, "has no attribute '%s'", wanted.text);
    ap_nearest_suggest(&nearest, err);
    return AP_INVALID;
  }
  return ap_check_origin(handle, err);
}

static bool sees_a_mesh(MlirOperation op) {
  while (op.ptr && !ap_is_module(op))
    op = mlirOperationGetParentOperation(op);
  if (!op.ptr)
    return true;
  AP_FOR_EACH_OP (other, ap_body_of(op))
    if (ap_is(other, "ap.mesh"))
      return true;
  return false;
}

/* Layouts are left to ap_verify_module(), which runs only where there is a mesh. */
static ap_status read_tensor(MlirOperation op, MlirValue value, ap_error *err, ap_type *out_type) {
  AP_TRY(ap_read_shape(mlirValueGetType(value), err, out_type));
  MlirAttribute encoding = mlirRankedTensorTypeGetEncoding(mlirValueGetType(value));
  ap_dist_fields fields;
  if (!encoding.ptr || sees_a_mesh(op))
    return AP_OK;
  if (!ap_bridge_dist_read(encoding, &fields))
    return ap_fail(err, AP_INVALID, "has a tensor whose encoding is no #ap.dist layout");
  return ap_fail(err, AP_INVALID, "has a layout on @%.*s, which no ap.mesh declares",
                 AP_REF_ARGS(mlirFlatSymbolRefAttrGetValue(fields.mesh)));
}

static bool same_tensor(const ap_type *a, const ap_type *b) {
  return a->dtype == b->dtype && ap_type_same_shape(a, b);
}

/* For ap.param_grad and ap.update, whose operands come in pairs. */
static ap_status check_pairs(const ap_op *op, ap_error *err) {
  if (op->def->form == AP_FORM_UPDATE && op->num_operands % 2 != 0)
    return ap_fail(err, AP_INVALID, "takes pairs of an argument and its next value");
  for (int i = 0; i < op->num_operands; i += 2) {
    if (!mlirValueIsABlockArgument(mlirOperationGetOperand(op->handle, i)))
      return ap_fail(err, AP_INVALID, "needs an argument for operand %d", i);
    if (i + 1 < op->num_operands && !same_tensor(op->tensors[i], op->tensors[i + 1]))
      return ap_fail(err, AP_INVALID, "pairs %s with %s", ap_shape_phrase(op->tensors[i]).text,
                     ap_shape_phrase(op->tensors[i + 1]).text);
  }
  return op->def->form == AP_FORM_UPDATE ? ap_check_buffer_update(op->handle, err) : AP_OK;
}

ap_status ap_check_shapes(const ap_op *op, ap_error *err) {
  if (!op->def->shape)
    return op->def->form == AP_FORM_MARKER ? AP_OK : check_pairs(op, err);
  const ap_type *const *declared = &op->tensors[op->num_operands];
  ap_type inferred[AP_MAX_RESULTS];
  for (int i = 0; i < op->num_results; i++)
    inferred[i] = *declared[i];
  AP_TRY(op->def->shape(op, inferred, err));
  for (int i = 0; i < op->num_results; i++)
    if (!same_tensor(declared[i], &inferred[i]))
      return ap_fail(err, AP_INVALID, "gives %s, but its result is declared as %s",
                     ap_shape_phrase(&inferred[i]).text, ap_shape_phrase(declared[i]).text);
  return AP_OK;
}

ap_status ap_check_without_layouts(const ap_op_def *def, MlirOperation handle, ap_error *err) {
  ap_op op;
  ap_attr attrs[AP_MAX_ATTRS];
  ap_type types[AP_MAX_TENSORS];
  const ap_type *tensors[AP_MAX_TENSORS];
  if (mlirOperationGetNumRegions(handle) > 0)
    return ap_fail(err, AP_INVALID, "cannot have a region");
  AP_TRY(ap_check_attr_names(def, handle, err));
  AP_TRY(ap_read_op_attrs(def, handle, attrs, err, &op));
  for (int i = 0; i < op.num_operands; i++) {
    AP_TRY(read_tensor(handle, mlirOperationGetOperand(handle, i), err, &types[i]));
    tensors[i] = &types[i];
  }
  for (int i = 0; i < op.num_results; i++) {
    int tensor = op.num_operands + i;
    AP_TRY(read_tensor(handle, mlirOperationGetResult(handle, i), err, &types[tensor]));
    tensors[tensor] = &types[tensor];
  }
  op.tensors = tensors;
  return ap_check_shapes(&op, err);
}

static ap_status check_step(const ap_op *op, ap_error *err) {
  const ap_type *from = op->tensors[0], *to = op->tensors[1];
  ap_step step;
  if (!from->layout.mesh || !to->layout.mesh)
    return ap_fail(err, AP_INVALID, "needs a layout on its operand and on its result");
  if (ap_step_match(op->def->step, from, to, &step))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "cannot turn %s on @%s into %s on @%s",
                 ap_layout_phrase(from).text, from->layout.mesh->name, ap_layout_phrase(to).text,
                 to->layout.mesh->name);
}

static ap_status check_rebase(const ap_op *op, ap_error *err) {
  ap_layout from = op->tensors[0]->layout;
  const ap_mesh *source = from.mesh, *target = op->tensors[1]->layout.mesh;
  from.mesh = target;
  bool fits =
      ap_layout_equal(&from, &op->tensors[1]->layout) && source->num_axes == target->num_axes &&
      memcmp(source->shape, target->shape, (size_t)source->num_axes * sizeof *source->shape) == 0;
  for (int64_t position = 0; fits && position < source->size; position++)
    fits = ap_mesh_position(target, ap_mesh_rank(source, position)) >= 0;
  return fits ? AP_OK
              : ap_fail(err, AP_INVALID,
                        "needs one layout on two meshes of the same shape and ranks");
}

static ap_status check_placement(ap_program *program, const ap_op *op, ap_progress progress) {
  ap_error *err = &program->error;
  if (progress == AP_PARTITIONED &&
      (op->def->form == AP_FORM_COMPOSITE || ap_get(op->handle, AP_COMPUTES_IN).ptr))
    return ap_fail(err, AP_INVALID, "is left over in a partitioned function");
  ap_layout layouts[AP_MAX_TENSORS];
  ap_placement nearest;
  AP_TRY(ap_read_placement(program, op, layouts));
  if (ap_match_placement(op, layouts, &nearest))
    return AP_OK;
  int tensor = 0;
  while (ap_layout_equal(&layouts[tensor], &nearest.layouts[tensor]))
    tensor++;
  ap_type has = ap_type_in(op->tensors[tensor], &layouts[tensor]);
  ap_type needs = ap_type_in(op->tensors[tensor], &nearest.layouts[tensor]);
  bool is_operand = tensor < op->num_operands;
  return ap_fail(err, AP_INVALID, "breaks its sharding rule: %s %d is %s on @%s, but %s %s on @%s",
                 is_operand ? "operand" : "result", is_operand ? tensor : tensor - op->num_operands,
                 ap_layout_phrase(&has).text, has.layout.mesh->name,
                 is_operand ? "the op needs" : "the op gives", ap_layout_phrase(&needs).text,
                 needs.layout.mesh->name);
}

ap_status ap_check_layouts(ap_program *program, const ap_op *op, ap_progress progress) {
  ap_error *err = &program->error;
  if (op->def->is_step)
    return check_step(op, err);
  if (progress == AP_WRITTEN)
    return AP_OK;
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    if (!op->tensors[i]->layout.mesh)
      return ap_fail(err, AP_INVALID, "has a tensor without a layout, after propagation");
  for (int i = 0; op->def->form == AP_FORM_UPDATE && i < op->num_operands; i += 2)
    if (!ap_layout_equal(&op->tensors[i]->layout, &op->tensors[i + 1]->layout))
      return ap_fail(err, AP_INVALID, "stores a value in %s to an argument in %s",
                     ap_layout_phrase(op->tensors[i + 1]).text,
                     ap_layout_phrase(op->tensors[i]).text);
  if (op->def->rebases)
    return check_rebase(op, err);
  for (int i = 0; !op->def->rule && op->num_results > 0 && i < op->num_operands; i++)
    if (!ap_layout_equal(&op->tensors[i]->layout, &ap_result_of(op)->layout))
      return ap_fail(err, AP_INVALID, "must keep the layout of its operands");
  return op->def->rule && !ap_changes_layout(op->def) && !op->def->is_routed
             ? check_placement(program, op, progress)
             : AP_OK;
}
