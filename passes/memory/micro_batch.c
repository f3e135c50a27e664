/* Gradient accumulation. Each op that works on rows is built again for one micro-batch, and an
 * ap.accumulate adds up what is summed over the batch.
 *
 * Micro-batches come in at most three sizes, and each size gets its own ops, so every shape stays
 * static. What they all need is made once, in the prologue, and what needs them all, in the
 * optimizer's job. Means and the count of labels were taken over the whole batch, so the result is
 * the whole batch's however the rows fall. */
#include "passes/memory/micro_batch.h"

#include <inttypes.h>

enum { MAX_SIZES = 3 };

typedef struct size {
  int64_t rows, part; /* in all, and from a full block */
} size;

typedef struct cutter {
  ap_batch_states states;
  ap_program *program;
  ap_status status;
  int64_t count, parts, block;
  int num_sizes;
  size sizes[MAX_SIZES];
  ap_map made;   /* by value, dim and size */
  ap_map totals; /* by value */
} cutter;

static MlirValue *slot_for(cutter *c, ap_map *map, MlirValue value, int dim, int which) {
  struct {
    MlirValue value;
    int dim, which;
  } key = {value, dim, which};
  MlirValue *slot = ap_map_insert(map, &c->program->arena, &key, sizeof key, sizeof *slot, NULL);
  if (!slot && c->status == AP_OK)
    c->status = ap_out_of_memory(&c->program->error);
  return slot;
}

static ap_builder builder_for(cutter *c, MlirOperation op, int which) {
  ap_builder b = ap_builder_at(c->program, op);
  b.origin.micro = ap_int_attr(c->program->context, which);
  if (c->status != AP_OK)
    b.status = c->status;
  return b;
}

static ap_type resized(const cutter *c, const ap_type *whole, int dim, int which) {
  ap_type part = *whole;
  if (dim >= 0)
    part.shape[dim] = whole->shape[dim] / c->states.rows * c->sizes[which].rows;
  return part;
}

/* The layout nearest to the type's in which each rank's part lies inside its block of the whole. */
static ap_layout layout_for_cutting(const cutter *c, const ap_type *whole, int dim) {
  ap_layout layout = whole->layout;
  int64_t parts = ap_mesh_parts(layout.mesh, layout.dims[dim]);
  bool lines_up =
      parts == c->parts && (whole->shape[dim] == c->states.rows || c->states.rows % parts == 0);
  if (!lines_up)
    layout.dims[dim] = 0;
  return layout;
}

static MlirValue build_cut(const cutter *c, ap_builder *b, const char *name, MlirValue value,
                           const ap_type *like, int dim, int which) {
  return AP_BUILD(b, name, AP_OPERANDS(value), .like = like,
                  .attrs = {{"dim", .number = dim},
                            {"batch", .dims = AP_DIMS(c->states.rows, c->block, c->count,
                                                      c->sizes[which].part)}});
}

static MlirValue slice(const cutter *c, ap_builder *b, MlirValue whole, int dim, int which) {
  static const char reason[] = "cutting the batch into micro-batches";
  ap_type part = resized(c, ap_type_of(b, whole), dim, which);
  ap_layout layout =
      b->status == AP_OK ? layout_for_cutting(c, ap_type_of(b, whole), dim) : part.layout;
  ap_origin origin = b->origin;
  MlirOperation producer = ap_producer_of(whole);
  if (!producer.ptr || !ap_origin_of(producer).micro.ptr)
    b->origin.micro = mlirAttributeGetNull();
  whole = ap_build_reshard(b, whole, &layout, reason);
  b->origin = origin;
  return ap_build_reshard(b, build_cut(c, b, "ap.micro_slice", whole, &part, dim, which),
                          &part.layout, reason);
}

/* A mask is drawn by position in the whole batch. Only the slice of it is ever computed. */
static MlirValue cut_random_op(const cutter *c, ap_builder *b, const ap_op *op, MlirValue operand,
                               int dim, int which) {
  ap_type whole = *ap_result_of(op);
  whole.dtype = AP_F32;
  whole.layout = ap_layout_resolved(layout_for_cutting(c, &whole, dim));
  MlirValue mask = ap_build_filled(b, &whole, 1);
  ap_build_again(b, op, (MlirValue[]){mask}, &whole, &mask);
  mask = slice(c, b, mask, dim, which);
  MlirValue dropped = AP_MUL(b, ap_build_cast(b, operand, AP_F32), mask);
  return ap_build_cast(b, dropped, ap_result_of(op)->dtype);
}

static MlirValue part_of(cutter *c, ap_builder *user, MlirValue value, int dim, int which);

