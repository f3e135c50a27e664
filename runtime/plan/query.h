/* Questions about a plan whose indices are in range. */
#ifndef AP_RUNTIME_PLAN_QUERY_H
#define AP_RUNTIME_PLAN_QUERY_H

#include "base/checked.h"
#include "runtime/plan/plan.h"

/* The option's value, or NULL if the plan was compiled without it. */
const char *ap_plan_setting(const ap_plan *plan, const char *name);

/* How many of the plan's meshes have this rank. */
int64_t ap_plan_meshes_of(const ap_plan *plan, int64_t rank);
/* NULL for an idle rank. */
const ap_plan_program *ap_plan_program_of(const ap_plan *plan, int64_t rank);
bool ap_program_has_mesh(const ap_plan *plan, const ap_plan_program *program, const ap_mesh *mesh);

/* The first copy of a tensor of a checked plan, and its type. */
static inline const ap_binding *ap_tensor_binding(const ap_plan *plan, int64_t tensor) {
  return &plan->bindings[plan->first_copies[tensor]];
}

static inline const ap_type *ap_tensor_type(const ap_plan *plan, int64_t tensor) {
  return &plan->types[ap_tensor_binding(plan, tensor)->type];
}

/* How many instructions make up the bucket that starts here; 1 for one that is alone. */
static inline int64_t ap_bucket_size(const ap_instruction *first) {
  int64_t size = 1;
  while (first[size - 1].joins_next)
    size++;
  return size;
}

/* For two buffers of one job. */
static inline bool ap_buffers_overlap(const ap_buffer *a, const ap_buffer *b) {
  return a->space == b->space && a->index == b->index &&
         ap_max(a->offset, b->offset) < ap_min(a->offset + a->bytes, b->offset + b->bytes);
}

static inline bool ap_start_together(const ap_buffer *a, const ap_buffer *b) {
  return a->space == b->space && a->index == b->index && a->offset == b->offset;
}

/* Even an empty buffer has room, since a kernel may read one element that it then ignores. */
static inline int64_t ap_room_for(int64_t bytes) {
  return ap_round_up(ap_max(bytes, 1), AP_BUFFER_ALIGNMENT);
}

/* Whether the session holds such a tensor, which can then be fed. */
static inline bool ap_role_is_held(ap_binding_role role) {
  return role <= AP_BINDING_STATE || role == AP_BINDING_BUFFER;
}

/* Whether it is state: steps may write it, and it outlives the plans that bind it. */
static inline bool ap_role_is_state(ap_binding_role role) {
  return role != AP_BINDING_INPUT && ap_role_is_held(role);
}

/* The arena, and the room of the tensors that the session holds for the program. */
int64_t ap_peak_bytes(const ap_plan *plan, const ap_plan_program *program);

/* The part of the arena that the pool and the fixed rings take. */
ap_range ap_rings_range(const ap_plan_program *program);

/* In the arena, for a micro-batch whose jobs use the ring. */
static inline int64_t ap_slot_offset(const ap_ring *ring, int64_t micro_batch) {
  return ring->is_leased ? ring->leases[micro_batch]
                         : ring->offset + micro_batch % ring->slots * ring->slot_bytes;
}

/* One line of addresses for all that a job sees: the arena, a slot of each ring, the held tensors.
 */
typedef struct ap_flat_memory {
  const int64_t *offsets; /* by buffer */
  ap_range rings, leased_rings;
} ap_flat_memory;

/* False if memory ran out. */
bool ap_flatten(const ap_plan *plan, const ap_plan_program *program, ap_arena *arena,
                ap_flat_memory *out_flat);

static inline bool ap_job_runs_once(const ap_job *job) {
  return job->kind == 'P' || job->kind == 'O';
}

static inline int64_t ap_event_of(const ap_instruction *instruction, int64_t micro_batch) {
  return instruction->event + (instruction->slots > 1 ? micro_batch % instruction->slots : 0);
}

static inline const ap_buffer *ap_operand(const ap_plan_program *program,
                                          const ap_instruction *instruction, int index) {
  return &program->buffers[instruction->buffers[index]];
}

/* Not for scratch space. */
static inline const ap_type *ap_operand_type(const ap_plan *plan, const ap_plan_program *program,
                                             const ap_instruction *instruction, int index) {
  return &plan->types[ap_operand(program, instruction, index)->type];
}

/* For messages, as "all_reduce of 8x4xf32 at model.mlir:3:8". Operands must be in range. */
ap_phrase ap_instruction_phrase(const ap_plan *plan, const ap_plan_program *program,
                                const ap_instruction *instruction);

/* How many instructions a step runs. */
int64_t ap_step_length(const ap_plan_program *program);

/* By instruction, how often a step runs it, in jobs of any kind. NULL if memory ran out. */
int64_t *ap_count_runs(const ap_plan_program *program, ap_arena *arena);

/* Visits the instructions of one step in order. Starts as {.program = program}. */
typedef struct ap_step_cursor {
  const ap_plan_program *program;
  int64_t job, done;
} ap_step_cursor;

/* NULL after the last. */
const ap_instruction *ap_next_instruction(ap_step_cursor *cursor);

#endif
