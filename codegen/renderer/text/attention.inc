/* What attention's kernels share on every target. ap_attention in ir/kernel.h says what they
 * compute. They work on tiles of the scores, of this many keys. On a GPU tiles are square. */
#define AP_TILE 64

/* q, k, v, out or a gradient of one. Strides count elements, and the depth's is 1. */
typedef struct ap_heads {
  void *data;
  ap_i64 count, depth, batch_stride, head_stride, row_stride;
} ap_heads;

/* A rank's token i stands at `first` + i in the sequence, and `gap` later from `split` on. */
typedef struct ap_order {
  ap_i64 first, split, gap;
} ap_order;

typedef struct ap_attention {
  int is_bf16, causal, has_mask, has_dscores, has_dropout, has_documents;
  int is_zigzag, is_ring, is_partial;
  float scale, softcap, p, kept;
  const ap_control *control;
  ap_i64 id;
  ap_i64 batch, heads, kv_heads, queries, keys, group, window;
  ap_i64 all_keys; /* of the sequence; the mask, the documents and the draws count these */
  ap_i64 first_head, first_kv_head;
  ap_order query_order, key_order;
  int mask_spans[4];
  ap_heads q, k, v, out, dout, dq, dk, dv;
  void *mask, *query_documents, *key_documents, *rows, *lse, *dscores;
  void *tile_documents; /* on a GPU: an ap_span of ids for each tile of queries, then of keys */
} ap_attention;

/* From `begin` up to, but without, `end`. A span of document ids has its `end` too. */
typedef struct ap_span {
  ap_i64 begin, end;
} ap_span;

AP_INLINE ap_order ap_zigzag_order(ap_i64 length, ap_i64 size, ap_i64 block) {
  const ap_order order = {block * (size / 2), size / 2, ap_max_i64(length - (block + 1) * size, 0)};
  return order;
}

AP_INLINE ap_i64 ap_position(const ap_order *order, ap_i64 token) {
  return order->first + token + (token >= order->split ? order->gap : 0);
}

AP_INLINE ap_i64 ap_tokens_before(const ap_order *order, ap_i64 count, ap_i64 position) {
  ap_i64 before = position - order->first;
  if (before > order->split)
    before = ap_max_i64(before - order->gap, order->split);
  return ap_max_i64(ap_min_i64(before, count), 0);
}

/* A plane counts the local heads of all of the batch. */
AP_INLINE ap_i64 ap_row_at(const ap_heads *t, ap_i64 plane, ap_i64 row) {
  return plane / t->count * t->batch_stride + plane % t->count * t->head_stride +
         row * t->row_stride;
}

AP_INLINE ap_i64 ap_kv_plane(const ap_attention *a, ap_i64 plane) {
  return plane / a->heads * a->kv_heads + (a->first_head + plane % a->heads) / a->group -
         a->first_kv_head;
}

/* Where the planes that read `kv_plane` begin or, with `is_end` 1, end. There may be none. */
AP_INLINE ap_i64 ap_reader_plane(const ap_attention *a, ap_i64 kv_plane, int is_end) {
  ap_i64 head = (a->first_kv_head + kv_plane % a->kv_heads + is_end) * a->group - a->first_head;
  return kv_plane / a->kv_heads * a->heads + ap_min_i64(ap_max_i64(head, 0), a->heads);
}

AP_INLINE ap_i64 ap_mask_at(const ap_attention *a, ap_i64 plane, ap_i64 query, ap_i64 key) {
  ap_i64 at = a->mask_spans[0] ? plane / a->heads : 0;
  at = a->mask_spans[1] ? at * a->heads + plane % a->heads : at;
  at = a->mask_spans[2] ? at * a->queries + query : at;
  return a->mask_spans[3] ? at * a->all_keys + ap_position(&a->key_order, key) : at;
}

AP_INLINE ap_i64 ap_query_document(const ap_attention *a, ap_i64 batch, ap_i64 query) {
  return ((const ap_i64 *)a->query_documents)[batch * a->queries + query];
}

AP_INLINE ap_i64 ap_key_document(const ap_attention *a, ap_i64 batch, ap_i64 key) {
  return ((const ap_i64 *)a->key_documents)[batch * a->all_keys + ap_position(&a->key_order, key)];
}

