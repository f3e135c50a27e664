/* Reorders each job so that collectives are few and have compute to overlap with. overlap.h lists
 * the parts. This one moves the weight gradients: nothing in the backward pass waits for their
 * products, so those run during the collectives of the activations' gradients. */
#include "passes/pipeline/overlap.h"

#include <math.h>

#include "ir/buffers.h"

/* How many other products a weight gradient may let pass, while it keeps its operands alive. */
enum { MAX_PRODUCTS_PASSED = 4 };

static ap_status append_all(ap_ordering *o, ap_operations *list, ap_operations *moved) {
  for (int64_t i = 0; i < moved->count; i++)
    AP_TRY_APPEND(o, list, moved->items[i]);
  *moved = (ap_operations){0};
  return AP_OK;
}

/* Whether its pass stalls on it. With streams, it does not if only a weight gradient needs it. */
static bool is_awaited(const ap_ordering *o, MlirOperation op) {
  if (!o->has_streams || !ap_moves_activations(o, op))
    return ap_moves_activations(o, op);
  AP_FOR_EACH_USE (use, mlirOperationGetResult(op, 0))
    if (!ap_is_in(&o->weight_gradients, mlirOpOperandGetOwner(use)))
      return true;
  return false;
}

/* Without streams nothing is gained by waiting long, so no heavy op is passed. */
static bool collective_is_near(const ap_ordering *o, const ap_operations *job, int64_t from) {
  int passed = 0;
  for (int64_t i = from; i < job->count && passed <= MAX_PRODUCTS_PASSED; i++) {
    MlirOperation op = job->items[i];
    if (ap_is_in(&o->weight_gradients, op))
      continue;
    if (is_awaited(o, op))
      return true;
    if (!o->has_streams && ap_is_heavy_op(o->program, op))
      return false;
    passed += ap_is_product(o, op);
  }
  return false;
}

/* Weight gradients that wait for a collective to hide, each with the ops that follow from it. */
typedef struct reserve {
  ap_operations ops;
  int64_t next;
  ap_map values;
  bool is_left_over; /* from a collective that needed only some of them */
} reserve;

/* Appends products until they take that long. */
static ap_status release(ap_ordering *o, reserve *r, double seconds, ap_operations *order) {
  for (; r->next < r->ops.count; r->next++) {
    ap_op op;
    AP_TRY(ap_read_op(o->program, r->ops.items[r->next], &op));
    if (op.def->form == AP_FORM_CONTRACT && seconds <= 0) {
      r->is_left_over = true;
      return AP_OK;
    }
    if (op.def->form == AP_FORM_CONTRACT)
      seconds -= ap_product_seconds(o, &op, 1);
    AP_TRY_APPEND(o, order, op.handle);
  }
  *r = (reserve){0};
  return AP_OK;
}

/* What one collective leaves over serves the next, as the gather after sequence parallelism's
 * reduce-scatter, unless other heavy work comes first. */
static ap_status sink_weight_gradients(ap_ordering *o, ap_operations *job) {
  ap_operations order = {0};
  reserve r = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    bool is_product = ap_is_product(o, op);
    if (r.is_left_over && (is_product || ap_has_form(o->program, op, AP_FORM_KERNEL)))
      AP_TRY(release(o, &r, INFINITY, &order));
    bool waits = ap_is_in(&o->weight_gradients, op) &&
                 (ap_must_wait(o, &r.values, op) || (is_product && collective_is_near(o, job, i)));
    AP_TRY_APPEND(o, waits ? &r.ops : &order, op);
    if (waits)
      AP_TRY(ap_hold(o, &r.values, op));
    if (r.ops.count == 0 || !is_awaited(o, op))
      continue;
    ap_op collective;
    AP_TRY(ap_read_op(o->program, op, &collective));
    AP_TRY(release(o, &r, o->has_streams ? ap_collective_seconds(o, &collective, 1) : INFINITY,
                   &order));
  }
  *job = order;
  return release(o, &r, INFINITY, job);
}

/* Whether the job stalls on a collective from that place on, before it has a product to run. */
static bool stalls_next(const ap_ordering *o, const ap_operations *job, int64_t from) {
  for (int64_t i = from; i < job->count && !ap_is_product(o, job->items[i]); i++)
    if (is_awaited(o, job->items[i]))
      return true;
  return false;
}

