/* Sixteen columns of b at a time are a panel, dense if need be. Rows of a are read where they lie,
 * and a block of the result stays in registers until the panel's terms are all added. */
#include "runtime/device/cpu_small_gemm.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <string.h>

#include "base/checked.h"

enum {
  LARGEST_MATRIX = 1 << 16, /* in elements */
  LANES = 8,
  COLUMNS = 2 * LANES,
  ROWS = 6,              /* of a block, which then fills 12 of the 16 registers */
  FEWER_ROWS = 4,        /* the least that keep both multipliers busy */
  TERMS = 256,           /* of a panel, which then fills half of the first-level cache */
  ROWS_FOR_A_COPY = 128, /* fewer do not repay copying a panel that can be read in place */
};

#define AVX2 __attribute__((target("avx2,fma")))
#define AVX2_INLINE AVX2 __attribute__((always_inline)) inline
#define UNROLL _Pragma("GCC unroll 6")

/* result[rows, columns] (+)= a[rows, terms] panel[terms, columns] */
typedef struct strip {
  const float *a, *panel;
  float *result;
  int64_t a_row_stride, a_term_stride, panel_stride, result_row_stride;
  int64_t rows, terms, columns;
  bool accumulate;
} strip;

AVX2_INLINE static void multiply_block(const strip *s, int64_t first, int rows) {
  __m256 low[ROWS], high[ROWS];
  UNROLL for (int i = 0; i < rows; i++) low[i] = high[i] = _mm256_setzero_ps();
  const float *a = s->a + first * s->a_row_stride;
#pragma GCC unroll 4
  for (int64_t term = 0; term < s->terms; term++) {
    __m256 b_low = _mm256_loadu_ps(s->panel + term * s->panel_stride);
    __m256 b_high = _mm256_loadu_ps(s->panel + term * s->panel_stride + LANES);
    UNROLL for (int i = 0; i < rows; i++) {
      __m256 factor = _mm256_set1_ps(a[i * s->a_row_stride + term * s->a_term_stride]);
      low[i] = _mm256_fmadd_ps(factor, b_low, low[i]);
      high[i] = _mm256_fmadd_ps(factor, b_high, high[i]);
    }
  }
  float *result = s->result + first * s->result_row_stride;
  if (s->accumulate) {
    UNROLL for (int i = 0; i < rows; i++) {
      low[i] = _mm256_add_ps(low[i], _mm256_loadu_ps(result + i * s->result_row_stride));
      high[i] = _mm256_add_ps(high[i], _mm256_loadu_ps(result + i * s->result_row_stride + LANES));
    }
  }
  UNROLL for (int i = 0; i < rows; i++) {
    _mm256_storeu_ps(result + i * s->result_row_stride, low[i]);
    _mm256_storeu_ps(result + i * s->result_row_stride + LANES, high[i]);
  }
}

AVX2_INLINE static void multiply_blocks(strip s) {
  int64_t row = 0;
  for (; s.rows - row >= ROWS && s.rows - row != INT64_C(2) * FEWER_ROWS; row += ROWS)
    multiply_block(&s, row, ROWS);
  for (; s.rows - row >= FEWER_ROWS; row += FEWER_ROWS)
    multiply_block(&s, row, FEWER_ROWS);
  for (; row < s.rows; row++)
    multiply_block(&s, row, 1);
}

/* Each branch gets a copy of the loops in which one stride is a constant. */
AVX2 __attribute__((noinline)) static void multiply_strip(strip s) {
  if (s.a_term_stride == 1) {
    multiply_blocks(s);
  } else {
    s.a_row_stride = 1;
    multiply_blocks(s);
  }
}

