/* Attention, one tile of scores at a time. Tiles are held transposed, with a query in each lane, so
 * a softmax needs no sum across lanes, and keys and values need no transposing.
 *
 * A tile has AP_TILE keys but fewer queries, so that a causal mask hides less of those it cuts. */
#define AP_QUERIES 32
#define AP_FOR_QUERIES(i) AP_SIMD for (int i = 0; i < AP_QUERIES; i++)

/* Where a backward pass has few planes, the keys are shared out in blocks of this many. */
#define AP_KEY_BLOCK (8 * AP_TILE)

/* A worker's workspace, and the tile of queries that it is at. Names in _t are transposed. */
typedef struct ap_bench {
  ap_i64 width, value_width; /* the depths, padded */
  ap_i64 plane, query, num_queries;
  ap_span visible, documents;                        /* the tile's keys, and its ids */
  float *scores, *dscores, *spare, *mask_t, *slopes; /* AP_TILE x AP_QUERIES */
  float *q, *q_t, *sum_t, *dout, *dout_t;            /* AP_QUERIES x the larger width */
  float *dk, *dv;                                    /* keys x their widths */
  ap_i64 kv_plane;
  const float *k, *v; /* keys x depth: that plane's, in place or in `room` */
  ap_span *key_tiles; /* the ids of each tile of its keys; none if all are padding */
  float *room;
} ap_bench;

AP_INLINE ap_i64 ap_padded(ap_i64 depth) { return (depth + AP_WIDTH - 1) / AP_WIDTH * AP_WIDTH; }

AP_INLINE ap_bench ap_lay_bench(const ap_attention *a, void *workspace) {
  ap_bench b = {ap_padded(a->k.depth), ap_padded(a->v.depth)};
  ap_i64 tile = AP_TILE * AP_QUERIES, strip = AP_QUERIES * ap_max_i64(b.width, b.value_width);
  b.key_tiles = workspace;
  float *next = (float *)(b.key_tiles + (ap_tiles(a->keys) + 3) / 4 * 4);
  b.scores = next, b.dscores = next + tile;
  b.spare = next + 2 * tile, b.mask_t = next + 3 * tile, b.slopes = next + 4 * tile;
  next += 5 * tile;
  b.q = next, b.q_t = next + strip, b.sum_t = next + 2 * strip;
  b.dout = next + 3 * strip, b.dout_t = next + 4 * strip;
  ap_i64 rows = a->dv.data ? a->keys : 0;
  b.dk = next + 5 * strip, b.dv = b.dk + rows * b.width, b.room = b.dv + rows * b.value_width;
  b.kv_plane = -1;
  return b;
}

AP_INLINE ap_window ap_rows_of(const ap_attention *a, const ap_heads *t, ap_i64 plane, ap_i64 row,
                               ap_i64 count) {
  return (ap_window){a->is_bf16, t->data, ap_row_at(t, plane, row), count, t->depth, t->row_stride};
}

AP_INLINE ap_window ap_query_rows(const ap_attention *a, const ap_bench *b, const ap_heads *t) {
  return ap_rows_of(a, t, b->plane, b->query, b->num_queries);
}

/* A plane of keys or values as dense floats: in place, or else copied into `room`. Every tile of
 * queries reads it, and rows that lie far apart would crowd into a few sets of the cache. */
AP_SHARED_CODE const float *ap_dense_plane(const ap_attention *a, const ap_heads *t, ap_i64 plane,
                                           float *room) {
  ap_window rows = ap_rows_of(a, t, plane, 0, a->keys);
  if (!a->is_bf16 && rows.row_stride == t->depth)
    return (const float *)rows.tensor + rows.first;
  ap_read_tile(room, a->keys, t->depth, rows, 1.0f);
  return room;
}

/* Whether the mask hides these keys from all queries and heads. */
AP_INLINE int ap_is_padding(const ap_attention *a, ap_i64 plane, ap_i64 key, ap_i64 count) {
  int is_hidden = a->has_mask && !a->mask_spans[1] && !a->mask_spans[2];
  for (ap_i64 j = key; is_hidden && j < key + count; j++)
    is_hidden = ap_get(a->is_bf16, a->mask, ap_mask_at(a, plane, 0, j)) == -AP_INFINITY;
  return is_hidden;
}

