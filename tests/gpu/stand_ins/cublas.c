/* Stands in for cuBLASLt. The arguments go unchanged to the host's column-major BLAS, so their
 * meaning does not rest on our own reading of them.
 *
 * It also refuses what would be legal but would break a promise of the runtime: a product with no
 * algorithm, which would ask the heuristics in every step, and heuristics that may choose to add
 * partial sums in the result's type. */
#include <cblas.h>
#include <cublasLt.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/host/elements.h"
#include "tests/gpu/stand_ins/fake_gpu.h"

enum { WORKSPACE_ALIGNMENT = 256, DEFAULT_ALIGNMENT = 256, TF32_DROPPED_BITS = 13 };
enum { A, B, C, D, MATRICES };

struct cublasLtContext {
  CUcontext context;
};

/* As it is stored, column by column. */
typedef struct matrix {
  cudaDataType type;
  int32_t batch;
  int64_t rows, columns, leading, batch_stride;
  char *data;
} matrix;

typedef struct operation {
  cublasComputeType_t arithmetic;
  int32_t transpose_a, transpose_b;
  uint32_t epilogue;
  const void *bias;
} operation;

typedef struct wish_list {
  uint64_t workspace_bytes;
  uint32_t reductions, alignments[MATRICES];
} wish_list;

/* What the heuristics give: a kernel for one shape, which makes use of all that it was promised. */
typedef struct algorithm {
  uint64_t workspace_bytes;
  uint32_t alignments[MATRICES], bias_alignment, epilogue;
  int64_t m, n, k;
} algorithm;
_Static_assert(sizeof(algorithm) <= sizeof(cublasLtMatmulAlgo_t), "it travels inside one");

typedef struct product {
  fake_work work;
  operation op;
  matrix a, b, c, bias;
  float alpha, beta;
} product;

static int64_t element_bytes(const matrix *m) { return m->type == CUDA_R_16BF ? 2 : 4; }
static int64_t inner_size(const operation *op, const matrix *a) {
  return op->transpose_a ? a->rows : a->columns;
}

static void *element(const matrix *m, int batch, int64_t row, int64_t column) {
  return m->data + (batch * m->batch_stride + column * m->leading + row) * element_bytes(m);
}

/* A dense copy as floats. */
static float *widen(const matrix *m, int batch, bool to_tf32) {
  float *dense = fake_allocate((size_t)(m->rows * m->columns) * sizeof *dense), *next = dense;
  for (int64_t column = 0; column < m->columns; column++) {
    for (int64_t row = 0; row < m->rows; row++) {
      const void *at = element(m, batch, row, column);
      uint32_t bits =
          m->type == CUDA_R_16BF ? (uint32_t)*(const uint16_t *)at << 16 : *(const uint32_t *)at;
      bits &= to_tf32 ? ~0U << TF32_DROPPED_BITS : ~0U;
      memcpy(next++, &bits, sizeof bits);
    }
  }
  return dense;
}

static void multiply(const product *job, const float *a, int64_t lda, const float *b, int64_t ldb,
                     float *c, int64_t ldc) {
  cblas_sgemm(CblasColMajor, job->op.transpose_a ? CblasTrans : CblasNoTrans,
              job->op.transpose_b ? CblasTrans : CblasNoTrans, (int)job->c.rows,
              (int)job->c.columns, (int)inner_size(&job->op, &job->a), job->alpha, a, (int)lda, b,
              (int)ldb, job->beta, c, (int)ldc);
}

static void multiply_copies(const product *job, int batch) {
  bool is_tf32 = job->op.arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32;
  float *a = widen(&job->a, batch, is_tf32), *b = widen(&job->b, batch, is_tf32);
  float *c = widen(&job->c, batch, false);
  float *bias = job->bias.data ? widen(&job->bias, 0, false) : NULL;
  multiply(job, a, job->a.rows, b, job->b.rows, c, job->c.rows);
  const float *next = c;
  for (int64_t column = 0; column < job->c.columns; column++) {
    for (int64_t row = 0; row < job->c.rows; row++, next++) {
      void *at = element(&job->c, batch, row, column);
      float value = bias ? *next + bias[row] : *next;
      if (job->c.type == CUDA_R_16BF)
        *(uint16_t *)at = ap_float_to_bf16(value);
      else
        *(float *)at = value;
    }
  }
  free(a);
  free(b);
  free(c);
  free(bias);
}

