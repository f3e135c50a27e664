/* What the NCCL stand-in puts in a stream: a set of messages that move together, chunk by chunk,
 * and for reductions the arithmetic after them. */
#include <linux/futex.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime/host/elements.h"
#include "tests/gpu/stand_ins/nccl_shared.h"

/* A send has a source, even when it has no bytes. */
typedef struct message {
  fake_call call;
  size_t bytes, moved;
  int64_t turn; /* in its lane */
  bool is_posted, is_done;
} message;

typedef struct reduction {
  fake_call call;
  char *addends; /* one share a member */
} reduction;

/* The reductions, and then their addends, follow the messages. */
typedef struct operation {
  fake_work work;
  fake_comm *comm;
  reduction *reductions;
  bool hangs, fails;
  int num_messages, num_reductions;
  message messages[];
} operation;

size_t fake_type_bytes(ncclDataType_t type) {
  return type == ncclUint8      ? 1
         : type == ncclBfloat16 ? 2
         : type == ncclFloat32  ? 4
         : type == ncclInt64    ? 8
                                : 0;
}

static size_t share_of(const fake_signature *call) {
  return call->count * fake_type_bytes(call->type);
}

static bool reduces(fake_call_kind kind) {
  return kind == FAKE_ALL_REDUCE || kind == FAKE_REDUCE_SCATTER;
}

static fake_lane *lane_of(fake_comm *comm, const fake_call *call) {
  return call->source ? &comm->sends[call->peer] : &comm->receives[call->peer];
}

