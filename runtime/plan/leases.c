#include "runtime/plan/leases.h"

#include <stdlib.h>

#include "base/checked.h"

static int by_start(const void *left, const void *right) {
  const ap_lease *a = left, *b = right;
  int64_t difference = a->first != b->first ? a->first - b->first : a->ring - b->ring;
  return (difference > 0) - (difference < 0);
}

ap_status ap_place_leases(ap_lease *leases, int64_t count, ap_arena *scratch, ap_error *err,
                          int64_t *out_bytes) {
  const ap_lease **held; /* by rising offset */
  int64_t num_held = 0;
  *out_bytes = 0;
  AP_TRY_NEW(scratch, held, count, err);
  if (count > 0)
    qsort(leases, (size_t)count, sizeof *leases, by_start);
  for (ap_lease *lease = leases; lease < leases + count; lease++) {
    int64_t kept = 0, place = -1, end = 0;
    for (int64_t i = 0; i < num_held; i++) {
      if (held[i]->last < lease->first)
        continue;
      if (place < 0 && held[i]->offset - end >= lease->bytes)
        place = kept;
      end = place < 0 ? held[i]->offset + held[i]->bytes : end;
      held[kept++] = held[i];
    }
    lease->offset = end;
    if (!ap_checked_add(end, lease->bytes, &end)) {
      *out_bytes = INT64_MAX;
      return AP_OK;
    }
    *out_bytes = ap_max(*out_bytes, end);
    for (num_held = kept + 1; place >= 0 && kept > place; kept--)
      held[kept] = held[kept - 1];
    held[kept] = lease;
  }
  return AP_OK;
}
