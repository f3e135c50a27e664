#include "ir/verify.h"

#include <mlir-c/Diagnostics.h>

#include "dialects/access.h"
#include "dialects/bridge.h"
#include "ir/checks.h"
#include "ir/origin.h"
#include "ir/placement.h"

static void blame(MlirOperation op, ap_error *err) {
  ap_error cause = *err;
  ap_error_set(err, "'%.*s' %s", AP_REF_ARGS(ap_name_of(op)), cause.message);
}

bool ap_verify_op(MlirOperation handle) {
  const ap_op_table *table = ap_op_table_of(mlirOperationGetContext(handle));
  ap_error err;
  if (ap_check_without_layouts(ap_find_row(table, ap_name_of(handle)), handle, &err) == AP_OK)
    return true;
  blame(handle, &err);
  mlirEmitError(mlirOperationGetLocation(handle), err.message);
  return false;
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
    AP_TRY(alone ? ap_check_attr_names(op->def, op->handle, err) : AP_OK);
    AP_TRY(check_origin(s, op->handle, err));
    *checked = (checked_attributes){op->def, all, ap_get(op->handle, AP_COMPUTES_IN)};
  }

  bool added;
  const void *signature[] = {op->tensors, checked->placement.ptr};
  if (!ap_map_insert(&s->sound, &program->arena, signature, sizeof signature, 0, &added))
    return ap_out_of_memory(err);
  if (alone && (added || op->num_results == 0))
    AP_TRY(ap_check_shapes(op, err));
  return added ? ap_check_layouts(program, op, s->progress) : AP_OK;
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
    if (ap_is_module(handle))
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
  if (!ap_is_straight_line(function))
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

static MlirWalkResult verify_if_declared(MlirOperation op, void *sound) {
  const ap_op_def *def = ap_find_row(ap_op_table_of(mlirOperationGetContext(op)), ap_name_of(op));
  *(bool *)sound = !def || !def->is_declared || ap_verify_op(op);
  return *(bool *)sound ? MlirWalkResultAdvance : MlirWalkResultInterrupt;
}

bool ap_verify_declared_ops(MlirOperation module) {
  bool sound = true;
  if (ap_op_table_is_extended(mlirOperationGetContext(module)))
    mlirOperationWalk(module, verify_if_declared, &sound, MlirWalkPreOrder);
  return sound;
}
