#include "ir/patterns/attention.h"

#include <float.h>
#include <math.h>

#include "ir/patterns/masks.h"
#include "ir/patterns/matching.h"

static MlirValue first_operand(const ap_op *op) { return ap_tensor_value(op, 0); }

/* [B,Hkv,1,S,D], if the value is that with each head repeated; otherwise null. */
static MlirValue before_repeating(ap_builder *b, MlirValue heads) {
  ap_op merge, repeat;
  if (!ap_made_by(b, heads, "ap.reshape", &merge) ||
      !ap_made_by(b, first_operand(&merge), "ap.broadcast", &repeat))
    return (MlirValue){0};
  const int64_t *all = ap_result_of(&merge)->shape, *copies = ap_result_of(&repeat)->shape;
  ap_type one = {.rank = 5, .shape = {all[0], copies[1], 1, all[2], all[3]}};
  bool fits = ap_type_same_shape(repeat.tensors[0], &one) && ap_result_of(&repeat)->rank == 5 &&
              copies[0] == all[0] && copies[3] == all[2] && copies[4] == all[3];
  return fits ? first_operand(&repeat) : (MlirValue){0};
}

static MlirValue without_repeats(ap_builder *b, MlirValue heads) {
  const int64_t *shape = ap_type_of(b, heads)->shape;
  ap_type like = {.rank = 4, .shape = {shape[0], shape[1], shape[3], shape[4]}};
  ap_op reshape;
  return ap_build_reshape_like(
      b, ap_made_by(b, heads, "ap.reshape", &reshape) ? first_operand(&reshape) : heads, &like);
}

/* The kernels share a key/value head among its queries by themselves. */
static bool share_heads(ap_builder *b, ap_attention_parts *parts) {
  MlirValue k = before_repeating(b, parts->tensors[AP_K]);
  MlirValue v = before_repeating(b, parts->tensors[AP_V]);
  if (!k.ptr || !v.ptr || ap_type_of(b, k)->shape[AP_HEADS] != ap_type_of(b, v)->shape[AP_HEADS])
    return false;
  parts->tensors[AP_K] = without_repeats(b, k);
  parts->tensors[AP_V] = without_repeats(b, v);
  return true;
}

static MlirValue simplify(ap_builder *b, const ap_op *op) {
  ap_attention_parts parts = ap_attention_parts_of(op, NULL);
  bool shares = share_heads(b, &parts);
  ap_type scores = *op->tensors[AP_Q];
  scores.shape[AP_DEPTH] = op->tensors[AP_K]->shape[AP_TOKENS];
  ap_mask mask = ap_start_mask(&scores);
  if (parts.tensors[AP_MASK].ptr)
    ap_read_added_mask(b, &mask, parts.tensors[AP_MASK]);
  MlirValue better = ap_build_structured(b, parts, &mask, op);
  return better.ptr || !shares ? better : ap_keeping_f32(ap_build_attention_of(b, &parts), op);
}

/* Steps back over an op of that name, if nothing else needs its result. */
static bool step_back(ap_builder *b, MlirValue *value, const char *name, ap_op *out_op) {
  if (!ap_only_user(*value).ptr || !ap_made_by(b, *value, name, out_op))
    return false;
  *value = first_operand(out_op);
  return true;
}

static void skip_casts(ap_builder *b, MlirValue *value) {
  ap_op cast;
  while (ap_made_by(b, *value, "ap.cast", &cast) && ap_dtype_is_float(cast.tensors[0]->dtype))
    *value = first_operand(&cast);
}

/* Steps back over the ops that multiply or divide by a number, and gives their factor. */
static double skip_scaling(ap_builder *b, MlirValue *value) {
  ap_op op;
  double factor = NAN;
  if (ap_made_by(b, *value, "ap.scale", &op))
    factor = ap_attr_of(&op, "factor")->real;
  else if (ap_made_by(b, *value, "ap.div", &op))
    factor = 1 / ap_number_of(b, ap_tensor_value(&op, 1));
  else if (ap_made_by(b, *value, "ap.mul", &op))
    factor = ap_number_of(b, ap_tensor_value(&op, 1));
  if (!isfinite(factor) || !ap_type_same_shape(op.tensors[0], ap_result_of(&op)))
    return 1;
  *value = first_operand(&op);
  return factor * skip_scaling(b, value);
}

