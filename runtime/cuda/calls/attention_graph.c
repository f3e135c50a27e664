/* cuDNN has no op for attention with a mask. It recognizes a graph of plain ops and runs a flash
 * kernel for it, so the ops, their order and their types are those of NVIDIA's own front end. */
#include "runtime/cuda/calls/attention_graph.h"

#include <math.h>
#include <string.h>

#include "runtime/cuda/calls/attention_documents.h"

typedef ap_cudnn_tensor tensor;
typedef ap_cudnn_shape shape;

#define F32 CUDNN_DATA_FLOAT
#define BF16 CUDNN_DATA_BFLOAT16
#define MAP(g, to, name, ...)                                                                      \
  ap_cudnn_map((g), (ap_cudnn_pointwise){.mode = CUDNN_POINTWISE_##name, .operands = __VA_ARGS__}, \
               (to))

/* The call as the graph states it. Only a ragged batch has the tensors. */
typedef struct graph_form {
  ap_attention_call call;
  tensor queries, keys; /* of each member */
  cudnnBackendDescriptor_t offsets[AP_NUM_OFFSETS];
} graph_form;

/* A virtual tensor with a matrix for each query head. */
static shape per_head(const graph_form *form, cudnnDataType_t type, int64_t rows, int64_t columns) {
  return ap_cudnn_dense(type, (int64_t[]){form->call.batch, form->call.heads, rows, columns});
}

static shape scores_of(const graph_form *form, cudnnDataType_t type) {
  return per_head(form, type, form->call.queries, form->call.keys);
}

static shape in_slot(shape dense, int slot) {
  dense.slot = slot;
  return dense;
}

static shape row_numbers(const graph_form *form, int slot) {
  shape rows = in_slot(per_head(form, F32, form->call.queries, 1), slot);
  if (slot != AP_CUDNN_VIRTUAL && form->call.has_documents) {
    memcpy(rows.strides, form->call.places[AP_SLOT_LSE].strides, AP_CUDNN_RANK * sizeof(int64_t));
    rows.offsets = form->offsets[AP_LSE_OFFSETS];
  }
  return rows;
}

/* q, k, v, out or one of their gradients. */
static shape given(const graph_form *form, int slot) {
  bool is_key = ap_slot_is_of_keys(slot), is_value = ap_slot_has_value_depth(slot);
  const int64_t *strides = form->call.places[slot].strides;
  return (shape){.type = BF16,
                 .dims = {form->call.batch, is_key ? form->call.kv_heads : form->call.heads,
                          is_key ? form->call.keys : form->call.queries,
                          ap_slot_depth(&form->call, slot)},
                 .strides = {strides[0], strides[1], strides[2], strides[3]},
                 .slot = slot,
                 .offsets = form->offsets[is_key ? (is_value ? AP_V_OFFSETS : AP_K_OFFSETS)
                                                 : (is_value ? AP_OUT_OFFSETS : AP_Q_OFFSETS)]};
}

/* A mask that is the same for all queries is stated as PyTorch does, by a stride of 0. */
static shape safe_mask(const graph_form *form) {
  shape mask = in_slot(ap_cudnn_dense(BF16, form->call.mask_dims), AP_SLOT_SAFE_MASK);
  if (mask.dims[2] != form->call.queries) {
    mask.dims[2] = form->call.queries;
    mask.strides[2] = 0;
  }
  return mask;
}

static tensor hide_past_the_ends(ap_cudnn_graph *g, const graph_form *form, tensor scores) {
  const cudnnDataType_t i32 = CUDNN_DATA_INT32, i1 = CUDNN_DATA_BOOLEAN;
  tensor query = MAP(g, scores_of(form, i32), GEN_INDEX, {scores}, i32, .axis = 2);
  tensor key = MAP(g, scores_of(form, i32), GEN_INDEX, {scores}, i32, .axis = 3);
  tensor is_query = MAP(g, scores_of(form, i1), CMP_LT, {query, form->queries}, i1);
  tensor is_key = MAP(g, scores_of(form, i1), CMP_LT, {key, form->keys}, i1);
  tensor is_inside = MAP(g, scores_of(form, i1), LOGICAL_AND, {is_query, is_key}, i1);
  return MAP(g, scores.shape, BINARY_SELECT, {scores, ap_cudnn_real(g, -INFINITY), is_inside});
}

/* by_queries by_keys, with a number for each score. */
static tensor pair_up(ap_cudnn_graph *g, const graph_form *form, tensor by_queries,
                      tensor by_keys) {
  return ap_cudnn_matmul(g, by_queries, by_keys,
                         (ap_cudnn_sizes){.m = form->queries, .n = form->keys},
                         scores_of(form, F32));
}

static tensor sum_over_keys(ap_cudnn_graph *g, const graph_form *form, tensor by_scores,
                            tensor by_depth, shape to) {
  return ap_cudnn_matmul(g, by_scores, by_depth,
                         (ap_cudnn_sizes){.m = form->queries, .k = form->keys}, to);
}

/* `out_bent` gets what the soft cap's tanh was given. */
static tensor score(ap_cudnn_graph *g, const graph_form *form, tensor q, tensor k_transposed,
                    tensor scale, tensor *out_bent) {
  shape all = scores_of(form, F32);
  tensor scores = MAP(g, all, MUL, {pair_up(g, form, q, k_transposed), scale});
  if (form->call.softcap != 0) {
    tensor cap = ap_cudnn_real(g, form->call.softcap);
    *out_bent = MAP(g, all, DIV, {scores, cap});
    scores = MAP(g, all, MUL, {MAP(g, all, TANH_FWD, {*out_bent}), cap});
  }
  if (form->call.has_documents)
    return hide_past_the_ends(g, form, scores);
  return form->call.has_mask ? MAP(g, all, ADD, {scores, ap_cudnn_input(g, safe_mask(form))})
                             : scores;
}

static tensor hide_future(ap_cudnn_graph *g, const graph_form *form, tensor scores) {
  if (!form->call.causal && !form->call.window)
    return scores;
  int64_t lead = form->call.first_query + (form->call.causal ? 0 : form->call.window - 1);
  shape indices = scores_of(form, CUDNN_DATA_INT32);
  tensor query = MAP(g, indices, GEN_INDEX, {scores}, .axis = 2);
  tensor key = MAP(g, indices, GEN_INDEX, {scores}, .axis = 3);
  if (lead != 0)
    query = MAP(g, indices, ADD, {query, ap_cudnn_integer(g, (int32_t)lead)},
                .arithmetic = CUDNN_DATA_INT32);
  tensor is_past = MAP(g, scores_of(form, CUDNN_DATA_BOOLEAN), CMP_GE, {query, key},
                       .arithmetic = CUDNN_DATA_BOOLEAN);
  return MAP(g, scores.shape, BINARY_SELECT, {scores, ap_cudnn_real(g, -INFINITY), is_past});
}

/* A finite number hides these, since a row's first tile may have no other key. */
static tensor hide_unseen(ap_cudnn_graph *g, const graph_form *form, tensor scores) {
  scores = hide_future(g, form, scores);
  if (!form->call.window)
    return scores;
  shape all = scores_of(form, F32);
  tensor query = MAP(g, all, GEN_INDEX, {scores}, .axis = 2);
  tensor key = MAP(g, all, GEN_INDEX, {scores}, .axis = 3);
  tensor edge = MAP(g, all, ADD,
                    {key, ap_cudnn_real(g, (float)(form->call.window - form->call.first_query))});
  tensor is_near = MAP(g, scores_of(form, CUDNN_DATA_BOOLEAN), CMP_GT, {edge, query},
                       .arithmetic = CUDNN_DATA_BOOLEAN);
  return MAP(g, all, BINARY_SELECT, {scores, ap_cudnn_real(g, -0x1p30F), is_near});
}

static void build_forward(ap_cudnn_graph *g, const graph_form *form) {
  shape all = scores_of(form, F32), rows = row_numbers(form, AP_CUDNN_VIRTUAL);
  tensor q = ap_cudnn_input(g, given(form, AP_SLOT_Q));
  tensor k_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(form, AP_SLOT_K)));
  tensor v = ap_cudnn_input(g, given(form, AP_SLOT_V));
  tensor bent;
  tensor scores = hide_unseen(
      g, form, score(g, form, q, k_transposed, ap_cudnn_real(g, form->call.scale), &bent));
  tensor top = ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_MAX, scores, rows);
  tensor powers = MAP(g, all, EXP, {MAP(g, all, SUB, {scores, top})});
  tensor total = ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, powers, rows);
  MAP(g, row_numbers(form, AP_SLOT_LSE), ADD, {top, MAP(g, rows, LOG, {total})});
  tensor weights = MAP(g, scores_of(form, BF16), DIV, {powers, total});
  sum_over_keys(g, form, weights, v, given(form, AP_SLOT_OUT));
}

