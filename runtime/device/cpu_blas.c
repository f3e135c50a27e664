#include "runtime/device/cpu_blas.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/device/cpu_small_gemm.h"
#include "runtime/device/openblas.h"
#include "runtime/host/elements.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 }; /* from the CBLAS standard */
enum { FEWEST_BUFFERS = 50, SHARE_MULTIPLE = 16 };

/* A build for one thread may lack locks. Any other has two buffers for each thread it allows. */
static int64_t most_callers(void *library) {
  static const char label[] = "MAX_THREADS=";
  const char *(*configuration)(void);
  const char *threads = ap_openblas_find(library, "openblas_get_config", &configuration)
                            ? strstr(configuration(), label)
                            : NULL;
  return threads ? ap_max(2 * strtol(threads + strlen(label), NULL, 10), FEWEST_BUFFERS) : 1;
}

ap_status ap_blas_open(ap_blas *blas, int64_t cores, ap_error *err) {
  void *library;
  AP_TRY(ap_openblas_retain(err, &library));
  ap_openblas_find(library, "cblas_sgemm", &blas->sgemm);
  sem_init(&blas->callers, 0, (unsigned)ap_min(cores, most_callers(library)));
  return AP_OK;
}

void ap_blas_close(ap_blas *blas) {
  if (!blas->sgemm)
    return;
  sem_destroy(&blas->callers);
  ap_openblas_release();
}

bool ap_blas_accepts(const ap_gemm *g) {
  return (g->m | g->n | g->k | g->a_row_stride | g->b_row_stride | g->result_row_stride) <= INT_MAX;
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

static void multiply_f32(const ap_blas *blas, const ap_gemm *g) {
  if (ap_small_gemm(g))
    return;
  int threads = ap_openblas_limit_own_threads(1);
  blas->sgemm(ROW_MAJOR, g->transpose_a ? TRANSPOSED : AS_IS, g->transpose_b ? TRANSPOSED : AS_IS,
              (int)g->m, (int)g->n, (int)g->k, 1, g->a, (int)g->a_row_stride, g->b,
              (int)g->b_row_stride, g->accumulate ? 1 : 0, g->result, (int)g->result_row_stride);
  ap_openblas_limit_own_threads(threads);
}

static void widen(const uint16_t *matrix, int64_t row_stride, bool transposed, int64_t rows,
                  int64_t columns, float *tile) {
  for (int64_t row = 0; row < (transposed ? columns : rows); row++)
    ap_floats_load(AP_BF16, matrix + row * row_stride, tile + row * AP_BLAS_TILE,
                   transposed ? rows : columns);
}

static ap_range tile_at(int64_t offset, int64_t size) {
  return (ap_range){offset, ap_min(AP_BLAS_TILE, size - offset)};
}

/* For a result that fits one tile, which stays in f32 until its sums are complete. */
static void multiply_bf16_tile(const ap_blas *blas, const ap_gemm *g, float *workspace) {
  const int64_t area = (int64_t)AP_BLAS_TILE * AP_BLAS_TILE;
  float *a = workspace, *b = a + area, *sums = b + area;
  bool rounds = g->result_dtype == AP_BF16;
  if (rounds && g->accumulate)
    widen(g->result, g->result_row_stride, false, g->m, g->n, sums);
  for (int64_t k = 0; k < g->k; k += AP_BLAS_TILE) {
    ap_gemm part = part_of(g, 0, (ap_range){0, g->m}, (ap_range){0, g->n}, tile_at(k, g->k));
    widen(part.a, part.a_row_stride, part.transpose_a, part.m, part.k, a);
    widen(part.b, part.b_row_stride, part.transpose_b, part.k, part.n, b);
    part.a = a;
    part.b = b;
    part.a_row_stride = part.b_row_stride = AP_BLAS_TILE;
    if (rounds) {
      part.result = sums;
      part.result_row_stride = AP_BLAS_TILE;
    }
    part.accumulate |= k > 0;
    multiply_f32(blas, &part);
  }
  if (g->bias) {
    float *bias = a;
    ap_floats_load(AP_BF16, g->bias, bias, g->n);
    for (int64_t row = 0; row < g->m; row++)
      for (int64_t column = 0; column < g->n; column++)
        sums[row * AP_BLAS_TILE + column] += bias[column];
  }
  for (int64_t row = 0; rounds && row < g->m; row++)
    ap_floats_store(AP_BF16, sums + row * AP_BLAS_TILE,
                    (uint16_t *)g->result + row * g->result_row_stride, g->n);
}

static void multiply_one(const ap_blas *blas, const ap_gemm *g, float *workspace) {
  if (g->dtype == AP_F32) {
    multiply_f32(blas, g);
    return;
  }
  for (int64_t m = 0; m < g->m; m += AP_BLAS_TILE)
    for (int64_t n = 0; n < g->n; n += AP_BLAS_TILE) {
      ap_gemm part = part_of(g, 0, tile_at(m, g->m), tile_at(n, g->n), (ap_range){0, g->k});
      multiply_bf16_tile(blas, &part, workspace);
    }
}

static ap_range share_of(int64_t size, int64_t parts, int64_t index) {
  ap_range units = ap_cut_range(ap_ceil_div(size, SHARE_MULTIPLE), parts, index);
  int64_t offset = ap_min(units.offset * SHARE_MULTIPLE, size);
  return (ap_range){offset, ap_min(units.extent * SHARE_MULTIPLE, size - offset)};
}

/* Workers share the batch as far as it divides, and then a grid over the result. The squarest grid
 * has them pack the least of the operands. */
void ap_blas_multiply(ap_blas *blas, const ap_gemm *g, int64_t worker, int64_t workers,
                      void *workspace) {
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
    return;

  while (sem_wait(&blas->callers) != 0 && errno == EINTR)
    continue;
  for (int64_t i = 0; i < members.extent; i++) {
    ap_gemm part = part_of(g, members.offset + i, m, n, (ap_range){0, g->k});
    multiply_one(blas, &part, workspace);
  }
  sem_post(&blas->callers);
}