/* The least and the greatest id of `count` tokens, of which there is at least one. */
AP_INLINE ap_span ap_documents_of(const ap_attention *a, int of_keys, ap_i64 batch, ap_i64 first,
                                  ap_i64 count) {
  ap_span ids = {AP_I64_MAX, -AP_I64_MAX - 1};
  for (ap_i64 i = first; i < first + count; i++) {
    const ap_i64 id = of_keys ? ap_key_document(a, batch, i) : ap_query_document(a, batch, i);
    ids.begin = ap_min_i64(ids.begin, id), ids.end = ap_max_i64(ids.end, id);
  }
  return ids;
}

AP_INLINE int ap_may_share_a_document(ap_span x, ap_span y) {
  return x.begin <= y.end && y.begin <= x.end;
}

/* The index of a weight's draw. Past the last query it is of no account. */
AP_INLINE ap_i64 ap_draw_at(const ap_attention *a, ap_i64 plane, ap_i64 query, ap_i64 key) {
  const ap_i64 row = query < a->queries ? ((const ap_i64 *)a->rows)[plane * a->queries + query] : 0;
  return row * a->all_keys + ap_position(&a->key_order, key);
}

/* What dropout multiplies a weight by. */
AP_INLINE float ap_kept(const ap_attention *a, ap_i64 draw) {
  return ap_select(ap_uniform(a->control, a->id, draw) >= a->p, a->kept, 0.0f);
}

AP_INLINE ap_i64 ap_tiles(ap_i64 count) { return (count + AP_TILE - 1) / AP_TILE; }

/* The keys that the causal mask and the window leave to some of the `count` queries from `query`
 * on. */
AP_INLINE ap_span ap_visible_keys(const ap_attention *a, ap_i64 query, ap_i64 count) {
  const ap_i64 first = ap_position(&a->query_order, query), ahead = a->causal ? 1 : a->window;
  const ap_i64 last = ap_position(&a->query_order, ap_min_i64(query + count, a->queries) - 1);
  const ap_span keys = {
      a->window ? ap_tokens_before(&a->key_order, a->keys, first - a->window + 1) : 0,
      ahead ? ap_tokens_before(&a->key_order, a->keys, last + ahead) : a->keys};
  return keys;
}

/* The queries that see some of the `count` keys from `key` on. */
AP_INLINE ap_span ap_seeing_queries(const ap_attention *a, ap_i64 key, ap_i64 count) {
  const ap_i64 first = ap_position(&a->key_order, key), ahead = a->causal ? 1 : a->window;
  const ap_i64 last = ap_position(&a->key_order, ap_min_i64(key + count, a->keys) - 1);
  const ap_span queries = {
      ahead ? ap_tokens_before(&a->query_order, a->queries, first - ahead + 1) : 0,
      a->window ? ap_tokens_before(&a->query_order, a->queries, last + a->window) : a->queries};
  return queries;
}

/* A score under the soft cap. Its slope is 1 without a cap. */
AP_INLINE float ap_capped(const ap_attention *a, float score, float *out_slope) {
  const float bent = a->softcap != 0.0f ? ap_tanh(score * (1.0f / a->softcap)) : 0.0f;
  *out_slope = ap_fma(-bent, bent, 1.0f);
  return a->softcap != 0.0f ? bent * a->softcap : score;
}

/* What to take from a row's scores, given their maximum or log-sum-exp. */
AP_INLINE float ap_shift(float top) { return ap_select(top == -AP_INFINITY, 0.0f, top); }

/* exp of a shifted score. What is too small to count is zero, as denormals would slow the sums. */
AP_INLINE float ap_weight(float x) {
  return ap_select(x < -70.0f, 0.0f, ap_exp_normal(ap_select(x < -70.0f, 0.0f, x)));
}

AP_INLINE float ap_inverse(float total) { return ap_select(total == 0.0f, 0.0f, 1.0f / total); }

/* A huge log-sum-exp, as under a large finite mask, is too coarse to normalize its row: the
 * backward pass must then sum the weights again, if it has them all. */
AP_INLINE int ap_is_coarse(const ap_attention *a, float shift) {
  return !a->is_partial && ap_abs(shift) > 128.0f;
}

