/* Buffers: the arguments, marked ap.buffer, that a program itself writes with ap.update. */
#ifndef AP_IR_BUFFERS_H
#define AP_IR_BUFFERS_H

#include "ir/op.h"

#define AP_BUFFER "ap.buffer"

bool ap_is_buffer(MlirValue value);
/* Whether the op is an ap.update of buffers. */
bool ap_updates_buffers(ap_program *program, MlirOperation op);
/* Lists those ops. It costs nothing for each op of a function without buffers. */
AP_NODISCARD ap_status ap_list_buffer_updates(ap_program *program, MlirOperation function,
                                              ap_operations *out_updates);

/* Holds an ap.update to the rules of buffers: each has one next value, and is written apart from
 * parameters and optimizer state. The message goes on from the op's name. */
AP_NODISCARD ap_status ap_check_buffer_update(MlirOperation update, ap_error *err);
/* Whether an ap.update writes the argument. */
bool ap_is_updated(ap_program *program, MlirValue argument);

#endif
