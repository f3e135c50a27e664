#include "runtime/cuda/calls/table.h"

const ap_library *const ap_cuda_libraries[] = {&ap_cuda_matmul,      &ap_cuda_ragged_matmul,
                                               &ap_cuda_attention,   &ap_cuda_attention_backward,
                                               &ap_cuda_convolution, NULL};

void ap_cuda_close_handles(ap_device *device) {
  ap_cuda_close_dnn(device);
  ap_cuda_close_blas(device);
}
