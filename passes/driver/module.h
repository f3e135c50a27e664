/* The check of a module that a caller has made or changed. */
#ifndef AP_PASSES_DRIVER_MODULE_H
#define AP_PASSES_DRIVER_MODULE_H

#include "autopar/embed.h"

/* The place, in messages, of an op that has no location. */
#define AP_UNNAMED "<module>"

/* Passes trust their input, and MLIR verifies only what they give. */
AP_NODISCARD ap_status ap_accept_module(MlirModule module, ap_error *err);

#endif
