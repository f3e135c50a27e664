/* From a partitioned function to the plan dialect. One lowering serves every target. */
#ifndef AP_CODEGEN_LOWER_H
#define AP_CODEGEN_LOWER_H

#include "ir/program.h"
#include "runtime/plan/plan.h"

typedef struct ap_lowering {
  ap_target target;
  ap_switches switches;
} ap_lowering;

/* Replaces `function`, which has no reshard left, by the plan's ops. */
AP_NODISCARD ap_status ap_lower_to_plan(ap_program *program, MlirOperation function,
                                        ap_lowering options);

/* The function's attribute that becomes the plan's `model_flops`. */
#define AP_MODEL_FLOPS "ap.model_flops"

#endif
