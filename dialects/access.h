/* Reads of an op that the C API makes slow. The verifier and every pass do them for each op. */
#ifndef AP_DIALECTS_ACCESS_H
#define AP_DIALECTS_ACCESS_H

#include <mlir-c/IR.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The dictionary of the op's attributes, without those that it holds as properties. The C API
 * searches from the first attribute for each one that it gives. */
MlirAttribute ap_bridge_attributes(MlirOperation op);

/* Stores the types of the op's operands and then of its results, if there is room for them all. */
void ap_bridge_types(MlirOperation op, intptr_t room, MlirType *out_types,
                     intptr_t *out_num_operands, intptr_t *out_num_results);

/* For walking a block backwards. Each gives null if there is no such op. */
MlirOperation ap_bridge_last_op(MlirBlock block);
MlirOperation ap_bridge_previous_op(MlirOperation op);

#ifdef __cplusplus
}
#endif

#endif
