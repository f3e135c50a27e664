/* Compiles the strategies with the best estimates, and then the next, a fixed number of times. Each
 * plan corrects the estimates of those like it, and each refusal rules out those that share its
 * cause. No clock is read, so all processes reach the same answer. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "autopar/embed.h"
#include "base/checked.h"
#include "explain/phrases.h"
#include "search/compile.h"
#include "search/strategy.h"

/* How many plans are compiled: by the program's ops, within these limits. */
enum { OPS_IN_ALL = 18000, FEWEST_PLANS = 6, MOST_PLANS = 16, MOST_REFUSALS = 16 };
/* A neighbour of a plan that fits must promise this much more, or the table would show one idea. */
static const double NOVELTY = 1.015;

/* What a program may refuse. */
enum {
  USES_MICRO_BATCHES = 1 << AP_NUM_AXIS_ROLES,
  USES_SEQUENCE = USES_MICRO_BATCHES << 1,
  USES_CHUNKS = USES_SEQUENCE << 1,
  USES_ZERO = USES_CHUNKS << 1,
  USES_RECOMPUTE = USES_ZERO << 1,
};

typedef struct sample {
  const ap_strategy *strategy;
  ap_cost found;
  bool fits;
} sample;

typedef struct searcher {
  ap_search_worker workers[AP_NUM_WORKERS];
  const ap_options *given;
  ap_model model;
  ap_error *err;
  ap_search *result;
  double memory_bytes; /* for tensors */
  ap_strategies strategies;
  bool *is_tried;
  AP_VEC(sample) samples;
  AP_VEC(unsigned) refused; /* sets of features that do not compile together */
  unsigned proven;
  int64_t long_shots;
  ap_error first_refusal;
} searcher;

static unsigned features_of(const ap_strategy *s) {
  unsigned features = (s->micro_batches > 1 ? USES_MICRO_BATCHES : 0) |
                      (s->splits_sequence ? USES_SEQUENCE : 0) | (s->chunks > 1 ? USES_CHUNKS : 0) |
                      (s->zero ? USES_ZERO : 0) | (s->recompute ? USES_RECOMPUTE : 0);
  for (int role = 0; role < AP_NUM_AXIS_ROLES; role++)
    features |= (unsigned)(s->grid->degrees[role] > 1) << role;
  return features;
}

static bool is_refused(const searcher *s, const ap_strategy *strategy) {
  unsigned features = features_of(strategy);
  for (int64_t i = 0; i < s->refused.count; i++)
    if (!(s->refused.items[i] & ~s->proven & ~features) && s->refused.items[i] & ~s->proven)
      return true;
  return false;
}

static double distance_between(const ap_strategy *a, const ap_strategy *b) {
  double distance = __builtin_popcount(features_of(a) ^ features_of(b)) + (a->zero != b->zero) +
                    (a->schedule != b->schedule) + (a->recompute != b->recompute) / 4.0 +
                    (a->grid != b->grid) / 2.0 + (a->chunks != b->chunks) / 2.0 +
                    (a->micro_batches != b->micro_batches) / 4.0;
  for (int role = 0; role < AP_NUM_AXIS_ROLES; role++)
    distance += a->grid->degrees[role] != b->grid->degrees[role] ? 0.5 : 0;
  return distance;
}

/* The estimate, times the errors of the plans so far, of which the nearest count the most. What is
 * far from all of them keeps its own, so that one bad plan does not hide another kind. */
static ap_cost corrected(const searcher *s, const ap_strategy *strategy) {
  double weights = 0.15, time_error = 0, memory_error = 0, novelty = 1;
  for (const sample *x = s->samples.items; x < s->samples.items + s->samples.count; x++) {
    double distance = distance_between(strategy, x->strategy);
    double weight = 1 / ((0.25 + distance) * (0.25 + distance));
    weights += weight;
    time_error += weight * (x->found.seconds / x->strategy->estimate.seconds - 1);
    memory_error += weight * (x->found.bytes / fmax(x->strategy->estimate.bytes, 1) - 1);
    novelty = x->fits && x->strategy->grid == strategy->grid ? novelty * NOVELTY : novelty;
  }
  return (ap_cost){.seconds = strategy->estimate.seconds * (1 + time_error / weights) * novelty,
                   .bytes = strategy->estimate.bytes * (1 + memory_error / weights)};
}

