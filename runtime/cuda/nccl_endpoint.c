/* One rank's NCCL communicators, and the calls on them.
 *
 * They are non-blocking, so no NCCL call can hold the host: one that is still in progress is polled
 * to its end, and only then is its work in the stream. Every wait, here and in the device, passes
 * through watch(). The first failure aborts all communicators, which frees the GPU. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/cuda/device.h"
#include "runtime/cuda/nccl_fabric.h"

typedef struct nccl_endpoint {
  ap_endpoint base;
  const ap_nccl_fabric *fabric;
  const ap_nccl *nccl;
  ap_cuda_device *device;
  int64_t rank;
  bool failed;
  /* The latest call, for messages. */
  const char *call;
  const ap_grouping *group;
  int64_t num_communicators;
  ncclComm_t communicators[]; /* NULL where the rank has none */
} nccl_endpoint;

/* Together, because aborting one waits for the whole GPU, and so for any other that is stuck. */
static void abort_communicators(nccl_endpoint *endpoint) {
  endpoint->failed = true;
  if (endpoint->fabric->world_size == 1)
    return;
  endpoint->nccl->ncclGroupStart();
  for (int64_t i = 0; i < endpoint->num_communicators; i++)
    if (endpoint->communicators[i])
      endpoint->nccl->ncclCommAbort(endpoint->communicators[i]);
  endpoint->nccl->ncclGroupEnd();
  for (int64_t i = 0; i < endpoint->num_communicators; i++)
    endpoint->communicators[i] = NULL;
}

/* Passes a status on. The first failure gains the latest call as its place, and aborts. */
static ap_status conclude(nccl_endpoint *endpoint, ap_status status, ap_error *err) {
  if (status == AP_OK || endpoint->failed)
    return status;
  if (endpoint->group) {
    ap_text axes = {0};
    ap_axes_print(&axes, endpoint->group->mesh, endpoint->group->axes);
    ap_error_prefix(err, "at or before %s over %s", endpoint->call, axes.data ? axes.data : "?");
    ap_text_release(&axes);
  } else if (endpoint->call) {
    ap_error_prefix(err, "at or before %s", endpoint->call);
  }
  abort_communicators(endpoint);
  return status;
}

static bool went_well(ncclResult_t result) {
  return result == ncclSuccess || result == ncclInProgress;
}

static ap_status check_result(const nccl_endpoint *endpoint, ncclResult_t result, ap_error *err) {
  if (went_well(result))
    return AP_OK;
  const char *detail = endpoint->nccl->ncclGetLastError(NULL);
  return ap_fail(err, AP_FAILED, "NCCL failed: %s%s%s", endpoint->nccl->ncclGetErrorString(result),
                 detail && *detail ? ": " : "", detail ? detail : "");
}

static ncclResult_t state_of(const nccl_endpoint *endpoint, ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  ncclResult_t result = endpoint->nccl->ncclCommGetAsyncError(communicator, &state);
  return result == ncclSuccess ? state : result;
}

static ap_status check_not_aborted(const nccl_endpoint *endpoint, ap_error *err) {
  if (endpoint->failed)
    return ap_fail(err, AP_FAILED, "the rank's communicators were aborted by an earlier failure");
  if (atomic_load(&endpoint->fabric->aborted))
    return ap_fail(err, AP_FAILED, "stopped, because another rank failed");
  return AP_OK;
}

static ap_status check_health(const nccl_endpoint *endpoint, double waited_seconds, ap_error *err) {
  for (int64_t i = 0; i < endpoint->num_communicators; i++)
    if (endpoint->communicators[i])
      AP_TRY(check_result(endpoint, state_of(endpoint, endpoint->communicators[i]), err));
  AP_TRY(check_not_aborted(endpoint, err));
  if (waited_seconds > endpoint->fabric->timeout_seconds)
    return ap_fail(err, AP_FAILED, "timed out after %g s of waiting for the GPU or for other ranks",
                   endpoint->fabric->timeout_seconds);
  return AP_OK;
}

static ap_status watch(void *context, double waited_seconds, ap_error *err) {
  return conclude(context, check_health(context, waited_seconds, err), err);
}

