#include "ir/verify.h"

#include <mlir-c/Diagnostics.h>
#include <stdio.h>

#include "dialects/access.h"
#include "dialects/bridge.h"
#include "ir/builder.h"
#include "ir/declared/table.h"
#include "ir/function.h"
#include "ir/rule.h"

/* Attributes with a dot belong to others. Any other unknown one is most likely misspelt. */
static ap_status check_attr_names(const ap_op_def *def, MlirOperation handle, ap_error *err) {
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
  while (op.ptr && !ap_is(op, "builtin.module"))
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
  return AP_OK;
}

static ap_status check_shapes(const ap_op *op, ap_error *err) {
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

static ap_status check_without_layouts(const ap_op_def *def, MlirOperation handle, ap_error *err) {
  ap_op op;
  ap_attr attrs[AP_MAX_ATTRS];
  ap_type types[AP_MAX_TENSORS];
  const ap_type *tensors[AP_MAX_TENSORS];
  if (mlirOperationGetNumRegions(handle) > 0)
    return ap_fail(err, AP_INVALID, "cannot have a region");
  AP_TRY(check_attr_names(def, handle, err));
  AP_TRY(ap_read_op_attrs(def, handle, attrs, err, &op));
  op.tensors = tensors;
  for (int i = 0; i < op.num_operands + op.num_results; i++) {
    AP_TRY(read_tensor(handle, ap_tensor_value(&op, i), err, &types[i]));
    tensors[i] = &types[i];
  }
  return check_shapes(&op, err);
}

static void blame(MlirOperation op, ap_error *err) {
  ap_error cause = *err;
  ap_error_set(err, "'%.*s' %s", AP_REF_ARGS(ap_name_of(op)), cause.message);
}

bool ap_verify_op(MlirOperation handle) {
  const ap_op_table *table = ap_op_table_of(mlirOperationGetContext(handle));
  ap_error err;
  if (check_without_layouts(ap_find_row(table, ap_name_of(handle)), handle, &err) == AP_OK)
    return true;
  blame(handle, &err);
  mlirEmitError(mlirOperationGetLocation(handle), err.message);
  return false;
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

static ap_status check_layouts(ap_program *program, const ap_op *op, ap_progress progress) {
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
  for (int i = 0; !op->def->rule && op->num_results > 0 && i < op->num_operands; i++)
    if (!ap_layout_equal(&op->tensors[i]->layout, &ap_result_of(op)->layout))
      return ap_fail(err, AP_INVALID, "must keep the layout of its operands");
  return op->def->rule && !ap_changes_layout(op->def) ? check_placement(program, op, progress)
                                                      : AP_OK;
}

/* The attributes of an op that has passed the checks on them alone. */
typedef struct checked_attributes {
  const ap_op_def *def;
  MlirAttribute all, placement;
} checked_attributes;

/* Attributes name their layer, so they repeat only nearby, and a table that forgets stays in the
 * processor's cache. */
enum { RECENT_ATTRIBUTES = 127 };

/* What the ops of one function must agree on. */
typedef struct scope {
  ap_progress progress;
  bool has_first;
  ap_origin first;
  checked_attributes *recent;
  ap_map sound; /* signatures, each with a recorded placement */
} scope;

static ap_status check_origin(scope *s, MlirOperation op, ap_error *err) {
  ap_origin own = ap_origin_of(op);
  if (!s->has_first)
    s->first = own;
  s->has_first = true;
  bool role_differs = !own.role.ptr != !s->first.role.ptr;
  if (!role_differs && !own.chunk.ptr == !s->first.chunk.ptr)
    return AP_OK;
  return ap_fail(err, AP_INVALID,
                 "and the function's first op differ in having an %s, which "
                 "either all ops have or none",
                 role_differs ? "ap.role" : "ap.chunk");
}

/* Layers repeat, so each check runs only for the first op that gives it these inputs. With `alone`,
 * MLIR has not called ap_verify_op(). */
static ap_status check_op(ap_program *program, const ap_op *op, scope *s, bool alone) {
  ap_error *err = &program->error;
  if (!s->recent)
    AP_TRY_NEW(&program->arena, s->recent, RECENT_ATTRIBUTES, err);
  MlirAttribute all = ap_bridge_attributes(op->handle);
  checked_attributes *checked =
      &s->recent[((uintptr_t)all.ptr ^ (uintptr_t)op->def) % RECENT_ATTRIBUTES];
  if (checked->def != op->def || checked->all.ptr != all.ptr) {
    AP_TRY(alone ? check_attr_names(op->def, op->handle, err) : AP_OK);
    AP_TRY(check_origin(s, op->handle, err));
    *checked = (checked_attributes){op->def, all, ap_get(op->handle, AP_COMPUTES_IN)};
  }

  bool added;
  const void *signature[] = {op->tensors, checked->placement.ptr};
  if (!ap_map_insert(&s->sound, &program->arena, signature, sizeof signature, 0, &added))
    return ap_out_of_memory(err);
  if (alone && (added || op->num_results == 0))
    AP_TRY(check_shapes(op, err));
  return added ? check_layouts(program, op, s->progress) : AP_OK;
}

static ap_status check_layout_of(ap_program *program, MlirValue value) {
  MlirType handle = mlirValueGetType(value);
  ap_dist_fields fields;
  const ap_type *type;
  if (!mlirTypeIsARankedTensor(handle) || !mlirRankedTensorTypeGetEncoding(handle).ptr ||
      !ap_bridge_dist_read(mlirRankedTensorTypeGetEncoding(handle), &fields))
    return AP_OK;
  return ap_value_type(program, value, &type);
}

static ap_status check_block(ap_program *program, MlirBlock block, scope *s) {
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(block); i++)
    AP_TRY(check_layout_of(program, mlirBlockGetArgument(block, i)));
  AP_FOR_EACH_OP (handle, block) {
    if (ap_row_of(program, handle)) {
      ap_op op;
      AP_TRY(ap_read_op(program, handle, &op));
      if (check_op(program, &op, s, false) == AP_OK)
        continue;
      blame(handle, &program->error);
      return ap_located(program, mlirOperationGetLocation(handle), AP_INVALID);
    }
    if (ap_is(handle, "builtin.module"))
      continue;
    for (intptr_t i = 0; i < mlirOperationGetNumResults(handle); i++)
      AP_TRY(check_layout_of(program, mlirOperationGetResult(handle, i)));
    bool is_function = ap_is(handle, "func.func");
    scope own = {.progress = is_function ? ap_function_progress(handle) : AP_WRITTEN};
    AP_FOR_EACH_BLOCK (inner, handle)
      AP_TRY(check_block(program, inner, is_function ? &own : s));
  }
  return AP_OK;
}

bool ap_verify_module(MlirOperation module) {
  ap_program program;
  bool sound = ap_program_open(&program, module) == AP_OK &&
               check_block(&program, ap_body_of(module), &(scope){0}) == AP_OK;
  if (!sound)
    mlirEmitError(program.error_location, program.error.message);
  ap_program_close(&program);
  return sound;
}

static bool follows_its_operands(MlirOperation op, MlirBlock block) {
  for (intptr_t i = mlirOperationGetNumOperands(op) - 1; i >= 0; i--) {
    MlirValue operand = mlirOperationGetOperand(op, i);
    MlirOperation producer = ap_producer_of(operand);
    MlirBlock home =
        producer.ptr ? mlirOperationGetBlock(producer) : mlirBlockArgumentGetOwner(operand);
    if (home.ptr != block.ptr || (producer.ptr && !mlirOperationIsBeforeInBlock(producer, op)))
      return false;
  }
  return true;
}

static bool fits_its_type(ap_program *program, MlirOperation function) {
  MlirType type = mlirTypeAttrGetValue(ap_get(function, "function_type"));
  MlirBlock body = ap_body_of(function);
  MlirOperation exit = ap_return_of(function);
  bool fits = mlirFunctionTypeGetNumInputs(type) == mlirBlockGetNumArguments(body) &&
              mlirFunctionTypeGetNumResults(type) == mlirOperationGetNumOperands(exit);
  for (intptr_t i = 0; fits && i < mlirBlockGetNumArguments(body); i++)
    fits = mlirTypeEqual(mlirFunctionTypeGetInput(type, i),
                         mlirValueGetType(mlirBlockGetArgument(body, i))) &&
           check_layout_of(program, mlirBlockGetArgument(body, i)) == AP_OK;
  for (intptr_t i = 0; fits && i < mlirOperationGetNumOperands(exit); i++)
    fits = mlirTypeEqual(mlirFunctionTypeGetResult(type, i),
                         mlirValueGetType(mlirOperationGetOperand(exit, i)));
  return fits;
}

static bool is_sound_straight_line(ap_program *program, MlirOperation function) {
  MlirBlock body = ap_body_of(function);
  MlirOperation exit = ap_return_of(function);
  if (mlirBlockGetNextInRegion(body).ptr || !ap_is(exit, "func.return"))
    return false;
  scope s = {.progress = ap_function_progress(function)};
  AP_FOR_EACH_OP (handle, body) {
    ap_op op;
    if (!follows_its_operands(handle, body) ||
        (handle.ptr != exit.ptr &&
         (ap_read_op(program, handle, &op) != AP_OK || check_op(program, &op, &s, true) != AP_OK)))
      return false;
  }
  return fits_its_type(program, function);
}

static bool is_plainly_sound(ap_program *program) {
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (!ap_is(op, "ap.mesh") && !(ap_is_function(op) && is_sound_straight_line(program, op)))
      return false;
  return true;
}

bool ap_verify(MlirOperation module) {
  ap_program program;
  bool sound = ap_program_open(&program, module) == AP_OK && is_plainly_sound(&program);
  ap_program_close(&program);
  return sound || mlirOperationVerify(module);
}
