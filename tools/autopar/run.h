/* The verb `run`. */
#ifndef AP_TOOLS_AUTOPAR_RUN_H
#define AP_TOOLS_AUTOPAR_RUN_H

#include "tools/autopar/source.h"

AP_NODISCARD ap_status run_plan(const command *c, const source *s, ap_error *err);

#endif