static CUresult run_product(fake_work *work) {
  const product *job = (product *)work;
  for (int i = 0; i < job->c.batch; i++) {
    if (job->a.type == CUDA_R_16BF || job->op.arithmetic != CUBLAS_COMPUTE_32F || job->bias.data)
      multiply_copies(job, i);
    else
      multiply(job, element(&job->a, i, 0, 0), job->a.leading, element(&job->b, i, 0, 0),
               job->b.leading, element(&job->c, i, 0, 0), job->c.leading);
  }
  return CUDA_SUCCESS;
}

static bool is_well_formed(const operation *op, const matrix *const m[MATRICES]) {
  for (int i = 0; i < MATRICES; i++)
    if (m[i]->rows < 1 || m[i]->columns < 1 || m[i]->leading < m[i]->rows || m[i]->batch < 1 ||
        m[i]->batch_stride < 0 || m[i]->batch != m[D]->batch)
      return fake_refuse(false, "cuBLASLt's %c is empty, or has a wrong stride or batch", 'A' + i);
  if (m[D]->batch > 1 && m[D]->batch_stride == 0)
    return fake_refuse(false, "the results of a product overlap");
  const matrix *a = m[A], *b = m[B];
  return ((op->transpose_a ? a->columns : a->rows) == m[D]->rows &&
          (op->transpose_b ? b->rows : b->columns) == m[D]->columns &&
          (op->transpose_b ? b->columns : b->rows) == inner_size(op, a)) ||
         fake_refuse(false, "the matrices of a product do not fit each other");
}

static bool is_modelled(const operation *op, const matrix *const m[MATRICES]) {
  bool is_bf16 = m[A]->type == CUDA_R_16BF;
  return (m[B]->type == m[A]->type && (is_bf16 || m[A]->type == CUDA_R_32F) && m[C] == m[D] &&
          (m[D]->type == m[A]->type || m[D]->type == CUDA_R_32F) &&
          (op->arithmetic == CUBLAS_COMPUTE_32F ||
           (op->arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32 && !is_bf16)) &&
          (op->epilogue == CUBLASLT_EPILOGUE_DEFAULT || op->epilogue == CUBLASLT_EPILOGUE_BIAS)) ||
         fake_refuse(false, "a product has types or an epilogue that are not modelled");
}

static bool has_algorithm(const operation *op, const matrix *const m[MATRICES]) {
  long longest = fake_setting("FAKE_CUBLAS_LONGEST", INT32_MAX);
  for (int i = 0; i < MATRICES; i++)
    if (m[i]->rows > longest || m[i]->columns > longest || m[i]->batch > longest ||
        m[i]->leading > INT32_MAX)
      return false;
  return op->epilogue == CUBLASLT_EPILOGUE_DEFAULT || !fake_setting("FAKE_CUBLAS_LACKS_BIAS", 0);
}

