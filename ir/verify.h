/* The verifier, which MLIR runs after parsing and after every pass.
 *
 * Well-typed means right: once a function has layouts, each op's must fit its rule and each
 * collective's result must follow from its operand. A pass that makes a sharding mistake fails at
 * the op, not in a loss curve. */
#ifndef AP_IR_VERIFY_H
#define AP_IR_VERIFY_H

#include <mlir-c/IR.h>

/* The hooks of ap_dialect_hooks. */
bool ap_verify_op(MlirOperation handle);
bool ap_verify_module(MlirOperation module);

#endif
