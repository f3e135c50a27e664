#include "runtime/cuda/calls/table.h"

const ap_library *const ap_cuda_libraries[] = {&ap_cuda_matmul, NULL};

void ap_cuda_close_handles(ap_device *device) { ap_cuda_close_blas(device); }
