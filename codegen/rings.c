/* Memory for a timeline whose looped bodies run many times, and among each other.
 *
 * A storage of a micro-batch lives from the first job on its path to the last. If only the bodies
 * between those two in the timeline run meanwhile, its span is exact, and it shares the arena like
 * any other. Otherwise it goes into a ring with a slot for each micro-batch that is in flight. */
#include <math.h>

#include "codegen/timeline.h"
#include "runtime/plan/leases.h"
#include "runtime/plan/query.h"

/* What a chunk keeps is leased in parts, since smaller leases leave smaller gaps. */
enum { PARTS_OF_A_CHUNK = 4 };

/* The bodies that use a storage, whatever their size of micro-batch: the last, and those before. */
typedef struct ap_path_node {
  struct ap_path_node *before;
  const int64_t *jobs; /* the body's */
  bool has_transfer;

  bool is_measured, is_exact, ends_alike;
  int64_t slots;
  AP_VEC(ap_timeline_ring *) rings;
} path;

ap_status ap_trace_paths(ap_schedule *s, ap_timeline *t) {
  for (int64_t i = 0; i < t->used.count; i++)
    t->used.items[i]->path = NULL;
  for (int64_t moment = t->loop_first; moment <= t->loop_last; moment++) {
    const ap_moment *now = &t->moments.items[moment];
    for (int i = 0; i < now->action->num_uses; i++) {
      ap_span *span = ap_span_at(t, now, i) ? ap_span_at(t, now, i)->owner : NULL;
      if (!span || (span->path && span->path->jobs == now->body->jobs))
        continue;
      const void *key[] = {span->path, now->body->jobs};
      bool added;
      path *longer = ap_map_insert(&t->paths, &t->arena, (const void *)key, sizeof key,
                                   sizeof *longer, &added);
      if (!longer)
        return ap_out_of_memory(s->err);
      if (added)
        *longer = (path){span->path, now->body->jobs,
                         .has_transfer =
                             now->body->is_transfer || (span->path && span->path->has_transfer)};
      span->path = longer;
    }
  }
  return AP_OK;
}

/* The first and the last job of a micro-batch on a path; AP_NONE if it has none. */
typedef struct stay {
  int64_t first, last;
} stay;

static stay stay_of(const path *p, int64_t micro_batch) {
  stay found = {AP_NONE, AP_NONE};
  for (; p; p = p->before) {
    int64_t job = p->jobs[micro_batch];
    if (job != AP_NONE)
      found =
          (stay){found.first == AP_NONE ? job : ap_min(found.first, job), ap_max(found.last, job)};
  }
  return found;
}

static bool is_undisturbed(const ap_timeline *t, stay during, int64_t micro_batch) {
  const ap_timeline_job *jobs = t->jobs.items;
  for (int64_t i = during.first + 1; i <= during.last; i++)
    if (jobs[i].micro_batch != micro_batch || jobs[i].body->order <= jobs[i - 1].body->order)
      return false;
  return true;
}

/* Micro-batches start in their order, so `next` only moves on. */
static void measure(const ap_schedule *s, const ap_timeline *t, path *p) {
  if (p->is_measured)
    return;
  p->is_measured = p->is_exact = p->ends_alike = true;
  p->slots = 1;
  for (int64_t i = 0, next = 0; i < s->num_micro_batches; i++) {
    stay own = stay_of(p, i);
    if (own.first == AP_NONE)
      continue;
    next = ap_max(next, i + 1);
    while (next < s->num_micro_batches && stay_of(p, next).first < own.last)
      next++;
    p->slots = ap_max(p->slots, next - i);
    p->ends_alike &= p->jobs[i] == own.last;
    p->is_exact = p->is_exact && is_undisturbed(t, own, i);
  }
}

bool ap_always_ends_alike(const ap_schedule *s, const ap_timeline *t, const ap_span *span) {
  measure(s, t, span->path);
  return span->path->ends_alike;
}

/* On a GPU a transfer goes on beside the next jobs, so it needs bytes that they do not use. */
static bool needs_fixed_ring(const ap_schedule *s, const path *p) {
  return p->has_transfer && s->options.target == AP_TARGET_CUDA;
}

static bool needs_ring(const ap_schedule *s, const ap_timeline *t, const ap_span *span) {
  if (!span->path || !span->storage->is_per_micro_batch)
    return false;
  measure(s, t, span->path);
  return !span->path->is_exact || needs_fixed_ring(s, span->path);
}

/* How far the storages of one size of micro-batch have filled their path's rings. */
typedef struct filling {
  int64_t rings, bytes; /* the second in the last of them */
} filling;

typedef struct packer {
  ap_schedule *schedule;
  ap_timeline *timeline;
  ap_map fillings; /* by path and first body */
  bool has_chunks;
  int64_t slot_bytes; /* that a leased ring aims for */
} packer;

static ap_status too_large(const packer *k) {
  return ap_fail(k->schedule->err, AP_INVALID, "a rank's memory is over the limit of 2^63 bytes");
}

