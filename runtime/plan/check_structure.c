/* Holds each part of a plan to its own rules, and each index to its table. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/plan/calls.h"
#include "runtime/plan/check.h"
#include "runtime/plan/collective.h"
#include "runtime/plan/query.h"

static const int64_t most_rank_bytes = INT64_C(1) << 60;
static const int64_t most_worker_bytes = INT64_C(1) << 40;
static const int64_t most_step_instructions = INT64_C(1) << 30;

#define REQUIRE(holds, ...)                                                                        \
  do {                                                                                             \
    if (!(holds))                                                                                  \
      return ap_fail(err, AP_INVALID, __VA_ARGS__);                                                \
  } while (0)

/* Checks each of `count` items, and says which one failed. `call` may use `i`. */
#define EACH(count, what, call)                                                                    \
  for (int64_t i = 0; i < (count); i++) {                                                          \
    ap_status item_status = (call);                                                                \
    if (item_status != AP_OK) {                                                                    \
      ap_error_prefix(err, "%s %" PRId64, (what), i);                                              \
      return item_status;                                                                          \
    }                                                                                              \
  }

static bool below(int64_t index, int64_t count) { return index >= 0 && index < count; }

static ap_status check_type(const ap_plan *plan, const ap_type *type, ap_error *err) {
  uintptr_t distance = (uintptr_t)type->layout.mesh - (uintptr_t)plan->meshes;
  REQUIRE(type->layout.mesh && distance / sizeof(ap_mesh) < (uint64_t)plan->num_meshes,
          "it is not on one of the plan's meshes");
  return ap_type_check(type, err);
}

static ap_status check_binding(const ap_plan *plan, const ap_binding *binding, ap_error *err) {
  REQUIRE(binding->name && below(binding->role, AP_NUM_BINDING_ROLES), "it lacks a name or a role");
  REQUIRE(below(binding->type, plan->num_types), "there is no type %" PRId64, binding->type);
  REQUIRE(binding->role != AP_BINDING_SKIPPED || ap_type_elements(&plan->types[binding->type]) == 1,
          "the mark of a skipped step is not a scalar");
  REQUIRE(isfinite(binding->center) && isfinite(binding->spread) && binding->index_bound >= 0,
          "its seeded values are out of range");
  return AP_OK;
}

static ap_status check_kernel(const ap_plan *plan, const ap_kernel *kernel, ap_error *err) {
  REQUIRE(kernel->source && plan->prelude, "it has no source");
  REQUIRE(kernel->work >= 0 && below(kernel->worker_bytes, most_worker_bytes) &&
              below(kernel->blocks, INT64_C(1) << 31) && below(kernel->threads, INT32_MAX) &&
              below(kernel->shared_bytes, INT32_MAX),
          "its sizes are out of range");
  return AP_OK;
}

/* Whether the program's ranks hold a block of the buffer's type. */
static bool is_here(const ap_plan *plan, const ap_plan_program *program, const ap_buffer *buffer) {
  return buffer->type >= 0 &&
         ap_program_has_mesh(plan, program, plan->types[buffer->type].layout.mesh);
}

/* `*end` is that of the pool and the fixed rings so far. */
static ap_status check_ring(const ap_plan_program *program, const ap_ring *ring, int64_t *end,
                            ap_error *err) {
  int64_t bytes;
  REQUIRE(ring->slots >= 1 && ring->slot_bytes >= 1 && ring->slot_bytes % AP_BUFFER_ALIGNMENT == 0,
          "it is empty, or not aligned");
  if (ring->is_leased) {
    REQUIRE(ring->slot_bytes <= program->pool.extent &&
                ring->slot_bytes <= most_rank_bytes / program->num_rings,
            "its slots are larger than the pool");
    return AP_OK;
  }
  REQUIRE(ring->offset == *end, "it does not start where the pool or the ring before it ends");
  REQUIRE(ap_checked_mul(ring->slots, ring->slot_bytes, &bytes) &&
              bytes <= program->arena_bytes - *end,
          "it is outside the arena");
  *end += bytes;
  return AP_OK;
}

