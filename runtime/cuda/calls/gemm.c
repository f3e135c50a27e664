/* The rows for "matmul" and "matmul_ragged". A product is prepared by going through its gemms
 * without running them, and finding a way to do each shape and alignment that occurs. */
#include <string.h>

#include "base/checked.h"
#include "base/map.h"
#include "runtime/cuda/calls/cublas.h"
#include "runtime/cuda/device.h"
#include "runtime/device/ragged_product.h"

/* Kernels may give a dim of their grid to a dim of the gemm, so longer ones may find no algorithm.
 */
enum { GRID_LIMIT = UINT16_MAX };

typedef enum method { WHOLE, BIAS_FIRST, HALVE_M, HALVE_N, HALVE_K, HALVE_BATCH } method;

/* All in which the gemms of one product differ, but for `accumulate`. */
typedef struct variant {
  int64_t m, n, k, batch;
  uint32_t alignments[4]; /* 0 for no bias */
} variant;

typedef struct way {
  variant variant;
  method method;
  ap_algorithm algorithm; /* for WHOLE */
} way;

typedef struct prepared_product {
  ap_product product;
  bool allow_tf32;
  ap_arena *arena; /* while it is being prepared */
  AP_VEC(way) ways;
} prepared_product;

void ap_cuda_close_blas(ap_device *base) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const ap_cuda_blas *blas = device->handles.blas;
  if (!blas)
    return;
  blas->cublas.cublasLtDestroy(blas->handle);
  base->table->deallocate(base, blas->workspaces, AP_NUM_STREAMS * blas->workspace_bytes);
  device->handles.blas = NULL;
}

static ap_status open_blas(ap_cuda_device *device, ap_error *err) {
  AP_TRY(ap_cuda_activate(device, err));
  if (device->handles.blas)
    return AP_OK;
  ap_cuda_blas *blas;
  AP_TRY_NEW(&device->arena, blas, 1, err);
  AP_TRY(ap_cublas_load(err, &blas->cublas));
  AP_TRY(AP_CUBLAS_CALL(&blas->cublas, err, cublasLtCreate, &blas->handle));
  device->handles.blas = blas;
  blas->workspace_bytes = device->gpu->capability >= 90 ? 32 << 20 : 4 << 20; /* NVIDIA's advice */
  ap_status status = device->base.table->allocate(
      &device->base, AP_NUM_STREAMS * blas->workspace_bytes, err, &blas->workspaces);
  if (status == AP_OK)
    return AP_OK;
  ap_cuda_close_blas(&device->base);
  ap_error_prefix(err, "cuBLASLt's workspace");
  return status;
}

static variant variant_of(const ap_gemm *g) {
  return (variant){g->m,
                   g->n,
                   g->k,
                   g->batch,
                   {ap_alignment_of(g->a), ap_alignment_of(g->b), ap_alignment_of(g->result),
                    g->bias ? ap_alignment_of(g->bias) : 0}};
}

static const way *find_way(const prepared_product *p, const ap_gemm *gemm) {
  variant wanted = variant_of(gemm);
  for (int64_t i = 0; i < p->ways.count; i++)
    if (memcmp(&p->ways.items[i].variant, &wanted, sizeof wanted) == 0)
      return &p->ways.items[i];
  return NULL;
}

/* Halves the longest dim if it is longer than `limit`. */
static method halve_above(const ap_gemm *g, int64_t limit) {
  int64_t longest = ap_max(ap_max(g->m, g->n), ap_max(g->k, g->batch));
  return longest <= limit      ? WHOLE
         : longest == g->batch ? HALVE_BATCH
         : longest == g->m     ? HALVE_M
         : longest == g->n     ? HALVE_N
                               : HALVE_K;
}

/* cuBLASLt's sizes are 64-bit, but its kernels' are not. Rows that far apart go one at a time. */
static method fit_32_bits(const ap_gemm *g) {
  if (g->a_row_stride > INT32_MAX && (g->transpose_a ? g->k : g->m) > 1)
    return g->transpose_a ? HALVE_K : HALVE_M;
  if (g->b_row_stride > INT32_MAX && (g->transpose_b ? g->n : g->k) > 1)
    return g->transpose_b ? HALVE_N : HALVE_K;
  return g->result_row_stride > INT32_MAX && g->m > 1 ? HALVE_M : halve_above(g, INT32_MAX);
}

