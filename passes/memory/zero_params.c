/* A parameter is stored split and gathered for its users. Under ZeRO-3 that is once for the forward
 * pass, and again for the backward pass if that reads it; otherwise once a step. The views and
 * casts between a parameter and a user are made again with each gather. Where every user gets bf16
 * in the end, the cast goes before the gather. */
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

static bool looks_up(ap_program *program, MlirOperation op) {
  const ap_op_def *def = ap_row_of(program, op);
  return def && def->looks_up;
}

ap_status ap_zero_weigh_table(ap_zero_state *zero, ap_zero_param *param, const ap_layout *held) {
  ap_program *program = zero->program;
  double rows_bytes = 0;
  int lookups = 0;
  AP_FOR_EACH_USE (use, param->value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    ap_op op;
    /* Only the forward pass counts, so that a plan that has no other stores the table alike. */
    if (ap_role_of(user) != AP_ROLE_FORWARD || ap_has_form(program, user, AP_FORM_PARAM_GRAD))
      continue;
    if (!looks_up(program, user) || mlirOpOperandGetOperandNumber(use) != 0 ||
        param->type->layout.pending)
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
  ap_layout columns = by_columns(param->type, param->axis);
  param->moves_rows =
      lookups > 0 && rows_bytes < gathers * ap_route_bytes(program, param->type, &param->split,
                                                           &param->type->layout);
  if (held && !ap_layout_equal(held, &columns))
    param->moves_rows = false;
  else if (param->moves_rows || held)
    param->split = columns;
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
  const ap_op_def *def = ap_row_of(b->program, cast);
  if (def && def->converts && ap_type_of(b, mlirOperationGetOperand(cast, 0))->dtype == AP_BF16)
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
  return !ap_has_form(g->zero->program, op, AP_FORM_PARAM_GRAD);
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

/* Whether the user gets the same bits from the parameter in bf16. It does if the way to it passes
 * through bf16 with no sum before that, or if it only picks rows to round them. */
static bool is_rounded_for(ap_builder *b, MlirOperation user, MlirValue value) {
  bool is_rounded = looks_up(b->program, user) && ap_type_of(b, value)->dtype == AP_F32 &&
                    ap_type_of(b, mlirOperationGetResult(user, 0))->dtype == AP_BF16;
  for (;; value = mlirOperationGetOperand(ap_producer_of(value), 0)) {
    const ap_type *type = ap_type_of(b, value);
    is_rounded = type->dtype == AP_BF16 || (is_rounded && !type->layout.pending);
    if (!ap_producer_of(value).ptr)
      return is_rounded;
  }
}

static ap_status note_wide_reads(gathering *g, MlirOperation user, MlirOperation like) {
  ap_builder b = {.program = g->zero->program, .location = mlirOperationGetLocation(user)};
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    ap_zero_param *param = root_of(g, value);
    if (param && !is_rounded_for(&b, user, value))
      param->wide_roles |= 1U << ap_role_of(like);
  }
  return b.status;
}

/* Whether one gather a step serves every pass and micro-batch. Among bf16 weights, a layer's few
 * f32 vectors would otherwise double its calls. */
static bool is_kept(const ap_option_values *options, const ap_zero_param *param) {
  return options->zero < 3 || options->keep_gathered ||
         (options->amp && param->wide_roles && ap_is_small_vector(param->type));
}

/* Micro-batches share one cast. Without them, it is made again rather than held between passes. */
static MlirValue narrow_block(const gathering *g, ap_builder *b, ap_zero_param *param) {
  if (!param->narrow.ptr || g->zero->options->micro_batches == 1)
    param->narrow = ap_build_cast(b, param->value, AP_BF16);
  return param->narrow;
}

static MlirValue gather(const gathering *g, ap_builder *b, ap_zero_param *param, bool narrows) {
  MlirValue whole = ap_build_reshard(b, narrows ? narrow_block(g, b, param) : param->value,
                                     &param->type->layout, "a weight that ZeRO keeps split");
  if (b->status == AP_OK && !is_kept(g->zero->options, param))
    ap_set(ap_producer_of(whole), AP_TRANSIENT, mlirUnitAttrGet(b->program->context));
  return whole;
}

/* The view or cast that gives `value`, on `source`, which may be in bf16 before its time. */
static MlirValue repeat_view(ap_builder *b, MlirValue value, MlirValue source) {
  MlirOperation view = ap_producer_of(value);
  ap_type type = *ap_type_of(b, value);
  if (!ap_row_of(b->program, view)->converts)
    type.dtype = ap_type_of(b, source)->dtype;
  else if (ap_type_equal(&type, ap_type_of(b, source)))
    return source;
  MlirType handle;
  if (!ap_builder_check(b, ap_type_handle(b->program, &type, &handle)))
    return value;
  MlirOperation copy = ap_build_copy(b, view);
  mlirOperationSetOperand(copy, 0, source);
  mlirValueSetType(mlirOperationGetResult(copy, 0), handle);
  return mlirOperationGetResult(copy, 0);
}

static MlirValue made_for(gathering *g, ap_builder *b, ap_zero_param *param, MlirValue value,
                          ap_role role) {
  bool shared = param->stays || is_kept(g->zero->options, param);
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
    return *made = gather(g, b, param, !(param->wide_roles & (shared ? ~0U : 1U << role)));
  MlirValue source = made_for(g, b, param, mlirOperationGetOperand(view, 0), role);
  return *made = repeat_view(b, value, source);
}

static ap_status gather_operands(gathering *g, MlirOperation user, MlirOperation like) {
  ap_builder b = ap_builder_at(g->zero->program, like);
  b.before = user;
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    ap_zero_param *param = root_of(g, value);
    if (!param)
      continue;
    if (param->moves_rows)
      return look_up_split(g->zero, param, user);
    b.mesh = param->split.mesh;
    value = made_for(g, &b, param, value, ap_role_of(like));
    AP_TRY(b.status);
    mlirOperationSetOperand(user, i, value);
  }
  return AP_OK;
}

/* The return has no origin, so what it needs takes that of the op before it. */
static MlirOperation origin_for(const ap_operations *ops, int64_t index) {
  return ops->items[index - (index > 0 && index == ops->count - 1)];
}

ap_status ap_zero_split_params(ap_zero_state *zero) {
  ap_program *program = zero->program;
  gathering g = {.zero = zero};
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(zero->function), &program->arena, &program->error, &ops));
  AP_TRY(find_views(&g, &ops));
  keep_last_layer(&g, &ops);
  for (int64_t i = 0; i < ops.count; i++)
    if (is_user(&g, ops.items[i]))
      AP_TRY(note_wide_reads(&g, ops.items[i], origin_for(&ops, i)));
  for (int64_t i = 0; i < zero->list.count; i++)
    AP_TRY(ap_set_layout(program, zero->list.items[i]->value, &zero->list.items[i]->split));
  for (int64_t i = 0; i < ops.count; i++)
    if (is_user(&g, ops.items[i]))
      AP_TRY(gather_operands(&g, ops.items[i], origin_for(&ops, i)));
  return AP_OK;
}
