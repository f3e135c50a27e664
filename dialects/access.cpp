#include "dialects/access.h"

#include "mlir/CAPI/IR.h"

MlirAttribute ap_bridge_attributes(MlirOperation op) {
  return wrap(unwrap(op)->getRawDictionaryAttrs());
}

void ap_bridge_types(MlirOperation handle, intptr_t room, MlirType *out_types,
                     intptr_t *out_num_operands, intptr_t *out_num_results) {
  mlir::Operation *op = unwrap(handle);
  *out_num_operands = op->getNumOperands();
  *out_num_results = op->getNumResults();
  if (*out_num_operands + *out_num_results > room)
    return;
  for (mlir::OpOperand &operand : op->getOpOperands())
    *out_types++ = wrap(operand.get().getType());
  for (unsigned i = 0; i < op->getNumResults(); i++)
    *out_types++ = wrap(op->getResult(i).getType());
}

MlirOperation ap_bridge_last_op(MlirBlock block) {
  return wrap(unwrap(block)->empty() ? nullptr : &unwrap(block)->back());
}

MlirOperation ap_bridge_previous_op(MlirOperation op) { return wrap(unwrap(op)->getPrevNode()); }
