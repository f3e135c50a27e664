/* A chunk is the same range of every rank's block of the rows. Laid end to end, those ranges are
 * again the blocks of an ordinary tensor, so no row changes rank. */
#include "base/checked.h"
#include "ir/ops/sequences.h"
#include "passes/sequence/logits.h"

/* Keeps a chunk's first row aligned, so that a slice of whole rows needs no copy. */
enum { ROW_ALIGNMENT = 64 };

typedef struct chunk {
  const ap_head *head;
  ap_builder builder;
  ap_role role;
  int64_t start, size; /* in a block, and of all ranks together */
  ap_map pieces;       /* by value and dim */
} chunk;

bool ap_follow_logit_rows(const ap_head *head, const ap_op *op, int tensor, int dim,
                          ap_trail *out_trail) {
  const ap_type *logits = head->logits;
  if (op->num_results == 0 || op->def->is_random || op->def->form == AP_FORM_ACCUMULATE ||
      !ap_follow_dim(op, tensor, dim, out_trail) || out_trail->is_positional)
    return false;
  for (int i = 0; i < op->num_operands + op->num_results; i++) {
    const ap_type *type = op->tensors[i];
    int own = out_trail->dims[i];
    bool fits = own >= 0 ? type->shape[own] == logits->shape[head->dim] &&
                               type->layout.dims[own] == logits->layout.dims[head->dim]
                         : i < op->num_operands ||
                               (out_trail->reduction == AP_SUM && ap_dtype_is_float(type->dtype));
    if (!fits || type->layout.mesh != logits->layout.mesh)
      return false;
  }
  return true;
}

static MlirValue *slot_of(chunk *c, MlirValue value, int dim) {
  struct {
    MlirValue value;
    int64_t dim;
  } key = {value, dim};
  ap_program *program = c->head->program;
  MlirValue *slot =
      ap_map_insert(&c->pieces, &program->arena, &key, sizeof key, sizeof *slot, NULL);
  if (!slot)
    ap_builder_check(&c->builder, ap_out_of_memory(&program->error));
  return slot;
}

static void build_op(chunk *c, const ap_row_op *whole);

/* What is as large as the logits without coming from them, such as the mask of the labels, is made
 * in chunks too if that repeats no product. */
static bool is_made_in_chunks(chunk *c, MlirValue value, int dim, ap_row_op *out_maker) {
  const ap_head *head = c->head;
  MlirOperation producer = ap_producer_of(value);
  if (!producer.ptr || mlirOperationGetNumOperands(producer) == 0)
    return false;
  bool is_large =
      ap_type_elements(ap_type_of(&c->builder, value)) >= ap_type_elements(head->logits);
  if (!ap_map_find(&head->wide, &value, sizeof value) &&
      (!is_large || ap_has_form(head->program, producer, AP_FORM_CONTRACT)))
    return false;
  ap_op *op = &out_maker->op;
  return ap_builder_check(&c->builder, ap_read_op(head->program, producer, op)) &&
         ap_follow_logit_rows(head, op, op->num_operands + (int)mlirOpResultGetResultNumber(value),
                              dim, &out_maker->trail);
}

static MlirValue piece_of(chunk *c, MlirValue value, int dim) {
  MlirValue *piece = dim < 0 ? NULL : slot_of(c, value, dim);
  ap_row_op maker;
  if (piece && !piece->ptr && is_made_in_chunks(c, value, dim, &maker))
    build_op(c, &maker);
  else if (piece && !piece->ptr)
    *piece = ap_build_block_slice(&c->builder, value, dim, c->start, c->size);
  return piece ? *piece : value;
}

