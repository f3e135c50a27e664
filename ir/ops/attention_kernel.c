/* What attention's kernel ops ask of the renderers and of cuDNN. */
#include "ir/call.h"
#include "ir/ops/attention.h"
#include "ir/ops/rows.h"

static int64_t number_of(const ap_op *op, const char *name) { return ap_attr_of(op, name)->number; }
static bool has(const ap_op *op, ap_attention_role role) {
  return ap_attention_operand(op, role) >= 0;
}

static void write_numbers(const ap_op *op, int64_t *numbers) {
  float softcap = (float)ap_attr_of(op, "softcap")->real;
  uint32_t bits;
  memcpy(&bits, &softcap, sizeof bits);
  numbers[AP_ATTENTION_CAUSAL] = number_of(op, "causal");
  numbers[AP_ATTENTION_WINDOW] = number_of(op, "window");
  numbers[AP_ATTENTION_ZIGZAG] = number_of(op, "zigzag");
  numbers[AP_ATTENTION_RING_STEP] = number_of(op, "ring_step");
  numbers[AP_ATTENTION_SOFTCAP] = bits;
  numbers[AP_ATTENTION_PARTIAL] = number_of(op, "partial");
}

/* The backward pass has the scores again, and products for dout v^T, dv, dq and dk. */
static void describe_tiles(ap_element *e, const ap_op *op, ap_own_kernel *kernel) {
  enum { CPU_HEIGHT = 32, CUDA_HEIGHT = 128 };
  const ap_attention *a = &kernel->attention;
  int64_t *n = ap_arena_array(e->arena, AP_TILES_NUMBERS, sizeof *n);
  e->failed |= !n;
  if (!n)
    return;
  write_numbers(op, n);
  const int entries[] = {AP_TILES_BATCH, AP_TILES_HEADS, AP_TILES_QUERIES};
  for (int dim = 0; dim < AP_COUNT(entries); dim++) {
    n[entries[dim]] = op->tensors[AP_Q]->shape[dim];
    n[entries[dim] + 1] = ap_element_cut(e, op->tensors[AP_Q], dim);
  }
  n[AP_TILES_KEYS] = a->all_keys;
  n[AP_TILES_HEIGHT] = kernel->on_cuda ? CUDA_HEIGHT : CPU_HEIGHT;
  int64_t depths = a->backward ? 3 * a->depth + 2 * a->value_depth : a->depth + a->value_depth;
  n[AP_TILES_SCORE_FLOPS] = ap_min(2 * depths, AP_MAX_ELEMENTS);
  kernel->tiles = (ap_numbers){AP_TILES_NUMBERS, n};
}

void ap_attention_kernel(ap_element *e, const ap_op *op, ap_own_kernel *out_kernel) {
  const ap_type *q = op->tensors[AP_Q], *k = op->tensors[AP_K];
  ap_attention *a = &out_kernel->attention;
  a->dtype = q->dtype;
  a->backward = ap_attention_is_backward(op);
  a->causal = number_of(op, "causal");
  a->window = number_of(op, "window");
  a->softcap = ap_attr_of(op, "softcap")->real;
  a->is_partial = number_of(op, "partial");
  a->has_mask = has(op, AP_MASK);
  a->has_documents = has(op, AP_KEY_DOCUMENTS);
  a->has_dropout = has(op, AP_ROW_NUMBERS);
  a->p = ap_attr_of(op, "p")->real;
  a->id = number_of(op, "id");
  a->wants_dscores = op->num_results > AP_MASK;
  for (int dim = 0; a->has_mask && dim < op->tensors[AP_MASK]->rank; dim++)
    a->mask_spans[AP_ATTENTION_DIMS - op->tensors[AP_MASK]->rank + dim] =
        op->tensors[AP_MASK]->shape[dim] != 1;
  a->batch = ap_element_extent(e, q, AP_BATCH);
  a->heads = ap_element_extent(e, q, AP_HEADS);
  a->kv_heads = ap_element_extent(e, k, AP_HEADS);
  a->queries = ap_element_extent(e, q, AP_TOKENS);
  a->keys = ap_type_block_extent(k, AP_TOKENS);
  a->depth = k->shape[AP_DEPTH];
  a->value_depth = op->tensors[AP_V]->shape[AP_DEPTH];
  a->group = q->shape[AP_HEADS] / k->shape[AP_HEADS];
  a->head_cut = ap_element_cut(e, q, AP_HEADS);
  a->kv_head_cut = ap_element_cut(e, k, AP_HEADS);
  a->query_cut = ap_element_cut(e, q, AP_TOKENS);
  a->zigzag = number_of(op, "zigzag");
  a->ring_step = number_of(op, "ring_step");
  a->all_queries = q->shape[AP_TOKENS];
  a->all_keys = (a->ring_step ? q : k)->shape[AP_TOKENS];
  ap_type blocks = *q;
  blocks.shape[AP_TOKENS] = a->zigzag;
  a->block_cut = a->zigzag ? ap_element_cut(e, &blocks, AP_TOKENS) : AP_NO_CUT;
  describe_tiles(e, op, out_kernel);
  a->num_cuts = (int)e->cuts.count;
}

