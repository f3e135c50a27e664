#include "explain/expert_tokens.h"

/* Ranks that differ only on axes that split neither the rows nor the experts count the same rows.
 */
static bool is_first_copy(const ap_type *counts, ap_axes experts, int64_t rank) {
  const ap_mesh *mesh = counts->layout.mesh;
  ap_axes copies = ap_axes_of(ap_layout_copy_axes(&counts->layout) & ~ap_axes_set(experts));
  return ap_mesh_index(mesh, ap_mesh_position(mesh, rank), copies) == 0;
}

static bool add_layer(json_t *layers, const ap_instruction *round, ap_range experts,
                      const int64_t *tally) {
  if (!json_object_get(layers, round->name) &&
      json_object_set_new(layers, round->name, json_array()))
    return false;
  json_t *tokens = json_object_get(layers, round->name);
  while ((int64_t)json_array_size(tokens) < round->cuts->size)
    if (json_array_append_new(tokens, json_integer(0)))
      return false;
  for (int64_t i = 0; i < experts.extent; i++) {
    json_t *count = json_array_get(tokens, (size_t)(experts.offset + i));
    json_integer_set(count, json_integer_value(count) + tally[i]);
  }
  return true;
}

static bool add_rank(json_t *layers, const ap_plan *plan, int64_t rank, const int64_t *tally) {
  const ap_plan_program *program = ap_plan_program_of(plan, rank);
  for (int64_t i = 0; program && i < program->num_instructions; i++) {
    const ap_instruction *round = &program->instructions[i];
    int64_t room = ap_tally_room(plan, round);
    if (room > 0 &&
        is_first_copy(ap_operand_type(plan, program, round, 0), round->cuts->axes, rank) &&
        !add_layer(layers, round, ap_round_experts(plan, round, rank), tally))
      return false;
    tally += room;
  }
  return true;
}

json_t *ap_describe_expert_tokens(const ap_session *session) {
  const ap_hosted_plan *hosted = session->hosted;
  json_t *layers = json_object();
  for (int64_t rank = 0; layers && rank < session->plan->world_size; rank++)
    if (!add_rank(layers, session->plan, rank, &hosted->tallies[rank * hosted->tally_size])) {
      json_decref(layers);
      return NULL;
    }
  return layers;
}
