/* Checks a caller's DLPack buffers against the plan, and copies through them. */
#include "autopar/dlpack.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/host/elements.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* kDLBool, which headers before DLPack 0.8 lack. */
enum { DLPACK_BOOL = 6 };

typedef struct ap_lent_tensor {
  bool is_bound, is_dense;
  char *data;
  ap_gpu_tensor on_gpu; /* its device is NULL for a buffer in host memory */
  int64_t strides[AP_MAX_DIMS];
} lent_tensor;

static bool holds(DLDataType given, ap_dtype dtype) {
  static const uint8_t codes[] = {
      [AP_F32] = kDLFloat, [AP_BF16] = kDLBfloat, [AP_I64] = kDLInt, [AP_I1] = kDLUInt};
  return given.lanes == 1 && given.bits == 8 * ap_dtype_bytes(dtype) &&
         (given.code == codes[dtype] || (dtype == AP_I1 && given.code == DLPACK_BOOL));
}

static ap_status check_description(const ap_type *type, const DLTensor *buffer, ap_error *err) {
  static const char *const kinds[] = {"int",    "uint",    "float", "handle",
                                      "bfloat", "complex", "bool"};
  DLDeviceType device = buffer->device.device_type;
  if (device != kDLCPU && device != kDLCUDAHost && device != kDLCUDAManaged && device != kDLCUDA)
    return ap_fail(err, AP_INVALID, "it is on DLPack device type %d, not in host memory or CUDA's",
                   device);
  if (!holds(buffer->dtype, type->dtype))
    return ap_fail(err, AP_INVALID, "it holds %s%d%s, but the tensor is %s",
                   buffer->dtype.code < AP_COUNT(kinds) ? kinds[buffer->dtype.code] : "other",
                   buffer->dtype.bits, buffer->dtype.lanes == 1 ? "" : " vectors",
                   ap_shape_phrase(type).text);
  if (buffer->ndim != type->rank || (type->rank > 0 && !buffer->shape))
    return ap_fail(err, AP_INVALID, "it has %d dims, but the tensor is %s",
                   buffer->shape ? buffer->ndim : 0, ap_shape_phrase(type).text);
  for (int dim = 0; dim < type->rank; dim++)
    if (buffer->shape[dim] != type->shape[dim])
      return ap_fail(err, AP_INVALID, "its dim %d has the size %" PRId64 ", but the tensor is %s",
                     dim, buffer->shape[dim], ap_shape_phrase(type).text);
  if (!buffer->data && ap_type_elements(type) > 0)
    return ap_fail(err, AP_INVALID, "it has no data");
  return AP_OK;
}

/* Elements are distinct if each stride steps over all that the smaller ones reach. */
static ap_status check_strides(const ap_type *type, const int64_t *strides, bool is_written,
                               ap_error *err) {
  int64_t reach = 0, bytes;
  for (unsigned done = 0; done != (1U << type->rank) - 1;) {
    int least = __builtin_ctz(~done);
    for (int dim = least; dim < type->rank; dim++)
      if (!(done >> dim & 1) && llabs(strides[dim]) < llabs(strides[least]))
        least = dim;
    done |= 1U << least;
    int64_t stride = llabs(strides[least]), span;
    if (is_written && type->shape[least] > 1 && stride <= reach)
      return ap_fail(err, AP_INVALID, "its elements overlap, so it cannot be written");
    if (!ap_checked_mul(stride, type->shape[least] - 1, &span) ||
        !ap_checked_add(reach, span, &reach) ||
        !ap_checked_mul(reach, ap_dtype_bytes(type->dtype), &bytes))
      return ap_fail(err, AP_INVALID, "its strides overflow 64 bits");
  }
  return AP_OK;
}

static ap_status describe(const ap_type *type, const DLTensor *buffer, bool is_written,
                          ap_error *err, lent_tensor *out_lent) {
  AP_TRY(check_description(type, buffer, err));
  *out_lent = (lent_tensor){.is_bound = true, .is_dense = true};
  if (ap_type_elements(type) == 0)
    return AP_OK;
  out_lent->data = (char *)buffer->data + buffer->byte_offset;
  if ((uintptr_t)out_lent->data % (uintptr_t)ap_dtype_bytes(type->dtype) != 0)
    return ap_fail(err, AP_INVALID, "its data is not aligned to its elements");
  ap_box whole = ap_whole_box(type);
  ap_box_strides(&whole, out_lent->strides);
  for (int dim = 0; buffer->strides && dim < type->rank; dim++) {
    if (type->shape[dim] == 1)
      continue;
    out_lent->is_dense &= buffer->strides[dim] == out_lent->strides[dim];
    out_lent->strides[dim] = ap_max(buffer->strides[dim], -INT64_MAX);
  }
  return check_strides(type, out_lent->strides, is_written, err);
}

static ap_status find_gpu(const ap_session *session, const ap_type *type, const DLTensor *buffer,
                          ap_error *err, lent_tensor *lent) {
  int ordinal = buffer->device.device_id;
  int64_t first = session->members->device->ordinal;
  if (!session->members->device->table->gpu)
    return ap_fail(err, AP_INVALID,
                   "it is on GPU %d, not in host memory, and the plan runs on the CPU", ordinal);
  if (ordinal < first || ordinal >= first + session->num_ranks)
    return ap_fail(err, AP_INVALID,
                   "it is on GPU %d, but this process's ranks are on GPUs %" PRId64 " to %" PRId64,
                   ordinal, first, first + session->num_ranks - 1);
  if (!lent->is_dense)
    return ap_fail(
        err, AP_INVALID,
        "its strides are not those of a dense, row-major tensor, which one on a GPU must be");
  ap_device *device = session->members[ordinal - first].device;
  lent->on_gpu = (ap_gpu_tensor){device, lent->data, buffer->dtype.code == kDLUInt};
  return device->table->gpu->check_address(
      device, lent->data, ap_type_elements(type) * ap_dtype_bytes(type->dtype), err);
}

