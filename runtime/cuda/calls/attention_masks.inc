/* The device code of attention_masks.h. A warp takes a row, and each lane eight of its columns.
 * That is far from the tensor cores' speed, but a row that is not extreme costs one load, and one
 * that is all -infinity or has no gradient little more. */
typedef long long i64;
typedef unsigned short bf16;
#define INLINE static __device__ __forceinline__
#define ALL_LANES 0xffffffffu
#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define FOR_8(i) _Pragma("unroll") for (int i = 0; i < 8; i++)
#define THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS ((i64)gridDim.x * blockDim.x)
#define FOR_THREADS(i, count) for (i64 i = THREAD; i < (count); i += THREADS)
#define FOR_WARPS(i, count) for (i64 i = THREAD / 32; i < (count); i += THREADS / 32)

/* As ap_attention_slot. */
enum { Q, K, V, MASK, OUT, LSE, DOUT, DQ, DK, DV, SAFE_MASK, SAFE_LSE, ROW_FACTS };
enum { WHOLE_LSE = ROW_FACTS + 1, WHOLE_DK, WHOLE_DV };
enum { QUERY_IDS = WHOLE_DV + 1, KEY_IDS, SPANS, LENGTHS, OFFSETS, SLOTS };

/* As in attention_masks.c. */
struct sizes {
  i64 batch, heads, kv_heads, queries, keys, depth, value_depth;
  i64 first_query, causal, window, is_partial, mask_dims[4];
  i64 strides[SLOTS][4];
  float scale, softcap;
};
enum { KEYS_PER_WARP = 16, SHORTEST_DOCUMENT = 64 };

struct call {
  void *slots[SLOTS];
  const sizes &n;
};

struct row {
  i64 batch, head, index;
};

struct span {
  int begin, end;
};

struct columns {
  float at[8];
};

/* weight = exp(score - top) norm, and dscore = weight (dout v - delta). A norm of 0 marks a row
 * that has nothing to add. */
struct alignas(16) row_facts {
  float top, norm, delta, padding;
};

/* Below -88, cuDNN's backward pass overflows in the padding of a short tile of keys. */
INLINE bool is_extreme(float lse) { return lse < -64.0f || lse > 4096.0f; }

INLINE int lane() { return threadIdx.x % 32; }
INLINE float widen(unsigned bits) { return __uint_as_float(bits << 16); }

