/* Stands in for cuBLAS. The arguments go unchanged to the host's column-major BLAS, so their
 * meaning does not rest on our own reading of them.
 *
 * It also refuses what would be legal but would break a promise of the runtime: a product with no
 * workspace, which would allocate, and one in bf16 that may add partial sums in bf16. */
#include <cblas.h>
#include <cublas_v2.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/host/elements.h"
#include "tests/gpu/stand_ins/fake_gpu.h"

enum { WORKSPACE_ALIGNMENT = 256, TF32_DROPPED_BITS = 13 };

struct cublasContext {
  CUcontext context;
  CUstream stream;
  bool has_workspace;
  cublasMath_t math;
};

/* As it is stored, column by column. */
typedef struct matrix {
  char *data;
  int rows, columns, leading;
  long long batch_stride;
} matrix;

typedef struct product {
  fake_work work;
  matrix a, b, c;
  bool transpose_a, transpose_b, is_bf16, is_tf32;
  int k, batch;
  float alpha, beta;
} product;

static size_t element_bytes(const product *job) { return job->is_bf16 ? 2 : 4; }

static void *element(const product *job, const matrix *m, int batch, int row, int column) {
  long long index = batch * m->batch_stride + (long long)column * m->leading + row;
  return m->data + index * (long long)element_bytes(job);
}

/* A dense copy as floats. */
static float *widen(const product *job, const matrix *m, int batch, bool to_tf32) {
  float *dense = fake_allocate((size_t)m->rows * (size_t)m->columns * sizeof *dense), *next = dense;
  for (int column = 0; column < m->columns; column++) {
    for (int row = 0; row < m->rows; row++) {
      const void *at = element(job, m, batch, row, column);
      uint32_t bits = job->is_bf16 ? (uint32_t)*(const uint16_t *)at << 16 : *(const uint32_t *)at;
      bits &= to_tf32 ? ~0U << TF32_DROPPED_BITS : ~0U;
      memcpy(next++, &bits, sizeof bits);
    }
  }
  return dense;
}

static void multiply(const product *job, const float *a, int lda, const float *b, int ldb, float *c,
                     int ldc) {
  cblas_sgemm(CblasColMajor, job->transpose_a ? CblasTrans : CblasNoTrans,
              job->transpose_b ? CblasTrans : CblasNoTrans, job->c.rows, job->c.columns, job->k,
              job->alpha, a, lda, b, ldb, job->beta, c, ldc);
}

static void multiply_rounded(const product *job, int batch) {
  float *a = widen(job, &job->a, batch, job->is_tf32),
        *b = widen(job, &job->b, batch, job->is_tf32);
  float *c = widen(job, &job->c, batch, false);
  multiply(job, a, job->a.rows, b, job->b.rows, c, job->c.rows);
  const float *next = c;
  for (int column = 0; column < job->c.columns; column++) {
    for (int row = 0; row < job->c.rows; row++, next++) {
      void *at = element(job, &job->c, batch, row, column);
      if (job->is_bf16)
        *(uint16_t *)at = ap_float_to_bf16(*next);
      else
        *(float *)at = *next;
    }
  }
  free(a);
  free(b);
  free(c);
}

static CUresult run_product(fake_work *work) {
  const product *job = (product *)work;
  for (int i = 0; i < job->batch; i++) {
    if (job->is_bf16 || job->is_tf32)
      multiply_rounded(job, i);
    else
      multiply(job, element(job, &job->a, i, 0, 0), job->a.leading, element(job, &job->b, i, 0, 0),
               job->b.leading, element(job, &job->c, i, 0, 0), job->c.leading);
  }
  return CUDA_SUCCESS;
}

static bool locate(CUcontext context, const product *job, const void *pointer, const char *name,
                   matrix *m) {
  if (m->leading < m->rows || m->batch_stride < 0)
    return fake_refuse(false, "%s has %d rows, a leading dimension of %d and a stride of %lld",
                       name, m->rows, m->leading, m->batch_stride);
  if ((uintptr_t)pointer % element_bytes(job) != 0)
    return fake_refuse(false, "%s is misaligned", name);
  long long elements =
      (job->batch - 1) * m->batch_stride + (long long)(m->columns - 1) * m->leading + m->rows;
  m->data = fake_resolve(context, pointer, (size_t)elements * element_bytes(job), name);
  return m->data != NULL;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *A, cudaDataType Atype,
                                          int lda, long long strideA, const void *B,
                                          cudaDataType Btype, int ldb, long long strideB,
                                          const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount,
                                          cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
  bool ta = transa != CUBLAS_OP_N, tb = transb != CUBLAS_OP_N;
  product job = {.work = {.run = run_product},
                 .a = {NULL, ta ? k : m, ta ? m : k, lda, strideA},
                 .b = {NULL, tb ? n : k, tb ? k : n, ldb, strideB},
                 .c = {NULL, m, n, ldc, strideC},
                 .transpose_a = ta,
                 .transpose_b = tb,
                 .is_bf16 = Atype == CUDA_R_16BF,
                 .is_tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32,
                 .k = k,
                 .batch = batchCount,
                 .alpha = *(const float *)alpha,
                 .beta = *(const float *)beta};
  if (handle->context != fake_current_context())
    return fake_refuse(CUBLAS_STATUS_EXECUTION_FAILED, "a cuBLAS handle is used on another GPU");
  if (Btype != Atype || Ctype != Atype || (!job.is_bf16 && Atype != CUDA_R_32F) ||
      (computeType != CUBLAS_COMPUTE_32F && (!job.is_tf32 || job.is_bf16)) ||
      algo != CUBLAS_GEMM_DEFAULT)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "a product has types that are not modelled");
  if (!handle->has_workspace)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "a product would allocate its workspace");
  if (job.is_bf16 && !(handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "a bf16 product may add its parts in bf16");
  if (m < 1 || n < 1 || k < 1 || batchCount < 1 || (batchCount > 1 && strideC == 0))
    return fake_refuse(CUBLAS_STATUS_INVALID_VALUE, "a product is empty, or its results overlap");
  if (!locate(handle->context, &job, A, "cuBLAS's A", &job.a) ||
      !locate(handle->context, &job, B, "cuBLAS's B", &job.b) ||
      !locate(handle->context, &job, C, "cuBLAS's C", &job.c))
    return CUBLAS_STATUS_INVALID_VALUE;
  fake_work *work = memcpy(fake_allocate(sizeof job), &job, sizeof job);
  return fake_enqueue(handle->context, handle->stream, work) == CUDA_SUCCESS
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  if (!fake_current_context())
    return fake_refuse(CUBLAS_STATUS_NOT_INITIALIZED, "cublasCreate: the thread has no context");
  openblas_set_num_threads(1); /* each rank's thread does its own GPU's work */
  *handle = fake_allocate(sizeof **handle);
  (*handle)->context = fake_current_context();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  fake_synchronize(handle->context);
  free(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace,
                                  size_t workspaceSizeInBytes) {
  handle->has_workspace =
      (uintptr_t)workspace % WORKSPACE_ALIGNMENT == 0 &&
      fake_resolve(handle->context, workspace, workspaceSizeInBytes, "cuBLAS's workspace");
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  if ((mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != CUBLAS_DEFAULT_MATH)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "math mode %d is not modelled", (int)mode);
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE   ? "an invalid value was passed"
         : status == CUBLAS_STATUS_NOT_SUPPORTED ? "the request is not supported"
                                                 : "the call could not run";
}