/* [H], if the concat gives each row one more score that depends only on its head; else null. */
static MlirValue sinks_of(ap_builder *b, const ap_op *concat) {
  ap_op repeat;
  if (concat->num_operands != 2 || ap_attr_of(concat, "dim")->number != AP_DEPTH ||
      concat->tensors[1]->shape[AP_DEPTH] != 1)
    return (MlirValue){0};
  MlirValue column = ap_tensor_value(concat, 1);
  skip_casts(b, &column);
  if (!ap_made_by(b, column, "ap.broadcast", &repeat))
    return (MlirValue){0};
  const ap_type *own = repeat.tensors[0];
  int64_t heads = ap_result_of(concat)->shape[AP_HEADS];
  bool fits =
      own->rank >= 3 && own->shape[own->rank - 3] == heads && ap_type_elements(own) == heads;
  return fits ? first_operand(&repeat) : (MlirValue){0};
}

/* From the weights back to the masked scores: dropout, a softmax, and sinks that join the scores
 * for it. Null if they are not made so. */
static MlirValue read_softmax(ap_builder *b, MlirValue value, ap_attention_parts *parts) {
  ap_op op, slice;
  step_back(b, &value, "ap.cast", &op);
  if (step_back(b, &value, "ap.dropout", &op)) {
    parts->p = *ap_attr_of(&op, "p");
    parts->id = *ap_attr_of(&op, "id");
  }
  step_back(b, &value, "ap.cast", &op);
  bool has_sinks = step_back(b, &value, "ap.slice", &slice);
  if (!step_back(b, &value, "ap.softmax", &op) || ap_attr_of(&op, "dim")->number != AP_DEPTH)
    return (MlirValue){0};
  skip_casts(b, &value);
  /* One number that is taken from a whole row changes nothing. */
  if (ap_made_by(b, value, "ap.sub", &op) && op.tensors[1]->rank == AP_ATTENTION_DIMS &&
      op.tensors[1]->shape[AP_DEPTH] == 1 && ap_type_same_shape(op.tensors[0], ap_result_of(&op)))
    value = first_operand(&op);
  if (!has_sinks)
    return value;
  if (!ap_made_by(b, value, "ap.concat", &op) ||
      !ap_type_same_shape(op.tensors[0], ap_result_of(&slice)) ||
      ap_attr_of(&slice, "starts")->dims.at[AP_DEPTH] != 0)
    return (MlirValue){0};
  parts->tensors[AP_SINKS] = sinks_of(b, &op);
  return parts->tensors[AP_SINKS].ptr ? first_operand(&op) : (MlirValue){0};
}

/* From the masked scores back to the bare ones. `out_added` gets the mask, if it is one addend. */
static MlirValue read_masks(ap_builder *b, MlirValue value, ap_mask *mask, MlirValue *out_added,
                            int *out_count) {
  for (;; ++*out_count) {
    ap_op op;
    MlirValue before = {0};
    skip_casts(b, &value);
    if (ap_made_by(b, value, "ap.select", &op)) {
      before = ap_read_masked_fill(b, mask, &op);
    } else if (ap_made_by(b, value, "ap.add", &op)) {
      before = first_operand(&op);
      ap_read_added_mask(b, mask, *out_added = ap_tensor_value(&op, 1));
    }
    if (!before.ptr)
      return value;
    if (!ap_type_same_shape(ap_type_of(b, before), &mask->scores))
      return (MlirValue){0};
    value = before;
  }
}

