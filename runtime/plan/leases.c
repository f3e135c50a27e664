#include "runtime/plan/leases.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

static int by_start(const void *left, const void *right) {
  const ap_lease *a = left, *b = right;
  int64_t difference = a->first != b->first ? a->first - b->first : a->ring - b->ring;
  return (difference > 0) - (difference < 0);
}

static int by_end(const void *left, const void *right) {
  const ap_lease *a = *(const ap_lease *const *)left, *b = *(const ap_lease *const *)right;
  return (a->last > b->last) - (a->last < b->last);
}

/* The free bytes. A schedule may hold thousands of leases at once, but leaves few gaps. */
typedef struct gaps {
  ap_range *items; /* ascending, and never adjacent */
  int64_t count;
} gaps;

static void remove_gap(gaps *g, int64_t index) {
  memmove(&g->items[index], &g->items[index + 1], (size_t)(--g->count - index) * sizeof *g->items);
}

static bool take(gaps *g, ap_lease *lease) {
  for (ap_range *gap = g->items; gap < g->items + g->count; gap++) {
    if (gap->extent < lease->bytes)
      continue;
    lease->offset = gap->offset;
    *gap = (ap_range){gap->offset + lease->bytes, gap->extent - lease->bytes};
    if (gap->extent == 0)
      remove_gap(g, gap - g->items);
    return true;
  }
  return false;
}

static void give_back(gaps *g, const ap_lease *lease) {
  int64_t at = g->count++;
  for (; at > 0 && g->items[at - 1].offset > lease->offset; at--)
    g->items[at] = g->items[at - 1];
  g->items[at] = (ap_range){lease->offset, lease->bytes};
  for (int64_t i = ap_min(at + 1, g->count - 1); i > 0 && i >= at; i--)
    if (g->items[i - 1].offset + g->items[i - 1].extent == g->items[i].offset) {
      g->items[i - 1].extent += g->items[i].extent;
      remove_gap(g, i);
    }
}

ap_status ap_place_leases(ap_lease *leases, int64_t count, ap_arena *scratch, ap_error *err,
                          int64_t *out_bytes) {
  const ap_lease **ending;
  gaps g = {.count = 1};
  *out_bytes = 0;
  if (count == 0)
    return AP_OK;
  AP_TRY_NEW(scratch, ending, count, err);
  AP_TRY_NEW(scratch, g.items, count + 1, err);
  g.items[0].extent = INT64_MAX;
  qsort(leases, (size_t)count, sizeof *leases, by_start);
  for (int64_t i = 0; i < count; i++)
    ending[i] = &leases[i];
  qsort((void *)ending, (size_t)count, sizeof *ending, by_end);
  for (ap_lease *lease = leases; lease < leases + count; lease++) {
    while ((*ending)->last < lease->first)
      give_back(&g, *ending++);
    if (!take(&g, lease)) {
      *out_bytes = INT64_MAX;
      return AP_OK;
    }
    *out_bytes = ap_max(*out_bytes, lease->offset + lease->bytes);
  }
  return AP_OK;
}