/* Sees a call that returned `result` to its end. */
static ap_status settle(nccl_endpoint *endpoint, ncclComm_t communicator, ncclResult_t result,
                        ap_error *err) {
  AP_TRY(check_result(endpoint, result, err));
  for (double began = 0; (result = state_of(endpoint, communicator)) == ncclInProgress;)
    AP_TRY(ap_cuda_pause(endpoint->device, &began, err));
  return check_result(endpoint, result, err);
}

static ap_status begin_call(nccl_endpoint *endpoint, ap_stream stream, const char *call,
                            const ap_grouping *group, ap_error *err) {
  AP_TRY(check_not_aborted(endpoint, err));
  AP_TRY(ap_cuda_admit(endpoint->device, stream, err));
  endpoint->call = call;
  endpoint->group = group;
  return AP_OK;
}

/* A group left open would swallow the thread's later calls, the aborts included. */
static ncclResult_t end_group(const ap_nccl *nccl, ncclResult_t result_so_far) {
  ncclResult_t result = nccl->ncclGroupEnd();
  return went_well(result_so_far) ? result : result_so_far;
}

static ncclResult_t all_to_all_by_messages(const ap_nccl *nccl, const ap_collective *call,
                                           int64_t size, ncclComm_t communicator, CUstream stream) {
  size_t bytes = (size_t)(call->count * ap_dtype_bytes(call->dtype));
  ncclResult_t result = nccl->ncclGroupStart();
  for (int peer = 0; peer < size && went_well(result); peer++) {
    size_t offset = (size_t)peer * bytes;
    result = nccl->ncclSend((const char *)call->source + offset, bytes, ncclUint8, peer,
                            communicator, stream);
    if (went_well(result))
      result = nccl->ncclRecv((char *)call->target + offset, bytes, ncclUint8, peer, communicator,
                              stream);
  }
  return end_group(nccl, result);
}

static ncclResult_t issue(const ap_nccl *nccl, const ap_collective *call, int64_t size,
                          ncclComm_t communicator, CUstream stream) {
  static const ncclDataType_t types[] = {
      [AP_F32] = ncclFloat32, [AP_BF16] = ncclBfloat16, [AP_I64] = ncclInt64, [AP_I1] = ncclUint8};
  ncclDataType_t type = types[call->dtype];
  /* A sum of truth values must stay 0 or 1. */
  ncclRedOp_t reduction = call->reduction == AP_MIN                           ? ncclMin
                          : call->reduction == AP_MAX || call->dtype == AP_I1 ? ncclMax
                                                                              : ncclSum;
  size_t count = (size_t)call->count;
  const void *source = call->source;
  switch (call->kind) {
  case AP_STEP_ALL_REDUCE:
    return nccl->ncclAllReduce(source, call->target, count, type, reduction, communicator, stream);
  case AP_STEP_ALL_GATHER:
    return nccl->ncclAllGather(source, call->target, count, type, communicator, stream);
  case AP_STEP_REDUCE_SCATTER:
    return nccl->ncclReduceScatter(source, call->target, count, type, reduction, communicator,
                                   stream);
  case AP_STEP_ALL_TO_ALL:
    return nccl->ncclAlltoAll
               ? nccl->ncclAlltoAll(source, call->target, count, type, communicator, stream)
               : all_to_all_by_messages(nccl, call, size, communicator, stream);
  case AP_STEP_BROADCAST:
    return nccl->ncclBroadcast(source ? source : call->target, call->target, count, type,
                               (int)call->root, communicator, stream);
  default:
    return ncclInvalidArgument;
  }
}

/* In a group of one, every collective is a copy. */
static ap_status copy_alone(ap_device *device, ap_stream stream, const ap_collective *call,
                            ap_error *err) {
  ap_copy copy = {.dtype = call->dtype,
                  .rank = 1,
                  .extents = {call->count},
                  .source_strides = {1},
                  .target_strides = {1},
                  .source = call->source,
                  .target = call->target};
  return call->source == call->target ? AP_OK : device->table->copy(device, stream, &copy, err);
}

