#include "runtime/plan/rounds.h"

static int64_t members_of(const ap_plan *plan, const ap_instruction *round) {
  return ap_mesh_parts(&plan->meshes[round->mesh], round->cuts->axes);
}

ap_range ap_round_experts(const ap_plan *plan, const ap_instruction *round, int64_t rank) {
  const ap_mesh *mesh = &plan->meshes[round->mesh];
  return ap_cut_range(round->cuts->size, members_of(plan, round),
                      ap_mesh_index(mesh, ap_mesh_position(mesh, rank), round->cuts->axes));
}

int64_t ap_row_bytes(const ap_type *type, int64_t rank) {
  ap_box block;
  ap_type_block(type, rank, &block);
  block.dims[0].extent = 1;
  return ap_box_elements(&block) * ap_dtype_bytes(type->dtype);
}

static int64_t part_of(int64_t rows, int64_t numerator, int64_t denominator) {
  return (int64_t)((__int128)rows * numerator / ap_max(denominator, 1));
}

int64_t ap_even_rows(const ap_plan *plan, const ap_instruction *round, int64_t rank) {
  return part_of(round->numbers.items[AP_ROUND_ROUTED], ap_round_experts(plan, round, rank).extent,
                 round->cuts->size);
}

int64_t ap_even_received_bytes(const ap_plan *plan, const ap_instruction *exchange,
                               const ap_type *type, int64_t rank) {
  const ap_instruction *round = ap_round_of(exchange);
  int64_t members = members_of(plan, round), served = ap_even_rows(plan, round, rank), bytes;
  int64_t rows = exchange->returns ? (round->numbers.items[AP_ROUND_ROUTED] - served) / members
                                   : part_of(served, members - 1, members);
  return ap_checked_mul(rows, ap_row_bytes(type, rank), &bytes) ? bytes : INT64_MAX;
}

int64_t ap_tally_room(const ap_plan *plan, const ap_instruction *instruction) {
  return instruction->opcode == AP_OP_ROUND && *instruction->name
             ? ap_ceil_div(instruction->cuts->size, members_of(plan, instruction))
             : 0;
}

int64_t ap_tally_size(const ap_plan *plan) {
  int64_t most = 0;
  for (const ap_plan_program *p = plan->programs; p < plan->programs + plan->num_programs; p++) {
    int64_t size = 0;
    for (int64_t i = 0; i < p->num_instructions; i++)
      size += ap_tally_room(plan, &p->instructions[i]);
    most = ap_max(most, size);
  }
  return most;
}
