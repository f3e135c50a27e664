/* Views that need no copy.
 *
 * A kernel that takes strided tensors reads through a transpose, and writes its result in the order
 * that a transpose wants it in. A slice that is one run of its operand's bytes is those bytes. The
 * operands of a concat that are runs of its result are made there. */
#include "codegen/schedule.h"

/* A smaller slice is copied, rather than keep all of its operand alive. */
enum { MOST_PARTS = 16 };

static bool keeps_last_dim(const ap_value *value) {
  if (!value->op || !value->op->def->permutes)
    return false;
  const ap_dims *perm = &ap_attr_of(value->op, "perm")->dims;
  return perm->count > 0 && perm->at[perm->count - 1] == perm->count - 1;
}

static bool is_strided_result(const ap_schedule *s, const ap_value *value) {
  for (int i = 0; value->op && i < value->op->num_results; i++)
    if (ap_result_value(s, value->op, i) == value)
      return ap_takes_strided(value->op, value->op->num_operands + i);
  return false;
}

static void choose_strided_operand(ap_schedule *s, ap_value *operand) {
  if (keeps_last_dim(operand) && !operand->in_memory) {
    operand->is_read_through = true;
    ap_put_in_memory(s, ap_operand_value(s, operand->op, 0));
  } else if (!is_strided_result(s, operand)) {
    ap_put_in_memory(s, operand);
  }
}

static void choose_strided_result(const ap_schedule *s, ap_value *transposed) {
  ap_value *result = ap_operand_value(s, transposed->op, 0);
  if (!transposed->in_memory || result->is_read_dense || result->transposed ||
      !is_strided_result(s, result))
    return;
  result->transposed = transposed;
  transposed->part_of = result;
  transposed->needs_no_stage = true;
}

ap_strided_value ap_strided_value_of(const ap_schedule *s, const ap_value *value) {
  ap_strided_value found = {.stored = value};
  for (int dim = 0; dim < value->type->rank; dim++)
    found.order[dim] = dim;
  if (!value->transposed && !value->is_read_through)
    return found;
  found.stored = value->transposed ? value->transposed : ap_operand_value(s, value->op, 0);
  const ap_dims *perm =
      &ap_attr_of(value->transposed ? value->transposed->op : value->op, "perm")->dims;
  for (int dim = 0; dim < perm->count; dim++)
    if (value->transposed)
      found.order[dim] = (int)perm->at[dim];
    else
      found.order[perm->at[dim]] = dim;
  return found;
}

/* Where index `start` of a dim begins in the block of `whole`, if a range of that dim is one
 * aligned run of bytes, at the same place on every rank. Otherwise -1. */
static int64_t run_offset(const ap_type *whole, int dim, int64_t start) {
  int64_t offset = start * ap_dtype_bytes(whole->dtype);
  for (int i = 0; i < whole->rank; i++) {
    int64_t parts = ap_mesh_parts(whole->layout.mesh, whole->layout.dims[i]);
    if (i < dim    ? ap_type_block_extent(whole, i) != 1
        : i == dim ? parts != 1
                   : whole->shape[i] % parts != 0)
      return -1;
    offset *= i > dim ? ap_type_block_extent(whole, i) : 1;
  }
  return offset % AP_BUFFER_ALIGNMENT == 0 ? offset : -1;
}

static const ap_value *before_reshapes(const ap_schedule *s, const ap_value *value) {
  while (value->op && value->op->def->form == AP_FORM_RESHAPE)
    value = ap_operand_value(s, value->op, 0);
  return value;
}

static void choose_slice(ap_schedule *s, const ap_op *op) {
  ap_value *whole = ap_operand_value(s, op, 0), *part = ap_result_value(s, op, 0);
  const ap_value *source = before_reshapes(s, whole);
  int dim = 0, cut_dims = 0;
  for (int i = 0; i < part->type->rank; i++)
    if (part->type->shape[i] != whole->type->shape[i]) {
      dim = i;
      cut_dims++;
    }
  /* An argument may be updated before the slice is read. */
  if (cut_dims != 1 || !part->in_memory || !source->in_memory || !source->op ||
      source->transposed || part->type->shape[dim] * MOST_PARTS < whole->type->shape[dim])
    return;
  int64_t offset = run_offset(whole->type, dim, ap_attr_of(op, "starts")->dims.at[dim]);
  if (offset < 0)
    return;
  ap_put_in_memory(s, whole);
  part->part_of = whole;
  part->offset = offset;
  part->needs_no_stage = true;
}

static bool can_be_made_in(const ap_op *concat, const ap_value *part) {
  ap_job_key job = ap_job_of(concat->handle);
  ap_op_form form = part->op ? part->op->def->form : AP_FORM_MARKER;
  return (form == AP_FORM_CONTRACT || form == AP_FORM_COLLECTIVE) && !part->part_of &&
         ap_type_elements(part->type) > 0 && ap_is_in_job(part->op->handle, &job);
}

static void choose_concat(ap_schedule *s, const ap_op *op) {
  ap_value *whole = ap_result_value(s, op, 0);
  int dim = (int)ap_attr_of(op, "dim")->number, placed = 0;
  for (int64_t start = 0; placed < op->num_operands; placed++) {
    ap_value *part = ap_operand_value(s, op, placed);
    int64_t offset = run_offset(whole->type, dim, start);
    if (offset < 0 || !can_be_made_in(op, part))
      break;
    part->part_of = whole;
    part->offset = offset;
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the verifier has checked the dim */
    start += part->type->shape[dim];
  }
  if (placed == op->num_operands) {
    whole->is_stored = whole->in_memory = whole->needs_no_stage = true;
    return;
  }
  for (int i = 0; i < placed; i++) {
    ap_operand_value(s, op, i)->part_of = NULL;
    ap_operand_value(s, op, i)->offset = 0;
  }
}

void ap_choose_aliases(ap_schedule *s) {
  for (const ap_op *op = s->ops; op < s->ops + s->num_ops; op++)
    for (int i = 0; i < op->num_operands; i++)
      if (ap_takes_strided(op, i))
        choose_strided_operand(s, ap_operand_value(s, op, i));
  for (const ap_op *op = s->ops; op < s->ops + s->num_ops; op++)
    if (op->def->permutes && keeps_last_dim(ap_result_value(s, op, 0)))
      choose_strided_result(s, ap_result_value(s, op, 0));
    else if (op->def->slices)
      choose_slice(s, op);
    else if (op->def->joins)
      choose_concat(s, op);
}
