/* What the pipeline passes share. */
#ifndef AP_PASSES_PIPELINE_PIPELINE_H
#define AP_PASSES_PIPELINE_PIPELINE_H

#include "passes/layout/graph.h"

/* Chunks go round the stages in turn or, in a V, down them and back up. */
typedef struct ap_chunk_order {
  int64_t num_stages, num_chunks;
  bool is_v;
} ap_chunk_order;

static inline int64_t ap_stage_of_chunk(ap_chunk_order p, int64_t chunk) {
  return p.is_v && chunk >= p.num_stages ? p.num_chunks - 1 - chunk : chunk % p.num_stages;
}

/* Cuts the ops that `counts` marks into runs that give the stages equal time, and stores each op's
 * chunk. `stages` has the stage that each op must be on, or -1. */
AP_NODISCARD ap_status ap_balance_chunks(const ap_graph *graph, const ap_option_values *options,
                                         const bool *counts, const int64_t *stages,
                                         ap_chunk_order placement, int64_t *out_chunks);

/* The set of backward ops that lead only to parameters' gradients: each product or sum that makes
 * one, and what follows it. Nothing else in the backward pass waits for them. */
AP_NODISCARD ap_status ap_find_weight_gradients(ap_program *program, const ap_operations *ops,
                                                ap_map *out_set);

static inline bool ap_is_in(const ap_map *set, MlirOperation op) {
  return ap_map_find(set, &op, sizeof op);
}

static inline ap_status ap_put_in(ap_program *program, ap_map *set, MlirOperation op) {
  return ap_map_insert(set, &program->arena, &op, sizeof op, 0, NULL)
             ? AP_OK
             : ap_out_of_memory(&program->error);
}

/* Whether the op is a matrix product, a reduction or a kernel of its own. */
bool ap_is_heavy_op(ap_program *program, MlirOperation op);

#endif
