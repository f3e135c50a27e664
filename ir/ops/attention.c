/* Attention's rows. The batch, the heads and the queries can be split. Each rank needs all the keys
 * of its heads, unless the op has a method of bringing them. */
#include "ir/ops/attention.h"

#include <float.h>

#include "ir/ops/rows.h"

static bool is_kernel(const ap_op *op) { return op->def->form == AP_FORM_KERNEL; }
static int64_t number_of(const ap_op *op, const char *name) { return ap_attr_of(op, name)->number; }

/* Bit i: it has an operand in role i. The attributes say so for all but the mask. */
static unsigned operand_roles(const ap_op *op) {
  unsigned roles = 1U << AP_Q | 1U << AP_K | 1U << AP_V;
  if (number_of(op, "documents"))
    roles |= 1U << AP_QUERY_DOCUMENTS | 1U << AP_KEY_DOCUMENTS;
  if (is_kernel(op) ? ap_attr_of(op, "p")->name != NULL : number_of(op, "sinks") != 0)
    roles |= 1U << (is_kernel(op) ? AP_ROW_NUMBERS : AP_SINKS);
  if (ap_attention_is_backward(op))
    roles |= 1U << AP_OUT | 1U << AP_LSE | 1U << AP_DOUT;
  return roles | (unsigned)(op->num_operands > __builtin_popcount(roles)) << AP_MASK;
}

ap_attention_role ap_attention_role_of(const ap_op *op, int tensor) {
  if (tensor >= op->num_operands)
    return (ap_attention_is_backward(op) ? AP_Q : AP_OUT) + tensor - op->num_operands;
  unsigned roles = operand_roles(op);
  for (; tensor > 0; tensor--)
    roles &= roles - 1;
  return __builtin_ctz(roles);
}

int ap_attention_operand(const ap_op *op, ap_attention_role role) {
  unsigned roles = operand_roles(op);
  return roles >> role & 1 ? __builtin_popcount(roles & ((1U << role) - 1)) : -1;
}

static bool is_ring_step(const ap_op *op) { return is_kernel(op) && number_of(op, "ring_step"); }

/* What a tensor in that role must be; for the mask, what it must broadcast to. The keys of a ring's
 * step are padded to equal blocks, so its queries say how long the sequence is. */
static ap_type type_in_role(const ap_op *op, ap_attention_role role) {
  const int64_t *q = op->tensors[AP_Q]->shape;
  int64_t keys = op->tensors[is_ring_step(op) ? AP_Q : AP_K]->shape[AP_TOKENS];
  ap_dtype dtype = op->tensors[AP_Q]->dtype;
  switch (role) {
  case AP_MASK:
    return (ap_type){dtype, 4, .shape = {q[AP_BATCH], q[AP_HEADS], q[AP_TOKENS], keys}};
  case AP_QUERY_DOCUMENTS:
  case AP_KEY_DOCUMENTS:
    return (ap_type){AP_I64, 2,
                     .shape = {q[AP_BATCH], role == AP_KEY_DOCUMENTS ? keys : q[AP_TOKENS]}};
  case AP_SINKS:
    return (ap_type){dtype, 1, .shape = {q[AP_HEADS]}};
  case AP_ROW_NUMBERS:
  case AP_LSE:
    return (ap_type){role == AP_LSE ? AP_F32 : AP_I64, 3,
                     .shape = {q[AP_BATCH], q[AP_HEADS], q[AP_TOKENS]}};
  case AP_OUT:
  case AP_DOUT:
    return (ap_type){
        dtype, 4,
        .shape = {q[AP_BATCH], q[AP_HEADS], q[AP_TOKENS], op->tensors[AP_V]->shape[AP_DEPTH]}};
  default:
    return *op->tensors[role];
  }
}

