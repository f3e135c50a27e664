/* What the verifier asks of one op. A message goes on from the op's name, as "has no attribute". */
#ifndef AP_IR_CHECKS_H
#define AP_IR_CHECKS_H

#include "ir/function.h"
#include "ir/op.h"

/* The names of its attributes, and the values of those that give its origin. */
AP_NODISCARD ap_status ap_check_attr_names(const ap_op_def *def, MlirOperation handle,
                                           ap_error *err);
AP_NODISCARD ap_status ap_check_shapes(const ap_op *op, ap_error *err);
/* Both of the above, for an op that is not decoded. It needs no program, and so no mesh. */
AP_NODISCARD ap_status ap_check_without_layouts(const ap_op_def *def, MlirOperation handle,
                                                ap_error *err);

/* Depends only on the op's signature, its recorded placement and `progress`. */
AP_NODISCARD ap_status ap_check_layouts(ap_program *program, const ap_op *op, ap_progress progress);

#endif
