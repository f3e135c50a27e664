/* ZeRO-3. A parameter is stored split and gathered for its users: once for the forward pass, and
 * again for the backward pass if that reads it. The views and casts between a parameter and a user
 * are made again with each gather, and a cast to bf16 goes before it. */
#include "ir/route.h"
#include "passes/memory/zero.h"

static const char rows_reason[] = "the rows of a table that ZeRO keeps split";

static ap_layout without_axis(ap_layout layout, ap_axis_set axis) {
  for (int dim = 0; dim < AP_MAX_DIMS; dim++)
    layout.dims[dim] = ap_axes_filter(layout.dims[dim], ~axis);
  return layout;
}

/* Every rank looks up all the ids, in its own columns. */
static ap_layout by_columns(const ap_type *rows, ap_axis_set axis) {
  ap_layout layout = without_axis(rows->layout, axis);
  layout.dims[rows->rank - 1] = ap_axes_join(layout.dims[rows->rank - 1], ap_axes_of(axis));
  return layout;
}

ap_status ap_zero_weigh_table(ap_zero_state *zero, ap_zero_param *param) {
  ap_program *program = zero->program;
  double rows_bytes = 0;
  int lookups = 0;
  AP_FOR_EACH_USE (use, param->value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    ap_op op;
    if (ap_is(user, "ap.param_grad"))
      continue;
    if (!ap_is(user, "ap.embedding") || param->type->layout.pending)
      return AP_OK;
    AP_TRY(ap_read_op(program, user, &op));
    const ap_type *ids = op.tensors[1], *rows = op.tensors[2];
    ap_layout all_ids = without_axis(ids->layout, param->axis),
              columns = by_columns(rows, param->axis);
    rows_bytes += ap_route_bytes(program, ids, &ids->layout, &all_ids) +
                  ap_route_bytes(program, rows, &columns, &rows->layout);
    lookups++;
  }
  double gathers = zero->options->keep_gathered ? 1 : (double)zero->options->micro_batches;
  if (lookups == 0 || rows_bytes >= gathers * ap_route_bytes(program, param->type, &param->split,
                                                             &param->type->layout))
    return AP_OK;
  param->moves_rows = true;
  param->split = by_columns(param->type, param->axis);
  return AP_OK;
}

static MlirValue all_ids(ap_builder *b, const ap_zero_param *param, MlirOperation lookup) {
  MlirValue ids = mlirOperationGetOperand(lookup, 1);
  ap_layout layout = without_axis(ap_type_of(b, ids)->layout, param->axis);
  return ap_build_reshard(b, ids, &layout, rows_reason);
}

MlirValue ap_zero_table_gradient(ap_builder *b, const ap_zero_param *param, MlirOperation scatter) {
  MlirValue rows = mlirOperationGetOperand(scatter, 0);
  MlirOperation cast = ap_producer_of(rows);
  if (ap_is(cast, "ap.cast") && ap_type_of(b, mlirOperationGetOperand(cast, 0))->dtype == AP_BF16)
    rows = mlirOperationGetOperand(cast, 0);
  ap_layout columns = by_columns(ap_type_of(b, rows), param->axis);
  rows = ap_build_cast(b, ap_build_reshard(b, rows, &columns, rows_reason), param->type->dtype);
  ap_type table = ap_type_in(param->type, &param->split);
  MlirValue ids = all_ids(b, param, scatter);
  MlirValue gradient = AP_BUILD(b, "ap.embedding_grad", AP_OPERANDS(rows, ids), .like = &table);
  return ap_build_reshard(b, gradient, &param->split, rows_reason);
}

static ap_status look_up_split(ap_zero_state *zero, const ap_zero_param *param,
                               MlirOperation lookup) {
  ap_builder b = ap_builder_at(zero->program, lookup);
  const ap_type *rows = ap_type_of(&b, mlirOperationGetResult(lookup, 0));
  ap_layout layout = by_columns(rows, param->axis);
  ap_type columns = ap_type_in(rows, &layout);
  MlirValue ids = all_ids(&b, param, lookup);
  MlirValue found = AP_BUILD(&b, "ap.embedding", AP_OPERANDS(param->value, ids), .like = &columns);
  found = ap_build_reshard(&b, found, &rows->layout, rows_reason);
  AP_TRY(b.status);
  mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(lookup, 0), found);
  return AP_OK;
}

typedef struct gathering {
  ap_zero_state *zero;
  ap_map roots;    /* by value: the parameter that it is, or is a view or cast of */
  ap_map gathered; /* by value, role and chunk */
} gathering;

static ap_zero_param *root_of(const gathering *g, MlirValue value) {
  ap_zero_param **root = ap_map_find(&g->roots, &value, sizeof value);
  return root ? *root : ap_zero_param_of(g->zero, value);
}

