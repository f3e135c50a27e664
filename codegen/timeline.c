#include "codegen/timeline.h"

#include "base/checked.h"

/* A collective keeps its source and scratch alive until compute has waited for it. This is how many
 * actions it may overlap before compute waits just to free them. */
enum { OVERLAP_WINDOW = 8 };

/* Refines the kinds mesh by mesh, in time proportional to the meshes' sizes. */
ap_status ap_list_rank_kinds(ap_schedule *s, ap_timelines *out_timelines) {
  typedef struct kind {
    struct kind *parent, *child;
    const ap_mesh *mesh; /* the last that its ranks are in */
    bool is_listed;
  } kind;
  const ap_program *program = s->program;
  int64_t world = 0;
  for (int64_t i = 0; i < program->meshes.count; i++)
    world = ap_max(world, program->meshes.items[i]->highest_rank + 1);
  kind idle = {.is_listed = true}, **kinds;
  AP_TRY_NEW(s->arena, kinds, world, s->err);
  for (int64_t i = 0; i < program->meshes.count; i++) {
    const ap_mesh *mesh = program->meshes.items[i];
    for (int64_t position = 0; position < mesh->size; position++) {
      kind **own = &kinds[ap_mesh_rank(mesh, position)], *before = *own ? *own : &idle;
      if (!before->child || before->child->mesh != mesh) {
        AP_TRY_NEW(s->arena, before->child, 1, s->err);
        *before->child = (kind){.parent = *own, .mesh = mesh};
      }
      *own = before->child;
    }
  }

  *out_timelines = (ap_timelines){0};
  for (int64_t rank = 0; rank < world; rank++) {
    if (!kinds[rank] || kinds[rank]->is_listed)
      continue;
    kinds[rank]->is_listed = true;
    ap_timeline timeline = {0};
    for (const kind *k = kinds[rank]; k; k = k->parent)
      AP_TRY_PUSH(s->arena, &timeline.meshes, s->err, k->mesh);
    AP_TRY_PUSH(s->arena, out_timelines, s->err, timeline);
  }
  return AP_OK;
}

static bool is_in(const ap_timeline *timeline, const ap_mesh *mesh) {
  for (int64_t i = 0; i < timeline->meshes.count; i++)
    if (timeline->meshes.items[i] == mesh)
      return true;
  return false;
}

bool ap_timeline_holds(const ap_timeline *timeline, const ap_storage *storage) {
  return !storage->mesh || is_in(timeline, storage->mesh);
}

static void touch(ap_timeline *t, const ap_storage *storage, int64_t moment) {
  ap_span *span = &t->spans[storage->id];
  if (!ap_timeline_holds(t, storage))
    return;
  if (!span->is_used)
    *span = (ap_span){true, moment, moment, storage->id, storage->bytes, 0};
  span->first = storage->is_argument ? 0 : span->first;
  span->last = storage->is_argument || storage->is_output ? t->moments.count : moment;
}

/* NULL for the far side of a collective. */
static ap_span *owner_span(const ap_timeline *t, const ap_storage *storage) {
  const ap_span *span = &t->spans[storage->id];
  return span->is_used ? &t->spans[span->owner] : NULL;
}

static void work_in_place(ap_timeline *t, const ap_use *use, int64_t moment) {
  ap_span *span = &t->spans[use->storage->id];
  for (int i = 0; i < AP_MAX_DONORS && use->donors[i] && !use->storage->is_argument; i++) {
    ap_span *donor = owner_span(t, use->donors[i]);
    if (donor->last != moment || span->last == moment)
      continue;
    donor->last = span->last;
    span->owner = donor->owner;
    return;
  }
}

typedef struct hazards {
  int64_t *written, *read; /* by owner: 1 + the moment of the latest collective to do so */
  int64_t awaited;         /* compute has waited for every collective before this moment */
  int64_t num_events;
} hazards;