/* One of fewer than COLUMNS columns goes through a tile that has them all. */
AVX2 static void multiply_narrow_strip(const strip *s) {
  enum { TILE_ROWS = 8 * ROWS };
  float tile[TILE_ROWS * COLUMNS] = {0};
  strip part = *s;
  part.result = tile;
  part.result_row_stride = COLUMNS;
  size_t bytes = (size_t)s->columns * sizeof *tile;
  for (int64_t first = 0; first < s->rows; first += TILE_ROWS) {
    float *result = s->result + first * s->result_row_stride;
    part.a = s->a + first * s->a_row_stride;
    part.rows = ap_min(TILE_ROWS, s->rows - first);
    for (int64_t i = 0; s->accumulate && i < part.rows; i++)
      memcpy(tile + i * COLUMNS, result + i * s->result_row_stride, bytes);
    multiply_strip(part);
    for (int64_t i = 0; i < part.rows; i++)
      memcpy(result + i * s->result_row_stride, tile + i * COLUMNS, bytes);
  }
}

/* Four terms of LANES columns, each of which is a row of b. */
AVX2_INLINE static void transpose_block(float *panel, const float *b, int64_t stride) {
  __m256 rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] =
      _mm256_loadu2_m128(b + (i + 4) * stride, b + i * stride);
  __m256 mixed[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                    _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
  UNROLL for (int64_t i = 0; i < 4; i += 2) {
    _mm256_store_ps(panel + i * COLUMNS, _mm256_shuffle_ps(mixed[i], mixed[i + 1], 0x44));
    _mm256_store_ps(panel + (i + 1) * COLUMNS, _mm256_shuffle_ps(mixed[i], mixed[i + 1], 0xee));
  }
}

/* Columns beyond the strip's are zeros. */
AVX2_INLINE static void fill_panel(float *panel, const ap_gemm *g, const strip *s,
                                   int64_t first_term, int64_t first_column) {
  int64_t term_stride = g->transpose_b ? 1 : g->b_row_stride;
  int64_t column_stride = g->transpose_b ? g->b_row_stride : 1;
  const float *b = (const float *)g->b + first_term * term_stride + first_column * column_stride;
  int64_t term = 0;
  if (s->columns == COLUMNS && g->transpose_b) {
    for (; term + 4 <= s->terms; term += 4)
      for (int64_t i = 0; i < COLUMNS; i += LANES)
        transpose_block(panel + term * COLUMNS + i, b + i * column_stride + term, column_stride);
  } else if (s->columns == COLUMNS) {
    for (; term < s->terms; term++)
      memcpy(panel + term * COLUMNS, b + term * term_stride, COLUMNS * sizeof *b);
  }
  for (; term < s->terms; term++)
    for (int64_t i = 0; i < COLUMNS; i++)
      panel[term * COLUMNS + i] = i < s->columns ? b[term * term_stride + i * column_stride] : 0;
}

AVX2 static void multiply(const ap_gemm *g) {
  _Alignas(64) float panel[TERMS * COLUMNS];
  strip s = {.a_row_stride = g->transpose_a ? 1 : g->a_row_stride,
             .a_term_stride = g->transpose_a ? g->a_row_stride : 1,
             .result_row_stride = g->result_row_stride,
             .rows = g->m};
  for (int64_t term = 0; term < g->k; term += TERMS) {
    s.a = (const float *)g->a + term * s.a_term_stride;
    s.terms = ap_min(TERMS, g->k - term);
    s.accumulate = g->accumulate || term > 0;
    for (int64_t column = 0; column < g->n; column += COLUMNS) {
      s.result = (float *)g->result + column;
      s.columns = ap_min(COLUMNS, g->n - column);
      bool copies = g->transpose_b || s.columns < COLUMNS || g->m >= ROWS_FOR_A_COPY;
      if (copies)
        fill_panel(panel, g, &s, term, column);
      s.panel = copies ? panel : (const float *)g->b + term * g->b_row_stride + column;
      s.panel_stride = copies ? COLUMNS : g->b_row_stride;
      if (s.columns == COLUMNS)
        multiply_strip(s);
      else
        multiply_narrow_strip(&s);
    }
  }
}

bool ap_small_gemm(const ap_gemm *g) {
  bool suits = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               !__builtin_cpu_supports("avx512vl") && g->n >= COLUMNS &&
               ap_max(g->m * g->n, ap_max(g->m, g->n) * g->k) <= LARGEST_MATRIX;
  if (suits)
    multiply(g);
  return suits;
}
#else
bool ap_small_gemm(const ap_gemm *g) {
  (void)g;
  return false;
}
#endif