/* Builds the op for one size, with the rows where `trail` says; NULL for an op that has none. */
static void cut_op(cutter *c, const ap_op *op, const ap_trail *trail, int which) {
  ap_builder b = builder_for(c, op->handle, which);
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, results[AP_MAX_RESULTS] = {{0}};
  for (int i = 0; i < op->num_operands; i++)
    operands[i] =
        part_of(c, &b, mlirOperationGetOperand(op->handle, i), trail ? trail->dims[i] : -1, which);
  int dim = trail ? trail->dims[op->num_operands] : -1;
  ap_type like = resized(c, ap_result_of(op), dim, which);
  if (c->status != AP_OK)
    return;
  ap_op part = *op;
  ap_attr attrs[AP_MAX_ATTRS];
  if (op->def->resize && dim >= 0) {
    part.attrs = memcpy(attrs, op->attrs, sizeof attrs);
    op->def->resize(attrs, dim, like.shape[dim]);
  }
  if (op->def->is_random && dim >= 0 && op->num_operands == 1)
    results[0] = cut_random_op(c, &b, op, operands[0], dim, which);
  else
    ap_build_again(&b, &part, operands, &like, results);

  for (int i = 0; i < op->num_results; i++) {
    MlirValue *slot = slot_for(c, &c->made, mlirOperationGetResult(op->handle, i),
                               trail ? trail->dims[op->num_operands + i] : -1, which);
    if (slot)
      *slot = ap_build_reshard(&b, results[i], &op->tensors[op->num_operands + i]->layout,
                               "the size of a micro-batch");
  }
  if (c->status == AP_OK)
    c->status = b.status;
}

/* The value as one micro-batch sees it: its rows in `dim`, or all of it for -1. Something that
 * could be made whole, such as a broadcast, is made in parts instead where its op allows. */
static MlirValue part_of(cutter *c, ap_builder *user, MlirValue value, int dim, int which) {
  const ap_batch_value *known = ap_batch_value_of(&c->states, value);
  if (dim < 0 && (known->state == AP_BATCH_INVARIANT || known->state == AP_BATCH_DATA))
    return value;
  const MlirValue *made = slot_for(c, &c->made, value, dim, which);
  if (!made || made->ptr)
    return made ? *made : value;

  MlirOperation producer = ap_producer_of(value);
  ap_op op;
  ap_trail trail;
  if (producer.ptr && c->status == AP_OK)
    c->status = ap_read_op(c->program, producer, &op);
  if (c->status != AP_OK)
    return value;
  if (producer.ptr && dim < 0)
    cut_op(c, &op, NULL, which);
  else if (producer.ptr && op.num_operands > 0 && op.num_results == 1 &&
           ap_follow_rows(&c->states, &op, op.num_operands, dim, &trail))
    cut_op(c, &op, &trail, which);
  else
    return slice(c, user, part_of(c, user, value, -1, which), dim, which);
  return made->ptr ? *made : value;
}

/* One micro-batch's rows in their places in the whole, as a term of a sum. */
static MlirValue pad(cutter *c, MlirValue value, int dim, int which) {
  static const char reason[] = "joining the micro-batches";
  ap_builder b = builder_for(c, ap_producer_of(value), which);
  const ap_type *whole = ap_type_of(&b, value);
  MlirValue part = part_of(c, &b, value, dim, which);
  if (b.status == AP_OK) {
    ap_layout layout = layout_for_cutting(c, whole, dim);
    part = build_cut(c, &b, "ap.micro_pad", ap_build_reshard(&b, part, &layout, reason), whole, dim,
                     which);
  }
  if (c->status == AP_OK)
    c->status = b.status;
  return part;
}

/* One micro-batch's term of `whole`, in f32. */
static MlirValue widened(cutter *c, MlirValue term, MlirValue whole, int which) {
  ap_builder b = builder_for(c, ap_producer_of(whole), which);
  term = ap_build_cast(&b, term, AP_F32);
  c->status = b.status;
  return term;
}

static MlirValue total_of(cutter *c, MlirValue value, MlirOperation user) {
  const ap_batch_value *known = ap_batch_value_of(&c->states, value);
  if (known->state != AP_BATCH_ROWS && known->state != AP_BATCH_PARTIAL)
    return value;
  MlirValue *total = slot_for(c, &c->totals, value, 0, 0);
  if (!total || total->ptr)
    return total ? *total : value;

  ap_builder b = ap_builder_at(c->program, user);
  ap_builder_inherit(&b, ap_producer_of(value), AP_ROLE_OPTIMIZER);
  b.origin.segment = mlirAttributeGetNull();
  const ap_type *type = ap_type_of(&b, value);
  bool widens = type->dtype == AP_BF16 && known->dim < 0 && known->reduction == AP_SUM &&
                c->count > AP_MAX_BF16_TERMS;
  MlirValue terms[MAX_SIZES];
  for (int which = 0; which < c->num_sizes; which++) {
    terms[which] =
        known->dim >= 0 ? pad(c, value, known->dim, which) : part_of(c, &b, value, -1, which);
    if (widens)
      terms[which] = widened(c, terms[which], value, which);
  }
  if (c->status != AP_OK)
    return value;
  ap_reduction reduction = known->dim >= 0 && type->dtype == AP_I1 ? AP_MAX : known->reduction;
  *total = AP_BUILD(&b, "ap.accumulate", .num_operands = c->num_sizes, .operands = terms,
                    .attrs = {{"kind", .number = reduction}});
  if (widens)
    *total = AP_BUILD(&b, "ap.cast", AP_OPERANDS(*total), .like = type,
                      .attrs = {{"each_addend", .number = 1}});
  *total = ap_build_reshard(&b, *total, &type->layout, "joining the micro-batches");
  c->status = b.status;
  return b.status == AP_OK ? *total : value;
}

