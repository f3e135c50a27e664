/* Whether a checkpoint belongs to a plan: the same parameters, and state for the same optimizer.
 * Layouts do not matter. Buffers need not be the same, since a model writes some only in training.
 */
#include <string.h>

#include "base/map.h"
#include "runtime/checkpoint/version_1.h"
#include "runtime/plan/query.h"

const char *ap_plan_optimizer(const ap_plan *plan) {
  const char *optimizer = ap_plan_setting(plan, "optimizer");
  return optimizer ? optimizer : "none";
}

static bool updates_nothing(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].role == AP_BINDING_STATE)
      return false;
  return strcmp(ap_plan_optimizer(plan), "none") == 0;
}

static bool counts_skips(const char *name) { return strcmp(name, AP_SKIPPED_STEPS_NAME) == 0; }

static bool may_be_absent(ap_binding_role role, const char *name) {
  return role == AP_BINDING_BUFFER || (role == AP_BINDING_STATE && counts_skips(name));
}

static const char *noun_of(ap_binding_role role) {
  return role == AP_BINDING_PARAM    ? "parameter"
         : role == AP_BINDING_BUFFER ? "buffer"
                                     : "optimizer state";
}

typedef struct entry {
  const ap_saved_tensor *saved;
  bool is_taken;
} entry;

static ap_status refuse_missing(const ap_checkpoint_index *index, const ap_binding *binding,
                                ap_error *err) {
  ap_error_set(err, "the checkpoint has no %s '%.200s'", noun_of(binding->role), binding->name);
  ap_nearest nearest = {.wanted = binding->name};
  for (int64_t i = 0; binding->role == AP_BINDING_PARAM && i < index->num_tensors; i++)
    if (index->tensors[i].role == AP_BINDING_PARAM)
      ap_nearest_offer(&nearest, index->tensors[i].name);
  ap_nearest_suggest(&nearest, err);
  return AP_INVALID;
}

static ap_status match_role(const ap_checkpoint_index *index, const ap_map *entries,
                            const ap_plan *plan, ap_binding_role role, ap_error *err,
                            const ap_saved_tensor **saved) {
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    const ap_binding *binding = ap_tensor_binding(plan, i);
    entry *e = ap_map_find(entries, binding->name, strlen(binding->name));
    if (binding->role != role || (!e && may_be_absent(role, binding->name)))
      continue;
    if (!e || e->saved->role != role)
      return refuse_missing(index, binding, err);
    const ap_type *has = &e->saved->type, *needs = ap_tensor_type(plan, i);
    if (has->dtype != needs->dtype || !ap_type_same_shape(has, needs))
      return ap_fail(err, AP_INVALID, "'%.200s' is %s in the checkpoint, but %s in the program",
                     binding->name, ap_shape_phrase(has).text, ap_shape_phrase(needs).text);
    saved[i] = e->saved;
    e->is_taken = true;
  }
  for (int64_t i = 0; i < index->num_tensors; i++) {
    const char *name = index->tensors[i].name;
    const entry *e = ap_map_find(entries, name, strlen(name));
    if (e->saved->role == role && !e->is_taken && !may_be_absent(role, name))
      return ap_fail(err, AP_INVALID, "the checkpoint has the %s '%.200s', which this run lacks",
                     noun_of(role), name);
  }
  return AP_OK;
}

ap_status ap_checkpoint_match(const ap_checkpoint_index *index, const ap_plan *plan,
                              ap_arena *arena, ap_error *err, ap_checkpoint_sources *out_sources) {
  ap_map entries = {0};
  for (int64_t i = 0; i < index->num_tensors; i++) {
    const char *name = index->tensors[i].name;
    entry *e = ap_map_insert(&entries, arena, name, strlen(name), sizeof *e, NULL);
    if (!e)
      return ap_out_of_memory(err);
    e->saved = &index->tensors[i];
  }
  AP_TRY_NEW(arena, out_sources->saved, plan->num_tensors, err);
  AP_TRY_NEW(arena, out_sources->noted, plan->num_tensors, err);
  AP_TRY(match_role(index, &entries, plan, AP_BINDING_PARAM, err, out_sources->saved));
  AP_TRY(match_role(index, &entries, plan, AP_BINDING_BUFFER, err, out_sources->saved));
  AP_TRY(ap_read_noted_buffers(index, plan, arena, err, out_sources));
  if (updates_nothing(plan))
    return AP_OK;
  if (strcmp(index->optimizer, ap_plan_optimizer(plan)) != 0)
    return ap_fail(err, AP_INVALID,
                   "the checkpoint was saved with the optimizer %.20s, and cannot continue with %s",
                   index->optimizer, ap_plan_optimizer(plan));
  return match_role(index, &entries, plan, AP_BINDING_STATE, err, out_sources->saved);
}

/* The match has made sure of the parameters, and of any optimizer's state. */
const char *ap_checkpoint_left_out(const ap_checkpoint_index *index, const ap_plan *plan,
                                   const ap_checkpoint_sources *sources) {
  for (const ap_saved_tensor *t = index->tensors; t < index->tensors + index->num_tensors; t++) {
    bool is_taken =
        t->role != AP_BINDING_BUFFER &&
        (t->role == AP_BINDING_PARAM || counts_skips(t->name) || !updates_nothing(plan));
    for (int64_t i = 0; !is_taken && i < plan->num_tensors; i++)
      is_taken = sources->saved[i] == t;
    if (!is_taken)
      return t->name;
  }
  return NULL;
}