static int by_estimate(const void *left, const void *right) {
  const ap_cost *a = &((const ap_strategy *)left)->estimate,
                *b = &((const ap_strategy *)right)->estimate;
  if (a->seconds != b->seconds)
    return a->seconds < b->seconds ? -1 : 1;
  return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* The fastest that should fit or, if there is none, the smallest. NULL if all have been tried. One
 * that is close to `beside`, which is about to be compiled, would teach little. */
static const ap_strategy *choose_next(const searcher *s, const ap_strategy *beside,
                                      bool *out_should_fit) {
  const ap_strategy *best = NULL;
  ap_cost least = {0};
  *out_should_fit = false;
  for (int64_t i = 0; i < s->strategies.count; i++) {
    const ap_strategy *strategy = &s->strategies.items[i];
    /* They are in order, and no correction takes a third off a time. */
    if (*out_should_fit && strategy->estimate.seconds > 1.5 * least.seconds)
      break;
    if (s->is_tried[i] || is_refused(s, strategy))
      continue;
    ap_cost cost = corrected(s, strategy);
    cost.seconds *= beside ? 1 + 0.1 / (1 + distance_between(strategy, beside)) : 1;
    bool fits = cost.bytes <= s->memory_bytes;
    if (best && (fits ? *out_should_fit && cost.seconds >= least.seconds
                      : *out_should_fit || cost.bytes >= least.bytes))
      continue;
    best = strategy;
    least = cost;
    *out_should_fit = fits;
  }
  return best;
}

static ap_status note_refusal(searcher *s, const ap_strategy *strategy, const ap_search_worker *w) {
  if (w->status == AP_NO_MEMORY)
    return ap_out_of_memory(s->err);
  if (s->refused.count == 0)
    s->first_refusal = w->error;
  AP_TRY_PUSH(&s->result->arena, &s->refused, s->err, features_of(strategy));
  return AP_OK;
}

static ap_status note_plan(searcher *s, const ap_strategy *strategy, ap_candidate *candidate) {
  ap_prediction *p = &candidate->prediction;
  p->fits = (double)p->peak_bytes <= s->memory_bytes;
  sample found = {strategy, {.seconds = p->step_seconds, .bytes = (double)p->peak_bytes}, p->fits};
  AP_TRY_PUSH(&s->result->arena, &s->samples, s->err, found);
  s->proven |= features_of(strategy);
  return p->fits ? ap_add_candidate(s->result, candidate, s->err) : AP_OK;
}

/* A few that should not fit are compiled too, while none has: the estimate may be wrong. */
static ap_status try_next(searcher *s, bool *out_is_exhausted) {
  const ap_strategy *chosen[AP_NUM_WORKERS] = {0};
  bool should_fit[AP_NUM_WORKERS];
  for (int i = 0; i < AP_NUM_WORKERS; i++) {
    const ap_strategy *next = choose_next(s, chosen[0], &should_fit[i]);
    if (!next || (!should_fit[i] && (s->result->candidates.count > 0 || s->long_shots >= 2)))
      break;
    chosen[i] = next;
    s->is_tried[next - s->strategies.items] = true;
    AP_TRY(
        ap_strategy_options(&s->model, next, s->given, s->err, &s->workers[i].candidate.options));
  }
  *out_is_exhausted = !chosen[0];
  ap_workers_run(s->workers);
  for (int i = 0; i < AP_NUM_WORKERS && chosen[i]; i++) {
    ap_search_worker *w = &s->workers[i];
    s->long_shots += w->status == AP_OK && !should_fit[i];
    AP_TRY(w->status == AP_OK ? note_plan(s, chosen[i], &w->candidate)
                              : note_refusal(s, chosen[i], w));
    ap_candidate_release(&w->candidate);
  }
  return AP_OK;
}

static ap_status list_strategies(searcher *s, int64_t ranks, ap_strategies *out_strategies) {
  ap_grids grids;
  ap_status status = ap_list_grids(&s->model, ranks, &grids);
  if (status == AP_OK)
    status = ap_list_strategies(&s->model, s->given, &grids, s->memory_bytes, out_strategies);
  if (status != AP_OK)
    *s->err = s->model.program->error;
  return status;
}

/* 0 if no number would, by the corrected estimates. */
static ap_status find_enough_ranks(searcher *s, int64_t *out_ranks) {
  bool is_fixed = s->given->values.mesh || s->model.program->meshes.count > 0;
  for (*out_ranks = 2 * s->result->ranks; !is_fixed && *out_ranks <= AP_MAX_RANKS / 16;
       *out_ranks *= 2) {
    ap_strategies more;
    AP_TRY(list_strategies(s, *out_ranks, &more));
    for (int64_t i = 0; i < more.count; i++)
      if (more.items[i].estimate.bytes < 2 * s->memory_bytes && !is_refused(s, &more.items[i]) &&
          corrected(s, &more.items[i]).bytes <= s->memory_bytes)
        return AP_OK;
  }
  *out_ranks = 0;
  return AP_OK;
}

static ap_status refuse_too_large(searcher *s) {
  const sample *closest = s->samples.items;
  for (const sample *x = closest; x < s->samples.items + s->samples.count; x++)
    closest = x->found.bytes < closest->found.bytes ? x : closest;
  int64_t enough;
  ap_options *options;
  AP_TRY(find_enough_ranks(s, &enough));
  AP_TRY(ap_strategy_options(&s->model, closest->strategy, s->given, s->err, &options));
  ap_text flags = {0};
  ap_describe_flags(options, &flags);
  ap_options_destroy(options);
  ap_error_set(
      s->err,
      "no strategy fits %" PRId64 " rank%s with %s for tensors. The closest needs %s, with %s. %s",
      s->result->ranks, s->result->ranks == 1 ? "" : "s", amount_phrase(s->memory_bytes, "B").text,
      amount_phrase(closest->found.bytes, "B").text, flags.failed ? "" : flags.data,
      enough                  ? phrase("By an estimate, %" PRId64 " ranks would do", enough).text
      : s->given->values.mesh ? "Leave the mesh to the search to learn how many ranks would do"
                              : "More ranks would not help");
  ap_text_release(&flags);
  return AP_INVALID;
}

static ap_status compile_the_best(searcher *s) {
  ap_search *result = s->result;
  AP_TRY(list_strategies(s, result->ranks, &s->strategies));
  if (s->strategies.count == 0)
    return ap_fail(s->err, AP_BAD_OPTION,
                   "no mesh of %" PRId64 " ranks suits the flags that are given", result->ranks);
  qsort(s->strategies.items, (size_t)s->strategies.count, sizeof(ap_strategy), by_estimate);
  AP_TRY_NEW(&result->arena, s->is_tried, s->strategies.count, s->err);
  int64_t plans =
      ap_max(ap_min(OPS_IN_ALL / ap_max(s->model.ops.count, 1), MOST_PLANS), FEWEST_PLANS);
  for (bool is_exhausted = false;
       !is_exhausted && s->refused.count < MOST_REFUSALS &&
       s->samples.count < (result->candidates.count > 0 ? plans : 3 * plans);)
    AP_TRY(try_next(s, &is_exhausted));
  result->num_estimated = s->strategies.count;
  result->num_compiled = s->samples.count;
  if (s->samples.count == 0) {
    *s->err = s->first_refusal;
    return AP_INVALID;
  }
  return result->candidates.count > 0 ? AP_OK : refuse_too_large(s);
}

static ap_status settle_ranks(searcher *s) {
  const ap_mesh *mesh = s->given->values.mesh;
  int64_t *ranks = &s->result->ranks;
  int64_t fixed = mesh                                 ? mesh->size
                  : s->model.program->meshes.count > 0 ? ap_world_size(s->model.program)
                                                       : 0;
  if (fixed && *ranks && fixed != *ranks)
    return ap_fail(s->err, AP_BAD_OPTION, "--ranks is %" PRId64 ", but the mesh has %" PRId64,
                   *ranks, fixed);
  *ranks = fixed ? fixed : *ranks;
  if (*ranks < 1 || *ranks > AP_MAX_RANKS)
    return ap_fail(s->err, AP_BAD_OPTION, "a search needs a mesh, or --ranks from 1 to %d",
                   AP_MAX_RANKS);
  return AP_OK;
}

/* The passes that check the program, and that give its ops and dtypes. */
static ap_status prepare(const searcher *s, MlirModule module) {
  MlirPassManager manager = mlirPassManagerCreate(mlirModuleGetContext(module));
  MlirOpPassManager passes = mlirPassManagerGetAsOpPassManager(manager);
  ap_status status = ap_add_pass(passes, "ap-annotate", NULL, s->err);
  if (status == AP_OK)
    status = ap_add_pass(passes, "ap-simplify", NULL, s->err);
  if (status == AP_OK && s->given->values.amp)
    status = ap_add_pass(passes, "ap-amp", NULL, s->err);
  mlirPassManagerEnableVerifier(manager, false);
  if (status == AP_OK)
    status = ap_run_passes(manager, module, s->err);
  mlirPassManagerDestroy(manager);
  return status;
}

static ap_status search_program(searcher *s, ap_program *program, MlirModule module) {
  MlirOperation function;
  ap_status status = ap_program_open(program, mlirModuleGetOperation(module));
  if (status == AP_OK)
    status = ap_find_entry(program, &function);
  if (status == AP_OK)
    status = ap_read_model(program, function, &s->given->values, &s->model);
  if (status != AP_OK) {
    *s->err = program->error;
    return status;
  }
  AP_TRY(settle_ranks(s));
  return compile_the_best(s);
}

static ap_status search_module(searcher *s) {
  MlirModule copy =
      mlirModuleFromOperation(mlirOperationClone(mlirModuleGetOperation(s->workers->module)));
  ap_status status = prepare(s, copy);
  if (status == AP_OK) {
    ap_program program;
    status = search_program(s, &program, copy);
    ap_program_close(&program);
  }
  mlirModuleDestroy(copy);
  return status;
}

static ap_status search_source(searcher *s, const void *source, size_t size, const char *name,
                               int64_t memory_bytes) {
  ap_cluster *cluster = &s->result->cluster;
  *cluster = *ap_cluster_in(&s->given->values);
  s->memory_bytes =
      (memory_bytes ? (double)memory_bytes : cluster->memory_bytes) - cluster->reserved_bytes;
  if (s->memory_bytes <= 0)
    return ap_fail(s->err, AP_BAD_OPTION,
                   "--memory leaves nothing beside the %s that libraries need",
                   amount_phrase(cluster->reserved_bytes, "B").text);
  ap_status status = ap_workers_open(s->workers, source, size, name, s->err);
  if (status == AP_OK)
    status = search_module(s);
  ap_workers_close(s->workers);
  return status;
}

ap_status ap_search_strategies(const void *source, size_t size, const char *name,
                               const ap_options *options, int64_t ranks, int64_t memory_bytes,
                               ap_error *err, ap_search **out_search) {
  ap_options *none = NULL;
  searcher s = {.err = err, .result = calloc(1, sizeof *s.result)};
  ap_status status = s.result ? ap_options_create(err, &none) : ap_out_of_memory(err);
  if (status == AP_OK) {
    s.given = options ? options : none;
    s.result->ranks = ranks;
    status = search_source(&s, source, size, name, memory_bytes);
  }
  ap_options_destroy(none);
  if (status != AP_OK)
    ap_search_destroy(s.result);
  *out_search = status == AP_OK ? s.result : NULL;
  return status;
}
