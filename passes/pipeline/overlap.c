/* Reorders each job so that collectives are few and have compute to overlap with.
 *
 *   - An input gradient's collective goes before the weight gradients' products beside it.
 *   - The collectives of a layer's gradients, or of the optimizer, wait for each other and go as
 *     one bucket, as soon as the layer is done.
 *   - A layer's weights are gathered as one bucket, a layer ahead. */
#include "base/checked.h"
#include "passes/pipeline/pipeline.h"

/* The limit on bytes is for ops that name no layer. */
enum { MAX_MEMBERS = 32, MAX_BUCKET_BYTES = 16 << 20 };

/* Collectives with equal keys can share a call. Has no padding. */
typedef struct bucket_key {
  const ap_op_def *def;
  const ap_mesh *mesh;
  ap_axes group;
  ap_dtype dtype;
  int64_t reduction;
} bucket_key;

/* Collectives that are about to be issued together, in one bucket for each key. */
typedef struct batch {
  ap_operations members;
  AP_VEC(bucket_key) keys;
  MlirStringRef layer;
  int64_t bytes;
} batch;

typedef struct ordering {
  ap_program *program;
  MlirOperation function;
  ap_map weight_gradients;
  int64_t num_buckets;
} ordering;

#define TRY_APPEND(o, list, item)                                                                  \
  AP_TRY_PUSH(&(o)->program->arena, (list), &(o)->program->error, (item))

static ap_status append_all(ordering *o, ap_operations *list, ap_operations *moved) {
  for (int64_t i = 0; i < moved->count; i++)
    TRY_APPEND(o, list, moved->items[i]);
  *moved = (ap_operations){0};
  return AP_OK;
}

static bool is_collective(ordering *o, MlirOperation op) {
  return ap_row_of(o->program, op)->form == AP_FORM_COLLECTIVE;
}

/* Adds to `held` the results of an op that is put off, and the arguments that it has yet to read.
 */
static ap_status hold(ordering *o, ap_map *held, MlirOperation op) {
  intptr_t num_results = mlirOperationGetNumResults(op);
  for (intptr_t i = -mlirOperationGetNumOperands(op); i < num_results; i++) {
    MlirValue value = i < 0 ? mlirOperationGetOperand(op, -1 - i) : mlirOperationGetResult(op, i);
    bool counts = i >= 0 || (num_results > 0 && mlirValueIsABlockArgument(value));
    if (counts && !ap_map_insert(held, &o->program->arena, &value, sizeof value, 0, NULL))
      return ap_out_of_memory(&o->program->error);
  }
  return AP_OK;
}

/* For its operands; and an update, for the ops that read what it overwrites. */
static bool must_wait(const ap_map *held, MlirOperation op) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++) {
    MlirValue value = mlirOperationGetOperand(op, i);
    if (ap_map_find(held, &value, sizeof value) &&
        (mlirValueIsAOpResult(value) || ap_is(op, "ap.update")))
      return true;
  }
  return false;
}

/* Whether a collective of the activations' gradients comes before the next heavy op among them. */
static bool collective_is_next(ordering *o, const ap_operations *job, int64_t from) {
  for (int64_t i = from; i < job->count; i++) {
    MlirOperation op = job->items[i];
    if (!ap_is_in(&o->weight_gradients, op) &&
        (is_collective(o, op) || ap_is_heavy_op(o->program, op)))
      return is_collective(o, op);
  }
  return false;
}

static ap_status sink_weight_gradients(ordering *o, ap_operations *job) {
  ap_operations order = {0}, held = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    bool is_for_weights = ap_is_in(&o->weight_gradients, op);
    bool waits =
        is_for_weights && (held.count > 0 || (ap_row_of(o->program, op)->form == AP_FORM_CONTRACT &&
                                              collective_is_next(o, job, i + 1)));
    TRY_APPEND(o, waits ? &held : &order, op);
    if (!is_for_weights && is_collective(o, op))
      AP_TRY(append_all(o, &order, &held));
  }
  *job = order;
  return append_all(o, job, &held);
}

static bool is_full(const batch *b, MlirStringRef layer) {
  return b->members.count > 0 &&
         (b->members.count == MAX_MEMBERS || !mlirStringRefEqual(b->layer, layer) ||
          (layer.length == 0 && b->bytes >= MAX_BUCKET_BYTES));
}

