/* Puts all the jobs of a step, on every stage, into one order.
 *
 * Each rank runs its part of that one order, so no two ranks can wait for each other, even where a
 * send blocks until it is received. The order is that of a simulation in which a forward job takes
 * one unit of time and a backward job two; a transfer comes as soon as its source is done and,
 * if it would hold up other work, both its ends are between jobs. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "codegen/schedule.h"
#include "codegen/schedules.h"

enum { NUM_PIPED_ROLES = 3, NOT_YET = -1, MOST_FORWARD_JOBS = 1 << 20 };

typedef struct lane {
  const ap_mesh *mesh;
  AP_VEC(int64_t) chunks;
  ap_stage_jobs jobs;
  int64_t next, clock;
} lane;

typedef struct transfer {
  int64_t job, from, to, latest;
} transfer;

typedef struct simulation {
  ap_schedule *schedule;
  const ap_job_schedule *kind;
  bool has_backward;
  int64_t num_chunks, num_micro_batches;
  MlirAttribute sizes; /* of the micro-batches; null for a step that has one */
  AP_VEC(lane) lanes;
  int64_t *lane_of; /* by chunk */
  AP_VEC(transfer) transfers;
  ap_map inside_jobs; /* pairs of a lane and a time */
  int64_t *ends;      /* by role, chunk and micro-batch */
} simulation;

static int64_t *end_of(const simulation *s, ap_role role, int64_t chunk, int64_t micro_batch) {
  return &s->ends[((role - AP_ROLE_FORWARD) * s->num_chunks + chunk) * s->num_micro_batches +
                  micro_batch];
}

/* When the job's inputs are done, or NOT_YET. Accumulation relies on micro-batches keeping their
 * order. */
static int64_t ready_time(const simulation *s, const lane *l, ap_stage_job job) {
  int64_t chunk = l->chunks.items[job.chunk];
  if (job.micro_batch > 0 && *end_of(s, job.role, chunk, job.micro_batch - 1) == NOT_YET)
    return NOT_YET;
  if (job.role == AP_ROLE_FORWARD)
    return chunk == 0 ? l->clock : *end_of(s, AP_ROLE_FORWARD, chunk - 1, job.micro_batch);
  if (job.role == AP_ROLE_WEIGHT_GRAD)
    return *end_of(s, AP_ROLE_BACKWARD, chunk, job.micro_batch) == NOT_YET ? NOT_YET : l->clock;
  return chunk + 1 == s->num_chunks ? *end_of(s, AP_ROLE_FORWARD, chunk, job.micro_batch)
                                    : *end_of(s, AP_ROLE_BACKWARD, chunk + 1, job.micro_batch);
}

static ap_status add_job(ap_schedule *s, ap_job_key key, const ap_mesh *mesh, int64_t micro_batch,
                         int64_t time) {
  bool added;
  ap_routine *routine =
      ap_map_insert(&s->routines, s->arena, &key, sizeof key, sizeof *routine, &added);
  if (!routine)
    return ap_out_of_memory(s->err);
  if (added)
    routine->id = s->routines.count - 1;
  routine->is_run = true;
  ap_timed_job job = {routine, key, mesh, micro_batch, time, s->jobs.count};
  bool is_piped = !ap_runs_once(key.role) && !key.is_inbound;
  if (routine->count > 0 || is_piped)
    AP_TRY_PUSH(s->arena, &s->jobs, s->err, job);
  return AP_OK;
}