static ap_status run_collective(nccl_endpoint *endpoint, ap_stream stream, int64_t num_segments,
                                const ap_collective *segments, ap_error *err) {
  const ap_nccl_grouping *grouping = &endpoint->fabric->groupings[segments->grouping];
  AP_TRY(begin_call(endpoint, stream, ap_step_name(segments->kind), &grouping->grouping, err));
  int64_t position = ap_mesh_position(grouping->grouping.mesh, endpoint->rank);
  if (position < 0)
    return ap_fail(err, AP_INVALID, "the rank is not in the collective's mesh");
  if (grouping->size == 1) {
    for (int64_t i = 0; i < num_segments; i++)
      AP_TRY(copy_alone(&endpoint->device->base, stream, &segments[i], err));
    return AP_OK;
  }
  const ap_nccl *nccl = endpoint->nccl;
  ncclComm_t communicator = endpoint->communicators[grouping->communicator[position]];
  CUstream handle = endpoint->device->streams[stream].handle;
  ncclResult_t result = nccl->ncclGroupStart();
  for (int64_t i = 0; i < num_segments && went_well(result); i++)
    result = issue(nccl, &segments[i], grouping->size, communicator, handle);
  return settle(endpoint, communicator, end_group(nccl, result), err);
}

static ap_status run_exchange(nccl_endpoint *endpoint, ap_stream stream, int64_t num_messages,
                              const ap_message *messages, ap_error *err) {
  if (num_messages == 0)
    return AP_OK;
  AP_TRY(begin_call(endpoint, stream, ap_step_name(AP_STEP_EXCHANGE), NULL, err));
  const ap_nccl *nccl = endpoint->nccl;
  ncclComm_t world = endpoint->communicators[AP_WORLD_COMMUNICATOR];
  if (!world)
    return ap_fail(err, AP_INVALID, "a world of one rank has no peer to exchange with");
  CUstream handle = endpoint->device->streams[stream].handle;
  ncclResult_t result = nccl->ncclGroupStart();
  for (int64_t i = 0; i < num_messages && went_well(result); i++) {
    const ap_message *message = &messages[i];
    size_t bytes = (size_t)message->bytes;
    int peer = (int)message->peer;
    result = message->is_send
                 ? nccl->ncclSend(message->data, bytes, ncclUint8, peer, world, handle)
                 : nccl->ncclRecv(message->data, bytes, ncclUint8, peer, world, handle);
  }
  return settle(endpoint, world, end_group(nccl, result), err);
}

static ap_status run_drain(nccl_endpoint *endpoint, ap_error *err) {
  ap_device *device = &endpoint->device->base;
  for (double began = 0;;) {
    bool drained;
    AP_TRY(device->table->poll(device, err, &drained));
    /* A collective that failed may still have left the stream. */
    if (drained)
      return check_health(endpoint, 0, err);
    AP_TRY(ap_cuda_pause(endpoint->device, &began, err));
  }
}

static ap_status collective(ap_endpoint *base, ap_stream stream, int64_t num_segments,
                            const ap_collective *segments, ap_error *err) {
  nccl_endpoint *endpoint = (nccl_endpoint *)base;
  return conclude(endpoint, run_collective(endpoint, stream, num_segments, segments, err), err);
}

static ap_status exchange(ap_endpoint *base, ap_stream stream, int64_t num_messages,
                          const ap_message *messages, ap_error *err) {
  nccl_endpoint *endpoint = (nccl_endpoint *)base;
  return conclude(endpoint, run_exchange(endpoint, stream, num_messages, messages, err), err);
}

static ap_status drain(ap_endpoint *base, ap_error *err) {
  nccl_endpoint *endpoint = (nccl_endpoint *)base;
  return conclude(endpoint, run_drain(endpoint, err), err);
}

static ap_status finish_communicators(nccl_endpoint *endpoint, ap_error *err) {
  AP_TRY(ap_cuda_activate(endpoint->device, err));
  AP_TRY(check_not_aborted(endpoint, err));
  AP_TRY(run_drain(endpoint, err));
  for (int64_t i = 0; i < endpoint->num_communicators; i++) {
    ncclComm_t communicator = endpoint->communicators[i];
    if (!communicator)
      continue;
    AP_TRY(settle(endpoint, communicator, endpoint->nccl->ncclCommFinalize(communicator), err));
    endpoint->communicators[i] = NULL;
    AP_TRY(check_result(endpoint, endpoint->nccl->ncclCommDestroy(communicator), err));
  }
  return AP_OK;
}