/* 1 + the moment of the last collective that this one must follow, or 0. */
static int64_t latest_conflict(const ap_timeline *t, const hazards *h, int64_t moment) {
  const ap_moment *now = &t->moments.items[moment];
  int64_t latest = 0;
  for (int i = 0; now->stream == AP_STREAM_COMPUTE && i < now->action->num_uses; i++) {
    int64_t owner = t->spans[now->action->uses[i].storage->id].owner;
    latest =
        ap_max(latest, ap_max(h->written[owner], i >= now->action->num_read ? h->read[owner] : 0));
  }
  int64_t old = moment - OVERLAP_WINDOW;
  if (old < latest || t->moments.items[old].stream == AP_STREAM_COMPUTE)
    return latest;
  const ap_action *action = t->moments.items[old].action;
  for (int i = 0; i < action->num_uses; i++) {
    const ap_span *span = owner_span(t, action->uses[i].storage);
    if (span && span->last < t->moments.count)
      return old + 1;
  }
  return latest;
}

/* The bytes of the collectives before `end` are in use until `moment`. */
static void await(ap_timeline *t, hazards *h, int64_t end, int64_t moment) {
  for (; h->awaited < end; h->awaited++) {
    const ap_moment *flying = &t->moments.items[h->awaited];
    for (int i = 0; flying->stream != AP_STREAM_COMPUTE && i < flying->action->num_uses; i++) {
      ap_span *span = owner_span(t, flying->action->uses[i].storage);
      if (span)
        span->last = ap_max(span->last, moment - 1);
    }
  }
}

/* Collectives get a stream of their own, and compute waits for one only when it must. */
static ap_status overlap_collectives(ap_schedule *s, ap_timeline *t) {
  hazards h = {.num_events = 1}; /* event 0 is the compute stream's */
  AP_TRY_NEW(s->arena, h.written, s->num_storages, s->err);
  AP_TRY_NEW(s->arena, h.read, s->num_storages, s->err);
  bool compute_is_ahead = false;
  for (int64_t moment = 0; moment < t->moments.count; moment++) {
    ap_moment *now = &t->moments.items[moment];
    if (now->action->opcode == AP_OP_COLLECTIVE)
      now->stream = AP_STREAM_COMMUNICATION;
    int64_t end = latest_conflict(t, &h, moment);
    if (end > h.awaited) {
      now->waits_for = end - 1;
      t->moments.items[end - 1].event = h.num_events++;
      await(t, &h, end, moment);
    }
    now->syncs = now->stream != AP_STREAM_COMPUTE && compute_is_ahead;
    compute_is_ahead = now->stream == AP_STREAM_COMPUTE;
    for (int i = 0; !compute_is_ahead && i < now->action->num_uses; i++) {
      const ap_span *span = &t->spans[now->action->uses[i].storage->id];
      if (span->is_used)
        (i < now->action->num_read ? h.read : h.written)[span->owner] = moment + 1;
    }
  }
  await(t, &h, t->moments.count, t->moments.count + 1);
  return AP_OK;
}

ap_status ap_build_timeline(ap_schedule *s, ap_timeline *t) {
  AP_TRY_NEW(s->arena, t->spans, s->num_storages, s->err);
  for (int64_t i = 0; i < s->actions.count; i++) {
    const ap_action *action = &s->actions.items[i];
    if (is_in(t, action->meshes[0]) || is_in(t, action->meshes[1]))
      AP_TRY_PUSH(s->arena, &t->moments, s->err,
                  (ap_moment){.action = action, .waits_for = AP_NONE, .event = AP_NONE});
  }
  for (int64_t moment = 0; moment < t->moments.count; moment++) {
    const ap_action *action = t->moments.items[moment].action;
    for (int i = 0; i < action->num_uses; i++)
      touch(t, action->uses[i].storage, moment);
  }
  for (int64_t i = 0; i < s->bindings.count; i++)
    touch(t, s->bindings.items[i].value->storage, 0);
  for (int64_t moment = 0; moment < t->moments.count; moment++) {
    const ap_action *action = t->moments.items[moment].action;
    for (int i = action->num_read; i < action->num_uses; i++)
      work_in_place(t, &action->uses[i], moment);
  }
  return s->target == AP_TARGET_CUDA ? overlap_collectives(s, t) : AP_OK;
}
