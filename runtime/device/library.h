/* One row of a device's table of library calls. */
#ifndef AP_RUNTIME_DEVICE_LIBRARY_H
#define AP_RUNTIME_DEVICE_LIBRARY_H

#include "runtime/plan/calls.h"
#include "runtime/plan/plan.h"

typedef struct ap_device ap_device;

typedef struct ap_ragged_work {
  const int64_t *rows; /* by expert of the rank */
  /* Waits for both streams, as a GPU must before it loads a kernel. */
  ap_status (*drain)(void *context, ap_error *err);
  void *context;
} ap_ragged_work;

typedef struct ap_library {
  const char *name;
  /* Does all that is slow or may be refused, once for each distinct call of a plan. No written
   * tensor is empty. `*out_prepared` is in `arena`. AP_UNAVAILABLE asks for the call's generated
   * kernels instead, and `err` then says why. */
  ap_status (*prepare)(ap_device *device, const ap_library_call *call, ap_arena *arena,
                       ap_error *err, void **out_prepared);
  /* `data` has the call's tensors and then its workspace, each aligned to AP_BUFFER_ALIGNMENT. It
   * only queues work, and allocates nothing on the device, so that a graph can capture it. */
  ap_status (*run)(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                   int64_t micro_batch, ap_error *err);
  /* Frees what `prepare` made outside the arena. May be NULL. */
  void (*release)(ap_device *device, void *prepared);
  /* In place of `run`, for a call in a round. */
  ap_status (*run_ragged)(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                          const ap_ragged_work *work, ap_error *err);
} ap_library;

#endif
