#include "ir/patterns/patterns.h"

#include <math.h>

#include "ir/patterns/attention.h"
#include "ir/patterns/matching.h"
#include "ir/patterns/shifted_rows.h"

/* The other operand of a commutative op, if one is near this number; otherwise null. */
static MlirValue beside(ap_builder *b, MlirValue value, const char *name, double number) {
  ap_op op;
  if (ap_made_by(b, value, name, &op))
    for (int i = 0; i < 2; i++)
      if (fabs(ap_number_of(b, ap_tensor_value(&op, i)) - number) <= 1e-7 * number)
        return ap_tensor_value(&op, 1 - i);
  return (MlirValue){0};
}

static MlirValue before_scaling(ap_builder *b, MlirValue value, double factor) {
  ap_op op;
  if (!ap_made_by(b, value, "ap.scale", &op))
    return beside(b, value, "ap.mul", factor);
  return fabs(ap_attr_of(&op, "factor")->real - factor) <= 1e-7 * factor ? ap_tensor_value(&op, 0)
                                                                         : (MlirValue){0};
}

/* The other operand of a commutative op, if one is `x`; otherwise null. */
static MlirValue partner(ap_builder *b, MlirValue value, const char *name, MlirValue x) {
  ap_op op;
  if (ap_made_by(b, value, name, &op))
    for (int i = 0; i < 2; i++)
      if (ap_tensor_value(&op, i).ptr == x.ptr)
        return ap_tensor_value(&op, 1 - i);
  return (MlirValue){0};
}

static bool is_square(ap_builder *b, MlirValue value, MlirValue x) {
  return partner(b, value, "ap.mul", x).ptr == x.ptr;
}

static bool is_mean_square(ap_builder *b, MlirValue value, MlirValue x) {
  ap_op mean;
  if (!ap_made_by(b, value, "ap.reduce", &mean))
    return false;
  const ap_dims *dims = &ap_attr_of(&mean, "dims")->dims;
  return ap_attr_of(&mean, "kind")->number == AP_REDUCE_MEAN &&
         ap_attr_of(&mean, "keep_dims")->number && dims->count == 1 &&
         dims->at[0] == mean.tensors[0]->rank - 1 && is_square(b, ap_tensor_value(&mean, 0), x);
}

/* x * rsqrt(mean(x * x) + eps), or x / sqrt(...) */
static MlirValue rms_norm(ap_builder *b, MlirValue x, MlirValue factor, const char *root_name) {
  ap_op root, sum;
  if (!ap_made_by(b, factor, root_name, &root) ||
      !ap_made_by(b, ap_tensor_value(&root, 0), "ap.add", &sum))
    return (MlirValue){0};
  for (int i = 0; i < 2; i++) {
    double eps = ap_number_of(b, ap_tensor_value(&sum, i));
    if (!(eps >= 0 && isfinite(eps)) || !is_mean_square(b, ap_tensor_value(&sum, 1 - i), x))
      continue;
    const ap_type *type = ap_type_of(b, x);
    ap_type row = {.dtype = type->dtype, .rank = 1, .shape = {type->shape[type->rank - 1]}};
    return ap_build_rms_norm(b, x, ap_build_filled(b, &row, 1), eps);
  }
  return (MlirValue){0};
}

static MlirValue weighted_rms_norm(ap_builder *b, MlirValue normed, MlirValue weight) {
  ap_op norm, ones;
  if (!ap_made_by(b, normed, "ap.rms_norm", &norm) ||
      !ap_type_same_shape(norm.tensors[1], ap_type_of(b, weight)))
    return (MlirValue){0};
  MlirValue old = ap_tensor_value(&norm, 1);
  if (ap_number_of(b, ap_made_by(b, old, "ap.broadcast", &ones) ? ap_tensor_value(&ones, 0)
                                                                : old) != 1)
    return (MlirValue){0};
  MlirValue result;
  ap_build_again(b, &norm, (MlirValue[]){ap_tensor_value(&norm, 0), weight}, NULL, &result);
  return ap_keeping_f32(result, &norm);
}

/* 0.5 x * (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) */
static MlirValue gelu_tanh(ap_builder *b, MlirValue half, MlirValue gate) {
  ap_op tanh_op;
  MlirValue x = before_scaling(b, half, 0.5);
  if (!x.ptr || !ap_type_same_shape(ap_type_of(b, x), ap_type_of(b, half)) ||
      !ap_made_by(b, beside(b, gate, "ap.add", 1), "ap.tanh", &tanh_op))
    return (MlirValue){0};
  MlirValue sum = before_scaling(b, ap_tensor_value(&tanh_op, 0), sqrt(M_2_PI));
  MlirValue cube = before_scaling(b, partner(b, sum, "ap.add", x), 0.044715);
  return is_square(b, partner(b, cube, "ap.mul", x), x) ? ap_build_unary(b, "ap.gelu_tanh", x)
                                                        : (MlirValue){0};
}

MlirValue ap_recognize(ap_builder *builder, const ap_op *op) {
  MlirValue better = ap_recognize_attention(builder, op);
  better = better.ptr ? better : ap_put_off_shift(builder, op);
  if (better.ptr)
    return better;
  if (ap_is(op->handle, "ap.div") && ap_type_same_shape(op->tensors[0], ap_result_of(op)))
    better = rms_norm(builder, ap_tensor_value(op, 0), ap_tensor_value(op, 1), "ap.sqrt");
  for (int i = 0; ap_is(op->handle, "ap.mul") && !better.ptr && i < 2; i++) {
    MlirValue x = ap_tensor_value(op, i), y = ap_tensor_value(op, 1 - i);
    if (!ap_type_same_shape(op->tensors[i], ap_result_of(op)))
      continue;
    better = rms_norm(builder, x, y, "ap.rsqrt");
    better = better.ptr ? better : weighted_rms_norm(builder, x, y);
    better = better.ptr ? better : gelu_tanh(builder, x, y);
  }
  return ap_keeping_f32(better, op);
}
