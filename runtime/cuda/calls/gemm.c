/* Matrix products through cuBLAS.
 *
 * cuBLAS is column-major, and a row-major matrix read that way is its transpose. So it is asked for
 * result^T = b^T a^T: the operands swap places and keep their transpose flags. */
#include <cublas_v2.h>
#include <inttypes.h>

#include "runtime/cuda/device.h"
#include "runtime/device/product.h"

#define AP_CUBLAS_FUNCTIONS(X)                                                                     \
  X(cublasCreate)                                                                                  \
  X(cublasDestroy)                                                                                 \
  X(cublasGemmStridedBatchedEx)                                                                    \
  X(cublasGetStatusString)                                                                         \
  X(cublasSetMathMode)                                                                             \
  X(cublasSetStream)                                                                               \
  X(cublasSetWorkspace)

#define CUBLAS_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_cublas, name)},

typedef struct ap_cuda_blas {
  AP_CUBLAS_FUNCTIONS(AP_FUNCTION_POINTER)
  cublasHandle_t handles[AP_NUM_STREAMS]; /* streams must not share a workspace */
  char *workspaces;
  bool is_open;
} ap_cublas;

typedef struct prepared_product {
  ap_product product;
  bool allow_tf32;
} prepared_product;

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
static int64_t workspace_bytes(const ap_gpu *gpu) {
  return gpu->capability >= 90 ? 32 << 20 : 4 << 20;
}

static ap_status open_handle(ap_cuda_device *device, ap_stream which, void *workspace,
                             ap_error *err) {
  ap_cublas *cublas = device->handles.blas;
  cublasHandle_t handle;
  AP_TRY(CALL(cublas, err, cublasCreate, &handle));
  cublas->handles[which] = handle;
  /* In this order, because setting the stream forgets the workspace. With a workspace of its own
   * and atomics off, as they are by default, a handle gives the same bits in every run. */
  AP_TRY(CALL(cublas, err, cublasSetStream, handle, device->streams[which].handle));
  AP_TRY(CALL(cublas, err, cublasSetWorkspace, handle, workspace,
              (size_t)workspace_bytes(device->gpu)));
  return CALL(cublas, err, cublasSetMathMode, handle,
              CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

/* The stride of a single row means nothing, yet cuBLAS holds it to the row's length. */
static int64_t leading_dim(int64_t rows, int64_t columns, bool transposed, int64_t row_stride) {
  int64_t stored_rows = transposed ? columns : rows, stored_columns = transposed ? rows : columns;
  return stored_rows == 1 ? stored_columns : row_stride;
}

static ap_status multiply(ap_device *base, ap_stream stream, void *context, const ap_gemm *gemm,
                          ap_error *err) {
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
  cublasComputeType_t arithmetic =
      gemm->dtype == AP_F32 && ((prepared_product *)context)->allow_tf32
          ? CUBLAS_COMPUTE_32F_FAST_TF32
          : CUBLAS_COMPUTE_32F;
  const float alpha = 1, beta = gemm->accumulate ? 1 : 0;
  AP_TRY(ap_cuda_admit(device, stream, err));
  return CALL(device->handles.blas, err, cublasGemmStridedBatchedEx,
              device->handles.blas->handles[stream], gemm->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
              gemm->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, (int)gemm->n, (int)gemm->m,
              (int)gemm->k, &alpha, gemm->b, type, (int)ldb, gemm->b_batch_stride, gemm->a, type,
              (int)lda, gemm->a_batch_stride, &beta, gemm->result,
              gemm->result_dtype == AP_BF16 ? CUDA_R_16BF : CUDA_R_32F, (int)ldc,
              gemm->result_batch_stride, (int)gemm->batch, arithmetic, CUBLAS_GEMM_DEFAULT);
}

static ap_status open_blas(ap_cuda_device *device, ap_error *err) {
  static const ap_symbol symbols[] = {AP_CUBLAS_FUNCTIONS(CUBLAS_SYMBOL)};
  void *library;
  if (device->handles.blas && device->handles.blas->is_open)
    return AP_OK;
  ap_cuda_close_blas(&device->base);
  AP_TRY(ap_open_library("cuBLAS", "libcublas", CUBLAS_VER_MAJOR,
                         "set CUDA_HOME to the CUDA toolkit", err, &library));
  AP_TRY_NEW(&device->arena, device->handles.blas, 1, err);
  ap_cublas *cublas = device->handles.blas;
  AP_TRY(ap_bind_symbols(library, "cuBLAS", symbols, AP_COUNT(symbols), err, cublas));
  int64_t bytes = workspace_bytes(device->gpu);
  AP_TRY(ap_cuda_allocate(&device->base, AP_NUM_STREAMS * bytes, err, &cublas->workspaces));
  for (int i = 0; i < AP_NUM_STREAMS; i++)
    AP_TRY(open_handle(device, (ap_stream)i, cublas->workspaces + i * bytes, err));
  cublas->is_open = true;
  return AP_OK;
}

void ap_cuda_close_blas(ap_device *base) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const ap_cublas *cublas = device->handles.blas;
  for (int i = 0; cublas && i < AP_NUM_STREAMS && cublas->handles[i]; i++)
    cublas->cublasDestroy(cublas->handles[i]);
  if (cublas)
    ap_cuda_deallocate(base, cublas->workspaces, AP_NUM_STREAMS * workspace_bytes(device->gpu));
  device->handles.blas = NULL;
}

static ap_status prepare(ap_device *base, const ap_library_call *call, ap_arena *arena,
                         ap_error *err, void **out_prepared) {
  prepared_product *p;
  AP_TRY(open_blas((ap_cuda_device *)base, err));
  AP_TRY_NEW(arena, p, 1, err);
  AP_TRY(ap_product_of(call, err, &p->product));
  p->allow_tf32 = call->allow_tf32;
  *out_prepared = p;
  return p->product.has_bias ? ap_fail(err, AP_UNAVAILABLE, "cuBLAS adds no bias to a product")
                             : AP_OK;
}

static ap_status run(ap_device *base, ap_stream stream, void *prepared, void *const *data,
                     int64_t micro_batch, ap_error *err) {
  return ap_run_product(base, stream, &((prepared_product *)prepared)->product, data, micro_batch,
                        multiply, prepared, err);
}

const ap_library ap_cuda_matmul = {.name = AP_MATMUL, .prepare = prepare, .run = run};
