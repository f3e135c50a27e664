/* Context parallelism. The sequence is followed from each attention, forward and backward, through
 * every op that treats its tokens alike. Those ops take a share of the tokens, and so do not mind
 * that the tokens are in zigzag order. Any other op, such as the shift of the labels, and the
 * function's arguments and results, keep the whole sequence in its true order. */
#include "ir/ops/sequences.h"
#include "ir/placement.h"
#include "passes/sequence/context.h"

typedef struct member {
  ap_op op; /* as it was before the pass */
  bool is_split;
  ap_trail trail;
  ap_context_method method; /* of an attention */
} member;

/* A value as the pass has left it. */
typedef struct held {
  int dim; /* that is split, or -1 */
  const ap_type *before;
} held;

typedef struct splitting {
  ap_program *program;
  ap_context_split split;
  ap_map members; /* by op */
  AP_VEC(member *) found;
  ap_map values, converted;
} splitting;

/* The layout of a split op's tensor. An attention's tokens take no other axis. */
static ap_layout layout_in(const splitting *s, const member *m, int tensor) {
  ap_axes axes = ap_context_axes(&s->split, m->op.tensors[tensor]->layout.mesh);
  ap_layout layout = ap_layout_without(m->op.tensors[tensor]->layout, ap_axes_set(axes));
  int dim = m->trail.dims[tensor];
  if (dim >= 0)
    layout.dims[dim] = m->op.def->attends ? axes : ap_axes_join(axes, layout.dims[dim]);
  else if (tensor >= m->op.num_operands)
    layout = ap_layout_with_pending(layout, layout.pending | ap_axes_set(axes), m->trail.reduction);
  return layout;
}

static bool has_axis(const splitting *s, const ap_op *op) {
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    if (!ap_context_axes(&s->split, op->tensors[i]->layout.mesh))
      return false;
  return true;
}

/* An op without operands makes its elements from their positions. What only a gradient reads would
 * not be in the order of the rest. */
static bool treats_tokens_alike(const splitting *s, member *m, int tensor, int dim) {
  const ap_op *op = &m->op;
  if (op->num_operands == 0 || op->num_results == 0 || !op->def->rule || op->def->attends ||
      !has_axis(s, op) || !ap_follow_dim(op, tensor, dim, &m->trail) || m->trail.is_positional)
    return false;
  ap_rule rule;
  ap_describe_rule(op, 0, &rule);
  ap_layout layouts[AP_MAX_TENSORS];
  for (int i = 0; i < op->num_operands + op->num_results; i++) {
    if (m->trail.dims[i] >= 0 && op->tensors[i]->shape[m->trail.dims[i]] != m->trail.size)
      return false;
    layouts[i] = layout_in(s, m, i);
  }
  ap_placement placement;
  return ap_changes_layout(op->def) ||
         ((!rule.unread || !s->split.is_zigzag) && ap_match_placement(op, layouts, &placement));
}

static ap_status reach(splitting *s, MlirOperation handle, int tensor, int dim) {
  member *m = ap_map_find(&s->members, &handle, sizeof handle);
  if (!m || m->is_split || !treats_tokens_alike(s, m, tensor, dim))
    return AP_OK;
  m->is_split = true;
  AP_TRY_PUSH(&s->program->arena, &s->found, &s->program->error, m);
  return AP_OK;
}

static ap_status follow_value(splitting *s, MlirValue value, int dim) {
  MlirOperation producer = ap_producer_of(value);
  if (producer.ptr)
    AP_TRY(reach(s, producer,
                 (int)(mlirOperationGetNumOperands(producer) + mlirOpResultGetResultNumber(value)),
                 dim));
  AP_FOR_EACH_USE (use, value)
    AP_TRY(reach(s, mlirOpOperandGetOwner(use), (int)mlirOpOperandGetOperandNumber(use), dim));
  return AP_OK;
}

static ap_status add_member(splitting *s, MlirOperation handle) {
  ap_program *program = s->program;
  member *m = ap_map_insert(&s->members, &program->arena, &handle, sizeof handle, sizeof *m, NULL);
  if (!m)
    return ap_out_of_memory(&program->error);
  AP_TRY(ap_read_op(program, handle, &m->op));
  if (!m->op.def->attends || !has_axis(s, &m->op) || m->op.tensors[AP_Q]->shape[AP_TOKENS] < 2)
    return AP_OK;
  ap_builder b = ap_builder_at(program, handle);
  m->is_split = true;
  m->method = ap_choose_context_method(&b, &s->split, &m->op);
  s->split.is_zigzag |= m->method != AP_CONTEXT_HEADS;
  for (int i = 0; i <= m->op.num_operands; i++)
    m->trail.dims[i] = ap_context_dim(&m->op, m->method, i);
  AP_TRY_PUSH(&program->arena, &s->found, &program->error, m);
  return b.status;
}

