/* How the plan dialect spells the plan's enums. */
#ifndef AP_CODEGEN_PLAN_NAMES_H
#define AP_CODEGEN_PLAN_NAMES_H

#include "runtime/plan/plan.h"

static const char *const ap_target_names[] = {[AP_TARGET_CPU] = "cpu", [AP_TARGET_CUDA] = "cuda"};

static const char *const ap_stream_names[] = {[AP_STREAM_COMPUTE] = "compute",
                                              [AP_STREAM_COMMUNICATION] = "communication"};

static const char *const ap_binding_role_names[] = {
    [AP_BINDING_INPUT] = "input",       [AP_BINDING_PARAM] = "param",
    [AP_BINDING_STATE] = "state",       [AP_BINDING_RESULT] = "result",
    [AP_BINDING_GRADIENT] = "gradient", [AP_BINDING_SKIPPED] = "skipped",
    [AP_BINDING_BUFFER] = "buffer"};

#endif
