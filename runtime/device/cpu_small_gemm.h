/* Products of f32 matrices that fit the second-level cache, on processors with AVX2.
 *
 * OpenBLAS clears the result and repacks both operands for every call, which such a product does
 * not repay. It has kernels that skip this only for AVX-512. oneDNN is slower too, and
 * LIBXSMM, which would be one more dependency, is no faster. */
#ifndef AP_RUNTIME_DEVICE_CPU_SMALL_GEMM_H
#define AP_RUNTIME_DEVICE_CPU_SMALL_GEMM_H

#include "runtime/device/product.h"

/* Makes the first product of the batch, or returns false and leaves it to OpenBLAS. */
bool ap_small_gemm(const ap_gemm *gemm);

#endif
