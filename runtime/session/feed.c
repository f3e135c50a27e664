/* Gives each rank its block of a tensor: read from the caller's source, or made from the seed. A
 * block passes through the host a slab at a time, so feeding takes no memory to speak of. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/hash.h"
#include "runtime/host/elements.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { SLAB_ELEMENTS = 1 << 16 };

/* SplitMix64's output function: a counter in, 64 well-mixed bits out. */
static uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

int64_t ap_global_index(const ap_type *type, const ap_box *box, int64_t local) {
  int64_t index = 0, stride = 1;
  for (int dim = box->rank - 1; dim >= 0; dim--) {
    index += (box->dims[dim].offset + local % box->dims[dim].extent) * stride;
    local /= box->dims[dim].extent;
    stride *= type->shape[dim];
  }
  return index;
}

typedef struct seeded {
  const ap_binding *binding;
  ap_dtype dtype;
  uint64_t key;
} seeded;

static ap_status read_seeded(void *context, int64_t first, int64_t count, void *target,
                             ap_error *err) {
  (void)err;
  const seeded *s = context;
  for (int64_t i = 0; i < count; i++) {
    uint64_t bits = random_bits(s->key, (uint64_t)(first + i));
    if (s->dtype == AP_I1)
      ((uint8_t *)target)[i] = (uint8_t)(bits >> 63);
    else if (s->dtype == AP_I64)
      ((uint64_t *)target)[i] = bits % (uint64_t)ap_max(s->binding->index_bound, 1);
    else
      ap_element_set(s->dtype, target, i,
                     s->binding->center + s->binding->spread * 0x1p-63 * (double)(int64_t)bits);
  }
  return AP_OK;
}

typedef struct whole_tensor {
  const char *data;
  int64_t item;
} whole_tensor;

static ap_status read_whole(void *context, int64_t first, int64_t count, void *target,
                            ap_error *err) {
  (void)err;
  const whole_tensor *whole = context;
  memcpy(target, whole->data + first * whole->item, (size_t)(count * whole->item));
  return AP_OK;
}

/* The shares of a pending value differ, so that a plan that drops or repeats one gives a wrong
 * answer. `turn` is the rank's place among the `parts`, rotated from element to element. */
static double float_share(const ap_type *type, double value, int64_t turn, int64_t parts) {
  if (type->layout.reduction != AP_SUM) {
    double gap = turn > 0 && isfinite(value) ? 1 + fabs(value) * (double)turn / (double)parts : 0;
    return type->layout.reduction == AP_MAX ? value - gap : value + gap;
  }
  if (type->dtype == AP_F32)
    return value * (double)(turn + 1) / (0.5 * (double)parts * (double)(parts + 1));
  /* bf16 has too few bits for fractions, but twice the value less the value is exact. */
  if (!(fabs(value) <= FLT_MAX / 4))
    return turn == 0 ? value : 0;
  return turn == 0 ? 2 * value : turn == 1 ? -value : 0;
}

static int64_t integer_share(ap_reduction reduction, int64_t value, int64_t turn, int64_t parts) {
  if (reduction == AP_SUM)
    return turn > 0 ? turn : (int64_t)((uint64_t)value - (uint64_t)(parts * (parts - 1) / 2));
  int64_t share;
  return ap_checked_add(value, reduction == AP_MAX ? -turn : turn, &share) ? share : value;
}

/* Elements `first` to `first + count` of a rank's block. */
typedef struct slab {
  const ap_type *type;
  ap_box box;
  int64_t first, count;
  char *data;
} slab;

