#include "runtime/session/held.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* The live tensors of one name. */
typedef AP_VEC(ap_held_tensor *) namesakes;

typedef struct binder {
  ap_session *session;
  ap_hosted_plan *hosted;
  ap_arena scratch;
  ap_map by_name;
  ap_pool *pools[2]; /* the new ones, for inputs and for state; made when first needed */
  ap_error *err;
} binder;

static bool is_live(const ap_held_tensor *tensor) {
  return tensor->is_state || tensor->num_plans > 0;
}

static ap_status index_names(binder *b) {
  for (const ap_pool *pool = b->session->pools; pool; pool = pool->next)
    for (int64_t i = 0; i < pool->tensors.count; i++) {
      ap_held_tensor *tensor = pool->tensors.items[i];
      namesakes *list = ap_map_insert(&b->by_name, &b->scratch, tensor->name, strlen(tensor->name),
                                      sizeof *list, NULL);
      if (!list || (is_live(tensor) && !AP_PUSH(&b->scratch, list, tensor)))
        return ap_out_of_memory(b->err);
    }
  return AP_OK;
}

/* The plan's tensor as the session would hold it, with its types in the scratch arena. */
static ap_status describe(binder *b, int64_t index, ap_held_tensor *out_tensor) {
  const ap_plan *plan = b->hosted->plan;
  AP_VEC(ap_type) types = {0};
  for (int64_t copy = plan->first_copies[index]; copy >= 0; copy = plan->next_copies[copy]) {
    ap_type type = plan->types[plan->bindings[copy].type];
    AP_TRY(ap_groupings_mesh(&b->session->groupings, type.layout.mesh, b->err, &type.layout.mesh));
    AP_TRY_PUSH(&b->scratch, &types, b->err, type);
  }
  const ap_binding *binding = ap_tensor_binding(plan, index);
  *out_tensor = (ap_held_tensor){.name = binding->name,
                                 .is_optimizers = binding->role == AP_BINDING_STATE,
                                 .num_copies = types.count,
                                 .types = types.items};
  return AP_OK;
}

/* The first copy in which they differ, or -1. */
static int64_t first_difference(const ap_held_tensor *a, const ap_held_tensor *b) {
  int64_t shared = ap_min(a->num_copies, b->num_copies);
  for (int64_t i = 0; i < shared; i++)
    if (!ap_type_equal(&a->types[i], &b->types[i]))
      return i;
  return a->num_copies == b->num_copies ? -1 : shared;
}

static ap_status refuse(const ap_held_tensor *known, const ap_held_tensor *wanted, ap_error *err) {
  int64_t copy = first_difference(known, wanted);
  ap_phrase name = ap_name_phrase(known->name);
  if (copy < 0 || copy >= known->num_copies || copy >= wanted->num_copies ||
      known->types[copy].layout.mesh != wanted->types[copy].layout.mesh)
    return ap_fail(err, AP_INVALID,
                   "the session holds '%s' on other meshes than the plan does; compile both plans "
                   "with the same mesh and stages",
                   name.text);
  const ap_type *held = &known->types[copy], *bound = &wanted->types[copy];
  return ap_fail(
      err, AP_INVALID,
      "the session holds '%s' as %s %s, but the plan needs %s %s; plans share state only "
      "in one shape and layout",
      name.text, ap_shape_phrase(held).text, ap_layout_phrase(held).text,
      ap_shape_phrase(bound).text, ap_layout_phrase(bound).text);
}

static ap_status pool_for(binder *b, bool is_state, ap_pool **out_pool) {
  ap_pool *pool = *out_pool = b->pools[is_state];
  if (pool)
    return AP_OK;
  pool = *out_pool = b->pools[is_state] = calloc(1, sizeof *pool);
  if (!pool)
    return ap_out_of_memory(b->err);
  pool->next = b->session->pools;
  b->session->pools = pool;
  AP_TRY_NEW(&pool->arena, pool->bytes, b->session->num_ranks, b->err);
  AP_TRY_NEW(&pool->arena, pool->memory, b->session->num_ranks, b->err);
  return AP_OK;
}

static ap_status add(binder *b, ap_held_tensor wanted, bool is_state, ap_held_tensor **out_tensor) {
  const ap_session *session = b->session;
  ap_pool *pool;
  AP_TRY(pool_for(b, is_state, &pool));
  wanted.pool = pool;
  wanted.name = ap_arena_string(&pool->arena, wanted.name, strlen(wanted.name));
  wanted.types = ap_arena_copy(&pool->arena, wanted.types, wanted.num_copies, sizeof(ap_type));
  AP_TRY_NEW(&pool->arena, wanted.offsets, wanted.num_copies * session->num_ranks, b->err);
  ap_held_tensor *tensor = ap_arena_copy(&pool->arena, &wanted, 1, sizeof wanted);
  if (!wanted.name || !wanted.types || !tensor || !AP_PUSH(&pool->arena, &pool->tensors, tensor))
    return ap_out_of_memory(b->err);
  for (int64_t i = 0; i < tensor->num_copies * session->num_ranks; i++) {
    const ap_type *type = &tensor->types[i / session->num_ranks];
    int64_t member = i % session->num_ranks;
    bool is_here = ap_mesh_position(type->layout.mesh, session->first_rank + member) >= 0;
    tensor->offsets[i] = is_here ? pool->bytes[member] : -1;
    pool->bytes[member] += is_here ? ap_room_for(ap_type_block_bytes(type)) : 0;
  }
  *out_tensor = tensor;
  return AP_OK;
}

