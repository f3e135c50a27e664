/* Products of bf16 matrices on tensor cores, for a block of 8 warps. Each warp holds 16 rows of the
 * left operand in registers, while tiles of the right operand stream through shared memory.
 *
 * Everything comes in squares of 16 x 16, laid out over a warp as mma.m16n8k16 has them. A thread's
 * element e is in row lane / 4 + 8 * (e / 2 % 2) and column 2 * (lane % 4) + e % 2 + 8 * (e / 4).
 * So a result, rounded in pairs, is the left operand of the next product. */
#ifdef AP_HAS_BF16
typedef float ap_square[8];
typedef unsigned ap_fragment[4]; /* bf16: word w has the elements 2w and 2w + 1 */

#define AP_FOR(i, count) AP_UNROLL for (int i = 0; i < (count); i++)
#define AP_NO_UNROLL _Pragma("unroll 1")

AP_INLINE int ap_half_at(int e) { return e / 2 % 2; }
AP_INLINE int ap_square_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
AP_INLINE int ap_square_column(int e) { return threadIdx.x % 4 * 2 + e % 2 + e / 4 * 8; }

/* d[16, 8] += a[16, 16] b[16, 8] */
AP_INLINE void ap_mma(float *d, const ap_fragment a, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

AP_INLINE void ap_mma_square(ap_square d, const ap_fragment a, const ap_fragment b) {
  ap_mma(d, a, b[0], b[1]);
  ap_mma(d + 4, a, b[2], b[3]);
}

/* Copies 16 bytes into shared memory, or else zeros, by the time of ap_wait_for_copies(). */
AP_INLINE void ap_start_copy(unsigned to, const void *from, bool is_there) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(is_there ? 16 : 0)
               : "memory");
}

AP_INLINE void ap_wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/* A bf16 matrix in global memory. Nothing is read or written beyond its rows and columns. */
struct ap_matrix {
  ap_bf16 *first;
  ap_i64 stride;
  int rows, columns;
};

/* Word w of thread t of each four becomes word t of thread w. That turns a fragment into runs of 8
 * adjacent elements, and back. */
AP_INLINE void ap_swap_in_fours(ap_fragment words) {
  AP_FOR(round, 2) AP_FOR(pair, 2) {
    const int bit = 1 << round, low = pair << (1 - round), high = low + bit;
    const bool is_high = threadIdx.x & bit;
    const unsigned got = ap_shuffle(is_high ? words[low] : words[high], bit);
    words[low] = is_high ? got : words[low];
    words[high] = is_high ? words[high] : got;
  }
}

/* The thread's run in the square at `row` and `column`. Returns how many of its 8 are inside. */
AP_INLINE int ap_find_run(ap_matrix m, int row, int column, ap_bf16 **out_run) {
  row += ap_square_row(threadIdx.x % 2);
  column += threadIdx.x % 4 / 2 * 8;
  *out_run = m.first + row * m.stride + column;
  return row < m.rows ? m.columns - column : 0;
}

AP_INLINE void ap_read_run(unsigned *words, const ap_bf16 *run, int count, bool is_aligned) {
  AP_FOR(w, 4) words[w] = 0;
  if (is_aligned && count > 0)
    ap_load_words<4>(words, run);
  else
    AP_FOR_LANES(i, 8, count) words[i / 2] |= (unsigned)run[i] << i % 2 * 16;
}

template <int SQUARES> AP_INLINE void ap_read_fragments(ap_fragment *to, ap_matrix from, int row) {
  AP_FOR(i, SQUARES) {
    ap_bf16 *run;
    const int count = ap_find_run(from, row, 16 * i, &run);
    ap_read_run(to[i], run, count, from.columns % 8 == 0);
  }
  AP_FOR(i, SQUARES) ap_swap_in_fours(to[i]);
}

template <int SQUARES>
AP_INLINE void ap_write_squares(ap_matrix to, int row, int column, const ap_square *from,
                                float scale) {
  AP_FOR(i, SQUARES) {
    ap_fragment words;
    AP_FOR(w, 4) words[w] = ap_round_pair(from[i][2 * w] * scale, from[i][2 * w + 1] * scale);
    ap_swap_in_fours(words);
    ap_bf16 *run;
    const int count = ap_find_run(to, row, column + 16 * i, &run);
    if (to.columns % 8 == 0 && count > 0)
      ap_store_words<4>(run, words);
    else
      AP_FOR_LANES(j, 8, count) run[j] = words[j / 2] >> j % 2 * 16;
  }
}

/* Tiles of two matrices that are WIDTH squares wide, twice, so that the next arrive while these are
 * in use. They fit the 48 KB that every GPU has. An odd number of 16 bytes a row puts the 8 rows of
 * an ldmatrix in different banks. */
template <int WIDTH> struct ap_stages {
  static constexpr int ROWS = WIDTH <= 4 ? 64 : WIDTH <= 8 ? 32 : 16;
  static constexpr int PITCH = 16 * (2 * WIDTH + 1);
  uint4 tiles[2][2][ROWS][PITCH / 16];
  uint4 notes[2][ROWS]; /* 16 more bytes for each row */
};

AP_INLINE unsigned ap_shared_address(const void *place) { return __cvta_generic_to_shared(place); }

