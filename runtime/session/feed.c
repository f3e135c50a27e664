/* Gives each rank its block of a tensor: cut from the caller's data, or made from the seed. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/hash.h"
#include "runtime/host/elements.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* SplitMix64's output function: a counter in, 64 well-mixed bits out. */
static uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

static int64_t global_index(const ap_type *type, const ap_box *box, int64_t local) {
  int64_t index = 0, stride = 1;
  for (int dim = box->rank - 1; dim >= 0; dim--) {
    index += (box->dims[dim].offset + local % box->dims[dim].extent) * stride;
    local /= box->dims[dim].extent;
    stride *= type->shape[dim];
  }
  return index;
}

static void fill_seeded(const ap_binding *binding, const ap_type *type, int64_t seed,
                        const ap_region *block) {
  uint64_t key = random_bits(ap_hash(binding->name, strlen(binding->name)), (uint64_t)seed);
  int64_t count = ap_box_elements(&block->box), left_in_row = 0;
  uint64_t index = 0;
  for (int64_t i = 0; i < count; i++, left_in_row--) {
    if (left_in_row == 0) {
      index = (uint64_t)global_index(type, &block->box, i);
      left_in_row = type->rank > 0 ? block->box.dims[type->rank - 1].extent : 1;
    }
    uint64_t bits = random_bits(key, index++);
    if (type->dtype == AP_I1)
      block->data[i] = (char)(bits >> 63);
    else if (type->dtype == AP_I64)
      ((uint64_t *)block->data)[i] = bits % (uint64_t)ap_max(binding->index_bound, 1);
    else
      ap_element_set(type->dtype, block->data, i,
                     binding->center + binding->spread * 0x1p-63 * (double)(int64_t)bits);
  }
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

static void keep_share(const ap_type *type, int64_t rank, const ap_region *block) {
  const ap_layout *layout = &type->layout;
  ap_axes axes = ap_axes_of(layout->pending);
  int64_t parts = ap_mesh_parts(layout->mesh, axes), count = ap_box_elements(&block->box);
  int64_t own = ap_mesh_index(layout->mesh, ap_mesh_position(layout->mesh, rank), axes);
  int64_t *integers = (int64_t *)block->data;
  for (int64_t i = 0; parts > 1 && i < count; i++) {
    int64_t turn = (own + i) % parts;
    if (type->dtype == AP_I64)
      integers[i] = integer_share(layout->reduction, integers[i], turn, parts);
    else if (type->dtype != AP_I1)
      ap_element_set(type->dtype, block->data, i,
                     float_share(type, ap_element_get(type->dtype, block->data, i), turn, parts));
    else if (turn > 0)
      block->data[i] = (char)(layout->reduction == AP_MIN);
  }
}

typedef struct meal {
  int64_t tensor;
  const void *whole; /* NULL for seeded values */
} meal;

/* The first copy says how to seed them all. */
static ap_status feed_copy(const ap_session *session, ap_executor *executor, const meal *m,
                           int64_t binding, ap_error *err) {
  const ap_plan *plan = session->plan;
  const ap_type *type = &plan->types[plan->bindings[binding].type];
  ap_region bound = ap_bound_region(executor, binding);
  if (!bound.data)
    return AP_OK;
  int64_t count = ap_box_elements(&bound.box), item = ap_dtype_bytes(type->dtype);
  ap_region block = {calloc((size_t)count, (size_t)item), bound.box};
  if (!block.data)
    return ap_out_of_memory(err);
  if (m->whole) {
    ap_region whole = {(char *)m->whole, ap_whole_box(type)};
    ap_copy copy = ap_copy_between(type->dtype, &block.box, &whole, &block);
    ap_host_copy(&copy);
  } else {
    fill_seeded(ap_tensor_binding(plan, m->tensor), type, session->config.seed, &block);
  }
  for (int64_t i = 0; type->dtype == AP_I1 && i < count; i++)
    block.data[i] = (char)(block.data[i] != 0);
  keep_share(type, executor->rank, &block);
  ap_device *device = executor->device;
  ap_status status = device->table->write(device, bound.data, block.data, count * item, err);
  free(block.data);
  return status;
}

static ap_status feed_rank(ap_session *session, ap_executor *executor, void *context,
                           ap_error *err) {
  const meal *m = context;
  const ap_plan *plan = session->plan;
  for (int64_t copy = plan->first_copies[m->tensor]; copy >= 0; copy = plan->next_copies[copy])
    AP_TRY(feed_copy(session, executor, m, copy, err));
  return AP_OK;
}

static ap_status feed(ap_session *session, meal m, ap_error *err) {
  const ap_binding *binding = ap_tensor_binding(session->plan, m.tensor);
  if (binding->role == AP_BINDING_RESULT || binding->role == AP_BINDING_GRADIENT)
    return ap_fail(err, AP_INVALID, "'%s' is computed by the plan, and cannot be fed",
                   binding->name);
  AP_TRY(ap_session_each_rank(session, feed_rank, &m, err));
  session->fed[m.tensor] = true;
  return AP_OK;
}

ap_status ap_session_feed(ap_session *session, int64_t tensor, const void *data, int64_t bytes,
                          ap_error *err) {
  AP_TRY(ap_session_check_tensor(session, tensor, &bytes, err));
  if (!data && bytes > 0)
    return ap_fail(err, AP_INVALID, "there is no data for '%s'",
                   ap_tensor_binding(session->plan, tensor)->name);
  return feed(session, (meal){tensor, data}, err);
}

ap_status ap_session_feed_seeded(ap_session *session, int64_t tensor, ap_error *err) {
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  return feed(session, (meal){tensor, NULL}, err);
}
