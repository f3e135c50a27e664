/* Open MPI's library: loading it, starting it, and ending it with the process.
 *
 * MPI starts once a process and cannot restart, so it outlives every session. If the embedder has
 * started it, the embedder ends it too. */
#ifndef AP_RUNTIME_TRANSPORT_MPI_LIBRARY_H
#define AP_RUNTIME_TRANSPORT_MPI_LIBRARY_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

#define AP_MPI_FUNCTIONS(X)                                                                        \
  X(MPI_Cancel)                                                                                    \
  X(MPI_Comm_free)                                                                                 \
  X(MPI_Comm_idup)                                                                                 \
  X(MPI_Comm_rank)                                                                                 \
  X(MPI_Comm_set_errhandler)                                                                       \
  X(MPI_Comm_size)                                                                                 \
  X(MPI_Comm_split)                                                                                \
  X(MPI_Error_string)                                                                              \
  X(MPI_Finalize)                                                                                  \
  X(MPI_Finalized)                                                                                 \
  X(MPI_Iallgather)                                                                                \
  X(MPI_Iallreduce)                                                                                \
  X(MPI_Ialltoall)                                                                                 \
  X(MPI_Ialltoallv)                                                                                \
  X(MPI_Ibarrier)                                                                                  \
  X(MPI_Ibcast)                                                                                    \
  X(MPI_Init_thread)                                                                               \
  X(MPI_Initialized)                                                                               \
  X(MPI_Irecv)                                                                                     \
  X(MPI_Isend)                                                                                     \
  X(MPI_Query_thread)                                                                              \
  X(MPI_Request_free)                                                                              \
  X(MPI_Test)                                                                                      \
  X(MPI_Type_commit)                                                                               \
  X(MPI_Type_contiguous)                                                                           \
  X(MPI_Type_create_resized)                                                                       \
  X(MPI_Type_free)                                                                                 \
  X(MPI_Wait)

/* The header's names for these, such as MPI_COMM_WORLD, would need the library at link time. */
#define AP_MPI_HANDLES(X)                                                                          \
  X(MPI_Comm, comm_world)                                                                          \
  X(MPI_Datatype, byte)                                                                            \
  X(MPI_Datatype, int64_t)                                                                         \
  X(MPI_Datatype, uint8_t)                                                                         \
  X(MPI_Errhandler, errors_return)                                                                 \
  X(MPI_Op, op_band)                                                                               \
  X(MPI_Op, op_bor)                                                                                \
  X(MPI_Op, op_max)                                                                                \
  X(MPI_Op, op_min)                                                                                \
  X(MPI_Op, op_sum)

typedef struct ap_mpi {
#define AP_MPI_FUNCTION(name) __typeof__(name) *(name);
#define AP_MPI_HANDLE(type, name) type mpi_##name;
  AP_MPI_FUNCTIONS(AP_MPI_FUNCTION)
  AP_MPI_HANDLES(AP_MPI_HANDLE)
#undef AP_MPI_FUNCTION
#undef AP_MPI_HANDLE
} ap_mpi;

/* Loads the library and, unless it runs already, starts it, which waits for the other processes. */
AP_NODISCARD ap_status ap_mpi_start(double timeout_seconds, ap_error *err, ap_mpi *out_mpi);
/* Whether MPI runs in this process and can be called. Loads and starts nothing. */
bool ap_mpi_find_running(ap_mpi *out_mpi);

AP_NODISCARD ap_status ap_mpi_check(const ap_mpi *mpi, int result, ap_error *err);

/* Gives a timeout to a call that has no non-blocking form, by making it on another thread, on a
 * copy of `size` bytes of arguments that is copied back. MPI is lost to a process whose call does
 * not return. Where MPI allows no other thread, the call is made here and has no timeout. */
typedef int ap_mpi_blocking_call(const ap_mpi *mpi, void *arguments);
AP_NODISCARD ap_status ap_mpi_call_within(const ap_mpi *mpi, ap_mpi_blocking_call *call,
                                          void *arguments, size_t size, double timeout_seconds,
                                          ap_error *err);

/* After a rank has stopped answering: the process will not wait long for it when it exits. */
void ap_mpi_note_silent_rank(void);

#endif
