/* The life of a stand-in NCCL communicator. Only non-blocking ones are modelled. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "tests/gpu/stand_ins/nccl_shared.h"

#define ID_PREFIX "/fake-nccl-"

static _Thread_local char last_error[256];

void fake_nccl_complain(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  fake_complain("%s", last_error);
}

const char *ncclGetLastError(ncclComm_t comm) {
  (void)comm;
  return last_error;
}

const char *ncclGetErrorString(ncclResult_t result) {
  static const char *const texts[ncclNumResults] = {[ncclSuccess] = "no error",
                                                    [ncclUnhandledCudaError] = "a CUDA error",
                                                    [ncclSystemError] = "a system error",
                                                    [ncclInternalError] = "an internal error",
                                                    [ncclInvalidArgument] = "invalid argument",
                                                    [ncclInvalidUsage] = "invalid usage",
                                                    [ncclRemoteError] = "a remote error",
                                                    [ncclInProgress] = "in progress"};
  return texts[result];
}

ncclResult_t ncclGetVersion(int *version) {
  *version = (int)fake_setting("FAKE_NCCL_VERSION", NCCL_VERSION_CODE);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
  unsigned long long number;
  if (getrandom(&number, sizeof number, 0) != sizeof number)
    return ncclSystemError;
  *uniqueId = (ncclUniqueId){0};
  snprintf(uniqueId->internal, sizeof uniqueId->internal, ID_PREFIX "%016llx", number);
  return ncclSuccess;
}

ncclResult_t fake_check_ready(const fake_comm *comm) {
  if (!comm || comm->is_aborted || comm->is_finalized)
    return fake_nccl_refuse(ncclInvalidArgument, "a communicator is NULL, aborted or finalized");
  if (comm->pending)
    return fake_nccl_refuse(ncclInvalidArgument, "a communicator's last call is still in progress");
  if (comm->context != fake_current_context())
    return fake_nccl_refuse(ncclInvalidUsage, "a communicator is used on another GPU");
  return comm->error;
}

ncclResult_t fake_leave_pending(fake_comm *comm, ncclResult_t (*pending)(fake_comm *comm)) {
  comm->pending = pending;
  comm->num_polls = 0;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  if (!comm)
    return fake_nccl_refuse(ncclInvalidArgument, "a communicator is NULL");
  if (comm->pending && comm->num_polls++ > 0) {
    ncclResult_t result = comm->pending(comm);
    if (result != ncclInProgress) {
      comm->pending = NULL;
      comm->error = comm->error == ncclSuccess ? result : comm->error;
    }
  }
  *asyncError = comm->pending ? ncclInProgress : comm->error;
  return ncclSuccess;
}

static size_t segment_bytes(int size) {
  return sizeof(fake_segment) + (size_t)size * (size_t)size * sizeof(fake_mailbox);
}

/* NULL if the segment cannot be mapped. Members that disagree on the size never meet. */
static fake_comm *join(const char *stem, int size, int rank) {
  fake_comm *comm = fake_allocate(sizeof *comm);
  *comm = (fake_comm){.context = fake_current_context(), .size = size, .rank = rank};
  snprintf(comm->name, sizeof comm->name, "%.48s-%d", stem, size);
  int file = shm_open(comm->name, O_RDWR | O_CREAT, 0600);
  comm->segment = file >= 0 && ftruncate(file, (off_t)segment_bytes(size)) == 0
                      ? mmap(NULL, segment_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
  if (file >= 0)
    close(file);
  if (comm->segment == MAP_FAILED) {
    free(comm);
    return fake_nccl_refuse(NULL, "shared memory could not be mapped");
  }
  fake_member *self = &comm->segment->members[rank];
  const char *host = getenv("NCCL_HOSTID");
  snprintf(self->host, sizeof self->host, "%s", host ? host : "");
  self->gpu = fake_gpu_of(comm->context);
  self->has_joined = true;
  return comm;
}

static ncclResult_t await_members(fake_comm *comm) {
  const fake_member *members = comm->segment->members;
  for (int i = 0; i < comm->size; i++)
    if (!members[i].has_joined)
      return ncclInProgress;
  shm_unlink(comm->name);
  for (int i = 0; i < comm->size; i++)
    for (int j = 0; j < i; j++)
      if (members[i].gpu == members[j].gpu && strcmp(members[i].host, members[j].host) == 0)
        return fake_nccl_refuse(ncclInvalidUsage, "ranks %d and %d are on the same GPU", j, i);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  *comm = NULL;
  if (!config || config->magic != initial.magic || config->blocking != 0 || fake_is_in_group())
    return fake_nccl_refuse(ncclInvalidUsage, "a communicator must be non-blocking and made alone");
  if (nranks > FAKE_MAX_GPUS || rank < 0 || rank >= nranks ||
      strncmp(commId.internal, ID_PREFIX, strlen(ID_PREFIX)) != 0)
    return fake_nccl_refuse(ncclInvalidArgument, "rank %d of %d, or its id, is wrong", rank,
                            nranks);
  if (!fake_current_context())
    return fake_nccl_refuse(ncclUnhandledCudaError, "the thread has no context");
  *comm = join(commId.internal, nranks, rank);
  return *comm ? fake_leave_pending(*comm, await_members) : ncclSystemError;
}

/* Joins the members of this rank's color, ordered by key and then by rank. */
static fake_comm *join_child(const fake_comm *parent, int number) {
  const fake_member *members = parent->segment->members;
  int color = members[parent->rank].splits[number % 2].color;
  int key = members[parent->rank].splits[number % 2].key;
  int size = 0, rank = 0;
  for (int i = 0; i < parent->size; i++) {
    int other_key = members[i].splits[number % 2].key;
    if (members[i].splits[number % 2].color == color) {
      size++;
      rank += other_key < key || (other_key == key && i < parent->rank);
    }
  }
  char stem[128];
  snprintf(stem, sizeof stem, "%s.%d.%d", parent->name, number, color);
  return join(stem, size, rank);
}

/* The child is stored only when the parent is done, which is the latest that NCCL has done it. */
static ncclResult_t await_split(fake_comm *parent) {
  const fake_member *members = parent->segment->members;
  int number = members[parent->rank].num_splits;
  for (int i = 0; i < parent->size; i++)
    if (members[i].num_splits < number)
      return ncclInProgress;
  if (members[parent->rank].splits[number % 2].color == NCCL_SPLIT_NOCOLOR)
    return ncclSuccess;
  if (!parent->child)
    parent->child = join_child(parent, number);
  if (!parent->child)
    return ncclSystemError;
  ncclResult_t result = await_members(parent->child);
  if (result == ncclSuccess) {
    *parent->out_child = parent->child;
    parent->child = NULL;
  }
  return result;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
  ncclResult_t result = fake_check_ready(comm);
  if (result != ncclSuccess)
    return result;
  if (config || fake_is_in_group() || comm->num_unfinished > 0 || color < NCCL_SPLIT_NOCOLOR)
    return fake_nccl_refuse(ncclInvalidUsage, "a split must be plain, and of an idle parent");
  fake_member *self = &comm->segment->members[comm->rank];
  self->splits[(self->num_splits + 1) % 2].color = color;
  self->splits[(self->num_splits + 1) % 2].key = key;
  self->num_splits++;
  *newcomm = NULL;
  comm->out_child = newcomm;
  return fake_leave_pending(comm, await_split);
}

static ncclResult_t await_operations(fake_comm *comm) {
  comm->is_finalized = true;
  return comm->num_unfinished == 0 || fake_synchronize(comm->context) == CUDA_SUCCESS
             ? ncclSuccess
             : ncclUnhandledCudaError;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  ncclResult_t result = fake_check_ready(comm);
  return result == ncclSuccess ? fake_leave_pending(comm, await_operations) : result;
}

static void leave(fake_comm *comm) {
  shm_unlink(comm->name);
  munmap(comm->segment, segment_bytes(comm->size));
  free(comm);
}

/* Like NCCL's own freeing, it waits for the whole GPU: for ever, if another collective is stuck. */
void fake_reclaim(fake_comm *comm) {
  fake_synchronize(comm->context);
  if (comm->operation)
    fake_free_work(comm->operation);
  if (comm->num_captured > 0) {
    fake_complain("a graph still holds a communicator, so NCCL would wait for ever to free it");
    abort();
  }
  if (comm->child)
    leave(comm->child);
  leave(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->is_finalized || comm->pending)
    return fake_nccl_refuse(ncclInvalidUsage, "a communicator is destroyed before it is finalized");
  fake_reclaim(comm);
  return ncclSuccess;
}