static ap_status check_heads(const ap_op *op, ap_error *err) {
  const ap_type *q = op->tensors[AP_Q], *k = op->tensors[AP_K], *v = op->tensors[AP_V];
  AP_TRY(ap_expect_same_dtype(q, k, err));
  AP_TRY(ap_expect_same_dtype(q, v, err));
  if (q->rank != AP_ATTENTION_DIMS || k->rank != q->rank || v->rank != q->rank ||
      memcmp(k->shape, v->shape, AP_DEPTH * sizeof *k->shape) != 0 ||
      q->shape[AP_BATCH] != k->shape[AP_BATCH] || q->shape[AP_DEPTH] != k->shape[AP_DEPTH])
    return ap_fail(err, AP_INVALID,
                   "needs q [B,H,S,D] with k and v [B,Hkv,S,D], where v may have another D, not "
                   "%s, %s and %s",
                   ap_shape_phrase(q).text, ap_shape_phrase(k).text, ap_shape_phrase(v).text);
  if (!q->shape[AP_HEADS] || !k->shape[AP_HEADS] || !k->shape[AP_TOKENS] || !k->shape[AP_DEPTH] ||
      !v->shape[AP_DEPTH])
    return ap_fail(err, AP_INVALID, "needs at least one head, one key and a depth of 1");
  if (q->shape[AP_HEADS] % k->shape[AP_HEADS] != 0)
    return ap_fail(err, AP_INVALID,
                   "has %" PRId64 " heads, which is no multiple of its %" PRId64 " key/value heads",
                   q->shape[AP_HEADS], k->shape[AP_HEADS]);
  return AP_OK;
}

static ap_status check_operand(const ap_op *op, int operand, ap_error *err) {
  const ap_type *given = op->tensors[operand];
  ap_attention_role role = ap_attention_role_of(op, operand);
  ap_type wanted = type_in_role(op, role);
  if (role == AP_MASK) {
    AP_TRY(ap_expect_same_dtype(&wanted, given, err));
    if (ap_broadcasts_to(given, &wanted))
      return AP_OK;
    return ap_fail(err, AP_INVALID, "cannot broadcast its mask, %s, to its scores, %s",
                   ap_shape_phrase(given).text, ap_shape_phrase(&wanted).text);
  }
  static const char *const names[AP_ATTENTION_ROLES] = {
      [AP_QUERY_DOCUMENTS] = ", the queries' document ids",
      [AP_KEY_DOCUMENTS] = ", the keys' document ids",
      [AP_SINKS] = ", a sink for each head",
      [AP_ROW_NUMBERS] = ", a row number for each query"};
  if (given->dtype == wanted.dtype && ap_type_same_shape(given, &wanted))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "needs %s for operand %d%s", ap_shape_phrase(&wanted).text,
                 operand, names[role] ? names[role] : "");
}

static bool has_blocks(const ap_type *type, int64_t blocks) {
  return !type->layout.mesh ||
         ap_mesh_parts(type->layout.mesh, type->layout.dims[AP_TOKENS]) == blocks;
}

static ap_status check_order(const ap_op *op, ap_error *err) {
  const ap_type *q = op->tensors[AP_Q], *k = op->tensors[AP_K];
  int64_t blocks = number_of(op, "zigzag"), length = q->shape[AP_TOKENS];
  int64_t step = is_kernel(op) ? number_of(op, "ring_step") : 0;
  bool splits_keys = is_kernel(op) ? step != 0 : ap_attr_of(op, "method")->name != NULL;
  if (!ap_attr_of(op, "zigzag")->name && !splits_keys)
    return AP_OK;
  if (blocks < 2 || blocks > AP_MAX_RANKS || step < 0 || step > blocks || !has_blocks(q, blocks))
    return ap_fail(err, AP_INVALID, "needs its queries split into the blocks that zigzag counts");
  if (splits_keys && (k->shape[AP_TOKENS] != (step ? ap_round_up(length, blocks) : length) ||
                      !has_blocks(k, blocks)))
    return ap_fail(err, AP_INVALID, "needs its keys in the same blocks as its queries");
  return AP_OK;
}