static ap_status run_next(simulation *s, lane *l, int64_t ready) {
  ap_stage_job job = l->jobs.list[l->next++];
  int64_t chunk = l->chunks.items[job.chunk], start = ap_max(ready, l->clock);
  ap_job_key key = {job.role, chunk,
                    s->sizes.ptr ? mlirDenseI64ArrayGetElement(s->sizes, job.micro_batch) : -1,
                    true};
  l->clock = start + (job.role == AP_ROLE_BACKWARD && !s->kind->splits_backward ? 2 : 1);
  *end_of(s, job.role, chunk, job.micro_batch) = l->clock;
  if (job.role != AP_ROLE_FORWARD && !s->has_backward)
    return AP_OK;
  int64_t index = s->schedule->jobs.count, own = l - s->lanes.items;
  AP_TRY(add_job(s->schedule, key, NULL, job.micro_batch, ready));
  int64_t source = job.role == AP_ROLE_FORWARD ? chunk - 1 : chunk + 1;
  if (s->schedule->jobs.count > index && source >= 0 && source < s->num_chunks)
    AP_TRY_PUSH(s->schedule->arena, &s->transfers, s->schedule->err,
                (transfer){index, s->lane_of[source], own, start});
  int64_t inside[] = {own, start + 1};
  if (inside[1] < l->clock &&
      !ap_map_insert(&s->inside_jobs, s->schedule->arena, inside, sizeof inside, 0, NULL))
    return ap_out_of_memory(s->schedule->err);
  key.is_inbound = false;
  return add_job(s->schedule, key, l->mesh, job.micro_batch, start);
}

/* A schedule's preferred orders can block each other, as when chunks do not go round the stages in
 * turn. Then the first job that is ready jumps its queue; one always is. */
static void jump_queue(simulation *s) {
  for (int64_t distance = 1;; distance++)
    for (int64_t i = 0; i < s->lanes.count; i++) {
      lane *l = &s->lanes.items[i];
      ap_stage_job *head = &l->jobs.list[l->next];
      if (l->next + distance >= l->jobs.count || ready_time(s, l, head[distance]) == NOT_YET)
        continue;
      ap_stage_job job = head[distance];
      memmove(head + 1, head, (size_t)distance * sizeof *head);
      *head = job;
      return;
    }
}

static ap_status simulate(simulation *s) {
  for (bool any_left = true; any_left;) {
    bool moved = false;
    any_left = false;
    for (int64_t i = 0; i < s->lanes.count; i++) {
      lane *l = &s->lanes.items[i];
      for (; l->next < l->jobs.count && ready_time(s, l, l->jobs.list[l->next]) != NOT_YET;
           moved = true)
        AP_TRY(run_next(s, l, ready_time(s, l, l->jobs.list[l->next])));
      any_left |= l->next < l->jobs.count;
    }
    if (any_left && !moved)
      jump_queue(s);
  }
  return AP_OK;
}

static ap_status list_lanes(simulation *s) {
  ap_schedule *schedule = s->schedule;
  ap_chunk_meshes chunks;
  AP_TRY(ap_read_chunks(schedule->program, schedule->function, &chunks));
  s->num_chunks = ap_max(chunks.count, 1);
  if (s->num_chunks > MOST_FORWARD_JOBS / s->num_micro_batches)
    return ap_fail(schedule->err, AP_INVALID,
                   "%" PRId64 " chunks of %" PRId64
                   " micro-batches are over the limit of %d forward jobs",
                   s->num_chunks, s->num_micro_batches, MOST_FORWARD_JOBS);
  AP_TRY_NEW(schedule->arena, s->lane_of, s->num_chunks, schedule->err);
  for (int64_t chunk = 0; chunk < s->num_chunks; chunk++) {
    const ap_mesh *mesh = chunks.count > 0 ? chunks.items[chunk] : NULL;
    int64_t i = 0;
    while (i < s->lanes.count && s->lanes.items[i].mesh != mesh)
      i++;
    if (i == s->lanes.count)
      AP_TRY_PUSH(schedule->arena, &s->lanes, schedule->err, (lane){.mesh = mesh});
    s->lane_of[chunk] = i;
    AP_TRY_PUSH(schedule->arena, &s->lanes.items[i].chunks, schedule->err, chunk);
  }
  for (int64_t i = 0; i < s->lanes.count; i++) {
    lane *l = &s->lanes.items[i];
    l->jobs = (ap_stage_jobs){i, s->lanes.count, l->chunks.count, s->num_micro_batches, 0, NULL};
    AP_TRY_NEW(schedule->arena, l->jobs.list,
               NUM_PIPED_ROLES * l->chunks.count * s->num_micro_batches, schedule->err);
    s->kind->list(&l->jobs);
  }
  return AP_OK;
}

