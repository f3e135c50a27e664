/* Attention, one tile of scores at a time. Tiles are held transposed, with a query in each lane, so
 * a softmax needs no sum across lanes, and keys and values need no transposing.
 *
 * A tile has AP_TILE keys but fewer queries, so that a causal mask hides less of those it cuts. */
#define AP_QUERIES 32
#define AP_FOR_QUERIES(i) AP_SIMD for (int i = 0; i < AP_QUERIES; i++)

/* A worker's workspace, and the tile of queries that it is at. Names in _t are transposed. */
typedef struct ap_bench {
  ap_i64 width; /* the depth, padded */
  ap_i64 plane, query, num_queries;
  float *scores, *dscores, *spare, *mask_t; /* AP_TILE x AP_QUERIES */
  float *q, *q_t, *sum_t, *dout, *dout_t;   /* AP_QUERIES x width */
  float *dk, *dv;                           /* keys x width */
  ap_i64 kv_plane;
  const float *k, *v; /* keys x depth: that plane's, in place or in `room` */
  float *room;
} ap_bench;

AP_INLINE ap_bench ap_lay_bench(const ap_attention *a, float *next) {
  ap_bench b = {(a->depth + AP_WIDTH - 1) / AP_WIDTH * AP_WIDTH};
  ap_i64 tile = AP_TILE * AP_QUERIES, strip = AP_QUERIES * b.width;
  b.scores = next, b.dscores = next + tile;
  b.spare = next + 2 * tile, b.mask_t = next + 3 * tile;
  next += 4 * tile;
  b.q = next, b.q_t = next + strip, b.sum_t = next + 2 * strip;
  b.dout = next + 3 * strip, b.dout_t = next + 4 * strip;
  ap_i64 gradient = a->dv.data ? a->keys * b.width : 0;
  b.dk = next + 5 * strip, b.dv = b.dk + gradient, b.room = b.dv + gradient;
  b.kv_plane = -1;
  return b;
}

AP_INLINE ap_window ap_rows_of(const ap_attention *a, const ap_heads *t, ap_i64 plane, ap_i64 row,
                               ap_i64 count) {
  return (ap_window){a->is_bf16, t->data, ap_row_at(t, plane, row), count, a->depth, t->row_stride};
}

AP_INLINE ap_window ap_query_rows(const ap_attention *a, const ap_bench *b, const ap_heads *t) {
  return ap_rows_of(a, t, b->plane, b->query, b->num_queries);
}

/* A plane of keys or values as dense floats: in place, or else copied into `room`. Every tile of
 * queries reads it, and rows that lie far apart would crowd into a few sets of the cache. */
AP_SHARED_CODE const float *ap_dense_plane(const ap_attention *a, const ap_heads *t, ap_i64 plane,
                                           float *room) {
  ap_window rows = ap_rows_of(a, t, plane, 0, a->keys);
  if (!a->is_bf16 && rows.row_stride == a->depth)
    return (const float *)rows.tensor + rows.first;
  ap_read_tile(room, a->keys, a->depth, rows, 1.0f);
  return room;
}

AP_INLINE void ap_read_queries(const ap_attention *a, ap_bench *b, ap_i64 plane, ap_i64 query) {
  b->plane = plane;
  b->query = query;
  b->num_queries = ap_min_i64(AP_QUERIES, a->queries - query);
  ap_read_tile(b->q, AP_QUERIES, b->width, ap_query_rows(a, b, &a->q), a->scale);
  ap_transpose(b->q_t, b->q, AP_QUERIES, b->width);
  if (b->kv_plane == ap_kv_plane(a, plane))
    return;
  b->kv_plane = ap_kv_plane(a, plane);
  b->k = ap_dense_plane(a, &a->k, b->kv_plane, b->room);
  b->v = ap_dense_plane(a, &a->v, b->kv_plane, b->room + a->keys * a->depth);
}

/* to[count, queries] = rows[count, depth] of_queries[depth, queries] */
AP_INLINE void ap_dot_keys(const ap_attention *a, float *to, const float *rows, ap_i64 count,
                           const float *of_queries) {
  ap_multiply((ap_product){to, rows, a->depth, 1, of_queries, count, a->depth, AP_QUERIES, 0});
}

