/* A function as propagation sees it: each value with the layout that it has and those that its
 * users want, and each op with its mesh and its placement so far. */
#ifndef AP_PASSES_LAYOUT_GRAPH_H
#define AP_PASSES_LAYOUT_GRAPH_H

#include "passes/passes.h"

/* Names the mesh of an op, for propagation to obey and remove. */
#define AP_RUNS_ON "ap.runs_on"

typedef struct ap_want {
  ap_layout layout;
  int64_t users;
} ap_want;

typedef struct ap_graph_value {
  MlirValue handle;
  const ap_type *type; /* as written: with a layout only if the user pinned one */
  ap_layout layout;
  AP_VEC(ap_want) wants;
  int64_t unplaced_users;
  int64_t born; /* the index of its op, or -1 for an argument */
  bool is_param, is_returned;
  bool must_resolve; /* it leaves the function, so nothing may stay pending */
} ap_graph_value;

typedef struct ap_graph_op {
  ap_op op;
  ap_graph_value **values; /* by tensor */
  const ap_mesh *mesh;
  ap_layout *layouts; /* by tensor */
  bool is_placed;
} ap_graph_op;

typedef struct ap_graph {
  ap_program *program;
  int64_t num_arguments, num_ops;
  ap_graph_value **arguments;
  ap_graph_op *ops;
} ap_graph;

/* Also gives every op and every value its mesh. */
AP_NODISCARD ap_status ap_graph_build(ap_program *program, MlirOperation function,
                                      ap_graph *out_graph);

static inline bool ap_is_pinned(const ap_graph_value *value) { return value->type->layout.mesh; }

/* An argument with no layout is fed in whichever its users want. */
static inline bool ap_is_free(const ap_graph_value *value) {
  return value->born < 0 && !ap_is_pinned(value);
}

#endif
