/* The calls of the NCCL stand-in that move data, and groups of them. Each is checked at once, and
 * reaches its stream only after the communicator has been polled out of ncclInProgress. */
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/stand_ins/nccl_shared.h"

enum { MAX_GROUP_ABORTS = 256 };

static _Thread_local struct {
  int depth;
  ncclResult_t error;
  fake_comm *comm;
  CUstream stream;
  int num_calls, num_aborted;
  fake_call *calls;
  fake_comm *aborted[MAX_GROUP_ABORTS];
} group;

bool fake_is_in_group(void) { return group.depth > 0; }

/* A group as a graph keeps it. */
typedef struct captured {
  fake_work work;
  fake_comm *comm;
  int num_calls;
  fake_call calls[];
} captured;

static fake_work *make_run(fake_work *work) {
  captured *kept = (captured *)work;
  kept->comm->num_unfinished++;
  return fake_operation_of(kept->comm, kept->calls, kept->num_calls);
}

static void release(fake_work *work) { ((captured *)work)->comm->num_captured--; }

static fake_work *capture(fake_comm *comm, const fake_call *calls, int num_calls) {
  captured *kept = fake_allocate(sizeof *kept + (size_t)num_calls * sizeof *calls);
  *kept =
      (captured){{.needs_peers = true, .make_run = make_run, .release = release}, comm, num_calls};
  memcpy(kept->calls, calls, (size_t)num_calls * sizeof *calls);
  comm->num_captured++;
  return &kept->work;
}

static ncclResult_t launch(fake_comm *comm) {
  fake_work *operation = comm->operation;
  comm->operation = NULL;
  comm->num_unfinished += !operation->make_run;
  return fake_enqueue(comm->context, comm->stream, operation) == CUDA_SUCCESS
             ? ncclSuccess
             : ncclUnhandledCudaError;
}

ncclResult_t ncclGroupStart(void) {
  group.depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  if (group.depth == 0)
    return fake_nccl_refuse(ncclInvalidUsage, "ncclGroupEnd without ncclGroupStart");
  if (--group.depth > 0)
    return ncclSuccess;
  ncclResult_t result = group.error;
  if (result == ncclSuccess && group.num_calls > 0 && !group.comm->is_aborted) {
    bool is_captured = fake_is_capturing(group.stream);
    group.comm->has_connected |= !is_captured;
    group.comm->operation =
        (is_captured ? capture : fake_operation_of)(group.comm, group.calls, group.num_calls);
    group.comm->stream = group.stream;
    result = fake_leave_pending(group.comm, launch);
  }
  for (int i = 0; i < group.num_aborted; i++)
    fake_reclaim(group.aborted[i]);
  free(group.calls);
  group.calls = NULL;
  group.num_calls = group.num_aborted = 0;
  group.error = ncclSuccess;
  return result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm || group.num_aborted == MAX_GROUP_ABORTS)
    return comm ? ncclInternalError : ncclSuccess;
  ncclGroupStart();
  comm->is_aborted = true;
  group.aborted[group.num_aborted++] = comm;
  return ncclGroupEnd();
}

/* The buffers may overlap only in the one way that NCCL calls in place. */
static bool overlaps_wrongly(const fake_comm *comm, const fake_call *call, size_t share,
                             size_t source_bytes, size_t target_bytes) {
  const char *source = call->source, *target = call->target;
  if (!source || !target || source + source_bytes <= target || target + target_bytes <= source)
    return false;
  size_t own = (size_t)comm->rank * share;
  switch (call->signature.kind) {
  case FAKE_ALL_GATHER:
    return source != target + own;
  case FAKE_REDUCE_SCATTER:
    return target != source + own;
  case FAKE_ALL_TO_ALL:
    return true;
  default:
    return source != target;
  }
}

static ncclResult_t locate_buffers(const fake_comm *comm, bool reads, bool writes,
                                   fake_call *call) {
  fake_call_kind kind = call->signature.kind;
  size_t element = fake_type_bytes(call->signature.type), share = call->signature.count * element;
  size_t whole = share * (size_t)comm->size;
  size_t source_bytes = kind == FAKE_REDUCE_SCATTER || kind == FAKE_ALL_TO_ALL ? whole : share;
  size_t target_bytes = kind == FAKE_ALL_GATHER || kind == FAKE_ALL_TO_ALL ? whole : share;
  if (element == 0 || ((uintptr_t)call->source | (uintptr_t)call->target) % element != 0)
    return fake_nccl_refuse(ncclInvalidArgument, "a type is not modelled, or a buffer misaligned");
  call->source = reads ? fake_resolve(comm->context, call->source, source_bytes, "sendbuff") : NULL;
  call->target =
      writes ? fake_resolve(comm->context, call->target, target_bytes, "recvbuff") : NULL;
  if ((reads && !call->source) || (writes && !call->target))
    return fake_nccl_refuse(ncclInvalidArgument, "a buffer is outside the GPU's memory");
  if (overlaps_wrongly(comm, call, share, source_bytes, target_bytes))
    return fake_nccl_refuse(ncclInvalidArgument, "buffers overlap, but not as in place");
  return ncclSuccess;
}

