#include "runtime/executor/slots.h"

#include <string.h>

#include "runtime/plan/query.h"

/* A job's slots lie clear of each other and of its other buffers, so an address tells its ring. */
static ap_status note(const ap_preparation *p, const void *field, ap_slotted_addresses *found) {
  char *address;
  memcpy((void *)&address, field, sizeof address);
  uintptr_t offset = (uintptr_t)address - (uintptr_t)p->memory->arena;
  const ap_instruction *end = p->instruction + ap_bucket_size(p->instruction);
  for (const ap_instruction *member = p->instruction; member < end; member++)
    for (int i = 0; i < member->num_buffers; i++) {
      const ap_buffer *buffer = ap_operand(p->program, member, i);
      const ap_ring *ring =
          buffer->space == AP_SPACE_RING ? &p->program->rings[buffer->index] : NULL;
      int64_t slot = ring ? ap_slot_offset(ring, p->micro_batch) : 0;
      if (ring && offset - (uintptr_t)slot < (uintptr_t)ring->slot_bytes) {
        AP_TRY_PUSH(p->arena, found, p->err,
                    (ap_slotted_address){(void *)field, address - slot, ring});
        return AP_OK;
      }
    }
  return AP_OK;
}

static ap_status note_call(const ap_preparation *p, const ap_call *call,
                           ap_slotted_addresses *found) {
  switch (call->kind) {
  case AP_CALL_LAUNCH:
  case AP_CALL_LIBRARY:
  case AP_CALL_TEST:
  case AP_CALL_ROUND:
  case AP_CALL_EXCHANGE_ROWS:
    for (int i = 0; i < p->instruction->num_buffers; i++)
      AP_TRY(note(p, (void *)&call->compute.buffers[i], found));
    return AP_OK;
  case AP_CALL_COPY:
    AP_TRY(note(p, (const void *)&call->copy->source, found));
    return note(p, (const void *)&call->copy->target, found);
  case AP_CALL_COLLECTIVE:
    for (int64_t i = 0; i < call->collective.count; i++) {
      AP_TRY(note(p, (const void *)&call->collective.segments[i].source, found));
      AP_TRY(note(p, (const void *)&call->collective.segments[i].target, found));
    }
    return AP_OK;
  case AP_CALL_EXCHANGE:
    for (int64_t i = 0; i < call->exchange.count; i++)
      AP_TRY(note(p, (const void *)&call->exchange.messages[i].data, found));
    return AP_OK;
  default:
    return AP_OK;
  }
}

ap_status ap_find_slotted_addresses(const ap_preparation *p, int64_t first_call,
                                    ap_slotted_addresses *found) {
  for (int64_t i = first_call; p->program->num_rings > 0 && i < p->calls->count; i++)
    AP_TRY(note_call(p, &p->calls->items[i], found));
  return AP_OK;
}

void ap_move_to_slot(const ap_slotted_address *address, int64_t micro_batch) {
  char *moved = address->base + ap_slot_offset(address->ring, micro_batch);
  memcpy(address->field, (void *)&moved, sizeof moved);
}
