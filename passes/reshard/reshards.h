/* What the three reshard passes share.
 *
 * They only ever replace the uses of a value, and the param-grad list is such a use, so it stays
 * right without their knowing of it. */
#ifndef AP_PASSES_RESHARD_RESHARDS_H
#define AP_PASSES_RESHARD_RESHARDS_H

#include "ir/route.h"
#include "passes/passes.h"

/* The reshards under `parent`, in nested regions too, each before those that it dominates. */
AP_NODISCARD ap_status ap_list_reshards(ap_program *program, MlirOperation parent,
                                        ap_operations *reshards);

/* Whether `op` is an ap.reshard from one layout to another. */
bool ap_is_laid_out_reshard(ap_program *program, MlirOperation op);

/* A value, seen from one origin. No pass looks from one of these into another. */
typedef struct ap_reshard_key {
  MlirValue value;
  ap_origin origin;
} ap_reshard_key;

ap_reshard_key ap_reshard_key_of(MlirValue value, MlirOperation reshard);
bool ap_may_look_through(MlirOperation reshard, MlirOperation other);

/* Whether `op` may use a value that was defined earlier in `block`. */
bool ap_block_encloses(MlirBlock block, MlirOperation op);

/* Builds the route from `source` before `reshard`, as reshards or as the ops of its steps. Stores
 * each step's result; `out_stops` has room for AP_MAX_ROUTE_STEPS. */
AP_NODISCARD ap_status ap_build_route(ap_program *program, MlirOperation reshard, MlirValue source,
                                      const ap_route *route, bool as_steps, MlirValue *out_stops);

#endif