/* Collectives run in turn, so one that the job stalls on goes before a bucket and not behind it. */
static ap_status give_way(ap_ordering *o, const ap_operations *job, ap_operations *order) {
  ap_operations buckets = {0};
  ap_map held = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    if (ap_is_collective(o, op) && !ap_moves_activations(o, op) &&
        (buckets.count > 0 || stalls_next(o, job, i))) {
      AP_TRY_APPEND(o, &buckets, op);
      AP_TRY(ap_hold(o, &held, op));
      continue;
    }
    if (buckets.count > 0 && (ap_must_wait(o, &held, op) || !stalls_next(o, job, i))) {
      AP_TRY(append_all(o, order, &buckets));
      held = (ap_map){0};
    }
    AP_TRY_APPEND(o, order, op);
  }
  return append_all(o, order, &buckets);
}

/* Without micro-batches a gradient is final as it appears, so its reduction need not wait for the
 * optimizer's job. */
static ap_status reduce_early(ap_ordering *o, const ap_operations *ops) {
  for (int64_t i = 0; i < ops->count; i++) {
    if (ap_role_of(ops->items[i]) != AP_ROLE_OPTIMIZER || !ap_is_collective(o, ops->items[i]))
      continue;
    ap_op op;
    AP_TRY(ap_read_op(o->program, ops->items[i], &op));
    MlirOperation producer = ap_producer_of(mlirOperationGetOperand(op.handle, 0));
    if (!ap_is_in(&o->weight_gradients, producer) || ap_job_of(producer).is_inbound ||
        op.tensors[0]->layout.mesh != op.tensors[1]->layout.mesh)
      continue;
    ap_origin origin = ap_origin_of(producer);
    ap_set_origin(op.handle, &origin);
    mlirOperationMoveAfter(op.handle, producer);
    AP_TRY(ap_put_in(o->program, &o->weight_gradients, op.handle));
  }
  return AP_OK;
}

/* Moves the updates, and what only they need, from `job` to `updates`. Kept apart, they cannot
 * overtake a result or a gradient that still has to read a parameter. */
static ap_status split_off_updates(ap_ordering *o, ap_operations *job, ap_operations *updates) {
  ap_map set = {0};
  for (int64_t i = job->count - 1; i >= 0; i--) {
    MlirOperation op = job->items[i];
    bool belongs =
        mlirOperationGetNumResults(op) > 0 || ap_has_form(o->program, op, AP_FORM_UPDATE);
    for (intptr_t j = 0; j < mlirOperationGetNumResults(op); j++)
      AP_FOR_EACH_USE (use, mlirOperationGetResult(op, j))
        belongs &= ap_is_in(&set, mlirOpOperandGetOwner(use));
    if (belongs)
      AP_TRY(ap_put_in(o->program, &set, op));
  }
  ap_operations others = {0};
  for (int64_t i = 0; i < job->count; i++)
    AP_TRY_APPEND(o, ap_is_in(&set, job->items[i]) ? updates : &others, job->items[i]);
  *job = others;
  return AP_OK;
}

static ap_status append_with_sources(ap_ordering *o, ap_map *put_off, MlirOperation op,
                                     ap_operations *order) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++) {
    MlirOperation source = ap_producer_of(mlirOperationGetOperand(op, i));
    bool *is_due = ap_map_find(put_off, &source, sizeof source);
    if (is_due && !*is_due) {
      *is_due = true;
      AP_TRY(append_with_sources(o, put_off, source, order));
    }
  }
  AP_TRY_APPEND(o, order, op);
  return AP_OK;
}

/* Sums over the micro-batches stand in the order of the backward pass. They are reduced in the
 * order that the optimizer reads them, or its first op would wait for them all. */