static void ring(fake_member *member) {
  member->doorbell++;
  if (member->is_asleep)
    syscall(SYS_futex, &member->doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Whether the bell has rung since it read `heard`, after a short sleep if need be. */
static bool await_ring(fake_member *self, unsigned heard) {
  self->is_asleep = true;
  syscall(SYS_futex, &self->doorbell, FUTEX_WAIT, heard, &(struct timespec){.tv_nsec = 5000000});
  self->is_asleep = false;
  return self->doorbell != heard;
}

static void report_mismatch(fake_comm *comm, const message *expected, const fake_signature *got) {
  static const char *const kinds[] = {"all-reduce", "all-gather", "reduce-scatter",
                                      "all-to-all", "broadcast",  "message"};
  const fake_signature *own = &expected->call.signature;
  comm->error = fake_nccl_refuse(
      ncclInvalidUsage,
      "calls do not match: rank %d has %s(count %zu, type %d, op %d, root %d) where rank %d has "
      "%s(count %zu, type %d, op %d, root %d)",
      comm->rank, kinds[own->kind], own->count, (int)own->type, (int)own->op, own->root,
      expected->call.peer, kinds[got->kind], got->count, (int)got->type, (int)got->op, got->root);
}

/* Moves at most one chunk. */
static void advance(fake_comm *comm, message *m) {
  const fake_call *call = &m->call;
  int sender = call->source ? comm->rank : call->peer;
  int receiver = call->source ? call->peer : comm->rank;
  fake_mailbox *box = &comm->segment->mailboxes[sender * comm->size + receiver];
  size_t chunk = m->bytes - m->moved < FAKE_CHUNK_BYTES ? m->bytes - m->moved : FAKE_CHUNK_BYTES;
  if (lane_of(comm, call)->num_done != m->turn || box->is_full == (call->source != NULL))
    return;
  if (!call->source) {
    if (memcmp(&box->signature, &call->signature, sizeof box->signature) != 0) {
      report_mismatch(comm, m, &box->signature);
      return;
    }
    memcpy(call->target + m->moved, box->chunk, chunk);
    m->is_done = m->moved + chunk == m->bytes;
    box->is_full = false;
  } else if (m->is_posted && chunk == 0) {
    m->is_done = true;
  } else {
    memcpy(box->chunk, call->source + m->moved, chunk);
    box->signature = call->signature;
    box->is_full = m->is_posted = true;
  }
  m->moved += chunk;
  lane_of(comm, call)->num_done += m->is_done;
  ring(&comm->segment->members[call->peer]);
}

/* As in NCCL, max and min prefer a number to a NaN. */
static float combine_floats(ncclRedOp_t op, float a, float b) {
  return op == ncclSum ? a + b : op == ncclMax ? fmaxf(a, b) : fminf(a, b);
}

static int64_t combine_integers(ncclRedOp_t op, int64_t a, int64_t b) {
  return op == ncclSum ? (int64_t)((uint64_t)a + (uint64_t)b) : (a > b) == (op == ncclMax) ? a : b;
}

static void combine(const fake_signature *call, void *total, const void *addend) {
  for (size_t i = 0; i < call->count; i++) {
    if (call->type == ncclFloat32) {
      float *at = (float *)total + i;
      *at = combine_floats(call->op, *at, ((const float *)addend)[i]);
    } else if (call->type == ncclBfloat16) {
      uint16_t *at = (uint16_t *)total + i;
      *at = ap_float_to_bf16(combine_floats(call->op, ap_bf16_to_float(*at),
                                            ap_bf16_to_float(((const uint16_t *)addend)[i])));
    } else if (call->type == ncclInt64) {
      int64_t *at = (int64_t *)total + i;
      *at = combine_integers(call->op, *at, ((const int64_t *)addend)[i]);
    } else {
      uint8_t *at = (uint8_t *)total + i;
      *at = (uint8_t)combine_integers(call->op, *at, ((const uint8_t *)addend)[i]);
    }
  }
}

/* From the last rank down, since nothing may count on NCCL adding in rank order. */
static void reduce(const reduction *r, int members) {
  const fake_signature *call = &r->call.signature;
  size_t share = share_of(call), last = (size_t)members - 1;
  memcpy(r->call.target, r->addends + last * share, share);
  while (last-- > 0)
    combine(call, r->call.target, r->addends + last * share);
}

static CUresult run_operation(fake_work *work) {
  operation *job = (operation *)work;
  fake_comm *comm = job->comm;
  fake_member *self = &comm->segment->members[comm->rank];
  if (job->fails && comm->error == ncclSuccess)
    comm->error = fake_nccl_refuse(ncclRemoteError, "a failure was injected");
  while (!comm->is_aborted) {
    /* After an error the operation stays in its stream until it is aborted. */
    unsigned heard = self->doorbell;
    int num_done = 0;
    for (int i = 0; i < job->num_messages && !job->hangs && comm->error == ncclSuccess; i++) {
      if (!job->messages[i].is_done)
        advance(comm, &job->messages[i]);
      num_done += job->messages[i].is_done;
    }
    if (num_done == job->num_messages) {
      for (int i = 0; i < job->num_reductions; i++)
        reduce(&job->reductions[i], comm->size);
      break;
    }
    if (!await_ring(self, heard))
      return CUDA_ERROR_NOT_READY;
  }
  comm->num_unfinished--;
  return CUDA_SUCCESS;
}

static void add_message(operation *job, fake_call call, size_t bytes) {
  job->messages[job->num_messages++] =
      (message){.call = call, .bytes = bytes, .turn = lane_of(job->comm, &call)->num_issued++};
}

/* A member sends to itself too, which spares every kind a special case. */
static void add_collective(operation *job, const fake_call *call, char *addends) {
  const fake_signature *signature = &call->signature;
  fake_call_kind kind = signature->kind;
  size_t share = share_of(signature);
  bool scatters = kind == FAKE_REDUCE_SCATTER || kind == FAKE_ALL_TO_ALL;
  char *arrivals = reduces(kind) ? addends : call->target;
  if (reduces(kind))
    job->reductions[job->num_reductions++] = (reduction){*call, addends};
  for (int peer = 0; peer < job->comm->size; peer++) {
    size_t offset = (size_t)peer * share;
    const char *source = call->source ? call->source + (scatters ? offset : 0) : "";
    add_message(job, (fake_call){*signature, peer, source, NULL}, call->source ? share : 0);
    if (kind == FAKE_BROADCAST)
      add_message(job, (fake_call){*signature, peer, NULL, arrivals},
                  peer == signature->root ? share : 0);
    else
      add_message(job, (fake_call){*signature, peer, NULL, arrivals + offset}, share);
  }
}

/* FAKE_NCCL_HANG_AT and FAKE_NCCL_ERROR_AT count the operations of one GPU from 1. */
static void inject_faults(operation *job) {
  static atomic_long num_operations;
  if (fake_gpu_of(job->comm->context) != fake_setting("FAKE_NCCL_FAULTY_GPU", 0))
    return;
  long number = ++num_operations;
  job->hangs = number == fake_setting("FAKE_NCCL_HANG_AT", 0);
  job->fails = number == fake_setting("FAKE_NCCL_ERROR_AT", 0);
}

/* In whole words, so that the next call's addends are aligned. */
static size_t addend_bytes_of(const fake_comm *comm, const fake_signature *call) {
  return reduces(call->kind) ? ((size_t)comm->size * share_of(call) + 7) / 8 * 8 : 0;
}

fake_work *fake_operation_of(fake_comm *comm, const fake_call *calls, int num_calls) {
  fake_call_kind kind = calls->signature.kind;
  size_t num_messages = (size_t)num_calls * (size_t)(kind == FAKE_MESSAGE ? 1 : 2 * comm->size);
  size_t bytes = sizeof(operation) + num_messages * sizeof(message);
  for (int i = 0; i < num_calls; i++)
    bytes += sizeof(reduction) + addend_bytes_of(comm, &calls[i].signature);
  operation *job = fake_allocate(bytes);
  job->work = (fake_work){.run = run_operation, .needs_peers = true};
  job->comm = comm;
  job->reductions = (void *)&job->messages[num_messages];
  char *addends = (char *)&job->reductions[num_calls];
  for (int i = 0; i < num_calls; i++) {
    if (kind == FAKE_MESSAGE)
      add_message(job, calls[i], share_of(&calls[i].signature));
    else
      add_collective(job, &calls[i], addends);
    addends += addend_bytes_of(comm, &calls[i].signature);
  }
  inject_faults(job);
  return &job->work;
}