/* sum_t[depth, queries] += rows^T[depth, count] weights[count, queries] */
AP_INLINE void ap_sum_keys(const ap_attention *a, const ap_bench *b, const float *rows,
                           ap_i64 count, const float *weights) {
  ap_multiply((ap_product){b->sum_t, rows, 1, a->depth, weights, a->depth, count, AP_QUERIES, 1});
}

/* to[count, width] += weights[count, queries] rows[queries, width] */
AP_INLINE void ap_sum_queries(const ap_bench *b, float *to, const float *weights, ap_i64 count,
                              const float *rows) {
  ap_multiply((ap_product){to, weights, AP_QUERIES, 1, rows, count, b->num_queries, b->width, 1});
}

/* Fills b->scores for `count` keys, and returns the keys' rows. */
AP_SHARED_CODE const float *ap_score(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                     ap_i64 count) {
  const float *k = b->k + key * a->depth;
  ap_dot_keys(a, b->scores, k, count, b->q_t);
  if (a->has_mask) {
    ap_i64 first = ap_mask_at(a, b->plane, b->query, key);
    ap_i64 stride = ap_mask_at(a, b->plane, b->query + 1, key) - first;
    ap_i64 columns = a->mask_spans[3] ? count : 1;
    ap_window mask = {a->is_bf16, a->mask, first, b->num_queries, columns, stride};
    ap_read_tile(b->spare, AP_QUERIES, AP_TILE, mask, 1.0f);
    ap_transpose(b->mask_t, b->spare, AP_QUERIES, AP_TILE);
    for (ap_i64 j = 0; j < count; j++) {
      float *scores = b->scores + j * AP_QUERIES, *added = b->mask_t + j % columns * AP_QUERIES;
      AP_FOR_QUERIES(i) scores[i] += added[i];
    }
  }
  ap_i64 diagonal = a->first_query + b->query - key;
  for (ap_i64 j = ap_max_i64(diagonal + 1, 0); a->causal && j < count; j++) {
    float *scores = b->scores + j * AP_QUERIES;
    int hidden = (int)(j - diagonal);
    AP_FOR_QUERIES(i) scores[i] = ap_select(i < hidden, -AP_INFINITY, scores[i]);
  }
  return k;
}

/* Turns b->scores into weights, and adds each query's to `total`. */
AP_SHARED_CODE void ap_weigh(const ap_bench *b, ap_i64 count, const float *shift, float *total) {
  float sum[AP_QUERIES] = {0}, *scores = b->scores;
  for (ap_i64 j = 0; j < count; j++, scores += AP_QUERIES) {
    AP_FOR_QUERIES(i) {
      scores[i] = ap_weight(scores[i] - shift[i]);
      sum[i] += scores[i];
    }
  }
  AP_FOR_QUERIES(i) total[i] += sum[i];
}

/* Fills b->mask_t, which the scores no longer need, with dropout's factors. */
AP_SHARED_CODE void ap_draw(const ap_attention *a, const ap_bench *b, ap_i64 key, ap_i64 count) {
  const ap_attention own = *a; /* which no store can alias */
  ap_i64 first[AP_QUERIES];
  for (int i = 0; i < AP_QUERIES; i++)
    first[i] = ap_first_draw(a, b->plane, b->query + i) + key;
  float *factors = b->mask_t;
  for (ap_i64 j = 0; j < count; j++, factors += AP_QUERIES)
    AP_FOR_QUERIES(i) factors[i] = ap_kept(&own, first[i] + j);
}

AP_SHARED_CODE void ap_drop(const ap_bench *b, float *tile, ap_i64 count) {
  const float *factors = b->mask_t;
  for (ap_i64 j = 0; j < count; j++, tile += AP_QUERIES, factors += AP_QUERIES)
    AP_FOR_QUERIES(i) tile[i] *= factors[i];
}

