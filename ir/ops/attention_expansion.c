/* An ap.attention as kernels. The forward kernel keeps the log-sum-exp of each row, so the scores
 * are never stored, and results over different keys can be merged: those of a ring's steps, and a
 * sink, which is a key whose value is zero.
 *
 * With a `p`, the weights get the mask that an ap.dropout of that id would give them. The kernels
 * then take each row's number in the whole tensor, so that it survives any split and micro-batch.
 */
#include <math.h>

#include "ir/ops/attention.h"
#include "ir/ops/rows.h"
#include "ir/ops/sequences.h"

enum { SAVED_LSE, SAVED_ROW_NUMBERS };

ap_attention_parts ap_attention_parts_of(const ap_op *op, const MlirValue *operands) {
  const ap_attr *method = ap_attr_of(op, "method");
  ap_attention_parts parts = {.causal = ap_attr_of(op, "causal")->number,
                              .window = ap_attr_of(op, "window")->number,
                              .softcap = ap_attr_of(op, "softcap")->real,
                              .zigzag = ap_attr_of(op, "zigzag")->number,
                              .method = method->name ? AP_KEYS_GATHERED + method->number : 0,
                              .p = *ap_attr_of(op, "p"),
                              .id = *ap_attr_of(op, "id"),
                              .micro_batches = *ap_attr_of(op, "micro_batches")};
  for (int i = 0; i < op->num_operands; i++)
    parts.tensors[ap_attention_role_of(op, i)] = operands ? operands[i] : ap_tensor_value(op, i);
  return parts;
}

static ap_attr unless_zero(const char *name, int64_t number) {
  return (ap_attr){number ? name : NULL, .number = number};
}

/* `request` has the attributes that only its op takes, at the front. */
static MlirValue build(ap_builder *b, const ap_attention_parts *parts, ap_request request) {
  enum { OWN_ATTRS = 3 };
  const ap_attr shared[] = {{"causal", .number = parts->causal},
                            unless_zero("window", parts->window),
                            {parts->softcap != 0 ? "softcap" : NULL, .real = parts->softcap},
                            unless_zero("documents", parts->tensors[AP_KEY_DOCUMENTS].ptr != NULL),
                            unless_zero("zigzag", parts->zigzag),
                            parts->p,
                            parts->id};
  _Static_assert(OWN_ATTRS + AP_COUNT(shared) <= AP_MAX_ATTRS, "the request has room");
  memcpy(request.attrs + OWN_ATTRS, shared, sizeof shared);
  MlirValue operands[AP_ATTENTION_ROLES];
  for (int role = 0; role < AP_ATTENTION_ROLES; role++)
    if (parts->tensors[role].ptr)
      operands[request.num_operands++] = parts->tensors[role];
  request.operands = operands;
  return ap_build(b, &request);
}

MlirValue ap_build_attention_of(ap_builder *builder, const ap_attention_parts *parts) {
  ap_request request = {
      "ap.attention",
      .attrs = {unless_zero("sinks", parts->tensors[AP_SINKS].ptr != NULL),
                {parts->method ? "method" : NULL, .number = (int)parts->method - AP_KEYS_GATHERED},
                parts->micro_batches}};
  return build(builder, parts, request);
}

/* `results` get out and lse or, if the parts have a dout, that many gradients. */
static void build_kernel(ap_builder *b, ap_attention_parts parts, int64_t ring_step,
                         int num_results, MlirValue *results) {
  bool is_backward = parts.tensors[AP_DOUT].ptr;
  bool is_partial = is_backward && (ring_step || parts.tensors[AP_SINKS].ptr);
  parts.tensors[AP_SINKS] = (MlirValue){0};
  build(b, &parts,
        (ap_request){
            is_backward ? "ap.attention_backward" : "ap.attention_forward",
            .attrs = {unless_zero("ring_step", ring_step), unless_zero("partial", is_partial)},
            .num_results = num_results, .results = results});
}