/* k, from its last two dims swapped, and before any heads were repeated in that order. */
static MlirValue unswapped(ap_builder *b, MlirValue swapped) {
  ap_op merge, swap;
  const int64_t *all = ap_type_of(b, swapped)->shape;
  bool is_merged = ap_made_by(b, swapped, "ap.reshape", &merge);
  if (!ap_made_by(b, is_merged ? first_operand(&merge) : swapped, "ap.transpose", &swap) ||
      memcmp(ap_result_of(&swap)->shape + ap_result_of(&swap)->rank - 2, all + AP_TOKENS,
             2 * sizeof *all) != 0)
    return ap_build_transpose(b, swapped, AP_DIMS(0, 1, 3, 2));
  ap_dims perm = ap_attr_of(&swap, "perm")->dims;
  int64_t last = perm.at[perm.count - 1];
  perm.at[perm.count - 1] = perm.at[perm.count - 2];
  perm.at[perm.count - 2] = last;
  bool moves = false;
  for (int dim = 0; dim < perm.count; dim++)
    moves |= perm.at[dim] != dim;
  MlirValue k = moves ? ap_build_transpose(b, first_operand(&swap), perm) : first_operand(&swap);
  return ap_build_reshape(b, k, AP_DIMS(all[0], all[1], all[3], all[2]));
}

static bool is_product_by_head(const ap_op *op) {
  const ap_type *x = op->tensors[0], *y = op->tensors[1];
  return x->rank == AP_ATTENTION_DIMS && y->rank == x->rank && ap_type_elements(x) > 0 &&
         ap_type_elements(y) > 0 && memcmp(x->shape, y->shape, AP_TOKENS * sizeof *x->shape) == 0 &&
         !ap_attr_of(op, "transpose_a")->number;
}

/* From the bare scores back to q and k, through a soft cap. */
static bool read_product(ap_builder *b, MlirValue value, ap_attention_parts *parts) {
  ap_op op;
  double factor = skip_scaling(b, &value);
  if (ap_made_by(b, value, "ap.tanh", &op)) {
    parts->softcap = factor;
    value = first_operand(&op);
    factor *= skip_scaling(b, &value);
    if (!(parts->softcap >= FLT_MIN && parts->softcap <= FLT_MAX))
      return false;
  }
  if (!ap_made_by(b, value, "ap.matmul", &op) || !is_product_by_head(&op) ||
      op.tensors[0]->dtype != ap_type_of(b, parts->tensors[AP_V])->dtype)
    return false;
  factor *= sqrt((double)op.tensors[0]->shape[AP_DEPTH]);
  parts->tensors[AP_Q] =
      ap_build_scale(b, first_operand(&op), fabs(factor - 1) < 1e-7 ? 1 : factor);
  MlirValue k = ap_tensor_value(&op, 1);
  parts->tensors[AP_K] = ap_attr_of(&op, "transpose_b")->number ? k : unswapped(b, k);
  return true;
}

/* One that has neither structure in its mask nor a cap nor sinks is left as it is written. */
static MlirValue written_by_hand(ap_builder *b, const ap_op *op) {
  if (!is_product_by_head(op) || ap_attr_of(op, "transpose_b")->number)
    return (MlirValue){0};
  ap_attention_parts parts = {.tensors[AP_V] = ap_tensor_value(op, 1)};
  ap_mask mask = ap_start_mask(op->tensors[0]);
  int num_masks = 0;
  MlirValue added = {0}, scores = read_softmax(b, first_operand(op), &parts);
  scores = scores.ptr ? read_masks(b, scores, &mask, &added, &num_masks) : scores;
  if (!scores.ptr || !read_product(b, scores, &parts))
    return (MlirValue){0};
  MlirValue *sinks = &parts.tensors[AP_SINKS];
  if (sinks->ptr)
    *sinks = ap_build_cast(b, ap_build_reshape(b, *sinks, AP_DIMS(mask.scores.shape[AP_HEADS])),
                           mask.scores.dtype);
  share_heads(b, &parts);
  MlirValue better = ap_build_structured(b, parts, &mask, op);
  if (better.ptr || (parts.softcap == 0 && !sinks->ptr) || num_masks != (added.ptr != NULL) ||
      (added.ptr && ap_type_of(b, added)->dtype != mask.scores.dtype))
    return better;
  parts.tensors[AP_MASK] = added;
  return ap_keeping_f32(ap_build_attention_of(b, &parts), op);
}

MlirValue ap_recognize_attention(ap_builder *builder, const ap_op *op) {
  if (op->def->attends)
    return simplify(builder, op);
  return ap_is(op->handle, "ap.matmul") ? written_by_hand(builder, op) : (MlirValue){0};
}
