/* bf16 attention on tensor cores, after FlashAttention-2. A block owns 128 queries, or 128 keys for
 * dk and dv, and streams the other side past them. Scores never leave the registers, and each
 * result is summed by one warp, in order.
 *
 * The larger depth is WIDTH squares. A block sums SLAB of them, and a deeper result takes several
 * blocks. A warp takes COUNT squares of scores at a time. */
#ifdef AP_HAS_BF16
#define AP_OWN_ROWS 128
#define AP_LOG2_E 1.44269502f
#define AP_FOR_TASKS(item, count) for (ap_i64 item = blockIdx.x; item < (count); item += gridDim.x)

AP_INLINE float ap_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

AP_INLINE float ap_larger(float a, float b) { return fmaxf(a, b); }

AP_INLINE ap_matrix ap_plane_of(const ap_attention *a, const ap_heads &t, ap_i64 plane,
                                ap_i64 rows) {
  return {(ap_bf16 *)t.data + ap_row_at(&t, plane, 0), t.row_stride, (int)rows, (int)t.depth};
}

/* One block's work, and the first of the calling warp's 16 rows. */
struct ap_task {
  ap_i64 plane;
  int block_row, row, column;
};

template <int SLABS> AP_INLINE ap_i64 ap_tasks(ap_i64 length) {
  return (length + AP_OWN_ROWS - 1) / AP_OWN_ROWS * SLABS;
}

/* Under a causal mask the last queries and the first keys take longest, so they start first. Planes
 * go 8 at a time, since their blocks then find what they stream in the L2 cache. */
template <int WIDTH, int SLAB>
AP_INLINE ap_task ap_task_of(ap_i64 item, ap_i64 planes, ap_i64 length, bool last_first) {
  constexpr int SLABS = WIDTH / SLAB;
  const unsigned tasks = ap_tasks<SLABS>(length), within = item % (8 * tasks);
  const ap_i64 first_plane = item / (8 * tasks) * 8;
  const unsigned together = ap_min_i64(8, planes - first_plane);
  const unsigned task = last_first ? tasks - 1 - within / together : within / together;
  const int row = task / SLABS * AP_OWN_ROWS;
  /* The shuffle shows the compiler that a warp does not diverge on its row. */
  const int warp = __shfl_sync(AP_WARP, threadIdx.x / 32, 0);
  return {first_plane + within % together, row, row + 16 * warp, (int)(task % SLABS) * SLAB * 16};
}

/* In plain causal attention, query i sees the keys up to i + ap_lead(). */
AP_INLINE int ap_lead(const ap_attention *a) {
  return a->causal ? ap_min_i64(a->query_order.first, a->keys) : a->keys;
}

/* Where a warp's scores are: 16 queries by some keys or, if TRANSPOSED, 16 keys by some queries. */
template <bool TRANSPOSED> struct ap_place {
  ap_i64 plane;
  int row, column;
  __device__ int row_of(int e) const { return row + ap_square_row(ap_half_at(e)); }
  __device__ int column_of(int n, int e) const { return column + 16 * n + ap_square_column(e); }
  __device__ int query(int n, int e) const { return TRANSPOSED ? column_of(n, e) : row_of(e); }
  __device__ int key(int n, int e) const { return TRANSPOSED ? row_of(e) : column_of(n, e); }
};

/* The mask's elements for word w of square n, or zeros. */
template <bool TRANSPOSED>
AP_INLINE unsigned ap_mask_pair(const ap_attention *a, ap_place<TRANSPOSED> at, int n, int w) {
  const bool is_word = !TRANSPOSED && a->mask_spans[3] && a->keys % 2 == 0 && !a->is_ring;
  unsigned pair = 0;
  AP_FOR(half, 2) {
    const int query = at.query(n, 2 * w + half), key = at.key(n, 2 * w + half);
    const ap_bf16 *place = (const ap_bf16 *)a->mask + ap_mask_at(a, at.plane, query, key);
    const bool is_inside = (!a->mask_spans[2] || a->queries % 64 == 0 || query < (int)a->queries) &&
                           (!a->mask_spans[3] || a->keys % 64 == 0 || key < (int)a->keys);
    if (is_word)
      return is_inside ? *(const unsigned *)place : 0;
    pair |= is_inside ? (unsigned)*place << 16 * half : 0;
  }
  return pair;
}

