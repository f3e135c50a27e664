/* cuDNN has no op for attention with a mask. It recognizes a graph of plain ops and runs a flash
 * kernel for it, so the ops, their order and their types are those of NVIDIA's own front end. */
#include "runtime/cuda/calls/attention_graph.h"

#include <math.h>

typedef ap_cudnn_tensor tensor;
typedef ap_cudnn_shape shape;

#define F32 CUDNN_DATA_FLOAT
#define BF16 CUDNN_DATA_BFLOAT16
#define MAP(g, to, name, ...)                                                                      \
  ap_cudnn_map((g), (ap_cudnn_pointwise){.mode = CUDNN_POINTWISE_##name, .operands = __VA_ARGS__}, \
               (to))

/* A virtual tensor with a matrix for each query head. */
static shape per_head(const ap_attention_call *a, cudnnDataType_t type, int64_t rows,
                      int64_t columns) {
  return ap_cudnn_dense(type, (int64_t[]){a->batch, a->heads, rows, columns});
}

static shape scores_of(const ap_attention_call *a, cudnnDataType_t type) {
  return per_head(a, type, a->queries, a->keys);
}

static shape in_slot(shape dense, int slot) {
  dense.slot = slot;
  return dense;
}

static shape row_numbers(const ap_attention_call *a, int slot) {
  return in_slot(per_head(a, F32, a->queries, 1), slot);
}

/* q, k, v, out or one of their gradients. */
static shape given(const ap_attention_call *a, int slot) {
  bool is_key = slot == AP_SLOT_K || slot == AP_SLOT_V || slot >= AP_SLOT_DK;
  bool is_value =
      slot != AP_SLOT_Q && slot != AP_SLOT_K && slot != AP_SLOT_DQ && slot != AP_SLOT_DK;
  const int64_t *strides = a->places[slot].strides;
  return (shape){.type = BF16,
                 .dims = {a->batch, is_key ? a->kv_heads : a->heads, is_key ? a->keys : a->queries,
                          is_value ? a->value_depth : a->depth},
                 .strides = {strides[0], strides[1], strides[2], strides[3]},
                 .slot = slot};
}

/* A mask that is the same for all queries is stated as PyTorch does, by a stride of 0. */
static shape safe_mask(const ap_attention_call *a) {
  shape mask = in_slot(ap_cudnn_dense(BF16, a->mask_dims), AP_SLOT_SAFE_MASK);
  if (mask.dims[2] != a->queries) {
    mask.dims[2] = a->queries;
    mask.strides[2] = 0;
  }
  return mask;
}

/* `out_bent` gets what the soft cap's tanh was given. */
static tensor score(ap_cudnn_graph *g, const ap_attention_call *a, tensor q, tensor k_transposed,
                    tensor scale, tensor *out_bent) {
  shape all = scores_of(a, F32);
  tensor scores = MAP(g, all, MUL, {ap_cudnn_matmul(g, q, k_transposed, all), scale});
  if (a->softcap != 0) {
    tensor cap = ap_cudnn_real(g, a->softcap);
    *out_bent = MAP(g, all, DIV, {scores, cap});
    scores = MAP(g, all, MUL, {MAP(g, all, TANH_FWD, {*out_bent}), cap});
  }
  return a->has_mask ? MAP(g, all, ADD, {scores, ap_cudnn_input(g, safe_mask(a))}) : scores;
}

static tensor hide_future(ap_cudnn_graph *g, const ap_attention_call *a, tensor scores) {
  if (!a->causal && !a->window)
    return scores;
  int64_t lead = a->first_query + (a->causal ? 0 : a->window - 1);
  shape indices = scores_of(a, CUDNN_DATA_INT32);
  tensor query = MAP(g, indices, GEN_INDEX, {scores}, .axis = 2);
  tensor key = MAP(g, indices, GEN_INDEX, {scores}, .axis = 3);
  if (lead != 0)
    query = MAP(g, indices, ADD, {query, ap_cudnn_integer(g, (int32_t)lead)},
                .arithmetic = CUDNN_DATA_INT32);
  tensor is_past = MAP(g, scores_of(a, CUDNN_DATA_BOOLEAN), CMP_GE, {query, key},
                       .arithmetic = CUDNN_DATA_BOOLEAN);
  return MAP(g, scores.shape, BINARY_SELECT, {scores, ap_cudnn_real(g, -INFINITY), is_past});
}

/* A finite number hides these, since a row's first tile may have no other key. */
static tensor hide_unseen(ap_cudnn_graph *g, const ap_attention_call *a, tensor scores) {
  scores = hide_future(g, a, scores);
  if (!a->window)
    return scores;
  shape all = scores_of(a, F32);
  tensor query = MAP(g, all, GEN_INDEX, {scores}, .axis = 2);
  tensor key = MAP(g, all, GEN_INDEX, {scores}, .axis = 3);
  tensor edge = MAP(g, all, ADD, {key, ap_cudnn_real(g, (float)(a->window - a->first_query))});
  tensor is_near = MAP(g, scores_of(a, CUDNN_DATA_BOOLEAN), CMP_GT, {edge, query},
                       .arithmetic = CUDNN_DATA_BOOLEAN);
  return MAP(g, all, BINARY_SELECT, {scores, ap_cudnn_real(g, -0x1p30F), is_near});
}

static void build_forward(ap_cudnn_graph *g, const ap_attention_call *a) {
  shape all = scores_of(a, F32), rows = row_numbers(a, AP_CUDNN_VIRTUAL);
  tensor q = ap_cudnn_input(g, given(a, AP_SLOT_Q));
  tensor k_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(a, AP_SLOT_K)));
  tensor v = ap_cudnn_input(g, given(a, AP_SLOT_V));
  tensor bent;
  tensor scores =
      hide_unseen(g, a, score(g, a, q, k_transposed, ap_cudnn_real(g, a->scale), &bent));
  tensor top = ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_MAX, scores, rows);
  tensor powers = MAP(g, all, EXP, {MAP(g, all, SUB, {scores, top})});
  tensor total = ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, powers, rows);
  MAP(g, row_numbers(a, AP_SLOT_LSE), ADD, {top, MAP(g, rows, LOG, {total})});
  tensor weights = MAP(g, scores_of(a, BF16), DIV, {powers, total});
  ap_cudnn_matmul(g, weights, v, given(a, AP_SLOT_OUT));
}

