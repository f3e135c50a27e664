/* Replaces the grouped products by ragged ones.
 *
 * Rows go to their experts once, and stay there for as long as ops work on each row alone. So an
 * expert's activation, its bias and their gradients need no traffic, whatever ops they are made of.
 * It runs after the gradients and the micro-batches are made, which see only ordinary ops. */
#include <stddef.h>

#include "ir/checks.h"
#include "ir/placement.h"
#include "passes/experts/experts.h"

/* Past these, rows go home between two products. */
enum { LONGEST_CHAIN = 128, MOST_OPERANDS = 4 };

/* How a tensor of rows comes to be on the experts' side. */
typedef struct way {
  double bytes;      /* that travel for each row */
  bool from_experts; /* it follows from a product there */
  bool builds_again; /* its producer does; otherwise it is dispatched */
  MlirValue ragged;  /* once it is there */
} way;

typedef struct layer {
  ap_routing routing;
  ap_map ways; /* by value */
} layer;

typedef struct replacement {
  MlirValue old, fresh;
} replacement;

typedef struct router {
  ap_program *program;
  double capacity;
  ap_map twins, layers, latest;
  AP_VEC(replacement) replacements;
  ap_map sums; /* the reshards that resolve rows which were not exchanged: their experts' axes */
} router;

/* The operands that have the result's rows, if the others have none and no row meets another. */
static uint64_t operands_by_row(const ap_op *op, int row_dims) {
  uint64_t with_rows = 0, without = 0;
  for (int dim = 0; dim < row_dims; dim++) {
    ap_trail trail;
    if (ap_result_of(op)->shape[dim] == 1)
      continue;
    if (!ap_follow_dim(op, op->num_operands, dim, &trail) || trail.is_positional)
      return 0;
    for (int i = 0; i < op->num_operands; i++) {
      if (trail.dims[i] >= 0 &&
          (trail.dims[i] != dim || op->tensors[i]->shape[dim] != ap_result_of(op)->shape[dim]))
        return 0;
      *(trail.dims[i] < 0 ? &without : &with_rows) |= UINT64_C(1) << i;
    }
  }
  return with_rows & without ? 0 : with_rows;
}

/* An op as it would be on the experts' side. */
typedef struct ragged_op {
  ap_op op;
  uint64_t operands; /* that are ragged; 0 if it cannot run there without traffic */
  ap_attr attrs[AP_MAX_ATTRS];
  const ap_type *tensors[MOST_OPERANDS + 1];
  ap_type types[MOST_OPERANDS + 1];
} ragged_op;

static void describe_ragged(const ap_routing *r, const ap_op *op, ragged_op *there) {
  bool keeps_rows = ap_changes_layout(op->def) || op->def->form == AP_FORM_RESHAPE;
  there->operands = 0;
  there->op = *op;
  if ((!keeps_rows && !ap_is_light(op)) || op->num_operands < 0 || op->num_operands > MOST_OPERANDS)
    return;
  int row_dims = ap_row_dims(r, ap_result_of(op));
  uint64_t ragged = keeps_rows ? 1 : operands_by_row(op, row_dims);
  ap_layout layouts[MOST_OPERANDS + 1];
  for (int i = 0; i <= op->num_operands; i++) {
    bool has_rows = i == op->num_operands || ragged >> i & 1;
    if ((has_rows && ap_row_dims(r, op->tensors[i]) == 0) ||
        op->tensors[i]->layout.mesh != r->ids.layout.mesh)
      return;
    there->types[i] = has_rows ? ap_ragged_type(r, op->tensors[i]) : *op->tensors[i];
    there->tensors[i] = &there->types[i];
    layouts[i] = there->types[i].layout;
  }
  there->op.tensors = there->tensors;
  there->op.attrs = memcpy(there->attrs, op->attrs, sizeof there->attrs);
  for (int dim = 0; op->def->resize && dim < row_dims; dim++)
    op->def->resize(there->attrs, dim, ap_result_of(&there->op)->shape[dim]);
  ap_placement nearest;
  bool is_local = ap_changes_layout(op->def) ? ap_type_equal(&there->types[0], &there->types[1])
                                             : ap_match_placement(&there->op, layouts, &nearest);
  /* Dim 0 may have had size 1, and been summed over or moved. */
  ap_error ignored;
  is_local &= keeps_rows || (ap_check_shapes(&there->op, &ignored) == AP_OK &&
                             operands_by_row(&there->op, 1) == ragged);
  there->operands = is_local ? ragged : 0;
}

