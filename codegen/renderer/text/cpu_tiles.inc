/* Products and transposes of small float matrices, in the widest vectors that the machine has.
 * AP_BLOCK vectors of each of AP_ROWS rows fill three quarters of its registers. */
#define AP_ROWS 6
#define AP_LOW_ROWS 4
#if !defined(__GNUC__)
#define AP_WIDTH 1
#define AP_BLOCK 4
#elif defined(__AVX512F__)
#define AP_WIDTH 16
#define AP_BLOCK 4
#define AP_ZIP(n) AP_ZIP2(n), AP_ZIP2(n + 2), AP_ZIP2(n + 4), AP_ZIP2(n + 6)
#elif defined(__AVX__)
#define AP_WIDTH 8
#define AP_BLOCK 2
#define AP_ZIP(n) AP_ZIP2(n), AP_ZIP2(n + 2)
#else
#define AP_WIDTH 4
#define AP_BLOCK 2
#define AP_ZIP(n) AP_ZIP2(n)
#endif
#define AP_ZIP2(n) n, n + AP_WIDTH, n + 1, n + 1 + AP_WIDTH

#ifdef __GNUC__
typedef float ap_vector __attribute__((vector_size(4 * AP_WIDTH), aligned(4), may_alias));
typedef int ap_indices __attribute__((vector_size(4 * AP_WIDTH)));
#else
typedef float ap_vector;
#endif

/* Interleaves the lanes of a and b from lane n on. */
#if defined(__clang__)
#define ap_zip(a, b, n) __builtin_shufflevector(a, b, AP_ZIP(n))
#elif defined(__GNUC__)
#define ap_zip(a, b, n) __builtin_shuffle(a, b, (ap_indices){AP_ZIP(n)})
#else
#define ap_zip(a, b, n) (a)
#endif

/* Taking 0 away spreads a scalar over the lanes, and costs nothing. */
AP_INLINE ap_vector ap_scale_add(float a, ap_vector b, ap_vector c) {
#if AP_WIDTH == 1
  return ap_fma(a, b, c);
#elif AP_WIDTH == 16
  return __builtin_ia32_vfmaddps512_mask(a - (ap_vector){0}, b, c, 0xffff, 4);
#elif AP_WIDTH == 8 && defined(__FMA__) && !defined(__clang__)
  return __builtin_ia32_vfmaddps256(a - (ap_vector){0}, b, c);
#else
  AP_UNROLL for (int lane = 0; lane < AP_WIDTH; lane++) c[lane] = ap_fma(a, b[lane], c[lane]);
  return c;
#endif
}

/* result[rows, columns] (+)= a[rows, terms] b[terms, columns]. `b` and `result` are dense, with
 * `columns` a multiple of AP_WIDTH. */
typedef struct ap_product {
  float *result;
  const float *a;
  ap_i64 a_row_stride, a_term_stride;
  const float *b;
  ap_i64 rows, terms, columns;
  int accumulate;
} ap_product;

AP_INLINE void ap_multiply_block(const ap_product *p, ap_i64 row, int rows, ap_i64 column,
                                 int vectors) {
  ap_vector sums[AP_ROWS][AP_BLOCK], zero = {0};
  const float *a[AP_ROWS];
  AP_UNROLL for (int i = 0; i < rows; i++) {
    a[i] = p->a + ap_min_i64(row + i, p->rows - 1) * p->a_row_stride;
    AP_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = zero;
  }
  for (ap_i64 term = 0; term < p->terms; term++) {
    const ap_vector *b = (const ap_vector *)(p->b + term * p->columns + column);
    AP_UNROLL for (int i = 0; i < rows; i++) {
      float factor = a[i][term * p->a_term_stride];
      AP_UNROLL for (int j = 0; j < vectors; j++) {
        sums[i][j] = ap_scale_add(factor, b[j], sums[i][j]);
      }
    }
  }
  AP_UNROLL for (int i = 0; i < rows; i++) {
    if (row + i >= p->rows)
      return;
    ap_vector *result = (ap_vector *)(p->result + (row + i) * p->columns + column);
    AP_UNROLL for (int j = 0; j < vectors; j++) {
      if (p->accumulate)
        sums[i][j] += result[j];
      result[j] = sums[i][j];
    }
  }
}

/* Up to two lower blocks come last, so that an even number of rows wastes no work. Returns the
 * first column that is left. */