/* The gradient in `slot` is by_scores^T by_depth, summed over each group of query heads. */
static void sum_over_queries(ap_cudnn_graph *g, const ap_attention_call *a, tensor by_scores,
                             tensor by_depth, int slot) {
  bool is_grouped = a->heads > a->kv_heads;
  shape to = is_grouped ? per_head(a, BF16, a->keys, by_depth.shape.dims[3]) : given(a, slot);
  tensor product = ap_cudnn_matmul(g, ap_cudnn_transpose(g, by_scores, BF16), by_depth, to);
  if (is_grouped)
    ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, product, given(a, slot));
}

/* The sum of dout * out in each row. The factor of 1 is where dropout's would be. */
static tensor row_sums(ap_cudnn_graph *g, const ap_attention_call *a, tensor dout) {
  tensor out = ap_cudnn_input(g, given(a, AP_SLOT_OUT));
  tensor products = MAP(g, per_head(a, F32, a->queries, a->value_depth), MUL, {dout, out});
  tensor sums =
      ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, products, row_numbers(a, AP_CUDNN_VIRTUAL));
  return MAP(g, row_numbers(a, AP_SLOT_ROW_SUMS), MUL, {sums, ap_cudnn_real(g, 1)});
}

static void build_backward(ap_cudnn_graph *g, const ap_attention_call *a) {
  shape all = scores_of(a, F32);
  tensor q = ap_cudnn_input(g, given(a, AP_SLOT_Q));
  tensor k_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(a, AP_SLOT_K)));
  tensor v_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(a, AP_SLOT_V)));
  tensor dout = ap_cudnn_input(g, given(a, AP_SLOT_DOUT));
  tensor lse = ap_cudnn_input(g, row_numbers(a, a->has_mask ? AP_SLOT_SAFE_LSE : AP_SLOT_LSE));
  tensor scale = ap_cudnn_real(g, a->scale), sums = row_sums(g, a, dout), bent = {0};

  tensor shifted = MAP(g, all, SUB, {score(g, a, q, k_transposed, scale, &bent), lse});
  tensor weights = MAP(g, all, EXP, {hide_unseen(g, a, shifted)});
  sum_over_queries(g, a, weights, dout, AP_SLOT_DV);

  tensor dweights = MAP(g, all, SUB, {ap_cudnn_matmul(g, dout, v_transposed, all), sums});
  tensor dscores = MAP(g, all, MUL, {dweights, weights});
  if (a->softcap != 0)
    dscores = MAP(g, all, TANH_BWD, {bent, dscores});
  dscores = MAP(g, all, MUL, {dscores, scale});
  sum_over_queries(g, a, dscores, q, AP_SLOT_DK);

  shape dq_sums = in_slot(per_head(a, F32, a->queries, a->depth), AP_SLOT_DQ_SUMS);
  tensor dq = ap_cudnn_matmul(g, dscores, ap_cudnn_transpose(g, k_transposed, F32), dq_sums);
  MAP(g, given(a, AP_SLOT_DQ), IDENTITY, {dq});
}

/* What NVIDIA's front end refuses or works around, and cuDNN itself may accept. */
static ap_status check_target(const ap_attention_call *a, const ap_cudnn_target *target,
                              ap_error *err) {
  enum { KEY_TILE = 128, FIRST_WITH_SHORT_TILES = 91501 };
  if (target->capability < 80)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's attention needs sm_80 or later, and this is sm_%d",
                   target->capability);
  bool is_latent = a->depth == 192 && a->value_depth == 128 && target->capability >= 90;
  if (a->backward && ap_max(a->depth, a->value_depth) > 128 && !is_latent &&
      target->capability / 10 != 9)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's backward pass takes a depth up to 128 on sm_%d",
                   target->capability);
  if (a->backward && a->keys % KEY_TILE != 0 && target->cudnn->version < FIRST_WITH_SHORT_TILES)
    return ap_fail(err, AP_UNAVAILABLE,
                   "the backward pass of %s can give NaN unless the keys are a multiple of 128; "
                   "9.15.1 corrects that",
                   target->cudnn->name);
  return AP_OK;
}

ap_status ap_attention_compile(const ap_attention_call *attention, ap_cudnn_graph *graph,
                               ap_error *err) {
  AP_TRY(check_target(attention, &graph->target, err));
  /* The blocks of keys add to dq atomically, whatever the engine's notes say. */
  if (attention->backward && attention->deterministic)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's backward pass does not repeat bit for bit");
  (attention->backward ? build_backward : build_forward)(graph, attention);
  return ap_cudnn_compile(graph,
                          (ap_cudnn_demands){.workspace_bytes = attention->engine_bytes,
                                             .deterministic = attention->deterministic},
                          err);
}