static ap_status attention_shape(const ap_op *op, ap_type *results, ap_error *err) {
  if (__builtin_popcount(operand_roles(op)) != op->num_operands)
    return ap_fail(err, AP_INVALID,
                   "takes q, k, v and perhaps a mask, then two tensors of ids if it has documents, "
                   "and then %s",
                   is_kernel(op) ? "row numbers if it has a p" : "one more if it has sinks");
  AP_TRY(ap_expect_dropout(op, err));
  AP_TRY(ap_float_shape(op, results, err));
  AP_TRY(check_heads(op, err));
  const ap_attr *window = ap_attr_of(op, "window"), *softcap = ap_attr_of(op, "softcap");
  if (window->name && (window->number < 1 || window->number > AP_MAX_ELEMENTS))
    return ap_fail(err, AP_INVALID, "needs a window from 1 to 2^48, not %" PRId64, window->number);
  if (softcap->name && !(softcap->real >= FLT_MIN && softcap->real <= FLT_MAX))
    return ap_fail(err, AP_INVALID, "needs a softcap that is finite and above 0");
  AP_TRY(check_order(op, err));
  for (int i = AP_MASK; i < op->num_operands; i++)
    AP_TRY(check_operand(op, i, err));
  for (int i = 0; i < op->num_results; i++)
    results[i] = type_in_role(op, ap_attention_role_of(op, op->num_operands + i));
  return AP_OK;
}

static ap_status forward_shape(const ap_op *op, ap_type *results, ap_error *err) {
  AP_TRY(attention_shape(op, results, err));
  return op->num_results == 2 ? AP_OK : ap_fail(err, AP_INVALID, "has two results");
}

static ap_status backward_shape(const ap_op *op, ap_type *results, ap_error *err) {
  AP_TRY(attention_shape(op, results, err));
  bool has_mask = ap_attention_operand(op, AP_MASK) >= 0 && !is_ring_step(op);
  if (op->num_results < AP_MASK || op->num_results > AP_MASK + has_mask)
    return ap_fail(err, AP_INVALID, "has a result for q, k, v and at most a mask");
  return AP_OK;
}

/* Query heads are key/value heads times their group. Where the ranks do not divide that way, as
 * with 2 key/value heads on 4 ranks, the second variant splits the query heads alone; each rank
 * then has all of k and v, and their gradients are pending sums. */
static void attention_rule(const ap_op *op, ap_rule *rule) {
  const ap_type *q = op->tensors[AP_Q], *k = op->tensors[AP_K];
  int64_t group = q->shape[AP_HEADS] / k->shape[AP_HEADS];
  bool splits_keys = is_kernel(op) ? is_ring_step(op) : ap_attr_of(op, "method")->name != NULL;
  ap_factors batch = ap_rule_factor(rule, q->shape[AP_BATCH]);
  ap_factors kv_heads = rule->variant == 0 ? ap_rule_factor(rule, k->shape[AP_HEADS]) : 0;
  ap_factors heads = kv_heads;
  if (group > 1)
    heads |= ap_rule_factor(rule, rule->variant == 0 ? group : q->shape[AP_HEADS]);
  ap_factors queries = ap_rule_factor(rule, (splits_keys ? k : q)->shape[AP_TOKENS]);
  rule->has_another = rule->variant == 0 && group > 1;
  if (number_of(op, "causal") || number_of(op, "window") || number_of(op, "zigzag"))
    rule->positional = queries;
  rule->is_heavy = true;

  for (int tensor = 0; tensor < op->num_operands + op->num_results; tensor++) {
    ap_attention_role role = ap_attention_role_of(op, tensor);
    ap_factors *dims = rule->dims[tensor];
    if (role == AP_SINKS) {
      dims[0] = heads;
    } else if (role == AP_QUERY_DOCUMENTS || role == AP_KEY_DOCUMENTS) {
      dims[0] = batch;
      dims[1] = role == AP_QUERY_DOCUMENTS ? queries : 0;
    } else if (role == AP_MASK && tensor < op->num_operands) {
      ap_type scores = type_in_role(op, AP_MASK);
      const ap_type *masking[] = {[AP_Q] = &scores, [AP_MASK] = op->tensors[AP_MASK]};
      ap_rule_broadcast(rule, &(ap_op){.tensors = masking}, AP_MASK, AP_Q);
    } else {
      bool is_key = role == AP_K || role == AP_V;
      dims[AP_BATCH] = batch;
      dims[AP_HEADS] = is_key ? kv_heads : heads;
      dims[AP_TOKENS] = is_key && !splits_keys ? 0 : queries;
    }
  }
}

