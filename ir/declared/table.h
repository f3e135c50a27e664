/* The op table of a context: the built-in rows, and those that an embedder has declared in it. */
#ifndef AP_IR_DECLARED_TABLE_H
#define AP_IR_DECLARED_TABLE_H

#include "ir/op.h"

/* Valid until the next declaration. */
const ap_op_table *ap_op_table_of(MlirContext context);

/* The hook with which a context frees its table. */
void ap_release_op_table(void *table);

/* MLIR does not call our verifier on an op that it knows from elsewhere, or not at all. This does,
 * and emits its diagnostics. */
bool ap_verify_declared_ops(MlirOperation module);

#endif
