/* One gemm through cuBLASLt.
 *
 * cuBLASLt is column-major, and a row-major matrix read that way is its transpose. So it is asked
 * for result^T = b^T a^T: the operands swap places and keep their transpose flags. A bias, which it
 * adds to each column, then lies along the result's rows. */
#include "runtime/cuda/calls/cublas.h"

#include <inttypes.h>
#include <stddef.h>

#define CUBLAS_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_cublas, name)},

ap_status ap_cublas_load(ap_error *err, ap_cublas *out_cublas) {
  static const ap_symbol symbols[] = {AP_CUBLAS_FUNCTIONS(CUBLAS_SYMBOL)};
  void *library;
  AP_TRY(ap_open_library("cuBLASLt", "libcublasLt", CUBLAS_VER_MAJOR,
                         "set CUDA_HOME to the CUDA toolkit", err, &library));
  return ap_bind_symbols(library, "cuBLASLt", symbols, AP_COUNT(symbols), err, out_cublas);
}

ap_status ap_cublas_check(const ap_cublas *cublas, cublasStatus_t result, const char *call,
                          ap_error *err) {
  if (result == CUBLAS_STATUS_SUCCESS)
    return AP_OK;
  return ap_fail(err, result == CUBLAS_STATUS_ALLOC_FAILED ? AP_NO_MEMORY : AP_FAILED,
                 "%s failed: %s", call, cublas->cublasLtGetStatusString(result));
}

/* Each expects `cublas` and `err` in scope. cuBLASLt checks the size of an attribute's type. */
#define CALL(function, ...) AP_CUBLAS_CALL(cublas, err, function, __VA_ARGS__)
#define SET(kind, owner, name, type, value)                                                        \
  CALL(cublasLt##kind##SetAttribute, owner, CUBLASLT_##name,                                       \
       (const void *)(__typeof__(type)[]){value}, sizeof(type))

/* As it is stored, row by row. */
typedef struct matrix {
  ap_dtype dtype;
  int64_t rows, columns, row_stride, batch_stride;
} matrix;

static matrix stored(bool is_transposed, matrix m) {
  return is_transposed ? (matrix){m.dtype, m.columns, m.rows, m.row_stride, m.batch_stride} : m;
}

static ap_status describe_matrix(const ap_cublas *cublas, matrix m, int64_t batch, ap_error *err,
                                 cublasLtMatrixLayout_t *out_layout) {
  /* The stride of a single row means nothing, yet cuBLASLt holds it to the row's length. */
  AP_TRY(CALL(cublasLtMatrixLayoutCreate, out_layout, m.dtype == AP_BF16 ? CUDA_R_16BF : CUDA_R_32F,
              (uint64_t)m.columns, (uint64_t)m.rows, m.rows == 1 ? m.columns : m.row_stride));
  if (batch == 1)
    return AP_OK;
  AP_TRY(SET(MatrixLayout, *out_layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)batch));
  return SET(MatrixLayout, *out_layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
             m.batch_stride);
}

static ap_status set_bias(const ap_cublas *cublas, const ap_algorithm *algorithm, const void *bias,
                          ap_error *err) {
  return SET(MatmulDesc, algorithm->operation, MATMUL_DESC_BIAS_POINTER, const void *, bias);
}