/* dk or dv for each query head. In a ragged batch cuDNN scales the offsets by the group itself. */
static shape before_grouping(const graph_form *form, int slot) {
  shape to = given(form, slot);
  int64_t group = form->call.heads / form->call.kv_heads;
  if (!form->call.has_documents)
    return per_head(form, BF16, to.dims[2], to.dims[3]);
  to.dims[1] *= group;
  to.strides[0] *= group;
  to.strides[2] *= group;
  return in_slot(to, AP_SLOT_HEAD_DK + slot - AP_SLOT_DK);
}

/* The gradient in `slot` is by_scores^T by_depth, summed over each group of query heads. */
static void sum_over_queries(ap_cudnn_graph *g, const graph_form *form, tensor by_scores,
                             tensor by_depth, int slot) {
  bool is_grouped = form->call.heads > form->call.kv_heads;
  shape to = is_grouped ? before_grouping(form, slot) : given(form, slot);
  tensor product = ap_cudnn_matmul(g, ap_cudnn_transpose(g, by_scores, BF16), by_depth,
                                   (ap_cudnn_sizes){.m = form->keys, .k = form->queries}, to);
  if (is_grouped)
    ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, product, given(form, slot));
}

/* The sum of dout * out in each row. The factor of 1 is where dropout's would be. */
static tensor row_sums(ap_cudnn_graph *g, const graph_form *form, tensor dout) {
  tensor out = ap_cudnn_input(g, given(form, AP_SLOT_OUT));
  tensor products =
      MAP(g, per_head(form, F32, form->call.queries, form->call.value_depth), MUL, {dout, out});
  tensor sums =
      ap_cudnn_reduce(g, CUDNN_REDUCE_TENSOR_ADD, products, row_numbers(form, AP_CUDNN_VIRTUAL));
  return MAP(g, row_numbers(form, AP_SLOT_ROW_SUMS), MUL, {sums, ap_cudnn_real(g, 1)});
}

