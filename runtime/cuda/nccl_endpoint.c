/* One rank's NCCL communicators, and the calls on them.
 *
 * They are non-blocking, so no NCCL call can hold the host: one that is still in progress is polled
 * to its end, and only then is its work in the stream. Every wait, here and in the device, passes
 * through watch(). The first failure aborts all communicators, which frees the GPU. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/nccl_fabric.h"

enum { LEAST_STAGING_BYTES = 4 << 20 };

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
  ap_arena arena;
  int64_t num_communicators;
  ncclComm_t *communicators; /* NULL where the rank has none */
  char *staging;             /* where the addends of a max or a min arrive */
  int64_t staging_bytes;
} nccl_endpoint;

/* Together, because aborting one waits for the whole GPU, and so for any other that is stuck. */
static void abort_communicators(nccl_endpoint *endpoint) {
  endpoint->failed = true;
  if (endpoint->fabric->world_size == 1)
    return;
  ap_cuda_destroy_graphs(endpoint->device);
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

/* An all-to-all of messages, whose pieces lie `stride` bytes apart in the source. */
static ncclResult_t swap_pieces(const ap_nccl *nccl, const char *source, int64_t stride,
                                char *target, int64_t bytes, int64_t size, ncclComm_t communicator,
                                CUstream stream) {
  ncclResult_t result = nccl->ncclGroupStart();
  for (int peer = 0; peer < size && went_well(result); peer++) {
    result = nccl->ncclSend(source + peer * stride, (size_t)bytes, ncclUint8, peer, communicator,
                            stream);
    if (went_well(result))
      result = nccl->ncclRecv(target + peer * bytes, (size_t)bytes, ncclUint8, peer, communicator,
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
  int64_t bytes = call->count * ap_dtype_bytes(call->dtype);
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
               : swap_pieces(nccl, source, bytes, call->target, bytes, size, communicator, stream);
  case AP_STEP_BROADCAST:
    return nccl->ncclBroadcast(source ? source : call->target, call->target, count, type,
                               (int)call->root, communicator, stream);
  default:
    return ncclInvalidArgument;
  }
}

static ap_copy copy_of_run(ap_dtype dtype, int64_t count, const void *source, void *target) {
  return (ap_copy){.dtype = dtype,
                   .rank = 1,
                   .extents = {count},
                   .source_strides = {1},
                   .target_strides = {1},
                   .source = source,
                   .target = target};
}

/* In a group of one, every collective is a copy. */
static ap_status copy_alone(ap_device *device, ap_stream stream, const ap_collective *call,
                            ap_error *err) {
  ap_copy copy = copy_of_run(call->dtype, call->count, call->source, call->target);
  return call->source == call->target ? AP_OK : device->table->copy(device, stream, &copy, err);
}

/* The staging space has `count` addends of each member. Folding it in half leaves their reduction.
 */
static ap_status reduce_staged(const nccl_endpoint *endpoint, ap_stream stream,
                               const ap_collective *call, int64_t size, int64_t count, char *target,
                               ap_error *err) {
  ap_device *device = &endpoint->device->base;
  int64_t bytes = count * ap_dtype_bytes(call->dtype);
  for (; size > 1; size -= size / 2) {
    ap_copy fold = copy_of_run(call->dtype, size / 2 * count,
                               endpoint->staging + (size - size / 2) * bytes, endpoint->staging);
    fold.reduces = true;
    fold.reduction = call->reduction;
    AP_TRY(device->table->copy(device, stream, &fold, err));
  }
  ap_copy result = copy_of_run(call->dtype, count, endpoint->staging, target);
  return device->table->copy(device, stream, &result, err);
}

/* NCCL's max and min of floats drop a NaN, so it only moves the addends, and we reduce them. */
static ap_status reduce_keeping_nan(nccl_endpoint *endpoint, ap_stream stream,
                                    const ap_collective *call, int64_t size,
                                    ncclComm_t communicator, ap_error *err) {
  const ap_nccl *nccl = endpoint->nccl;
  CUstream handle = endpoint->device->streams[stream].handle;
  int64_t item = ap_dtype_bytes(call->dtype), most = endpoint->staging_bytes / size / item;
  for (int64_t at = 0; at < call->count; at += most) {
    int64_t count = ap_min(most, call->count - at);
    const char *source = (const char *)call->source + at * item;
    AP_TRY(ap_cuda_admit(endpoint->device, stream, err));
    ncclResult_t result =
        call->kind == AP_STEP_ALL_REDUCE
            ? nccl->ncclAllGather(source, endpoint->staging, (size_t)(count * item), ncclUint8,
                                  communicator, handle)
            : swap_pieces(nccl, source, call->count * item, endpoint->staging, count * item, size,
                          communicator, handle);
    AP_TRY(settle(endpoint, communicator, result, err));
    AP_TRY(
        reduce_staged(endpoint, stream, call, size, count, (char *)call->target + at * item, err));
  }
  return AP_OK;
}

static bool could_drop_nan(const ap_collective *call) {
  return (call->kind == AP_STEP_ALL_REDUCE || call->kind == AP_STEP_REDUCE_SCATTER) &&
         call->reduction != AP_SUM && ap_dtype_is_float(call->dtype);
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
  if (could_drop_nan(segments)) {
    for (int64_t i = 0; i < num_segments; i++)
      AP_TRY(reduce_keeping_nan(endpoint, stream, &segments[i], grouping->size, communicator, err));
    return AP_OK;
  }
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
  ap_cuda_destroy_graphs(endpoint->device);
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
  ap_cuda_deallocate(&endpoint->device->base, endpoint->staging, endpoint->staging_bytes);
  ap_arena_release(&endpoint->arena);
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

static ap_status join_world(nccl_endpoint *endpoint, ap_error *err) {
  const ap_nccl_fabric *fabric = endpoint->fabric;
  endpoint->staging_bytes = ap_max(LEAST_STAGING_BYTES, fabric->world_size * AP_BUFFER_ALIGNMENT);
  AP_TRY(
      ap_cuda_allocate(&endpoint->device->base, endpoint->staging_bytes, err, &endpoint->staging));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t *world = &endpoint->communicators[AP_WORLD_COMMUNICATOR];
  ncclResult_t result = endpoint->nccl->ncclCommInitRankConfig(
      world, (int)fabric->world_size, fabric->id, (int)endpoint->rank, &config);
  AP_TRY(settle(endpoint, *world, result, err));
  if (fabric->launcher)
    ap_launcher_end_share(fabric->launcher);
  return AP_OK;
}

/* Those that the rank lacks: at first the world's too. */
static ap_status make_communicators(nccl_endpoint *endpoint, ap_error *err) {
  const ap_nccl_fabric *fabric = endpoint->fabric;
  int64_t known = endpoint->num_communicators;
  ncclComm_t *all;
  AP_TRY_NEW(&endpoint->arena, all, fabric->num_groupings + 1, err);
  for (int64_t i = 0; i < known; i++)
    all[i] = endpoint->communicators[i];
  endpoint->communicators = all;
  endpoint->num_communicators = fabric->num_groupings + 1;
  if (fabric->world_size == 1)
    return AP_OK;
  endpoint->call = "connecting the ranks";
  endpoint->group = NULL;
  AP_TRY(ap_cuda_activate(endpoint->device, err));
  if (known == 0)
    AP_TRY(join_world(endpoint, err));
  for (int64_t i = ap_max(known - 1, 0); i < fabric->num_groupings; i++)
    if (fabric->groupings[i].splits)
      AP_TRY(split(endpoint, i, err));
  endpoint->call = NULL;
  endpoint->group = NULL;
  return AP_OK;
}

static ap_status join_groups(ap_endpoint *base, ap_error *err) {
  nccl_endpoint *endpoint = (nccl_endpoint *)base;
  return conclude(endpoint, make_communicators(endpoint, err), err);
}

ap_status ap_nccl_connect(ap_fabric *base, int64_t rank, ap_device *device, ap_error *err,
                          ap_endpoint **out_endpoint) {
  static const ap_endpoint_table table = {.close = close_endpoint,
                                          .collective = collective,
                                          .exchange = exchange,
                                          .join_groups = join_groups,
                                          .drain = drain};
  const ap_nccl_fabric *fabric = (ap_nccl_fabric *)base;
  *out_endpoint = NULL;
  if (!device || device->table != &ap_cuda_device_table)
    return ap_fail(err, AP_INVALID, "rank %" PRId64 " needs a GPU to join NCCL", rank);
  nccl_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return ap_out_of_memory(err);
  *endpoint = (nccl_endpoint){.base = {&table},
                              .fabric = fabric,
                              .nccl = &fabric->nccl,
                              .device = (ap_cuda_device *)device,
                              .rank = rank};
  endpoint->device->watch = (ap_cuda_watch){.check = watch, .context = endpoint};
  ap_status status = join_groups(&endpoint->base, err);
  if (status != AP_OK) {
    close_endpoint(&endpoint->base);
    return status;
  }
  *out_endpoint = &endpoint->base;
  return AP_OK;
}
