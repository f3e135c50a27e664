/* oneDNN, which does the CPU's products and convolutions. It is loaded only when a plan needs it,
 * and runs no threads of its own for us: each worker computes its share of a result alone. */
#ifndef AP_RUNTIME_DEVICE_ONEDNN_H
#define AP_RUNTIME_DEVICE_ONEDNN_H

#include "base/error.h"

AP_NODISCARD ap_status ap_onednn_load(ap_error *err);

/* The rest needs it loaded. NULL if it has no such function. */
void *ap_onednn_find(const char *name);
/* Sets OpenMP's limit for the calling thread, which may be the user's. Returns that to restore. */
int ap_onednn_limit_threads(int threads);

#endif