static bool is_inside_job(const simulation *s, int64_t stage, int64_t time) {
  int64_t key[] = {stage, time};
  return ap_map_find(&s->inside_jobs, key, sizeof key);
}

/* A send blocks the CPU, and on a GPU the stream that the jobs' own collectives need. */
static bool transfers_hold_up_jobs(const ap_schedule *s) {
  bool holds_up = s->options.target != AP_TARGET_CUDA;
  for (int64_t i = 0; !holds_up && i < s->num_ops; i++) {
    ap_job_key job = ap_job_of(s->ops[i].handle);
    holds_up =
        s->ops[i].def->form == AP_FORM_COLLECTIVE && !job.is_inbound && job.role == AP_ROLE_FORWARD;
  }
  return holds_up;
}

/* Of those at one time, every other pair of stages goes first, or each would wait for the last. */
static void align_transfers(const simulation *s) {
  bool must_align = transfers_hold_up_jobs(s->schedule);
  for (const transfer *t = s->transfers.items; t < s->transfers.items + s->transfers.count; t++) {
    ap_timed_job *job = &s->schedule->jobs.items[t->job];
    int64_t time = job->time;
    while (time <= t->latest && (is_inside_job(s, t->from, time) || is_inside_job(s, t->to, time)))
      time++;
    job->time = must_align && time <= t->latest ? time : job->time;
    job->sequence += (t->from + t->to) / 2 % 2 * s->schedule->jobs.count;
  }
}

static int by_time(const void *left, const void *right) {
  const ap_timed_job *a = left, *b = right;
  int64_t difference = a->time != b->time ? a->time - b->time
                       : a->key.is_inbound != b->key.is_inbound
                           ? b->key.is_inbound - a->key.is_inbound
                           : a->sequence - b->sequence;
  return (difference > 0) - (difference < 0);
}

/* Ops that were given a job by hand may name one that the schedule does not have. */
static ap_status check_all_run(ap_schedule *s) {
  for (int64_t i = 0; i < s->actions.count; i++)
    if (!s->actions.items[i].routine->is_run)
      return ap_fail_at(s->program, mlirOperationGetLocation(s->actions.items[i].origin),
                        "the schedule has no job of this op's role, chunk and micro-batch");
  return AP_OK;
}

ap_status ap_order_jobs(ap_schedule *schedule) {
  simulation s = {.schedule = schedule,
                  .kind =
                      ap_find_job_schedule(ap_string_of(ap_get(schedule->function, "ap.schedule"))),
                  .sizes = ap_get(schedule->function, "ap.micro_batches")};
  if (!s.kind || (s.sizes.ptr && (!mlirAttributeIsADenseI64Array(s.sizes) ||
                                  mlirDenseArrayGetNumElements(s.sizes) == 0)))
    return ap_fail(schedule->err, AP_INVALID,
                   "the function's ap.schedule or ap.micro_batches is damaged");
  s.num_micro_batches = schedule->num_micro_batches =
      s.sizes.ptr ? mlirDenseArrayGetNumElements(s.sizes) : 1;
  for (int64_t i = 0; i < schedule->num_ops; i++)
    s.has_backward |= schedule->ops[i].def->form == AP_FORM_PARAM_GRAD ||
                      ap_role_of(schedule->ops[i].handle) == AP_ROLE_BACKWARD;
  AP_TRY(list_lanes(&s));
  int64_t num_ends = NUM_PIPED_ROLES * s.num_chunks * s.num_micro_batches;
  AP_TRY_NEW(schedule->arena, s.ends, num_ends, schedule->err);
  memset(s.ends, NOT_YET, (size_t)num_ends * sizeof *s.ends);

  AP_TRY(add_job(schedule, (ap_job_key){.role = AP_ROLE_PROLOGUE, .micro = -1}, NULL, 0, -1));
  AP_TRY(simulate(&s));
  AP_TRY(
      add_job(schedule, (ap_job_key){.role = AP_ROLE_OPTIMIZER, .micro = -1}, NULL, 0, INT32_MAX));
  align_transfers(&s);
  qsort(schedule->jobs.items, (size_t)schedule->jobs.count, sizeof(ap_timed_job), by_time);
  return check_all_run(schedule);
}
