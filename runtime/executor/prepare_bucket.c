/* A bucket as its members' own calls, with those to the transport merged into one. */
#include "runtime/executor/call.h"
#include "runtime/plan/query.h"

typedef struct bucket {
  AP_VEC(ap_collective) segments;
  AP_VEC(ap_message) messages;
  ap_calls unpacking;
} bucket;

static ap_status sort_calls(const ap_preparation *p, const ap_calls *member, bucket *b) {
  ap_calls *phase = p->calls;
  for (int64_t i = 0; i < member->count; i++) {
    const ap_call *call = &member->items[i];
    if (call->kind == AP_CALL_COLLECTIVE) {
      for (int64_t j = 0; j < call->collective.count; j++)
        AP_TRY_PUSH(p->arena, &b->segments, p->err, call->collective.segments[j]);
      phase = &b->unpacking;
    } else if (call->kind == AP_CALL_EXCHANGE) {
      for (int64_t j = 0; j < call->exchange.count; j++)
        AP_TRY_PUSH(p->arena, &b->messages, p->err, call->exchange.messages[j]);
      phase = &b->unpacking;
    } else {
      AP_TRY_PUSH(p->arena, phase, p->err, *call);
    }
  }
  return AP_OK;
}

ap_status ap_prepare_bucket(const ap_preparation *p) {
  bucket b = {0};
  ap_calls own = {0};
  ap_preparation member = *p;
  member.calls = &own;
  for (int64_t left = ap_bucket_size(p->instruction); left > 0; left--, member.instruction++) {
    own.count = 0;
    AP_TRY(ap_prepare_instruction(&member));
    AP_TRY(sort_calls(p, &own, &b));
  }
  if (b.segments.count > 0)
    AP_TRY(ap_add_call(p, (ap_call){.kind = AP_CALL_COLLECTIVE,
                                    .collective = {b.segments.count, b.segments.items}}));
  if (b.messages.count > 0)
    AP_TRY(ap_add_call(
        p, (ap_call){.kind = AP_CALL_EXCHANGE, .exchange = {b.messages.count, b.messages.items}}));
  for (int64_t i = 0; i < b.unpacking.count; i++)
    AP_TRY(ap_add_call(p, b.unpacking.items[i]));
  return AP_OK;
}
