/* The part of MPI that we call, declared so that one build fits both Open MPI and MPICH.
 *
 * Their headers disagree in two ways. A handle is a pointer in Open MPI and an int in MPICH, and
 * some constants differ. Here a handle is a pointer, whose low half MPICH reads and writes; so one
 * that MPI fills in must start as NULL if it is compared with NULL later. The constants that differ
 * are fields of ap_mpi. */
#ifndef AP_RUNTIME_TRANSPORT_MPI_ABI_H
#define AP_RUNTIME_TRANSPORT_MPI_ABI_H

#include <stddef.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the MPI transport needs a little-endian machine; configure with -Dmpi=disabled"
#endif

typedef struct ap_mpi_comm *MPI_Comm;
typedef struct ap_mpi_datatype *MPI_Datatype;
typedef struct ap_mpi_errhandler *MPI_Errhandler;
typedef struct ap_mpi_op *MPI_Op;
typedef struct ap_mpi_request *MPI_Request;

enum {
  MPI_SUCCESS = 0,
  MPI_THREAD_SINGLE = 0,
  MPI_THREAD_SERIALIZED = 2,
  MPI_UNDEFINED = -32766,
  /* MPICH's, which are the larger. */
  MPI_MAX_ERROR_STRING = 512,
  MPI_MAX_LIBRARY_VERSION_STRING = 8192,
};

#define AP_MPI_FUNCTIONS(X)                                                                        \
  X(MPI_Cancel, MPI_Request *)                                                                     \
  X(MPI_Comm_free, MPI_Comm *)                                                                     \
  X(MPI_Comm_idup, MPI_Comm, MPI_Comm *, MPI_Request *)                                            \
  X(MPI_Comm_rank, MPI_Comm, int *)                                                                \
  X(MPI_Comm_set_errhandler, MPI_Comm, MPI_Errhandler)                                             \
  X(MPI_Comm_size, MPI_Comm, int *)                                                                \
  X(MPI_Comm_split, MPI_Comm, int, int, MPI_Comm *)                                                \
  X(MPI_Error_string, int, char *, int *)                                                          \
  X(MPI_Finalize, void)                                                                            \
  X(MPI_Finalized, int *)                                                                          \
  X(MPI_Get_library_version, char *, int *)                                                        \
  X(MPI_Iallgather, const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm,          \
    MPI_Request *)                                                                                 \
  X(MPI_Iallreduce, const void *, void *, int, MPI_Datatype, MPI_Op, MPI_Comm, MPI_Request *)      \
  X(MPI_Ialltoall, const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm,           \
    MPI_Request *)                                                                                 \
  X(MPI_Ialltoallv, const void *, const int *, const int *, MPI_Datatype, void *, const int *,     \
    const int *, MPI_Datatype, MPI_Comm, MPI_Request *)                                            \
  X(MPI_Ibarrier, MPI_Comm, MPI_Request *)                                                         \
  X(MPI_Ibcast, void *, int, MPI_Datatype, int, MPI_Comm, MPI_Request *)                           \
  X(MPI_Init_thread, int *, char ***, int, int *)                                                  \
  X(MPI_Initialized, int *)                                                                        \
  X(MPI_Irecv, void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *)                       \
  X(MPI_Isend, const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *)                 \
  X(MPI_Query_thread, int *)                                                                       \
  X(MPI_Request_free, MPI_Request *)                                                               \
  X(MPI_Test, MPI_Request *, int *, void *)                                                        \
  X(MPI_Type_commit, MPI_Datatype *)                                                               \
  X(MPI_Type_contiguous, int, MPI_Datatype, MPI_Datatype *)                                        \
  X(MPI_Type_create_resized, MPI_Datatype, ptrdiff_t, ptrdiff_t, MPI_Datatype *)                   \
  X(MPI_Type_free, MPI_Datatype *)                                                                 \
  X(MPI_Wait, MPI_Request *, void *)

/* Open MPI's is the address of the symbol ompi_mpi_NAME. MPICH's is the number. */
#define AP_MPI_HANDLES(X)                                                                          \
  X(MPI_Comm, comm_world, 0x44000000)                                                              \
  X(MPI_Datatype, byte, 0x4c00010d)                                                                \
  X(MPI_Datatype, int64_t, 0x4c00083a)                                                             \
  X(MPI_Datatype, uint8_t, 0x4c00013b)                                                             \
  X(MPI_Errhandler, errors_return, 0x54000001)                                                     \
  X(MPI_Op, op_band, 0x58000006)                                                                   \
  X(MPI_Op, op_bor, 0x58000008)                                                                    \
  X(MPI_Op, op_max, 0x58000001)                                                                    \
  X(MPI_Op, op_min, 0x58000002)                                                                    \
  X(MPI_Op, op_sum, 0x58000003)

/* With Open MPI's value, and then MPICH's. */
#define AP_MPI_CONSTANTS(X)                                                                        \
  X(int, any_source, -1, -2)                                                                       \
  X(int, err_no_mem, 39, 34)                                                                       \
  X(void *, in_place, 1, -1)                                                                       \
  X(void *, status_ignore, 0, 1)

typedef struct ap_mpi {
#define AP_MPI_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
#define AP_MPI_VALUE(type, name, ...) type mpi_##name;
  AP_MPI_FUNCTIONS(AP_MPI_FUNCTION)
  AP_MPI_HANDLES(AP_MPI_VALUE)
  AP_MPI_CONSTANTS(AP_MPI_VALUE)
#undef AP_MPI_FUNCTION
#undef AP_MPI_VALUE
} ap_mpi;

#endif
