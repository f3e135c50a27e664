/* From the plan dialect to a plan that needs no MLIR. */
#ifndef AP_CODEGEN_PLAN_WRITER_H
#define AP_CODEGEN_PLAN_WRITER_H

#include <mlir-c/IR.h>

#include "runtime/plan/plan.h"

/* Fills `plan` from a verified module that lowering has written. The plan is not checked yet. */
AP_NODISCARD ap_status ap_write_plan(MlirOperation module, ap_plan *plan, ap_error *err);

#endif
