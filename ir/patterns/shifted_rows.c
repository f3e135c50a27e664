#include "ir/patterns/shifted_rows.h"

#include "ir/labels.h"
#include "ir/patterns/matching.h"
#include "ir/rule.h"

enum { MAX_STEPS = 24 };

/* The ops of a soft cap and a log-softmax. None gives the dropped row a gradient other than 0. */
static bool is_step_of_a_loss(MlirOperation op) {
  static const char *const names[] = {
      "ap.abs",    "ap.add",    "ap.cast", "ap.compare",      "ap.cross_entropy", "ap.div",
      "ap.exp",    "ap.gather", "ap.log",  "ap.reduce",       "ap.reshape",       "ap.scale",
      "ap.select", "ap.tanh",   "ap.sub",  "ap.stop_gradient"};
  for (int i = 0; i < AP_COUNT(names); i++)
    if (ap_is(op, names[i]))
      return true;
  return false;
}

static bool stays_finite(ap_builder *b, const ap_op *op, const MlirValue *operands) {
  MlirOperation source = ap_producer_of(operands[0]);
  if (ap_is(op->handle, "ap.div"))
    return ap_number_of(b, operands[1]) > 0;
  if (ap_is(op->handle, "ap.log"))
    return ap_is(source, "ap.reduce") &&
           ap_is(ap_producer_of(mlirOperationGetOperand(source, 0)), "ap.exp");
  return !ap_is(op->handle, "ap.exp") || ap_is(source, "ap.sub");
}

/* Whether it comes from a product that widens its rows. */
static bool comes_from_a_head(ap_builder *b, MlirValue value) {
  for (int i = 0; i < MAX_STEPS && is_step_of_a_loss(ap_producer_of(value)); i++)
    value = mlirOperationGetOperand(ap_producer_of(value), 0);
  ap_op head;
  return ap_made_by(b, value, "ap.matmul", &head) &&
         ap_type_elements(ap_result_of(&head)) > ap_type_elements(head.tensors[0]);
}

/* The dim of which a slice drops only the last index, or -1. */
static int shifted_dim(ap_builder *b, MlirValue value) {
  ap_op slice;
  int found = -1;
  if (!ap_made_by(b, value, "ap.slice", &slice))
    return -1;
  for (int dim = 0; dim < slice.tensors[0]->rank; dim++) {
    int64_t kept = ap_result_of(&slice)->shape[dim], dropped = slice.tensors[0]->shape[dim] - kept;
    if (dropped == 0)
      continue;
    if (found >= 0 || dropped > 1 || kept < 2 || ap_attr_of(&slice, "starts")->dims.at[dim] != 0)
      return -1;
    found = dim;
  }
  return found;
}

static MlirValue before_slicing(MlirValue value) {
  return mlirOperationGetOperand(ap_producer_of(value), 0);
}

static MlirValue with_last_row(ap_builder *b, MlirValue indices, int dim, int64_t filling) {
  ap_type row = *ap_type_of(b, indices);
  row.shape[dim] = 1;
  return ap_build_concat(b, 2, (MlirValue[]){indices, ap_build_filled(b, &row, (double)filling)},
                         dim);
}

static bool find_rows(ap_builder *b, const ap_op *op, ap_trail *out_trail) {
  for (int i = 0; i < op->num_operands; i++) {
    MlirValue value = ap_tensor_value(op, i);
    int dim = shifted_dim(b, value);
    if (dim >= 0 && comes_from_a_head(b, before_slicing(value)))
      return ap_follow_dim(op, i, dim, out_trail) && !out_trail->is_positional &&
             out_trail->size == op->tensors[i]->shape[dim];
  }
  return false;
}

MlirValue ap_put_off_shift(ap_builder *builder, const ap_op *op) {
  ap_trail trail;
  if (!is_step_of_a_loss(op->handle) || !find_rows(builder, op, &trail))
    return (MlirValue){0};
  ap_type like = *ap_result_of(op);
  int dim = trail.dims[op->num_operands];
  bool is_loss = ap_is(op->handle, "ap.cross_entropy");
  if (!is_loss && (dim < 0 || like.shape[dim] != trail.size))
    return (MlirValue){0};
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, result;
  for (int i = 0; i < op->num_operands; i++) {
    operands[i] = ap_tensor_value(op, i);
    bool is_index = op->def->checks_index && i == op->num_operands - 1;
    if (trail.dims[i] < 0 || is_index)
      continue;
    if (shifted_dim(builder, operands[i]) != trail.dims[i])
      return (MlirValue){0};
    operands[i] = before_slicing(operands[i]);
  }
  if (!stays_finite(builder, op, operands))
    return (MlirValue){0};
  if (op->def->checks_index && trail.dims[1] >= 0)
    operands[1] =
        with_last_row(builder, operands[1], trail.dims[1], is_loss ? AP_IGNORED_LABEL : 0);
  ap_dims starts = {.count = like.rank}, ends = {.count = like.rank};
  memcpy(ends.at, like.shape, (size_t)like.rank * sizeof *like.shape);
  if (!is_loss)
    like.shape[dim]++;
  ap_keeping_f32(ap_build_again(builder, op, operands, &like, &result), op);
  return is_loss ? result : ap_build_slice(builder, result, starts, ends);
}
