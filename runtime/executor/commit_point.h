/* The place in a step up to which it has changed no state, and can be abandoned. */
#ifndef AP_RUNTIME_EXECUTOR_COMMIT_POINT_H
#define AP_RUNTIME_EXECUTOR_COMMIT_POINT_H

#include "runtime/plan/plan.h"

/* How many of a step's instructions come before it. */
int64_t ap_commit_point(const ap_plan_program *program);

/* Whether all ranks can stop at their points, with none left waiting in a collective. */
AP_NODISCARD ap_status ap_commit_points_agree(const ap_plan *plan, ap_error *err, bool *out_agree);

#endif