/* Scaled, capped and masked, and -infinity where hidden or beyond the end. */
template <int COUNT, int WIDTH, bool TRANSPOSED>
AP_INLINE void ap_flash_scores(const ap_attention *a, ap_place<TRANSPOSED> at,
                               const ap_fragment *own, unsigned tile, ap_square *scores,
                               ap_square *slopes) {
  ap_fragment mask[COUNT];
  AP_FOR(n, COUNT) AP_FOR(w, 4) mask[n][w] = a->has_mask ? ap_mask_pair(a, at, n, w) : 0;
  ap_dot_tile<COUNT, WIDTH>(scores, own, tile);
  AP_FOR(n, COUNT) AP_FOR(e, 8) {
    const float capped = ap_capped(a, scores[n][e] * a->scale, &slopes[n][e]);
    const float added = ap_half_of(mask[n][e / 2], e % 2);
    scores[n][e] = !a->has_mask         ? capped
                   : a->softcap != 0.0f ? capped + added
                                        : ap_fma(scores[n][e], a->scale, added);
  }
  /* Counted from the thread's first column, each comparison has a constant on one side. */
  const int length = TRANSPOSED ? a->queries : a->keys, origin = at.column_of(0, 0);
  AP_FOR(n, COUNT) AP_FOR(e, 8) {
    const int column = 16 * n + e % 2 + e / 4 * 8;
    const bool is_later = TRANSPOSED ? column < at.row_of(e) - ap_lead(a) - origin
                                     : column > at.row_of(e) + ap_lead(a) - origin;
    const bool is_hidden = a->is_zigzag || a->window || a->has_documents
                               ? ap_is_hidden<int>(a, at.plane, at.query(n, e), at.key(n, e))
                               : a->causal && is_later;
    if (is_hidden || (length % (16 * COUNT) != 0 && column >= length - origin))
      scores[n][e] = -AP_INFINITY;
  }
}

/* What dropout multiplies a weight by. A query beyond the end draws as the last does, which needs
 * no branch. */
template <bool TRANSPOSED>
AP_INLINE float ap_flash_factor(const ap_attention *a, ap_place<TRANSPOSED> at, int n, int e) {
  if (!a->has_dropout)
    return 1.0f;
  const int last = a->queries - 1, query = at.query(n, e) < last ? at.query(n, e) : last;
  const ap_i64 row = ((const ap_i64 *)a->rows + at.plane * a->queries)[query];
  return ap_kept(a, row * a->all_keys + ap_position(&a->key_order, at.key(n, e)));
}

/* The running maximum of a thread's two rows, and the thread's part of their sums of weights. */
struct ap_softmax {
  float top[2] = {-AP_INFINITY, -AP_INFINITY}, total[2] = {0.0f, 0.0f};
};

/* Turns scores into weights, and gives the factors by which earlier sums must shrink. */
template <int COUNT>
AP_INLINE void ap_take_scores(ap_softmax *s, ap_square *scores, float *out_decay) {
  float top[2] = {s->top[0], s->top[1]}, shift[2];
  AP_FOR(n, COUNT) AP_FOR(e, 8) top[ap_half_at(e)] = fmaxf(top[ap_half_at(e)], scores[n][e]);
  AP_FOR(half, 2) {
    top[half] = ap_fold<float, 4, ap_larger>(top[half]);
    shift[half] = ap_shift(top[half]);
    out_decay[half] = ap_exp2((s->top[half] - shift[half]) * AP_LOG2_E);
    s->top[half] = top[half];
    s->total[half] *= out_decay[half];
  }
  AP_FOR(n, COUNT) AP_FOR(e, 8) {
    scores[n][e] = ap_exp2((scores[n][e] - shift[ap_half_at(e)]) * AP_LOG2_E);
    s->total[ap_half_at(e)] += scores[n][e];
  }
}

AP_INLINE float ap_sum_of_four(float value) { return ap_fold<float, 4, ap_add_floats>(value); }

