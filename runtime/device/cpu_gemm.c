#include "runtime/device/cpu_gemm.h"

#include <dnnl.h>
#include <limits.h>

#include "base/checked.h"
#include "runtime/device/onednn.h"
#include "runtime/host/elements.h"

enum { SHARE_MULTIPLE = 16 };

static __typeof__(dnnl_sgemm) *_Atomic sgemm;

ap_status ap_cpu_gemm_prepare(const ap_gemm *g, ap_error *err) {
  if ((g->m | g->n | g->k | g->a_row_stride | g->b_row_stride | g->result_row_stride) > INT_MAX)
    return ap_fail(err, AP_INVALID, "a side of a matrix is over BLAS's limit of 2^31 - 1");
  AP_TRY(ap_onednn_load(err));
  sgemm = (__typeof__(dnnl_sgemm) *)ap_onednn_find("dnnl_sgemm");
  return AP_OK;
}

/* The product of these rows, columns and summed indices of one member of the batch. */
static ap_gemm part_of(const ap_gemm *g, int64_t member, ap_range m, ap_range n, ap_range k) {
  int64_t item = ap_dtype_bytes(g->dtype);
  int64_t a = g->transpose_a ? k.offset * g->a_row_stride + m.offset
                             : m.offset * g->a_row_stride + k.offset;
  int64_t b = g->transpose_b ? n.offset * g->b_row_stride + k.offset
                             : k.offset * g->b_row_stride + n.offset;
  int64_t result = m.offset * g->result_row_stride + n.offset;
  ap_gemm part = *g;
  part.m = m.extent;
  part.n = n.extent;
  part.k = k.extent;
  part.batch = 1;
  part.a = (const char *)g->a + (a + member * g->a_batch_stride) * item;
  part.b = (const char *)g->b + (b + member * g->b_batch_stride) * item;
  part.result = (char *)g->result +
                (result + member * g->result_batch_stride) * ap_dtype_bytes(g->result_dtype);
  part.bias = g->bias ? (const char *)g->bias + n.offset * ap_dtype_bytes(g->result_dtype) : NULL;
  return part;
}

static bool multiply_f32(const ap_gemm *g) {
  return sgemm(g->transpose_a ? 'T' : 'N', g->transpose_b ? 'T' : 'N', g->m, g->n, g->k, 1, g->a,
               g->a_row_stride, g->b, g->b_row_stride, g->accumulate ? 1 : 0, g->result,
               g->result_row_stride) == dnnl_success;
}

static void widen(const uint16_t *matrix, int64_t row_stride, bool transposed, int64_t rows,
                  int64_t columns, float *tile) {
  for (int64_t row = 0; row < (transposed ? columns : rows); row++)
    ap_floats_load(AP_BF16, matrix + row * row_stride, tile + row * AP_GEMM_TILE,
                   transposed ? rows : columns);
}

static ap_range tile_at(int64_t offset, int64_t size) {
  return (ap_range){offset, ap_min(AP_GEMM_TILE, size - offset)};
}

/* For a result that fits one tile, which stays in f32 until its sums are complete. */
static bool multiply_bf16_tile(const ap_gemm *g, float *workspace) {
  const int64_t area = (int64_t)AP_GEMM_TILE * AP_GEMM_TILE;
  float *a = workspace, *b = a + area, *sums = b + area;
  bool rounds = g->result_dtype == AP_BF16;
  if (rounds && g->accumulate)
    widen(g->result, g->result_row_stride, false, g->m, g->n, sums);
  for (int64_t k = 0; k < g->k; k += AP_GEMM_TILE) {
    ap_gemm part = part_of(g, 0, (ap_range){0, g->m}, (ap_range){0, g->n}, tile_at(k, g->k));
    widen(part.a, part.a_row_stride, part.transpose_a, part.m, part.k, a);
    widen(part.b, part.b_row_stride, part.transpose_b, part.k, part.n, b);
    part.a = a;
    part.b = b;
    part.a_row_stride = part.b_row_stride = AP_GEMM_TILE;
    if (rounds) {
      part.result = sums;
      part.result_row_stride = AP_GEMM_TILE;
    }
    part.accumulate |= k > 0;
    if (!multiply_f32(&part))
      return false;
  }
  if (g->bias) {
    float *bias = a;
    ap_floats_load(AP_BF16, g->bias, bias, g->n);
    for (int64_t row = 0; row < g->m; row++)
      for (int64_t column = 0; column < g->n; column++)
        sums[row * AP_GEMM_TILE + column] += bias[column];
  }
  for (int64_t row = 0; rounds && row < g->m; row++)
    ap_floats_store(AP_BF16, sums + row * AP_GEMM_TILE,
                    (uint16_t *)g->result + row * g->result_row_stride, g->n);
  return true;
}

static bool multiply_one(const ap_gemm *g, float *workspace) {
  if (g->dtype == AP_F32)
    return multiply_f32(g);
  for (int64_t m = 0; m < g->m; m += AP_GEMM_TILE)
    for (int64_t n = 0; n < g->n; n += AP_GEMM_TILE) {
      ap_gemm part = part_of(g, 0, tile_at(m, g->m), tile_at(n, g->n), (ap_range){0, g->k});
      if (!multiply_bf16_tile(&part, workspace))
        return false;
    }
  return true;
}

static ap_range share_of(int64_t size, int64_t parts, int64_t index) {
  ap_range units = ap_cut_range(ap_ceil_div(size, SHARE_MULTIPLE), parts, index);
  int64_t offset = ap_min(units.offset * SHARE_MULTIPLE, size);
  return (ap_range){offset, ap_min(units.extent * SHARE_MULTIPLE, size - offset)};
}

/* Workers share the batch as far as it divides, and then a grid over the result. The squarest grid
 * has them pack the least of the operands. */
bool ap_cpu_gemm_run(const ap_gemm *g, int64_t worker, int64_t workers, void *workspace) {
  int64_t teams = g->batch >= 8 * workers ? workers : ap_gcd(g->batch, workers);
  int64_t team_size = ap_max(workers / teams, 1), row_parts = 1;
  for (int64_t parts = 2; parts <= team_size; parts++)
    if (team_size % parts == 0 &&
        g->m / parts + g->n * parts / team_size <= g->m / row_parts + g->n * row_parts / team_size)
      row_parts = parts;
  ap_range members = ap_cut_range(g->batch, teams, worker / team_size);
  ap_range m = share_of(g->m, row_parts, worker % team_size % row_parts);
  ap_range n = share_of(g->n, team_size / row_parts, worker % team_size / row_parts);
  if (m.extent == 0 || n.extent == 0)
    return true;

  ap_onednn_caller caller = ap_onednn_enter();
  bool ran = true;
  for (int64_t i = 0; ran && i < members.extent; i++) {
    ap_gemm part = part_of(g, members.offset + i, m, n, (ap_range){0, g->k});
    ran = multiply_one(&part, workspace);
  }
  ap_onednn_leave(&caller);
  return ran;
}