template <int WIDTH>
AP_INLINE void ap_start_tile(uint4 (*tile)[2 * WIDTH + 1], ap_matrix from, int first_row) {
  constexpr unsigned RUNS = ap_stages<WIDTH>::ROWS * 2 * WIDTH;
  AP_FOR(turn, (RUNS + 255) / 256) {
    const unsigned run = threadIdx.x + 256 * turn, row = run / (2 * WIDTH), at = run % (2 * WIDTH);
    if (RUNS % 256 != 0 && run >= RUNS)
      continue;
    const int count = first_row + (int)row < from.rows ? from.columns - 8 * (int)at : 0;
    const ap_bf16 *place = from.first + (count > 0 ? (first_row + row) * from.stride + 8 * at : 0);
    if (from.columns % 8 == 0) {
      ap_start_copy(ap_shared_address(&tile[row][at]), place, count > 0);
    } else {
      unsigned w[4];
      ap_read_run(w, place, count, false);
      tile[row][at] = uint4{w[0], w[1], w[2], w[3]};
    }
  }
}

/* STEP rows, from `row` on, of the two matrices of a stream. */
struct ap_streamed {
  int row;
  unsigned first, second; /* addresses in shared memory */
  const uint4 *notes;
};

struct ap_stream {
  ap_matrix first, second;
  const uint4 *notes; /* by row, if has_notes */
  bool has_notes;
  int begin, end;         /* the rows that the block needs */
  int own_begin, own_end; /* and that the warp needs */
};

template <int WIDTH>
AP_INLINE void ap_start_stage(ap_stages<WIDTH> &stages, int stage, const ap_stream &s, int row) {
  ap_start_tile<WIDTH>(stages.tiles[stage][0], s.first, row);
  ap_start_tile<WIDTH>(stages.tiles[stage][1], s.second, row);
  if (s.has_notes && threadIdx.x < stages.ROWS) {
    const bool is_there = row + (int)threadIdx.x < s.first.rows;
    ap_start_copy(ap_shared_address(&stages.notes[stage][threadIdx.x]),
                  s.notes + (is_there ? row + threadIdx.x : 0), is_there);
  }
}

/* The whole block calls this. A warp runs `body` on each step that has some of its own rows. */
template <int STEP, int WIDTH, typename Body>
AP_INLINE void ap_for_steps(ap_stages<WIDTH> &stages, const ap_stream &s, Body body) {
  constexpr int ROWS = ap_stages<WIDTH>::ROWS, PITCH = ap_stages<WIDTH>::PITCH;
  static_assert(ROWS % STEP == 0, "a tile is whole steps");
  if (s.begin >= s.end)
    return;
  __syncthreads();
  ap_start_stage(stages, 0, s, s.begin);
  AP_NO_UNROLL for (int row = s.begin, stage = 0; row < s.end; row += ROWS, stage ^= 1) {
    ap_wait_for_copies();
    __syncthreads();
    if (row + ROWS < s.end)
      ap_start_stage(stages, stage ^ 1, s, row + ROWS);
    AP_NO_UNROLL for (int step = 0; step < ROWS; step += STEP) {
      const unsigned first = ap_shared_address(stages.tiles[stage][0][step]);
      if (row + step < s.own_end && row + step + STEP > s.own_begin)
        body(ap_streamed{row + step, first, first + ROWS * PITCH, &stages.notes[stage][step]});
    }
  }
}

/* dots[16, 16 COUNT] = left[16, 16 WIDTH] tile^T */
template <int COUNT, int WIDTH>
AP_INLINE void ap_dot_tile(ap_square *dots, const ap_fragment *left, unsigned tile) {
  constexpr int PITCH = ap_stages<WIDTH>::PITCH;
  const unsigned lane = threadIdx.x % 32;
  tile += (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
  AP_FOR(n, COUNT) AP_FOR(e, 8) dots[n][e] = 0.0f;
  AP_FOR(k, WIDTH) AP_FOR(n, COUNT) {
    ap_fragment b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(tile + 16 * n * PITCH + 32 * k)
                 : "memory");
    ap_mma_square(dots[n], left[k], b);
  }
}

/* sums[16, 16 SLAB] += weights[16, 16 COUNT] tile, from the tile's `column` on. The weights are
 * rounded to bf16; if PRECISE, a second product adds what that loses. */
template <int COUNT, int WIDTH, int SLAB, bool PRECISE>
AP_INLINE void ap_sum_tile(ap_square *sums, const ap_square *weights, unsigned tile, int column) {
  constexpr int PITCH = ap_stages<WIDTH>::PITCH;
  tile += threadIdx.x % 16 * PITCH + threadIdx.x % 32 / 16 * 16 + 2 * column;
  AP_FOR(k, COUNT) {
    ap_fragment rounded, rest;
    AP_FOR(w, 4) {
      const float low = weights[k][2 * w], high = weights[k][2 * w + 1];
      rounded[w] = ap_round_pair(low, high);
      if (PRECISE)
        rest[w] = ap_round_pair(low - ap_half_of(rounded[w], 0), high - ap_half_of(rounded[w], 1));
    }
    AP_FOR(n, SLAB) {
      ap_fragment b;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(tile + 16 * k * PITCH + 32 * n)
                   : "memory");
      ap_mma_square(sums[n], rounded, b);
      if (PRECISE)
        ap_mma_square(sums[n], rest, b);
    }
  }
}
#endif