/* Starts on a whole tile, as steps that are aligned never reach beyond a length that is. */
AP_INLINE ap_stream ap_key_stream(const ap_attention *a, ap_task task) {
  const ap_i64 plane = ap_kv_plane(a, task.plane);
  ap_stream s = {ap_plane_of(a, a->k, plane, a->keys), ap_plane_of(a, a->v, plane, a->keys)};
  const ap_span all = ap_needed(a, false, task.plane / a->heads, task.block_row, AP_OWN_ROWS);
  const ap_span own = ap_visible_keys(a, task.row, 16);
  s.begin = all.begin, s.end = all.end;
  s.own_begin = own.begin, s.own_end = task.row < a->queries ? own.end : 0;
  return s;
}

/* Where the thread is to write what it has for one of its queries, or -1. */
AP_INLINE ap_i64 ap_query_to_write(const ap_attention *a, ap_task task, int half) {
  const int query = task.row + ap_square_row(half);
  return task.column == 0 && threadIdx.x % 4 == 0 && query < a->queries
             ? task.plane * a->queries + query
             : -1;
}

template <int WIDTH, int SLAB, int COUNT> AP_INLINE void ap_flash_forward(const ap_attention *a) {
  __shared__ ap_stages<WIDTH> stages;
  const ap_i64 planes = a->batch * a->heads;
  AP_FOR_TASKS(item, planes * ap_tasks<WIDTH / SLAB>(a->queries)) {
    const ap_task task = ap_task_of<WIDTH, SLAB>(item, planes, a->queries, true);
    ap_fragment q[WIDTH];
    ap_read_fragments<WIDTH>(q, ap_plane_of(a, a->q, task.plane, a->queries), task.row);
    ap_square sums[SLAB] = {};
    ap_softmax softmax;
    ap_for_steps<16 * COUNT>(stages, ap_key_stream(a, task), [&](ap_streamed keys) {
      const ap_place<false> at = {task.plane, task.row, keys.row};
      ap_square weights[COUNT], slopes[COUNT];
      float decay[2];
      ap_flash_scores<COUNT, WIDTH>(a, at, q, keys.first, weights, slopes);
      ap_take_scores<COUNT>(&softmax, weights, decay);
      AP_FOR(n, COUNT) AP_FOR(e, 8) weights[n][e] *= ap_flash_factor(a, at, n, e);
      AP_FOR(n, SLAB) AP_FOR(e, 8) sums[n][e] *= decay[ap_half_at(e)];
      ap_sum_tile<COUNT, WIDTH, SLAB, true>(sums, weights, keys.second, task.column);
    });
    float norm[2];
    AP_FOR(half, 2) {
      const float total = ap_sum_of_four(softmax.total[half]);
      const ap_i64 query = ap_query_to_write(a, task, half);
      if (query >= 0)
        ((float *)a->lse)[query] = softmax.top[half] + ap_log(total);
      norm[half] = ap_inverse(total);
    }
    AP_FOR(n, SLAB) AP_FOR(e, 8) sums[n][e] *= norm[ap_half_at(e)];
    ap_write_squares<SLAB>(ap_plane_of(a, a->out, task.plane, a->queries), task.row, task.column,
                           sums, 1.0f);
  }
}

/* What the first backward launch finds for each query, and leaves for the others:
 *   weights = exp(scores - shift) 2^log2_norm,   dscores = weights (dout v^T - delta). */
struct alignas(16) ap_flash_facts {
  float shift, log2_norm, delta, padding;
};

AP_INLINE float ap_flash_weight(float score, const ap_flash_facts &facts) {
  return ap_exp2(ap_fma(score - facts.shift, AP_LOG2_E, facts.log2_norm));
}

template <int WIDTH>
AP_INLINE void ap_find_deltas(const ap_attention *a, ap_task task, const ap_fragment *dout,
                              ap_flash_facts *facts) {
  ap_fragment out[WIDTH];
  ap_read_fragments<WIDTH>(out, ap_plane_of(a, a->out, task.plane, a->queries), task.row);
  float sums[2] = {};
  AP_FOR(n, WIDTH) AP_FOR(e, 8) {
    sums[ap_half_at(e)] = ap_fma(ap_half_of(out[n][e / 2], e % 2),
                                 ap_half_of(dout[n][e / 2], e % 2), sums[ap_half_at(e)]);
  }
  AP_FOR(half, 2) facts[half].delta = ap_sum_of_four(sums[half]);
}