static uint32_t alignment_of(const void *pointer) {
  return 1U << __builtin_ctzll((uintptr_t)pointer | DEFAULT_ALIGNMENT);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
  const operation *op = (operation *)operationDesc;
  const wish_list *wishes = (wish_list *)preference;
  const matrix *const m[] = {(matrix *)Adesc, (matrix *)Bdesc, (matrix *)Cdesc, (matrix *)Ddesc};
  *returnAlgoCount = 0;
  if (lightHandle->context != fake_current_context())
    return fake_refuse(CUBLAS_STATUS_EXECUTION_FAILED, "a cuBLASLt handle is used on another GPU");
  if (wishes->reductions & ~(uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
    return fake_refuse(CUBLAS_STATUS_INVALID_VALUE, "a product may add its parts in bf16");
  if (requestedAlgoCount < 1 || !is_well_formed(op, m) || !is_modelled(op, m))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (!has_algorithm(op, m))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  algorithm chosen = {.workspace_bytes = wishes->workspace_bytes,
                      .bias_alignment = alignment_of(op->bias),
                      .epilogue = op->epilogue,
                      .m = m[D]->rows,
                      .n = m[D]->columns,
                      .k = inner_size(op, m[A])};
  memcpy(chosen.alignments, wishes->alignments, sizeof chosen.alignments);
  heuristicResultsArray[0] =
      (cublasLtMatmulHeuristicResult_t){.workspaceSize = wishes->workspace_bytes};
  memcpy(&heuristicResultsArray[0].algo, &chosen, sizeof chosen);
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

static bool locate(CUcontext context, const void *pointer, uint32_t alignment, const char *name,
                   matrix *m) {
  if (alignment_of(pointer) < alignment || alignment_of(pointer) < element_bytes(m))
    return fake_refuse(false, "%s is less aligned than its algorithm was promised", name);
  int64_t elements = (m->batch - 1) * m->batch_stride + (m->columns - 1) * m->leading + m->rows;
  m->data = fake_resolve(context, pointer, (size_t)(elements * element_bytes(m)), name);
  return m->data != NULL;
}

static bool has_workspace(CUcontext context, const algorithm *chosen, void *workspace,
                          size_t bytes) {
  if (bytes < chosen->workspace_bytes || (uintptr_t)workspace % WORKSPACE_ALIGNMENT != 0)
    return fake_refuse(false, "cuBLASLt's workspace is too small, or misaligned");
  return bytes == 0 || fake_resolve(context, workspace, bytes, "cuBLASLt's workspace");
}

/* The real library also has a kernel of its own for a beta of 0. */
static uint64_t kernel_of(const product *job, const algorithm *chosen) {
  const int64_t traits[] = {chosen->m,        chosen->n,           chosen->k,
                            chosen->epilogue, job->op.transpose_a, job->op.transpose_b,
                            job->a.type,      job->c.type,         job->beta == 0};
  uint64_t key = 0;
  for (size_t i = 0; i < sizeof traits / sizeof *traits; i++)
    key = key * 1000003 + (uint64_t)traits[i];
  return key;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t Adesc,
                              const void *b, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *c, cublasLtMatrixLayout_t Cdesc, void *d,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  const matrix *const m[] = {(matrix *)Adesc, (matrix *)Bdesc, (matrix *)Cdesc, (matrix *)Ddesc};
  CUcontext context = lightHandle->context;
  product job = {.work = {.run = run_product},
                 .op = *(operation *)computeDesc,
                 .a = *m[A],
                 .b = *m[B],
                 .c = *m[D],
                 .bias = {.type = m[D]->type,
                          .batch = 1,
                          .rows = m[D]->rows,
                          .columns = 1,
                          .leading = m[D]->rows},
                 .alpha = *(const float *)alpha,
                 .beta = *(const float *)beta};
  if (context != fake_current_context())
    return fake_refuse(CUBLAS_STATUS_EXECUTION_FAILED, "a cuBLASLt handle is used on another GPU");
  if (!algo || c != d)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "a product has no algorithm, or C is not D");
  algorithm chosen;
  memcpy(&chosen, algo, sizeof chosen);
  if (!is_well_formed(&job.op, m) || !is_modelled(&job.op, m))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (chosen.m != job.c.rows || chosen.n != job.c.columns ||
      chosen.k != inner_size(&job.op, &job.a) || chosen.epilogue != job.op.epilogue)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "an algorithm is used for another product");
  if (!has_workspace(context, &chosen, workspace, workspaceSizeInBytes) ||
      !locate(context, a, chosen.alignments[A], "cuBLASLt's A", &job.a) ||
      !locate(context, b, chosen.alignments[B], "cuBLASLt's B", &job.b) ||
      !locate(context, c, chosen.alignments[C], "cuBLASLt's C", &job.c) ||
      !locate(context, d, chosen.alignments[D], "cuBLASLt's D", &job.c) ||
      (job.op.epilogue == CUBLASLT_EPILOGUE_BIAS &&
       !locate(context, job.op.bias, chosen.bias_alignment, "cuBLASLt's bias", &job.bias)))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (fake_load_kernel(context, kernel_of(&job, &chosen)) != CUDA_SUCCESS)
    return CUBLAS_STATUS_EXECUTION_FAILED;
  fake_work *work = memcpy(fake_allocate(sizeof job), &job, sizeof job);
  return fake_enqueue(context, stream, work) == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS
                                                             : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
  if (!fake_current_context())
    return fake_refuse(CUBLAS_STATUS_NOT_INITIALIZED, "cublasLtCreate: the thread has no context");
  openblas_set_num_threads(1); /* each rank's thread does its own GPU's work */
  *lightHandle = fake_allocate(sizeof **lightHandle);
  (*lightHandle)->context = fake_current_context();
  return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t destroy(void *object) {
  free(object);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  fake_synchronize(lightHandle->context);
  return destroy(lightHandle);
}

#define NEW(type, ...) memcpy(fake_allocate(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  *matLayout = NEW(matrix, type, 1, (int64_t)rows, (int64_t)cols, .leading = ld);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  if (scaleType != CUDA_R_32F)
    return fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "alpha and beta are not f32");
  *matmulDesc = NEW(operation, computeType, .epilogue = CUBLASLT_EPILOGUE_DEFAULT);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
  *pref = NEW(wish_list, 0, CUBLASLT_REDUCTION_SCHEME_MASK,
              {DEFAULT_ALIGNMENT, DEFAULT_ALIGNMENT, DEFAULT_ALIGNMENT, DEFAULT_ALIGNMENT});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy(matLayout);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy(pref);
}

