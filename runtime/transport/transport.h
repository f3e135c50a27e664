/* How ranks move dense runs of device memory: a small table of functions for each transport.
 *
 * A fabric is opened once a process. An endpoint belongs to one rank, and only that rank's thread
 * calls it. Counts are elements, equal on all members, and more than 0. */
#ifndef AP_RUNTIME_TRANSPORT_TRANSPORT_H
#define AP_RUNTIME_TRANSPORT_TRANSPORT_H

#include "runtime/device/device.h"
#include "runtime/transport/launcher.h"
#include "runtime/transport/waits.h"

/* The world cut into groups: those of `mesh` across `axes`, as in ap_step. */
typedef struct ap_grouping {
  const ap_mesh *mesh;
  ap_axes axes;
} ap_grouping;

/* A named collective. `count` is the whole buffer for an all-reduce and a broadcast, and one
 * member's share for the others. Only an all-reduce may have source == target. Reductions give the
 * same bits on every member and in every run. */
typedef struct ap_collective {
  ap_step_kind kind;
  int64_t grouping; /* an index into the fabric's groupings */
  ap_dtype dtype;
  ap_reduction reduction;
  int64_t count;
  int64_t root;       /* of a broadcast, whose target is filled too */
  const void *source; /* NULL on the other members of a broadcast */
  void *target;
} ap_collective;

/* Between two different ranks. The messages of a pair, in one direction, are matched in order. Both
 * ends spread them over their exchanges alike. */
typedef struct ap_message {
  int64_t peer;
  bool is_send;
  void *data;
  int64_t bytes;
} ap_message;

typedef struct ap_endpoint ap_endpoint;

typedef struct ap_endpoint_table {
  /* False if a failed call may still use the device's memory, which must then stay open. */
  bool (*close)(ap_endpoint *endpoint);
  /* One or more segments, which move together. They share a kind, a grouping, a dtype and a
   * reduction, and none writes what another uses. All members pass the same counts. */
  ap_status (*collective)(ap_endpoint *endpoint, ap_stream stream, int64_t num_segments,
                          const ap_collective *segments, ap_error *err);
  /* All the messages progress together, so their order cannot deadlock. */
  ap_status (*exchange)(ap_endpoint *endpoint, ap_stream stream, int64_t num_messages,
                        const ap_message *messages, ap_error *err);
  /* Makes the groups that the fabric's `extend` has added. All ranks call it at once. */
  ap_status (*join_groups)(ap_endpoint *endpoint, ap_error *err);
  /* Sleeps until the device's streams are drained, a rank fails, or the timeout passes. */
  ap_status (*drain)(ap_endpoint *endpoint, ap_error *err);
} ap_endpoint_table;

struct ap_endpoint {
  const ap_endpoint_table *table;
};

typedef struct ap_fabric ap_fabric;

typedef struct ap_fabric_table {
  void (*close)(ap_fabric *fabric);
  /* Called on the rank's thread, by every rank of the world at once, idle ones included. */
  ap_status (*connect)(ap_fabric *fabric, int64_t rank, ap_device *device, ap_error *err,
                       ap_endpoint **out_endpoint);
  /* Between calls, and before any endpoint's `join_groups`. The list starts with the groupings
   * that the fabric has, and is borrowed. */
  ap_status (*extend)(ap_fabric *fabric, int64_t num_groupings, const ap_grouping *groupings,
                      ap_error *err);
  /* From any thread, after a rank has failed: makes every call that waits fail soon. */
  void (*abort)(ap_fabric *fabric, const ap_error *reason);

  /* Only for CPU processes: a barrier that needs no endpoint. Messages call it `occasion`. */
  ap_status (*meet)(ap_fabric *fabric, const char *occasion, ap_error *err);
} ap_fabric_table;

struct ap_fabric {
  const ap_fabric_table *table;
};

typedef struct ap_fabric_config {
  int64_t world_size;
  int64_t num_groupings;
  const ap_grouping *groupings; /* distinct, in the same order everywhere; borrowed */
  double timeout_seconds;       /* for any one wait */
  const ap_launcher *launcher;  /* NULL where the ranks are threads; borrowed */
  /* The rest matters only under a launcher, and may be zero. */
  ap_terms terms;
  ap_wait_board *board; /* borrowed */
  int64_t piece_bytes;  /* the most that one call of MPI moves: a multiple of 8 that fits an int */
} ap_fabric_config;

AP_NODISCARD ap_status ap_thread_fabric_open(const ap_fabric_config *config, ap_error *err,
                                             ap_fabric **out_fabric);
/* For CUDA devices. An endpoint is closed before its device, which has a module loaded. */
AP_NODISCARD ap_status ap_nccl_fabric_open(const ap_fabric_config *config, ap_error *err,
                                           ap_fabric **out_fabric);

/* For CPU devices, one a process. Waits for all processes, and refuses unless their terms agree.
 * Every call, abort() too, is made on the opening thread. */
AP_NODISCARD ap_status ap_mpi_fabric_open(const ap_fabric_config *config, ap_error *err,
                                          ap_neighbours *out_neighbours, ap_fabric **out_fabric);
/* The same, over the launcher's `transport`. */
AP_NODISCARD ap_status ap_lent_fabric_open(const ap_fabric_config *config, ap_error *err,
                                           ap_neighbours *out_neighbours, ap_fabric **out_fabric);

/* For launcher.c, which describes the first two. */
AP_NODISCARD ap_status ap_mpi_share(void *bytes, int size, double timeout_seconds, ap_error *err);
void ap_mpi_withdraw(const ap_error *reason, double timeout_seconds);
bool ap_mpi_is_running(void);
/* Rank 0 sends its words. Any other rank says whether they are its own, if they come at once. */
bool ap_mpi_compare_last_words(const ap_error *words);

#endif
