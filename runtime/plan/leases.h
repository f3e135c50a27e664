/* Slots that rings lease from one pool. The compiler sizes the pool by this rule and the loader
 * finds the slots by it, so the rule is part of the plan format. */
#ifndef AP_RUNTIME_PLAN_LEASES_H
#define AP_RUNTIME_PLAN_LEASES_H

#include "base/layout.h"

/* A ring's slot for one micro-batch, from the first job that uses it to the last. */
typedef struct ap_lease {
  int64_t ring, micro_batch;
  int64_t first, last;
  int64_t bytes, offset; /* the second is the answer */
} ap_lease;

/* Sorts the leases by first job and then by ring. In that order each takes the lowest bytes that
 * are free during its first job. Stores the size of the pool, or INT64_MAX if that overflows. */
AP_NODISCARD ap_status ap_place_leases(ap_lease *leases, int64_t count, ap_arena *scratch,
                                       ap_error *err, int64_t *out_bytes);

#endif