/* Without an attention, the sequence is dim 1 of the batch. */
static ap_status find_members(splitting *s, MlirOperation function, const ap_operations *ops) {
  for (int64_t i = 0; i < ops->count - 1; i++)
    AP_TRY(add_member(s, ops->items[i]));
  MlirBlock body = ap_body_of(function);
  bool attends = s->found.count > 0;
  for (intptr_t i = 0; !attends && i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(s->program, mlirBlockGetArgument(body, i), &type));
    if (type->rank >= 2 && type->shape[1] > 1 && ap_argument_is(function, i, "ap.batch"))
      AP_TRY(follow_value(s, mlirBlockGetArgument(body, i), 1));
  }
  for (int64_t next = 0; next < s->found.count; next++) {
    const member *m = s->found.items[next];
    for (int i = 0; i < m->op.num_operands + m->op.num_results; i++)
      if (m->trail.dims[i] >= 0)
        AP_TRY(follow_value(s, ap_tensor_value(&m->op, i), m->trail.dims[i]));
  }
  return AP_OK;
}

static MlirValue join_tokens(const splitting *s, ap_builder *b, MlirValue value, const held *h) {
  static const char reason[] = "an op that needs the whole sequence";
  if (h->dim >= 0 && s->split.is_zigzag)
    value = ap_build_true_order(b, value, h->dim, s->split.blocks, reason);
  return ap_build_reshard(b, value, &h->before->layout, reason);
}

static MlirValue split_tokens(const splitting *s, ap_builder *b, MlirValue value, int dim) {
  ap_layout whole = ap_type_of(b, value)->layout;
  ap_axes axes = ap_context_axes(&s->split, whole.mesh);
  if (!s->split.is_zigzag || b->status != AP_OK)
    return value;
  whole = ap_layout_without(whole, ap_axes_set(axes));
  /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): a member's result has the dim */
  whole.dims[dim] = 0;
  value = ap_build_reshard(b, value, &whole, "the zigzag order");
  return ap_build_zigzag(b, value, dim, s->split.blocks, axes);
}

/* The value with its tokens in the order of a split `dim`, or as it was for -1. */
static MlirValue converted(splitting *s, ap_builder *b, MlirValue value, int dim) {
  const held *h = ap_map_find(&s->values, &value, sizeof value);
  if (h ? dim >= 0 && dim == h->dim : dim < 0)
    return value;
  struct {
    MlirValue value;
    MlirAttribute chunk;
    int64_t dim;
  } key = {value, b->origin.chunk, dim};
  MlirValue *made =
      ap_map_insert(&s->converted, &s->program->arena, &key, sizeof key, sizeof *made, NULL);
  if (!made) {
    ap_builder_check(b, ap_out_of_memory(&s->program->error));
    return value;
  }
  if (!made->ptr)
    *made =
        dim < 0 ? join_tokens(s, b, value, h) : split_tokens(s, b, converted(s, b, value, -1), dim);
  return *made;
}

/* The mask is drawn by the tokens' true positions. Only a rank's share of it is ever computed. */
static MlirValue drop_in_zigzag(const splitting *s, ap_builder *b, const member *m, MlirValue x) {
  ap_type whole = *ap_result_of(&m->op);
  whole.dtype = AP_F32;
  whole.layout = ap_layout_resolved(whole.layout);
  MlirValue mask = ap_build_filled(b, &whole, 1);
  ap_build_again(b, &m->op, (MlirValue[]){mask}, &whole, &mask);
  mask = split_tokens(s, b, mask, m->trail.dims[1]);
  return ap_build_cast(b, AP_MUL(b, ap_build_cast(b, x, AP_F32), mask),
                       ap_result_of(&m->op)->dtype);
}

static ap_status note_split(splitting *s, const member *m, int tensor, MlirValue value) {
  held *h = ap_map_insert(&s->values, &s->program->arena, &value, sizeof value, sizeof *h, NULL);
  if (!h)
    return ap_out_of_memory(&s->program->error);
  *h = (held){m->trail.dims[tensor], m->op.tensors[tensor]};
  return AP_OK;
}

