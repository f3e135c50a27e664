#include "runtime/plan/query.h"

#include <stdio.h>
#include <string.h>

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

ap_phrase ap_instruction_phrase(const ap_plan *plan, const ap_plan_program *program,
                                const ap_instruction *instruction) {
  static const char *const names[] = {[AP_OP_LAUNCH] = "kernel",
                                      [AP_OP_MATMUL] = "matmul",
                                      [AP_OP_RECORD] = "record",
                                      [AP_OP_WAIT] = "wait"};
  bool moves = instruction->opcode == AP_OP_COLLECTIVE;
  const char *location = instruction->location ? instruction->location : "";
  ap_phrase shape = {""}, phrase;
  if (moves)
    shape = ap_shape_phrase(ap_operand_type(plan, program, instruction, 0));
  snprintf(phrase.text, sizeof phrase.text, "%.16s%s%.64s%s%.160s",
           moves ? ap_step_name(instruction->collective) : names[instruction->opcode],
           moves ? " of " : "", shape.text, *location ? " at " : "", location);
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
