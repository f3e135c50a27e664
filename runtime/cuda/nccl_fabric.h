/* What the two halves of the NCCL transport share. */
#ifndef AP_RUNTIME_CUDA_NCCL_FABRIC_H
#define AP_RUNTIME_CUDA_NCCL_FABRIC_H

#include <stdatomic.h>

#include "runtime/cuda/libraries.h"
#include "runtime/transport/transport.h"

/* Communicators are numbered by where they are made: the world's is 0, and the split for grouping
 * g makes number g + 1. */
enum { AP_WORLD_COMMUNICATOR = 0 };

typedef struct ap_nccl_grouping {
  ap_grouping grouping;
  int64_t size;          /* of each group */
  bool splits;           /* some group is new: no earlier communicator has its members in order */
  int32_t *communicator; /* by position in the mesh; NULL for groups of one, which need none */
} ap_nccl_grouping;

/* Only `aborted` changes while ranks use it. */
typedef struct ap_nccl_fabric {
  ap_fabric base;
  ap_arena arena;
  ap_nccl nccl; /* not loaded for a world of one */
  ncclUniqueId id;
  const ap_launcher *launcher; /* through which the id was shared, if it was */
  int64_t world_size;
  double timeout_seconds;
  int64_t num_groupings;
  ap_nccl_grouping *groupings;
  atomic_bool aborted;
} ap_nccl_fabric;

AP_NODISCARD ap_status ap_nccl_connect(ap_fabric *fabric, int64_t rank, ap_device *device,
                                       ap_error *err, ap_endpoint **out_endpoint);

#endif
