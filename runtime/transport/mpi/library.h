/* MPI's library: loading it, starting it, and ending it with the process.
 *
 * MPI starts once a process and cannot restart, so it outlives every session. If the embedder has
 * started it, the embedder ends it too. */
#ifndef AP_RUNTIME_TRANSPORT_MPI_LIBRARY_H
#define AP_RUNTIME_TRANSPORT_MPI_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"
#include "runtime/transport/mpi/abi.h"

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