static ap_status borrow(const ap_session *session, int64_t tensor, const DLTensor *buffer,
                        bool is_written, ap_error *err, lent_tensor *out_lent) {
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  const ap_type *type = ap_tensor_type(session->plan, tensor);
  ap_status status = buffer ? describe(type, buffer, is_written, err, out_lent)
                            : ap_fail(err, AP_INVALID, "it is null");
  if (status == AP_OK && buffer->device.device_type == kDLCUDA)
    status = find_gpu(session, type, buffer, err, out_lent);
  if (status != AP_OK)
    ap_error_prefix(err, "the buffer for '%.200s'", ap_tensor_binding(session->plan, tensor)->name);
  return status;
}

static void copy_strided(const ap_type *type, const lent_tensor *lent, char *dense, bool to_dense) {
  ap_box whole = ap_whole_box(type);
  int64_t own[AP_MAX_DIMS];
  ap_box_strides(&whole, own);
  ap_copy copy = {.dtype = type->dtype};
  copy.source = to_dense ? lent->data : dense;
  copy.target = to_dense ? dense : lent->data;
  for (int dim = 0; dim < type->rank; dim++)
    ap_copy_add_dim(&copy, type->shape[dim], to_dense ? lent->strides[dim] : own[dim],
                    to_dense ? own[dim] : lent->strides[dim]);
  ap_host_copy(&copy);
}

static ap_status transfer(ap_session *session, int64_t tensor, const lent_tensor *lent, bool feeds,
                          ap_error *err) {
  if (lent->on_gpu.device)
    return ap_session_move_gpu_tensor(session, tensor, &lent->on_gpu, feeds, err);
  const ap_type *type = ap_tensor_type(session->plan, tensor);
  int64_t bytes = ap_type_elements(type) * ap_dtype_bytes(type->dtype);
  char *dense = lent->is_dense ? lent->data : malloc((size_t)bytes);
  if (!lent->is_dense && !dense)
    return ap_out_of_memory(err);
  if (!lent->is_dense && feeds)
    copy_strided(type, lent, dense, true);
  ap_status status = feeds ? ap_session_feed(session, tensor, dense, bytes, err)
                           : ap_session_fetch(session, tensor, dense, bytes, err);
  if (lent->is_dense)
    return status;
  if (status == AP_OK && !feeds && session->first_rank == 0)
    copy_strided(type, lent, dense, false);
  free(dense);
  return status;
}

ap_status ap_session_feed_dlpack(ap_session *session, int64_t tensor, const DLTensor *buffer,
                                 ap_error *err) {
  AP_TAKE_TURN(session, err);
  lent_tensor lent;
  AP_TRY(borrow(session, tensor, buffer, false, err, &lent));
  return transfer(session, tensor, &lent, true, err);
}

ap_status ap_session_fetch_dlpack(ap_session *session, int64_t tensor, const DLTensor *buffer,
                                  ap_error *err) {
  AP_TAKE_TURN(session, err);
  lent_tensor lent;
  AP_TRY(borrow(session, tensor, buffer, true, err, &lent));
  return transfer(session, tensor, &lent, false, err);
}

static bool is_kept(const ap_plan *plan, int64_t tensor) {
  return ap_role_is_state(ap_tensor_binding(plan, tensor)->role);
}

static bool step_writes(const ap_plan *plan, int64_t tensor) {
  ap_binding_role role = ap_tensor_binding(plan, tensor)->role;
  return role == AP_BINDING_PARAM || role == AP_BINDING_STATE ? plan->trains
                                                              : role != AP_BINDING_INPUT;
}

ap_status ap_session_bind(ap_session *session, int64_t tensor, const DLTensor *buffer,
                          ap_error *err) {
  AP_TAKE_TURN(session, err);
  const ap_plan *plan = session->plan;
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  if (!session->hosted->lent)
    AP_TRY_NEW(&session->hosted->arena, session->hosted->lent, plan->num_tensors, err);
  lent_tensor lent = {0};
  if (buffer)
    AP_TRY(borrow(session, tensor, buffer, step_writes(plan, tensor), err, &lent));
  if (buffer && is_kept(plan, tensor))
    AP_TRY(transfer(session, tensor, &lent, true, err));
  session->hosted->lent[tensor] = lent;
  return AP_OK;
}

ap_status ap_session_read_bound(ap_session *session, ap_error *err) {
  for (int64_t i = 0; session->hosted->lent && i < session->plan->num_tensors; i++)
    if (session->hosted->lent[i].is_bound &&
        ap_tensor_binding(session->plan, i)->role == AP_BINDING_INPUT)
      AP_TRY(transfer(session, i, &session->hosted->lent[i], true, err));
  return AP_OK;
}

ap_status ap_session_write_bound(ap_session *session, ap_error *err) {
  for (int64_t i = 0; session->hosted->lent && i < session->plan->num_tensors; i++)
    if (session->hosted->lent[i].is_bound && step_writes(session->plan, i) &&
        (session->has_results == session->hosted || is_kept(session->plan, i)))
      AP_TRY(transfer(session, i, &session->hosted->lent[i], false, err));
  return AP_OK;
}
