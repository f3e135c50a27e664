/* Collectives that share a call. Those of a layer's gradients wait for each other, and go as soon
 * as the layer is done. */
#include "base/checked.h"
#include "passes/pipeline/overlap.h"

/* The bytes at which a bucket ends, where layers do not end it. */
enum { MAX_MEMBERS = 32, MAX_BUCKET_BYTES = 16 << 20 };

/* Collectives with equal keys can share a call. Has no padding. */
typedef struct bucket_key {
  const ap_op_def *def;
  const ap_mesh *mesh;
  ap_axes group;
  ap_dtype dtype;
  int64_t reduction;
} bucket_key;

typedef struct ap_batch_member {
  MlirOperation op; /* null once it is issued */
  bucket_key key;
} member;

ap_status ap_hold(ap_ordering *o, ap_map *held, MlirOperation op) {
  intptr_t num_results = mlirOperationGetNumResults(op);
  for (intptr_t i = -mlirOperationGetNumOperands(op); i < num_results; i++) {
    MlirValue value = i < 0 ? mlirOperationGetOperand(op, -1 - i) : mlirOperationGetResult(op, i);
    bool counts = i >= 0 || (num_results > 0 && mlirValueIsABlockArgument(value));
    if (counts && !ap_map_insert(held, &o->program->arena, &value, sizeof value, 0, NULL))
      return ap_out_of_memory(&o->program->error);
  }
  return AP_OK;
}

bool ap_must_wait(const ap_ordering *o, const ap_map *held, MlirOperation op) {
  for (intptr_t i = 0; held->count > 0 && i < mlirOperationGetNumOperands(op); i++) {
    MlirValue value = mlirOperationGetOperand(op, i);
    if (ap_map_find(held, &value, sizeof value) &&
        (mlirValueIsAOpResult(value) || ap_has_form(o->program, op, AP_FORM_UPDATE)))
      return true;
  }
  return false;
}

bool ap_batch_is_full(const ap_batch *b, MlirStringRef layer) {
  return b->members.count > 0 &&
         (b->members.count == MAX_MEMBERS || !mlirStringRefEqual(b->layer, layer) ||
          (layer.length == 0 && b->bytes >= MAX_BUCKET_BYTES));
}

ap_status ap_batch_join(ap_ordering *o, ap_batch *b, MlirOperation collective,
                        MlirStringRef layer) {
  ap_op op;
  ap_step step;
  AP_TRY(ap_read_op(o->program, collective, &op));
  const ap_type *from = op.tensors[0], *to = op.tensors[1];
  ap_step_match(op.def->step, from, to, &step);
  /* One between meshes has no key, and goes alone. */
  member joined = {collective,
                   {op.def, from->layout.mesh == to->layout.mesh ? to->layout.mesh : NULL,
                    step.group, to->dtype, from->layout.reduction}};
  AP_TRY_APPEND(o, &b->members, joined);
  b->layer = layer;
  b->bytes += ap_max(ap_type_block_bytes(from), ap_type_block_bytes(to));
  return AP_OK;
}

ap_status ap_batch_issue(ap_ordering *o, ap_batch *b, ap_operations *order) {
  for (int64_t i = 0; i < b->members.count; i++) {
    const bucket_key *key = &b->members.items[i].key;
    int64_t start = order->count;
    for (int64_t j = i; j < b->members.count; j++) {
      member *other = &b->members.items[j];
      if (other->op.ptr && (j == i || (key->mesh && memcmp(key, &other->key, sizeof *key) == 0))) {
        AP_TRY_APPEND(o, order, other->op);
        other->op.ptr = NULL;
      }
    }
    for (int64_t j = start; order->count - start > 1 && j < order->count; j++)
      ap_set(order->items[j], "ap.bucket", ap_int_attr(o->program->context, o->num_buckets));
    o->num_buckets += order->count - start > 1;
  }
  *b = (ap_batch){0};
  return AP_OK;
}

typedef struct bucketing {
  ap_ordering *ordering;
  const ap_operations *job;
  bool runs_once;
  int64_t next_member; /* the place of the next collective to go in a bucket, once looked for */
  ap_batch open;
  ap_operations waiting; /* for the open batch */
  ap_operations put_off; /* they waited for the batch before it */
  ap_map unready;        /* what all three hold */
} bucketing;

static bool is_member(const bucketing *b, MlirOperation op) {
  return ap_is_collective(b->ordering, op) &&
         (b->runs_once || ap_is_in(&b->ordering->weight_gradients, op));
}

/* In a job that runs once, layers only keep a bucket from ending, and only where that is cheap. */
static MlirStringRef layer_of(const bucketing *b, MlirOperation op) {
  return b->runs_once && !b->ordering->has_streams ? ap_ref("") : ap_layer_of(op);
}

/* A layer's last weight gradient may come after the next layer's first ops. */
static bool layer_goes_on(bucketing *b, int64_t place) {
  const ap_operations *job = b->job;
  b->next_member = ap_max(b->next_member, place);
  while (b->next_member < job->count && !is_member(b, job->items[b->next_member]))
    b->next_member++;
  return b->next_member < job->count &&
         !ap_batch_is_full(&b->open, ap_layer_of(job->items[b->next_member]));
}

static bool is_due(bucketing *b, int64_t place) {
  if (!ap_batch_is_full(&b->open, layer_of(b, b->job->items[place])))
    return false;
  return b->runs_once ? b->open.members.count == MAX_MEMBERS || b->open.bytes >= MAX_BUCKET_BYTES
                      : !layer_goes_on(b, place);
}

/* What waited is bucketed in turn, as is the next step of a route. Compute that needs a bucket
 * would stall on it, so with streams that is put off until the next bucket has gone. */
static ap_status close_batch(bucketing *b, bool is_last, ap_operations *order) {
  ap_ordering *o = b->ordering;
  ap_operations ready = b->put_off, waiting = b->waiting;
  b->put_off = b->waiting = (ap_operations){0};
  b->unready = (ap_map){0};
  for (int64_t i = 0; i < waiting.count; i++) {
    MlirOperation op = waiting.items[i];
    bool stalls = !ap_is_collective(o, op) && !ap_has_form(o->program, op, AP_FORM_RESHAPE);
    bool waits = o->has_streams && !is_last && (stalls || ap_must_wait(o, &b->unready, op));
    AP_TRY_APPEND(o, waits ? &b->put_off : &ready, op);
    if (waits)
      AP_TRY(ap_hold(o, &b->unready, op));
  }
  AP_TRY(ap_batch_issue(o, &b->open, order));
  return ap_bucket_late(o, &ready, b->runs_once, order);
}

ap_status ap_bucket_late(ap_ordering *o, const ap_operations *job, bool runs_once,
                         ap_operations *order) {
  bucketing b = {.ordering = o, .job = job, .runs_once = runs_once};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    if (ap_must_wait(o, &b.unready, op)) {
      AP_TRY_APPEND(o, &b.waiting, op);
      AP_TRY(ap_hold(o, &b.unready, op));
      continue;
    }
    if (b.open.members.count > 0 && is_due(&b, i))
      AP_TRY(close_batch(&b, false, order));
    if (is_member(&b, op)) {
      AP_TRY(ap_batch_join(o, &b.open, op, layer_of(&b, op)));
      AP_TRY(ap_hold(o, &b.unready, op));
    } else {
      AP_TRY_APPEND(o, order, op);
    }
  }
  return b.unready.count > 0 || b.put_off.count > 0 ? close_batch(&b, true, order) : AP_OK;
}