AP_SHARED_CODE void ap_scale_queries(float *tile, ap_i64 rows, const float *factors) {
  for (ap_i64 j = 0; j < rows; j++, tile += AP_QUERIES)
    AP_FOR_QUERIES(i) tile[i] *= factors[i];
}

AP_INLINE void ap_write_sum(const ap_attention *a, const ap_bench *b, const ap_heads *to,
                            float scale) {
  ap_transpose(b->q, b->sum_t, b->width, AP_QUERIES);
  ap_write_rows(ap_query_rows(a, b, to), b->q, b->width, scale);
}

/* Keeps a running maximum, and rescales the sums whenever it grows. */
AP_INLINE void ap_forward_tile(const ap_attention *a, const ap_bench *b) {
  float top[AP_QUERIES], shift[AP_QUERIES], total[AP_QUERIES] = {0};
  AP_FOR_QUERIES(i) top[i] = -AP_INFINITY;
  ap_clear(b->sum_t, AP_QUERIES * b->width);
  for (ap_i64 key = 0, end = ap_visible_keys(a, b->query, AP_QUERIES); key < end; key += AP_TILE) {
    ap_i64 count = ap_min_i64(AP_TILE, end - key);
    float decay[AP_QUERIES];
    ap_score(a, b, key, count);
    AP_FOR_QUERIES(i) decay[i] = top[i];
    for (const float *s = b->scores; s < b->scores + count * AP_QUERIES; s += AP_QUERIES)
      AP_FOR_QUERIES(i) top[i] = ap_select(s[i] > top[i], s[i], top[i]);
    AP_FOR_QUERIES(i) {
      shift[i] = ap_shift(top[i]);
      decay[i] = ap_weight(decay[i] - shift[i]);
      total[i] *= decay[i];
    }
    ap_weigh(b, count, shift, total);
    if (a->has_dropout) {
      ap_draw(a, b, key, count);
      ap_drop(b, b->scores, count);
    }
    if (key > 0)
      ap_scale_queries(b->sum_t, a->depth, decay);
    ap_sum_keys(a, b, b->v + key * a->depth, count, b->scores);
  }
  AP_FOR_QUERIES(i) top[i] += ap_log(total[i]);
  for (ap_i64 i = 0; i < b->num_queries; i++)
    ((float *)a->lse)[b->plane * a->queries + b->query + i] = top[i];
  AP_FOR_QUERIES(i) total[i] = ap_inverse(total[i]);
  ap_scale_queries(b->sum_t, a->depth, total);
  ap_write_sum(a, b, &a->out, 1.0f);
}

/* Workers take tiles in turn, since under a causal mask later ones cost more. */
AP_SHARED_CODE void ap_attend(const ap_attention *a, void *workspace, ap_i64 worker,
                              ap_i64 workers) {
  ap_bench b = ap_lay_bench(a, workspace);
  for (ap_i64 plane = 0; plane < a->batch * a->heads; plane++) {
    ap_i64 query = (plane + worker) % workers * AP_QUERIES;
    for (; query < a->queries; query += workers * AP_QUERIES) {
      ap_read_queries(a, &b, plane, query);
      ap_forward_tile(a, &b);
    }
  }
}

/* Writes the tile of dscores at `key`, of which `count` keys are visible. */
AP_INLINE void ap_write_dscores(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                ap_i64 count) {
  ap_i64 first = (b->plane * a->queries + b->query) * a->keys + key;
  ap_i64 columns = ap_min_i64(AP_TILE, a->keys - key);
  ap_clear(b->dscores + count * AP_QUERIES, (AP_TILE - count) * AP_QUERIES);
  ap_transpose(b->spare, b->dscores, AP_TILE, AP_QUERIES);
  ap_write_rows((ap_window){a->is_bf16, a->dscores, first, b->num_queries, columns, a->keys},
                b->spare, AP_TILE, 1.0f);
}