static ncclResult_t add_to_group(fake_comm *comm, CUstream stream, bool reads, bool writes,
                                 fake_call call) {
  ncclResult_t result = fake_check_ready(comm);
  if (result != ncclSuccess)
    return result;
  call.signature.is_captured = fake_is_capturing(stream);
  if (call.signature.is_captured && fake_setting("FAKE_NCCL_WITHOUT_GRAPHS", 0))
    return fake_nccl_refuse(ncclInvalidUsage, "this NCCL cannot be captured");
  if (call.signature.is_captured && !comm->has_connected)
    return fake_nccl_refuse(ncclUnhandledCudaError, "a communicator cannot connect in a capture");
  const fake_signature *signature = &call.signature;
  if (call.peer < 0 || call.peer >= comm->size || signature->root < 0 ||
      signature->root >= comm->size)
    return fake_nccl_refuse(ncclInvalidArgument, "a peer or root is outside the communicator");
  if (signature->op != ncclSum && signature->op != ncclMax && signature->op != ncclMin)
    return fake_nccl_refuse(ncclInvalidArgument, "a reduction is not modelled");
  if (group.num_calls > 0 && (comm != group.comm || stream != group.stream ||
                              signature->kind != group.calls[0].signature.kind))
    return fake_nccl_refuse(ncclInvalidUsage, "only groups of one kind of call, on one "
                                              "communicator and one stream, are modelled");
  result = locate_buffers(comm, reads, writes, &call);
  if (result != ncclSuccess)
    return result;
  fake_call *calls = realloc(group.calls, (size_t)(group.num_calls + 1) * sizeof *calls);
  if (!calls)
    return ncclSystemError;
  group.comm = comm;
  group.stream = stream;
  group.calls = calls;
  group.calls[group.num_calls++] = call;
  return result;
}

/* A call outside a group is a group of its own. A wrong call spoils its whole group. */
static ncclResult_t submit(fake_comm *comm, CUstream stream, bool reads, bool writes,
                           fake_call call) {
  ncclGroupStart();
  ncclResult_t result = add_to_group(comm, stream, reads, writes, call);
  if (result != ncclSuccess)
    group.error = result;
  ncclResult_t ended = ncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

static ncclResult_t collective(fake_signature signature, const void *source, void *target,
                               fake_comm *comm, CUstream stream) {
  bool reads = signature.kind != FAKE_BROADCAST || comm->rank == signature.root;
  return submit(comm, stream, reads, true, (fake_call){signature, 0, source, target});
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  fake_signature signature = {count, FAKE_ALL_REDUCE, datatype, op, 0, false};
  return collective(signature, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  fake_signature signature = {sendcount, FAKE_ALL_GATHER, datatype, ncclSum, 0, false};
  return collective(signature, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  fake_signature signature = {recvcount, FAKE_REDUCE_SCATTER, datatype, op, 0, false};
  return collective(signature, sendbuff, recvbuff, comm, stream);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 3)
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  int version;
  if (ncclGetVersion(&version) != ncclSuccess || version < NCCL_VERSION(2, 28, 3))
    return fake_nccl_refuse(ncclInvalidUsage, "this version has no ncclAlltoAll");
  fake_signature signature = {count, FAKE_ALL_TO_ALL, datatype, ncclSum, 0, false};
  return collective(signature, sendbuff, recvbuff, comm, stream);
}
#endif

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  fake_signature signature = {count, FAKE_BROADCAST, datatype, ncclSum, root, false};
  return collective(signature, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  fake_signature signature = {count, FAKE_MESSAGE, datatype, ncclSum, 0, false};
  return submit(comm, stream, true, false, (fake_call){signature, peer, sendbuff, NULL});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  fake_signature signature = {count, FAKE_MESSAGE, datatype, ncclSum, 0, false};
  return submit(comm, stream, false, true, (fake_call){signature, peer, NULL, recvbuff});
}
