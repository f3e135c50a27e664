#include "runtime/executor/groupings.h"

#include <string.h>

#include "runtime/plan/query.h"

typedef struct step_key {
  int64_t kind, from, to;
} step_key;

static step_key key_of(const ap_plan_program *program, const ap_instruction *instruction) {
  return (step_key){instruction->collective, ap_operand(program, instruction, 0)->type,
                    ap_operand(program, instruction, 1)->type};
}

static bool same_mesh(const ap_mesh *a, const ap_mesh *b) {
  bool same = ap_mesh_same_grid(a, b);
  for (int axis = 0; same && axis < a->num_axes; axis++)
    same = strcmp(a->axis_names[axis], b->axis_names[axis]) == 0;
  return same;
}

ap_status ap_groupings_mesh(ap_groupings *groupings, const ap_mesh *mesh, ap_error *err,
                            const ap_mesh **out_mesh) {
  for (int64_t i = 0; i < groupings->meshes.count; i++) {
    *out_mesh = groupings->meshes.items[i];
    if (same_mesh(*out_mesh, mesh))
      return AP_OK;
  }
  ap_mesh *copy;
  AP_TRY_NEW(&groupings->arena, copy, 1, err);
  AP_TRY(ap_mesh_copy(mesh, &groupings->arena, err, copy));
  AP_TRY_PUSH(&groupings->arena, &groupings->meshes, err, copy);
  *out_mesh = copy;
  return AP_OK;
}

static ap_status add_step(ap_groupings *groupings, const ap_plan *plan, step_key key,
                          ap_arena *arena, ap_error *err, ap_map *steps) {
  bool added;
  ap_grouped_step *found = ap_map_insert(steps, arena, &key, sizeof key, sizeof *found, &added);
  if (!found)
    return ap_out_of_memory(err);
  if (!added)
    return AP_OK;
  const ap_type *to = &plan->types[key.to];
  ap_step_match((ap_step_kind)key.kind, &plan->types[key.from], to, &found->step);
  ap_grouping grouping = {.axes = found->step.group};
  AP_TRY(ap_groupings_mesh(groupings, to->layout.mesh, err, &grouping.mesh));
  for (; found->grouping < groupings->list.count; found->grouping++) {
    const ap_grouping *known = &groupings->list.items[found->grouping];
    if (known->mesh == grouping.mesh && known->axes == grouping.axes)
      return AP_OK;
  }
  AP_TRY_PUSH(&groupings->arena, &groupings->list, err, grouping);
  return AP_OK;
}

ap_status ap_groupings_collect(ap_groupings *groupings, const ap_plan *plan, ap_arena *arena,
                               ap_error *err, ap_map *steps) {
  for (int64_t i = 0; i < plan->num_programs; i++) {
    const ap_plan_program *program = &plan->programs[i];
    for (int64_t j = 0; j < program->num_instructions; j++) {
      const ap_instruction *instruction = &program->instructions[j];
      if (instruction->opcode == AP_OP_COLLECTIVE && instruction->collective != AP_STEP_EXCHANGE &&
          !instruction->is_ragged)
        AP_TRY(add_step(groupings, plan, key_of(program, instruction), arena, err, steps));
    }
  }
  return AP_OK;
}

const ap_grouped_step *ap_groupings_find(const ap_map *steps, const ap_plan_program *program,
                                         const ap_instruction *instruction) {
  step_key key = key_of(program, instruction);
  return ap_map_find(steps, &key, sizeof key);
}
