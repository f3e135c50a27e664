/* The one rank of an MPI process: its groups, and the calls that it has in flight. */
#ifndef AP_RUNTIME_TRANSPORT_MPI_ENDPOINT_H
#define AP_RUNTIME_TRANSPORT_MPI_ENDPOINT_H

#include "runtime/transport/mpi/world.h"

typedef struct ap_mpi_group {
  MPI_Comm comm;       /* NULL where the rank is not in the grouping's mesh */
  int size, own;       /* the members, and the rank's place among them */
  int *others, *slots; /* by member: 1 for all but the rank itself; and 0, 1, 2, ... */
} ap_mpi_group;

typedef struct ap_mpi_call {
  MPI_Request request;
  const ap_message *message; /* NULL for a collective */
} ap_mpi_call;

/* Lives in the world's arena. */
typedef struct ap_mpi_endpoint {
  ap_endpoint base;
  ap_mpi_world *world;
  const ap_fabric_config *config;
  AP_VEC(ap_mpi_group) groups; /* by grouping */
  int64_t piece_bytes;         /* the most that one call moves between two ranks */
  char *staging;               /* where other members' addends arrive */
  int64_t staging_bytes;
  const void **addends; /* room for one pointer a rank */
  AP_VEC(ap_mpi_call) in_flight;
} ap_mpi_endpoint;

AP_NODISCARD ap_status ap_mpi_join_groups(ap_endpoint *base, ap_error *err);

extern const ap_endpoint_table ap_mpi_endpoint_table;

#endif
