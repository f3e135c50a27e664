/* Questions about a plan whose indices are in range. */
#ifndef AP_RUNTIME_PLAN_QUERY_H
#define AP_RUNTIME_PLAN_QUERY_H

#include "runtime/plan/plan.h"

/* How many of the plan's meshes have this rank. */
int64_t ap_plan_meshes_of(const ap_plan *plan, int64_t rank);
/* NULL for an idle rank. */
const ap_plan_program *ap_plan_program_of(const ap_plan *plan, int64_t rank);
bool ap_program_has_mesh(const ap_plan *plan, const ap_plan_program *program, const ap_mesh *mesh);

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

/* Visits the instructions of one step in order. Starts as {.program = program}. */
typedef struct ap_step_cursor {
  const ap_plan_program *program;
  int64_t job, done;
} ap_step_cursor;

/* NULL after the last. */
const ap_instruction *ap_next_instruction(ap_step_cursor *cursor);

#endif
