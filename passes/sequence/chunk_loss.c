/* A head and its loss without whole logits. A head is a product whose large result is only reduced,
 * row by row. Its ops and their gradients then run a chunk of the rows at a time.
 *
 * Where a row's gradient needs only that row, as in a cross entropy, each chunk goes straight from
 * its product to its gradients, in the backward pass, and no arithmetic is added. Where it needs
 * the other rows, as in DPO, the backward pass computes each chunk's logits again. */
#include "base/checked.h"
#include "passes/sequence/logits.h"

enum {
  LEAST_BYTES = 32 << 20, /* of a rank's logits, to be worth cutting */
  /* Each chunk adds a term to the weight's gradient, which its products must be long enough to
   * hide. */
  LEAST_CPU_ROWS = 512,
  LEAST_CUDA_ROWS = 4096,
};

typedef struct search {
  ap_head head;
  MlirOperation function;
  ap_map readers; /* by op, its ap_row_op: the product, and the ops with a wide operand */
  AP_VEC(MlirValue) pending;
} search;

/* How an op stands to the readers that are cut together. */
enum {
  IS_READER = 1,
  COMES_AFTER = 2,
  COMES_BEFORE = 4,
  LIES_BETWEEN = COMES_AFTER | COMES_BEFORE
};

typedef struct stretch {
  ap_operations ops; /* from the first such reader to the last */
  ap_map standings;  /* by op */
  ap_row_ops cut;
} stretch;

static int64_t count_chunks(const ap_op *product, const ap_option_values *options) {
  const ap_type *logits = ap_result_of(product);
  int64_t elements = ap_type_block_elements(logits);
  if (ap_type_elements(logits) <= ap_type_elements(product->tensors[0]))
    return 1;
  if (options->loss_chunks > 0)
    return options->loss_chunks;
  int64_t least = options->target == AP_TARGET_CUDA ? LEAST_CUDA_ROWS : LEAST_CPU_ROWS;
  int64_t bytes = ap_type_block_bytes(logits),
          weights = ap_type_block_elements(product->tensors[1]);
  int64_t rows = elements / ap_type_block_extent(logits, logits->rank - 1);
  /* A chunk that is smaller than the weight saves little, and the term takes memory too. */
  int64_t count = ap_min(rows / least, elements / ap_max(weights, 1));
  bool saves = count > 1 && bytes - bytes / count > weights * ap_dtype_bytes(AP_F32);
  return bytes >= LEAST_BYTES && saves ? ap_min(count, AP_MAX_LOSS_CHUNKS) : 1;
}

static ap_status add_wide(search *s, MlirValue value, int dim) {
  ap_program *program = s->head.program;
  int *slot = ap_map_insert(&s->head.wide, &program->arena, &value, sizeof value, sizeof dim, NULL);
  if (!slot)
    return ap_out_of_memory(&program->error);
  *slot = dim;
  AP_TRY_PUSH(&program->arena, &s->pending, &program->error, value);
  return AP_OK;
}

static ap_status add_reader(search *s, const ap_row_op *reader, bool is_head);

/* The collective after a product goes with it, so that it can travel during the next chunk. */
static ap_status add_collective_of(search *s, MlirValue value, int dim) {
  ap_program *program = s->head.program;
  MlirOperation user = ap_only_user(value);
  ap_row_op reader;
  if (dim < 0 || !ap_changes_layout(ap_row_of(program, user)) ||
      ap_role_of(user) != AP_ROLE_BACKWARD)
    return AP_OK;
  AP_TRY(ap_read_op(program, user, &reader.op));
  return ap_follow_logit_rows(&s->head, &reader.op, 0, dim, &reader.trail)
             ? add_reader(s, &reader, false)
             : AP_OK;
}

static bool has_wide_rows(const search *s, const ap_row_op *reader, int tensor) {
  return reader->trail.dims[tensor] >= 0 &&
         ap_type_elements(reader->op.tensors[tensor]) >= ap_type_elements(s->head.logits);
}

