/* Sequence parallelism. An op that every rank on the axis would repeat, such as a norm or a
 * residual sum, takes its share of the sequence instead. The all-reduce before it becomes a
 * reduce-scatter, and an all-gather follows it, for the same traffic. The backward pass needs what
 * was gathered too: it is kept while that takes little memory, and is gathered again beyond. */
#include "ir/ops/attention.h"
#include "ir/placement.h"
#include "passes/passes.h"

/* For one micro-batch, on one rank: a fortieth of a GPU of 80 GB. */
static const double MOST_KEPT_BYTES = 2e9;

typedef struct splitting {
  ap_program *program;
  const ap_option_values *options;
  const char *axis;
  ap_map sequence_dims; /* by value */
} splitting;

static ap_status set_sequence_dim(splitting *s, MlirValue value, int dim) {
  int *slot =
      ap_map_insert(&s->sequence_dims, &s->program->arena, &value, sizeof value, sizeof dim, NULL);
  if (!slot)
    return ap_out_of_memory(&s->program->error);
  *slot = dim;
  return AP_OK;
}

static bool find_sequence(const splitting *s, const ap_op *op, ap_trail *out_trail) {
  for (int i = 0; i < op->num_operands; i++) {
    MlirValue operand = mlirOperationGetOperand(op->handle, i);
    const int *dim = ap_map_find(&s->sequence_dims, &operand, sizeof operand);
    if (dim && ap_follow_dim(op, i, *dim, out_trail))
      return true;
  }
  return false;
}

/* One number for each token, such as a statistic of split logits, is not worth a collective. */
static bool has_features(const ap_op *op, const ap_trail *trail) {
  for (int i = 0; i < op->num_operands + op->num_results; i++) {
    const ap_type *type = op->tensors[i];
    for (int dim = 1; trail->dims[i] >= 0 && dim < type->rank; dim++)
      if (dim != trail->dims[i] && type->shape[dim] > 1)
        return true;
  }
  return false;
}

/* Split, a lookup would spare no arithmetic, and its whole table's gradient would be summed. */
static bool reads_large_table(const ap_op *op, const ap_trail *trail) {
  for (int i = 0; op->def->form != AP_FORM_CONTRACT && i < op->num_operands; i++)
    if (trail->dims[i] < 0 && op->tensors[i]->rank > 1 &&
        ap_type_elements(op->tensors[i]) > ap_type_elements(ap_result_of(op)) / 2)
      return true;
  return false;
}

/* Changes `layouts` only if the op leaves the axis idle and its rule lets the sequence take it. */
static void split_sequence(const splitting *s, const ap_op *op, const ap_trail *trail,
                           ap_layout *layouts) {
  int num_tensors = op->num_operands + op->num_results;
  ap_axis_set axis = ap_axis_named(layouts[op->num_operands].mesh, s->axis);
  ap_layout wanted[AP_MAX_TENSORS];
  for (int i = 0; i < num_tensors; i++) {
    if (!(ap_layout_copy_axes(&layouts[i]) & axis))
      return;
    wanted[i] = layouts[i];
    if (trail->dims[i] >= 0)
      wanted[i].dims[trail->dims[i]] =
          ap_axes_join(wanted[i].dims[trail->dims[i]], ap_axes_of(axis));
    else if (i >= op->num_operands)
      wanted[i] = ap_layout_with_pending(wanted[i], wanted[i].pending | axis, trail->reduction);
  }
  ap_placement placement;
  if (ap_match_placement(op, wanted, &placement))
    memcpy(layouts, wanted, (size_t)num_tensors * sizeof *layouts);
}