/* The sizes of micro-batch share the slots. Each fills them from the start. */
static ap_status put_in_ring(packer *k, ap_span *span) {
  ap_timeline *t = k->timeline;
  ap_error *err = k->schedule->err;
  path *p = span->path;
  const void *key[] = {p, t->moments.items[span->first].body};
  filling *f =
      ap_map_insert(&k->fillings, &t->arena, (const void *)key, sizeof key, sizeof *f, NULL);
  if (!f)
    return ap_out_of_memory(err);
  if (span->bytes > INT64_MAX / 4 || f->bytes > INT64_MAX / 4)
    return too_large(k);
  bool is_leased = !needs_fixed_ring(k->schedule, p);
  if (f->rings == 0 || (is_leased && f->bytes + span->bytes > k->slot_bytes))
    *f = (filling){f->rings + 1, 0};
  if (f->rings > p->rings.count) {
    ap_timeline_ring *ring;
    AP_TRY_NEW(&t->arena, ring, 1, err);
    *ring =
        (ap_timeline_ring){{.slots = p->slots, .is_leased = is_leased}, t->rings.count, .path = p};
    AP_TRY_PUSH(&t->arena, &t->rings, err, ring);
    AP_TRY_PUSH(&t->arena, &p->rings, err, ring);
  }
  span->ring = p->rings.items[f->rings - 1];
  span->offset = f->bytes;
  f->bytes += ap_room_for(span->bytes);
  span->ring->place.slot_bytes = ap_max(span->ring->place.slot_bytes, f->bytes);
  return AP_OK;
}

/* Whether the storages of this micro-batch's size reach the ring. */
static bool is_used_by(const packer *k, const ap_timeline_ring *ring, stay during) {
  const void *key[] = {ring->path, k->timeline->jobs.items[during.first].body};
  const filling *f = ap_map_find(&k->fillings, (const void *)key, sizeof key);
  return f && ring->index <= ring->path->rings.items[f->rings - 1]->index;
}

/* The loader will find the same leases in the plan. */
static ap_status size_pool(packer *k) {
  ap_timeline *t = k->timeline;
  AP_VEC(ap_lease) leases = {0};
  for (int64_t i = 0; i < t->rings.count; i++) {
    const ap_timeline_ring *ring = t->rings.items[i];
    for (int64_t j = 0; ring->place.is_leased && j < k->schedule->num_micro_batches; j++) {
      stay during = stay_of(ring->path, j);
      if (during.first != AP_NONE && is_used_by(k, ring, during))
        AP_TRY_PUSH(&t->arena, &leases, k->schedule->err,
                    (ap_lease){i, j, during.first, during.last, .bytes = ring->place.slot_bytes});
    }
  }
  return ap_place_leases(leases.items, leases.count, &t->arena, k->schedule->err, &t->pool_bytes);
}

/* Leases pay only where rings peak at different times. The offsets count from the pool, until that
 * is placed. */
static ap_status line_up_rings(packer *k) {
  ap_timeline *t = k->timeline;
  double fixed_bytes = 0;
  for (int64_t i = 0; i < t->rings.count; i++) {
    const ap_ring *ring = &t->rings.items[i]->place;
    fixed_bytes += ring->is_leased ? (double)ring->slots * (double)ring->slot_bytes : 0;
  }
  AP_TRY(k->has_chunks ? size_pool(k) : AP_OK);
  t->pool_bytes = (double)t->pool_bytes < fixed_bytes ? t->pool_bytes : 0;
  t->all_rings = (ap_span){
      .owner = &t->all_rings, .first = t->loop_first, .last = t->loop_last, .bytes = t->pool_bytes};
  for (int64_t i = 0; i < t->rings.count; i++) {
    ap_ring *ring = &t->rings.items[i]->place;
    int64_t bytes;
    ring->is_leased &= t->pool_bytes > 0;
    ring->offset = t->all_rings.bytes;
    if (!ring->is_leased && (!ap_checked_mul(ring->slots, ring->slot_bytes, &bytes) ||
                             !ap_checked_add(ring->offset, bytes, &t->all_rings.bytes)))
      return too_large(k);
  }
  if (t->rings.count > 0)
    AP_TRY_PUSH(&t->arena, &t->used, k->schedule->err, &t->all_rings);
  return AP_OK;
}

ap_status ap_assign_rings(ap_schedule *s, ap_timeline *t) {
  packer k = {.schedule = s, .timeline = t};
  double bytes = 0;
  int64_t forward_bodies = 0;
  AP_TRY(ap_trace_paths(s, t));
  for (int64_t i = 0; i < t->used.count; i++) {
    ap_span *span = t->used.items[i];
    bytes += needs_ring(s, t, span) ? (double)span->bytes : 0;
    if (span->path && !span->storage->is_per_micro_batch) {
      span->first = ap_min(span->first, t->loop_first);
      span->last = ap_max(span->last, t->loop_last);
    }
  }
  for (int64_t i = 0; i < t->bodies.count; i++) {
    const ap_body *body = t->bodies.items[i];
    forward_bodies += body->key.role == AP_ROLE_FORWARD && !body->is_transfer;
  }
  /* With one chunk, all rings are full through the steady state. */
  k.has_chunks = forward_bodies > 1;
  k.slot_bytes = k.has_chunks
                     ? (int64_t)fmin(bytes / (double)(forward_bodies * PARTS_OF_A_CHUNK), 0x1p60)
                     : INT64_MAX;
  for (int64_t i = 0; i < t->used.count; i++)
    if (needs_ring(s, t, t->used.items[i]))
      AP_TRY(put_in_ring(&k, t->used.items[i]));
  return line_up_rings(&k);
}
