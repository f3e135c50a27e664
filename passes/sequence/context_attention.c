/* The three ways in which a rank's queries meet all keys. A gather and a ring are the op's own
 * business, since its gradient must bring the keys again. Exchanging the sequence for the heads is
 * a reshard on either side of a plain attention. */
#include "base/checked.h"
#include "ir/ops/sequences.h"
#include "ir/patterns/masks.h"
#include "passes/sequence/context.h"

static const char heads_reason[] = "exchanging the sequence for the heads";

static ap_axes head_axes(const ap_context_split *split, const ap_type *q) {
  ap_axes own = ap_context_axes(split, q->layout.mesh);
  return ap_axes_join(ap_axes_filter(q->layout.dims[AP_HEADS], ~ap_axes_set(own)), own);
}

/* The fewest copies of each key/value head that give all ranks equally many; 0 if none do. */
static int64_t count_copies(const ap_context_split *split, const ap_op *op) {
  const ap_type *q = op->tensors[AP_Q];
  int64_t parts = ap_mesh_parts(q->layout.mesh, head_axes(split, q));
  return q->shape[AP_HEADS] % parts == 0 ? parts / ap_gcd(parts, op->tensors[AP_K]->shape[AP_HEADS])
                                         : 0;
}

static bool has_one_sequence(const ap_op *op) {
  return op->tensors[AP_Q]->shape[AP_TOKENS] == op->tensors[AP_K]->shape[AP_TOKENS];
}

/* Both in the heads that a rank receives for each of another's tokens. A gather brings k and v, and
 * when training brings them again and sends their gradients back, as a ring does. The exchange
 * moves a share of q, k, v and the result, and does so again for their gradients and to recompute.
 */
static bool exchange_is_cheaper(const ap_context_split *split, const ap_op *op) {
  const ap_type *q = op->tensors[AP_Q], *k = op->tensors[AP_K];
  int64_t copies = count_copies(split, op);
  bool trains = split->options->optimizer != AP_FORWARD_ONLY;
  int passes = trains ? 2 + (split->options->recompute.count > 0) : 1;
  double exchanged = (double)(q->shape[AP_HEADS] + copies * k->shape[AP_HEADS]) /
                     (double)ap_mesh_parts(q->layout.mesh, head_axes(split, q));
  double gathered = (double)ap_type_block_extent(k, AP_HEADS);
  return copies > 0 && has_one_sequence(op) && passes * exchanged < (trains ? 3 : 1) * gathered;
}

ap_context_method ap_choose_context_method(ap_builder *builder, const ap_context_split *split,
                                           const ap_op *op) {
  ap_context_method asked = split->options->context_method;
  if (asked == AP_CONTEXT_CHEAPEST)
    return exchange_is_cheaper(split, op) ? AP_CONTEXT_HEADS : AP_CONTEXT_GATHER;
  /* Under a large finite mask, a log-sum-exp is too coarse to weigh a ring's steps. */
  MlirValue mask = ap_attention_parts_of(op, NULL).tensors[AP_MASK];
  bool merges = has_one_sequence(op) && (!mask.ptr || ap_only_hides(builder, mask));
  return asked == AP_CONTEXT_RING && !merges ? AP_CONTEXT_GATHER : asked;
}

int ap_context_dim(const ap_op *op, ap_context_method method, int tensor) {
  const ap_type *type = op->tensors[tensor];
  switch (ap_attention_role_of(op, tensor)) {
  case AP_K:
  case AP_V:
    return has_one_sequence(op) ? AP_TOKENS : -1;
  case AP_MASK:
    return method != AP_CONTEXT_HEADS && type->rank >= 2 && type->shape[type->rank - 2] > 1
               ? type->rank - 2
               : -1;
  case AP_QUERY_DOCUMENTS:
    return method == AP_CONTEXT_HEADS ? -1 : 1;
  case AP_KEY_DOCUMENTS:
  case AP_SINKS:
    return -1;
  default:
    return AP_TOKENS;
  }
}

static MlirValue repeat_heads(ap_builder *b, MlirValue x, int64_t copies) {
  if (copies <= 1)
    return x;
  ap_type merged = *ap_type_of(b, x);
  x = ap_build_unsqueeze(b, x, AP_HEADS + 1);
  ap_type repeated = *ap_type_of(b, x);
  repeated.shape[AP_HEADS + 1] = copies;
  merged.shape[AP_HEADS] *= copies;
  return ap_build_reshape_like(b, ap_build_broadcast_like(b, x, &repeated), &merged);
}

static MlirValue by_heads(ap_builder *b, const ap_context_split *split, MlirValue x, ap_axes axes,
                          bool is_split) {
  ap_layout layout = ap_type_of(b, x)->layout;
  layout.dims[AP_HEADS] = axes;
  layout.dims[AP_TOKENS] = 0;
  x = ap_build_reshard(b, x, &layout, heads_reason);
  return is_split && split->is_zigzag ? ap_build_true_order(b, x, AP_TOKENS, split->blocks, NULL)
                                      : x;
}

/* Where the ranks do not divide the query heads, each gets all key/value heads of a group. */
static MlirValue attend_by_heads(ap_builder *b, const ap_context_split *split, const ap_op *op,
                                 ap_attention_parts parts) {
  const ap_type *q = op->tensors[AP_Q];
  ap_layout by_tokens = ap_type_of(b, parts.tensors[AP_Q])->layout;
  ap_axes axes = head_axes(split, q);
  int64_t copies = count_copies(split, op);
  bool splits_keys = copies > 0 || q->shape[AP_HEADS] == op->tensors[AP_K]->shape[AP_HEADS];
  parts.tensors[AP_Q] = by_heads(b, split, parts.tensors[AP_Q], axes, true);
  for (int role = AP_K; role <= AP_V; role++)
    parts.tensors[role] = by_heads(b, split, repeat_heads(b, parts.tensors[role], copies),
                                   splits_keys ? axes : 0, has_one_sequence(op));
  MlirValue out = by_heads(b, split, ap_build_attention_of(b, &parts), axes, false);
  if (split->is_zigzag)
    out = ap_build_zigzag(b, out, AP_TOKENS, split->blocks, 0);
  return ap_build_reshard(b, out, &by_tokens, heads_reason);
}

MlirValue ap_build_context_attention(ap_builder *builder, const ap_context_split *split,
                                     const ap_op *op, ap_context_method method,
                                     const MlirValue *operands) {
  ap_attention_parts parts = ap_attention_parts_of(op, operands);
  if (method == AP_CONTEXT_HEADS)
    return attend_by_heads(builder, split, op, parts);
  parts.zigzag = split->blocks;
  if (has_one_sequence(op))
    parts.method = method == AP_CONTEXT_RING ? AP_KEYS_IN_A_RING : AP_KEYS_GATHERED;
  return ap_build_attention_of(builder, &parts);
}