static ap_status visit(cutter *c, MlirOperation handle) {
  const ap_batch_value *result =
      mlirOperationGetNumResults(handle) > 0
          ? ap_batch_value_of(&c->states, mlirOperationGetResult(handle, 0))
          : NULL;
  if (!result || result->state == AP_BATCH_FINAL) {
    for (intptr_t i = 0; i < mlirOperationGetNumOperands(handle); i++)
      mlirOperationSetOperand(handle, i, total_of(c, mlirOperationGetOperand(handle, i), handle));
    return c->status;
  }
  if (result->state != AP_BATCH_ROWS && result->state != AP_BATCH_PARTIAL)
    return AP_OK;
  ap_op op;
  ap_trail trail;
  AP_TRY(ap_read_op(c->program, handle, &op));
  int leading = ap_leading_operand(&c->states, &op);
  bool has_rows =
      leading >= 0 &&
      ap_follow_rows(&c->states, &op, leading,
                     ap_batch_value_of(&c->states, mlirOperationGetOperand(handle, leading))->dim,
                     &trail);
  for (int which = 0; which < c->num_sizes; which++)
    cut_op(c, &op, has_rows ? &trail : NULL, which);
  return c->status;
}

static ap_status give_roles(ap_program *program, MlirOperation function) {
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = ops.count - 2; i >= 0; i--) {
    MlirOperation op = ops.items[i];
    if (ap_origin_of(op).micro.ptr)
      continue;
    bool is_early = false;
    for (intptr_t j = 0; j < mlirOperationGetNumResults(op); j++)
      AP_FOR_EACH_USE (use, mlirOperationGetResult(op, j)) {
        MlirOperation user = mlirOpOperandGetOwner(use);
        is_early = is_early || ap_origin_of(user).micro.ptr || ap_role_of(user) == AP_ROLE_PROLOGUE;
      }
    ap_set_role(op, is_early ? AP_ROLE_PROLOGUE : AP_ROLE_OPTIMIZER);
  }
  return AP_OK;
}

static int64_t part_size(int64_t block, int64_t count, int64_t index) {
  return block / count + (index < block % count);
}

/* Sizes only fall from one micro-batch to the next. Records which each has. */
static ap_status list_sizes(cutter *c, MlirOperation function) {
  int64_t rows = c->states.rows, *which;
  AP_TRY_NEW(&c->program->arena, which, c->count, &c->program->error);
  for (int64_t i = 0; i < c->count; i++) {
    int64_t part = part_size(c->block, c->count, i);
    size own = {rows / c->block * part + part_size(rows % c->block, c->count, i), part};
    if (i == 0 || own.rows != c->sizes[c->num_sizes - 1].rows)
      c->sizes[c->num_sizes++] = own;
    which[i] = c->num_sizes - 1;
  }
  ap_set(function, "ap.micro_batches", mlirDenseI64ArrayGet(c->program->context, c->count, which));
  return AP_OK;
}

static ap_status read_batch(cutter *c, MlirOperation function) {
  MlirBlock body = ap_body_of(function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(c->program, mlirBlockGetArgument(body, i), &type));
    if (!ap_argument_is(function, i, "ap.batch") || type->rank == 0)
      continue;
    c->states.rows = type->shape[0];
    c->parts = ap_mesh_parts(type->layout.mesh, type->layout.dims[0]);
    c->block = ap_type_block_extent(type, 0);
    if (c->block >= c->count)
      return list_sizes(c, function);
    return ap_fail_at(c->program, mlirValueGetLocation(mlirBlockGetArgument(body, i)),
                      "--micro-batches %" PRId64 " is more than the %" PRId64
                      " rows that a rank has of this batch",
                      c->count, c->block);
  }
  return ap_fail(&c->program->error, AP_INVALID,
                 "--micro-batches needs an argument marked ap.batch");
}

AP_DEFINE_PASS(ap_micro_batch) {
  cutter c = {
      .states.program = program, .program = program, .count = options->values.micro_batches};
  if (c.count == 1)
    return AP_OK;
  if (ap_get(function, "ap.micro_batches").ptr || ap_get(function, "ap.schedule").ptr)
    return ap_fail(&program->error, AP_INVALID,
                   "--micro-batches comes too late: the function has its jobs");
  ap_operations ops;
  ap_stamp_roles(program, function);
  if (ap_get(function, AP_INDEPENDENT).ptr) {
    AP_TRY(ap_loop_over_micro_batches(program, function));
    return give_roles(program, function);
  }
  AP_TRY(read_batch(&c, function));
  AP_TRY(ap_find_batch_states(&c.states, function));
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++)
    AP_TRY(visit(&c, ops.items[i]));
  ap_erase_unused(program, function, false);
  return give_roles(program, function);
}