/* A gradient can be as large as the logits before it has read them, as that of a gather is. */
static ap_status add_maker_of(search *s, MlirValue value, int dim) {
  ap_program *program = s->head.program;
  MlirOperation maker = ap_producer_of(value);
  if (!maker.ptr || ap_role_of(maker) != AP_ROLE_BACKWARD ||
      ap_map_find(&s->readers, &maker, sizeof maker) ||
      ap_has_form(program, maker, AP_FORM_CONTRACT))
    return AP_OK;
  ap_row_op own;
  AP_TRY(ap_read_op(program, maker, &own.op));
  int result = own.op.num_operands + (int)mlirOpResultGetResultNumber(value);
  return ap_follow_logit_rows(&s->head, &own.op, result, dim, &own.trail)
             ? add_reader(s, &own, false)
             : AP_OK;
}

static ap_status add_reader(search *s, const ap_row_op *reader, bool is_head) {
  ap_program *program = s->head.program;
  const ap_op *op = &reader->op;
  ap_row_op *kept = ap_map_insert(&s->readers, &program->arena, &op->handle, sizeof op->handle,
                                  sizeof *kept, NULL);
  if (!kept)
    return ap_out_of_memory(&program->error);
  *kept = *reader;
  if (op->def->form == AP_FORM_CONTRACT && !is_head)
    return add_collective_of(s, mlirOperationGetResult(op->handle, 0),
                             reader->trail.dims[op->num_operands]);
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    if (has_wide_rows(s, reader, i))
      AP_TRY((i < op->num_operands ? add_maker_of : add_wide)(s, ap_tensor_value(op, i),
                                                              reader->trail.dims[i]));
  return AP_OK;
}

/* It is no head if anything needs its result whole, or feeds it to a further layer. */
static ap_status visit_use(search *s, MlirOpOperand use, int dim, bool *is_head) {
  ap_program *program = s->head.program;
  MlirOperation user = mlirOpOperandGetOwner(use);
  int operand = (int)mlirOpOperandGetOperandNumber(use);
  const ap_row_op *known = ap_map_find(&s->readers, &user, sizeof user);
  ap_role role = ap_role_of(user);
  *is_head = known ? known->trail.dims[operand] == dim
                   : ap_row_of(program, user) && !ap_runs_once(role) &&
                         !(role == AP_ROLE_FORWARD && ap_has_form(program, user, AP_FORM_CONTRACT));
  if (known || !*is_head)
    return AP_OK;
  ap_row_op reader;
  AP_TRY(ap_read_op(program, user, &reader.op));
  *is_head = ap_follow_logit_rows(&s->head, &reader.op, operand, dim, &reader.trail);
  return *is_head ? add_reader(s, &reader, false) : AP_OK;
}

/* A gather that only the head needs, as sequence parallelism has, is cut with it. */
static ap_status add_gather_of(search *s, MlirValue input, int dim) {
  ap_program *program = s->head.program;
  MlirOperation gather = ap_producer_of(input);
  bool fits = dim >= 0 && ap_changes_layout(ap_row_of(program, gather)) &&
              ap_role_of(gather) == AP_ROLE_FORWARD;
  AP_FOR_EACH_USE (use, input) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    const ap_row_op *reader = ap_map_find(&s->readers, &user, sizeof user);
    fits = fits && reader && reader->trail.dims[mlirOpOperandGetOperandNumber(use)] == dim;
  }
  ap_row_op own;
  AP_TRY(fits ? ap_read_op(program, gather, &own.op) : AP_OK);
  if (!fits || !ap_follow_logit_rows(&s->head, &own.op, 1, dim, &own.trail))
    return AP_OK;
  AP_TRY(add_reader(s, &own, false));
  return add_wide(s, input, dim);
}