/* Records every placement first, since a changed result changes what its users' types say. */
static ap_status place_ops(splitting *s, MlirOperation function) {
  AP_FOR_EACH_OP (handle, ap_body_of(function)) {
    ap_op op;
    ap_trail trail;
    ap_layout layouts[AP_MAX_TENSORS];
    if (mlirOperationGetNumResults(handle) == 0)
      continue;
    AP_TRY(ap_read_op(s->program, handle, &op));
    bool has_sequence = find_sequence(s, &op, &trail);
    for (int i = 0; has_sequence && i < op.num_results; i++)
      if (trail.dims[op.num_operands + i] >= 0)
        AP_TRY(set_sequence_dim(s, mlirOperationGetResult(handle, i),
                                trail.dims[op.num_operands + i]));
    if (op.def->reorders)
      AP_TRY(set_sequence_dim(s, mlirOperationGetResult(handle, 0),
                              (int)ap_attr_of(&op, "dim")->number));
    if (ap_changes_layout(op.def))
      continue;
    AP_TRY(ap_read_placement(s->program, &op, layouts));
    /* A block of the zigzag order is not split further. */
    if (has_sequence && has_features(&op, &trail) && !reads_large_table(&op, &trail) &&
        !(op.def->attends && ap_attention_parts_of(&op, NULL).zigzag))
      split_sequence(s, &op, &trail, layouts);
    ap_record_placement(&op, layouts);
  }
  return AP_OK;
}

static ap_status retype_results(ap_program *program, MlirOperation function) {
  AP_FOR_EACH_OP (handle, ap_body_of(function)) {
    ap_op op;
    ap_layout layouts[AP_MAX_TENSORS];
    if (!ap_get(handle, AP_COMPUTES_IN).ptr)
      continue;
    AP_TRY(ap_read_op(program, handle, &op));
    AP_TRY(ap_read_placement(program, &op, layouts));
    for (int i = 0; i < op.num_results; i++)
      AP_TRY(
          ap_set_layout(program, mlirOperationGetResult(handle, i), &layouts[op.num_operands + i]));
  }
  return AP_OK;
}

/* The products that read one activation share its gather. */
static ap_status decide_on_gather(splitting *s, const ap_op *gather, double *kept_bytes,
                                  ap_map *decided) {
  MlirValue source = ap_tensor_value(gather, 0);
  bool added;
  bool *is_kept =
      ap_map_insert(decided, &s->program->arena, &source, sizeof source, sizeof *is_kept, &added);
  if (!is_kept)
    return ap_out_of_memory(&s->program->error);
  if (added) {
    *kept_bytes +=
        (double)ap_type_block_bytes(gather->tensors[1]) / (double)s->options->micro_batches;
    *is_kept = s->options->keep_gathered || *kept_bytes <= MOST_KEPT_BYTES;
  }
  if (!*is_kept)
    ap_set(gather->handle, AP_TRANSIENT, mlirUnitAttrGet(s->program->context));
  return AP_OK;
}

static ap_status mark_gathers(splitting *s, MlirOperation function) {
  double kept_bytes = 0;
  ap_map decided = {0};
  AP_FOR_EACH_OP (handle, ap_body_of(function)) {
    ap_op op;
    if (!ap_has_form(s->program, handle, AP_FORM_RESHARD))
      continue;
    AP_TRY(ap_read_op(s->program, handle, &op));
    MlirValue source = mlirOperationGetOperand(handle, 0);
    const ap_layout *from = &op.tensors[0]->layout, *to = &op.tensors[1]->layout;
    if (from->mesh == to->mesh && !from->pending &&
        ap_map_find(&s->sequence_dims, &source, sizeof source) &&
        ap_axis_named(from->mesh, s->axis) & ap_layout_split_axes(from) & ap_layout_copy_axes(to))
      AP_TRY(decide_on_gather(s, &op, &kept_bytes, &decided));
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_sequence_parallel) {
  splitting s = {
      .program = program, .options = &options->values, .axis = options->values.sequence_axis};
  if (!s.axis)
    return ap_fail(&program->error, AP_INVALID, "name an axis with the option sequence-parallel");
  AP_TRY(ap_require_axis(program, "sequence-parallel", s.axis));
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    if (type->rank >= 2 && ap_argument_is(function, i, "ap.batch"))
      AP_TRY(set_sequence_dim(&s, mlirBlockGetArgument(body, i), 1));
  }
  if (s.sequence_dims.count == 0)
    return ap_fail(&program->error, AP_INVALID,
                   "--sequence-parallel splits dim 1 of the ap.batch arguments, but none has one");
  AP_TRY(place_ops(&s, function));
  AP_TRY(retype_results(program, function));
  AP_TRY(ap_apply_placements(program, function));
  AP_TRY(mark_gathers(&s, function));
  return ap_restore_result_layouts(program, function);
}
