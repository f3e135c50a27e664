#include "runtime/executor/call.h"

#include "runtime/plan/query.h"

char *ap_address_of(const ap_memory *memory, const ap_plan_program *program,
                    const ap_buffer *buffer, int64_t micro_batch) {
  if (buffer->space == AP_SPACE_HELD)
    return memory->held[buffer->index] + buffer->offset;
  return memory->arena + buffer->offset +
         (buffer->space == AP_SPACE_RING
              ? ap_slot_offset(&program->rings[buffer->index], micro_batch)
              : 0);
}

ap_region ap_prepared_region(const ap_preparation *p, int operand) {
  ap_region region = {0};
  if (operand >= p->instruction->num_buffers)
    return region;
  const ap_buffer *buffer = ap_operand(p->program, p->instruction, operand);
  region.data = ap_address_of(p->memory, p->program, buffer, p->micro_batch);
  if (buffer->type >= 0)
    ap_type_block(&p->plan->types[buffer->type], p->rank, &region.box);
  return region;
}

ap_status ap_add_call(const ap_preparation *p, ap_call call) {
  AP_TRY_PUSH(p->arena, p->calls, p->err, call);
  return AP_OK;
}

ap_status ap_add_copy(const ap_preparation *p, ap_copy copy) {
  ap_call call = {.kind = AP_CALL_COPY, .copy = ap_arena_copy(p->arena, &copy, 1, sizeof copy)};
  return call.copy ? ap_add_call(p, call) : ap_out_of_memory(p->err);
}

static ap_status prepare_compute(const ap_preparation *p) {
  const ap_instruction *launch = p->instruction;
  const ap_prepared_call *library = p->libraries->by_instruction[launch - p->program->instructions];
  if (library && library->is_empty)
    return AP_OK;
  ap_call call = {.kind = library && library->library ? AP_CALL_LIBRARY : AP_CALL_LAUNCH,
                  .compute.library = library};
  if (launch->opcode != AP_OP_LAUNCH && launch->opcode != AP_OP_CALL)
    call.kind = launch->opcode == AP_OP_TEST    ? AP_CALL_TEST
                : launch->opcode == AP_OP_ROUND ? AP_CALL_ROUND
                                                : AP_CALL_EXCHANGE_ROWS;
  /* A library call with no workspace finds NULL in its place. */
  AP_TRY_NEW(p->arena, call.compute.buffers, launch->num_buffers + 1, p->err);
  AP_TRY_NEW(p->arena, call.compute.cuts, INT64_C(2) * launch->num_cuts, p->err);
  for (int i = 0; i < launch->num_buffers; i++)
    call.compute.buffers[i] =
        ap_address_of(p->memory, p->program, ap_operand(p->program, launch, i), p->micro_batch);
  for (int64_t i = 0; i < launch->num_cuts; i++) {
    const ap_mesh *mesh = &p->plan->meshes[launch->mesh];
    const ap_cut *cut = &launch->cuts[i];
    if (cut->size == AP_MICRO_BATCH_CUT) {
      call.compute.micro_batch_cuts |= 1U << i;
      call.compute.cuts[2 * i + 1] = 1;
      continue;
    }
    if (cut->size == AP_RAGGED_CUT) {
      call.compute.ragged_cuts |= 1U << i;
      continue;
    }
    ap_range range = ap_cut_range(cut->size, ap_mesh_parts(mesh, cut->axes),
                                  ap_mesh_index(mesh, ap_mesh_position(mesh, p->rank), cut->axes));
    call.compute.cuts[2 * i] = range.offset;
    call.compute.cuts[2 * i + 1] = range.extent;
  }
  return ap_add_call(p, call);
}

ap_status ap_prepare_instruction(const ap_preparation *p) {
  switch (p->instruction->opcode) {
  case AP_OP_LAUNCH:
  case AP_OP_CALL:
  case AP_OP_TEST:
  case AP_OP_ROUND:
    return prepare_compute(p);
  case AP_OP_COLLECTIVE:
    if (p->instruction->is_ragged)
      return prepare_compute(p);
    return p->instruction->collective == AP_STEP_EXCHANGE ? ap_prepare_exchange(p)
                                                          : ap_prepare_named_collective(p);
  case AP_OP_RECORD:
    return ap_add_call(p, (ap_call){.kind = AP_CALL_RECORD});
  default:
    return ap_add_call(p, (ap_call){.kind = AP_CALL_WAIT});
  }
}
