/* Matrix products through cuBLAS.
 *
 * cuBLAS is column-major, and a row-major matrix read that way is its transpose. So it is asked for
 * result^T = b^T a^T: the operands swap places and keep their transpose flags. */
#include <inttypes.h>

#include "runtime/cuda/device.h"

static ap_status check(const ap_cublas *cublas, cublasStatus_t result, const char *call,
                       ap_error *err) {
  if (result == CUBLAS_STATUS_SUCCESS)
    return AP_OK;
  return ap_fail(err, result == CUBLAS_STATUS_ALLOC_FAILED ? AP_NO_MEMORY : AP_FAILED,
                 "%s failed: %s", call, cublas->cublasGetStatusString(result));
}

#define CALL(cublas, err, function, ...)                                                           \
  check((cublas), (cublas)->function(__VA_ARGS__), #function, (err))

/* What cuBLAS's guide recommends. */
int64_t ap_cuda_workspace_bytes(const ap_gpu *gpu) {
  return gpu->capability >= 90 ? 32 << 20 : 4 << 20;
}

ap_status ap_cuda_gemm_open(ap_cuda_device *device, ap_stream which, void *workspace,
                            ap_error *err) {
  const ap_cublas *cublas = &device->backend->cublas;
  cublasHandle_t handle;
  AP_TRY(CALL(cublas, err, cublasCreate, &handle));
  device->streams[which].cublas = handle;
  /* In this order, because setting the stream forgets the workspace. With a workspace of its own
   * and atomics off, as they are by default, a handle gives the same bits in every run. */
  AP_TRY(CALL(cublas, err, cublasSetStream, handle, device->streams[which].handle));
  AP_TRY(CALL(cublas, err, cublasSetWorkspace, handle, workspace,
              (size_t)ap_cuda_workspace_bytes(device->gpu)));
  return CALL(cublas, err, cublasSetMathMode, handle,
              CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

/* The stride of a single row means nothing, yet cuBLAS holds it to the row's length. */
static int64_t leading_dim(int64_t rows, int64_t columns, bool transposed, int64_t row_stride) {
  int64_t stored_rows = transposed ? columns : rows, stored_columns = transposed ? rows : columns;
  return stored_rows == 1 ? stored_columns : row_stride;
}

ap_status ap_cuda_gemm(ap_device *base, ap_stream stream, const ap_gemm *gemm, ap_error *err) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  int64_t lda = leading_dim(gemm->m, gemm->k, gemm->transpose_a, gemm->a_row_stride);
  int64_t ldb = leading_dim(gemm->k, gemm->n, gemm->transpose_b, gemm->b_row_stride);
  int64_t ldc = leading_dim(gemm->m, gemm->n, false, gemm->result_row_stride);
  const int64_t sizes[] = {gemm->m, gemm->n, gemm->k, gemm->batch, lda, ldb, ldc};
  for (int i = 0; i < AP_COUNT(sizes); i++)
    if (sizes[i] > INT32_MAX)
      return ap_fail(err, AP_UNAVAILABLE,
                     "a matrix product has a dim or a row of %" PRId64
                     " elements on one GPU, and cuBLAS takes at most %d",
                     sizes[i], INT32_MAX);

  cudaDataType type = gemm->dtype == AP_BF16 ? CUDA_R_16BF : CUDA_R_32F;
  cublasComputeType_t arithmetic = gemm->dtype == AP_F32 && device->backend->plan->allow_tf32
                                       ? CUBLAS_COMPUTE_32F_FAST_TF32
                                       : CUBLAS_COMPUTE_32F;
  const float alpha = 1, beta = gemm->accumulate ? 1 : 0;
  AP_TRY(ap_cuda_admit(device, stream, err));
  return CALL(&device->backend->cublas, err, cublasGemmStridedBatchedEx,
              device->streams[stream].cublas, gemm->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
              gemm->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, (int)gemm->n, (int)gemm->m,
              (int)gemm->k, &alpha, gemm->b, type, (int)ldb, gemm->b_batch_stride, gemm->a, type,
              (int)lda, gemm->a_batch_stride, &beta, gemm->result, type, (int)ldc,
              gemm->result_batch_stride, (int)gemm->batch, arithmetic, CUBLAS_GEMM_DEFAULT);
}
