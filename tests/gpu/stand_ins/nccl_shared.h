/* What the files of the NCCL stand-in share.
 *
 * The members of a communicator meet in one segment of shared memory, whether they are threads or
 * processes. Every call becomes messages between pairs of members, and a collective has one each
 * way for every pair, if only an empty one. A message carries the call's signature and is done only
 * once it has been received, so calls that differ are caught and nothing is buffered. */
#ifndef AP_TESTS_GPU_STAND_INS_NCCL_SHARED_H
#define AP_TESTS_GPU_STAND_INS_NCCL_SHARED_H

#include <nccl.h>
#include <stdatomic.h>

#include "tests/gpu/stand_ins/fake_gpu.h"

enum { FAKE_CHUNK_BYTES = 256 << 10 };

typedef enum fake_call_kind {
  FAKE_ALL_REDUCE,
  FAKE_ALL_GATHER,
  FAKE_REDUCE_SCATTER,
  FAKE_ALL_TO_ALL,
  FAKE_BROADCAST,
  FAKE_MESSAGE,
} fake_call_kind;

/* What both ends must agree on. It has no padding. */
typedef struct fake_signature {
  size_t count;
  fake_call_kind kind;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root;
  int64_t is_captured; /* NCCL needs all members to capture a call, or none */
} fake_signature;

typedef struct fake_mailbox {
  atomic_bool is_full;
  fake_signature signature;
  char chunk[FAKE_CHUNK_BYTES];
} fake_mailbox;

typedef struct fake_member {
  atomic_uint doorbell;
  atomic_bool is_asleep, has_joined;
  int gpu;
  char host[64];
  atomic_int num_splits;
  struct {
    int color, key;
  } splits[2]; /* by parity, since a member can be only one split ahead */
} fake_member;

typedef struct fake_segment {
  fake_member members[FAKE_MAX_GPUS];
  fake_mailbox mailboxes[]; /* by sender, then receiver */
} fake_segment;

/* The messages between a member and one peer, in one direction, pass in the order of issue. */
typedef struct fake_lane {
  int64_t num_issued, num_done;
} fake_lane;

/* One call. A message with no `source` is a receive. Addresses are the host's. */
typedef struct fake_call {
  fake_signature signature;
  int peer;
  const char *source;
  char *target;
} fake_call;

typedef struct ncclComm {
  CUcontext context;
  int size, rank;
  char name[64]; /* of the segment */
  fake_segment *segment;
  fake_lane sends[FAKE_MAX_GPUS], receives[FAKE_MAX_GPUS];
  int num_unfinished; /* operations in streams */
  int num_captured;   /* operations in graphs */
  bool has_connected; /* by an operation outside a capture */
  bool is_aborted, is_finalized;
  ncclResult_t error;

  /* What a call that returned ncclInProgress has left to do. It is tried at each poll but the
   * first, and returns ncclInProgress until it is done. */
  ncclResult_t (*pending)(struct ncclComm *comm);
  int num_polls;
  struct ncclComm *child, **out_child; /* of a split */
  fake_work *operation;
  CUstream stream;
} fake_comm;

/* Complains, and keeps the text for ncclGetLastError(). */
__attribute__((format(printf, 1, 2))) void fake_nccl_complain(const char *format, ...);
#define fake_nccl_refuse(result, ...) (fake_nccl_complain(__VA_ARGS__), (result))

/* Fails unless the thread may make a call on the communicator now. */
ncclResult_t fake_check_ready(const fake_comm *comm);
/* Returns ncclInProgress. */
ncclResult_t fake_leave_pending(fake_comm *comm, ncclResult_t (*pending)(fake_comm *comm));
/* Once all in a group are marked as aborted. */
void fake_reclaim(fake_comm *comm);
bool fake_is_in_group(void);

/* 0 for a type that is not modelled. */
size_t fake_type_bytes(ncclDataType_t type);
/* Any number of calls of one kind, as work for a stream. */
fake_work *fake_operation_of(fake_comm *comm, const fake_call *calls, int num_calls);

#endif
