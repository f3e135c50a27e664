/* Attention without tensor cores, in tiles. A block of 16 x 16 threads holds one tile of scores in
 * registers, 4 x 4 in each thread, and passes the operands through two tiles of shared memory. It
 * sums CHUNKS tiles of the result's depth; a deeper result takes several blocks, each for one slab.
 *
 * Padding the rows spreads the threads' 16-byte reads over all the banks. */
struct alignas(16) ap_quad {
  float lanes[4];
};
typedef ap_quad ap_tile[AP_TILE][AP_TILE / 4 + 1];
typedef float ap_patch[4][4];

#define AP_FOR_4(i) AP_UNROLL for (int i = 0; i < 4; i++)
#define AP_FOR_CHUNKS(chunk) AP_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)

/* Where a thread's patch of scores lies in the tile. */
AP_INLINE int ap_patch_row(int i) { return threadIdx.x / 16 * 4 + i; }
AP_INLINE int ap_patch_column(int j) { return threadIdx.x % 16 + 16 * j; }

AP_INLINE float ap_add_floats(float a, float b) { return a + b; }
AP_INLINE float ap_row_sum(float value) { return ap_fold<float, 16, ap_add_floats>(value); }

/* Up to a tile of rows of q, k, v or their like. */
struct ap_rows {
  void *tensor;
  ap_i64 first, stride, depth;
  int count;
};

AP_INLINE ap_rows ap_rows_of(const ap_heads &t, ap_i64 plane, ap_i64 length, ap_i64 row) {
  return {t.data, ap_row_at(&t, plane, row), t.row_stride, t.depth,
          (int)ap_min_i64(AP_TILE, length - row)};
}

template <typename T> AP_INLINE ap_quad ap_read_quad(ap_rows from, int row, ap_i64 column) {
  ap_quad quad = {};
  if (row >= from.count || column >= from.depth)
    return quad;
  const T *place = (const T *)from.tensor + from.first + row * from.stride + column;
  if (from.depth % 4 == 0) {
    const ap_pack<T, 4> pack = ap_load<4>(place, 4);
    AP_FOR_4(i) quad.lanes[i] = pack.lanes[i];
  } else {
    AP_FOR_LANES(i, 4, from.depth - column) quad.lanes[i] = ap_read(place + i);
  }
  return quad;
}

/* Copies a tile of the depth, from `column` on, with zeros beyond the rows and the depth. */
template <typename T> AP_INLINE void ap_stage(ap_tile to, ap_rows from, ap_i64 column) {
  const int quad = threadIdx.x % 16;
  AP_FOR_4(i) {
    to[ap_patch_row(i)][quad] = ap_read_quad<T>(from, ap_patch_row(i), column + 4 * quad);
  }
}

/* dots = left right^T */
template <typename T>
AP_INLINE void ap_dot(ap_tile *tiles, ap_rows left, ap_rows right, ap_patch dots) {
  AP_FOR_4(i) AP_FOR_4(j) dots[i][j] = 0.0f;
  for (ap_i64 column = 0; column < left.depth; column += AP_TILE) {
    __syncthreads();
    ap_stage<T>(tiles[0], left, column);
    ap_stage<T>(tiles[1], right, column);
    __syncthreads();
    const bool has_rows = ap_patch_row(0) < left.count;
    const int quads = has_rows ? ap_min_i64(AP_TILE, left.depth - column + 3) / 4 : 0;
    _Pragma("unroll 2") for (int quad = 0; quad < quads; quad++) {
      ap_quad x[4], y[4];
      AP_FOR_4(i) x[i] = tiles[0][ap_patch_row(i)][quad], y[i] = tiles[1][ap_patch_column(i)][quad];
      AP_FOR_4(d) AP_FOR_4(i) AP_FOR_4(j) {
        dots[i][j] = ap_fma(x[i].lanes[d], y[j].lanes[d], dots[i][j]);
      }
    }
  }
}

/* sums += weights rows, for the slab that starts at `column`. A thread's sums are four adjacent
 * columns of each chunk. */
