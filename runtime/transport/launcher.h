/* Whether a launcher started this process as one rank, and the one message that such processes
 * must share before they have a transport. */
#ifndef AP_RUNTIME_TRANSPORT_LAUNCHER_H
#define AP_RUNTIME_TRANSPORT_LAUNCHER_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct ap_launcher {
  const char *name; /* for messages; NULL if there is no launcher, and then the rest is zero */
  int64_t rank, world_size;
  int64_t local_rank, local_size; /* among the processes that see this one's devices */
  char rendezvous[PATH_MAX];      /* a file that all ranks can reach; empty to use Open MPI */
} ap_launcher;

/* Reads the variables of Open MPI's mpirun, of MPICH's, of srun, or our own. */
AP_NODISCARD ap_status ap_launcher_detect(ap_error *err, ap_launcher *out_launcher);

/* Gives every rank the `size` bytes of rank 0. Through Open MPI it works once a process. */
AP_NODISCARD ap_status ap_launcher_share(const ap_launcher *launcher, void *bytes, int size,
                                         double timeout_seconds, ap_error *err);
/* After a share that succeeded, once all ranks have the bytes or the run has failed. */
void ap_launcher_end_share(const ap_launcher *launcher);

#endif