static cublasStatus_t set(void *field, size_t bytes, const void *given, size_t given_bytes) {
  if (given_bytes != bytes)
    return fake_refuse(CUBLAS_STATUS_INVALID_VALUE, "an attribute has the wrong size");
  memcpy(field, given, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

#define TAKES(name, field)                                                                         \
  if (attr == CUBLASLT_##name)                                                                     \
  return set((void *)&(field), sizeof(field), buf, sizeInBytes)
#define NOT_MODELLED fake_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "attribute %d is not modelled", attr)

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void *buf, size_t sizeInBytes) {
  matrix *m = (matrix *)matLayout;
  TAKES(MATRIX_LAYOUT_BATCH_COUNT, m->batch);
  TAKES(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, m->batch_stride);
  return NOT_MODELLED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
  operation *op = (operation *)matmulDesc;
  TAKES(MATMUL_DESC_TRANSA, op->transpose_a);
  TAKES(MATMUL_DESC_TRANSB, op->transpose_b);
  TAKES(MATMUL_DESC_EPILOGUE, op->epilogue);
  TAKES(MATMUL_DESC_BIAS_POINTER, op->bias);
  return NOT_MODELLED;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes) {
  wish_list *wishes = (wish_list *)pref;
  TAKES(MATMUL_PREF_MAX_WORKSPACE_BYTES, wishes->workspace_bytes);
  TAKES(MATMUL_PREF_REDUCTION_SCHEME_MASK, wishes->reductions);
  TAKES(MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, wishes->alignments[A]);
  TAKES(MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, wishes->alignments[B]);
  TAKES(MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, wishes->alignments[C]);
  TAKES(MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, wishes->alignments[D]);
  return NOT_MODELLED;
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE   ? "an invalid value was passed"
         : status == CUBLAS_STATUS_NOT_SUPPORTED ? "the request is not supported"
                                                 : "the call could not run";
}