template <typename T, int CHUNKS>
AP_INLINE void ap_sum_rows(ap_tile *tiles, ap_patch weights, ap_rows rows, ap_i64 column,
                           ap_patch *sums) {
  AP_FOR_CHUNKS(chunk) {
    __syncthreads();
    if (chunk == 0) {
      AP_FOR_4(i) AP_FOR_4(j) {
        const int at = ap_patch_column(j);
        tiles[0][ap_patch_row(i)][at / 4].lanes[at % 4] = weights[i][j];
      }
    }
    ap_stage<T>(tiles[1], rows, column + chunk * AP_TILE);
    __syncthreads();
    const bool has_columns = column + chunk * AP_TILE + threadIdx.x % 16 * 4 < rows.depth;
    const int quads = has_columns ? (rows.count + 3) / 4 : 0;
    _Pragma("unroll 2") for (int quad = 0; quad < quads; quad++) {
      ap_quad x[4], y[4];
      AP_FOR_4(i) {
        x[i] = tiles[0][ap_patch_row(i)][quad];
        y[i] = tiles[1][4 * quad + i][threadIdx.x % 16];
      }
      AP_FOR_4(k) AP_FOR_4(i) AP_FOR_4(j) {
        sums[chunk][i][j] = ap_fma(x[i].lanes[k], y[k].lanes[j], sums[chunk][i][j]);
      }
    }
  }
}

template <typename T, int CHUNKS>
AP_INLINE void ap_write_sums(ap_rows to, ap_i64 column, ap_patch *sums, float scale) {
  AP_FOR_CHUNKS(chunk) AP_FOR_4(i) {
    const ap_i64 at = column + chunk * AP_TILE + threadIdx.x % 16 * 4;
    if (ap_patch_row(i) >= to.count || at >= to.depth)
      continue;
    T *place = (T *)to.tensor + to.first + ap_patch_row(i) * to.stride + at;
    ap_pack<T, 4> pack;
    AP_FOR_4(j) pack.lanes[j] = sums[chunk][i][j] * scale;
    if (to.depth % 4 == 0)
      ap_store(place, pack, 4);
    else
      AP_FOR_LANES(j, 4, to.depth - at) ap_write(place + j, pack.lanes[j]);
  }
}

/* Whether the causal mask, the window or a document hides the key. `I` holds any position. Tokens
 * beyond the end read the last one's document, which needs no branch. */
template <typename I>
AP_INLINE bool ap_is_hidden(const ap_attention *a, ap_i64 plane, I query, I key) {
  const ap_order &q = a->query_order, &k = a->key_order;
  const I behind = ((I)q.first + query + (query >= (I)q.split ? (I)q.gap : 0)) -
                   ((I)k.first + key + (key >= (I)k.split ? (I)k.gap : 0));
  const I window = a->window, last_query = a->queries - 1, last_key = a->keys - 1;
  const bool is_far =
      (a->causal && behind < 0) || (window && (behind >= window || behind <= -window));
  return is_far |
         (a->has_documents &&
          ap_query_document(a, plane / a->heads, query < last_query ? query : last_query) !=
              ap_key_document(a, plane / a->heads, key < last_key ? key : last_key));
}

AP_INLINE ap_span *ap_tile_documents(const ap_attention *a, bool of_keys, ap_i64 batch) {
  const ap_i64 query_tiles = ap_tiles(a->queries);
  return (ap_span *)a->tile_documents + batch * (query_tiles + ap_tiles(a->keys)) +
         (of_keys ? query_tiles : 0);
}

/* A launch of its own, before the others. */
AP_INLINE void ap_find_tile_documents(const ap_attention *a) {
  const ap_i64 query_tiles = ap_tiles(a->queries), tiles = query_tiles + ap_tiles(a->keys);
  AP_FOR_ITEMS(ap_i64, item, a->batch * tiles, 1) {
    const bool of_keys = item % tiles >= query_tiles;
    const ap_i64 first = (item % tiles - (of_keys ? query_tiles : 0)) * AP_TILE;
    const ap_i64 count = ap_min_i64(AP_TILE, (of_keys ? a->keys : a->queries) - first);
    ((ap_span *)a->tile_documents)[item] = ap_documents_of(a, of_keys, item / tiles, first, count);
  }
}

/* The keys that a block's `count` queries need, or the queries that its keys do. They start on a
 * whole tile, and end with the last that may share a document. The whole block calls this. */
