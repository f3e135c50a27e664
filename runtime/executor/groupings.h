/* The distinct ways in which a plan's named collectives group the ranks. */
#ifndef AP_RUNTIME_EXECUTOR_GROUPINGS_H
#define AP_RUNTIME_EXECUTOR_GROUPINGS_H

#include "base/map.h"
#include "runtime/transport/transport.h"

/* Starts as {0}. */
typedef struct ap_groupings {
  AP_VEC(ap_grouping) list;
  ap_map steps;
} ap_groupings;

typedef struct ap_grouped_step {
  ap_step step;
  int64_t grouping; /* an index into the list */
} ap_grouped_step;

/* Reads all the programs, so that every process finds the same list. */
AP_NODISCARD ap_status ap_groupings_collect(ap_groupings *groupings, const ap_plan *plan,
                                            ap_arena *arena, ap_error *err);

/* For a named collective of that plan. */
const ap_grouped_step *ap_groupings_find(const ap_groupings *groupings,
                                         const ap_plan_program *program,
                                         const ap_instruction *instruction);

#endif
