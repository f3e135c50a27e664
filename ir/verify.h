/* The verifier, which MLIR runs after parsing and after every pass.
 *
 * Well-typed means right: once a function has layouts, each op's must fit its rule and each
 * collective's result must follow from its operand. A pass that makes a sharding mistake fails at
 * the op, not in a loss curve. */
#ifndef AP_IR_VERIFY_H
#define AP_IR_VERIFY_H

#include <mlir-c/IR.h>

/* Adds autopar's dialects, with this verifier and the built-in op table. */
void ap_add_dialects(MlirDialectRegistry registry);

/* A single-threaded context with those dialects loaded. The caller destroys it. */
MlirContext ap_context_create(void);

#endif