static uint64_t ragged_operands(const ap_routing *r, const ap_op *op) {
  ragged_op there;
  describe_ragged(r, op, &there);
  return there.operands;
}

static ap_status find_way(ap_program *program, layer *l, MlirValue value, int depth,
                          way **out_way) {
  bool is_new;
  way *own = *out_way =
      ap_map_insert(&l->ways, &program->arena, &value, sizeof value, sizeof *own, &is_new);
  if (!own)
    return ap_out_of_memory(&program->error);
  if (!is_new)
    return AP_OK;
  const ap_type *type;
  AP_TRY(ap_value_type(program, value, &type));
  ap_type ragged = ap_ragged_type(&l->routing, type);
  own->bytes = (double)ap_type_block_bytes(&ragged) / (double)l->routing.capacity;
  if (depth == LONGEST_CHAIN || !ap_row_of(program, ap_producer_of(value)))
    return AP_OK;

  ap_op op;
  AP_TRY(ap_read_op(program, ap_producer_of(value), &op));
  way there = {.builds_again = true};
  uint64_t operands = ragged_operands(&l->routing, &op);
  for (uint64_t rest = operands; rest; rest &= rest - 1) {
    way *theirs;
    AP_TRY(find_way(program, l, ap_tensor_value(&op, __builtin_ctzll(rest)), depth + 1, &theirs));
    there.bytes += theirs->ragged.ptr ? 0 : theirs->bytes;
    there.from_experts |= theirs->from_experts;
  }
  /* What follows from a product would have to come home first. */
  if (operands && there.bytes < own->bytes * (1 + there.from_experts))
    *own = there;
  return AP_OK;
}

static MlirValue bring(ap_builder *b, layer *l, MlirValue value);

static MlirValue build_ragged(ap_builder *b, layer *l, const ap_op *op) {
  MlirValue operands[MOST_OPERANDS] = {{0}}, result = {0};
  ragged_op there;
  describe_ragged(&l->routing, op, &there);
  for (int i = 0; i < op->num_operands; i++)
    operands[i] =
        there.operands >> i & 1 ? bring(b, l, ap_tensor_value(op, i)) : ap_tensor_value(op, i);
  return ap_changes_layout(op->def)
             ? operands[0]
             : ap_build_again(b, &there.op, operands, ap_result_of(&there.op), &result);
}

static MlirValue bring(ap_builder *b, layer *l, MlirValue value) {
  way *found;
  ap_op op;
  if (b->status != AP_OK || !ap_builder_check(b, find_way(b->program, l, value, 0, &found)))
    return (MlirValue){0};
  if (!found->ragged.ptr && !found->builds_again)
    found->ragged = ap_build_dispatch(b, &l->routing, value);
  else if (!found->ragged.ptr &&
           ap_builder_check(b, ap_read_op(b->program, ap_producer_of(value), &op)))
    found->ragged = build_ragged(b, l, &op);
  return found->ragged;
}

/* Each product may have its own reshard, cast or micro-batch of the ids. This is the first. */
static ap_status find_twin(router *r, MlirValue value, int depth, MlirValue *out_twin) {
  *out_twin = ap_before_reshards(r->program, value);
  MlirOperation producer = ap_producer_of(*out_twin);
  if (!producer.ptr || depth == LONGEST_CHAIN || mlirOperationGetNumOperands(producer) != 1)
    return AP_OK;
  ap_op op;
  AP_TRY(ap_read_op(r->program, producer, &op));
  if (!ap_is_light(&op) && !op.def->varies_by_micro_batch)
    return AP_OK;
  struct {
    const void *signature;
    MlirValue operand;
  } key = {.signature = (const void *)op.tensors};
  AP_TRY(find_twin(r, ap_tensor_value(&op, 0), depth + 1, &key.operand));
  MlirValue *first =
      ap_map_insert(&r->twins, &r->program->arena, &key, sizeof key, sizeof *first, NULL);
  if (!first)
    return ap_out_of_memory(&r->program->error);
  *out_twin = *first = first->ptr ? *first : *out_twin;
  return AP_OK;
}

