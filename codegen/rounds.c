/* Finds the round that each value of experts is made in, and tells the ranks of it. */
#include "runtime/plan/rounds.h"
#include "codegen/schedule.h"

ap_status ap_find_rounds(ap_schedule *s) {
  for (const ap_op *op = s->ops; op < s->ops + s->num_ops; op++) {
    ap_round own = op->def->is_routed ? ap_own_round(op) : (ap_round){0};
    const ap_op *namer = own.counts.ptr ? op : NULL;
    for (int i = 0; !op->def->is_routed && !namer && i < op->num_operands; i++)
      namer = ap_operand_value(s, op, i)->round;
    if (!namer)
      continue;
    bool can_be_ragged = op->def->is_routed || op->def->form == AP_FORM_ELEMENTS ||
                         op->def->form == AP_FORM_VIEW || op->def->form == AP_FORM_RESHAPE ||
                         op->def->form == AP_FORM_REDUCE;
    if (!can_be_ragged || ap_result_of(op)->rank == 0 ||
        (!op->def->ends_round &&
         ap_type_block_extent(ap_result_of(op), 0) != ap_own_round(namer).capacity))
      return ap_fail_at(s->program, mlirOperationGetLocation(op->handle),
                        "'%s' cannot work on the rows of a round", op->def->name);
    ap_value *result = ap_result_value(s, op, 0);
    result->round = op->def->ends_round ? NULL : namer;
    if (!ap_continues_round(op))
      continue;
    result->part_of = ap_operand_value(s, op, op->num_operands - 1);
    if (result->part_of->num_users != 1 || !result->part_of->op || result->part_of->is_returned ||
        !result->part_of->op->def->ends_round)
      return ap_fail_at(s->program, mlirOperationGetLocation(op->handle),
                        "'%s' adds to the round before, which nothing else may read",
                        op->def->name);
  }
  return AP_OK;
}

/* The report names a layer by its scope, or else by its place. */
static const char *layer_name(ap_schedule *s, MlirOperation route) {
  ap_text name = {0};
  MlirStringRef scope = ap_string_of(ap_origin_of(route).scope);
  ap_text_append(&name, scope.data, scope.length);
  if (name.length == 0)
    ap_location_print(&name, mlirOperationGetLocation(route));
  if (name.length == 0)
    ap_text_puts(&name, "experts");
  return ap_text_finish(&name, s->arena);
}

ap_status ap_describe_round(ap_schedule *s, const ap_op *namer, ap_action *action) {
  ap_op route;
  AP_TRY(ap_read_route(s->program, namer, &route));
  ap_round round = ap_own_round(namer);
  ap_value *counts = ap_value_of(s, round.counts);
  const int64_t *shape = counts->type->shape;
  int64_t numbers[] = {[AP_ROUND_INDEX] = round.index,
                       [AP_ROUND_CAPACITY] = round.capacity,
                       [AP_ROUND_ROUTED] =
                           ap_type_elements(route.tensors[0]) / ap_max(shape[0], 1)};
  ap_cut experts = {shape[2], (ap_axes)round.axes};
  ap_instruction *instruction = &action->instruction;
  *instruction = (ap_instruction){
      .opcode = AP_OP_ROUND,
      .num_read = 1,
      .num_cuts = 1,
      .cuts = ap_arena_copy(s->arena, &experts, 1, sizeof experts),
      .numbers = {AP_ROUND_NUMBERS,
                  ap_arena_copy(s->arena, numbers, AP_ROUND_NUMBERS, sizeof *numbers)},
      .reads_counts = !counts->is_read_by_host};
  counts->is_read_by_host = true;
  bool is_tallied = instruction->reads_counts && ap_attr_of(&route, "is_reported")->number;
  instruction->name = is_tallied ? layer_name(s, route.handle) : NULL;
  ap_use use = ap_use_of(counts);
  action->meshes[0] = action->meshes[1] = counts->type->layout.mesh;
  action->num_uses = 1;
  action->uses = ap_arena_copy(s->arena, &use, 1, sizeof use);
  return instruction->cuts && instruction->numbers.items && action->uses &&
                 (instruction->name || !is_tallied)
             ? AP_OK
             : ap_out_of_memory(s->err);
}
