/* Next-token losses drop the last row of the logits, as in logits[:, :-1]. That slice would gather
 * a split sequence, and would keep the head from being cut into chunks. So the loss is computed on
 * all rows, and the row is dropped from what is left of them. */
#ifndef AP_IR_PATTERNS_SHIFTED_ROWS_H
#define AP_IR_PATTERNS_SHIFTED_ROWS_H

#include "ir/builder.h"

/* The op on all rows and then the slice, if it is such a step of a loss; otherwise null. */
MlirValue ap_put_off_shift(ap_builder *builder, const ap_op *op);

#endif
