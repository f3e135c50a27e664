/* The flags that travel unchanged from the options, through a plan, to its library calls. Each is a
 * row here, an attribute of plan.header, and a field of the plan's file. */
#ifndef AP_RUNTIME_PLAN_SWITCHES_H
#define AP_RUNTIME_PLAN_SWITCHES_H

#include <stdbool.h>

#define AP_SWITCHES(ROW)                                                                           \
  ROW(tf32, "let cuBLAS round f32 products to TF32")                                               \
  ROW(deterministic, "on CUDA, use only kernels that repeat bit for bit")

#define AP_SWITCH_FIELD(name, help) bool name;
typedef struct ap_switches {
  AP_SWITCHES(AP_SWITCH_FIELD)
} ap_switches;

#endif