static ap_status find_or_add(binder *b, int64_t index, ap_held_tensor **out_tensor) {
  bool is_state = ap_role_is_state(ap_tensor_binding(b->hosted->plan, index)->role);
  ap_held_tensor wanted;
  AP_TRY(describe(b, index, &wanted));
  const namesakes *list = ap_map_find(&b->by_name, wanted.name, strlen(wanted.name));
  for (int64_t i = 0; list && i < list->count; i++) {
    ap_held_tensor *known = list->items[i];
    if (known->is_optimizers != wanted.is_optimizers)
      continue;
    if (first_difference(known, &wanted) < 0)
      *out_tensor = known;
    else if (is_state || known->is_state)
      return refuse(known, &wanted, b->err);
  }
  return *out_tensor ? AP_OK : add(b, wanted, is_state, out_tensor);
}

static ap_status bind_all(binder *b) {
  ap_hosted_plan *hosted = b->hosted;
  AP_TRY(index_names(b));
  AP_TRY_NEW(&hosted->arena, hosted->held, hosted->plan->num_tensors, b->err);
  for (int64_t i = 0; i < hosted->plan->num_tensors; i++) {
    if (!ap_role_is_held(ap_tensor_binding(hosted->plan, i)->role))
      continue;
    ap_held_tensor *tensor = NULL;
    AP_TRY(find_or_add(b, i, &tensor));
    hosted->held[i] = tensor;
    tensor->num_plans++;
  }
  return AP_OK;
}

ap_status ap_held_bind(ap_session *session, ap_hosted_plan *hosted, ap_error *err) {
  binder b = {.session = session, .hosted = hosted, .err = err};
  ap_status status = bind_all(&b);
  ap_arena_release(&b.scratch);
  return status;
}

void ap_held_commit(ap_hosted_plan *hosted) {
  for (int64_t i = 0; i < hosted->plan->num_tensors; i++)
    if (hosted->held[i])
      hosted->held[i]->is_state |= ap_role_is_state(ap_tensor_binding(hosted->plan, i)->role);
}

void ap_held_release(ap_hosted_plan *hosted) {
  for (int64_t i = 0; hosted->held && i < hosted->plan->num_tensors; i++)
    if (hosted->held[i])
      hosted->held[i]->num_plans--;
  hosted->held = NULL;
}

int64_t ap_held_new_bytes(const ap_session *session, int64_t member) {
  int64_t bytes = 0;
  for (const ap_pool *pool = session->pools; pool; pool = pool->next)
    bytes += pool->memory[member] ? 0 : pool->bytes[member];
  return bytes;
}

ap_status ap_held_allocate(ap_session *session, ap_executor *executor, ap_error *err) {
  const ap_plan *plan = executor->plan;
  ap_device *device = executor->device;
  int64_t member = executor->rank - session->first_rank;
  for (ap_pool *pool = session->pools; pool; pool = pool->next)
    if (!pool->memory[member] && pool->bytes[member] > 0)
      AP_TRY(device->table->allocate(device, pool->bytes[member], err, &pool->memory[member]));
  AP_TRY_NEW(&executor->arena, executor->memory.held, plan->num_bindings, err);
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    const ap_held_tensor *tensor = session->hosted->held[i];
    int64_t binding = plan->first_copies[i];
    for (int64_t copy = 0; tensor && binding >= 0; copy++, binding = plan->next_copies[binding]) {
      int64_t offset = tensor->offsets[copy * session->num_ranks + member];
      executor->memory.held[binding] = offset < 0 ? NULL : tensor->pool->memory[member] + offset;
    }
  }
  return AP_OK;
}

static bool is_needed(const ap_pool *pool) {
  for (int64_t i = 0; i < pool->tensors.count; i++)
    if (is_live(pool->tensors.items[i]))
      return true;
  return false;
}

void ap_held_free_pools(ap_session *session, int64_t member, bool all) {
  ap_device *device = session->members[member].device;
  for (ap_pool *pool = session->pools; pool; pool = pool->next)
    if (pool->memory && (all || !is_needed(pool)))
      device->table->deallocate(device, pool->memory[member], pool->bytes[member]);
}

void ap_held_forget_pools(ap_session *session, bool all) {
  for (ap_pool **link = &session->pools, *pool; (pool = *link);) {
    if (!all && is_needed(pool)) {
      link = &pool->next;
      continue;
    }
    *link = pool->next;
    ap_arena_release(&pool->arena);
    free(pool);
  }
}

bool ap_held_covers_state(const ap_session *session, const ap_hosted_plan *hosted) {
  int64_t missing = 0;
  for (const ap_pool *pool = session->pools; pool; pool = pool->next)
    for (int64_t i = 0; i < pool->tensors.count; i++)
      missing += pool->tensors.items[i]->is_state;
  for (int64_t i = 0; i < hosted->plan->num_tensors; i++)
    missing -= ap_role_is_state(ap_tensor_binding(hosted->plan, i)->role);
  return missing <= 0;
}

bool ap_session_is_fed(const ap_session *session, int64_t tensor) {
  const ap_held_tensor *held = session->hosted->held[tensor];
  return held && held->is_fed;
}

/* An input that another plan lays out otherwise is now out of date there. */
void ap_session_mark_fed(ap_session *session, int64_t tensor) {
  ap_held_tensor *fed = session->hosted->held[tensor];
  bool may_have_twin = !fed->is_state && session->plans->next;
  for (const ap_pool *pool = session->pools; may_have_twin && pool; pool = pool->next)
    for (int64_t i = 0; i < pool->tensors.count; i++) {
      ap_held_tensor *other = pool->tensors.items[i];
      if (!other->is_state && strcmp(other->name, fed->name) == 0 &&
          ap_type_same_shape(other->types, fed->types))
        other->is_fed = false;
    }
  fed->is_fed = true;
  fed->is_frozen = false;
  fed->fingerprint = 0;
}
