#include "runtime/plan/query.h"

#include <stdio.h>
#include <string.h>

#include "runtime/plan/instructions.h"

const char *ap_plan_setting(const ap_plan *plan, const char *name) {
  for (int64_t i = 0; i < plan->num_settings; i++)
    if (strcmp(plan->settings[i].name, name) == 0)
      return plan->settings[i].value;
  return NULL;
}

int64_t ap_plan_meshes_of(const ap_plan *plan, int64_t rank) {
  int64_t count = 0;
  for (int64_t i = 0; i < plan->num_meshes; i++)
    count += ap_mesh_position(&plan->meshes[i], rank) >= 0;
  return count;
}

const ap_plan_program *ap_plan_program_of(const ap_plan *plan, int64_t rank) {
  int64_t count = ap_plan_meshes_of(plan, rank);
  for (int64_t i = 0; count > 0 && i < plan->num_programs; i++) {
    const ap_plan_program *program = &plan->programs[i];
    bool fits = program->num_meshes == count;
    for (int64_t j = 0; fits && j < count; j++)
      fits = ap_mesh_position(&plan->meshes[program->meshes[j]], rank) >= 0;
    if (fits)
      return program;
  }
  return NULL;
}

bool ap_program_has_mesh(const ap_plan *plan, const ap_plan_program *program, const ap_mesh *mesh) {
  for (int64_t i = 0; i < program->num_meshes; i++)
    if (&plan->meshes[program->meshes[i]] == mesh)
      return true;
  return false;
}

static int64_t held_room(const ap_plan *plan, const ap_plan_program *program, int64_t binding) {
  const ap_binding *held = &plan->bindings[binding];
  return ap_role_is_held(held->role) && program->bound_buffers[binding] >= 0
             ? ap_room_for(ap_type_block_bytes(&plan->types[held->type]))
             : 0;
}

int64_t ap_peak_bytes(const ap_plan *plan, const ap_plan_program *program) {
  int64_t bytes = program->arena_bytes;
  for (int64_t i = 0; i < plan->num_bindings; i++)
    bytes += held_room(plan, program, i);
  return bytes;
}

ap_range ap_rings_range(const ap_plan_program *program) {
  ap_range range = program->pool;
  for (const ap_ring *ring = program->rings; ring < program->rings + program->num_rings; ring++)
    range.extent += ring->is_leased ? 0 : ring->slots * ring->slot_bytes;
  return range;
}

bool ap_flatten(const ap_plan *plan, const ap_plan_program *program, ap_arena *arena,
                ap_flat_memory *out_flat) {
  int64_t *rings = ap_arena_array(arena, program->num_rings, sizeof *rings);
  int64_t *held = ap_arena_array(arena, plan->num_bindings, sizeof *held);
  int64_t *offsets = ap_arena_array(arena, program->num_buffers, sizeof *offsets);
  if (!rings || !held || !offsets)
    return false;
  int64_t end = program->arena_bytes, ends[2];
  for (int leased = 0; leased <= 1; leased++) {
    for (int64_t i = 0; i < program->num_rings; i++)
      if (program->rings[i].is_leased == leased) {
        rings[i] = end;
        end += program->rings[i].slot_bytes;
      }
    ends[leased] = end;
  }
  *out_flat = (ap_flat_memory){
      offsets, {program->arena_bytes, end - program->arena_bytes}, {ends[0], end - ends[0]}};
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    held[i] = end;
    end += held_room(plan, program, i);
  }
  for (int64_t i = 0; i < program->num_buffers; i++) {
    const ap_buffer *buffer = &program->buffers[i];
    offsets[i] = buffer->offset + (buffer->space == AP_SPACE_HELD   ? held[buffer->index]
                                   : buffer->space == AP_SPACE_RING ? rings[buffer->index]
                                                                    : 0);
  }
  return true;
}

ap_phrase ap_instruction_phrase(const ap_plan *plan, const ap_plan_program *program,
                                const ap_instruction *instruction) {
  bool moves = instruction->opcode == AP_OP_COLLECTIVE;
  const char *location = instruction->location ? instruction->location : "";
  ap_phrase shape = {""}, phrase;
  if (moves)
    shape = ap_shape_phrase(ap_operand_type(plan, program, instruction, 0));
  snprintf(phrase.text, sizeof phrase.text, "%.20s%s%.64s%s%.160s",
           ap_instruction_name(instruction), moves ? " of " : "", shape.text,
           *location ? " at " : "", location);
  return phrase;
}

int64_t ap_step_length(const ap_plan_program *program) {
  int64_t length = 0;
  for (int64_t i = 0; i < program->num_jobs; i++)
    length += program->jobs[i].count;
  return length;
}

int64_t *ap_count_runs(const ap_plan_program *program, ap_arena *arena) {
  int64_t *runs = ap_arena_array(arena, program->num_instructions + 1, sizeof *runs);
  for (int64_t i = 0; runs && i < program->num_jobs; i++) {
    runs[program->jobs[i].first]++;
    runs[program->jobs[i].first + program->jobs[i].count]--;
  }
  for (int64_t i = 0; runs && i < program->num_instructions; i++)
    runs[i + 1] += runs[i];
  return runs;
}

const ap_instruction *ap_next_instruction(ap_step_cursor *cursor) {
  const ap_plan_program *program = cursor->program;
  for (; cursor->job < program->num_jobs; cursor->job++, cursor->done = 0) {
    const ap_job *job = &program->jobs[cursor->job];
    if (cursor->done < job->count)
      return &program->instructions[job->first + cursor->done++];
  }
  return NULL;
}
