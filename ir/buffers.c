#include "ir/buffers.h"

#include "ir/function.h"

bool ap_is_buffer(MlirValue value) {
  if (!mlirValueIsABlockArgument(value))
    return false;
  MlirOperation parent = mlirBlockGetParentOperation(mlirBlockArgumentGetOwner(value));
  return parent.ptr && ap_is_function(parent) &&
         ap_argument_is(parent, mlirBlockArgumentGetArgNumber(value), AP_BUFFER);
}

bool ap_updates_buffers(ap_program *program, MlirOperation op) {
  return ap_has_form(program, op, AP_FORM_UPDATE) && ap_is_buffer(mlirOperationGetOperand(op, 0));
}

static bool has_buffers(MlirOperation function) {
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(ap_body_of(function)); i++)
    if (ap_argument_is(function, i, AP_BUFFER))
      return true;
  return false;
}

ap_status ap_list_buffer_updates(ap_program *program, MlirOperation function,
                                 ap_operations *out_updates) {
  *out_updates = (ap_operations){0};
  if (has_buffers(function))
    AP_FOR_EACH_OP (op, ap_body_of(function))
      if (ap_updates_buffers(program, op))
        AP_TRY_PUSH(&program->arena, out_updates, &program->error, op);
  return AP_OK;
}

static bool is_target(MlirOpOperand use) { return mlirOpOperandGetOperandNumber(use) % 2 == 0; }

bool ap_is_updated(ap_program *program, MlirValue argument) {
  AP_FOR_EACH_USE (use, argument)
    if (is_target(use) && ap_has_form(program, mlirOpOperandGetOwner(use), AP_FORM_UPDATE))
      return true;
  return false;
}

static int64_t count_writes(MlirValue buffer, MlirOperation update) {
  int64_t count = 0;
  AP_FOR_EACH_USE (use, buffer)
    count += is_target(use) && mlirIdentifierEqual(mlirOperationGetName(mlirOpOperandGetOwner(use)),
                                                   mlirOperationGetName(update));
  return count;
}

ap_status ap_check_buffer_update(MlirOperation update, ap_error *err) {
  bool of_buffers = ap_is_buffer(mlirOperationGetOperand(update, 0));
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(update); i += 2) {
    MlirValue target = mlirOperationGetOperand(update, i);
    if (ap_is_buffer(target) != of_buffers)
      return ap_fail(err, AP_INVALID, "writes an ap.buffer together with an argument that is none");
    if (of_buffers && count_writes(target, update) > 1)
      return ap_fail(err, AP_INVALID,
                     "writes the buffer in operand %td, which is written a second time; a buffer "
                     "has one next value in a step",
                     i);
  }
  return AP_OK;
}