static ap_status find_views(gathering *g, const ap_operations *ops) {
  ap_program *program = g->zero->program;
  for (int64_t i = 0; i < ops->count - 1; i++) {
    ap_op op;
    AP_TRY(ap_read_op(program, ops->items[i], &op));
    ap_zero_param *root =
        ap_only_moves_or_casts(&op) ? root_of(g, mlirOperationGetOperand(op.handle, 0)) : NULL;
    if (!root)
      continue;
    MlirValue view = mlirOperationGetResult(op.handle, 0);
    ap_zero_param **slot = ap_map_insert(&g->roots, &program->arena, &view, sizeof view,
                                         sizeof(ap_zero_param *), NULL);
    if (!slot)
      return ap_out_of_memory(&program->error);
    *slot = root;
  }
  return AP_OK;
}

static bool is_user(const gathering *g, MlirOperation op) {
  if (mlirOperationGetNumResults(op) == 1)
    return !root_of(g, mlirOperationGetResult(op, 0));
  return !ap_is(op, "ap.param_grad");
}

/* The backward pass begins where the forward pass ends, so those weights are not worth freeing. */
static void keep_last_layer(gathering *g, const ap_operations *ops) {
  MlirOperation last = {0};
  for (int64_t i = ops->count - 2; i >= 0; i--) {
    MlirOperation op = ops->items[i];
    if (ap_role_of(op) != AP_ROLE_FORWARD || !is_user(g, op))
      continue;
    for (intptr_t j = 0; j < mlirOperationGetNumOperands(op); j++) {
      ap_zero_param *param = root_of(g, mlirOperationGetOperand(op, j));
      if (!param)
        continue;
      last = last.ptr ? last : op;
      if (!mlirOperationEqual(last, op) &&
          (ap_layer_of(op).length == 0 || !mlirStringRefEqual(ap_layer_of(op), ap_layer_of(last))))
        return;
      param->stays = true;
    }
  }
}

static MlirValue gather(gathering *g, ap_builder *b, const ap_zero_param *param, MlirValue stored) {
  MlirValue whole =
      ap_build_reshard(b, stored, &param->type->layout, "a weight that ZeRO keeps split");
  /* Weights that are kept anyway are gathered once a step, not once a micro-batch. */
  if (b->status == AP_OK && !g->zero->options->keep_gathered)
    ap_set(ap_producer_of(whole), AP_TRANSIENT, mlirUnitAttrGet(b->program->context));
  return whole;
}

static MlirValue made_for(gathering *g, ap_builder *b, const ap_zero_param *param,
                          MlirValue value) {
  bool shared = param->stays || g->zero->options->keep_gathered;
  struct {
    MlirValue value;
    MlirAttribute role, chunk;
  } key = {value, shared ? mlirAttributeGetNull() : b->origin.role, b->origin.chunk};
  MlirValue *made =
      ap_map_insert(&g->gathered, &b->program->arena, &key, sizeof key, sizeof *made, NULL);
  if (!made) {
    ap_builder_check(b, ap_out_of_memory(&b->program->error));
    return value;
  }
  if (made->ptr)
    return *made;
  MlirOperation view = ap_producer_of(value);
  if (!view.ptr)
    return *made = gather(g, b, param, value);
  MlirValue source = mlirOperationGetOperand(view, 0);
  ap_dtype dtype = ap_type_of(b, value)->dtype;
  if (!ap_producer_of(source).ptr && dtype == AP_BF16 && param->type->dtype == AP_F32)
    return *made = gather(g, b, param, ap_build_cast(b, source, dtype));
  source = made_for(g, b, param, source);
  if (b->status != AP_OK)
    return value;
  MlirOperation copy = ap_build_copy(b, view);
  mlirOperationSetOperand(copy, 0, source);
  return *made = mlirOperationGetResult(copy, 0);
}

static ap_status gather_operands(gathering *g, MlirOperation user, MlirOperation like) {
  ap_builder b = ap_builder_at(g->zero->program, like);
  b.before = user;
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    const ap_zero_param *param = root_of(g, value);
    if (!param)
      continue;
    if (param->moves_rows)
      return look_up_split(g->zero, param, user);
    b.mesh = param->split.mesh;
    value = made_for(g, &b, param, value);
    AP_TRY(b.status);
    mlirOperationSetOperand(user, i, value);
  }
  return AP_OK;
}

ap_status ap_zero_split_params(ap_zero_state *zero) {
  ap_program *program = zero->program;
  gathering g = {.zero = zero};
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(zero->function), &program->arena, &program->error, &ops));
  AP_TRY(find_views(&g, &ops));
  keep_last_layer(&g, &ops);
  for (int64_t i = 0; i < zero->list.count; i++)
    AP_TRY(ap_set_layout(program, zero->list.items[i]->value, &zero->list.items[i]->split));
  /* The return has no origin, so what it needs takes that of the op before it. */
  for (int64_t i = 0; i < ops.count; i++)
    if (is_user(&g, ops.items[i]))
      AP_TRY(gather_operands(&g, ops.items[i], ops.items[i - (i > 0 && i == ops.count - 1)]));
  return AP_OK;
}