AP_SHARED_CODE void ap_read_keys(const ap_attention *a, ap_bench *b) {
  b->kv_plane = ap_kv_plane(a, b->plane);
  b->k = ap_dense_plane(a, &a->k, b->kv_plane, b->room);
  b->v = ap_dense_plane(a, &a->v, b->kv_plane, b->room + a->keys * a->k.depth);
  for (ap_i64 key = 0; key < a->keys; key += AP_TILE) {
    ap_i64 count = ap_min_i64(AP_TILE, a->keys - key);
    ap_span *ids = &b->key_tiles[key / AP_TILE];
    *ids = a->has_documents ? ap_documents_of(a, 1, b->plane / a->heads, key, count) : (ap_span){0};
    if (ap_is_padding(a, b->plane, key, count))
      *ids = (ap_span){AP_I64_MAX, -AP_I64_MAX - 1};
  }
}

AP_SHARED_CODE void ap_go_to_queries(const ap_attention *a, ap_bench *b, ap_i64 plane,
                                     ap_i64 query) {
  b->plane = plane;
  b->query = query;
  b->num_queries = ap_min_i64(AP_QUERIES, a->queries - query);
  b->visible = ap_visible_keys(a, query, AP_QUERIES);
  if (a->has_documents)
    b->documents = ap_documents_of(a, 0, plane / a->heads, query, b->num_queries);
  if (b->kv_plane != ap_kv_plane(a, plane))
    ap_read_keys(a, b);
}

AP_INLINE void ap_read_queries(const ap_attention *a, const ap_bench *b) {
  ap_read_tile(b->q, AP_QUERIES, b->width, ap_query_rows(a, b, &a->q), a->scale);
  ap_transpose(b->q_t, b->q, AP_QUERIES, b->width);
}

/* The first tile from `key` up to `end` in which some query may see a key, or an empty one. It ends
 * on a multiple of AP_TILE, so it is the same whoever asks, or else where the keys' positions jump.
 */
AP_SHARED_CODE ap_span ap_next_keys(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                    ap_i64 end) {
  key = ap_max_i64(key, b->visible.begin), end = ap_min_i64(end, b->visible.end);
  while (key < end && !ap_may_share_a_document(b->documents, b->key_tiles[key / AP_TILE]))
    key += AP_TILE - key % AP_TILE;
  end = ap_min_i64(end, key + AP_TILE - key % AP_TILE);
  return (ap_span){key, key < a->key_order.split ? ap_min_i64(end, a->key_order.split) : end};
}

#define AP_FOR_KEY_TILES(keys, from, to)                                                           \
  for (ap_span keys = ap_next_keys(a, b, from, to); keys.begin < keys.end;                         \
       keys = ap_next_keys(a, b, keys.end, to))

/* to[count, queries] = rows[count, depth] of_queries[depth, queries] */
AP_INLINE void ap_dot_keys(float *to, const float *rows, ap_i64 count, ap_i64 depth,
                           const float *of_queries) {
  ap_multiply((ap_product){to, rows, depth, 1, of_queries, count, depth, AP_QUERIES, 0});
}

/* sum_t[depth, queries] += rows^T[depth, count] weights[count, queries] */
AP_INLINE void ap_sum_keys(const ap_bench *b, const float *rows, ap_i64 count, ap_i64 depth,
                           const float *weights) {
  ap_multiply((ap_product){b->sum_t, rows, 1, depth, weights, depth, count, AP_QUERIES, 1});
}

/* to[count, width] += weights[count, queries] rows[queries, width] */
AP_INLINE void ap_sum_queries(const ap_bench *b, float *to, const float *weights, ap_i64 count,
                              ap_i64 width, const float *rows) {
  ap_multiply((ap_product){to, weights, AP_QUERIES, 1, rows, count, b->num_queries, width, 1});
}

AP_SHARED_CODE void ap_cap_scores(const ap_attention *a, const ap_bench *b, ap_i64 count) {
  const ap_attention own = *a; /* which no store can alias */
  float *scores = b->scores, *slopes = b->slopes;
  for (ap_i64 j = 0; j < count; j++, scores += AP_QUERIES, slopes += AP_QUERIES)
    AP_FOR_QUERIES(i) scores[i] = ap_capped(&own, scores[i], &slopes[i]);
}

