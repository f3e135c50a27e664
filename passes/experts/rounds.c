/* Gives the rows that do not fit the first round further ones, as many as the worst routing needs.
 *
 * A further round keeps nothing: in each job it builds again, from the rows at home, all that leads
 * to that job's results, and adds to those in place. So memory is that of two rounds. A round
 * without rows costs the host a few tests. */
#include "base/checked.h"
#include "passes/experts/experts.h"

#define HAS_ROUNDS "ap.has_rounds"

typedef struct repeater {
  ap_program *program;
  ap_map counts; /* by op that runs in the first round of an exchange */
  ap_map stacks; /* the latest form in which a product has read each; see latest_stack() */
  ap_map ends;   /* by counts and job: the last op that ends a round */
} repeater;

/* The ops of one job that end the first round, and what must wait until they are complete. */
typedef struct batch {
  MlirValue counts;
  ap_operations ends, users;
  ap_builder builder;
  int64_t round;
  ap_map copies; /* by value and round */
} batch;

static MlirValue counts_of(const repeater *r, MlirOperation op) {
  const MlirValue *counts = ap_map_find(&r->counts, &op, sizeof op);
  return counts ? *counts : (MlirValue){0};
}

static bool ends_first_round(const repeater *r, MlirOperation op) {
  return counts_of(r, op).ptr && ap_row_of(r->program, op)->ends_round;
}

/* NULL if memory ran out. */
static MlirOperation *last_end(repeater *r, MlirOperation op) {
  struct {
    MlirValue counts;
    ap_job_key job;
  } key = {counts_of(r, op), ap_job_of(op)};
  return ap_map_insert(&r->ends, &r->program->arena, &key, sizeof key, sizeof op, NULL);
}

static ap_status note_round(repeater *r, MlirOperation handle) {
  ap_op op;
  AP_TRY(ap_read_op(r->program, handle, &op));
  ap_round own = op.def->is_routed ? ap_own_round(&op) : (ap_round){0};
  MlirValue counts = own.counts.ptr && own.index == 0 && op.tensors[AP_ROUTED_COUNTS]->shape[1] > 1
                         ? own.counts
                         : (MlirValue){0};
  for (int i = 0; !op.def->is_routed && !counts.ptr && i < op.num_operands; i++) {
    MlirOperation producer = ap_producer_of(ap_tensor_value(&op, i));
    counts = ends_first_round(r, producer) ? counts : counts_of(r, producer);
  }
  if (!counts.ptr)
    return AP_OK;
  MlirValue *kept =
      ap_map_insert(&r->counts, &r->program->arena, &handle, sizeof handle, sizeof counts, NULL);
  if (kept)
    *kept = counts;
  MlirOperation *last = kept ? last_end(r, handle) : NULL;
  if (last && op.def->ends_round)
    *last = handle;
  return last ? AP_OK : ap_out_of_memory(&r->program->error);
}

/* ZeRO-3 gathers a stack again for the backward pass. A further round there must read that copy, or
 * it would keep the forward pass's alive. NULL if memory ran out. */
static MlirValue *latest_stack(repeater *r, MlirOperation product, MlirValue stack) {
  struct {
    MlirValue root;
    MlirType type;
    int64_t casts, chunk, micro;
  } key = {stack, mlirValueGetType(stack), 0, ap_job_of(product).chunk, ap_job_of(product).micro};
  for (const ap_op_def *def; (def = ap_row_of(r->program, ap_producer_of(key.root))) &&
                             (ap_changes_layout(def) || def->converts);
       key.casts += def->converts)
    key.root = mlirOperationGetOperand(ap_producer_of(key.root), 0);
  return ap_map_insert(&r->stacks, &r->program->arena, &key, sizeof key, sizeof stack, NULL);
}

static bool reads_stack(const repeater *r, MlirOperation op, intptr_t operand) {
  const ap_op_def *def = ap_row_of(r->program, op);
  return def->is_routed && def->call && !def->ends_round && operand == AP_ROUTED_ROWS + 1;
}

static ap_status note_stack(repeater *r, MlirOperation op) {
  if (!counts_of(r, op).ptr || !reads_stack(r, op, AP_ROUTED_ROWS + 1))
    return AP_OK;
  MlirValue stack = mlirOperationGetOperand(op, AP_ROUTED_ROWS + 1);
  MlirValue *latest = latest_stack(r, op, stack);
  if (latest)
    *latest = stack;
  return latest ? AP_OK : ap_out_of_memory(&r->program->error);
}

/* Takes the job's later ends too, unless their rows come from the earlier ones. */
static ap_status fill_batch(repeater *r, MlirOperation first, batch *b) {
  ap_program *program = r->program;
  MlirOperation *last = last_end(r, first);
  ap_map waiting = {0};
  int64_t users = 0;
  if (!last)
    return ap_out_of_memory(&program->error);
  for (MlirOperation op = first;; op = mlirOperationGetNextInBlock(op)) {
    bool waits = ap_reads_from(&waiting, op);
    bool is_own = mlirValueEqual(counts_of(r, op), b->counts);
    if ((waits && counts_of(r, op).ptr) || ap_has_form(program, op, AP_FORM_UPDATE))
      break;
    bool ends = is_own && ends_first_round(r, op);
    AP_TRY(is_own ? note_stack(r, op) : AP_OK);
    if (waits || ends) {
      AP_TRY(ap_put_in(program, &waiting, op));
      AP_TRY_PUSH(&program->arena, ends ? &b->ends : &b->users, &program->error, op);
    }
    users = ends ? b->users.count : users;
    if (mlirOperationEqual(op, *last))
      break;
  }
  b->users.count = users;
  return AP_OK;
}

static ap_status copy_operands(repeater *r, batch *b, MlirOperation op, MlirValue *operands);