static void build_backward(ap_cudnn_graph *g, const graph_form *form) {
  shape all = scores_of(form, F32);
  tensor q = ap_cudnn_input(g, given(form, AP_SLOT_Q));
  tensor k_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(form, AP_SLOT_K)));
  tensor v_transposed = ap_cudnn_input(g, ap_cudnn_transposed(given(form, AP_SLOT_V)));
  tensor dout = ap_cudnn_input(g, given(form, AP_SLOT_DOUT));
  tensor lse =
      ap_cudnn_input(g, row_numbers(form, form->call.has_mask ? AP_SLOT_SAFE_LSE : AP_SLOT_LSE));
  tensor scale = ap_cudnn_real(g, form->call.scale), sums = row_sums(g, form, dout), bent = {0};

  tensor shifted = MAP(g, all, SUB, {score(g, form, q, k_transposed, scale, &bent), lse});
  tensor weights = MAP(g, all, EXP, {hide_unseen(g, form, shifted)});
  sum_over_queries(g, form, weights, dout, AP_SLOT_DV);

  tensor dweights = MAP(g, all, SUB, {pair_up(g, form, dout, v_transposed), sums});
  tensor dscores = MAP(g, all, MUL, {dweights, weights});
  if (form->call.softcap != 0)
    dscores = MAP(g, all, TANH_BWD, {bent, dscores});
  dscores = MAP(g, all, MUL, {dscores, scale});
  sum_over_queries(g, form, dscores, q, AP_SLOT_DK);

  shape dq_sums = form->call.has_documents
                      ? given(form, AP_SLOT_DQ)
                      : per_head(form, F32, form->call.queries, form->call.depth);
  dq_sums.type = F32;
  dq_sums.slot = AP_SLOT_DQ_SUMS;
  tensor dq = sum_over_keys(g, form, dscores, ap_cudnn_transpose(g, k_transposed, F32), dq_sums);
  MAP(g, given(form, AP_SLOT_DQ), IDENTITY, {dq});
}

