/* The verb `probe`. */
#ifndef AP_TOOLS_AUTOPAR_PROBE_H
#define AP_TOOLS_AUTOPAR_PROBE_H

#include "tools/autopar/command.h"

/* Measures the ranks, and writes the cluster's file. */
AP_NODISCARD ap_status probe_cluster(const command *c, ap_error *err);

#endif