AP_INLINE ap_span ap_needed(const ap_attention *a, bool has_keys, ap_i64 batch, ap_i64 first,
                            ap_i64 count) {
  ap_span others = has_keys ? ap_seeing_queries(a, first, count) : ap_visible_keys(a, first, count);
  others.begin -= others.begin % AP_TILE;
  const ap_i64 end = ap_min_i64(first + count, has_keys ? a->keys : a->queries);
  if (!a->has_documents || first >= end)
    return others;
  const ap_span x = ap_tile_documents(a, has_keys, batch)[first / AP_TILE];
  const ap_span y = ap_tile_documents(a, has_keys, batch)[(end - 1) / AP_TILE];
  const ap_span own = {ap_min_i64(x.begin, y.begin), ap_max_i64(x.end, y.end)};
  ap_span found = {others.end, 0};
  for (ap_i64 row = others.begin + threadIdx.x * AP_TILE; row < others.end; row += 256 * AP_TILE)
    if (ap_may_share_a_document(own, ap_tile_documents(a, !has_keys, batch)[row / AP_TILE]))
      found = {ap_min_i64(found.begin, row), ap_min_i64(row + AP_TILE, others.end)};
  found.begin = ap_fold<ap_i64, 256, ap_min_i64>(found.begin);
  found.end = ap_fold<ap_i64, 256, ap_max_i64>(found.end);
  return found;
}

/* A tile of scores, with a query in each row or, if TRANSPOSED, in each column. Both forms give
 * the same bits. */
template <typename T, bool TRANSPOSED>
AP_INLINE void ap_score(const ap_attention *a, ap_tile *tiles, ap_i64 plane, ap_i64 first_query,
                        ap_i64 first_key, ap_patch scores, ap_patch slopes) {
  const ap_rows q = ap_rows_of(a->q, plane, a->queries, first_query);
  const ap_rows k = ap_rows_of(a->k, ap_kv_plane(a, plane), a->keys, first_key);
  ap_dot<T>(tiles, TRANSPOSED ? k : q, TRANSPOSED ? q : k, scores);
  AP_FOR_4(i) AP_FOR_4(j) {
    const int query = TRANSPOSED ? ap_patch_column(j) : ap_patch_row(i);
    const int key = TRANSPOSED ? ap_patch_row(i) : ap_patch_column(j);
    scores[i][j] = ap_capped(a, scores[i][j] * a->scale, &slopes[i][j]);
    if (query >= q.count || key >= k.count ||
        ap_is_hidden<ap_i64>(a, plane, first_query + query, first_key + key))
      scores[i][j] = -AP_INFINITY;
    else if (a->has_mask)
      scores[i][j] +=
          ap_get(a->is_bf16, a->mask, ap_mask_at(a, plane, first_query + query, first_key + key));
  }
}

/* What dropout multiplies a weight by, or 1 without dropout. */
AP_INLINE float ap_factor(const ap_attention *a, ap_i64 plane, ap_i64 query, ap_i64 key) {
  return a->has_dropout ? ap_kept(a, ap_draw_at(a, plane, query, key)) : 1.0f;
}

/* One block's work: a slab of a tile of rows of a plane. */
struct ap_share {
  ap_i64 plane, row, column;
};

template <int CHUNKS> AP_INLINE ap_i64 ap_shares(const ap_attention *a, ap_i64 length) {
  const ap_i64 depth = ap_max_i64(a->k.depth, a->v.depth);
  return ap_tiles(length) * ((ap_tiles(depth) + CHUNKS - 1) / CHUNKS + (depth == 0));
}

template <int CHUNKS>
AP_INLINE ap_share ap_share_of(const ap_attention *a, ap_i64 length, ap_i64 item) {
  const ap_i64 tiles = ap_tiles(length), within = item % ap_shares<CHUNKS>(a, length);
  return {item / ap_shares<CHUNKS>(a, length), within % tiles * AP_TILE,
          within / tiles * CHUNKS * AP_TILE};
}

