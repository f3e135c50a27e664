/* The plan dialect, written into the module just before the function. */
#ifndef AP_CODEGEN_EMIT_H
#define AP_CODEGEN_EMIT_H

#include "codegen/timeline.h"

/* The header, the bindings and the kernels. */
AP_NODISCARD ap_status ap_emit_shared(ap_schedule *schedule);
/* The program of one kind of rank, whose buffers are placed. */
AP_NODISCARD ap_status ap_emit_program(ap_schedule *schedule, ap_timeline *timeline);

#endif