/* -1 if there is no such space. */
static int64_t room_of_space(const ap_plan *plan, const ap_plan_program *program,
                             const ap_buffer *buffer) {
  int64_t index = buffer->index;
  if (buffer->space == AP_SPACE_ARENA)
    return index == 0 ? program->arena_bytes : -1;
  if (buffer->space == AP_SPACE_RING)
    return below(index, program->num_rings) ? program->rings[index].slot_bytes : -1;
  return below(index, plan->num_bindings) && ap_role_is_held(plan->bindings[index].role) &&
                 program->bound_buffers[index] >= 0
             ? ap_type_block_bytes(&plan->types[plan->bindings[index].type])
             : -1;
}

static ap_status check_buffer(const ap_plan *plan, const ap_plan_program *program,
                              const ap_buffer *buffer, ap_error *err) {
  static const char *const spaces[] = {"the arena", "a slot", "a held tensor"};
  REQUIRE(buffer->type == -1 || below(buffer->type, plan->num_types), "there is no type %" PRId64,
          buffer->type);
  int64_t room = below(buffer->space, AP_COUNT(spaces)) ? room_of_space(plan, program, buffer) : -1;
  REQUIRE(room >= 0, "it lies in a ring or a tensor that these ranks lack");
  REQUIRE(buffer->offset >= 0 && buffer->offset <= room && buffer->bytes >= 0 &&
              buffer->bytes <= room - buffer->offset,
          "its %" PRId64 " bytes at %" PRId64 " are outside %s of %" PRId64, buffer->bytes,
          buffer->offset, spaces[buffer->space], room);
  REQUIRE(buffer->offset % AP_BUFFER_ALIGNMENT == 0, "its offset is not aligned");
  int64_t needed =
      is_here(plan, program, buffer) ? ap_type_block_bytes(&plan->types[buffer->type]) : 0;
  REQUIRE(buffer->bytes >= needed, "it has %" PRId64 " bytes, but its type needs %" PRId64,
          buffer->bytes, needed);
  return AP_OK;
}

/* Adds the room of a held tensor to `*total`. */
static ap_status check_bound_buffer(const ap_plan *plan, const ap_plan_program *program,
                                    int64_t binding, int64_t *total, ap_error *err) {
  int64_t index = program->bound_buffers[binding];
  const ap_type *type = &plan->types[plan->bindings[binding].type];
  if (!ap_program_has_mesh(plan, program, type->layout.mesh)) {
    REQUIRE(index == -1, "it has a buffer, but lives on another mesh");
    return AP_OK;
  }
  REQUIRE(below(index, program->num_buffers), "it has no buffer");
  const ap_buffer *buffer = &program->buffers[index];
  REQUIRE(buffer->bytes >= ap_type_block_bytes(type), "its buffer is too small");
  REQUIRE(buffer->space != AP_SPACE_RING, "its buffer is in a ring");
  if (!ap_role_is_held(plan->bindings[binding].role))
    return AP_OK;
  REQUIRE(buffer->space == AP_SPACE_HELD && buffer->index == binding,
          "its buffer is not the session's memory for it");
  REQUIRE(buffer->bytes <= most_rank_bytes - *total, "the rank is over the limit of 2^60 bytes");
  *total += ap_room_for(buffer->bytes);
  return AP_OK;
}

static ap_status check_kernels(const ap_plan *plan, const ap_plan_program *program,
                               const ap_instruction *launch, ap_error *err) {
  for (int64_t i = 0; i < launch->kernels.count; i++)
    REQUIRE(below(launch->kernels.items[i], plan->num_kernels), "there is no kernel %" PRId64,
            launch->kernels.items[i]);
  REQUIRE(launch->kernel_bytes >= 0, "its kernels move a negative number of bytes");
  for (int i = 0; i < launch->num_buffers; i++) {
    const ap_buffer *buffer = ap_operand(program, launch, i);
    REQUIRE(buffer->type == -1 || is_here(plan, program, buffer), "operand %d is on another mesh",
            i);
  }
  REQUIRE(below(launch->num_cuts, AP_MAX_KERNEL_CUTS + 1), "it has too many cuts");
  AP_TRY(ap_check_tiles(launch, err));
  if (launch->num_cuts == 0)
    return AP_OK;
  REQUIRE(below(launch->mesh, plan->num_meshes) &&
              ap_program_has_mesh(plan, program, &plan->meshes[launch->mesh]),
          "its cuts are on another mesh");
  for (int i = 0; i < launch->num_cuts; i++) {
    const ap_cut *cut = &launch->cuts[i];
    if (cut->size == AP_MICRO_BATCH_CUT || cut->size == AP_RAGGED_CUT) {
      REQUIRE(!cut->axes, "its cut by micro-batch or by round has axes");
      continue;
    }
    ap_type line = {.rank = 1,
                    .shape = {cut->size},
                    .layout = {.mesh = &plan->meshes[launch->mesh], .dims = {cut->axes}}};
    AP_TRY(ap_type_check(&line, err));
  }
  return AP_OK;
}