static void keep_share(const slab *s, int64_t rank) {
  const ap_type *type = s->type;
  const ap_layout *layout = &type->layout;
  ap_axes axes = ap_axes_of(layout->pending);
  int64_t parts = ap_mesh_parts(layout->mesh, axes);
  int64_t own = ap_mesh_index(layout->mesh, ap_mesh_position(layout->mesh, rank), axes);
  int64_t *integers = (int64_t *)s->data;
  for (int64_t i = 0; parts > 1 && i < s->count; i++) {
    int64_t turn = (own + s->first + i) % parts;
    if (type->dtype == AP_I64)
      integers[i] = integer_share(layout->reduction, integers[i], turn, parts);
    else if (type->dtype != AP_I1)
      ap_element_set(type->dtype, s->data, i,
                     float_share(type, ap_element_get(type->dtype, s->data, i), turn, parts));
    else if (turn > 0)
      s->data[i] = (char)(layout->reduction == AP_MIN);
  }
}

int64_t ap_run_length(const ap_type *type, const ap_box *box) {
  int64_t run = 1;
  for (int dim = box->rank - 1; dim >= 0; dim--) {
    run *= box->dims[dim].extent;
    if (box->dims[dim].extent != type->shape[dim])
      break;
  }
  return run;
}

static ap_status read_slab(const ap_element_source *source, const slab *s, ap_error *err) {
  int64_t run = ap_run_length(s->type, &s->box), item = ap_dtype_bytes(s->type->dtype);
  for (int64_t i = 0, count; i < s->count; i += count) {
    count = ap_min(run - (s->first + i) % run, s->count - i);
    AP_TRY(source->read(source->context, ap_global_index(s->type, &s->box, s->first + i), count,
                        s->data + i * item, err));
  }
  for (int64_t i = 0; s->type->dtype == AP_I1 && i < s->count; i++)
    s->data[i] = (char)(s->data[i] != 0);
  return AP_OK;
}

static ap_status feed_copy(ap_executor *executor, const ap_element_source *source, int64_t binding,
                           ap_error *err) {
  const ap_plan *plan = executor->plan;
  ap_region bound = ap_bound_region(executor, binding);
  if (!bound.data)
    return AP_OK;
  slab s = {.type = &plan->types[plan->bindings[binding].type], .box = bound.box};
  int64_t total = ap_box_elements(&s.box), item = ap_dtype_bytes(s.type->dtype);
  s.data = calloc((size_t)ap_min(total, SLAB_ELEMENTS), (size_t)item);
  ap_status status = s.data ? AP_OK : ap_out_of_memory(err);
  for (; status == AP_OK && s.first < total; s.first += s.count) {
    s.count = ap_min(SLAB_ELEMENTS, total - s.first);
    status = read_slab(source, &s, err);
    if (status != AP_OK)
      break;
    keep_share(&s, executor->rank);
    status = executor->device->table->write(executor->device, bound.data + s.first * item, s.data,
                                            s.count * item, err);
  }
  free(s.data);
  return status;
}

typedef struct feeding {
  int64_t tensor;
  const ap_element_source *source;
} feeding;

static ap_status feed_rank(ap_session *session, ap_executor *executor, void *context,
                           ap_error *err) {
  const feeding *m = context;
  const ap_plan *plan = session->plan;
  for (int64_t copy = plan->first_copies[m->tensor]; copy >= 0; copy = plan->next_copies[copy])
    AP_TRY(feed_copy(executor, m->source, copy, err));
  return AP_OK;
}

ap_status ap_session_check_feedable(const ap_session *session, int64_t tensor, ap_error *err) {
  const ap_binding *binding = ap_tensor_binding(session->plan, tensor);
  return ap_role_is_held(binding->role)
             ? AP_OK
             : ap_fail(err, AP_INVALID, "'%s' is computed by the plan, and cannot be fed",
                       binding->name);
}

static ap_status feed(ap_session *session, int64_t tensor, const ap_element_source *source,
                      uint64_t fingerprint, ap_error *err) {
  AP_TRY(ap_session_each_rank(session, feed_rank, &(feeding){tensor, source}, err));
  ap_session_mark_fed(session, tensor);
  session->hosted->held[tensor]->fingerprint = fingerprint;
  session->hosted->held[tensor]->is_frozen = source->is_frozen;
  return AP_OK;
}

