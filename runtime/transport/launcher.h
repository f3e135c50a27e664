/* Whether a launcher started this process as one rank, and what such processes must tell each other
 * while they have no transport. */
#ifndef AP_RUNTIME_TRANSPORT_LAUNCHER_H
#define AP_RUNTIME_TRANSPORT_LAUNCHER_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "autopar/transport.h"
#include "base/error.h"
#include "base/hash.h"
#include "runtime/plan/plan.h"

typedef struct ap_launcher {
  const char *name; /* for messages; NULL if there is no launcher, and then the rest is zero */
  int64_t rank, world_size;
  int64_t local_rank, local_size; /* among the processes that see this one's GPUs */
  bool is_mpirun, is_torchrun;
  const ap_transport *transport; /* a framework's, or NULL */
  char rendezvous[PATH_MAX];     /* a file that all ranks can reach; empty to use MPI */
} ap_launcher;

/* Reads the variables of Open MPI's mpirun, of MPICH's, of srun, of torchrun, or our own. */
AP_NODISCARD ap_status ap_launcher_detect(ap_error *err, ap_launcher *out_launcher);

/* Checks and borrows the table. */
AP_NODISCARD ap_status ap_launcher_from(const ap_transport *transport, ap_target target,
                                        ap_error *err, ap_launcher *out_launcher);

/* Gives every rank the `size` bytes of rank 0. */
AP_NODISCARD ap_status ap_launcher_share(const ap_launcher *launcher, void *bytes, int size,
                                         double timeout_seconds, ap_error *err);
/* After a share that succeeded, once all ranks have the bytes or the run has failed. */
void ap_launcher_end_share(const ap_launcher *launcher);

/* In place of opening a transport, for a process that has failed before it could: ends the others'
 * wait for it, with the reason. Does nothing unless the launcher is an mpirun. */
void ap_launcher_withdraw(const ap_launcher *launcher, const ap_error *reason);

/* What all processes of a run must have in common. */
typedef struct ap_terms {
  ap_digest plan;
  int64_t seed;
} ap_terms;

/* Holds the terms of `rank` to those of rank 0. */
AP_NODISCARD ap_status ap_terms_check(const ap_terms *first, const ap_terms *other, int64_t rank,
                                      ap_error *err);

/* What a CPU process tells the others when they first meet. */
typedef struct ap_roll_entry {
  ap_terms terms;
  uint64_t machine, affinity;
  int64_t process;
} ap_roll_entry;

/* The processes, this one included, that share its machine, and those of them on the same cores. */
typedef struct ap_neighbours {
  int64_t on_machine, on_cores;
} ap_neighbours;

ap_roll_entry ap_own_roll_entry(ap_terms terms);
/* Refuses unless all terms agree. */
AP_NODISCARD ap_status ap_read_roll(const ap_roll_entry *all, int64_t count, int64_t rank,
                                    ap_error *err, ap_neighbours *out_neighbours);

#endif