static ap_status check_matmul(const ap_library_call *call, ap_error *err) {
  REQUIRE(call->num_tensors == call->num_read + 1 && (call->num_read == 2 || call->num_read == 3),
          "a matmul reads two buffers and perhaps a bias, and writes one");
  ap_dtype operands = call->tensors[AP_MATMUL_A].dtype,
           result = call->tensors[call->num_read].dtype;
  REQUIRE(ap_dtype_is_float(operands) && call->tensors[AP_MATMUL_B].dtype == operands &&
              (result == operands || result == AP_F32),
          "a matmul's operands are both f32 or both bf16, and its result is like them or f32");
  const ap_strided *bias = &call->tensors[AP_MATMUL_BIAS], *sums = &call->tensors[call->num_read];
  REQUIRE(call->num_read == 2 || (bias->dtype == result && bias->rank == 1 && sums->rank > 0 &&
                                  bias->letters[0] == sums->letters[sums->rank - 1]),
          "a matmul's bias is like one row of its result");
  return AP_OK;
}

/* The first rank has the largest blocks. The loader holds each other rank to the spec again. */
static ap_status check_call(const ap_plan *plan, const ap_plan_program *program,
                            const ap_instruction *instruction, ap_error *err) {
  REQUIRE(instruction->name && instruction->spec && instruction->num_buffers > 0 &&
              ap_operand(program, instruction, 0)->type >= 0,
          "a library call has a name, a spec and tensors");
  for (int i = instruction->num_read; i < instruction->num_buffers; i++) {
    const ap_buffer *written = ap_operand(program, instruction, i);
    REQUIRE(written->space != AP_SPACE_HELD, "a library call writes a tensor of the session's");
    for (int j = 0; j < i; j++)
      REQUIRE(!ap_buffers_overlap(written, ap_operand(program, instruction, j)),
              "the result overlaps an operand");
  }
  ap_library_call call;
  const ap_mesh *mesh = ap_operand_type(plan, program, instruction, 0)->layout.mesh;
  AP_TRY(ap_read_call(plan, program, instruction, ap_mesh_rank(mesh, 0), err, &call));
  return strcmp(instruction->name, AP_MATMUL) == 0 ? check_matmul(&call, err) : AP_OK;
}

static ap_status check_collective(const ap_plan *plan, const ap_plan_program *program,
                                  const ap_instruction *call, ap_error *err) {
  REQUIRE(below(call->collective, AP_NUM_COLLECTIVES) && call->num_read == 1 &&
              (call->num_buffers == 2 || call->num_buffers == 3),
          "a collective has a kind, reads one buffer, and writes a target and perhaps scratch");
  const ap_buffer *source = ap_operand(program, call, 0), *target = ap_operand(program, call, 1);
  REQUIRE(is_here(plan, program, source) || is_here(plan, program, target),
          "these ranks are on neither side of the collective");
  REQUIRE(source->type >= 0 && target->type >= 0, "a collective's source and target need types");
  const ap_type *from = &plan->types[source->type], *to = &plan->types[target->type];
  const char *name = ap_step_name(call->collective);
  ap_step step;
  REQUIRE(from->dtype == to->dtype && ap_type_same_shape(from, to) &&
              ap_step_match(call->collective, from, to, &step),
          "no %s turns %s %s into %s %s", name, ap_shape_phrase(from).text,
          ap_layout_phrase(from).text, ap_shape_phrase(to).text, ap_layout_phrase(to).text);

  ap_buffer scratch = call->num_buffers == 3 ? *ap_operand(program, call, 2) : (ap_buffer){0};
  int64_t needed = ap_collective_scratch_bytes(call->collective, from, to);
  REQUIRE(scratch.bytes >= needed, "the %s has %" PRId64 " bytes of scratch, but needs %" PRId64,
          name, scratch.bytes, needed);
  bool in_place = call->collective == AP_STEP_ALL_REDUCE && ap_start_together(source, target);
  REQUIRE((in_place || !ap_buffers_overlap(source, target)) &&
              !ap_buffers_overlap(source, &scratch) && !ap_buffers_overlap(target, &scratch),
          "the buffers of the %s overlap", name);
  return AP_OK;
}