static ap_status describe(const ap_cublas *cublas, const ap_gemm *g, bool allow_tf32,
                          ap_algorithm *algorithm, ap_error *err) {
  matrix a = {g->dtype, g->m, g->k, g->a_row_stride, g->a_batch_stride};
  matrix b = {g->dtype, g->k, g->n, g->b_row_stride, g->b_batch_stride};
  matrix result = {g->result_dtype, g->m, g->n, g->result_row_stride, g->result_batch_stride};
  AP_TRY(describe_matrix(cublas, stored(g->transpose_a, a), g->batch, err, &algorithm->a));
  AP_TRY(describe_matrix(cublas, stored(g->transpose_b, b), g->batch, err, &algorithm->b));
  AP_TRY(describe_matrix(cublas, result, g->batch, err, &algorithm->result));
  AP_TRY(CALL(cublasLtMatmulDescCreate, &algorithm->operation,
              g->dtype == AP_F32 && allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
              CUDA_R_32F));
  AP_TRY(SET(MatmulDesc, algorithm->operation, MATMUL_DESC_TRANSA, int32_t,
             g->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N));
  AP_TRY(SET(MatmulDesc, algorithm->operation, MATMUL_DESC_TRANSB, int32_t,
             g->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (!g->bias)
    return AP_OK;
  AP_TRY(SET(MatmulDesc, algorithm->operation, MATMUL_DESC_EPILOGUE, uint32_t,
             CUBLASLT_EPILOGUE_BIAS));
  return set_bias(cublas, algorithm, g->bias, err); /* the heuristics look at its alignment */
}

static ap_status ask(const ap_cuda_blas *blas, const ap_gemm *g, cublasLtMatmulPreference_t wishes,
                     ap_algorithm *algorithm, ap_error *err) {
  const ap_cublas *cublas = &blas->cublas;
#define PREFER(name, type, value) SET(MatmulPreference, wishes, MATMUL_PREF_##name, type, value)
  AP_TRY(PREFER(MAX_WORKSPACE_BYTES, uint64_t, (uint64_t)blas->workspace_bytes));
  /* Where k is split, the other schemes add the parts in the result's type. */
  AP_TRY(PREFER(REDUCTION_SCHEME_MASK, uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  AP_TRY(PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, ap_alignment_of(g->b)));
  AP_TRY(PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, ap_alignment_of(g->a)));
  AP_TRY(PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, ap_alignment_of(g->result)));
  AP_TRY(PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, ap_alignment_of(g->result)));
  int count = 0;
  cublasStatus_t result = cublas->cublasLtMatmulAlgoGetHeuristic(
      blas->handle, algorithm->operation, algorithm->b, algorithm->a, algorithm->result,
      algorithm->result, wishes, 1, &algorithm->choice, &count);
  if (result != CUBLAS_STATUS_NOT_SUPPORTED)
    AP_TRY(ap_cublas_check(cublas, result, "cublasLtMatmulAlgoGetHeuristic", err));
  if (result == CUBLAS_STATUS_SUCCESS && count > 0 &&
      algorithm->choice.state == CUBLAS_STATUS_SUCCESS)
    return AP_OK;
  return ap_fail(err, AP_UNAVAILABLE,
                 "cuBLASLt has no algorithm for a %s product of %" PRId64 "x%" PRId64 " by %" PRId64
                 "x%" PRId64 " on this GPU",
                 ap_dtype_name(g->dtype), g->m, g->k, g->k, g->n);
}

ap_status ap_algorithm_choose(const ap_cuda_blas *blas, const ap_gemm *gemm, bool allow_tf32,
                              ap_algorithm *algorithm, ap_error *err) {
  const ap_cublas *cublas = &blas->cublas;
  cublasLtMatmulPreference_t wishes;
  AP_TRY(describe(cublas, gemm, allow_tf32, algorithm, err));
  AP_TRY(CALL(cublasLtMatmulPreferenceCreate, &wishes));
  ap_status status = ask(blas, gemm, wishes, algorithm, err);
  cublas->cublasLtMatmulPreferenceDestroy(wishes);
  return status;
}

ap_status ap_algorithm_run(const ap_cuda_blas *blas, const ap_algorithm *algorithm,
                           const ap_gemm *gemm, void *workspace, CUstream stream, ap_error *err) {
  const ap_cublas *cublas = &blas->cublas;
  const float alpha = 1, beta = gemm->accumulate ? 1 : 0;
  if (gemm->bias)
    AP_TRY(set_bias(cublas, algorithm, gemm->bias, err));
  return CALL(cublasLtMatmul, blas->handle, algorithm->operation, &alpha, gemm->b, algorithm->b,
              gemm->a, algorithm->a, &beta, gemm->result, algorithm->result, gemm->result,
              algorithm->result, &algorithm->choice.algo, workspace, (size_t)blas->workspace_bytes,
              stream);
}

void ap_algorithm_release(const ap_cuda_blas *blas, ap_algorithm *algorithm) {
  const cublasLtMatrixLayout_t layouts[] = {algorithm->a, algorithm->b, algorithm->result};
  for (int i = 0; i < AP_COUNT(layouts) && layouts[i]; i++)
    blas->cublas.cublasLtMatrixLayoutDestroy(layouts[i]);
  if (algorithm->operation)
    blas->cublas.cublasLtMatmulDescDestroy(algorithm->operation);
  *algorithm = (ap_algorithm){0};
}