static double attention_flops(const ap_op *op) {
  const ap_type *q = op->tensors[AP_Q], *v = op->tensors[AP_V];
  double keys = (double)v->shape[AP_TOKENS], window = (double)number_of(op, "window");
  double seen = window > 0 && 2 * window < keys ? 2 * window : keys;
  double rows = (double)(q->shape[AP_BATCH] * q->shape[AP_HEADS] * q->shape[AP_TOKENS]);
  return (number_of(op, "causal") ? 1 : 2) * rows * seen *
         (double)(q->shape[AP_DEPTH] + v->shape[AP_DEPTH]);
}

static uint64_t attention_strided(const ap_op *op) {
  uint64_t tensors = 0;
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    if (ap_attention_role_of(op, i) != AP_MASK && op->tensors[i]->rank == AP_ATTENTION_DIMS)
      tensors |= UINT64_C(1) << i;
  return tensors;
}

static const char *const methods[] = {"gather", "ring", NULL};

#define OPTIONAL(attr_name, attr_kind, ...)                                                        \
  {.name = (attr_name), .kind = AP_ATTR_##attr_kind, .optional = true, __VA_ARGS__}
#define SHARED_ATTRS                                                                               \
  OPTIONAL("causal", FLAG), OPTIONAL("window", INT), OPTIONAL("softcap", REAL),                    \
      OPTIONAL("documents", FLAG), OPTIONAL("p", REAL), OPTIONAL("id", INT),                       \
      OPTIONAL("zigzag", INT)
#define KERNEL(op_name, inputs, ...)                                                               \
  {.name = (op_name),                                                                              \
   .form = AP_FORM_KERNEL,                                                                         \
   .min_operands = (inputs),                                                                       \
   .max_operands = (inputs) + 4,                                                                   \
   .attrs = {SHARED_ATTRS, OPTIONAL("ring_step", INT), OPTIONAL("partial", FLAG)},                 \
   .rule = attention_rule,                                                                         \
   .kernel = ap_attention_kernel,                                                                  \
   .call = ap_attention_request,                                                                   \
   .strided = attention_strided,                                                                   \
   __VA_ARGS__}

const ap_op_def ap_attention_rows[] = {
    {.name = "ap.attention",
     .form = AP_FORM_COMPOSITE,
     .min_operands = 3,
     .max_operands = 7,
     .attrs = {SHARED_ATTRS, OPTIONAL("sinks", FLAG), OPTIONAL("micro_batches", INT),
               OPTIONAL("method", WORD, .words = methods)},
     .shape = attention_shape,
     .rule = attention_rule,
     .gradient = ap_attention_gradient,
     .gradient_needs_expansion = true,
     .expand = ap_attention_expand,
     .flops = attention_flops,
     .amp = AP_AMP_OPERANDS,
     .mask_operands = 1 << AP_MASK,
     .is_random = true,
     .attends = true},
    KERNEL("ap.attention_forward", 3, .shape = forward_shape, .max_results = 2,
           .work = "attention"),
    KERNEL("ap.attention_backward", 6, .shape = backward_shape, .max_results = 4),
    {0},
};