static ap_status reduce_on_demand(ap_ordering *o, ap_operations *job) {
  ap_operations order = {0};
  ap_map put_off = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    bool waits = ap_has_form(o->program, op, AP_FORM_ACCUMULATE) ||
                 (ap_is_collective(o, op) &&
                  ap_is_in(&put_off, ap_producer_of(mlirOperationGetOperand(op, 0))));
    if (!waits)
      AP_TRY(append_with_sources(o, &put_off, op, &order));
    else if (!ap_map_insert(&put_off, &o->program->arena, &op, sizeof op, sizeof(bool), NULL))
      return ap_out_of_memory(&o->program->error);
  }
  for (int64_t i = 0; i < job->count; i++) {
    const bool *is_due = ap_map_find(&put_off, &job->items[i], sizeof(MlirOperation));
    if (is_due && !*is_due)
      AP_TRY_APPEND(o, &order, job->items[i]);
  }
  *job = order;
  return AP_OK;
}

static ap_status order_prologue(ap_ordering *o, ap_operations job, ap_operations *order) {
  ap_operations fetching = {0};
  AP_TRY(ap_split_off_fetches(o, &job, &fetching));
  AP_TRY(ap_bucket_late(o, &job, true, order));
  return ap_prefetch_weights(o, &fetching, true, order);
}

static ap_status order_optimizer(ap_ordering *o, ap_operations job, ap_operations *order) {
  ap_operations updates = {0};
  AP_TRY(split_off_updates(o, &job, &updates));
  if (o->has_streams)
    AP_TRY(reduce_on_demand(o, &job));
  AP_TRY(ap_bucket_late(o, &job, true, order));
  return ap_bucket_late(o, &updates, true, order);
}

static ap_status order_pass(ap_ordering *o, ap_operations job, int64_t role, ap_operations *order) {
  ap_operations bucketed = {0}, fetched = {0};
  if (role == AP_ROLE_BACKWARD)
    AP_TRY(sink_weight_gradients(o, &job));
  AP_TRY(ap_bucket_late(o, &job, false, &bucketed));
  AP_TRY(ap_prefetch_weights(o, &bucketed, false, &fetched));
  return o->has_streams ? give_way(o, &fetched, order) : append_all(o, order, &fetched);
}

static ap_status reorder(ap_ordering *o, ap_operations job, int64_t role) {
  ap_operations order = {0};
  AP_TRY(role == AP_ROLE_PROLOGUE    ? order_prologue(o, job, &order)
         : role == AP_ROLE_OPTIMIZER ? order_optimizer(o, job, &order)
                                     : order_pass(o, job, role, &order));
  for (int64_t i = 0; i < order.count; i++)
    mlirOperationMoveBefore(order.items[i], o->end);
  return o->has_streams && !ap_runs_once(role) ? ap_cut_into_pieces(o, &order) : AP_OK;
}

/* All but the return and the updates of buffers, which stay last. */
static ap_status list_ops(ap_ordering *o, ap_operations *out_ops) {
  AP_TRY(
      ap_list_operations(ap_body_of(o->function), &o->program->arena, &o->program->error, out_ops));
  out_ops->count--;
  while (out_ops->count > 0 && ap_updates_buffers(o->program, out_ops->items[out_ops->count - 1]))
    out_ops->count--;
  o->end = out_ops->items[out_ops->count];
  return AP_OK;
}

AP_DEFINE_PASS(ap_overlap) {
  ap_ordering o = {.program = program,
                   .function = function,
                   .has_streams = options->values.target == AP_TARGET_CUDA,
                   .cluster = ap_cluster_in(&options->values),
                   .switches = options->values.switches,
                   .num_pieces = options->values.overlap_pieces};
  ap_operations ops;
  AP_TRY(list_ops(&o, &ops));
  for (int64_t i = 0; i < ops.count; i++) {
    ap_op op;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    mlirOperationRemoveAttributeByName(op.handle, ap_ref("ap.bucket"));
  }
  AP_TRY(ap_find_weights(&o, &ops));
  AP_TRY(ap_find_weight_gradients(program, &ops, &o.weight_gradients));
  if (o.has_streams) {
    AP_TRY(reduce_early(&o, &ops));
    AP_TRY(list_ops(&o, &ops));
  }
  for (int64_t first = 0, end = 0; first < ops.count; first = end) {
    ap_job_key job = ap_job_of(ops.items[first]);
    while (end < ops.count && ap_is_in_job(ops.items[end], &job))
      end++;
    AP_TRY(reorder(&o, (ap_operations){&ops.items[first], end - first, end - first}, job.role));
  }
  if (o.has_dead_ops)
    ap_erase_unused(program, function, false);
  return AP_OK;
}
