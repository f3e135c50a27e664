/* Collectives get a stream of their own, and compute waits for one only when it must. Until then,
 * the collective's bytes are not reused. */
#include "base/checked.h"
#include "codegen/timeline.h"

/* How many actions a collective may overlap before compute waits for it just to free its dead
 * source and scratch. */
enum { OVERLAP_WINDOW = 8 };

typedef struct tracker {
  ap_timeline *timeline;
  int64_t awaited;  /* compute has waited for every collective before this moment */
  int64_t examined; /* every collective before this moment has outlived the window */
  int64_t *events;  /* by action, so that equal jobs have equal events; 0 is the compute stream's */
  int64_t num_events;
} tracker;

static bool is_collective(const ap_moment *moment) {
  return moment->action->opcode == AP_OP_COLLECTIVE;
}

static bool holds_dead_bytes(const ap_timeline *t, const ap_moment *collective, int64_t now) {
  for (int i = 0; i < collective->action->num_uses; i++)
    if (ap_span_at(t, collective, i) && ap_span_at(t, collective, i)->owner->last < now)
      return true;
  return false;
}

/* 1 + the moment of the last collective that compute must have waited for by this one, or 0. */
static int64_t latest_conflict(tracker *k, int64_t moment) {
  const ap_timeline *t = k->timeline;
  const ap_moment *now = &t->moments.items[moment];
  int64_t latest = 0;
  for (int i = 0; !is_collective(now) && i < now->action->num_uses; i++) {
    const ap_span *span = ap_span_at(t, now, i)->owner;
    latest = ap_max(latest, ap_max(span->written, i >= now->action->num_read ? span->read : 0));
  }
  for (; k->examined <= moment - OVERLAP_WINDOW; k->examined++) {
    const ap_moment *old = &t->moments.items[k->examined];
    if (is_collective(old) && holds_dead_bytes(t, old, moment))
      latest = ap_max(latest, k->examined + old->action->rest_of_bucket + 1);
  }
  return latest;
}

/* The bytes of the collectives before `end` are in use until `moment`. */
static void await(tracker *k, int64_t end, int64_t moment) {
  for (; k->awaited < end; k->awaited++) {
    const ap_moment *flying = &k->timeline->moments.items[k->awaited];
    for (int i = 0; is_collective(flying) && i < flying->action->num_uses; i++) {
      const ap_span *span = ap_span_at(k->timeline, flying, i);
      if (span)
        span->owner->last = ap_max(span->owner->last, moment - 1);
    }
  }
}

static void note_accesses(const ap_timeline *t, int64_t moment) {
  const ap_moment *now = &t->moments.items[moment];
  for (int i = 0; i < now->action->num_uses; i++) {
    const ap_span *span = ap_span_at(t, now, i);
    if (span)
      *(i < now->action->num_read ? &span->owner->read : &span->owner->written) =
          moment + now->action->rest_of_bucket + 1;
  }
}

ap_status ap_assign_streams(ap_schedule *s, ap_timeline *t) {
  tracker k = {.timeline = t};
  AP_TRY_NEW(&t->arena, k.events, s->actions.count, s->err);
  for (int64_t moment = 0; moment < t->moments.count; moment++) {
    ap_moment *now = &t->moments.items[moment];
    int64_t end =
        moment > 0 && now[-1].action->rest_of_bucket > 0 ? 0 : latest_conflict(&k, moment);
    if (end > k.awaited) {
      ap_moment *awaited = &t->moments.items[end - 1];
      int64_t *event = &k.events[awaited->action - s->actions.items];
      *event = *event ? *event : ++k.num_events;
      now->waits_for = awaited->event = *event;
      await(&k, end, moment);
    }
    if (!is_collective(now))
      continue;
    now->stream = AP_STREAM_COMMUNICATION;
    now->syncs = moment > 0 && !is_collective(&now[-1]);
    note_accesses(t, moment);
  }
  await(&k, t->moments.count, t->moments.count + 1);
  return AP_OK;
}