INLINE unsigned narrow(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

INLINE i64 query_rows(const sizes &n) { return n.batch * n.heads * n.queries; }

INLINE row query_row(const sizes &n, i64 i) {
  return {i / n.queries / n.heads, i / n.queries % n.heads, i % n.queries};
}

INLINE row key_row(const sizes &n, row query, i64 key) {
  return {query.batch, query.head / (n.heads / n.kv_heads), key};
}

INLINE bf16 *start_of(const call &c, int slot, row r) {
  const i64 *strides = c.n.strides[slot];
  return (bf16 *)c.slots[slot] + r.batch * strides[0] + r.head * strides[1] + r.index * strides[2];
}

INLINE i64 depth_of(const call &c, int slot) {
  const bool is_key = slot == Q || slot == K || slot == DQ || slot == DK || slot == WHOLE_DK;
  return is_key ? c.n.depth : c.n.value_depth;
}

INLINE columns load(const call &c, int slot, row r) {
  uint4 pack = {0, 0, 0, 0};
  if (lane() * 8 < depth_of(c, slot))
    pack = ((const uint4 *)start_of(c, slot, r))[lane()];
  const unsigned words[] = {pack.x, pack.y, pack.z, pack.w};
  columns x;
  FOR_8(i) x.at[i] = widen(words[i / 2] >> i % 2 * 16);
  return x;
}

INLINE void store(const call &c, int slot, row r, const columns &x, float factor) {
  unsigned words[4] = {};
  FOR_8(i) words[i / 2] |= narrow(x.at[i] * factor) << i % 2 * 16;
  if (lane() * 8 < depth_of(c, slot))
    ((uint4 *)start_of(c, slot, r))[lane()] = uint4{words[0], words[1], words[2], words[3]};
}

/* sum = sum * kept + x * weight */
INLINE void add_to(columns &sum, float kept, const columns &x, float weight) {
  FOR_8(i) sum.at[i] = fmaf(x.at[i], weight, sum.at[i] * kept);
}

/* The same bits in every lane, and in every kernel. */
INLINE float dot(const columns &x, const columns &y) {
  float sum = 0.0f;
  FOR_8(i) sum = fmaf(x.at[i], y.at[i], sum);
  for (int flipped = 16; flipped > 0; flipped /= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, flipped);
  return sum;
}

INLINE i64 id_of(const call &c, int slot, i64 batch, i64 token) {
  return ((const i64 *)c.slots[slot])[batch * c.n.keys + token];
}

INLINE int &is_out_of_order(const call &c, i64 batch) {
  return ((int *)c.slots[SPANS])[2 * c.n.batch * c.n.keys + batch];
}

/* The tokens that this one may meet. */
INLINE span span_of(const call &c, row token) {
  const span *spans = (const span *)c.slots[SPANS];
  return spans ? spans[token.batch * c.n.keys + token.index] : span{0, (int)c.n.keys};
}

/* Whether cuDNN has the token's document. */
INLINE bool is_listed(const call &c, row token) {
  const span own = span_of(c, token);
  return !is_out_of_order(c, token.batch) && own.end - own.begin >= SHORTEST_DOCUMENT;
}

INLINE bool needs_redoing(const call &c, row query, float lse) {
  return c.slots[SPANS] ? !is_listed(c, query) : is_extreme(lse);
}

INLINE float mask_of(const call &c, row query, i64 key) {
  const i64 behind = c.n.first_query + query.index - key;
  if (key >= c.n.keys || (c.n.causal && behind < 0) ||
      (c.n.window && (behind >= c.n.window || behind <= -c.n.window)))
    return MINUS_INFINITY;
  if (c.slots[SPANS])
    return id_of(c, QUERY_IDS, query.batch, query.index) == id_of(c, KEY_IDS, query.batch, key)
               ? 0.0f
               : MINUS_INFINITY;
  return widen(start_of(c, MASK, query)[key * c.n.strides[MASK][3]]);
}

/* Calls visit(index, mask) for those of `first` to `first` + 31 that are not hidden. Each lane
 * brings the mask of one. */
template <typename Visit> INLINE void for_visible(i64 first, float mask, Visit visit) {
  for (unsigned rest = __ballot_sync(ALL_LANES, mask != MINUS_INFINITY); rest; rest &= rest - 1)
    visit(first + __ffs(rest) - 1, __shfl_sync(ALL_LANES, mask, __ffs(rest) - 1));
}

struct score {
  float value, slope; /* under the soft cap, and with the mask */
};

INLINE score score_of(const call &c, const columns &q, const columns &k, float mask) {
  if (c.n.softcap == 0.0f)
    return {fmaf(dot(q, k), c.n.scale, mask), 1.0f};
  const float bent = tanhf(dot(q, k) * c.n.scale / c.n.softcap);
  return {fmaf(bent, c.n.softcap, mask), fmaf(-bent, bent, 1.0f)};
}

struct softmax {
  float top, total;
};

/* Calls add(key, kept, weight, slope) for each visible key: its weight against the largest score so
 * far, and what the earlier weights must be multiplied by. */
template <typename Add> INLINE softmax weigh_keys(const call &c, row query, Add add) {
  const columns q = load(c, Q, query);
  const i64 past = c.n.first_query + query.index + 1;
  const span keys = span_of(c, query);
  const i64 end = c.n.causal && past < keys.end ? past : keys.end;
  softmax s = {MINUS_INFINITY, 0.0f};
  for (i64 first = keys.begin; first < end; first += 32)
    for_visible(first, mask_of(c, query, first + lane()), [&](i64 index, float mask) {
      const row key = key_row(c.n, query, index);
      const score x = score_of(c, q, load(c, K, key), mask);
      const float top = fmaxf(s.top, x.value);
      const float kept = expf(s.top - top), weight = expf(x.value - top);
      s = {top, fmaf(s.total, kept, weight)};
      add(key, kept, weight, x.slope);
    });
  return s;
}

INLINE float inverse(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

INLINE void make_safe(const call &c) {
  const unsigned limit = 0x4980u /* 2^20 */, infinity = 0x7f80u, sign = 0x8000u;
  const i64 *dims = c.n.mask_dims;
  FOR_THREADS(i, dims[0] * dims[1] * dims[2] * dims[3]) {
    const i64 line = i / dims[3];
    const row r = {line / dims[2] / dims[1], line / dims[2] % dims[1], line % dims[2]};
    const unsigned bits = start_of(c, MASK, r)[i % dims[3] * c.n.strides[MASK][3]];
    const bool is_large = (bits & ~sign) > limit && (bits & ~sign) <= infinity;
    ((bf16 *)c.slots[SAFE_MASK])[i] = is_large ? (bits & sign) | limit : bits;
  }
  FOR_THREADS(i, c.slots[SAFE_LSE] ? query_rows(c.n) : 0) {
    const float lse = ((const float *)c.slots[LSE])[i];
    ((float *)c.slots[SAFE_LSE])[i] = is_extreme(lse) ? 1e30f : lse;
  }
}

INLINE void redo_out(const call &c) {
  float *lse = (float *)c.slots[LSE];
  FOR_WARPS(i, query_rows(c.n)) {
    const row query = query_row(c.n, i);
    if (!needs_redoing(c, query, lse[i]))
      continue;
    columns out = {};
    const softmax s = weigh_keys(c, query, [&](row key, float kept, float weight, float) {
      add_to(out, kept, load(c, V, key), weight);
    });
    store(c, OUT, query, out, inverse(s.total));
    __syncwarp();
    if (lane() == 0)
      lse[i] = s.top + logf(s.total);
  }
}

INLINE bool is_zero(const columns &x) {
  bool has_any = false;
  FOR_8(i) has_any |= x.at[i] != 0.0f;
  return __ballot_sync(ALL_LANES, has_any) == 0;
}

/* A row that has other keys too is normalized by its lse. */
INLINE row_facts redo_dq_row(const call &c, row query, float lse) {
  const columns dout = load(c, DOUT, query);
  if (is_zero(dout))
    return {};
  const float delta = dot(dout, load(c, OUT, query));
  columns dq = {};
  const softmax s = weigh_keys(c, query, [&](row key, float kept, float weight, float slope) {
    add_to(dq, kept, load(c, K, key), weight * (dot(dout, load(c, V, key)) - delta) * slope);
  });
  const float norm = c.n.is_partial ? expf(s.top - lse) : inverse(s.total);
  store(c, DQ, query, dq, norm * c.n.scale);
  return {s.top, norm, delta};
}

INLINE void redo_dq(const call &c) {
  FOR_WARPS(i, query_rows(c.n)) {
    const float lse = ((const float *)c.slots[LSE])[i];
    const row query = query_row(c.n, i);
    row_facts facts = {};
    if (needs_redoing(c, query, lse)) {
      store(c, DQ, query, columns{}, 1.0f);
      if (lse != MINUS_INFINITY)
        facts = redo_dq_row(c, query, lse);
    }
    if (lane() == 0)
      ((row_facts *)c.slots[ROW_FACTS])[i] = facts;
  }
}

/* The rows that read a key/value head follow each other. Those with something to add lie between
 * `first` and `end`. */
struct readers {
  i64 first, end;
};

INLINE readers find_readers(const call &c, i64 kv_plane) {
  const row_facts *facts = (const row_facts *)c.slots[ROW_FACTS];
  const i64 count = c.n.heads / c.n.kv_heads * c.n.queries, end = (kv_plane + 1) * count;
  readers found = {end, 0};
  for (i64 first = end - count; first < end; first += 32)
    if (__ballot_sync(ALL_LANES, first + lane() < end && facts[first + lane()].norm != 0.0f))
      found = {first < found.first ? first : found.first, first + 32 < end ? first + 32 : end};
  return found;
}

INLINE void add_to_key(const call &c, row key, readers rows, columns &dk, columns &dv) {
  const row_facts *all_facts = (const row_facts *)c.slots[ROW_FACTS];
  const columns k = load(c, K, key), v = load(c, V, key);
  for (i64 first = rows.first; first < rows.end; first += 32) {
    const i64 own = first + lane();
    const bool adds = own < rows.end && all_facts[own].norm != 0.0f;
    const float own_mask = adds ? mask_of(c, query_row(c.n, own), key.index) : MINUS_INFINITY;
    for_visible(first, own_mask, [&](i64 i, float mask) {
      const row query = query_row(c.n, i);
      const row_facts facts = all_facts[i];
      const columns q = load(c, Q, query), dout = load(c, DOUT, query);
      const score x = score_of(c, q, k, mask);
      const float weight = expf(x.value - facts.top) * facts.norm;
      add_to(dv, 1.0f, dout, weight);
      add_to(dk, 1.0f, q, weight * (dot(dout, v) - facts.delta) * x.slope * c.n.scale);
    });
  }
}

/* A warp takes several keys, so that looking for readers costs little beside cuDNN's own work. */
INLINE void add_dk_dv(const call &c) {
  const i64 runs = (c.n.keys + KEYS_PER_WARP - 1) / KEYS_PER_WARP;
  FOR_WARPS(i, c.n.batch * c.n.kv_heads * runs) {
    const i64 plane = i / runs, first = i % runs * KEYS_PER_WARP;
    const readers rows = find_readers(c, plane);
    if (rows.first >= rows.end)
      continue;
    for (i64 index = first; index < first + KEYS_PER_WARP && index < c.n.keys; index++) {
      const row key = {plane / c.n.kv_heads, plane % c.n.kv_heads, index};
      columns dk = load(c, DK, key), dv = load(c, DV, key);
      add_to_key(c, key, rows, dk, dv);
      store(c, DK, key, dk, 1.0f);
      store(c, DV, key, dv, 1.0f);
    }
  }
}

/* Of the keys whose documents cuDNN did not have. */
INLINE void redo_dk_dv(const call &c) {
  const i64 group = c.n.heads / c.n.kv_heads;
  FOR_WARPS(i, c.n.batch * c.n.kv_heads * c.n.keys) {
    const i64 plane = i / c.n.keys;
    const row key = {plane / c.n.kv_heads, plane % c.n.kv_heads, i % c.n.keys};
    if (is_listed(c, key))
      continue;
    const span own = span_of(c, key);
    columns dk = {}, dv = {};
    for (i64 head = plane * group; head < (plane + 1) * group; head++)
      add_to_key(c, key, {head * c.n.queries + own.begin, head * c.n.queries + own.end}, dk, dv);
    store(c, DK, key, dk, 1.0f);
    store(c, DV, key, dv, 1.0f);
  }
}

/* Ids count from the row's first and wrap around, so a last document of padding may have any that
 * is smaller, such as 0. */
INLINE unsigned long long place_of(const call &c, i64 batch, i64 token) {
  return (unsigned long long)id_of(c, KEY_IDS, batch, token) - id_of(c, KEY_IDS, batch, 0);
}

INLINE void check_order(const call &c) {
  FOR_THREADS(i, c.n.batch * c.n.keys) {
    const i64 batch = i / c.n.keys, token = i % c.n.keys;
    if (id_of(c, QUERY_IDS, batch, token) != id_of(c, KEY_IDS, batch, token) ||
        (token > 0 && place_of(c, batch, token) < place_of(c, batch, token - 1)))
      atomicExch(&is_out_of_order(c, batch), 1);
  }
}

/* The first token from `low` up to `high` for which the test holds, as it does for all later. */
template <typename Test> INLINE int bisect(int low, int high, Test holds) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (holds(middle))
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

INLINE void find_spans(const call &c) {
  FOR_THREADS(i, c.n.batch * c.n.keys) {
    const i64 batch = i / c.n.keys;
    const int token = i % c.n.keys;
    const auto is_own = [&](int other) {
      return id_of(c, KEY_IDS, batch, other) == id_of(c, KEY_IDS, batch, token);
    };
    span own = {0, (int)c.n.keys};
    if (!is_out_of_order(c, batch))
      own = {bisect(0, token, is_own), bisect(token, own.end, [&](int x) { return !is_own(x); })};
    ((span *)c.slots[SPANS])[i] = own;
  }
}

/* The tables are in the order of AP_Q_OFFSETS and the others, and count elements. */
INLINE void write_offsets(const call &c, i64 most, i64 document, i64 token) {
  const sizes &n = c.n;
  const i64 widths[] = {n.heads * n.depth, n.kv_heads * n.depth, n.kv_heads * n.value_depth,
                        n.heads * n.value_depth, n.heads};
  for (int table = 0; table < 5; table++)
    ((i64 *)c.slots[OFFSETS])[table * ((most + 2) / 2 * 2) + document] = token * widths[table];
}

/* One warp looks at the last token of each SHORTEST_DOCUMENT, which misses no listed document. The
 * rest of the tables has empty ones. */
INLINE void list_documents(const call &c) {
  const i64 in_row = c.n.keys / SHORTEST_DOCUMENT, most = c.n.batch * in_row;
  int *lengths = (int *)c.slots[LENGTHS];
  i64 count = 0;
  if (THREAD >= 32)
    return;
  for (i64 first = 0; first < most; first += 32) {
    const i64 i = first + lane();
    const row token = {i / in_row, 0, (i % in_row + 1) * SHORTEST_DOCUMENT - 1};
    const span own = i < most ? span_of(c, token) : span{};
    const bool is_new =
        i < most && is_listed(c, token) && token.index - own.begin < SHORTEST_DOCUMENT;
    const unsigned found = __ballot_sync(ALL_LANES, is_new);
    const i64 document = count + __popc(found & ((1u << lane()) - 1));
    if (is_new) {
      lengths[document] = own.end - own.begin;
      write_offsets(c, most, document, token.batch * c.n.keys + own.begin);
    }
    count += __popc(found);
  }
  for (i64 document = count + lane(); document <= most; document += 32) {
    if (document < most)
      lengths[document] = 0;
    write_offsets(c, most, document, c.n.batch * c.n.keys);
  }
}

INLINE float &whole_lse(const call &c, i64 i) {
  const row r = query_row(c.n, i);
  const i64 *strides = c.n.strides[WHOLE_LSE];
  return ((float *)c.slots[WHOLE_LSE])[r.batch * strides[0] + r.head * strides[1] + r.index];
}

INLINE void enter_piece(const call &c) {
  FOR_THREADS(i, query_rows(c.n)) ((float *)c.slots[LSE])[i] = whole_lse(c, i);
}

template <int FROM, int TO> INLINE void add_to_whole(const call &c, row key) {
  columns sum = load(c, TO, key);
  add_to(sum, 1.0f, load(c, FROM, key), 1.0f);
  store(c, TO, key, sum, 1.0f);
}

INLINE void leave_piece(const call &c) {
  const bool is_backward = c.slots[DQ];
  FOR_THREADS(i, is_backward ? 0 : query_rows(c.n)) {
    whole_lse(c, i) = c.n.keys > 0 ? ((const float *)c.slots[LSE])[i] : MINUS_INFINITY;
  }
  FOR_WARPS(i, c.n.keys > 0 ? 0 : query_rows(c.n)) {
    if (is_backward)
      store(c, DQ, query_row(c.n, i), columns{}, 1.0f);
    else
      store(c, OUT, query_row(c.n, i), columns{}, 1.0f);
  }
  FOR_WARPS(i, c.slots[WHOLE_DK] ? c.n.batch * c.n.kv_heads * c.n.keys : 0) {
    const row key = {i / c.n.keys / c.n.kv_heads, i / c.n.keys % c.n.kv_heads, i % c.n.keys};
    add_to_whole<DK, WHOLE_DK>(c, key);
    add_to_whole<DV, WHOLE_DV>(c, key);
  }
}