static ap_status find_readers(search *s, const ap_op *product, bool *out_is_head) {
  ap_row_op first = {.op = *product};
  *out_is_head =
      ap_follow_logit_rows(&s->head, product, product->num_operands, s->head.dim, &first.trail);
  if (*out_is_head)
    AP_TRY(add_reader(s, &first, true));
  for (int64_t next = 0; *out_is_head && next < s->pending.count; next++) {
    MlirValue value = s->pending.items[next];
    int dim = *(const int *)ap_map_find(&s->head.wide, &value, sizeof value);
    AP_FOR_EACH_USE (use, value)
      if (*out_is_head)
        AP_TRY(visit_use(s, use, dim, out_is_head));
  }
  return *out_is_head ? add_gather_of(s, ap_tensor_value(product, 0), first.trail.dims[0]) : AP_OK;
}

static int *standing_of(const stretch *t, MlirOperation op) {
  return ap_map_find(&t->standings, &op, sizeof op);
}

static bool is_cut(const stretch *t, MlirOperation op) {
  const int *standing = standing_of(t, op);
  return standing && (*standing & IS_READER || *standing == LIES_BETWEEN);
}

/* For the readers in the roles whose bits are set. */
static ap_status find_standings(const search *s, unsigned roles, stretch *t) {
  ap_program *program = s->head.program;
  int64_t length = 0;
  AP_FOR_EACH_OP (op, ap_body_of(s->function)) {
    bool is_reader = ap_map_find(&s->readers, &op, sizeof op) && roles >> ap_role_of(op) & 1;
    if (!is_reader && t->ops.count == 0)
      continue;
    AP_TRY_PUSH(&program->arena, &t->ops, &program->error, op);
    length = is_reader ? t->ops.count : length;
    int *own = ap_map_insert(&t->standings, &program->arena, &op, sizeof op, sizeof *own, NULL);
    if (!own)
      return ap_out_of_memory(&program->error);
    *own = is_reader ? IS_READER | LIES_BETWEEN : 0;
    for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++) {
      const int *source = standing_of(t, ap_producer_of(mlirOperationGetOperand(op, i)));
      *own |= source ? *source & COMES_AFTER : 0;
    }
  }
  t->ops.count = length;
  for (int64_t i = length - 1; i >= 0; i--)
    for (intptr_t j = 0; j < mlirOperationGetNumOperands(t->ops.items[i]); j++) {
      int *source = standing_of(t, ap_producer_of(mlirOperationGetOperand(t->ops.items[i], j)));
      if (source)
        *source |= *standing_of(t, t->ops.items[i]) & COMES_BEFORE;
    }
  return AP_OK;
}

/* The dim of rows of a result of an op that is in the list; -1 for a sum over them. */
static int rows_of(const ap_row_ops *cut, MlirValue value) {
  const ap_row_op *maker = cut->items;
  while (!mlirOperationEqual(maker->op.handle, ap_producer_of(value)))
    maker++;
  return maker->trail.dims[maker->op.num_operands + mlirOpResultGetResultNumber(value)];
}

/* An op fits if it takes from the others only its own rows. */
static ap_status add_to_cut(const search *s, stretch *t, MlirOperation handle, bool *fits) {
  ap_program *program = s->head.program;
  const ap_row_op *reader = ap_map_find(&s->readers, &handle, sizeof handle);
  ap_row_op own = reader ? *reader : (ap_row_op){0};
  bool has_trail = reader;
  AP_TRY(ap_read_op(program, handle, &own.op));
  for (int i = 0; *fits && i < own.op.num_operands; i++) {
    MlirValue value = ap_tensor_value(&own.op, i);
    if (!is_cut(t, ap_producer_of(value)))
      continue;
    int dim = rows_of(&t->cut, value);
    *fits = dim >= 0 && (has_trail ? own.trail.dims[i] == dim
                                   : ap_follow_logit_rows(&s->head, &own.op, i, dim, &own.trail));
    has_trail = true;
  }
  AP_TRY_PUSH(&program->arena, &t->cut, &program->error, own);
  return AP_OK;
}

/* What follows from the first readers must wait for the last, so all must be of one pipeline chunk.
 */