/* cuDNN gives each key/value head the same number of query heads. */
static bool blocks_keep_groups(const ap_op *op) {
  int64_t group = op->tensors[AP_Q]->shape[AP_HEADS] / op->tensors[AP_K]->shape[AP_HEADS];
  int64_t heads = ap_type_block_extent(op->tensors[AP_Q], AP_HEADS);
  return heads % group == 0 || group % heads == 0;
}

static bool suits_cudnn(int64_t depth) { return depth % 8 == 0 && depth <= 256; }

static const char *documents_refusal(const ap_op *op) {
  const ap_type *q = op->tensors[AP_Q], *v = op->tensors[AP_V];
  int64_t tokens = ap_type_block_extent(q, AP_TOKENS);
  if (has(op, AP_MASK) || number_of(op, "zigzag") || tokens != q->shape[AP_TOKENS] ||
      tokens != v->shape[AP_TOKENS])
    return "cuDNN takes documents only without a mask, and with a query for each key";
  if (!ap_cudnn_takes_documents(ap_type_block_extent(q, AP_BATCH), tokens, q->shape[AP_DEPTH],
                                v->shape[AP_DEPTH]))
    return "cuDNN takes documents in rows of 64 tokens or more, 2^22 in all, at a depth that is a "
           "multiple of 16";
  return NULL;
}

/* What depends on the GPU or on cuDNN's version is decided in runtime/cuda/calls/. */
static const char *cudnn_refusal(const ap_op *op, bool deterministic) {
  const ap_type *q = op->tensors[AP_Q], *v = op->tensors[AP_V];
  if (q->dtype != AP_BF16)
    return "cuDNN takes bf16, and this is f32";
  if (has(op, AP_ROW_NUMBERS))
    return "cuDNN's dropout would draw other masks than the CPU's";
  if (has(op, AP_KEY_DOCUMENTS) && documents_refusal(op))
    return documents_refusal(op);
  if (number_of(op, "ring_step") && (has(op, AP_MASK) || number_of(op, "window")))
    return "cuDNN takes a ring's step only without a mask and a window";
  if (!suits_cudnn(q->shape[AP_DEPTH]) || !suits_cudnn(v->shape[AP_DEPTH]))
    return "cuDNN takes a depth that is a multiple of 8, up to 256";
  if (ap_type_block_extent(q, AP_TOKENS) < 2 || ap_type_block_extent(v, AP_TOKENS) < 2)
    return "cuDNN is not reliable for a single query or key";
  if (!blocks_keep_groups(op))
    return "a rank's query heads do not share their key/value heads equally";
  if (op->num_results > AP_MASK)
    return "the mask needs a gradient";
  if (deterministic && ap_attention_is_backward(op))
    return "cuDNN's backward pass does not repeat bit for bit, as --deterministic asks";
  return NULL;
}

