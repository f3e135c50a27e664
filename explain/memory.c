/* A tensor is live from the write that makes it to its last use. Buffers at one offset that are
 * used together, such as a reshape and its operand, hold one tensor. A plan does not say which
 * writes add to a tensor; they are taken to be those that follow a write to the same buffer, or a
 * read of it in the same job, except for the buffer's very first when that does not accumulate. */
#include "explain/memory.h"

#include <string.h>

#include "base/checked.h"
#include "base/map.h"
#include "runtime/plan/calls.h"
#include "runtime/plan/query.h"

/* A longer step is sampled. */
enum { MOST_SAMPLES = 1 << 21 };

/* The tensor at one offset. Instructions are numbered from 0 in the order of the step. */
typedef struct life {
  int64_t first, last, bytes;
  int64_t buffer, job; /* of the last use */
  bool was_read;
} life;

typedef struct tracker {
  const ap_plan_program *program;
  life **lives;                      /* by buffer, and in a ring then by slot */
  const ap_instruction **first_uses; /* by buffer */
  int64_t stride;                    /* instructions a sample */
  int64_t *changes;                  /* by sample */
} tracker;

static void end_life(const tracker *t, life *l) {
  t->changes[ap_ceil_div(l->first, t->stride)] += l->bytes;
  t->changes[l->last / t->stride + 1] -= l->bytes;
  l->bytes = 0;
}

static int64_t slots_of(const ap_plan_program *program, const ap_buffer *buffer) {
  return buffer->space == AP_SPACE_RING
             ? ap_min(program->rings[buffer->index].slots, program->num_jobs + 1)
             : 1;
}

static bool accumulates(const ap_instruction *instruction) {
  for (int i = 0; i < instruction->num_cuts; i++)
    if (instruction->cuts[i].size == AP_MICRO_BATCH_CUT)
      return true;
  return instruction->opcode == AP_OP_CALL && strcmp(instruction->name, AP_MATMUL) == 0 &&
         instruction->numbers.count > AP_MATMUL_ACCUMULATES &&
         instruction->numbers.items[AP_MATMUL_ACCUMULATES] != 0;
}

static void use(const tracker *t, int64_t job, const ap_instruction *instruction, int operand,
                int64_t number) {
  int64_t buffer = instruction->buffers[operand], bytes = t->program->buffers[buffer].bytes;
  const ap_buffer *place = &t->program->buffers[buffer];
  if (bytes == 0 || place->space == AP_SPACE_HELD)
    return;
  life *l = &t->lives[buffer][t->program->jobs[job].micro_batch % slots_of(t->program, place)];
  if (!t->first_uses[buffer])
    t->first_uses[buffer] = instruction;
  bool reads = operand < instruction->num_read;
  bool adds = l->buffer == buffer && (!l->was_read || l->job == job) &&
              (t->first_uses[buffer] != instruction || accumulates(instruction));
  if (!reads && !adds && l->last != number)
    end_life(t, l);
  l->buffer = buffer;
  l->job = job;
  l->was_read = reads;
  if (l->bytes == 0)
    l->first = number;
  l->last = number;
  l->bytes = ap_max(l->bytes, bytes);
}

static ap_status start(const ap_plan *plan, tracker *t, ap_arena *arena, ap_error *err,
                       int64_t *out_resident) {
  const ap_plan_program *program = t->program;
  AP_TRY_NEW(arena, t->lives, program->num_buffers, err);
  AP_TRY_NEW(arena, t->first_uses, program->num_buffers, err);
  ap_map by_place = {0};
  for (int64_t i = 0; i < program->num_buffers; i++) {
    const ap_buffer *buffer = &program->buffers[i];
    int64_t key[] = {buffer->space, buffer->index, buffer->offset};
    t->lives[i] = ap_map_insert(&by_place, arena, key, sizeof key,
                                (size_t)slots_of(program, buffer) * sizeof(life), NULL);
    if (!t->lives[i])
      return ap_out_of_memory(err);
  }
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (program->bound_buffers[i] >= 0 && ap_role_is_held(plan->bindings[i].role))
      *out_resident += program->buffers[program->bound_buffers[i]].bytes;
  return AP_OK;
}

static ap_status find_changes(const ap_plan *plan, tracker *t, ap_arena *arena, ap_error *err) {
  const ap_plan_program *program = t->program;
  int64_t total = ap_step_length(program), number = 0;
  t->stride = total / MOST_SAMPLES + 1;
  AP_TRY_NEW(arena, t->changes, total / t->stride + 3, err);
  ap_step_cursor cursor = {.program = program};
  for (const ap_instruction *instruction; (instruction = ap_next_instruction(&cursor)); number++)
    for (int i = 0; i < instruction->num_buffers; i++)
      use(t, cursor.job, instruction, i, number);
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (program->bound_buffers[i] >= 0 && t->lives[program->bound_buffers[i]]->bytes > 0)
      t->lives[program->bound_buffers[i]]->last = ap_round_up(total, t->stride);
  for (int64_t i = 0; i < program->num_buffers; i++)
    for (int64_t slot = 0; slot < slots_of(program, &program->buffers[i]); slot++)
      end_life(t, &t->lives[i][slot]);
  return AP_OK;
}

/* Between two samples, the stage holds no more than the lower. */
static void draw(const tracker *t, const lane *l, double length, memory_curve *curve) {
  int64_t number = 0, live = curve->resident, slice = 0;
  for (int64_t i = 0; i < l->program->num_jobs; i++) {
    const ap_job *s = &l->program->jobs[i];
    ap_job_time time = l->times->jobs[i];
    double work = l->work_before[s->first + s->count] - l->work_before[s->first];
    double scale = work > 0 ? (time.end - time.start) / work : 0;
    for (int64_t at = s->first; at < s->first + s->count; at++, number++) {
      if (number % t->stride != 0)
        continue;
      int64_t before = live;
      live += t->changes[number / t->stride];
      double begins = time.start + scale * (l->work_before[at] - l->work_before[s->first]);
      double ends = begins + scale * (l->work_before[at + 1] - l->work_before[at]);
      int64_t first = ap_min((int64_t)(begins / length * MEMORY_SLICES), MEMORY_SLICES - 1);
      int64_t last = ap_min((int64_t)(ends / length * MEMORY_SLICES), MEMORY_SLICES - 1);
      for (; slice < first; slice++)
        curve->live[slice + 1] = ap_min(before, live);
      for (; slice < last; slice++)
        curve->live[slice] = ap_max(curve->live[slice], live);
      curve->live[slice] = ap_max(curve->live[slice], live);
      curve->highest = ap_max(curve->highest, live);
    }
  }
  live += t->changes[ap_ceil_div(number, t->stride)];
  while (++slice < MEMORY_SLICES)
    curve->live[slice] = live;
}

static ap_status follow_in(const ap_plan *plan, const lane *l, double length, ap_arena *arena,
                           ap_error *err, memory_curve *curve) {
  tracker t = {.program = l->program};
  AP_TRY(start(plan, &t, arena, err, &curve->resident));
  AP_TRY(find_changes(plan, &t, arena, err));
  curve->live[0] = curve->highest = curve->resident;
  draw(&t, l, length, curve);
  return AP_OK;
}

ap_status memory_follow(const ap_plan *plan, const lane *l, double length, ap_error *err,
                        memory_curve *out_curve) {
  ap_arena scratch = {0};
  *out_curve = (memory_curve){0};
  ap_status status = follow_in(plan, l, length, &scratch, err, out_curve);
  ap_arena_release(&scratch);
  return status;
}
