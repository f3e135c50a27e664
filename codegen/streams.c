/* Collectives get a stream of their own, and compute waits for one only when it must. Until then,
 * the collective's bytes are not reused.
 *
 * A looped body must be right whichever job follows it, so it ends by waiting for its collectives.
 * A looped transfer does not: it records an event for its slot of each ring that it uses, and the
 * jobs that touch the slot wait for that. */
#include "base/checked.h"
#include "codegen/timeline.h"

enum { SYNC_EVENT = 0 }; /* for a record that is waited for at once */

typedef struct tracker {
  ap_schedule *schedule;
  ap_timeline *timeline;
  int64_t awaited;  /* compute has waited for every collective before this moment */
  int64_t hoarding; /* 1 + the last moment of the latest bucket that keeps dead bytes from reuse */
  int64_t overlapped; /* the same, for the latest such bucket that a library call has followed */
  int64_t num_events;
  bool has_loose_transfers;
} tracker;

static bool is_collective(const ap_moment *moment) {
  return moment->action->instruction.opcode == AP_OP_COLLECTIVE;
}

static bool is_looped_transfer(const ap_moment *moment) {
  return is_collective(moment) && moment->body->is_looped && moment->body->is_transfer;
}

static bool writes(const ap_moment *moment, int use) {
  return use >= moment->action->instruction.num_read;
}

static ap_status add_sync(tracker *k, ap_syncs *list, ap_sync sync) {
  AP_TRY_PUSH(&k->timeline->arena, list, k->schedule->err, sync);
  return AP_OK;
}

static ap_status order_streams(tracker *k, ap_syncs *list, ap_stream earlier, ap_stream later) {
  AP_TRY(add_sync(k, list, (ap_sync){AP_OP_RECORD, earlier, SYNC_EVENT, 0}));
  return add_sync(k, list, (ap_sync){AP_OP_WAIT, later, SYNC_EVENT, 0});
}

/* Whether it leaves more bytes dead than it fills, as a reduce-scatter or a send does. Any other is
 * awaited soon enough, by the reader of its result. */
static bool hoards(const ap_timeline *t, int64_t first) {
  int64_t last = first + t->moments.items[first].action->rest_of_bucket;
  double dead = 0;
  for (const ap_moment *member = &t->moments.items[first]; member <= &t->moments.items[last];
       member++)
    for (int i = 0; i < member->action->num_uses; i++) {
      const ap_span *span = ap_span_at(t, member, i);
      double bytes = (double)member->action->uses[i].bytes.extent;
      if (span)
        dead += span->owner->last <= last ? bytes : writes(member, i) ? -bytes : 0;
    }
  return dead > 0;
}

/* 1 + the moment of the last collective that compute must have waited for by this one, or 0. */
static int64_t latest_conflict(const ap_timeline *t, const ap_moment *now) {
  int64_t latest = 0;
  for (int i = 0; i < now->action->num_uses; i++) {
    const ap_span *span = ap_span_at(t, now, i)->owner;
    ap_range own = now->action->uses[i].bytes;
    for (int64_t j = 0; j < span->flights.count; j++) {
      const ap_flight *other = &span->flights.items[j];
      if ((other->writes || writes(now, i)) &&
          own.offset < other->bytes.offset + other->bytes.extent &&
          other->bytes.offset < own.offset + own.extent)
        latest = ap_max(latest, other->end);
    }
  }
  return latest;
}

/* The bytes of the collectives before `end` are in use until `last`. */
static void keep_until(tracker *k, int64_t end, int64_t last) {
  for (; k->awaited < end; k->awaited++) {
    const ap_moment *flying = &k->timeline->moments.items[k->awaited];
    bool is_tracked = is_collective(flying) && !is_looped_transfer(flying);
    for (int i = 0; is_tracked && i < flying->action->num_uses; i++) {
      const ap_span *span = ap_span_at(k->timeline, flying, i);
      if (span)
        span->owner->last = ap_max(span->owner->last, last);
    }
  }
}

/* Adds to `list` a wait for the collectives before `end`. It comes just after moment `last`. */
static ap_status await(tracker *k, int64_t end, int64_t last, ap_syncs *list) {
  if (end <= k->awaited)
    return AP_OK;
  int64_t event = ++k->num_events;
  keep_until(k, end, last);
  AP_TRY(add_sync(k, &k->timeline->moments.items[end - 1].after,
                  (ap_sync){AP_OP_RECORD, AP_STREAM_COMMUNICATION, event, 0}));
  return add_sync(k, list, (ap_sync){AP_OP_WAIT, AP_STREAM_COMPUTE, event, 0});
}

static ap_timeline_ring *ring_at(const ap_timeline *t, const ap_moment *moment, int use) {
  const ap_span *span = ap_span_at(t, moment, use);
  return span ? span->owner->ring : NULL;
}