static ap_status check_test(const ap_plan *plan, const ap_plan_program *program,
                            const ap_instruction *test, ap_error *err) {
  REQUIRE(test->num_buffers == 1 && test->num_read == 1 &&
              is_here(plan, program, ap_operand(program, test, 0)),
          "a test reads one tensor of these ranks");
  const ap_type *type = ap_operand_type(plan, program, test, 0);
  REQUIRE(type->dtype == AP_I1 && type->rank == 0 && !type->layout.pending,
          "a test needs an i1 scalar that all ranks have alike");
  return AP_OK;
}

static ap_status check_instruction(const ap_plan *plan, const ap_plan_program *program,
                                   const ap_instruction *instruction, ap_error *err) {
  REQUIRE(below(instruction->stream, AP_NUM_STREAMS), "there is no such stream");
  REQUIRE(below(instruction->num_buffers, AP_MAX_KERNEL_BUFFERS + 1) &&
              below(instruction->num_read, instruction->num_buffers + 1),
          "it has too many buffers");
  for (int i = 0; i < instruction->num_buffers; i++)
    REQUIRE(below(instruction->buffers[i], program->num_buffers), "there is no buffer %" PRId64,
            instruction->buffers[i]);
  switch (instruction->opcode) {
  case AP_OP_LAUNCH:
    REQUIRE(instruction->kernels.count == 1, "a launch has one kernel");
    return check_kernels(plan, program, instruction, err);
  case AP_OP_CALL:
    AP_TRY(check_kernels(plan, program, instruction, err));
    return check_call(plan, program, instruction, err);
  case AP_OP_COLLECTIVE:
    return instruction->is_ragged ? AP_OK : check_collective(plan, program, instruction, err);
  case AP_OP_ROUND:
    return check_kernels(plan, program, instruction, err);
  case AP_OP_TEST:
    return check_test(plan, program, instruction, err);
  case AP_OP_RECORD:
  case AP_OP_WAIT:
    REQUIRE(below(instruction->event, program->num_events) &&
                below(instruction->slots, program->num_events - instruction->event + 1),
            "there is no event %" PRId64 ", or not for all its slots", instruction->event);
    REQUIRE(instruction->num_buffers == 0, "a record or a wait has no buffers");
    return AP_OK;
  }
  return ap_fail(err, AP_INVALID, "there is no such opcode");
}

static ap_status check_job(const ap_plan_program *program, const ap_job *job, int64_t *total,
                           ap_error *err) {
  REQUIRE(job->kind && strchr("PFBWOT", job->kind) && job->micro_batch >= 0 && job->chunk >= 0,
          "its kind, micro-batch or chunk is out of range");
  REQUIRE(below(job->first, program->num_instructions + 1) &&
              below(job->count, program->num_instructions - job->first + 1),
          "it runs past the program's instructions");
  *total += job->count;
  REQUIRE(*total <= most_step_instructions, "the step is over the limit of 2^30 instructions");
  return AP_OK;
}

