/* The rows that every context starts with. */
#ifndef AP_IR_OPS_BUILTIN_H
#define AP_IR_OPS_BUILTIN_H

#include "ir/op.h"

extern const ap_op_table ap_builtin_ops;

#endif
