/* Matrix products through oneDNN's sgemm, shared out among a rank's workers. */
#ifndef AP_RUNTIME_DEVICE_CPU_GEMM_H
#define AP_RUNTIME_DEVICE_CPU_GEMM_H

#include "runtime/device/product.h"

/* bf16 operands are widened tile by tile, in this much of each worker's workspace. */
enum { AP_GEMM_TILE = 512, AP_GEMM_WORKSPACE_BYTES = 3 * AP_GEMM_TILE * AP_GEMM_TILE * 4 };

/* Loads oneDNN, and refuses sizes that it cannot take. */
AP_NODISCARD ap_status ap_cpu_gemm_prepare(const ap_gemm *gemm, ap_error *err);
/* False if oneDNN gets no memory for its copies of the operands. */
bool ap_cpu_gemm_run(const ap_gemm *gemm, int64_t worker, int64_t workers, void *workspace);

#endif