/* A log-sum-exp that is huge or not finite is found again from the scores. It may be cuDNN's, whose
 * last bits need not be ours. */
template <int WIDTH>
AP_INLINE void ap_find_shifts(const ap_attention *a, ap_stages<WIDTH> &stages, ap_task task,
                              const ap_fragment *q, ap_flash_facts *facts) {
  bool is_coarse = false;
  AP_FOR(half, 2) {
    const int query = task.row + ap_square_row(half);
    const float lse =
        query < a->queries ? ((const float *)a->lse)[task.plane * a->queries + query] : 0.0f;
    facts[half].shift = a->is_partial ? ap_shift(lse) : lse;
    is_coarse |= ap_is_coarse(a, lse) || lse != lse;
  }
  if (a->is_partial || !__syncthreads_or(is_coarse))
    return;
  ap_softmax softmax;
  ap_for_steps<16>(stages, ap_key_stream(a, task), [&](ap_streamed keys) {
    ap_square scores[1], slopes[1];
    float decay[2];
    ap_flash_scores<1, WIDTH>(a, ap_place<false>{task.plane, task.row, keys.row}, q, keys.first,
                              scores, slopes);
    ap_take_scores<1>(&softmax, scores, decay);
  });
  AP_FOR(half, 2) {
    const float total = ap_sum_of_four(softmax.total[half]);
    facts[half].shift = ap_shift(softmax.top[half]);
    facts[half].log2_norm = total == 0.0f ? 0.0f : ap_log(total) * -AP_LOG2_E;
  }
}

AP_INLINE ap_matrix ap_dscores_of(const ap_attention *a, ap_i64 plane) {
  return {(ap_bf16 *)a->dscores + plane * a->queries * a->keys, a->keys, (int)a->queries,
          (int)a->keys};
}

template <int WIDTH, int SLAB, int COUNT>
AP_INLINE void ap_flash_dq(const ap_attention *a, ap_flash_facts *all_facts) {
  __shared__ ap_stages<WIDTH> stages;
  const ap_i64 planes = a->batch * a->heads;
  AP_FOR_TASKS(item, planes * ap_tasks<WIDTH / SLAB>(a->queries)) {
    const ap_task task = ap_task_of<WIDTH, SLAB>(item, planes, a->queries, true);
    ap_fragment q[WIDTH], dout[WIDTH];
    ap_flash_facts facts[2] = {};
    ap_read_fragments<WIDTH>(dout, ap_plane_of(a, a->dout, task.plane, a->queries), task.row);
    ap_find_deltas<WIDTH>(a, task, dout, facts);
    ap_read_fragments<WIDTH>(q, ap_plane_of(a, a->q, task.plane, a->queries), task.row);
    ap_find_shifts(a, stages, task, q, facts);
    AP_FOR(half, 2) {
      if (ap_query_to_write(a, task, half) >= 0)
        all_facts[ap_query_to_write(a, task, half)] = facts[half];
    }

    const bool writes_dscores = a->has_dscores && task.column == 0 && task.row < a->queries;
    int keys_done = 0;
    const auto write_zeros = [&](int end) {
      const ap_square zeros = {};
      AP_NO_UNROLL for (int key = keys_done; writes_dscores && key < end; key += 16)
        ap_write_squares<1>(ap_dscores_of(a, task.plane), task.row, key, &zeros, 1.0f);
    };
    ap_square sums[SLAB] = {};
    ap_for_steps<16 * COUNT>(stages, ap_key_stream(a, task), [&](ap_streamed keys) {
      const ap_place<false> at = {task.plane, task.row, keys.row};
      ap_square scores[COUNT], slopes[COUNT], dscores[COUNT];
      ap_flash_scores<COUNT, WIDTH>(a, at, q, keys.first, scores, slopes);
      ap_dot_tile<COUNT, WIDTH>(dscores, dout, keys.second);
      AP_FOR(n, COUNT) AP_FOR(e, 8) {
        const ap_flash_facts &own = facts[ap_half_at(e)];
        dscores[n][e] = ap_flash_weight(scores[n][e], own) *
                        ap_fma(dscores[n][e], ap_flash_factor(a, at, n, e), -own.delta);
        slopes[n][e] *= dscores[n][e];
      }
      ap_sum_tile<COUNT, WIDTH, SLAB, false>(sums, slopes, keys.first, task.column);
      if (a->window || a->has_documents)
        write_zeros(keys.row);
      if (writes_dscores)
        ap_write_squares<COUNT>(ap_dscores_of(a, task.plane), task.row, keys.row, dscores, 1.0f);
      keys_done = keys.row + 16 * COUNT;
    });
    ap_write_squares<SLAB>(ap_plane_of(a, a->dq, task.plane, a->queries), task.row, task.column,
                           sums, a->scale);
    write_zeros(a->keys);
  }
}

