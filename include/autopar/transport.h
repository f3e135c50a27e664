/* How a framework lends its processes, and its way of moving bytes between them, to a session. */
#ifndef AUTOPAR_TRANSPORT_H
#define AUTOPAR_TRANSPORT_H

#include "autopar/runtime.h"

AP_BEGIN_DECLS

/* Host memory that goes to another process, or comes from it. `bytes` is more than 0, and equal at
 * both ends. The transfers of a pair, in one direction, are matched in order. */
typedef struct ap_transfer {
  int64_t peer;
  bool is_send;
  void *data;
  int64_t bytes;
} ap_transfer;

/* A function that fails writes the cause into `err`. None waits longer than `timeout_seconds` for
 * any one thing. A session calls one at a time, from any thread. */
typedef struct ap_transport {
  const char *name; /* of the launcher, for messages */
  int64_t rank, world_size;
  int64_t local_rank, local_size; /* among the processes that see this one's GPUs */
  void *context;

  /* For CPU plans, whose collectives the session makes of it. Starts all the transfers, and waits
   * until all have ended. Afterwards, and also after a failure, it must not use their memory. */
  ap_status (*exchange)(void *context, int64_t count, const ap_transfer *transfers,
                        double timeout_seconds, ap_error *err);
  /* For CUDA plans, to which it brings NCCL's id. Overwrites `data` with that of rank 0. */
  ap_status (*share)(void *context, void *data, int64_t bytes, double timeout_seconds,
                     ap_error *err);
  /* May be NULL. This process's session has failed, so the others should stop waiting for it. */
  void (*abort)(void *context, const char *reason);
} ap_transport;

/* As ap_session_open() under a launcher, with `transport` in its place and in that of MPI. Copies
 * the table; its `name` and `context` must outlive the session. */
AP_NODISCARD ap_status ap_session_open_on(const ap_plan *plan, const ap_session_config *config,
                                          const ap_transport *transport, ap_error *err,
                                          ap_session **out_session);

AP_END_DECLS

#endif