/* A sum over the rows gives its term in f32. */
static void build_op(chunk *c, const ap_row_op *whole) {
  ap_builder *b = &c->builder;
  ap_op op = whole->op;
  const int *dims = whole->trail.dims;
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, results[AP_MAX_RESULTS] = {{0}};
  for (int i = 0; i < op.num_operands; i++) {
    ap_builder_inherit(b, op.handle, c->role);
    operands[i] = piece_of(c, ap_tensor_value(&op, i), dims[i]);
  }
  ap_builder_inherit(b, op.handle, c->role);
  ap_type like = *ap_result_of(&op);
  int dim = dims[op.num_operands];
  if (dim >= 0)
    like.shape[dim] = c->size;
  else
    like.dtype = AP_F32;
  ap_attr attrs[AP_MAX_ATTRS];
  if (op.def->resize && dim >= 0) {
    op.attrs = memcpy(attrs, op.attrs, sizeof attrs);
    op.def->resize(attrs, dim, c->size);
  }
  ap_build_again(b, &op, operands, &like, results);
  for (int i = op.num_operands; i < op.num_operands + op.num_results; i++) {
    MlirValue *slot = slot_of(c, ap_tensor_value(&op, i), dims[i]);
    if (slot)
      *slot = ap_build_reshard(b, results[i - op.num_operands], &op.tensors[i]->layout,
                               "the size of a chunk of the logits");
  }
}

/* A result that the rest of the function may need. */
typedef struct outcome {
  MlirValue whole;
  int dim;
  int count;
  MlirValue pieces[AP_MAX_LOSS_CHUNKS]; /* without a dim, only their sum so far */
} outcome;

typedef AP_VEC(outcome) outcomes;

static ap_status list_outcomes(const ap_head *head, const ap_row_ops *ops, outcomes *list) {
  for (const ap_row_op *each = ops->items; each < ops->items + ops->count; each++)
    for (int i = each->op.num_operands; i < each->op.num_operands + each->op.num_results; i++) {
      MlirValue value = ap_tensor_value(&each->op, i);
      if (!ap_map_find(&head->wide, &value, sizeof value))
        AP_TRY_PUSH(&head->program->arena, list, &head->program->error,
                    (outcome){value, .dim = each->trail.dims[i]});
    }
  return AP_OK;
}

static void take_piece(chunk *c, outcome *o) {
  const MlirValue *piece = slot_of(c, o->whole, o->dim);
  ap_builder_inherit(&c->builder, ap_producer_of(o->whole), c->role);
  if (piece && o->dim < 0 && o->count > 0)
    o->pieces[0] = ap_build_running_sum(&c->builder, o->pieces[0], *piece);
  else if (piece)
    o->pieces[o->count++] = *piece;
}

static MlirValue join(chunk *c, const outcome *o) {
  ap_builder *b = &c->builder;
  ap_builder_inherit(b, ap_producer_of(o->whole), c->role);
  const ap_type *type = ap_type_of(b, o->whole);
  if (o->dim >= 0)
    return ap_build_block_concat(b, o->count, o->pieces, o->dim);
  if (ap_type_of(b, o->pieces[0])->dtype == type->dtype)
    return o->pieces[0];
  return AP_BUILD(b, "ap.cast", AP_OPERANDS(o->pieces[0]), .like = type,
                  .attrs = {{"each_addend", .number = 1}});
}

ap_status ap_build_in_chunks(const ap_head *head, const ap_row_ops *ops, ap_role role,
                             MlirOperation place) {
  chunk c = {head, ap_builder_at(head->program, ops->items[0].op.handle), .role = role};
  c.builder.before = place;
  outcomes list = {0};
  AP_TRY(list_outcomes(head, ops, &list));
  int64_t rows = head->logits->shape[head->dim],
          block = ap_type_block_extent(head->logits, head->dim);
  int64_t step = ap_ceil_div(block, head->num_chunks);
  step = step > ROW_ALIGNMENT ? ap_round_up(step, ROW_ALIGNMENT) : step;
  for (c.start = 0; c.start < block; c.start += step) {
    int64_t length = ap_min(step, block - c.start);
    c.size = rows / block * length + ap_max(ap_min(rows % block - c.start, length), 0);
    c.pieces = (ap_map){0};
    for (int64_t i = 0; i < ops->count; i++)
      build_op(&c, &ops->items[i]);
    for (int64_t i = 0; i < list.count; i++)
      take_piece(&c, &list.items[i]);
  }
  for (int64_t i = 0; i < list.count; i++) {
    MlirValue whole = list.items[i].whole, joined = join(&c, &list.items[i]);
    joined = ap_build_reshard(&c.builder, joined, &ap_type_of(&c.builder, whole)->layout,
                              "joining the chunks of the logits");
    AP_TRY(c.builder.status);
    mlirValueReplaceAllUsesOfWith(whole, joined);
  }
  return c.builder.status;
}