AP_SHARED_CODE void ap_add_mask(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                ap_i64 count) {
  ap_i64 first = ap_mask_at(a, b->plane, b->query, key);
  if (!a->mask_spans[2]) {
    for (ap_i64 j = 0; j < count; j++) {
      float added = ap_get(a->is_bf16, a->mask, first + (a->mask_spans[3] ? j : 0));
      float *scores = b->scores + j * AP_QUERIES;
      AP_FOR_QUERIES(i) scores[i] += added;
    }
    return;
  }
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

/* Most tiles lie between the diagonal and the window's edge, and have nothing to hide. */
AP_SHARED_CODE void ap_hide_by_position(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                        ap_i64 count) {
  if (ap_visible_keys(a, b->query, 1).end >= key + count &&
      ap_visible_keys(a, b->query + b->num_queries - 1, 1).begin <= key)
    return;
  ap_i64 first = ap_position(&a->key_order, key), ahead = a->causal ? 1 : a->window;
  int begin[AP_QUERIES], end[AP_QUERIES];
  for (int i = 0; i < AP_QUERIES; i++) {
    ap_i64 own = ap_position(&a->query_order, b->query + i) - first;
    begin[i] = a->window ? (int)ap_max_i64(ap_min_i64(own - a->window + 1, AP_TILE), 0) : 0;
    end[i] = (int)ap_max_i64(ap_min_i64(own + ahead, AP_TILE), 0);
  }
  float *scores = b->scores;
  for (int j = 0; j < count; j++, scores += AP_QUERIES)
    AP_FOR_QUERIES(i)
      scores[i] = ap_select((j < begin[i]) | (j >= end[i]), -AP_INFINITY, scores[i]);
}

AP_SHARED_CODE void ap_hide_other_documents(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                            ap_i64 count) {
  ap_span others = b->key_tiles[key / AP_TILE];
  if (ap_min_i64(others.begin, b->documents.begin) == ap_max_i64(others.end, b->documents.end))
    return;
  ap_i64 batch = b->plane / a->heads, own[AP_QUERIES] = {0};
  for (ap_i64 i = 0; i < b->num_queries; i++)
    own[i] = ap_query_document(a, batch, b->query + i);
  float *scores = b->scores;
  for (ap_i64 j = 0; j < count; j++, scores += AP_QUERIES) {
    ap_i64 id = ap_key_document(a, batch, key + j);
    AP_FOR_QUERIES(i) scores[i] = ap_select(own[i] != id, -AP_INFINITY, scores[i]);
  }
}

/* Fills b->scores for `count` keys. */
AP_SHARED_CODE void ap_score(const ap_attention *a, const ap_bench *b, ap_i64 key, ap_i64 count) {
  ap_dot_keys(b->scores, b->k + key * a->k.depth, count, a->k.depth, b->q_t);
  if (a->softcap != 0.0f)
    ap_cap_scores(a, b, count);
  if (a->has_mask)
    ap_add_mask(a, b, key, count);
  ap_hide_by_position(a, b, key, count);
  if (a->has_documents)
    ap_hide_other_documents(a, b, key, count);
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
    first[i] = ap_draw_at(a, b->plane, b->query + i, key);
  float *factors = b->mask_t;
  for (ap_i64 j = 0; j < count; j++, factors += AP_QUERIES)
    AP_FOR_QUERIES(i) factors[i] = ap_kept(&own, first[i] + j);
}

AP_SHARED_CODE void ap_scale_tile(float *tile, ap_i64 count, const float *factors) {
  for (ap_i64 j = 0; j < count; j++, tile += AP_QUERIES, factors += AP_QUERIES)
    AP_FOR_QUERIES(i) tile[i] *= factors[i];
}

AP_SHARED_CODE void ap_scale_queries(float *tile, ap_i64 rows, const float *factors) {
  for (ap_i64 j = 0; j < rows; j++, tile += AP_QUERIES)
    AP_FOR_QUERIES(i) tile[i] *= factors[i];
}

AP_INLINE void ap_write_sum(const ap_attention *a, const ap_bench *b, const ap_heads *to,
                            float scale) {
  ap_transpose(b->q, b->sum_t, ap_padded(to->depth), AP_QUERIES);
  ap_write_rows(ap_query_rows(a, b, to), b->q, ap_padded(to->depth), scale);
}

/* Keeps a running maximum, and rescales the sums whenever it grows. */
AP_INLINE void ap_forward_tile(const ap_attention *a, const ap_bench *b) {
  float top[AP_QUERIES], shift[AP_QUERIES], total[AP_QUERIES] = {0};
  AP_FOR_QUERIES(i) top[i] = -AP_INFINITY;
  ap_read_queries(a, b);
  ap_clear(b->sum_t, AP_QUERIES * b->value_width);
  AP_FOR_KEY_TILES(keys, 0, a->keys) {
    ap_i64 key = keys.begin, count = keys.end - key;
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
      ap_scale_tile(b->scores, count, b->mask_t);
    }
    if (key > b->visible.begin)
      ap_scale_queries(b->sum_t, a->v.depth, decay);
    ap_sum_keys(b, b->v + key * a->v.depth, count, a->v.depth, b->scores);
  }
  AP_FOR_QUERIES(i) top[i] += ap_log(total[i]);
  for (ap_i64 i = 0; i < b->num_queries; i++)
    ((float *)a->lse)[b->plane * a->queries + b->query + i] = top[i];
  AP_FOR_QUERIES(i) total[i] = ap_inverse(total[i]);
  ap_scale_queries(b->sum_t, a->v.depth, total);
  ap_write_sum(a, b, &a->out, 1.0f);
}