static MlirValue build_row_numbers(ap_builder *b, const ap_attention_parts *parts) {
  ap_type rows = *ap_type_of(b, parts->tensors[AP_Q]);
  rows.rank = AP_DEPTH;
  MlirValue numbers = ap_build_iota(b, &rows, AP_BATCH);
  if (parts->micro_batches.name) {
    ap_type counted = {.rank = 1, .shape = {parts->micro_batches.number}};
    MlirValue own = AP_BUILD(b, "ap.micro_pick", AP_OPERANDS(ap_build_iota(b, &counted, 0)));
    numbers = AP_ADD(b, numbers,
                     AP_MUL(b, own, ap_build_constant(b, AP_I64, (double)rows.shape[AP_BATCH])));
  }
  ap_axes axes = rows.layout.dims[AP_TOKENS];
  rows.layout.dims[AP_TOKENS] = parts->zigzag ? 0 : axes;
  for (int dim = AP_HEADS; dim <= AP_TOKENS; dim++) {
    numbers = AP_MUL(b, numbers, ap_build_constant(b, AP_I64, (double)rows.shape[dim]));
    MlirValue line = ap_build_iota(b, &rows, dim);
    if (dim == AP_TOKENS && parts->zigzag)
      line = ap_build_zigzag(b, line, 0, parts->zigzag, axes);
    numbers = AP_ADD(b, numbers, line);
  }
  return numbers;
}

/* The keys and values as the first kernel takes them: all, in their true order, or a ring's. */
static void bring_keys(ap_builder *b, ap_attention_parts *parts) {
  for (int role = AP_K; role <= AP_V; role++) {
    MlirValue *x = &parts->tensors[role];
    if (parts->method == AP_KEYS_GATHERED)
      *x = ap_build_true_order(b, *x, AP_TOKENS, parts->zigzag, "the keys of the other ranks");
    else if (parts->method == AP_KEYS_IN_A_RING)
      *x = ap_build_block_slice(b, *x, AP_TOKENS, 0,
                                ap_round_up(ap_type_of(b, *x)->shape[AP_TOKENS], parts->zigzag));
  }
}

/* Returns the parts of this step, and leaves those of the next, which travel meanwhile. */
static ap_attention_parts pass_keys_on(ap_builder *b, ap_attention_parts *parts, int64_t step) {
  ap_attention_parts now = *parts;
  for (int role = AP_K; role <= AP_V && step < parts->zigzag; role++)
    parts->tensors[role] = ap_build_rotate(b, now.tensors[role], AP_TOKENS);
  return now;
}

/* 0 in place of -infinity, so that a row without keys has weights of 0 and no NaN. */
static MlirValue as_shift(ap_builder *b, MlirValue lse) {
  MlirValue is_empty = ap_build_compare(b, AP_EQ, lse, ap_build_scalar(b, lse, -INFINITY));
  return ap_build_select(b, is_empty, ap_build_scalar(b, lse, 0), lse);
}

static MlirValue share_of(ap_builder *b, MlirValue lse, MlirValue of_all) {
  return ap_build_unary(b, "ap.exp", AP_SUB(b, lse, as_shift(b, of_all)));
}

static MlirValue joint_lse(ap_builder *b, MlirValue x, MlirValue y) {
  MlirValue top = ap_build_binary(b, "ap.max", x, y), total = share_of(b, x, top);
  total = AP_ADD(b, total, share_of(b, y, top));
  return AP_ADD(b, top, ap_build_unary(b, "ap.log", total));
}

/* In f32. */
static MlirValue reweighed(ap_builder *b, MlirValue out, MlirValue lse, MlirValue of_all) {
  MlirValue share = ap_build_unsqueeze(b, share_of(b, lse, of_all), AP_DEPTH);
  return AP_MUL(b, ap_build_cast(b, out, AP_F32), share);
}

static MlirValue sinks_by_row(ap_builder *b, MlirValue sinks) {
  return ap_build_unsqueeze(b, ap_build_cast(b, sinks, AP_F32), 1);
}

void ap_attention_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  ap_attention_parts parts = ap_attention_parts_of(x->op, x->operands);
  if (parts.p.name)
    parts.tensors[AP_ROW_NUMBERS] = x->saved[SAVED_ROW_NUMBERS] = build_row_numbers(b, &parts);
  bring_keys(b, &parts);
  bool is_ring = parts.method == AP_KEYS_IN_A_RING;
  MlirValue results[2];
  build_kernel(b, is_ring ? pass_keys_on(b, &parts, 1) : parts, is_ring, 2, results);
  MlirValue out = results[0], lse = results[1];
  for (int64_t step = 2; is_ring && step <= parts.zigzag; step++) {
    build_kernel(b, pass_keys_on(b, &parts, step), step, 2, results);
    MlirValue joint = joint_lse(b, lse, results[1]);
    out = reweighed(b, out, lse, joint);
    out = ap_build_running_sum(b, out, reweighed(b, results[0], results[1], joint));
    lse = joint;
  }
  if (parts.tensors[AP_SINKS].ptr) {
    MlirValue joint = joint_lse(b, lse, sinks_by_row(b, parts.tensors[AP_SINKS]));
    out = reweighed(b, out, lse, joint);
    lse = joint;
  }
  x->result = ap_build_cast(b, out, ap_result_of(x->op)->dtype);
  x->saved[SAVED_LSE] = lse;
}

