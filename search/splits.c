/* Chooses the families that tensor parallelism splits: those that divide the most work for each
 * byte that they move, and at most one in any op. For a transformer these are Megatron's. */
#include <math.h>
#include <stdlib.h>

#include "search/model.h"

/* A family that moves this many times more for its work than the best is left whole. */
static const double WORST_RATIO = 32;
/* So is one with this part of the work of the largest, such as a router's. */
static const double LEAST_WORK = 0.001;
/* So is a table that is only looked up, unless it has this part of all weights. */
static const double LEAST_TABLE = 0.002;

typedef struct entry {
  const ap_family *family;
  double cost; /* bytes for each second of work; below 0 for the user's own */
  int64_t place;
} entry;

static int by_cost(const void *left, const void *right) {
  const entry *a = left, *b = right;
  if (a->cost != b->cost)
    return a->cost < b->cost ? -1 : 1;
  return a->place < b->place ? -1 : 1;
}

static bool splits_over(const ap_shard_rule *rule, int dim, const char *axis) {
  for (int i = 0; i < rule->num_axes[dim]; i++)
    if (strcmp(rule->axes[dim][i], axis) == 0)
      return true;
  return false;
}

/* 1 if the user has split one of its weights that way, -1 if only otherwise, and 0 if none. */
static int verdict_of_user(const ap_family *family, const char *axis) {
  int verdict = 0;
  for (int64_t i = 0; i < family->weights.count && verdict < 1; i++) {
    const ap_model_value *weight = family->weights.items[i];
    int dim = ap_dim_in(weight, family);
    if (weight->rule)
      verdict = splits_over(weight->rule, dim, axis) ? 1 : -1;
    else if (weight->type->layout.mesh)
      verdict = weight->type->layout.dims[dim] && !family->is_experts ? 1 : -1;
  }
  return verdict;
}

static bool can_split(const ap_family *f, int64_t degree, double all_weight_bytes,
                      double most_seconds) {
  return !f->is_in_input && !f->is_experts && !f->is_twice_in_a_tensor && f->least_size >= degree &&
         f->divisor % degree == 0 &&
         (f->seconds > LEAST_WORK * most_seconds ||
          f->weight_bytes >= LEAST_TABLE * all_weight_bytes);
}

static bool looks_up_rows(const ap_family *family) {
  for (int64_t i = 0; i < family->ops.count; i++)
    if (family->ops.items[i]->op.def->looks_up &&
        family->ops.items[i]->values[0]->dims[0] == family)
      return true;
  return false;
}

static ap_status take_if_free(ap_program *program, const ap_family *family, ap_map *taken,
                              ap_splits *splits) {
  for (int64_t i = 0; i < family->ops.count; i++)
    if (ap_map_find(taken, (const void *)&family->ops.items[i], sizeof(void *)))
      return AP_OK;
  bool is_kept = ap_map_insert(&splits->chosen, &program->arena, (const void *)&family,
                               sizeof(void *), 0, NULL);
  for (int64_t i = 0; is_kept && i < family->ops.count; i++)
    is_kept = ap_map_insert(taken, &program->arena, (const void *)&family->ops.items[i],
                            sizeof(void *), 0, NULL);
  splits->traffic_bytes += family->traffic_bytes;
  splits->collectives += 2;
  return is_kept ? AP_OK : ap_out_of_memory(&program->error);
}

ap_status ap_choose_splits(const ap_model *model, const char *axis, int64_t degree,
                           ap_splits *out_splits) {
  ap_program *program = model->program;
  *out_splits = (ap_splits){.degree = degree};
  double weight_bytes = 0, best = INFINITY;
  for (int64_t i = 0; i < model->num_arguments; i++)
    weight_bytes += model->values.items[i]->is_weight ? ap_value_bytes(model->values.items[i]) : 0;
  double most_seconds = 0;
  for (int64_t i = 0; i < model->families.count; i++)
    if (can_split(model->families.items[i], degree, weight_bytes, 0))
      most_seconds = fmax(most_seconds, model->families.items[i]->seconds);
  entry *entries;
  int64_t count = 0;
  AP_TRY_NEW(&program->arena, entries, model->families.count, &program->error);
  for (int64_t i = 0; degree > 1 && i < model->families.count; i++) {
    const ap_family *family = model->families.items[i];
    int verdict = verdict_of_user(family, axis);
    if (verdict < 0 || (verdict == 0 && !can_split(family, degree, weight_bytes, most_seconds)))
      continue;
    double cost = family->seconds > 0 ? family->traffic_bytes / family->seconds : INFINITY;
    entries[count++] = (entry){family, verdict > 0 ? -1 : cost, i};
    best = cost > 0 ? fmin(best, cost) : best;
  }
  qsort(entries, (size_t)count, sizeof *entries, by_cost);
  ap_map taken = {0};
  for (const entry *e = entries; e < entries + count; e++)
    if (isinf(e->cost) ? looks_up_rows(e->family) : e->cost <= WORST_RATIO * best)
      AP_TRY(take_if_free(program, e->family, &taken, out_splits));
  return AP_OK;
}

int ap_split_dim(const ap_splits *splits, const ap_model_value *value) {
  for (int dim = 0; dim < value->type->rank; dim++)
    if (ap_map_find(&splits->chosen, (const void *)&value->dims[dim], sizeof(void *)))
      return dim;
  return -1;
}
