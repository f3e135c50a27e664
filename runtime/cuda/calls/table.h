/* The CUDA device's table of library calls, and the handles that its rows make on first use. */
#ifndef AP_RUNTIME_CUDA_CALLS_TABLE_H
#define AP_RUNTIME_CUDA_CALLS_TABLE_H

#include "runtime/device/library.h"

/* Part of a device. Starts as zeros. */
typedef struct ap_cuda_handles {
  struct ap_cuda_blas *blas;
  struct ap_cuda_dnn *dnn;
} ap_cuda_handles;

extern const ap_library *const ap_cuda_libraries[];
extern const ap_library ap_cuda_matmul, ap_cuda_ragged_matmul, ap_cuda_attention,
    ap_cuda_attention_backward, ap_cuda_convolution;

/* With the device's context current and its streams drained. */
void ap_cuda_close_handles(ap_device *device);
void ap_cuda_close_blas(ap_device *base);
void ap_cuda_close_dnn(ap_device *base);

#endif
