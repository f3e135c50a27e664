/* Matrix products through OpenBLAS, which is loaded only when a plan needs it and runs no
 * threads of its own for us: each worker multiplies its share alone. */
#ifndef AP_RUNTIME_DEVICE_CPU_BLAS_H
#define AP_RUNTIME_DEVICE_CPU_BLAS_H

#include <semaphore.h>

#include "runtime/device/product.h"

/* bf16 operands are widened tile by tile, in this much of each worker's workspace. */
enum { AP_BLAS_TILE = 512, AP_BLAS_WORKSPACE_BYTES = 3 * AP_BLAS_TILE * AP_BLAS_TILE * 4 };

/* Starts as {0}. */
typedef struct ap_blas {
  void (*sgemm)(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                const float *a, int a_stride, const float *b, int b_stride, float beta,
                float *result, int result_stride);
  sem_t callers; /* OpenBLAS has buffers for only so many at once */
} ap_blas;

AP_NODISCARD ap_status ap_blas_open(ap_blas *blas, int64_t cores, ap_error *err);
void ap_blas_close(ap_blas *blas);

/* Whether the sizes fit the 32 bits that BLAS gives them. */
bool ap_blas_accepts(const ap_gemm *gemm);
void ap_blas_multiply(ap_blas *blas, const ap_gemm *gemm, int64_t worker, int64_t workers,
                      void *workspace);

#endif