AP_INLINE ap_stream ap_query_stream(const ap_attention *a, ap_task task, ap_i64 plane, ap_span all,
                                    const ap_flash_facts *all_facts) {
  ap_stream s = {ap_plane_of(a, a->q, plane, a->queries),
                 ap_plane_of(a, a->dout, plane, a->queries),
                 (const uint4 *)(all_facts + plane * a->queries), true};
  const ap_span own = ap_seeing_queries(a, task.row, 16);
  s.begin = all.begin, s.end = all.end;
  s.own_begin = own.begin, s.own_end = task.row < a->keys ? own.end : 0;
  return s;
}

/* Where the registers cannot hold both dk and dv, each has a launch of its own. */
template <int WIDTH, int SLAB, int COUNT, bool DK, bool DV>
AP_INLINE void ap_flash_dkv(const ap_attention *a, const ap_flash_facts *all_facts) {
  __shared__ ap_stages<WIDTH> stages;
  const ap_i64 planes = a->batch * a->kv_heads;
  AP_FOR_TASKS(item, planes * ap_tasks<WIDTH / SLAB>(a->keys)) {
    const ap_task task = ap_task_of<WIDTH, SLAB>(item, planes, a->keys, false);
    ap_fragment k[WIDTH], v[WIDTH];
    ap_read_fragments<WIDTH>(k, ap_plane_of(a, a->k, task.plane, a->keys), task.row);
    if constexpr (DK)
      ap_read_fragments<WIDTH>(v, ap_plane_of(a, a->v, task.plane, a->keys), task.row);
    ap_square dk[SLAB] = {}, dv[SLAB] = {};
    const ap_span needed =
        ap_needed(a, true, task.plane / a->kv_heads, task.block_row, AP_OWN_ROWS);
    const ap_i64 end = ap_reader_plane(a, task.plane, 1);
    AP_NO_UNROLL for (ap_i64 plane = ap_reader_plane(a, task.plane, 0); plane < end; plane++) {
      const ap_stream stream = ap_query_stream(a, task, plane, needed, all_facts);
      ap_for_steps<16 * COUNT>(stages, stream, [&](ap_streamed queries) {
        const ap_place<true> at = {plane, task.row, queries.row};
        ap_square weights[COUNT], slopes[COUNT], dscores[COUNT];
        ap_flash_scores<COUNT, WIDTH>(a, at, k, queries.first, weights, slopes);
        if constexpr (DK)
          ap_dot_tile<COUNT, WIDTH>(dscores, v, queries.second);
        AP_FOR(n, COUNT) AP_FOR(e, 8) {
          const ap_flash_facts facts =
              ((const ap_flash_facts *)queries.notes)[16 * n + ap_square_column(e)];
          const float weight = ap_flash_weight(weights[n][e], facts);
          const float factor = ap_flash_factor(a, at, n, e);
          if constexpr (DK)
            dscores[n][e] = weight * ap_fma(dscores[n][e], factor, -facts.delta) * slopes[n][e];
          weights[n][e] = weight * factor;
        }
        if constexpr (DV)
          ap_sum_tile<COUNT, WIDTH, SLAB, false>(dv, weights, queries.second, task.column);
        if constexpr (DK)
          ap_sum_tile<COUNT, WIDTH, SLAB, false>(dk, dscores, queries.first, task.column);
      });
    }
    if constexpr (DK)
      ap_write_squares<SLAB>(ap_plane_of(a, a->dk, task.plane, a->keys), task.row, task.column, dk,
                             a->scale);
    if constexpr (DV)
      ap_write_squares<SLAB>(ap_plane_of(a, a->dv, task.plane, a->keys), task.row, task.column, dv,
                             1.0f);
  }
}
#endif

