/* A private copy of MPI's world, and waiting on it.
 *
 * Every call is non-blocking, so that a wait can end in four ways: it completes, its time runs
 * out, the notice of a rank that has failed arrives, or a process of this machine is gone. */
#ifndef AP_RUNTIME_TRANSPORT_MPI_WORLD_H
#define AP_RUNTIME_TRANSPORT_MPI_WORLD_H

#include <sys/types.h>

#include "runtime/transport/mpi/library.h"
#include "runtime/transport/transport.h"

enum { AP_MPI_MESSAGE_TAG, AP_MPI_NOTICE_TAG };

typedef struct ap_mpi_neighbour {
  int rank;
  pid_t process;
} ap_mpi_neighbour;

typedef struct ap_mpi_world {
  ap_mpi mpi;
  ap_arena arena;
  MPI_Comm comm;
  int rank, size;
  double timeout_seconds;
  ap_wait_board *board; /* may be NULL */
  bool has_own_core;
  AP_VEC(ap_mpi_neighbour) neighbours;
  ap_wait_place place; /* of the calls in flight */

  MPI_Request listener; /* for a notice; NULL when there is none */
  ap_error heard, told;
  bool has_failed;    /* so it takes no more calls */
  bool all_were_told; /* by this rank or by another */
  /* Calls were left in flight. MPI cannot cancel them, so their memory must never be freed. */
  bool is_stranded;
} ap_mpi_world;

/* Starts MPI if need be, and waits for all ranks. On success the caller ends with
 * ap_mpi_world_close(), which waits for no one. */
AP_NODISCARD ap_status ap_mpi_world_open(double timeout_seconds, ap_error *err,
                                         ap_mpi_world **out_world);
void ap_mpi_world_close(ap_mpi_world *world);

/* Names the calls that follow, for messages, or refuses them after a failure. */
AP_NODISCARD ap_status ap_mpi_world_enter(ap_mpi_world *world, ap_wait_place place, ap_error *err);
/* After they have all ended. */
void ap_mpi_world_leave(ap_mpi_world *world);
/* Both fail the world if the call does. */
AP_NODISCARD ap_status ap_mpi_world_check(ap_mpi_world *world, int result, ap_error *err);
AP_NODISCARD ap_status ap_mpi_world_wait(ap_mpi_world *world, MPI_Request *request, ap_error *err);

/* Ends the other ranks' waits, with the reason. */
void ap_mpi_world_abort(ap_mpi_world *world, const ap_error *reason);

#endif
