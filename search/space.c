#include <math.h>

#include "base/checked.h"
#include "search/strategy.h"

enum { MOST_CHOICES = 32, MOST_CHUNKS = 12, PLENTY = 20000 };
/* Once there are plenty, those that are this much slower than one that fits are left out. */
static const double HOPELESS = 1.4;
/* Below this share of the memory, no error of the estimate calls for more recomputation. */
static const double AMPLE = 0.6;

typedef struct choices {
  int count;
  int64_t at[MOST_CHOICES];
} choices;

typedef struct lister {
  const ap_model *model;
  const ap_options *given;
  double memory_bytes;
  double least_seconds; /* of those that fit with ease */
  ap_strategies *strategies;
  ap_strategy next;
  ap_pass_cost pass;
} lister;

static bool is_given(const lister *l, const char *name) { return ap_options_get(l->given, name); }
static bool trains(const lister *l) { return l->model->options->optimizer != AP_FORWARD_ONLY; }
static choices only(int64_t value) { return (choices){1, {value}}; }

static bool is_hopeless(const lister *l, double seconds) {
  return l->strategies->count >= PLENTY && seconds > HOPELESS * l->least_seconds;
}

/* From the least up. */
static choices recomputations(const lister *l) {
  const ap_option_values *o = l->model->options;
  if (o->recompute.count > 0)
    return only(AP_RECOMPUTE_ALL);
  if (!trains(l) || is_given(l, "recompute-cheap"))
    return only(o->recomputes_cheap ? AP_RECOMPUTE_CHEAP : 0);
  choices list = {2, {0, AP_RECOMPUTE_CHEAP}};
  for (int eighths = 1; eighths <= AP_RECOMPUTE_ALL; eighths++)
    if (l->model->layers.count * eighths / AP_RECOMPUTE_ALL >
        l->model->layers.count * (eighths - 1) / AP_RECOMPUTE_ALL)
      list.at[list.count++] = eighths;
  return list;
}

/* Of those that are far too large, only the smallest is kept. */
static ap_status add_recomputations(lister *l) {
  ap_program *program = l->model->program;
  choices list = recomputations(l);
  for (int i = 0; i < list.count; i++) {
    l->next.recompute = list.at[i];
    l->next.estimate = ap_estimate(l->model, &l->next, &l->pass);
    if (is_hopeless(l, l->next.estimate.seconds))
      break;
    if (l->next.estimate.bytes * AMPLE < l->memory_bytes || i + 1 == list.count)
      AP_TRY_PUSH(&program->arena, l->strategies, &program->error, l->next);
    if (l->next.estimate.bytes < AMPLE * l->memory_bytes) {
      l->least_seconds = fmin(l->least_seconds, l->next.estimate.seconds);
      break;
    }
  }
  return AP_OK;
}

static ap_status add_stages_of_zero(lister *l) {
  const ap_option_values *o = l->model->options;
  bool has_copies = l->next.grid->copies.members > 1;
  /* With one micro-batch, stages 1 and 2 are the same. */
  choices list = is_given(l, "zero")          ? only(o->zero)
                 : !has_copies                ? only(0)
                 : !trains(l)                 ? (choices){2, {0, 3}}
                 : l->next.micro_batches == 1 ? (choices){3, {0, 1, 3}}
                                              : (choices){4, {0, 1, 2, 3}};
  for (int i = 0; i < list.count && (has_copies || o->zero == 0); i++) {
    l->next.zero = list.at[i];
    bool may_keep =
        trains(l) && !is_given(l, "keep-gathered") && l->next.splits_sequence && l->next.zero < 3;
    for (int keeps = 0; keeps <= may_keep; keeps++) {
      l->next.keeps_gathered = keeps || o->keep_gathered;
      AP_TRY(add_recomputations(l));
    }
  }
  return AP_OK;
}

static ap_status add_schedule(lister *l, const char *schedule, int64_t chunks) {
  const ap_option_values *o = l->model->options;
  const ap_model *m = l->model;
  int64_t stages = l->next.grid->degrees[AP_PIPELINE];
  int64_t most = m->layers.count > 1 ? 2 * m->layers.count : m->heavy_ops;
  bool is_fixed = is_given(l, "chunks") || l->next.grid->is_written;
  if ((is_fixed && chunks != o->chunks) || (!is_fixed && chunks > 1 && chunks * stages > most))
    return AP_OK;
  l->next.schedule = schedule;
  l->next.chunks = chunks;
  return add_stages_of_zero(l);
}

static ap_status add_schedules(lister *l) {
  const ap_option_values *o = l->model->options;
  if (l->next.grid->degrees[AP_PIPELINE] == 1)
    return add_schedule(l, o->schedule, o->chunks);
  if (ap_is_v_schedule(o->schedule) && !is_given(l, "chunks"))
    return add_schedule(l, o->schedule, 2);
  for (int64_t chunks = 1; chunks <= ap_max(MOST_CHUNKS, o->chunks); chunks++) {
    AP_TRY(add_schedule(l, o->schedule ? o->schedule : chunks > 1 ? "vpp" : "1f1b", chunks));
    if (!o->schedule && trains(l) && chunks <= 2)
      AP_TRY(add_schedule(l, chunks == 1 ? AP_ZERO_BUBBLE_SCHEDULE : AP_V_SCHEDULE, chunks));
  }
  return AP_OK;
}

/* The fewest micro-batches for each of their sizes that is small, or divides the rows. */
static choices micro_batch_counts(const lister *l) {
  const ap_option_values *o = l->model->options;
  if (is_given(l, "micro-batches") || o->independent || l->model->rows == 0)
    return only(o->micro_batches);
  int64_t rows = ap_ceil_div(l->model->rows, ap_batch_parts(l->next.grid));
  choices list = {0};
  for (int64_t count = 1; count <= ap_min(rows, AP_MAX_MICRO_BATCHES); count++) {
    int64_t size = ap_ceil_div(rows, count);
    bool is_round = rows % count == 0 || (size <= 4 && count == ap_ceil_div(rows, size));
    if (is_round && list.count < MOST_CHOICES)
      list.at[list.count++] = count;
  }
  return list;
}

static ap_status add_grid(lister *l, const ap_grid *grid) {
  const ap_option_values *o = l->model->options;
  l->next.grid = grid;
  choices counts = micro_batch_counts(l);
  bool may_split = !o->sequence_axis && grid->degrees[AP_TENSOR] > 1 && grid->splits->collectives &&
                   l->model->tokens >= grid->degrees[AP_TENSOR] * grid->degrees[AP_CONTEXT];
  for (int i = 0; i < counts.count; i++)
    for (int splits = 0; splits <= may_split; splits++) {
      l->next.micro_batches = counts.at[i];
      l->next.splits_sequence = splits || o->sequence_axis;
      l->pass = ap_estimate_pass(l->model, &l->next);
      double busy = (l->pass.forward + l->pass.backward + l->pass.traffic) * (double)counts.at[i];
      AP_TRY(is_hopeless(l, busy / (double)grid->degrees[AP_PIPELINE]) ? AP_OK : add_schedules(l));
    }
  return AP_OK;
}

ap_status ap_list_strategies(const ap_model *model, const ap_options *given, const ap_grids *grids,
                             double memory_bytes, ap_strategies *out_strategies) {
  *out_strategies = (ap_strategies){0};
  lister l = {.model = model,
              .given = given,
              .memory_bytes = memory_bytes,
              .least_seconds = INFINITY,
              .strategies = out_strategies};
  for (int64_t i = 0; i < grids->count; i++)
    AP_TRY(add_grid(&l, grids->items[i]));
  return AP_OK;
}