/* Keeps a running maximum, and rescales the sums whenever it grows. */
template <typename T, int CHUNKS> AP_INLINE void ap_attend(const ap_attention *a) {
  __shared__ ap_tile tiles[2];
  AP_FOR_ITEMS(ap_i64, item, a->batch * a->heads * ap_shares<CHUNKS>(a, a->queries), 256) {
    const ap_share at = ap_share_of<CHUNKS>(a, a->queries, item);
    const ap_span keys = ap_needed(a, false, at.plane / a->heads, at.row, AP_TILE);
    ap_patch sums[CHUNKS] = {}, scores, slopes;
    float top[4], total[4] = {};
    AP_FOR_4(i) top[i] = -AP_INFINITY;
    for (ap_i64 key = keys.begin; key < keys.end; key += AP_TILE) {
      ap_score<T, false>(a, tiles, at.plane, at.row, key, scores, slopes);
      AP_FOR_4(i) {
        const float before = top[i];
        AP_FOR_4(j) top[i] = ap_max(top[i], scores[i][j]);
        top[i] = ap_fold<float, 16, ap_max>(top[i]);
        const float shift = ap_shift(top[i]), decay = ap_weight(before - shift);
        total[i] *= decay;
        AP_FOR_4(j) total[i] += scores[i][j] = ap_weight(scores[i][j] - shift);
        AP_FOR_4(j) {
          scores[i][j] *= ap_factor(a, at.plane, at.row + ap_patch_row(i), key + ap_patch_column(j));
        }
        AP_FOR_CHUNKS(chunk) AP_FOR_4(j) sums[chunk][i][j] *= decay;
      }
      const ap_rows v = ap_rows_of(a->v, ap_kv_plane(a, at.plane), a->keys, key);
      ap_sum_rows<T, CHUNKS>(tiles, scores, v, at.column, sums);
    }
    const ap_rows out = ap_rows_of(a->out, at.plane, a->queries, at.row);
    float *const lse = (float *)a->lse + at.plane * a->queries + at.row;
    AP_FOR_4(i) {
      total[i] = ap_row_sum(total[i]);
      if (at.column == 0 && ap_patch_column(0) == 0 && ap_patch_row(i) < out.count)
        lse[ap_patch_row(i)] = top[i] + ap_log(total[i]);
      AP_FOR_CHUNKS(chunk) AP_FOR_4(j) sums[chunk][i][j] *= ap_inverse(total[i]);
    }
    ap_write_sums<T, CHUNKS>(out, at.column, sums, 1.0f);
  }
}

/* What the first backward launch finds for each query, and leaves for the second:
 *   weights = exp(scores - shift) norm,   dscores = weights (dout v^T - delta). */
struct alignas(16) ap_query_facts {
  float shift, norm, delta, padding;
};

template <typename T>
AP_INLINE void ap_find_facts(const ap_attention *a, ap_tile *tiles, ap_share at, ap_span keys,
                             ap_query_facts *facts) {
  const ap_rows out = ap_rows_of(a->out, at.plane, a->queries, at.row);
  const ap_rows dout = ap_rows_of(a->dout, at.plane, a->queries, at.row);
  ap_i64 is_coarse = 0;
  AP_FOR_4(i) {
    const int row = ap_patch_row(i);
    float delta = 0.0f;
    for (ap_i64 column = threadIdx.x % 16 * 4; column < out.depth; column += AP_TILE) {
      const ap_quad x = ap_read_quad<T>(out, row, column);
      const ap_quad y = ap_read_quad<T>(dout, row, column);
      AP_FOR_4(j) delta = ap_fma(x.lanes[j], y.lanes[j], delta);
    }
    const ap_i64 query = at.plane * a->queries + at.row + row;
    const float lse = row < out.count ? ((const float *)a->lse)[query] : 0.0f;
    facts[i] = {ap_shift(lse), 1.0f, ap_row_sum(delta)};
    is_coarse |= ap_is_coarse(a, facts[i].shift);
  }
  if (!ap_fold<ap_i64, 256, ap_max_i64>(is_coarse))
    return;
  float total[4] = {};
  for (ap_i64 key = keys.begin; key < keys.end; key += AP_TILE) {
    ap_patch scores, slopes;
    ap_score<T, false>(a, tiles, at.plane, at.row, key, scores, slopes);
    AP_FOR_4(i) AP_FOR_4(j) total[i] += ap_weight(scores[i][j] - facts[i].shift);
  }
  AP_FOR_4(i) facts[i].norm = ap_inverse(ap_row_sum(total[i]));
}