static ap_status await_transfers(tracker *k, ap_moment *now) {
  for (int i = 0; i < now->action->num_uses; i++) {
    ap_timeline_ring *ring = ring_at(k->timeline, now, i);
    if (!ring || ring->awaited_in == now->body ||
        !(ring->is_received || (ring->is_sent && writes(now, i))))
      continue;
    ring->awaited_in = now->body;
    AP_TRY(add_sync(k, &now->before,
                    (ap_sync){AP_OP_WAIT, AP_STREAM_COMPUTE, ring->event, ring->place.slots}));
  }
  return AP_OK;
}

static ap_status record_transfer(tracker *k, ap_moment *now) {
  ap_syncs *records = &now[now->action->rest_of_bucket].after;
  k->has_loose_transfers = true;
  for (int i = 0; i < now->action->num_uses; i++) {
    ap_timeline_ring *ring = ring_at(k->timeline, now, i);
    if (!ring)
      continue;
    ring->awaited_in = NULL;
    AP_TRY(
        add_sync(k, records,
                 (ap_sync){AP_OP_RECORD, AP_STREAM_COMMUNICATION, ring->event, ring->place.slots}));
  }
  return AP_OK;
}

static ap_status note_flight(tracker *k, int64_t moment) {
  ap_timeline *t = k->timeline;
  const ap_moment *now = &t->moments.items[moment];
  for (int i = 0; i < now->action->num_uses; i++) {
    const ap_span *span = ap_span_at(t, now, i);
    ap_flight flight = {now->action->uses[i].bytes, moment + now->action->rest_of_bucket + 1,
                        writes(now, i)};
    if (span)
      AP_TRY_PUSH(&t->arena, &span->owner->flights, k->schedule->err, flight);
  }
  return AP_OK;
}

static ap_status add_collective(tracker *k, int64_t moment) {
  ap_moment *now = &k->timeline->moments.items[moment];
  bool starts_bucket = moment == 0 || now[-1].action->rest_of_bucket == 0;
  now->stream = AP_STREAM_COMMUNICATION;
  /* So the dead bytes of about two buckets are held at most, as of two layers' gradients. */
  if (starts_bucket && !is_looped_transfer(now) && hoards(k->timeline, moment)) {
    AP_TRY(await(k, k->overlapped, moment - 1, &now->before));
    k->hoarding = moment + now->action->rest_of_bucket + 1;
  }
  bool may_follow_any_job = moment == now->body->first &&
                            (now->body->is_looped || (moment > 0 && now[-1].body->is_looped));
  if (may_follow_any_job || (moment > 0 && !is_collective(&now[-1])))
    AP_TRY(order_streams(k, &now->before, AP_STREAM_COMPUTE, AP_STREAM_COMMUNICATION));
  return is_looped_transfer(now) ? record_transfer(k, now) : note_flight(k, moment);
}

static ap_status add_compute(tracker *k, int64_t moment) {
  ap_moment *now = &k->timeline->moments.items[moment];
  if (now->action->instruction.opcode == AP_OP_CALL)
    k->overlapped = k->hoarding;
  AP_TRY(await(k, latest_conflict(k->timeline, now), moment - 1, &now->before));
  return await_transfers(k, now);
}

static ap_status add_body(tracker *k, const ap_body *body) {
  ap_moment *moments = k->timeline->moments.items;
  int64_t last = body->first + body->count - 1, end = 0;
  if (!body->is_looped && k->has_loose_transfers && body->count > 0)
    AP_TRY(
        order_streams(k, &moments[body->first].before, AP_STREAM_COMMUNICATION, AP_STREAM_COMPUTE));
  for (int64_t moment = body->first; moment <= last; moment++) {
    AP_TRY(is_collective(&moments[moment]) ? add_collective(k, moment) : add_compute(k, moment));
    end = is_collective(&moments[moment]) ? moment + 1 : end;
  }
  return body->is_looped && !body->is_transfer && end > 0
             ? await(k, end, last, &moments[last].after)
             : AP_OK;
}

static void give_rings_events(tracker *k) {
  ap_timeline *t = k->timeline;
  for (const ap_moment *now = t->moments.items; now < t->moments.items + t->moments.count; now++)
    for (int i = 0; is_looped_transfer(now) && i < now->action->num_uses; i++) {
      ap_timeline_ring *ring = ring_at(t, now, i);
      if (!ring)
        continue;
      *(writes(now, i) ? &ring->is_received : &ring->is_sent) = true;
      if (ring->event == 0) {
        ring->event = k->num_events + 1;
        k->num_events += ring->place.slots;
      }
    }
}

ap_status ap_assign_streams(ap_schedule *s, ap_timeline *t) {
  tracker k = {.schedule = s, .timeline = t};
  give_rings_events(&k);
  for (int64_t i = 0; i < t->bodies.count; i++)
    AP_TRY(add_body(&k, t->bodies.items[i]));
  keep_until(&k, t->moments.count, t->moments.count);
  return AP_OK;
}