AP_INLINE ap_i64 ap_multiply_columns(const ap_product *p, ap_i64 column, int vectors) {
  for (; column + vectors * AP_WIDTH <= p->columns; column += vectors * AP_WIDTH) {
    ap_i64 row = 0;
    for (; p->rows - row > AP_LOW_ROWS && p->rows - row != 2 * AP_LOW_ROWS; row += AP_ROWS)
      ap_multiply_block(p, row, AP_ROWS, column, vectors);
    for (; row < p->rows; row += AP_LOW_ROWS)
      ap_multiply_block(p, row, AP_LOW_ROWS, column, vectors);
  }
  return column;
}

AP_SHARED_CODE void ap_multiply(ap_product p) {
  ap_i64 column = ap_multiply_columns(&p, 0, AP_BLOCK);
#if AP_BLOCK > 2
  column = ap_multiply_columns(&p, column, 2);
#endif
  ap_multiply_columns(&p, column, 1);
}

/* Of a dense matrix whose sizes are multiples of AP_WIDTH. Interleaving the two halves of a square
 * block, once for each bit of its size, transposes it. */
AP_SHARED_CODE void ap_transpose(float *to, const float *from, ap_i64 rows, ap_i64 columns) {
  for (ap_i64 row = 0; row < rows; row += AP_WIDTH) {
    for (ap_i64 column = 0; column < columns; column += AP_WIDTH) {
      ap_vector block[AP_WIDTH], mixed[AP_WIDTH];
      AP_UNROLL for (int i = 0; i < AP_WIDTH; i++) {
        block[i] = *(const ap_vector *)(from + (row + i) * columns + column);
      }
      AP_UNROLL for (int bit = 1; bit < AP_WIDTH; bit *= 2) {
        AP_UNROLL for (int i = 0; i < AP_WIDTH / 2; i++) {
          mixed[2 * i] = ap_zip(block[i], block[i + AP_WIDTH / 2], 0);
          mixed[2 * i + 1] = ap_zip(block[i], block[i + AP_WIDTH / 2], AP_WIDTH / 2);
        }
        AP_UNROLL for (int i = 0; i < AP_WIDTH; i++) block[i] = mixed[i];
      }
      AP_UNROLL for (int i = 0; i < AP_WIDTH; i++) {
        *(ap_vector *)(to + (column + i) * rows + row) = block[i];
      }
    }
  }
}

AP_SHARED_CODE void ap_clear(float *to, ap_i64 count) {
  for (ap_i64 i = 0; i < count; i++)
    to[i] = 0.0f;
}

/* A matrix inside an f32 or bf16 tensor. */
typedef struct ap_window {
  int is_bf16;
  void *tensor;
  ap_i64 first, rows, columns, row_stride;
} ap_window;

/* Rows with no gap between them, here or in a tile of `width`, are copied faster as one. */
AP_INLINE void ap_join_rows(ap_window *window, ap_i64 width) {
  if (window->columns == width && window->row_stride == width)
    window->columns *= window->rows, window->rows = 1;
}

/* A processor does not foresee rows that lie pages apart. This asks for the one a tile later. */
AP_INLINE void ap_prefetch_ahead(const ap_window *window) {
  ap_i64 size = window->is_bf16 ? 2 : 4, first = (window->first + 32 * window->row_stride) * size;
  for (ap_i64 at = 0; window->row_stride > window->columns && at < window->columns * size; at += 64)
    ap_prefetch((const char *)window->tensor + first + at);
}

/* Fills `to`, `height` rows of `width`, with the window times `scale`, and zeros around it. */
AP_SHARED_CODE void ap_read_tile(float *to, ap_i64 height, ap_i64 width, ap_window from,
                                 float scale) {
  if (from.rows < height || from.columns < width)
    ap_clear(to, height * width);
  ap_join_rows(&from, width);
  for (ap_i64 row = 0; row < from.rows; row++, to += width, from.first += from.row_stride) {
    ap_prefetch_ahead(&from);
    if (from.is_bf16)
      AP_FOR_LANES(i, 0, from.columns) to[i] = ap_get(1, from.tensor, from.first + i) * scale;
    else
      AP_FOR_LANES(i, 0, from.columns) to[i] = ap_get(0, from.tensor, from.first + i) * scale;
  }
}

AP_SHARED_CODE void ap_write_rows(ap_window to, const float *from, ap_i64 width, float scale) {
  ap_join_rows(&to, width);
  for (ap_i64 row = 0; row < to.rows; row++, from += width, to.first += to.row_stride) {
    ap_prefetch_ahead(&to);
    if (to.is_bf16)
      AP_FOR_LANES(i, 0, to.columns) ap_put(1, to.tensor, to.first + i, from[i] * scale);
    else
      AP_FOR_LANES(i, 0, to.columns) ap_put(0, to.tensor, to.first + i, from[i] * scale);
  }
}