/* A block's dk and dv start at the rank after its own and travel behind it, so they are home after
 * as many hops as it took. */
static void ring_gradient(ap_builder *b, ap_attention_parts parts, MlirValue *out_grads) {
  static const char reason[] = "the gradients of a ring's keys";
  int64_t length = ap_type_of(b, parts.tensors[AP_Q])->shape[AP_TOKENS];
  MlirValue terms[AP_MASK], travelling[AP_MASK] = {{0}};
  build_kernel(b, pass_keys_on(b, &parts, 1), 1, AP_MASK, out_grads);
  for (int64_t step = 2; step <= parts.zigzag; step++) {
    build_kernel(b, pass_keys_on(b, &parts, step), step, AP_MASK, terms);
    out_grads[AP_Q] = ap_build_running_sum(b, out_grads[AP_Q], terms[AP_Q]);
    for (int role = AP_K; role <= AP_V; role++) {
      MlirValue sum = ap_build_resolved(b, terms[role], reason);
      sum = step > 2 ? AP_ADD(b, travelling[role], sum) : sum;
      travelling[role] = ap_build_rotate(b, sum, AP_TOKENS);
    }
  }
  for (int role = AP_K; role <= AP_V; role++) {
    MlirValue sum = AP_ADD(b, ap_build_resolved(b, out_grads[role], reason), travelling[role]);
    out_grads[role] = ap_build_block_slice(b, sum, AP_TOKENS, 0, length);
  }
}

/* A sink's value is zero, so the gradient of its score is -weight * (dout . out). */
static MlirValue sinks_gradient(ap_builder *b, const MlirValue *tensors) {
  MlirValue dots = ap_build_cast(b, tensors[AP_OUT], AP_F32);
  dots = AP_MUL(b, dots, ap_build_cast(b, tensors[AP_DOUT], AP_F32));
  dots = ap_build_reduce(b, dots, AP_REDUCE_SUM, AP_DIMS(AP_DEPTH), false);
  MlirValue terms =
      AP_MUL(b, dots, share_of(b, sinks_by_row(b, tensors[AP_SINKS]), tensors[AP_LSE]));
  return ap_build_reduce(b, ap_build_unary(b, "ap.neg", terms), AP_REDUCE_SUM,
                         AP_DIMS(AP_BATCH, AP_TOKENS), false);
}

/* The keys are brought again, since all of them would be too large to keep. */
void ap_attention_gradient(ap_backward *g) {
  ap_builder *b = g->builder;
  ap_attention_parts parts = ap_attention_parts_of(g->op, g->operands);
  parts.tensors[AP_ROW_NUMBERS] = g->saved[SAVED_ROW_NUMBERS];
  parts.tensors[AP_OUT] = g->result;
  parts.tensors[AP_LSE] = g->saved[SAVED_LSE];
  parts.tensors[AP_DOUT] = g->grad;
  bool wants_mask = parts.tensors[AP_MASK].ptr && ap_wants(g, AP_MASK);
  bring_keys(b, &parts);
  if (parts.method != AP_KEYS_IN_A_RING)
    build_kernel(b, parts, 0, AP_MASK + wants_mask, g->grads);
  else if (!wants_mask)
    ring_gradient(b, parts, g->grads);
  else
    ap_builder_check(b, ap_fail(&b->program->error, AP_INVALID,
                                "attention in a ring has no gradient for its mask"));
  for (int role = AP_K; role <= AP_V && parts.method == AP_KEYS_GATHERED; role++)
    g->grads[role] = ap_build_zigzag(b, g->grads[role], AP_TOKENS, parts.zigzag, 0);
  if (wants_mask)
    g->grads[AP_MASK] = ap_build_sum_to(b, g->grads[AP_MASK], g->op->tensors[AP_MASK]);
  int sinks = ap_attention_operand(g->op, AP_SINKS);
  if (sinks >= 0 && ap_wants(g, sinks))
    g->grads[sinks] = sinks_gradient(b, parts.tensors);
}