static ap_status split_op(splitting *s, const member *m) {
  const ap_op *op = &m->op;
  ap_builder b = ap_builder_at(s->program, op->handle);
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, replacement = {0};
  for (int i = 0; i < op->num_operands; i++) {
    ap_layout layout = layout_in(s, m, i);
    operands[i] = converted(s, &b, ap_tensor_value(op, i), m->trail.dims[i]);
    operands[i] = ap_build_reshard(&b, operands[i], &layout, "context parallelism");
    AP_TRY(b.status);
    mlirOperationSetOperand(op->handle, i, operands[i]);
  }
  if (op->def->attends)
    replacement = ap_build_context_attention(&b, &s->split, op, m->method, operands);
  else if (op->def->is_random && s->split.is_zigzag)
    replacement = drop_in_zigzag(s, &b, m, operands[0]);
  AP_TRY(b.status);
  if (replacement.ptr) {
    mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op->handle, 0), replacement);
    return note_split(s, m, op->num_operands, replacement);
  }
  for (int i = op->num_operands; i < op->num_operands + op->num_results; i++) {
    ap_layout layout = layout_in(s, m, i);
    AP_TRY(ap_set_layout(s->program, ap_tensor_value(op, i), &layout));
    AP_TRY(note_split(s, m, i, ap_tensor_value(op, i)));
  }
  return AP_OK;
}

/* The return has no origin, so what it needs takes that of its producer. */
static ap_status keep_whole(splitting *s, MlirOperation op, bool is_return) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++) {
    MlirValue value = mlirOperationGetOperand(op, i);
    if (!ap_map_find(&s->values, &value, sizeof value))
      continue;
    ap_builder b = ap_builder_at(s->program, is_return ? ap_producer_of(value) : op);
    b.before = op;
    b.mesh = ap_type_of(&b, value)->layout.mesh;
    value = converted(s, &b, value, -1);
    AP_TRY(b.status);
    mlirOperationSetOperand(op, i, value);
  }
  return AP_OK;
}

/* An axis `cp` of --mesh that has no other use. */
static ap_status find_spare_axis(ap_program *program, MlirOperation function,
                                 const ap_option_values *values, const char **out_axis) {
  *out_axis = ap_offers_context_axis(values) ? AP_CONTEXT_AXIS : NULL;
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; *out_axis && i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(program, mlirBlockGetArgument(body, i), &type));
    if (ap_axis_named(type->layout.mesh, *out_axis) & ap_layout_split_axes(&type->layout))
      *out_axis = NULL;
  }
  return AP_OK;
}

static ap_status find_axis(ap_program *program, MlirOperation function, ap_context_split *split) {
  const ap_option_values *values = split->options;
  split->axis = values->context_axis;
  if (!split->axis)
    AP_TRY(find_spare_axis(program, function, values, &split->axis));
  if (!split->axis && values->context_method != AP_CONTEXT_CHEAPEST)
    return ap_fail(&program->error, AP_INVALID,
                   "--context-method needs --context-parallel, or an axis cp in --mesh that no "
                   "layout names");
  if (!split->axis)
    return AP_OK;
  if (values->sequence_axis && strcmp(values->sequence_axis, split->axis) == 0)
    return ap_fail(&program->error, AP_INVALID,
                   "--context-parallel and --sequence-parallel both name '%s'; the second is for "
                   "the axis of tensor parallelism",
                   split->axis);
  AP_TRY(ap_require_axis(program, "context-parallel", split->axis));
  for (int64_t i = 0; i < program->meshes.count && split->blocks <= 1; i++) {
    const ap_mesh *mesh = program->meshes.items[i];
    split->blocks = ap_mesh_parts(mesh, ap_axes_of(ap_axis_named(mesh, split->axis)));
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_context_parallel) {
  splitting s = {.program = program, .split.options = &options->values};
  AP_TRY(find_axis(program, function, &s.split));
  if (s.split.blocks <= 1 || ap_get(function, AP_SPLIT_CONTEXT).ptr)
    return AP_OK;
  if (ap_function_progress(function) == AP_PARTITIONED || ap_has_param_grads(program, function))
    return ap_fail(&program->error, AP_INVALID,
                   "--context-parallel must come before differentiation and partition");
  ap_operations ops;
  AP_TRY(ap_apply_placements(program, function));
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  AP_TRY(find_members(&s, function, &ops));
  if (s.found.count == 0 && options->values.context_axis)
    return ap_fail(&program->error, AP_INVALID,
                   "--context-parallel splits the tokens of an attention, or dim 1 of the ap.batch "
                   "arguments, but the program has neither");
  for (int64_t i = 0; i < ops.count; i++) {
    const member *m = ap_map_find(&s.members, &ops.items[i], sizeof *ops.items);
    AP_TRY(m && m->is_split ? split_op(&s, m) : keep_whole(&s, ops.items[i], !m));
  }
  ap_set(function, AP_SPLIT_CONTEXT, ap_string_attr(program->context, s.split.axis));
  ap_erase_unused(program, function, false);
  return ap_restore_result_layouts(program, function);
}