static bool close_endpoint(ap_endpoint *base) {
  nccl_endpoint *endpoint = (nccl_endpoint *)base;
  ap_error ignored;
  if (finish_communicators(endpoint, &ignored) != AP_OK)
    abort_communicators(endpoint);
  endpoint->device->watch = (ap_cuda_watch){0};
  free(endpoint);
  return true;
}

/* Every rank of the world takes part. The first member of a group is its color. */
static ap_status split(nccl_endpoint *endpoint, int64_t index, ap_error *err) {
  const ap_nccl_grouping *grouping = &endpoint->fabric->groupings[index];
  const ap_mesh *mesh = grouping->grouping.mesh;
  ap_axes axes = grouping->grouping.axes;
  int64_t position = ap_mesh_position(mesh, endpoint->rank);
  bool joins = position >= 0 && grouping->communicator[position] == index + 1;
  int color = joins ? (int)ap_mesh_move(mesh, position, axes, 0) : NCCL_SPLIT_NOCOLOR;
  int key = joins ? (int)ap_mesh_index(mesh, position, axes) : 0;

  /* NCCL's own thread stores the child, up to when the parent settles or is aborted. */
  ncclComm_t world = endpoint->communicators[AP_WORLD_COMMUNICATOR], child = NULL;
  endpoint->group = &grouping->grouping;
  ncclResult_t result = endpoint->nccl->ncclCommSplit(world, color, key, &child, NULL);
  AP_TRY(conclude(endpoint, settle(endpoint, world, result, err), err));
  if (!joins)
    return AP_OK;
  if (!child)
    return ap_fail(err, AP_FAILED, "NCCL finished a split without a communicator");
  endpoint->communicators[index + 1] = child;
  return settle(endpoint, child, ncclSuccess, err);
}

static ap_status make_communicators(nccl_endpoint *endpoint, ap_error *err) {
  const ap_nccl_fabric *fabric = endpoint->fabric;
  if (fabric->world_size == 1)
    return AP_OK;
  endpoint->call = "connecting the ranks";
  AP_TRY(ap_cuda_activate(endpoint->device, err));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t *world = &endpoint->communicators[AP_WORLD_COMMUNICATOR];
  ncclResult_t result = endpoint->nccl->ncclCommInitRankConfig(
      world, (int)fabric->world_size, fabric->id, (int)endpoint->rank, &config);
  AP_TRY(settle(endpoint, *world, result, err));
  if (fabric->launcher)
    ap_launcher_end_share(fabric->launcher);
  for (int64_t i = 0; i < fabric->num_groupings; i++)
    if (fabric->groupings[i].splits)
      AP_TRY(split(endpoint, i, err));
  endpoint->call = NULL;
  endpoint->group = NULL;
  return AP_OK;
}

ap_status ap_nccl_connect(ap_fabric *base, int64_t rank, ap_device *device, ap_error *err,
                          ap_endpoint **out_endpoint) {
  static const ap_endpoint_table table = {
      .close = close_endpoint, .collective = collective, .exchange = exchange, .drain = drain};
  const ap_nccl_fabric *fabric = (ap_nccl_fabric *)base;
  *out_endpoint = NULL;
  if (!device || device->table != &ap_cuda_device_table)
    return ap_fail(err, AP_INVALID, "rank %" PRId64 " needs a GPU to join NCCL", rank);
  int64_t count = fabric->num_groupings + 1;
  nccl_endpoint *endpoint = calloc(1, sizeof *endpoint + (size_t)count * sizeof(ncclComm_t));
  if (!endpoint)
    return ap_out_of_memory(err);
  *endpoint = (nccl_endpoint){.base = {&table},
                              .fabric = fabric,
                              .nccl = &fabric->nccl,
                              .device = (ap_cuda_device *)device,
                              .rank = rank,
                              .num_communicators = count};
  endpoint->device->watch = (ap_cuda_watch){.check = watch, .context = endpoint};
  ap_status status = conclude(endpoint, make_communicators(endpoint, err), err);
  if (status != AP_OK) {
    close_endpoint(&endpoint->base);
    return status;
  }
  *out_endpoint = &endpoint->base;
  return AP_OK;
}
