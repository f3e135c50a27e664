/* A strategy, and the stages that it passes through:
 *
 *   model.c, splits.c  what the program does, and its layouts for tensor parallelism
 *   meshes.c           the meshes that the ranks can form
 *   space.c            the strategies on each
 *   estimate.c         a quick guess at the time and the memory of each
 *   flags.c            a strategy as options
 *   search.c           picks the most promising, and corrects the guesses by their plans
 *   compile.c          makes and plays those plans
 *   ranking.c          the result, for people and as JSON */
#ifndef AP_SEARCH_STRATEGY_H
#define AP_SEARCH_STRATEGY_H

#include "codegen/schedule_list.h"
#include "search/model.h"

typedef enum ap_axis_role {
  AP_PIPELINE,
  AP_DATA,
  AP_EXPERT,
  AP_CONTEXT,
  AP_TENSOR,
  AP_NUM_AXIS_ROLES,
} ap_axis_role;

/* What a model has of each kind of op, value and weight, under one choice of splits. */
typedef struct ap_model_totals ap_model_totals;

typedef struct ap_grid {
  ap_mesh mesh;
  ap_axis_role roles[AP_MAX_AXES];
  int64_t degrees[AP_NUM_AXIS_ROLES];
  bool is_written; /* in the program, with its layouts */
  const ap_splits *splits;
  const ap_model_totals *totals;
  ap_spread spreads[AP_NUM_AXIS_ROLES];
  ap_spread copies, expert_copies; /* the ranks that hold the same weights, or the same experts */
} ap_grid;

typedef AP_VEC(ap_grid *) ap_grids;

/* Besides none and the cheap ops, whole layers are recomputed in eighths of their number. */
enum { AP_RECOMPUTE_CHEAP = -1, AP_RECOMPUTE_ALL = 8 };

typedef struct ap_cost {
  double seconds, bytes;
} ap_cost;

typedef struct ap_strategy {
  const ap_grid *grid;
  const char *schedule;
  int64_t micro_batches, chunks, zero, recompute;
  bool splits_sequence, keeps_gathered;
  ap_cost estimate;
} ap_strategy;

typedef AP_VEC(ap_strategy) ap_strategies;

static inline int64_t ap_batch_parts(const ap_grid *grid) {
  return grid->degrees[AP_DATA] * grid->degrees[AP_EXPERT];
}

/* The first axis with that role; NULL if there is none. */
const char *ap_axis_of(const ap_grid *grid, ap_axis_role role);

/* All is in the arena of the model's program. */
AP_NODISCARD ap_status ap_list_grids(const ap_model *model, int64_t ranks, ap_grids *out_grids);
/* With their estimates. Leaves out those that are slower and hardly smaller than another that fits
 * `memory_bytes` with ease. */
AP_NODISCARD ap_status ap_list_strategies(const ap_model *model, const ap_options *given,
                                          const ap_grids *grids, double memory_bytes,
                                          ap_strategies *out_strategies);

AP_NODISCARD ap_status ap_count_totals(const ap_model *model, const ap_splits *splits,
                                       const ap_model_totals **out_totals);

/* One micro-batch through the whole model, on one rank of each stage in turn. */
typedef struct ap_pass_cost {
  double forward, backward, traffic;   /* seconds */
  double layer_forward, cheap_forward; /* the part that each kind of recomputation repeats */
  double saved_bytes, layer_bytes,
      cheap_bytes; /* and the part of the saved bytes that each frees */
  double largest_bytes, crossing_bytes, longest;
} ap_pass_cost;

ap_pass_cost ap_estimate_pass(const ap_model *model, const ap_strategy *strategy);
ap_cost ap_estimate(const ap_model *model, const ap_strategy *strategy, const ap_pass_cost *pass);

/* The strategy's flags, and then the given ones. The caller destroys `*out_options`. */
AP_NODISCARD ap_status ap_strategy_options(const ap_model *model, const ap_strategy *strategy,
                                           const ap_options *given, ap_error *err,
                                           ap_options **out_options);
/* For people: the flags that spread the work, with the layouts and the layers only counted. */
void ap_describe_flags(const ap_options *options, ap_text *text);

#endif