/* Workers take the tiles of each plane in turn, since under a causal mask they differ in cost. */
#define AP_FOR_TURNS(plane, planes, row, rows, step)                                               \
  for (ap_i64 plane = 0; plane < (planes); plane++)                                                \
    for (ap_i64 row = (plane + worker) % workers * (step); row < (rows); row += workers * (step))

AP_SHARED_CODE void ap_attend(const ap_attention *a, void *workspace, ap_i64 worker,
                              ap_i64 workers) {
  ap_bench b = ap_lay_bench(a, workspace);
  AP_FOR_TURNS(plane, a->batch * a->heads, query, a->queries, AP_QUERIES) {
    ap_go_to_queries(a, &b, plane, query);
    ap_forward_tile(a, &b);
  }
}

/* Writes b->dscores, for `count` keys from `key` on. */
AP_INLINE void ap_write_dscores(const ap_attention *a, const ap_bench *b, ap_i64 key,
                                ap_i64 count) {
  ap_i64 first = (b->plane * a->queries + b->query) * a->keys + key;
  ap_transpose(b->spare, b->dscores, AP_TILE, AP_QUERIES);
  ap_write_rows((ap_window){a->is_bf16, a->dscores, first, b->num_queries, count, a->keys},
                b->spare, AP_TILE, 1.0f);
}

AP_INLINE void ap_clear_dscores(const ap_attention *a, const ap_bench *b) {
  ap_i64 first = (b->plane * a->queries + b->query) * a->keys;
  for (ap_i64 i = 0; i < b->num_queries * a->keys; i++)
    ap_put(a->is_bf16, a->dscores, first + i, 0.0f);
}

/* weights = exp(scores - shift) norm, and dscores = weights (dout v^T - delta). */
typedef struct ap_query_facts {
  float shift[AP_QUERIES], norm[AP_QUERIES], delta[AP_QUERIES];
  int is_coarse; /* otherwise the norms are 1 */
} ap_query_facts;

/* Also reads dout. */
AP_INLINE void ap_find_facts(const ap_attention *a, const ap_bench *b, ap_query_facts *f) {
  ap_read_tile(b->dout, AP_QUERIES, b->value_width, ap_query_rows(a, b, &a->out), 1.0f);
  ap_transpose(b->sum_t, b->dout, AP_QUERIES, b->value_width);
  ap_read_tile(b->dout, AP_QUERIES, b->value_width, ap_query_rows(a, b, &a->dout), 1.0f);
  ap_transpose(b->dout_t, b->dout, AP_QUERIES, b->value_width);
  for (ap_i64 at = 0; at < a->v.depth * AP_QUERIES; at += AP_QUERIES)
    AP_FOR_QUERIES(i) f->delta[i] = ap_fma(b->sum_t[at + i], b->dout_t[at + i], f->delta[i]);
  for (ap_i64 i = 0; i < b->num_queries; i++) {
    f->shift[i] = ap_shift(((const float *)a->lse)[b->plane * a->queries + b->query + i]);
    f->is_coarse |= ap_is_coarse(a, f->shift[i]);
  }
  AP_FOR_KEY_TILES(keys, 0, f->is_coarse ? a->keys : 0) {
    ap_score(a, b, keys.begin, keys.end - keys.begin);
    ap_weigh(b, keys.end - keys.begin, f->shift, f->norm);
  }
  AP_FOR_QUERIES(i) f->norm[i] = ap_inverse(f->norm[i]);
}

enum { AP_WANTS_DQ = 1, AP_WANTS_DKV = 2 };