/* dscores = weights (dout v^T - delta), where delta is the dot product of out and dout. */
AP_INLINE void ap_backward_tile(const ap_attention *a, const ap_bench *b) {
  float shift[AP_QUERIES] = {0}, delta[AP_QUERIES] = {0}, norm[AP_QUERIES] = {0};
  ap_read_tile(b->dout, AP_QUERIES, b->width, ap_query_rows(a, b, &a->out), 1.0f);
  ap_transpose(b->sum_t, b->dout, AP_QUERIES, b->width);
  ap_read_tile(b->dout, AP_QUERIES, b->width, ap_query_rows(a, b, &a->dout), 1.0f);
  ap_transpose(b->dout_t, b->dout, AP_QUERIES, b->width);
  for (ap_i64 at = 0; at < a->depth * AP_QUERIES; at += AP_QUERIES)
    AP_FOR_QUERIES(i) delta[i] = ap_fma(b->sum_t[at + i], b->dout_t[at + i], delta[i]);

  int is_coarse = 0;
  for (ap_i64 i = 0; i < b->num_queries; i++) {
    shift[i] = ap_shift(((const float *)a->lse)[b->plane * a->queries + b->query + i]);
    is_coarse |= ap_is_coarse(shift[i]);
  }
  ap_i64 end = ap_visible_keys(a, b->query, AP_QUERIES), key;
  for (key = 0; is_coarse && key < end; key += AP_TILE) {
    ap_score(a, b, key, ap_min_i64(AP_TILE, end - key));
    ap_weigh(b, ap_min_i64(AP_TILE, end - key), shift, norm);
  }
  AP_FOR_QUERIES(i) norm[i] = ap_inverse(norm[i]);

  ap_clear(b->sum_t, AP_QUERIES * b->width);
  for (key = 0; key < end; key += AP_TILE) {
    ap_i64 count = ap_min_i64(AP_TILE, end - key);
    float unused[AP_QUERIES] = {0};
    const float *k = ap_score(a, b, key, count);
    ap_weigh(b, count, shift, unused);
    if (is_coarse)
      ap_scale_queries(b->scores, count, norm);
    ap_dot_keys(a, b->dscores, b->v + key * a->depth, count, b->dout_t);
    if (a->has_dropout) {
      ap_draw(a, b, key, count);
      ap_drop(b, b->dscores, count);
    }
    float *dscores = b->dscores;
    const float *weights = b->scores;
    for (ap_i64 j = 0; j < count; j++, dscores += AP_QUERIES, weights += AP_QUERIES)
      AP_FOR_QUERIES(i) dscores[i] = weights[i] * (dscores[i] - delta[i]);
    if (a->has_dropout)
      ap_drop(b, b->scores, count);
    ap_sum_queries(b, b->dv + key * b->width, b->scores, count, b->dout);
    ap_sum_queries(b, b->dk + key * b->width, b->dscores, count, b->q);
    ap_sum_keys(a, b, k, count, b->dscores);
    if (a->has_dscores)
      ap_write_dscores(a, b, key, count);
  }
  for (; a->has_dscores && key < a->keys; key += AP_TILE)
    ap_write_dscores(a, b, key, 0);
  ap_write_sum(a, b, &a->dq, a->scale);
}

/* One worker does all that adds to a head of dk and dv, so the order of the sums is fixed. */
AP_SHARED_CODE void ap_attend_backward(const ap_attention *a, void *workspace, ap_i64 worker,
                                       ap_i64 workers) {
  ap_bench b = ap_lay_bench(a, workspace);
  AP_FOR_ITEMS(kv_plane, a->batch * a->kv_heads) {
    ap_clear(b.dk, 2 * (b.dv - b.dk));
    ap_i64 end = ap_reader_plane(a, kv_plane, 1);
    for (ap_i64 plane = ap_reader_plane(a, kv_plane, 0); plane < end; plane++) {
      for (ap_i64 query = 0; query < a->queries; query += AP_QUERIES) {
        ap_read_queries(a, &b, plane, query);
        ap_backward_tile(a, &b);
      }
    }
    ap_write_rows(ap_rows_of(a, &a->dk, kv_plane, 0, a->keys), b.dk, b.width, 1.0f);
    ap_write_rows(ap_rows_of(a, &a->dv, kv_plane, 0, a->keys), b.dv, b.width, 1.0f);
  }
}

