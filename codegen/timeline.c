#include "codegen/timeline.h"

#include "base/checked.h"

/* Refines the kinds mesh by mesh, in time proportional to the meshes' sizes. */
ap_status ap_list_rank_kinds(ap_schedule *s, ap_timelines *out_timelines) {
  typedef struct kind {
    struct kind *parent, *child;
    const ap_mesh *mesh; /* the last that its ranks are in */
    bool is_listed;
  } kind;
  const ap_program *program = s->program;
  int64_t world = ap_world_size(program);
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

/* A rank has the jobs of its own chunks, even empty ones, and any other that it has a part in. */
static ap_status add_job(ap_schedule *s, ap_timeline *t, const ap_timed_job *job) {
  ap_timeline_job own = {job, job->key.is_inbound || (job->mesh && !is_in(t, job->mesh)),
                         t->moments.count, 0};
  for (int64_t i = 0; job->routine && i < job->routine->count; i++) {
    const ap_action *action = &s->actions.items[job->routine->first + i];
    if (is_in(t, action->meshes[0]) || is_in(t, action->meshes[1]))
      AP_TRY_PUSH(&t->arena, &t->moments, s->err,
                  (ap_moment){.action = action,
                              .micro_batch = job->micro_batch,
                              .waits_for = AP_NONE,
                              .event = AP_NONE});
  }
  own.count = t->moments.count - own.first;
  if (own.count > 0 || (!ap_runs_once(job->key.role) && !own.is_transfer))
    AP_TRY_PUSH(&t->arena, &t->jobs, s->err, own);
  return AP_OK;
}

static ap_status touch(ap_schedule *s, ap_timeline *t, const ap_storage *storage,
                       int64_t micro_batch, int64_t first, int64_t last) {
  if (storage->mesh && !is_in(t, storage->mesh))
    return AP_OK;
  if (!t->spans[storage->id])
    AP_TRY_NEW(&t->arena, t->spans[storage->id],
               storage->is_per_micro_batch ? s->num_micro_batches : 1, s->err);
  ap_span *span = &t->spans[storage->id][storage->is_per_micro_batch ? micro_batch : 0];
  if (!span->owner) {
    *span = (ap_span){
        .owner = span, .first = storage->is_argument ? -1 : first, .bytes = storage->bytes};
    AP_TRY_PUSH(&t->arena, &t->used, s->err, span);
  }
  span->last = storage->is_argument || storage->is_output ? t->moments.count : last;
  return AP_OK;
}

/* Whether another member of the bucket that spans these moments uses the bytes too. */
static bool is_shared(const ap_timeline *t, int64_t first, int64_t last, int64_t moment,
                      const ap_span *owner) {
  for (int64_t i = first; i <= last; i++)
    if (i != moment && ap_span_at(t, &t->moments.items[i], 0)->owner == owner)
      return true;
  return false;
}

static void work_in_place(ap_timeline *t, int64_t first, int64_t moment, int use) {
  const ap_moment *now = &t->moments.items[moment];
  ap_storage *const *donors = now->action->uses[use].donors;
  int64_t last = moment + now->action->rest_of_bucket;
  ap_span *span = ap_span_at(t, now, use);
  for (int i = 0; i < AP_MAX_DONORS && donors[i] && span->first == first && span->last != last;
       i++) {
    ap_span *donor =
        t->spans[donors[i]->id][donors[i]->is_per_micro_batch ? now->micro_batch : 0].owner;
    if (donor->last != last || is_shared(t, first, last, moment, donor))
      continue;
    donor->last = span->last;
    span->owner = donor;
    return;
  }
}

/* The first moment of the bucket that `moment` is in, given that of the moment before. */
static int64_t bucket_start(const ap_timeline *t, int64_t moment, int64_t before) {
  return moment > 0 && t->moments.items[moment - 1].action->rest_of_bucket > 0 ? before : moment;
}

ap_status ap_build_timeline(ap_schedule *s, ap_timeline *t) {
  AP_TRY_NEW(&t->arena, t->spans, s->num_storages, s->err);
  for (int64_t i = 0; i < s->jobs.count; i++)
    AP_TRY(add_job(s, t, &s->jobs.items[i]));
  for (int64_t moment = 0, first = 0; moment < t->moments.count; moment++) {
    const ap_moment *now = &t->moments.items[moment];
    first = bucket_start(t, moment, first);
    for (int i = 0; i < now->action->num_uses; i++)
      AP_TRY(touch(s, t, now->action->uses[i].storage, now->micro_batch, first,
                   moment + now->action->rest_of_bucket));
  }
  for (int64_t i = 0; i < s->bindings.count; i++)
    AP_TRY(touch(s, t, s->bindings.items[i].value->storage, 0, 0, 0));
  for (int64_t moment = 0, first = 0; moment < t->moments.count; moment++) {
    const ap_action *action = t->moments.items[moment].action;
    first = bucket_start(t, moment, first);
    for (int i = action->num_read; i < action->num_uses; i++)
      work_in_place(t, first, moment, i);
  }
  return s->target == AP_TARGET_CUDA ? ap_assign_streams(s, t) : AP_OK;
}