/* Writes the queries' dq, for which `block` has all keys, or adds to the block's dk and dv. */
AP_SHARED_CODE void ap_backward_tile(const ap_attention *a, const ap_bench *b, ap_span block,
                                     int wants) {
  ap_query_facts f = {{0}};
  ap_read_queries(a, b);
  ap_find_facts(a, b, &f);
  ap_clear(b->sum_t, AP_QUERIES * b->width);
  if (a->has_dscores && wants & AP_WANTS_DQ)
    ap_clear_dscores(a, b);
  AP_FOR_KEY_TILES(keys, block.begin, block.end) {
    ap_i64 key = keys.begin, count = keys.end - key, row = key - block.begin;
    float unused[AP_QUERIES] = {0};
    ap_score(a, b, key, count);
    ap_weigh(b, count, f.shift, unused);
    if (f.is_coarse)
      ap_scale_queries(b->scores, count, f.norm);
    ap_dot_keys(b->dscores, b->v + key * a->v.depth, count, a->v.depth, b->dout_t);
    if (a->has_dropout) {
      ap_draw(a, b, key, count);
      ap_scale_tile(b->dscores, count, b->mask_t);
    }
    float *dscores = b->dscores;
    const float *weights = b->scores;
    for (ap_i64 j = 0; j < count; j++, dscores += AP_QUERIES, weights += AP_QUERIES)
      AP_FOR_QUERIES(i) dscores[i] = weights[i] * (dscores[i] - f.delta[i]);
    if (a->has_dscores && wants & AP_WANTS_DQ)
      ap_write_dscores(a, b, key, count);
    if (a->softcap != 0.0f)
      ap_scale_tile(b->dscores, count, b->slopes);
    if (wants & AP_WANTS_DKV) {
      if (a->has_dropout)
        ap_scale_tile(b->scores, count, b->mask_t);
      ap_sum_queries(b, b->dv + row * b->value_width, b->scores, count, b->value_width, b->dout);
      ap_sum_queries(b, b->dk + row * b->width, b->dscores, count, b->width, b->q);
    }
    if (wants & AP_WANTS_DQ)
      ap_sum_keys(b, b->k + key * a->k.depth, count, a->k.depth, b->dscores);
  }
  if (wants & AP_WANTS_DQ)
    ap_write_sum(a, b, &a->dq, a->scale);
}

/* One worker does all that adds to a block of dk and dv, so the order of the sums is fixed. */
AP_SHARED_CODE void ap_backward_block(const ap_attention *a, ap_bench *b, ap_i64 kv_plane,
                                      ap_span block, int wants) {
  ap_i64 count = block.end - block.begin, end = ap_reader_plane(a, kv_plane, 1);
  ap_span queries = {0, a->queries};
  if (!(wants & AP_WANTS_DQ))
    queries = ap_seeing_queries(a, block.begin, count);
  queries.begin -= queries.begin % AP_QUERIES;
  ap_clear(b->dk, count * b->width);
  ap_clear(b->dv, count * b->value_width);
  for (ap_i64 plane = ap_reader_plane(a, kv_plane, 0); plane < end; plane++) {
    for (ap_i64 query = queries.begin; query < queries.end; query += AP_QUERIES) {
      ap_go_to_queries(a, b, plane, query);
      ap_span first = ap_next_keys(a, b, block.begin, block.end);
      if (first.begin < first.end || wants & AP_WANTS_DQ)
        ap_backward_tile(a, b, block, wants);
    }
  }
  ap_write_rows(ap_rows_of(a, &a->dk, kv_plane, block.begin, count), b->dk, b->width, 1.0f);
  ap_write_rows(ap_rows_of(a, &a->dv, kv_plane, block.begin, count), b->dv, b->value_width, 1.0f);
}

/* A worker that has whole planes needs five products for a tile. Where too few planes would leave
 * workers idle, dq is shared out by queries and dk and dv by keys, which takes seven. Both ways add
 * the same terms in the same order. */
AP_SHARED_CODE void ap_attend_backward(const ap_attention *a, void *workspace, ap_i64 worker,
                                       ap_i64 workers) {
  ap_bench b = ap_lay_bench(a, workspace);
  const ap_i64 planes = a->batch * a->kv_heads;
  const ap_span all = {0, a->keys};
  if (5 * workers * ((planes + workers - 1) / workers) <= 7 * planes) {
    AP_FOR_ITEMS(plane, planes) ap_backward_block(a, &b, plane, all, AP_WANTS_DQ | AP_WANTS_DKV);
    return;
  }
  AP_FOR_TURNS(plane, planes, key, a->keys, AP_KEY_BLOCK) {
    const ap_span block = {key, ap_min_i64(key + AP_KEY_BLOCK, a->keys)};
    ap_backward_block(a, &b, plane, block, AP_WANTS_DKV);
  }
  AP_FOR_TURNS(plane, a->batch * a->heads, query, a->queries, AP_QUERIES) {
    ap_go_to_queries(a, &b, plane, query);
    ap_backward_tile(a, &b, all, AP_WANTS_DQ);
  }
}

