/* Gives each buffer a fixed offset in one arena. Walking the timeline, a buffer takes the smallest
 * gap that holds it, and gives it back after its last use. */
#include <stdlib.h>

#include "base/checked.h"
#include "codegen/timeline.h"
#include "runtime/plan/query.h"

typedef struct gaps {
  AP_VEC(ap_range) list; /* ascending, and never adjacent */
  int64_t top;
} gaps;

static void remove_gap(gaps *g, int64_t index) {
  ap_range *items = g->list.items;
  memmove(&items[index], &items[index + 1], (size_t)(--g->list.count - index) * sizeof *items);
}

static bool take(gaps *g, ap_span *span) {
  if (span->bytes > INT64_MAX / 2)
    return false;
  int64_t bytes = ap_room_for(span->bytes), best = AP_NONE;
  ap_range *items = g->list.items;
  for (int64_t i = 0; i < g->list.count; i++)
    if (items[i].extent >= bytes && (best == AP_NONE || items[i].extent < items[best].extent))
      best = i;
  if (best != AP_NONE) {
    span->offset = items[best].offset;
    items[best] = (ap_range){span->offset + bytes, items[best].extent - bytes};
    if (items[best].extent == 0)
      remove_gap(g, best);
    return true;
  }
  span->offset = g->top;
  const ap_range *last = g->list.count > 0 ? &items[g->list.count - 1] : NULL;
  if (last && last->offset + last->extent == g->top)
    span->offset = items[--g->list.count].offset;
  return ap_checked_add(span->offset, bytes, &g->top);
}

static ap_status give_back(ap_schedule *s, ap_timeline *t, gaps *g, const ap_span *span) {
  ap_range freed = {span->offset, ap_room_for(span->bytes)};
  AP_TRY_PUSH(&t->arena, &g->list, s->err, freed);
  ap_range *items = g->list.items;
  int64_t at = g->list.count - 1;
  for (; at > 0 && items[at - 1].offset > freed.offset; at--)
    items[at] = items[at - 1];
  items[at] = freed;
  for (int64_t i = ap_min(at + 1, g->list.count - 1); i > 0 && i >= at; i--)
    if (items[i - 1].offset + items[i - 1].extent == items[i].offset) {
      items[i - 1].extent += items[i].extent;
      remove_gap(g, i);
    }
  return AP_OK;
}

/* A buffer's birth is at twice its first moment, and its death just after twice its last. */
typedef struct change {
  int64_t time, span;
} change;

static int by_time(const void *left, const void *right) {
  const change *a = left, *b = right;
  if (a->time != b->time)
    return a->time < b->time ? -1 : 1;
  return (a->span > b->span) - (a->span < b->span);
}

ap_status ap_place_buffers(ap_schedule *s, ap_timeline *t) {
  change *changes;
  size_t count = 0;
  AP_TRY_NEW(&t->arena, changes, 2 * t->used.count, s->err);
  for (int64_t id = 0; id < t->used.count; id++) {
    const ap_span *span = t->used.items[id];
    if (span->owner != span || span->ring || (span->storage && span->storage->is_argument))
      continue;
    changes[count++] = (change){2 * span->first, id};
    if (span->last < t->moments.count)
      changes[count++] = (change){2 * span->last + 1, id};
  }
  qsort(changes, count, sizeof *changes, by_time);

  gaps g = {0};
  for (size_t i = 0; i < count; i++) {
    ap_span *span = t->used.items[changes[i].span];
    if (changes[i].time % 2)
      AP_TRY(give_back(s, t, &g, span));
    else if (!take(&g, span))
      return ap_fail(s->err, AP_INVALID, "a rank's memory is over the limit of 2^63 bytes");
  }
  for (int64_t i = 0; i < t->rings.count; i++)
    t->rings.items[i]->place.offset += t->all_rings.offset;
  t->arena_bytes = ap_max(g.top, AP_BUFFER_ALIGNMENT);
  return AP_OK;
}