ap_status ap_session_feed_runs(ap_session *session, int64_t tensor, const ap_element_source *source,
                               ap_error *err) {
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  AP_TRY(ap_session_check_feedable(session, tensor, err));
  uint64_t fingerprint = 0;
  if (source->is_frozen || (session->launcher && !source->is_common))
    AP_TRY(ap_source_fingerprint(source, ap_tensor_type(session->plan, tensor), err, &fingerprint));
  return feed(session, tensor, source, fingerprint, err);
}

static ap_status feed_bytes(ap_session *session, int64_t tensor, const void *data, bool is_frozen,
                            uint64_t fingerprint, ap_error *err) {
  whole_tensor whole = {data, ap_dtype_bytes(ap_tensor_type(session->plan, tensor)->dtype)};
  ap_element_source source = {.read = read_whole, .context = &whole, .is_frozen = is_frozen};
  return feed(session, tensor, &source, fingerprint, err);
}

/* Most often all processes have the same weights, and none need to travel. */
static ap_status feed_weights(ap_session *session, int64_t tensor, const void *data, int64_t bytes,
                              bool is_frozen, ap_error *err) {
  uint64_t fingerprint = session->launcher || is_frozen ? ap_hash(data, (size_t)bytes) : 0;
  int64_t dissenter;
  AP_TRY(ap_session_find_dissent(session, fingerprint, err, &dissenter));
  if (dissenter == 0)
    return feed_bytes(session, tensor, data, is_frozen, is_frozen ? fingerprint : 0, err);
  char *first = malloc((size_t)bytes);
  if (!first)
    return ap_out_of_memory(err);
  memcpy(first, data, (size_t)bytes);
  ap_status status = ap_session_broadcast(session, first, bytes, err);
  if (status == AP_OK)
    status = feed_bytes(session, tensor, first, is_frozen,
                        is_frozen ? ap_hash(first, (size_t)bytes) : 0, err);
  free(first);
  return status;
}

static ap_status check_data(const ap_session *session, int64_t tensor, const void *data,
                            int64_t bytes, ap_error *err) {
  AP_TRY(ap_session_check_tensor(session, tensor, &bytes, err));
  if (!data && bytes > 0)
    return ap_fail(err, AP_INVALID, "there is no data for '%s'",
                   ap_tensor_binding(session->plan, tensor)->name);
  return ap_session_check_feedable(session, tensor, err);
}

ap_status ap_session_feed(ap_session *session, int64_t tensor, const void *data, int64_t bytes,
                          ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(check_data(session, tensor, data, bytes, err));
  if (ap_role_is_state(ap_tensor_binding(session->plan, tensor)->role))
    return feed_weights(session, tensor, data, bytes, false, err);
  return feed_bytes(session, tensor, data, false,
                    session->launcher ? ap_hash(data, (size_t)bytes) : 0, err);
}

ap_status ap_session_feed_frozen(ap_session *session, int64_t tensor, const void *data,
                                 int64_t bytes, ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(check_data(session, tensor, data, bytes, err));
  bool is_input = ap_tensor_binding(session->plan, tensor)->role == AP_BINDING_INPUT;
  return feed_weights(session, tensor, data, bytes, is_input, err);
}

/* The first copy says how to seed them all. The processes have compared their seeds. */
ap_status ap_session_feed_from_seed(ap_session *session, int64_t tensor, bool is_frozen,
                                    ap_error *err) {
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  const ap_binding *binding = ap_tensor_binding(session->plan, tensor);
  seeded values = {
      binding, ap_tensor_type(session->plan, tensor)->dtype,
      random_bits(ap_hash(binding->name, strlen(binding->name)), (uint64_t)session->config.seed)};
  ap_element_source source = {read_seeded, &values, .is_common = true, .is_frozen = is_frozen};
  return ap_session_feed_runs(session, tensor, &source, err);
}

ap_status ap_session_feed_seeded(ap_session *session, int64_t tensor, ap_error *err) {
  AP_TAKE_TURN(session, err);
  return ap_session_feed_from_seed(session, tensor, false, err);
}