static ap_status join(ordering *o, batch *b, MlirOperation handle, MlirStringRef layer) {
  ap_op op;
  ap_step step;
  AP_TRY(ap_read_op(o->program, handle, &op));
  const ap_type *from = op.tensors[0], *to = op.tensors[1];
  ap_step_match(op.def->step, from, to, &step);
  /* One between meshes has no key, and goes alone. */
  bucket_key key = {op.def, from->layout.mesh == to->layout.mesh ? to->layout.mesh : NULL,
                    step.group, to->dtype, from->layout.reduction};
  TRY_APPEND(o, &b->members, handle);
  TRY_APPEND(o, &b->keys, key);
  b->layer = layer;
  b->bytes += ap_max(ap_type_block_bytes(from), ap_type_block_bytes(to));
  return AP_OK;
}

static ap_status issue(ordering *o, batch *b, ap_operations *order) {
  for (int64_t i = 0; i < b->members.count; i++) {
    int64_t start = order->count;
    for (int64_t j = i; j < b->members.count; j++)
      if (b->members.items[j].ptr &&
          (j == i || (b->keys.items[i].mesh &&
                      memcmp(&b->keys.items[i], &b->keys.items[j], sizeof(bucket_key)) == 0))) {
        TRY_APPEND(o, order, b->members.items[j]);
        b->members.items[j].ptr = NULL;
      }
    for (int64_t j = start; order->count - start > 1 && j < order->count; j++)
      ap_set(order->items[j], "ap.bucket", ap_int_attr(o->program->context, o->num_buckets));
    o->num_buckets += order->count - start > 1;
  }
  *b = (batch){0};
  return AP_OK;
}

/* A step of a route that follows a bucket's member is bucketed in turn, with its like. */
static ap_status bucket_late(ordering *o, const ap_operations *job, bool any_collective,
                             ap_operations *order) {
  batch open = {0};
  ap_operations waiting = {0};
  ap_map unready = {0};
  for (int64_t i = 0; i <= job->count; i++) {
    MlirOperation op = i < job->count ? job->items[i] : (MlirOperation){0};
    MlirStringRef layer = op.ptr && !any_collective ? ap_layer_of(op) : ap_ref("");
    if (op.ptr && must_wait(&unready, op)) {
      TRY_APPEND(o, &waiting, op);
      AP_TRY(hold(o, &unready, op));
      continue;
    }
    if (open.members.count > 0 && (!op.ptr || is_full(&open, layer))) {
      AP_TRY(issue(o, &open, order));
      AP_TRY(bucket_late(o, &waiting, any_collective, order));
      waiting = (ap_operations){0};
      unready = (ap_map){0};
    }
    if (op.ptr && is_collective(o, op) && (any_collective || ap_is_in(&o->weight_gradients, op))) {
      AP_TRY(join(o, &open, op, layer));
      AP_TRY(hold(o, &unready, op));
    } else if (op.ptr) {
      TRY_APPEND(o, order, op);
    }
  }
  return AP_OK;
}

/* Whether the value is a parameter, or is made from one by the local ops in `ready`. */
static bool is_stored_weight(const ordering *o, const ap_map *ready, MlirValue value) {
  MlirOperation producer = ap_producer_of(value);
  return producer.ptr
             ? ap_is_in(ready, producer)
             : ap_argument_is(o->function, mlirBlockArgumentGetArgNumber(value), "ap.param");
}

typedef struct fetch {
  batch gathers;
  int64_t first_use; /* the place of its first gather */
} fetch;

typedef AP_VEC(fetch) fetches;

/* Appends the ops that `reader` depends on, unless they are in the order already. */
static ap_status append_sources(ordering *o, ap_map *placed, ap_operations *order,
                                MlirOperation reader) {
  MlirOperation producer = ap_producer_of(mlirOperationGetOperand(reader, 0));
  if (!producer.ptr || ap_is_in(placed, producer))
    return AP_OK;
  AP_TRY(append_sources(o, placed, order, producer));
  TRY_APPEND(o, order, producer);
  return ap_put_in(o->program, placed, producer);
}

