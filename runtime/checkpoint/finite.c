/* No run recovers from an infinity or a NaN in a parameter or in the optimizer's state. A buffer
 * may hold one on purpose, as a running minimum does at first. */
#include <stdlib.h>

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { CHUNK_BYTES = 1 << 18, BF16_EXPONENT = 0x7f80, F32_EXPONENT = 0x7f800000 };

static bool is_trained(const ap_binding *binding) {
  return binding->role == AP_BINDING_PARAM || binding->role == AP_BINDING_STATE;
}

ap_status ap_check_elements_finite(const ap_binding *binding, ap_dtype dtype, const void *data,
                                   int64_t bytes, ap_error *err) {
  int found = 0;
  if (dtype == AP_F32 && is_trained(binding))
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(uint32_t); i++)
      found |= (((const uint32_t *)data)[i] & F32_EXPONENT) == F32_EXPONENT;
  if (dtype == AP_BF16 && is_trained(binding))
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(uint16_t); i++)
      found |= (((const uint16_t *)data)[i] & BF16_EXPONENT) == BF16_EXPONENT;
  if (found)
    return ap_fail(err, AP_INVALID,
                   "'%.200s' holds a NaN or an infinity, so the run has diverged; no file is "
                   "replaced",
                   binding->name);
  return AP_OK;
}

static ap_status check_block(ap_executor *executor, int64_t index, char *chunk, ap_error *err) {
  const ap_binding *binding = &executor->plan->bindings[index];
  ap_dtype dtype = executor->plan->types[binding->type].dtype;
  ap_region block = ap_bound_region(executor, index);
  int64_t bytes = block.data ? ap_box_elements(&block.box) * ap_dtype_bytes(dtype) : 0;
  for (int64_t at = 0; at < bytes; at += CHUNK_BYTES) {
    int64_t size = ap_min(bytes - at, CHUNK_BYTES);
    AP_TRY(executor->device->table->read(executor->device, chunk, block.data + at, size, err));
    AP_TRY(ap_check_elements_finite(binding, dtype, chunk, size, err));
  }
  return AP_OK;
}

static ap_status check_rank(ap_session *session, ap_executor *executor, void *context,
                            ap_error *err) {
  (void)context;
  const ap_plan *plan = session->plan;
  char *chunk = malloc(CHUNK_BYTES);
  ap_status status = chunk ? AP_OK : ap_out_of_memory(err);
  for (int64_t i = 0; status == AP_OK && i < plan->num_tensors; i++)
    if (is_trained(ap_tensor_binding(plan, i)))
      status = check_block(executor, plan->first_copies[i], chunk, err);
  free(chunk);
  return status;
}

ap_status ap_session_check_finite(ap_session *session, ap_error *err) {
  return ap_session_attempt(session, check_rank, NULL, err);
}
