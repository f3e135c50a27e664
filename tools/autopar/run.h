/* The verb `run`. */
#ifndef AP_TOOLS_AUTOPAR_RUN_H
#define AP_TOOLS_AUTOPAR_RUN_H

#include "tools/autopar/source.h"

/* `*out_signal` is the signal that stopped the run early, or 0. */
AP_NODISCARD ap_status run_plan(const command *c, const source *s, ap_error *err, int *out_signal);

#endif