/* What NVIDIA's front end refuses or works around, and cuDNN itself may accept. */
static ap_status check_target(const ap_attention_call *a, const ap_cudnn_target *target,
                              ap_error *err) {
  enum { KEY_TILE = 128, FIRST_WITH_SHORT_TILES = 91501 };
  if (target->capability < 80)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's attention needs sm_80 or later, and this is sm_%d",
                   target->capability);
  if (a->has_documents && target->capability / 10 != 9 && target->capability / 10 != 10)
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN takes documents on sm_90 and sm_100, and this is sm_%d",
                   target->capability);
  bool is_latent = a->depth == 192 && a->value_depth == 128 && target->capability >= 90;
  if (a->backward && ap_max(a->depth, a->value_depth) > 128 && !is_latent &&
      target->capability / 10 != 9)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's backward pass takes a depth up to 128 on sm_%d",
                   target->capability);
  if (a->backward && !a->has_documents && a->keys % KEY_TILE != 0 &&
      target->cudnn->version < FIRST_WITH_SHORT_TILES)
    return ap_fail(err, AP_UNAVAILABLE,
                   "the backward pass of %s can give NaN unless the keys are a multiple of 128; "
                   "9.15.1 corrects that",
                   target->cudnn->name);
  return AP_OK;
}

static tensor table_of(ap_cudnn_graph *g, cudnnDataType_t type, int64_t entries, int slot) {
  return ap_cudnn_input(g, in_slot(ap_cudnn_dense(type, (int64_t[]){entries, 1, 1, 1}), slot));
}

static graph_form ragged_form(ap_cudnn_graph *g, const ap_attention_call *a) {
  graph_form form = {.call = ap_documents_as_batch(a)};
  form.queries = table_of(g, CUDNN_DATA_INT32, form.call.batch, AP_SLOT_LENGTHS);
  form.keys = table_of(g, CUDNN_DATA_INT32, form.call.batch, AP_SLOT_LENGTHS);
  for (int i = 0; i < AP_NUM_OFFSETS; i++)
    form.offsets[i] =
        table_of(g, CUDNN_DATA_INT64, form.call.batch + 1, AP_SLOT_OFFSETS + i).descriptor;
  return form;
}

ap_status ap_attention_compile(const ap_attention_call *attention, ap_cudnn_graph *graph,
                               ap_error *err) {
  AP_TRY(check_target(attention, &graph->target, err));
  /* The blocks of keys add to dq atomically, whatever the engine's notes say. */
  if (attention->backward && attention->deterministic)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN's backward pass does not repeat bit for bit");
  graph_form form =
      attention->has_documents ? ragged_form(graph, attention) : (graph_form){.call = *attention};
  (attention->backward ? build_backward : build_forward)(graph, &form);
  return ap_cudnn_compile(graph,
                          (ap_cudnn_demands){.workspace_bytes = attention->engine_bytes,
                                             .deterministic = attention->deterministic},
                          err);
}
