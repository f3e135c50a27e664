/* Convolutions through oneDNN, shared out among a rank's workers. */
#ifndef AP_RUNTIME_DEVICE_CPU_CONVOLUTION_H
#define AP_RUNTIME_DEVICE_CPU_CONVOLUTION_H

#include "runtime/device/convolution.h"

typedef struct ap_cpu_convolution {
  int64_t num_shares;
  int64_t worker_bytes; /* for the tensors in oneDNN's own formats */
  struct ap_convolution_share *shares;
} ap_cpu_convolution;

/* AP_UNAVAILABLE if there is no oneDNN, or it refuses. Release the result even on failure. */
AP_NODISCARD ap_status ap_cpu_convolution_prepare(const ap_convolution_call *call, int64_t workers,
                                                  ap_arena *arena, ap_error *err,
                                                  ap_cpu_convolution *out_convolution);
/* False if oneDNN fails. */
bool ap_cpu_convolution_run(const ap_cpu_convolution *convolution, int64_t share_index,
                            void *const *data, char *workspace);
void ap_cpu_convolution_release(ap_cpu_convolution *convolution);

#endif