template <typename T, int CHUNKS>
AP_INLINE void ap_attend_dq(const ap_attention *a, ap_query_facts *all_facts) {
  __shared__ ap_tile tiles[2];
  AP_FOR_ITEMS(ap_i64, item, a->batch * a->heads * ap_shares<CHUNKS>(a, a->queries), 256) {
    const ap_share at = ap_share_of<CHUNKS>(a, a->queries, item);
    const ap_rows dout = ap_rows_of(a->dout, at.plane, a->queries, at.row);
    const ap_i64 kv_plane = ap_kv_plane(a, at.plane);
    const ap_span keys = ap_needed(a, false, at.plane / a->heads, at.row, AP_TILE);
    const bool writes_dscores = a->has_dscores && at.column == 0;
    ap_query_facts facts[4];
    ap_find_facts<T>(a, tiles, at, keys, facts);
    AP_FOR_4(i) {
      if (at.column == 0 && ap_patch_column(0) == 0 && ap_patch_row(i) < dout.count)
        all_facts[at.plane * a->queries + at.row + ap_patch_row(i)] = facts[i];
    }
    ap_patch sums[CHUNKS] = {};
    const ap_span walked = writes_dscores ? ap_span{0, a->keys} : keys;
    for (ap_i64 key = walked.begin; key < walked.end; key += AP_TILE) {
      ap_patch scores, slopes, dscores = {};
      if (key >= keys.begin && key < keys.end) {
        ap_score<T, false>(a, tiles, at.plane, at.row, key, scores, slopes);
        ap_dot<T>(tiles, dout, ap_rows_of(a->v, kv_plane, a->keys, key), dscores);
        AP_FOR_4(i) AP_FOR_4(j) {
          const float weight = ap_weight(scores[i][j] - facts[i].shift) * facts[i].norm;
          const float factor =
              ap_factor(a, at.plane, at.row + ap_patch_row(i), key + ap_patch_column(j));
          dscores[i][j] = weight * (dscores[i][j] * factor - facts[i].delta);
          slopes[i][j] *= dscores[i][j];
        }
        const ap_rows k = ap_rows_of(a->k, kv_plane, a->keys, key);
        ap_sum_rows<T, CHUNKS>(tiles, slopes, k, at.column, sums);
      }
      AP_FOR_4(i) AP_FOR_4(j) {
        const ap_i64 row = at.plane * a->queries + at.row + ap_patch_row(i);
        const ap_i64 column = key + ap_patch_column(j);
        if (writes_dscores && ap_patch_row(i) < dout.count && column < a->keys)
          ap_put(a->is_bf16, a->dscores, row * a->keys + column, dscores[i][j]);
      }
    }
    const ap_rows dq = ap_rows_of(a->dq, at.plane, a->queries, at.row);
    ap_write_sums<T, CHUNKS>(dq, at.column, sums, a->scale);
  }
}

/* One block does all that adds to its part of dk and dv, so the order of the sums is fixed. */
template <typename T, int CHUNKS>
AP_INLINE void ap_attend_dkv(const ap_attention *a, const ap_query_facts *all_facts) {
  __shared__ ap_tile tiles[2];
  AP_FOR_ITEMS(ap_i64, item, a->batch * a->kv_heads * ap_shares<CHUNKS>(a, a->keys), 256) {
    const ap_share at = ap_share_of<CHUNKS>(a, a->keys, item);
    const ap_i64 end = ap_reader_plane(a, at.plane, 1);
    const ap_span queries = ap_needed(a, true, at.plane / a->kv_heads, at.row, AP_TILE);
    ap_patch dk[CHUNKS] = {}, dv[CHUNKS] = {};
    for (ap_i64 plane = ap_reader_plane(a, at.plane, 0); plane < end; plane++) {
      for (ap_i64 query = queries.begin; query < queries.end; query += AP_TILE) {
        const ap_rows q = ap_rows_of(a->q, plane, a->queries, query);
        const ap_rows dout = ap_rows_of(a->dout, plane, a->queries, query);
        ap_patch weights, slopes, dscores;
        ap_score<T, true>(a, tiles, plane, query, at.row, weights, slopes);
        ap_dot<T>(tiles, ap_rows_of(a->v, at.plane, a->keys, at.row), dout, dscores);
        AP_FOR_4(j) {
          ap_query_facts facts = {};
          if (ap_patch_column(j) < q.count)
            facts = all_facts[plane * a->queries + query + ap_patch_column(j)];
          AP_FOR_4(i) {
            weights[i][j] = ap_weight(weights[i][j] - facts.shift) * facts.norm;
            const float factor =
                ap_factor(a, plane, query + ap_patch_column(j), at.row + ap_patch_row(i));
            dscores[i][j] = weights[i][j] * (dscores[i][j] * factor - facts.delta) * slopes[i][j];
            weights[i][j] *= factor;
          }
        }
        ap_sum_rows<T, CHUNKS>(tiles, weights, dout, at.column, dv);
        ap_sum_rows<T, CHUNKS>(tiles, dscores, q, at.column, dk);
      }
    }
    ap_write_sums<T, CHUNKS>(ap_rows_of(a->dk, at.plane, a->keys, at.row), at.column, dk, a->scale);
    ap_write_sums<T, CHUNKS>(ap_rows_of(a->dv, at.plane, a->keys, at.row), at.column, dv, 1.0f);
  }
}