static ap_status add_way(const ap_cuda_blas *blas, prepared_product *p, const ap_gemm *gemm,
                         ap_error *err) {
  AP_TRY_PUSH(p->arena, &p->ways, err,
              (way){.variant = variant_of(gemm), .method = fit_32_bits(gemm)});
  way *added = &p->ways.items[p->ways.count - 1];
  if (added->method != WHOLE)
    return AP_OK;
  ap_status status = ap_algorithm_choose(blas, gemm, p->allow_tf32, &added->algorithm, err);
  if (status != AP_UNAVAILABLE)
    return status;
  added->method = halve_above(gemm, GRID_LIMIT);
  if (added->method == WHOLE && gemm->bias)
    added->method = BIAS_FIRST;
  return added->method == WHOLE ? status : AP_OK;
}

/* Returns the second half, which starts as aligned as the first unless the dim is short. */
static ap_gemm halve(ap_gemm *g, method how) {
  ap_gemm rest = *g;
  int64_t *const firsts[] = {&g->m, &g->n, &g->k, &g->batch};
  int64_t *const rests[] = {&rest.m, &rest.n, &rest.k, &rest.batch};
  const int64_t a_steps[] = {g->transpose_a ? 1 : g->a_row_stride, 0,
                             g->transpose_a ? g->a_row_stride : 1, g->a_batch_stride};
  const int64_t b_steps[] = {0, g->transpose_b ? g->b_row_stride : 1,
                             g->transpose_b ? 1 : g->b_row_stride, g->b_batch_stride};
  const int64_t result_steps[] = {g->result_row_stride, 1, 0, g->result_batch_stride};
  int dim = (int)how - HALVE_M;
  int64_t half = *firsts[dim] / 2;
  half = half > AP_BUFFER_ALIGNMENT ? ap_round_up(half, AP_BUFFER_ALIGNMENT) : half;
  *firsts[dim] = half;
  *rests[dim] -= half;
  int64_t bytes = half * ap_dtype_bytes(g->dtype);
  int64_t result_bytes = half * ap_dtype_bytes(g->result_dtype);
  rest.a = (const char *)g->a + a_steps[dim] * bytes;
  rest.b = (const char *)g->b + b_steps[dim] * bytes;
  rest.result = (char *)g->result + result_steps[dim] * result_bytes;
  if (g->bias && how == HALVE_N)
    rest.bias = (const char *)g->bias + result_bytes;
  if (how == HALVE_K) {
    rest.accumulate = true;
    rest.bias = NULL;
  }
  return rest;
}

static ap_status spread_bias(ap_device *device, ap_stream stream, const ap_gemm *g, ap_error *err) {
  ap_copy copy = {.dtype = g->result_dtype,
                  .reduces = g->accumulate,
                  .reduction = AP_SUM,
                  .rank = 3,
                  .extents = {g->batch, g->m, g->n},
                  .source_strides = {0, 0, 1},
                  .target_strides = {g->result_batch_stride, g->result_row_stride, 1},
                  .source = g->bias,
                  .target = g->result};
  return device->table->copy(device, stream, &copy, err);
}

/* Runs a gemm or, while the product is being prepared, only sees that it has a way. */
static ap_status multiply(ap_device *base, ap_stream stream, void *context, const ap_gemm *gemm,
                          ap_error *err) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const ap_cuda_blas *blas = device->handles.blas;
  prepared_product *p = context;
  if (p->arena && !find_way(p, gemm))
    AP_TRY(add_way(blas, p, gemm, err));
  const way *found = find_way(p, gemm);
  if (!found)
    return ap_fail(err, AP_INVALID, "a product's tensors are not aligned to %d bytes",
                   AP_BUFFER_ALIGNMENT);
  ap_gemm part = *gemm;
  if (found->method == BIAS_FIRST) {
    AP_TRY(p->arena ? AP_OK : spread_bias(base, stream, gemm, err));
    part.bias = NULL;
    part.accumulate = true;
    return multiply(base, stream, p, &part, err);
  }
  if (found->method != WHOLE) {
    ap_gemm rest = halve(&part, found->method);
    AP_TRY(multiply(base, stream, p, &part, err));
    return multiply(base, stream, p, &rest, err);
  }
  if (p->arena)
    return AP_OK;
  AP_TRY(ap_cuda_admit(device, stream, err));
  return ap_algorithm_run(blas, &found->algorithm, gemm,
                          blas->workspaces + stream * blas->workspace_bytes,
                          device->streams[stream].handle, err);
}

