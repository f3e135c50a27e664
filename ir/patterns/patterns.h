/* The ops that models spell out by hand. As one op, each keeps less for its gradient. */
#ifndef AP_IR_PATTERNS_PATTERNS_H
#define AP_IR_PATTERNS_PATTERNS_H

#include "ir/builder.h"

/* Builds what replaces the one result of `op`, which may be the end of such a spelling. Gives null
 * otherwise. No pattern reaches through a value whose layout is written. */
MlirValue ap_recognize(ap_builder *builder, const ap_op *op);

#endif
