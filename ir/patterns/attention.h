#ifndef AP_IR_PATTERNS_ATTENTION_H
#define AP_IR_PATTERNS_ATTENTION_H

#include "ir/builder.h"

/* For an ap.attention, or the last product of one that is written by hand: the same without
 * repeated heads, and with its mask as structure. Otherwise null. */
MlirValue ap_recognize_attention(ap_builder *builder, const ap_op *op);

#endif
