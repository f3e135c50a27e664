/* The distinct ways in which a session's plans group the ranks for their named collectives. */
#ifndef AP_RUNTIME_EXECUTOR_GROUPINGS_H
#define AP_RUNTIME_EXECUTOR_GROUPINGS_H

#include "base/map.h"
#include "runtime/transport/transport.h"

/* Starts as {0}, and ends with ap_arena_release(). It only grows, and borrows from no plan. */
typedef struct ap_groupings {
  ap_arena arena;
  AP_VEC(const ap_mesh *) meshes;
  AP_VEC(ap_grouping) list;
} ap_groupings;

typedef struct ap_grouped_step {
  ap_step step;
  int64_t grouping; /* an index into the list */
} ap_grouped_step;

/* A copy that lasts. Meshes with the same axes and ranks get the same one. */
AP_NODISCARD ap_status ap_groupings_mesh(ap_groupings *groupings, const ap_mesh *mesh,
                                         ap_error *err, const ap_mesh **out_mesh);

/* Adds the plan's groupings, and fills `steps`, in `arena`, with its collectives. It reads all the
 * programs, so that every process finds the same list. */
AP_NODISCARD ap_status ap_groupings_collect(ap_groupings *groupings, const ap_plan *plan,
                                            ap_arena *arena, ap_error *err, ap_map *steps);

/* For a named collective of that plan. */
const ap_grouped_step *ap_groupings_find(const ap_map *steps, const ap_plan_program *program,
                                         const ap_instruction *instruction);

#endif
