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
