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

/* As mlirOperationVerify(), for a module that our passes have changed since it last passed that.
 * Straight-line functions take one walk, in which ops that repeat are checked once. Anything else,
 * and any mistake, goes to MLIR's verifier, so the diagnostics are the same. */
bool ap_verify(MlirOperation module);

/* MLIR does not call our verifier on an op that it knows from elsewhere, or not at all. This does,
 * and emits its diagnostics. */
bool ap_verify_declared_ops(MlirOperation module);

#endif