/* Has no padding. */
typedef struct layer_key {
  MlirValue ids;
  MlirAttribute micro;
  int64_t experts;
  MlirType type; /* of the ids; this and the next are left out of `latest` */
  int64_t axes;
} layer_key;

static ap_status key_of(router *r, const ap_op *op, const ap_type *stack, layer_key *out_key) {
  MlirValue ids = ap_tensor_value(op, op->num_operands - 1);
  *out_key = (layer_key){.micro = ap_origin_of(op->handle).micro,
                         .experts = stack->shape[0],
                         .type = mlirValueGetType(ids),
                         .axes = stack->layout.dims[0]};
  return find_twin(r, ids, 0, &out_key->ids);
}

static ap_status find_layer(router *r, ap_builder *b, const ap_op *op, layer **out_layer) {
  ap_arena *arena = &r->program->arena;
  const ap_type *stack = op->def->picks_matrix ? op->tensors[1] : ap_result_of(op);
  layer_key key;
  AP_TRY(key_of(r, op, stack, &key));
  bool is_new;
  layer *l = *out_layer = ap_map_insert(&r->layers, arena, &key, sizeof key, sizeof *l, &is_new);
  layer **latest = (layer **)ap_map_insert(&r->latest, arena, &key, offsetof(layer_key, type),
                                           sizeof(layer *), NULL);
  if (!l || !latest)
    return ap_out_of_memory(&r->program->error);
  if (is_new)
    l->routing = ap_build_routing(b, op, stack, r->capacity,
                                  !*latest && ap_role_of(op->handle) != AP_ROLE_BACKWARD);
  *latest = l;
  return b->status;
}

static ap_status replace(router *r, const ap_builder *b, const ap_op *op, MlirValue fresh) {
  AP_TRY(b->status);
  AP_TRY_PUSH(&r->program->arena, &r->replacements, &r->program->error,
              (replacement){mlirOperationGetResult(op->handle, 0), fresh});
  return AP_OK;
}

static ap_status route_matmul(router *r, ap_builder *b, layer *l, const ap_op *op) {
  ap_arena *arena = &r->program->arena;
  const ap_type *result = ap_result_of(op);
  ap_type like = ap_ragged_type(&l->routing, result);
  MlirValue old = mlirOperationGetResult(op->handle, 0), rows = bring(b, l, ap_tensor_value(op, 0));
  rows = ap_build_in_round(
      b, &l->routing,
      (ap_request){"ap.ragged_matmul", AP_OPERANDS(rows, ap_tensor_value(op, 1)),
                   .attrs = {{0}, *ap_attr_of(op, "transpose_b")}, .like = &like});
  way *own = ap_map_insert(&l->ways, arena, &old, sizeof old, sizeof *own, NULL);
  if (!own)
    return ap_out_of_memory(&r->program->error);
  *own = (way){.from_experts = true, .ragged = rows};

  MlirValue back = ap_build_combine(b, &l->routing, rows, result);
  MlirValue summed =
      ap_build_reshard(b, back, &result->layout, "the results of all ranks' experts");
  AP_TRY(replace(r, b, op, summed));
  if (mlirValueEqual(summed, back))
    return AP_OK;
  MlirOperation sum = ap_producer_of(summed);
  ap_axis_set *axes = ap_map_insert(&r->sums, arena, &sum, sizeof sum, sizeof *axes, NULL);
  if (!axes)
    return ap_out_of_memory(&r->program->error);
  *axes = ap_axes_set(l->routing.experts);
  return AP_OK;
}

static MlirValue build_outer(ap_builder *b, const layer *l, MlirValue first, MlirValue second,
                             const ap_type *like) {
  return ap_build_in_round(
      b, &l->routing, (ap_request){"ap.ragged_outer", AP_OPERANDS(first, second), .like = like});
}

