/* The loop of independent micro-batches. An op that depends on the running one joins its job, and
 * whatever runs once gets the mean. Gradients travel once, after the last micro-batch. */
#include "passes/memory/micro_batch.h"

typedef struct known {
  bool varies;
  bool follows_traffic; /* it is a reshard that can wait, or a linear op of one */
  bool is_late;         /* its op runs once, after all the micro-batches */
  MlirValue total;
} known;

typedef struct loop {
  ap_program *program;
  int64_t count;
  ap_map values;
  known *argument; /* what is known of each */
} loop;

static known *known_of(const loop *l, MlirValue value) {
  known *k = ap_map_find(&l->values, &value, sizeof value);
  return k ? k : l->argument;
}

static bool collects(const loop *l, MlirOperation op) {
  const ap_op_def *def = ap_row_of(l->program, op);
  return def && def->collects;
}

static bool is_late(const loop *l, MlirOperation op) {
  return mlirOperationGetNumResults(op) == 0 || known_of(l, mlirOperationGetResult(op, 0))->is_late;
}

static ap_status classify(loop *l, MlirOperation handle) {
  ap_op op;
  AP_TRY(ap_read_op(l->program, handle, &op));
  known k = {.varies = op.def->varies_by_micro_batch || ap_get(handle, "micro_batches").ptr ||
                       ap_get(handle, AP_TRANSIENT).ptr,
             .follows_traffic = ap_can_wait(l->program, &op),
             .is_late = ap_role_of(handle) == AP_ROLE_OPTIMIZER};
  for (int i = 0; i < op.num_operands; i++) {
    MlirValue value = mlirOperationGetOperand(handle, i);
    k.varies |= known_of(l, value)->varies;
    k.follows_traffic |= known_of(l, value)->follows_traffic;
    k.is_late |= known_of(l, value)->is_late || collects(l, ap_producer_of(value));
  }
  k.varies &= !k.is_late;
  k.follows_traffic =
      k.follows_traffic && k.varies && op.num_results == 1 && !op.def->varies_by_micro_batch &&
      !op.def->is_random && op.def->rule && !ap_get(handle, AP_TRANSIENT).ptr &&
      ap_dtype_is_float(op.tensors[0]->dtype) &&
      ap_type_elements(op.tensors[0]) == ap_type_elements(ap_result_of(&op)) && ap_is_linear(&op);
  for (int i = 0; i < op.num_results; i++) {
    MlirValue value = mlirOperationGetResult(handle, i);
    known *slot =
        ap_map_insert(&l->values, &l->program->arena, &value, sizeof value, sizeof k, NULL);
    if (!slot)
      return ap_out_of_memory(&l->program->error);
    *slot = k;
  }
  return AP_OK;
}

static void put_off_traffic(const loop *l, const ap_operations *ops) {
  for (int64_t i = ops->count - 1; i >= 0; i--) {
    if (is_late(l, ops->items[i]))
      continue;
    MlirValue result = mlirOperationGetResult(ops->items[i], 0);
    known *k = known_of(l, result);
    bool waits = k->follows_traffic;
    AP_FOR_EACH_USE (use, result)
      waits = waits && is_late(l, mlirOpOperandGetOwner(use));
    k->is_late = waits;
    k->varies &= !waits;
  }
}

static MlirValue build_total(const loop *l, ap_builder *b, MlirValue term) {
  MlirOperation producer = ap_producer_of(term);
  const ap_type *type = ap_type_of(b, term);
  ap_builder each = ap_builder_at(l->program, producer);
  each.before = mlirOperationGetNextInBlock(producer);
  if (!collects(l, producer)) {
    term = ap_build_cast(&each, term, AP_F32);
    /* The mean of maxima is not the maximum of means. */
    if (type->layout.reduction != AP_SUM)
      term = ap_build_resolved(&each, term, "the mean of the micro-batches");
  }
  b->status = each.status;
  ap_builder_inherit(b, producer, AP_ROLE_OPTIMIZER);
  b->origin.segment = b->origin.micro = mlirAttributeGetNull();
  MlirValue total = AP_BUILD(b, "ap.accumulate", AP_OPERANDS(term),
                             .attrs = {{"kind", .number = type->dtype == AP_I1 ? AP_MAX : AP_SUM}});
  if (!collects(l, producer))
    total = ap_build_cast(b, ap_build_scale(b, total, 1 / (double)l->count), type->dtype);
  return ap_build_reshard(b, total, &type->layout, "joining the micro-batches");
}

static ap_status give_totals(const loop *l, MlirOperation user) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    known *k = known_of(l, value);
    if (!k->varies)
      continue;
    ap_builder b = ap_builder_at(l->program, user);
    k->total = k->total.ptr ? k->total : build_total(l, &b, value);
    AP_TRY(b.status);
    mlirOperationSetOperand(user, i, k->total);
  }
  return AP_OK;
}

ap_status ap_loop_over_micro_batches(ap_program *program, MlirOperation function) {
  loop l = {.program = program,
            .argument = &(known){0},
            .count = ap_count_of(ap_get(function, AP_INDEPENDENT))};
  if (l.count < 1 || l.count > AP_MAX_MICRO_BATCHES)
    return ap_fail(&program->error, AP_INVALID, AP_INDEPENDENT " must count the micro-batches");
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++)
    if (mlirOperationGetNumResults(ops.items[i]) > 0)
      AP_TRY(classify(&l, ops.items[i]));
  put_off_traffic(&l, &ops);
  for (int64_t i = 0; i < ops.count; i++) {
    MlirOperation op = ops.items[i];
    ap_origin origin = ap_origin_of(op);
    origin.micro = ap_int_attr(program->context, 0);
    if (is_late(&l, op))
      AP_TRY(give_totals(&l, op));
    else if (known_of(&l, mlirOperationGetResult(op, 0))->varies)
      ap_set_origin(op, &origin);
  }
  int64_t *sizes; /* all of the first */
  AP_TRY_NEW(&program->arena, sizes, l.count, &program->error);
  ap_set(function, "ap.micro_batches", mlirDenseI64ArrayGet(program->context, l.count, sizes));
  return AP_OK;
}