static ap_status plan_stretch(const search *s, unsigned roles, stretch *t, bool *out_fits) {
  *t = (stretch){0};
  *out_fits = true;
  AP_TRY(find_standings(s, roles, t));
  for (int64_t i = 0; *out_fits && i < t->ops.count; i++) {
    MlirOperation op = t->ops.items[i];
    *out_fits = !(*standing_of(t, op) & COMES_AFTER) || ap_runs_once(ap_role_of(op)) ||
                ap_origin_of(op).chunk.ptr == ap_origin_of(t->ops.items[0]).chunk.ptr;
    if (is_cut(t, op))
      AP_TRY(add_to_cut(s, t, op, out_fits));
  }
  return AP_OK;
}

static ap_status cut_stretch(const search *s, const stretch *t) {
  if (t->ops.count == 0)
    return AP_OK;
  MlirOperation last = t->ops.items[t->ops.count - 1], next = mlirOperationGetNextInBlock(last);
  ap_role role = ap_role_of(last);
  AP_TRY(ap_build_in_chunks(&s->head, &t->cut, role, next));
  for (int64_t i = 0; i < t->ops.count; i++) {
    MlirOperation op = t->ops.items[i];
    if (*standing_of(t, op) != COMES_AFTER)
      continue;
    mlirOperationMoveBefore(op, next);
    if (ap_role_of(op) == AP_ROLE_FORWARD && role != AP_ROLE_FORWARD)
      ap_set_role(op, role);
  }
  return AP_OK;
}

static ap_status cut_head(const search *s) {
  const unsigned forward = 1U << AP_ROLE_FORWARD, backward = 1U << AP_ROLE_BACKWARD;
  stretch first, second;
  bool fits;
  ap_stamp_roles(s->head.program, s->function);
  AP_TRY(plan_stretch(s, forward | backward, &first, &fits));
  if (fits)
    return cut_stretch(s, &first);
  AP_TRY(plan_stretch(s, forward, &first, &fits));
  if (fits)
    AP_TRY(plan_stretch(s, backward, &second, &fits));
  if (!fits)
    return AP_OK;
  AP_TRY(cut_stretch(s, &second));
  return cut_stretch(s, &first);
}

/* The first dim of rows that is long enough, since its chunks need no copy, or else the longest. */
static int choose_dim(const ap_type *logits, int64_t count) {
  int chosen = 0;
  for (int dim = 1; dim < logits->rank - 1 && ap_type_block_extent(logits, chosen) < count; dim++)
    if (ap_type_block_extent(logits, dim) > ap_type_block_extent(logits, chosen))
      chosen = dim;
  return chosen;
}

static ap_status try_head(ap_program *program, MlirOperation function, MlirOperation handle,
                          const ap_option_values *options, bool *out_is_head) {
  ap_op product;
  AP_TRY(ap_read_op(program, handle, &product));
  const ap_type *logits = ap_result_of(&product);
  int64_t count = count_chunks(&product, options);
  int dim = choose_dim(logits, count);
  search s = {
      {program, logits, dim, .num_chunks = ap_min(count, ap_type_block_extent(logits, dim))},
      .function = function};
  *out_is_head = false;
  if (s.head.num_chunks > 1)
    AP_TRY(find_readers(&s, &product, out_is_head));
  return *out_is_head ? cut_head(&s) : AP_OK;
}

AP_DEFINE_PASS(ap_chunk_loss) {
  if (ap_get(function, "ap.schedule").ptr)
    return ap_fail(&program->error, AP_INVALID,
                   "--ap-chunk-loss comes too late: the function has its jobs");
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  int64_t count = 0;
  for (int64_t i = 0; i < ops.count; i++)
    if (ap_has_form(program, ops.items[i], AP_FORM_CONTRACT) &&
        ap_role_of(ops.items[i]) == AP_ROLE_FORWARD)
      ops.items[count++] = ops.items[i];
  for (int64_t i = 0; i < count; i++) {
    bool is_head;
    AP_TRY(try_head(program, function, ops.items[i], &options->values, &is_head));
    /* The old ops read what replaces their results, which is unused only once they are gone. */
    for (int round = 0; is_head && round < 2; round++)
      ap_erase_unused(program, function, false);
  }
  return AP_OK;
}
