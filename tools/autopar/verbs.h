/* What the verbs do with a plan. */
#ifndef AP_TOOLS_AUTOPAR_VERBS_H
#define AP_TOOLS_AUTOPAR_VERBS_H

#include "tools/autopar/source.h"

AP_NODISCARD ap_status run_plan(const command *c, const source *s, ap_error *err);

/* For people. `rank` is in the world, or AP_ALL_RANKS. */
AP_NODISCARD ap_status explain_print(FILE *stream, const ap_plan *plan, int64_t rank,
                                     ap_error *err);

#endif
