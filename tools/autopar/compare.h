/* --check: holds a finished run's results and gradients to those of the program on one rank. */
#ifndef AP_TOOLS_AUTOPAR_COMPARE_H
#define AP_TOOLS_AUTOPAR_COMPARE_H

#include "tools/autopar/runner.h"

/* Runs `reference`, and prints the worst difference or fails with it. */
AP_NODISCARD ap_status compare_with_reference(const runner *run, const ap_plan *reference,
                                              const command *c, const inputs *in, ap_error *err);

#endif
