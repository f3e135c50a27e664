#include "runtime/executor/groupings.h"

#include "runtime/plan/query.h"

typedef struct step_key {
  int64_t kind, from, to;
} step_key;

static step_key key_of(const ap_plan_program *program, const ap_instruction *instruction) {
  return (step_key){instruction->collective, ap_operand(program, instruction, 0)->type,
                    ap_operand(program, instruction, 1)->type};
}

static ap_status add_step(ap_groupings *groupings, const ap_plan *plan, step_key key,
                          ap_arena *arena, ap_error *err) {
  bool added;
  ap_grouped_step *found =
      ap_map_insert(&groupings->steps, arena, &key, sizeof key, sizeof *found, &added);
  if (!found)
    return ap_out_of_memory(err);
  if (!added)
    return AP_OK;
  const ap_type *to = &plan->types[key.to];
  ap_step_match((ap_step_kind)key.kind, &plan->types[key.from], to, &found->step);
  ap_grouping grouping = {to->layout.mesh, found->step.group};
  for (; found->grouping < groupings->list.count; found->grouping++) {
    const ap_grouping *known = &groupings->list.items[found->grouping];
    if (known->mesh == grouping.mesh && known->axes == grouping.axes)
      return AP_OK;
  }
  AP_TRY_PUSH(arena, &groupings->list, err, grouping);
  return AP_OK;
}

ap_status ap_groupings_collect(ap_groupings *groupings, const ap_plan *plan, ap_arena *arena,
                               ap_error *err) {
  for (int64_t i = 0; i < plan->num_programs; i++) {
    const ap_plan_program *program = &plan->programs[i];
    for (int64_t j = 0; j < program->num_instructions; j++) {
      const ap_instruction *instruction = &program->instructions[j];
      if (instruction->opcode == AP_OP_COLLECTIVE && instruction->collective != AP_STEP_EXCHANGE)
        AP_TRY(add_step(groupings, plan, key_of(program, instruction), arena, err));
    }
  }
  return AP_OK;
}

const ap_grouped_step *ap_groupings_find(const ap_groupings *groupings,
                                         const ap_plan_program *program,
                                         const ap_instruction *instruction) {
  step_key key = key_of(program, instruction);
  return ap_map_find(&groupings->steps, &key, sizeof key);
}