static ap_status check_conditions(const ap_plan_program *program, const bool *starts_job,
                                  ap_error *err) {
  bool is_tested = false;
  for (int64_t i = 0; i < program->num_instructions; i++) {
    const ap_instruction *instruction = &program->instructions[i];
    is_tested = (is_tested && !starts_job[i]) || instruction->opcode == AP_OP_TEST;
    REQUIRE(!instruction->is_conditional || (is_tested && (instruction->opcode == AP_OP_LAUNCH ||
                                                           instruction->opcode == AP_OP_CALL)),
            "only a kernel or a library call that follows a test in its job can be conditional");
  }
  return AP_OK;
}

/* Jobs share their instructions, so each run of them is looked at once. */
static ap_status check_sequences(const ap_plan *plan, const ap_plan_program *program,
                                 ap_error *err) {
  bool *starts_job = calloc((size_t)program->num_instructions + 1, sizeof *starts_job);
  if (!starts_job)
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < program->num_jobs; i++)
    starts_job[program->jobs[i].first] |= program->jobs[i].count > 0;
  ap_status status = check_conditions(program, starts_job, err);
  if (status == AP_OK)
    status = ap_check_rounds(plan, program, starts_job, err);
  free(starts_job);
  return status;
}

static ap_status check_program(const ap_plan *plan, const ap_plan_program *program, ap_error *err) {
  for (int64_t i = 0; i < program->num_meshes; i++)
    REQUIRE(below(program->meshes[i], plan->num_meshes) &&
                (i == 0 || program->meshes[i - 1] < program->meshes[i]),
            "its meshes are not an ascending list of the plan's");
  REQUIRE(program->arena_bytes >= AP_BUFFER_ALIGNMENT && program->arena_bytes <= most_rank_bytes,
          "an arena of %" PRId64 " bytes is outside the limits", program->arena_bytes);
  REQUIRE(below(program->num_events, program->num_instructions + 64 * program->num_jobs + 1024),
          "it has far more events than instructions and jobs");
  int64_t total = 0, bytes = program->arena_bytes;
  ap_range pool = program->pool;
  REQUIRE(below(pool.offset, program->arena_bytes + 1) &&
              below(pool.extent, program->arena_bytes - pool.offset + 1) &&
              (pool.offset | pool.extent) % AP_BUFFER_ALIGNMENT == 0,
          "its pool is outside the arena, or not aligned");
  int64_t end = pool.offset + pool.extent;
  EACH(program->num_rings, "ring", check_ring(program, &program->rings[i], &end, err))
  EACH(program->num_buffers, "buffer", check_buffer(plan, program, &program->buffers[i], err))
  EACH(plan->num_bindings, "binding", check_bound_buffer(plan, program, i, &bytes, err))
  EACH(program->num_instructions, "instruction",
       check_instruction(plan, program, &program->instructions[i], err))
  EACH(program->num_jobs, "job", check_job(program, &program->jobs[i], &total, err))
  return check_sequences(plan, program, err);
}

ap_status ap_check_structure(const ap_plan *plan, ap_error *err) {
  REQUIRE(below(plan->target, AP_TARGET_CUDA + 1), "there is no such target");
  REQUIRE(isfinite(plan->model_flops), "its count of operations is not a number");
  REQUIRE(plan->world_size >= 1 && plan->world_size <= AP_MAX_RANKS,
          "a world of %" PRId64 " ranks is outside the limits of 1 and %d", plan->world_size,
          AP_MAX_RANKS);
  for (int64_t i = 0; i < plan->num_meshes; i++)
    REQUIRE(plan->meshes[i].highest_rank < plan->world_size,
            "mesh %" PRId64 " has a rank outside the world", i);
  EACH(plan->num_types, "type", check_type(plan, &plan->types[i], err))
  EACH(plan->num_bindings, "binding", check_binding(plan, &plan->bindings[i], err))
  EACH(plan->num_kernels, "kernel", check_kernel(plan, &plan->kernels[i], err))
  EACH(plan->num_programs, "program", check_program(plan, &plan->programs[i], err))
  for (int64_t rank = 0; rank < plan->world_size; rank++)
    REQUIRE(ap_plan_program_of(plan, rank) || ap_plan_meshes_of(plan, rank) == 0,
            "rank %" PRId64 " is in a mesh, but has no program", rank);
  return AP_OK;
}
