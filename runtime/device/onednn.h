/* oneDNN, which does the CPU's products and convolutions. It is loaded only when a plan needs it,
 * and runs no threads of its own for us: each worker computes its share of a result alone. */
#ifndef AP_RUNTIME_DEVICE_ONEDNN_H
#define AP_RUNTIME_DEVICE_ONEDNN_H

#include "base/error.h"

#include <signal.h>

AP_NODISCARD ap_status ap_onednn_load(ap_error *err);

/* The rest needs it loaded. NULL if it has no such function. */
void *ap_onednn_find(const char *name);

/* What to restore of the calling thread, which may be the user's. */
typedef struct {
  int threads;
  sigset_t blocked;
} ap_onednn_caller;

/* Work goes between these two, where OpenMP starts no threads and signals wait. */
ap_onednn_caller ap_onednn_enter(void);
void ap_onednn_leave(const ap_onednn_caller *caller);

#endif
