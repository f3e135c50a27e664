/* cuBLASLt, loaded at run time like the libraries of runtime/cuda/libraries.h. */
#ifndef AP_RUNTIME_CUDA_CALLS_CUBLAS_H
#define AP_RUNTIME_CUDA_CALLS_CUBLAS_H

#include <cublasLt.h>

#include "runtime/cuda/libraries.h"
#include "runtime/device/product.h"

#define AP_CUBLAS_FUNCTIONS(X)                                                                     \
  X(cublasLtCreate)                                                                                \
  X(cublasLtDestroy)                                                                               \
  X(cublasLtGetStatusString)                                                                       \
  X(cublasLtMatmul)                                                                                \
  X(cublasLtMatmulAlgoGetHeuristic)                                                                \
  X(cublasLtMatmulDescCreate)                                                                      \
  X(cublasLtMatmulDescDestroy)                                                                     \
  X(cublasLtMatmulDescSetAttribute)                                                                \
  X(cublasLtMatmulPreferenceCreate)                                                                \
  X(cublasLtMatmulPreferenceDestroy)                                                               \
  X(cublasLtMatmulPreferenceSetAttribute)                                                          \
  X(cublasLtMatrixLayoutCreate)                                                                    \
  X(cublasLtMatrixLayoutDestroy)                                                                   \
  X(cublasLtMatrixLayoutSetAttribute)

typedef struct ap_cublas {
  AP_CUBLAS_FUNCTIONS(AP_FUNCTION_POINTER)
} ap_cublas;

/* Fails with AP_UNAVAILABLE if the library is missing. */
AP_NODISCARD ap_status ap_cublas_load(ap_error *err, ap_cublas *out_cublas);

AP_NODISCARD ap_status ap_cublas_check(const ap_cublas *cublas, cublasStatus_t result,
                                       const char *call, ap_error *err);
#define AP_CUBLAS_CALL(cublas, err, function, ...)                                                 \
  ap_cublas_check((cublas), (cublas)->function(__VA_ARGS__), #function, (err))

/* A device's own. */
typedef struct ap_cuda_blas {
  ap_cublas cublas;
  cublasLtHandle_t handle;
  int64_t workspace_bytes;
  char *workspaces; /* one for each stream */
} ap_cuda_blas;

/* The largest power of two, up to AP_BUFFER_ALIGNMENT, that divides the address. */
static inline uint32_t ap_alignment_of(const void *address) {
  return UINT32_C(1) << __builtin_ctzll((uintptr_t)address | AP_BUFFER_ALIGNMENT);
}

/* The algorithm for gemms of one shape and alignment. Starts as {0}. */
typedef struct ap_algorithm {
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, result;
  cublasLtMatmulHeuristicResult_t choice;
} ap_algorithm;

/* Asks cuBLASLt's heuristics, which do not time anything, so every run chooses alike. Only the
 * alignment of the gemm's addresses counts. AP_UNAVAILABLE if there is no algorithm. The caller
 * releases `algorithm` whatever the outcome. */
AP_NODISCARD ap_status ap_algorithm_choose(const ap_cuda_blas *blas, const ap_gemm *gemm,
                                           bool allow_tf32, ap_algorithm *algorithm, ap_error *err);
AP_NODISCARD ap_status ap_algorithm_run(const ap_cuda_blas *blas, const ap_algorithm *algorithm,
                                        const ap_gemm *gemm, void *workspace, CUstream stream,
                                        ap_error *err);
/* Leaves it as {0}. */
void ap_algorithm_release(const ap_cuda_blas *blas, ap_algorithm *algorithm);

#endif
