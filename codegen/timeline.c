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

/* The table of jobs that the bodies of all sizes of micro-batch share. */
static ap_status find_job_table(ap_schedule *s, ap_timeline *t, ap_map *tables, ap_body *body) {
  ap_job_key key = body->key;
  size_t bytes = (size_t)s->num_micro_batches * sizeof *body->jobs;
  bool added;
  key.micro = 0;
  body->jobs = ap_map_insert(tables, &t->arena, &key, sizeof key, bytes, &added);
  if (!body->jobs)
    return ap_out_of_memory(s->err);
  if (added)
    memset(body->jobs, AP_NONE, bytes);
  return AP_OK;
}

/* A rank has the jobs of its own chunks, even empty ones, and any other that it has a part in. */
static ap_status add_body(ap_schedule *s, ap_timeline *t, const ap_timed_job *job, ap_map *tables,
                          ap_body *body) {
  *body = (ap_body){.key = job->key,
                    .is_transfer = job->key.is_inbound || (job->mesh && !is_in(t, job->mesh)),
                    .is_looped = s->num_micro_batches > 1 && !ap_runs_once(job->key.role),
                    .first = t->moments.count,
                    .order = AP_NONE};
  for (int64_t i = 0; i < job->routine->count; i++) {
    const ap_action *action = &s->actions.items[job->routine->first + i];
    if (is_in(t, action->meshes[0]) || is_in(t, action->meshes[1]))
      AP_TRY_PUSH(&t->arena, &t->moments, s->err, (ap_moment){.action = action, .body = body});
  }
  body->count = t->moments.count - body->first;
  if (body->count == 0 && (ap_runs_once(job->key.role) || body->is_transfer))
    return AP_OK;
  body->order = t->bodies.count;
  AP_TRY_PUSH(&t->arena, &t->bodies, s->err, body);
  if (!body->is_looped)
    return AP_OK;
  t->loop_first = t->loop_last < t->loop_first ? body->first : t->loop_first;
  t->loop_last = t->moments.count - 1;
  return find_job_table(s, t, tables, body);
}

static ap_status list_jobs(ap_schedule *s, ap_timeline *t) {
  ap_body **bodies;
  ap_map tables = {0};
  AP_TRY_NEW(&t->arena, bodies, s->routines.count, s->err);
  t->loop_last = AP_NONE;
  for (const ap_timed_job *job = s->jobs.items; job < s->jobs.items + s->jobs.count; job++) {
    ap_body **body = &bodies[job->routine->id];
    if (!*body) {
      AP_TRY_NEW(&t->arena, *body, 1, s->err);
      AP_TRY(add_body(s, t, job, &tables, *body));
    }
    if ((*body)->order == AP_NONE)
      continue;
    if ((*body)->is_looped)
      (*body)->jobs[job->micro_batch] = t->jobs.count;
    AP_TRY_PUSH(&t->arena, &t->jobs, s->err, (ap_timeline_job){*body, job->micro_batch});
  }
  return AP_OK;
}

static ap_status touch(ap_schedule *s, ap_timeline *t, const ap_storage *storage, int64_t first,
                       int64_t last) {
  if (storage->mesh && !is_in(t, storage->mesh))
    return AP_OK;
  ap_span *span = t->spans[storage->id];
  if (!span) {
    AP_TRY_NEW(&t->arena, span, 1, s->err);
    *span = (ap_span){.owner = span, .storage = storage, .first = first, .bytes = storage->bytes};
    t->spans[storage->id] = span;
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

static void work_in_place(const ap_schedule *s, ap_timeline *t, int64_t first, int64_t moment,
                          int use) {
  const ap_moment *now = &t->moments.items[moment];
  ap_storage *const *donors = now->action->uses[use].donors;
  int64_t last = moment + now->action->rest_of_bucket;
  ap_span *span = ap_span_at(t, now, use);
  if (!donors[0] || span->first != first || span->last == last || span->storage->is_argument)
    return;
  for (int i = 0; i < AP_MAX_DONORS && donors[i]; i++) {
    ap_span *given = t->spans[donors[i]->id], *donor = given->owner;
    if (donor->last != last || is_shared(t, first, last, moment, donor))
      continue;
    /* In a loop, only what belongs to the micro-batch is dead, and only if no job of it is to come.
     */
    if (now->body->is_looped &&
        !(span->storage->is_per_micro_batch && donors[i]->is_per_micro_batch &&
          ap_always_ends_alike(s, t, given)))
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
  AP_TRY(list_jobs(s, t));
  for (int64_t moment = 0, first = 0; moment < t->moments.count; moment++) {
    const ap_moment *now = &t->moments.items[moment];
    first = bucket_start(t, moment, first);
    for (int i = 0; i < now->action->num_uses; i++)
      AP_TRY(
          touch(s, t, now->action->uses[i].storage, first, moment + now->action->rest_of_bucket));
  }
  for (int64_t i = 0; i < s->bindings.count; i++)
    AP_TRY(touch(s, t, s->bindings.items[i].value->storage, 0, 0));
  AP_TRY(ap_trace_paths(s, t));
  for (int64_t moment = 0, first = 0; moment < t->moments.count; moment++) {
    const ap_action *action = t->moments.items[moment].action;
    first = bucket_start(t, moment, first);
    for (int i = action->instruction.num_read; i < action->num_uses; i++)
      work_in_place(s, t, first, moment, i);
  }
  AP_TRY(ap_assign_rings(s, t));
  return s->options.target == AP_TARGET_CUDA ? ap_assign_streams(s, t) : AP_OK;
}
