/* Keeps rings apart from the rest of the arena while micro-batches run, so that two buffers of such
 * jobs share bytes only if they lie in the same space. The other checks rely on that. Then follows
 * the jobs, to see that the fixed rings have enough slots and to find the leased ones. */
#include <inttypes.h>

#include "base/map.h"
#include "runtime/plan/check.h"
#include "runtime/plan/leases.h"
#include "runtime/plan/query.h"

static const char *fault_of(const ap_buffer *buffer, ap_range rings, bool runs_once,
                            bool runs_in_loop) {
  if (runs_once && buffer->space == AP_SPACE_RING)
    return "lies in a ring, but its job has no micro-batch";
  bool meets_rings = ap_buffers_overlap(
      buffer, &(ap_buffer){.space = AP_SPACE_ARENA, .offset = rings.offset, .bytes = rings.extent});
  return runs_in_loop && meets_rings ? "overlaps the rings, while micro-batches run" : NULL;
}

static ap_status check_apart(const ap_plan *plan, const ap_plan_program *program, ap_arena *scratch,
                             ap_error *err) {
  /* By instruction: how many more jobs start than end there, for micro-batches and once a step. */
  int64_t (*changes)[2], jobs[2] = {0};
  AP_TRY_NEW(scratch, changes, program->num_instructions + 1, err);
  for (const ap_job *job = program->jobs; job < program->jobs + program->num_jobs; job++) {
    changes[job->first][ap_job_runs_once(job)]++;
    changes[job->first + job->count][ap_job_runs_once(job)]--;
  }
  ap_range rings = ap_rings_range(program);
  for (int64_t i = 0; i < program->num_instructions; i++) {
    const ap_instruction *instruction = &program->instructions[i];
    jobs[0] += changes[i][0];
    jobs[1] += changes[i][1];
    for (int j = 0; j < instruction->num_buffers; j++) {
      const char *fault =
          fault_of(ap_operand(program, instruction, j), rings, jobs[1] > 0, jobs[0] > 0);
      if (fault)
        return ap_fail(err, AP_INVALID, "program %td: instruction %" PRId64 ": operand %d %s",
                       program - plan->programs, i, j, fault);
    }
  }
  return AP_OK;
}

enum { MOST_LEASES = 1 << 24 };

typedef AP_VEC(int64_t) ring_list;

typedef struct lessor {
  const ap_plan *plan;
  ap_plan_program *program;
  ap_arena *scratch;
  ap_map lists;       /* by run of instructions: the rings that it uses */
  int64_t *listed_in; /* by ring: the number of the latest list that has it */
  int64_t **holders;  /* by fixed ring and slot: the latest micro-batch to use it */
  AP_VEC(ap_lease) leases;
} lessor;

static ap_status list_rings(lessor *l, const ap_job *job, ap_error *err,
                            const ring_list **out_list) {
  const ap_plan_program *program = l->program;
  int64_t key[] = {job->first, job->count};
  bool added;
  ring_list *list = ap_map_insert(&l->lists, l->scratch, key, sizeof key, sizeof *list, &added);
  *out_list = list;
  if (!list)
    return ap_out_of_memory(err);
  for (int64_t i = job->first; added && i < job->first + job->count; i++)
    for (int j = 0; j < program->instructions[i].num_buffers; j++) {
      const ap_buffer *buffer = ap_operand(program, &program->instructions[i], j);
      if (buffer->space != AP_SPACE_RING || l->listed_in[buffer->index] == l->lists.count)
        continue;
      l->listed_in[buffer->index] = l->lists.count;
      AP_TRY_PUSH(l->scratch, list, err, buffer->index);
    }
  return AP_OK;
}

/* Micro-batches take a slot in their order, so one that comes back to it finds another's bytes. */
static ap_status take_slot(const lessor *l, int64_t ring, const ap_job *job, ap_error *err) {
  int64_t slots = l->program->rings[ring].slots;
  int64_t *holder = &l->holders[ring][job->micro_batch % slots];
  if (job->micro_batch < *holder)
    return ap_fail(err, AP_INVALID,
                   "program %td: ring %" PRId64 " has too few slots (%" PRId64 "): job %td needs "
                   "that of micro-batch %" PRId64 ", which micro-batch %" PRId64 " has taken",
                   l->program - l->plan->programs, ring, slots, job - l->program->jobs,
                   job->micro_batch, *holder);
  *holder = job->micro_batch;
  return AP_OK;
}

/* Meanwhile a ring's `leases` hold 1 + the index of each lease. */
static ap_status add_uses(lessor *l, int64_t index, ap_error *err) {
  const ap_job *job = &l->program->jobs[index];
  const ring_list *list;
  AP_TRY(list_rings(l, job, err, &list));
  for (int64_t i = 0; i < list->count; i++) {
    const ap_ring *ring = &l->program->rings[list->items[i]];
    if (!ring->is_leased) {
      AP_TRY(take_slot(l, list->items[i], job, err));
      continue;
    }
    int64_t *number = &ring->leases[job->micro_batch];
    if (*number == 0) {
      AP_TRY_PUSH(l->scratch, &l->leases, err,
                  (ap_lease){list->items[i], job->micro_batch, index, .bytes = ring->slot_bytes});
      *number = l->leases.count;
    }
    l->leases.items[*number - 1].last = index;
  }
  return AP_OK;
}

static ap_status find_slots(ap_plan *plan, ap_plan_program *program, ap_arena *scratch,
                            ap_error *err) {
  lessor l = {.plan = plan, .program = program, .scratch = scratch};
  int64_t last_micro_batch = 0, bytes;
  for (int64_t i = 0; i < program->num_jobs; i++)
    last_micro_batch = ap_max(last_micro_batch, program->jobs[i].micro_batch);
  if (last_micro_batch >= ap_min(MOST_LEASES / program->num_rings, program->num_jobs + 1))
    return ap_fail(err, AP_INVALID,
                   "program %td has too many micro-batches for its jobs or its rings",
                   program - plan->programs);
  AP_TRY_NEW(scratch, l.holders, program->num_rings, err);
  for (int64_t i = 0; i < program->num_rings; i++) {
    ap_ring *ring = &program->rings[i];
    AP_TRY_NEW(&plan->arena, ring->leases, ring->is_leased ? last_micro_batch + 1 : 0, err);
    AP_TRY_NEW(scratch, l.holders[i], ap_min(ring->slots, last_micro_batch + 1), err);
  }
  AP_TRY_NEW(scratch, l.listed_in, program->num_rings, err);
  for (int64_t i = 0; i < program->num_jobs; i++)
    AP_TRY(add_uses(&l, i, err));
  AP_TRY(ap_place_leases(l.leases.items, l.leases.count, scratch, err, &bytes));
  if (bytes > program->pool.extent)
    return ap_fail(err, AP_INVALID,
                   "program %td: its rings lease %" PRId64 " bytes, but its pool has %" PRId64,
                   program - plan->programs, bytes, program->pool.extent);
  for (int64_t i = 0; i < l.leases.count; i++) {
    const ap_lease *lease = &l.leases.items[i];
    program->rings[lease->ring].leases[lease->micro_batch] = program->pool.offset + lease->offset;
  }
  return AP_OK;
}

ap_status ap_check_rings(ap_plan *plan, ap_plan_program *program, ap_arena *scratch,
                         ap_error *err) {
  if (program->num_rings == 0)
    return AP_OK;
  AP_TRY(check_apart(plan, program, scratch, err));
  return find_slots(plan, program, scratch, err);
}