static ap_status route_product(router *r, const ap_op *op) {
  ap_builder b = ap_builder_at(r->program, op->handle);
  layer *l;
  AP_TRY(find_layer(r, &b, op, &l));
  if (op->def->picks_matrix)
    return route_matmul(r, &b, l, op);
  MlirValue first = bring(&b, l, ap_tensor_value(op, 0));
  MlirValue second = bring(&b, l, ap_tensor_value(op, 1));
  return replace(r, &b, op, build_outer(&b, l, first, second, ap_result_of(op)));
}

/* The gradient of a table of biases is the product of ones with the rows, where those are. */
static ap_status route_scatter(router *r, const ap_op *op) {
  const ap_type *table = ap_result_of(op), *rows = op->tensors[0];
  layer_key key;
  AP_TRY(key_of(r, op, table, &key));
  layer **l = (layer **)ap_map_find(&r->latest, &key, offsetof(layer_key, type));
  if (!l || (*l)->routing.ids.layout.mesh != table->layout.mesh)
    return AP_OK;
  const ap_routing *routing = &(*l)->routing;
  way *found;
  AP_TRY(find_way(r->program, *l, ap_tensor_value(op, 0), 0, &found));
  if (!found->from_experts)
    return AP_OK;
  ap_builder b = ap_builder_at(r->program, op->handle);
  ap_type ones = ap_ragged_type(routing, rows);
  ap_type sums = {.dtype = AP_F32,
                  .rank = 3,
                  .shape = {table->shape[0], 1, table->shape[1]},
                  .layout = {.mesh = table->layout.mesh,
                             .dims = {routing->experts, 0, ones.layout.dims[ones.rank - 1]}}};
  sums.layout = ap_layout_with_pending(sums.layout,
                                       (ones.layout.pending | ap_axes_set(routing->blocks)) &
                                           ~ap_axes_set(routing->experts),
                                       AP_SUM);
  ones.shape[ones.rank - 1] = 1;
  ones.layout = (ap_layout){.mesh = ones.layout.mesh, .dims = {routing->blocks}};
  MlirValue first = ap_build_reshard(&b, ap_build_filled(&b, &ones, 1), &ones.layout, NULL);
  MlirValue sum = build_outer(&b, *l, first, bring(&b, *l, ap_tensor_value(op, 0)), &sums);
  ap_type flat = *table;
  flat.layout =
      (ap_layout){.mesh = table->layout.mesh, .dims = {routing->experts, sums.layout.dims[2]}};
  sum = ap_build_cast(&b, ap_build_reshape_like(&b, sum, &flat), table->dtype);
  return replace(r, &b, op, ap_build_reshard(&b, sum, &table->layout, "the experts' biases"));
}

static ap_status sum_all_late(router *r, MlirOperation function) {
  ap_operations sums = {0};
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_is_in(&r->sums, op))
      AP_TRY_PUSH(&r->program->arena, &sums, &r->program->error, op);
  for (int64_t i = 0; i < sums.count; i++)
    AP_TRY(ap_sum_late(r->program, sums.items[i],
                       *(ap_axis_set *)ap_map_find(&r->sums, &sums.items[i], sizeof *sums.items)));
  return AP_OK;
}

AP_DEFINE_PASS(ap_route_experts) {
  router r = {.program = program, .capacity = options->values.expert_capacity};
  AP_FOR_EACH_OP (handle, ap_body_of(function)) {
    const ap_op_def *def = ap_row_of(program, handle);
    if (!def || !(def->is_grouped || def->scatters))
      continue;
    ap_op op;
    AP_TRY(ap_read_op(program, handle, &op));
    AP_TRY(def->is_grouped ? route_product(&r, &op) : route_scatter(&r, &op));
  }
  if (r.replacements.count == 0)
    return AP_OK;
  for (int64_t i = 0; i < r.replacements.count; i++)
    mlirValueReplaceAllUsesOfWith(r.replacements.items[i].old, r.replacements.items[i].fresh);
  ap_erase_unused(program, function, false);
  AP_TRY(sum_all_late(&r, function));
  ap_erase_unused(program, function, false);
  return AP_OK;
}
