/* A layer's weights are gathered as one bucket, a layer ahead. Those that are gathered once a step
 * end the prologue, in the order of their use, and so arrive during the first forward pass. */
#include "base/checked.h"
#include "passes/pipeline/overlap.h"

/* A layer without a product, such as a last norm, hides nothing. This many are looked past. */
enum { MAX_LIGHT_LAYERS = 2 };

typedef struct fetch {
  ap_batch gathers;
  ap_operations ops;       /* the same, as a list */
  int64_t first_use;       /* the place of its first gather */
  int64_t products_before; /* that place */
} fetch;

typedef AP_VEC(fetch) fetches;

static MlirOperation source_of(MlirOperation op) {
  return ap_producer_of(mlirOperationGetOperand(op, 0));
}

ap_status ap_find_weights(ap_ordering *o, const ap_operations *ops) {
  for (int64_t i = 0; i < ops->count; i++) {
    MlirOperation op = ops->items[i];
    if (mlirOperationGetNumOperands(op) != 1 || mlirOperationGetNumResults(op) != 1 ||
        ap_is_heavy_op(o->program, op) || ap_has_form(o->program, op, AP_FORM_ACCUMULATE))
      continue;
    MlirValue operand = mlirOperationGetOperand(op, 0);
    if (source_of(op).ptr ? ap_is_in(&o->weights, source_of(op))
                          : ap_is_weight(o->function, mlirBlockArgumentGetArgNumber(operand)))
      AP_TRY(ap_put_in(o->program, &o->weights, op));
  }
  return AP_OK;
}

/* Null if the op's operand is there when its job starts. */
static MlirOperation source_in_job(MlirOperation op) {
  ap_job_key job = ap_job_of(op);
  return source_of(op).ptr && ap_is_in_job(source_of(op), &job) ? source_of(op)
                                                                : (MlirOperation){0};
}

/* Whether it is a weight's first collective in its job, and so could start the job. */
static bool is_fetch(const ap_ordering *o, MlirOperation op) {
  if (!ap_is_collective(o, op) || !ap_is_in(&o->weights, op))
    return false;
  do
    op = source_in_job(op);
  while (op.ptr && !ap_is_collective(o, op));
  return !op.ptr;
}

static bool only_feeds_a_fetch(const ap_ordering *o, MlirOperation op) {
  if (!ap_is_in(&o->weights, op))
    return false;
  ap_job_key job = ap_job_of(op);
  MlirOperation user = ap_only_user(mlirOperationGetResult(op, 0));
  return user.ptr && is_fetch(o, user) && ap_is_in_job(user, &job);
}

ap_status ap_split_off_fetches(ap_ordering *o, ap_operations *job, ap_operations *out_fetching) {
  ap_operations others = {0};
  ap_map held = {0};
  for (int64_t i = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    bool belongs = is_fetch(o, op) || only_feeds_a_fetch(o, op) || ap_must_wait(o, &held, op);
    AP_TRY_APPEND(o, belongs ? out_fetching : &others, op);
    if (belongs)
      AP_TRY(ap_hold(o, &held, op));
  }
  *job = others;
  return AP_OK;
}

static ap_status type_moved(ap_ordering *o, MlirOperation collective, const ap_type **out_type) {
  return ap_value_type(o->program, mlirOperationGetResult(collective, 0), out_type);
}

static ap_status add_gather(ap_ordering *o, fetches *list, MlirOperation op, MlirStringRef layer,
                            fetch fresh) {
  if (list->count == 0 || ap_batch_is_full(&list->items[list->count - 1].gathers, layer))
    AP_TRY_APPEND(o, list, fresh);
  fetch *last = &list->items[list->count - 1];
  AP_TRY_APPEND(o, &last->ops, op);
  return ap_batch_join(o, &last->gathers, op, layer);
}

/* A bucket has one dtype. So among bf16 weights, the f32 vectors of all layers go together. They
 * do as well where all is fetched at once. */
static ap_status find_fetches(ap_ordering *o, const ap_operations *job, bool at_once,
                              fetches *vectors, fetches *layers) {
  const ap_type *type;
  bool pools = at_once;
  for (int64_t i = 0; i < job->count && !pools; i++)
    if (is_fetch(o, job->items[i])) {
      AP_TRY(type_moved(o, job->items[i], &type));
      pools = type->dtype == AP_BF16;
    }
  for (int64_t i = 0, products = 0; i < job->count; i++) {
    MlirOperation op = job->items[i];
    products += ap_is_product(o, op);
    if (!is_fetch(o, op))
      continue;
    AP_TRY(type_moved(o, op, &type));
    if (pools && type->dtype == AP_F32 && ap_is_small_vector(type))
      AP_TRY(add_gather(o, vectors, op, ap_ref(""), (fetch){0}));
    else
      AP_TRY(add_gather(o, layers, op, ap_layer_of(op),
                        (fetch){.first_use = i, .products_before = products}));
  }
  return AP_OK;
}

/* The place before which a fetch is issued. Without streams, to be early only costs memory. */
static int64_t due_place(const ap_ordering *o, const fetches *layers, int64_t index) {
  if (!o->has_streams)
    return layers->items[index].first_use;
  int64_t ahead = index - 1;
  while (ahead >= ap_max(index - MAX_LIGHT_LAYERS, 0) &&
         layers->items[ahead].products_before == layers->items[index].products_before)
    ahead--;
  return ahead < 0 ? 0 : layers->items[ahead].first_use;
}

/* Appends the ops of its job that `reader` depends on, unless they are in the order already. */
static ap_status append_sources(ap_ordering *o, ap_map *placed, ap_operations *order,
                                MlirOperation reader) {
  MlirOperation source = source_in_job(reader);
  if (!source.ptr || ap_is_in(placed, source))
    return AP_OK;
  AP_TRY(append_sources(o, placed, order, source));
  AP_TRY_APPEND(o, order, source);
  return ap_put_in(o->program, placed, source);
}

static ap_status issue(ap_ordering *o, fetch *due, ap_map *placed, ap_operations *order) {
  for (int64_t i = 0; i < due->ops.count; i++) {
    AP_TRY(append_sources(o, placed, order, due->ops.items[i]));
    AP_TRY(ap_put_in(o->program, placed, due->ops.items[i]));
  }
  return ap_batch_issue(o, &due->gathers, order);
}

ap_status ap_prefetch_weights(ap_ordering *o, const ap_operations *job, bool at_once,
                              ap_operations *order) {
  fetches vectors = {0}, layers = {0};
  ap_map placed = {0};
  AP_TRY(find_fetches(o, job, at_once, &vectors, &layers));
  for (int64_t i = 0; i < order->count; i++)
    AP_TRY(ap_put_in(o->program, &placed, order->items[i]));
  for (int64_t i = 0; i < vectors.count; i++)
    AP_TRY(issue(o, &vectors.items[i], &placed, order));
  for (int64_t i = 0, next = 0; i < job->count; i++) {
    for (; next < layers.count && (at_once || due_place(o, &layers, next) <= i); next++)
      AP_TRY(issue(o, &layers.items[next], &placed, order));
    if (!ap_is_in(&placed, job->items[i]))
      AP_TRY_APPEND(o, order, job->items[i]);
    AP_TRY(ap_put_in(o->program, &placed, job->items[i]));
  }
  return AP_OK;
}