static void release(ap_device *device, void *prepared) {
  prepared_product *p = prepared;
  for (int64_t i = 0; i < p->ways.count; i++)
    ap_algorithm_release(((ap_cuda_device *)device)->handles.blas, &p->ways.items[i].algorithm);
}

static ap_status run(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                     int64_t micro_batch, ap_error *err) {
  prepared_product *p = prepared;
  return ap_run_product(device, stream, &p->product, data, micro_batch, multiply, p, err);
}

static ap_status prepare(ap_device *device, const ap_library_call *call, ap_arena *arena,
                         ap_error *err, void **out_prepared) {
  prepared_product *p;
  AP_TRY_NEW(arena, p, 1, err);
  AP_TRY(ap_product_of(call, err, &p->product));
  *out_prepared = p;
  if (p->product.zeroed_bytes > 0)
    return AP_OK;
  AP_TRY(open_blas((ap_cuda_device *)device, err));
  p->allow_tf32 = call->switches.tf32;
  p->arena = arena;
  /* Any address that is aligned like the tensors will do, since nothing reads it. */
  void *anywhere = ((ap_cuda_device *)device)->handles.blas->workspaces;
  void *const data[AP_PRODUCT_TENSORS] = {anywhere, anywhere, anywhere, anywhere};
  ap_status status = run(device, AP_STREAM_COMPUTE, p, data, 0, err);
  p->arena = NULL;
  if (status != AP_OK)
    release(device, p);
  return status;
}

const ap_library ap_cuda_matmul = {
    .name = AP_MATMUL, .prepare = prepare, .run = run, .release = release};

typedef struct prepared_ragged {
  ap_ragged_product product;
  bool allow_tf32;
  ap_arena *arena;
  ap_map kernels; /* those that it has run */
  const ap_ragged_work *work;
} prepared_ragged;

/* cuBLASLt loads a kernel at its first use, which would hang behind a collective in flight. */
static ap_status drain_if_new(prepared_ragged *ragged, const way *chosen, ap_error *err) {
  struct {
    cublasLtMatmulAlgo_t algorithm;
    uint32_t alignments[4];
  } key = {.algorithm = chosen->algorithm.choice.algo};
  memcpy(key.alignments, chosen->variant.alignments, sizeof key.alignments);
  bool is_new;
  if (!ap_map_insert(&ragged->kernels, ragged->arena, &key, sizeof key, 0, &is_new))
    return ap_out_of_memory(err);
  return is_new ? ragged->work->drain(ragged->work->context, err) : AP_OK;
}

/* An algorithm holds for one shape, which only the counts tell. cuBLASLt caches its choices. */
static ap_status choose_and_multiply(ap_device *device, ap_stream stream, void *context,
                                     const ap_gemm *gemm, ap_error *err) {
  ap_arena arena = {0};
  prepared_product p = {.allow_tf32 = ((prepared_ragged *)context)->allow_tf32, .arena = &arena};
  ap_status status = multiply(device, stream, &p, gemm, err);
  for (int64_t i = 0; status == AP_OK && i < p.ways.count; i++)
    status = drain_if_new(context, &p.ways.items[i], err);
  p.arena = NULL;
  if (status == AP_OK)
    status = multiply(device, stream, &p, gemm, err);
  release(device, &p);
  ap_arena_release(&arena);
  return status;
}

static ap_status run_ragged(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                            const ap_ragged_work *work, ap_error *err) {
  prepared_ragged *p = prepared;
  p->work = work;
  AP_TRY(ap_cuda_activate((ap_cuda_device *)device, err));
  return ap_run_ragged_product(device, stream, &p->product, data, work->rows, choose_and_multiply,
                               p, err);
}

static ap_status prepare_ragged(ap_device *device, const ap_library_call *call, ap_arena *arena,
                                ap_error *err, void **out_prepared) {
  prepared_ragged p = {
      .product = ap_ragged_product_of(call), .allow_tf32 = call->switches.tf32, .arena = arena};
  *out_prepared = ap_arena_copy(arena, &p, 1, sizeof p);
  return *out_prepared ? open_blas((ap_cuda_device *)device, err) : ap_out_of_memory(err);
}

const ap_library ap_cuda_ragged_matmul = {
    .name = AP_RAGGED_MATMUL, .prepare = prepare_ragged, .run_ragged = run_ragged};