static ap_status find_fetches(ordering *o, const ap_operations *job, ap_map *placed,
                              fetches *found) {
  ap_map ready = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    if (mlirOperationGetNumOperands(op) != 1 || ap_is_heavy_op(o->program, op) ||
        !is_stored_weight(o, &ready, mlirOperationGetOperand(op, 0)))
      continue;
    if (!is_collective(o, op)) {
      AP_TRY(ap_put_in(o->program, &ready, op));
      continue;
    }
    if (found->count == 0 || is_full(&found->items[found->count - 1].gathers, ap_layer_of(op)))
      TRY_APPEND(o, found, (fetch){.first_use = i});
    fetch *last = &found->items[found->count - 1];
    AP_TRY(join(o, &last->gathers, op, ap_layer_of(op)));
    AP_TRY(ap_put_in(o->program, placed, op));
  }
  return AP_OK;
}

static ap_status prefetch_weights(ordering *o, ap_operations *job) {
  ap_map placed = {0};
  fetches found = {0};
  ap_operations order = {0};
  AP_TRY(find_fetches(o, job, &placed, &found));
  for (int64_t i = 0, next = 0; i < job->count; i++) {
    for (; next < found.count && (next == 0 || found.items[next - 1].first_use <= i); next++) {
      batch *gathers = &found.items[next].gathers;
      for (int64_t j = 0; j < gathers->members.count; j++)
        AP_TRY(append_sources(o, &placed, &order, gathers->members.items[j]));
      AP_TRY(issue(o, gathers, &order));
    }
    if (!ap_is_in(&placed, job->items[i]))
      TRY_APPEND(o, &order, job->items[i]);
    AP_TRY(ap_put_in(o->program, &placed, job->items[i]));
  }
  *job = order;
  return AP_OK;
}

/* Moves the updates, and what only they need, from `job` to `updates`. Kept apart, they cannot
 * overtake a result or a gradient that still has to read a parameter. */
static ap_status split_off_updates(ordering *o, ap_operations *job, ap_operations *updates) {
  ap_map set = {0};
  for (int64_t i = job->count - 1; i >= 0; i--) {
    MlirOperation op = job->items[i];
    bool belongs = mlirOperationGetNumResults(op) > 0 || ap_is(op, "ap.update");
    for (intptr_t j = 0; j < mlirOperationGetNumResults(op); j++)
      AP_FOR_EACH_USE (use, mlirOperationGetResult(op, j))
        belongs &= ap_is_in(&set, mlirOpOperandGetOwner(use));
    if (belongs)
      AP_TRY(ap_put_in(o->program, &set, op));
  }
  ap_operations others = {0};
  for (int64_t i = 0; i < job->count; i++)
    TRY_APPEND(o, ap_is_in(&set, job->items[i]) ? updates : &others, job->items[i]);
  *job = others;
  return AP_OK;
}

static ap_status reorder(ordering *o, ap_operations job, int64_t role) {
  bool runs_once = ap_runs_once(role);
  ap_operations order = {0};
  if (role == AP_ROLE_BACKWARD)
    AP_TRY(sink_weight_gradients(o, &job));
  ap_operations updates = {0};
  if (role == AP_ROLE_OPTIMIZER)
    AP_TRY(split_off_updates(o, &job, &updates));
  AP_TRY(bucket_late(o, &job, runs_once, &order));
  AP_TRY(bucket_late(o, &updates, runs_once, &order));
  if (!runs_once)
    AP_TRY(prefetch_weights(o, &order));
  for (int64_t i = 0; i < order.count; i++)
    mlirOperationMoveBefore(order.items[i], ap_return_of(o->function));
  return AP_OK;
}

ap_status ap_overlap(ap_program *program, MlirOperation function, const ap_options *options) {
  ordering o = {.program = program, .function = function};
  ap_operations ops;
  AP_TRY(ap_schedule_jobs(program, function, options));
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  ops.count--;
  for (int64_t i = 0; i < ops.count; i++) {
    ap_op op;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    mlirOperationRemoveAttributeByName(op.handle, ap_ref("ap.bucket"));
  }
  AP_TRY(ap_find_weight_gradients(program, &ops, &o.weight_gradients));
  for (int64_t first = 0, end = 0; first < ops.count; first = end) {
    ap_job_key job = ap_job_of(ops.items[first]);
    while (end < ops.count && ap_is_in_job(ops.items[end], &job))
      end++;
    AP_TRY(reorder(&o, (ap_operations){&ops.items[first], end - first, end - first}, job.role));
  }
  return AP_OK;
}