static ap_status copy_op(repeater *r, batch *b, MlirOperation op, MlirValue *out_result) {
  MlirValue operands[AP_MAX_OPERANDS];
  AP_TRY(copy_operands(r, b, op, operands));
  MlirOperation copy = ap_build_copy(&b->builder, op);
  mlirOperationSetOperands(copy, mlirOperationGetNumOperands(op), operands);
  if (ap_row_of(r->program, op)->is_routed && counts_of(r, op).ptr)
    ap_set(copy, "round", ap_int_attr(r->program->context, b->round));
  *out_result = mlirOperationGetResult(copy, 0);
  return AP_OK;
}

static ap_status copy_operands(repeater *r, batch *b, MlirOperation op, MlirValue *operands) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++) {
    MlirValue value = operands[i] = mlirOperationGetOperand(op, i);
    MlirOperation producer = ap_producer_of(value);
    ap_job_key job = ap_job_of(b->ends.items[0]);
    bool is_ragged = counts_of(r, producer).ptr && !ends_first_round(r, producer);
    /* The sorted rows of an earlier job are sorted again, once, rather than kept. */
    bool is_sorted = ap_row_of(r->program, op)->exchanges && i == AP_ROUTED_ROWS && !is_ragged &&
                     producer.ptr && !ap_is_in_job(producer, &job);
    int64_t key[] = {(intptr_t)value.ptr, is_ragged ? b->round : AP_SENT_ROWS};
    MlirValue *copy = reads_stack(r, op, i)    ? latest_stack(r, op, value)
                      : is_ragged || is_sorted ? ap_map_insert(&b->copies, &r->program->arena, key,
                                                               sizeof key, sizeof *copy, NULL)
                                               : &value;
    if (!copy)
      return ap_out_of_memory(&r->program->error);
    if (!copy->ptr)
      AP_TRY(copy_op(r, b, producer, copy));
    operands[i] = *copy;
  }
  return AP_OK;
}

static ap_status count_rounds(repeater *r, MlirOperation end, int64_t *out_rounds) {
  ap_op op, route;
  AP_TRY(ap_read_op(r->program, end, &op));
  AP_TRY(ap_read_route(r->program, &op, &route));
  int64_t sent = ap_type_block_elements(route.tensors[0]);
  *out_rounds = ap_ceil_div(sent * op.tensors[AP_ROUTED_COUNTS]->shape[1],
                            ap_max(ap_own_round(&op).capacity, 1));
  if (*out_rounds > AP_MAX_ROUNDS)
    return ap_fail_at(r->program, mlirOperationGetLocation(end),
                      "its rows need more than the limit of %d rounds", AP_MAX_ROUNDS);
  return AP_OK;
}

static ap_status add_rounds(repeater *r, batch *b, int64_t rounds) {
  MlirValue *totals;
  AP_TRY_NEW(&r->program->arena, totals, b->ends.count, &r->program->error);
  for (b->round = 1; b->round < rounds; b->round++)
    for (int64_t i = 0; i < b->ends.count; i++) {
      MlirValue before = totals[i].ptr ? totals[i] : mlirOperationGetResult(b->ends.items[i], 0);
      AP_TRY(copy_op(r, b, b->ends.items[i], &totals[i]));
      mlirValueReplaceAllUsesOfWith(before, totals[i]);
      MlirOperation end = ap_producer_of(totals[i]);
      MlirValue operands[AP_MAX_OPERANDS];
      intptr_t count = mlirOperationGetNumOperands(end);
      for (intptr_t j = 0; j <= count; j++)
        operands[j] = j < count ? mlirOperationGetOperand(end, j) : before;
      mlirOperationSetOperands(end, count + 1, operands);
    }
  for (int64_t i = 0; i < b->users.count; i++)
    mlirOperationMoveBefore(b->users.items[i], b->builder.before);
  return AP_OK;
}

static ap_status repeat_all(repeater *r, const ap_operations *ops) {
  ap_map done = {0};
  for (int64_t i = 0; i < ops->count; i++) {
    MlirOperation op = ops->items[i];
    AP_TRY(note_stack(r, op));
    if (!ends_first_round(r, op) || ap_is_in(&done, op))
      continue;
    int64_t rounds;
    AP_TRY(count_rounds(r, op, &rounds));
    if (rounds <= 1)
      continue;
    batch b = {.counts = counts_of(r, op)};
    AP_TRY(fill_batch(r, op, &b));
    for (int64_t j = 0; j < b.ends.count; j++)
      AP_TRY(ap_put_in(r->program, &done, b.ends.items[j]));
    MlirOperation last = b.ends.count > 0 ? b.ends.items[b.ends.count - 1] : op;
    b.builder = ap_builder_at(r->program, last);
    b.builder.before = mlirOperationGetNextInBlock(last);
    AP_TRY(add_rounds(r, &b, rounds));
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_expert_rounds) {
  ap_operations exchanges = {0}, ops;
  if (ap_get(function, HAS_ROUNDS).ptr)
    return AP_OK;
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_row_of(program, op) && ap_row_of(program, op)->exchanges)
      AP_TRY_PUSH(&program->arena, &exchanges, &program->error, op);
  if (exchanges.count == 0)
    return AP_OK;
  ap_set(function, HAS_ROUNDS, mlirUnitAttrGet(program->context));
  repeater r = {.program = program};
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  ops.count--;
  for (int64_t i = 0; i < ops.count; i++)
    AP_TRY(note_round(&r, ops.items[i]));
  AP_TRY(repeat_all(&r, &ops));
  for (int64_t i = 0; options->values.target == AP_TARGET_CUDA && i < exchanges.count; i++)
    AP_TRY(ap_overlap_exchange(program, exchanges.items[i]));
  return AP_OK;
}