static void write_letters(const ap_op *op, int tensor, char *letters) {
  const ap_type *type = op->tensors[tensor];
  ap_attention_role role = ap_attention_role_of(op, tensor);
  for (int dim = 0; dim < type->rank; dim++)
    if (role == AP_MASK)
      letters[dim] =
          (type->shape[dim] == 1 ? "BHQK" : "bhqk")[AP_ATTENTION_DIMS - type->rank + dim];
    else if (role == AP_QUERY_DOCUMENTS || role == AP_KEY_DOCUMENTS)
      letters[dim] = (role == AP_KEY_DOCUMENTS ? "bk" : "bq")[dim];
    else if (dim == AP_DEPTH)
      letters[dim] = type->shape[dim] == op->tensors[AP_Q]->shape[dim] ? 'd' : 'e';
    else
      letters[dim] = (role == AP_K || role == AP_V ? "bgk" : "bhq")[dim];
}

/* In double, since a mask that is widened to all keys may overflow. */
static double mask_copy_bytes(const ap_op *op) {
  const ap_type *mask = op->tensors[AP_MASK];
  double elements = (double)op->tensors[AP_K]->shape[AP_TOKENS];
  for (int dim = 0; dim < mask->rank - 1; dim++)
    elements *= (double)ap_type_block_extent(mask, dim);
  return 2 * elements;
}

/* A copy of each tensor, in case it does not have the tokens outermost. The ids' room is for the
 * tables of the documents. */
static double documents_bytes(const ap_op *op) {
  double bytes = 0;
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    bytes += (double)ap_type_block_bytes(op->tensors[i]);
  return bytes;
}

/* Holds the temporaries of runtime/cuda/calls/attention.c and the engine's own, whose lengths are
 * whole tiles. tests/gpu/calls/ holds it to the real engines. */
static double workspace_bytes(const ap_op *op) {
  enum { TILE = 128, DEPTH_TILE = 64, SLACK = 64 << 10 };
  const ap_type *q = op->tensors[AP_Q], *v = op->tensors[AP_V];
  bool has_pieces = number_of(op, "zigzag");
  double planes = (double)(ap_type_block_extent(q, AP_BATCH) * ap_type_block_extent(q, AP_HEADS));
  double queries = planes * (double)ap_round_up(ap_type_block_extent(q, AP_TOKENS), TILE);
  double keys = planes * (double)ap_round_up(ap_type_block_extent(v, AP_TOKENS), TILE);
  double depth = (double)ap_round_up(ap_max(q->shape[AP_DEPTH], v->shape[AP_DEPTH]), DEPTH_TILE);
  double bytes = SLACK + (has(op, AP_MASK) ? mask_copy_bytes(op) : 0);
  bytes += has_pieces ? queries * sizeof(float) : 0; /* a piece's lse */
  bool has_documents = has(op, AP_KEY_DOCUMENTS);
  bytes += has_documents ? documents_bytes(op) : 0;
  if (!ap_attention_is_backward(op))
    return bytes;
  /* dq in f32, which some engines keep a second time, and a few numbers for each row. */
  bytes += queries * (2 * depth + 8) * sizeof(float);
  if (q->shape[AP_HEADS] > v->shape[AP_HEADS])
    bytes += 2 * keys * depth * (has_documents ? 4 : 2); /* dk and dv for each query head */
  if (has_pieces)                                        /* and those of the second piece */
    bytes += (double)ap_type_block_bytes(op->tensors[AP_K]) + (double)ap_type_block_bytes(v);
  return bytes;
}

void ap_attention_request(const ap_op *op, ap_call_request *request) {
  if (!request->on_cuda)
    return;
  double bytes = workspace_bytes(op);
  request->refusal = bytes > (double)AP_MAX_ELEMENTS ? "cuDNN's workspace would fit no GPU"
                                                     : cudnn_refusal(op, request->deterministic);
  if (request->refusal)
    return;
  request->name = ap_attention_is_backward(op) ? AP_ATTENTION_BACKWARD : AP_ATTENTION;
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    write_letters(op, i, request->letters[i]);
  write_numbers(op, request->numbers);
  for (int i = 0; i < AP_ATTENTION_NUMBERS; i++)
    request->num_numbers = request->numbers[i] || i == 0 ? i + 1 : request->num_numbers;
  request->workspace_bytes = (int64_t)bytes;
}
