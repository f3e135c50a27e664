#include "runtime/executor/commit_point.h"

#include "base/map.h"
#include "runtime/plan/query.h"

static bool writes_state(const ap_plan_program *program, const ap_instruction *instruction) {
  for (int i = instruction->num_read; i < instruction->num_buffers; i++)
    if (ap_operand(program, instruction, i)->space == AP_SPACE_HELD)
      return true;
  return false;
}

/* The stages of a pipeline have all their transfers behind them when their optimizers start. */
int64_t ap_commit_point(const ap_plan_program *program) {
  int64_t point = 0, position = 0;
  for (const ap_job *job = program->jobs; job < program->jobs + program->num_jobs; job++)
    for (int64_t i = job->first; i < job->first + job->count; i++) {
      if (job->kind == 'O' || writes_state(program, &program->instructions[i]))
        return point;
      position++;
      point = program->instructions[i].joins_next ? point : position;
    }
  return point;
}

/* The collectives from one mesh to another come in the same order in all programs that have
 * either. */
typedef struct route {
  const ap_mesh *from, *to;
} route;

typedef struct tally {
  ap_arena arena;
  ap_map counts; /* by route: for each program, those before its point */
  AP_VEC(route) routes;
} tally;

static ap_status count_program(tally *t, const ap_plan *plan, int64_t index, ap_error *err) {
  const ap_plan_program *program = &plan->programs[index];
  ap_step_cursor cursor = {.program = program};
  for (int64_t left = ap_commit_point(program); left > 0; left--) {
    const ap_instruction *instruction = ap_next_instruction(&cursor);
    if (instruction->opcode != AP_OP_COLLECTIVE)
      continue;
    route r = {ap_operand_type(plan, program, instruction, 0)->layout.mesh,
               ap_operand_type(plan, program, instruction, 1)->layout.mesh};
    bool is_new;
    int64_t *counts = ap_map_insert(&t->counts, &t->arena, &r, sizeof r,
                                    (size_t)plan->num_programs * sizeof *counts, &is_new);
    if (!counts || (is_new && !AP_PUSH(&t->arena, &t->routes, r)))
      return ap_out_of_memory(err);
    counts[index]++;
  }
  return AP_OK;
}

static bool counts_agree(const tally *t, const ap_plan *plan, route r) {
  const int64_t *counts = ap_map_find(&t->counts, &r, sizeof r);
  int64_t first = -1;
  for (int64_t i = 0; i < plan->num_programs; i++) {
    if (!ap_program_has_mesh(plan, &plan->programs[i], r.from) &&
        !ap_program_has_mesh(plan, &plan->programs[i], r.to))
      continue;
    first = first < 0 ? i : first;
    if (counts[i] != counts[first])
      return false;
  }
  return true;
}

ap_status ap_commit_points_agree(const ap_plan *plan, ap_error *err, bool *out_agree) {
  tally t = {0};
  ap_status status = AP_OK;
  for (int64_t i = 0; status == AP_OK && i < plan->num_programs; i++)
    status = count_program(&t, plan, i, err);
  *out_agree = status == AP_OK;
  for (int64_t i = 0; *out_agree && i < t.routes.count; i++)
    *out_agree = counts_agree(&t, plan, t.routes.items[i]);
  ap_arena_release(&t.arena);
  return status;
}
