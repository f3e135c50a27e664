/* Opens the MPI transport: a roll call of the processes, then a communicator for each grouping. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/host/machine.h"
#include "runtime/transport/mpi/endpoint.h"

enum {
  DEFAULT_PIECE_BYTES = 16 << 20,
  /* Small enough that addends are reduced from the cache, unless that makes messages too small. */
  STAGING_BYTES = 2 << 20,
  LEAST_SLOT_BYTES = 32 << 10,
};

typedef struct mpi_fabric {
  ap_fabric base;
  ap_fabric_config config;
  ap_mpi_world *world;
  ap_mpi_endpoint *endpoint;
} mpi_fabric;

static ap_status call_roll(mpi_fabric *fabric, ap_error *err, ap_neighbours *out_neighbours) {
  ap_mpi_world *world = fabric->world;
  const ap_mpi *mpi = &world->mpi;
  ap_roll_entry *all;
  AP_TRY_NEW(&world->arena, all, world->size, err);
  ap_roll_entry own = all[world->rank] = ap_own_roll_entry(fabric->config.terms);
  MPI_Request request;
  AP_TRY(ap_mpi_world_check(world,
                            mpi->MPI_Iallgather(mpi->mpi_in_place, 0, mpi->mpi_byte, all,
                                                sizeof own, mpi->mpi_byte, world->comm, &request),
                            err));
  AP_TRY(ap_mpi_world_wait(world, &request, err));
  AP_TRY(ap_read_roll(all, world->size, world->rank, err, out_neighbours));
  for (int rank = 0; rank < world->size; rank++)
    if (all[rank].machine == own.machine)
      AP_TRY_PUSH(&world->arena, &world->neighbours, err,
                  (ap_mpi_neighbour){rank, (pid_t)all[rank].process});
  world->has_own_core = out_neighbours->on_cores <= ap_machine_cores();
  return AP_OK;
}

static ap_status meet(ap_mpi_world *world, const char *occasion, ap_error *err) {
  MPI_Request request;
  AP_TRY(ap_mpi_world_enter(world, (ap_wait_place){.call = occasion}, err));
  AP_TRY(ap_mpi_world_check(world, world->mpi.MPI_Ibarrier(world->comm, &request), err));
  AP_TRY(ap_mpi_world_wait(world, &request, err));
  ap_mpi_world_leave(world);
  return AP_OK;
}

static ap_status meet_all(ap_fabric *base, const char *occasion, ap_error *err) {
  return meet(((mpi_fabric *)base)->world, occasion, err);
}

typedef struct split {
  MPI_Comm parent, child;
  int color, key;
} split;

static int call_split(const ap_mpi *mpi, void *arguments) {
  split *s = arguments;
  return mpi->MPI_Comm_split(s->parent, s->color, s->key, &s->child);
}

/* Every rank of the world takes part. The first member of a group is its color. */
static ap_status make_group(ap_mpi_world *world, const ap_grouping *grouping, ap_error *err,
                            ap_mpi_group *group) {
  const ap_mesh *mesh = grouping->mesh;
  int64_t position = ap_mesh_position(mesh, world->rank);
  split s = {.parent = world->comm, .color = MPI_UNDEFINED};
  if (position >= 0) {
    s.color = (int)ap_mesh_move(mesh, position, grouping->axes, 0);
    s.key = (int)ap_mesh_index(mesh, position, grouping->axes);
  }
  if (ap_mpi_call_within(&world->mpi, call_split, &s, sizeof s, world->timeout_seconds, err) !=
      AP_OK) {
    ap_error_prefix(err, "making the groups of ranks");
    world->has_failed = world->is_stranded = true;
    return AP_FAILED;
  }
  if (position < 0)
    return AP_OK;
  *group = (ap_mpi_group){
      .comm = s.child, .size = (int)ap_mesh_parts(mesh, grouping->axes), .own = s.key};
  AP_TRY_NEW(&world->arena, group->others, group->size, err);
  AP_TRY_NEW(&world->arena, group->slots, group->size, err);
  for (int i = 0; i < group->size; i++) {
    group->others[i] = i != group->own;
    group->slots[i] = i;
  }
  return AP_OK;
}

ap_status ap_mpi_join_groups(ap_endpoint *base, ap_error *err) {
  ap_mpi_endpoint *self = (ap_mpi_endpoint *)base;
  /* A split hears no notice, so it starts only when all ranks have come this far. */
  AP_TRY(meet(self->world, "the wait for each rank's memory", err));
  for (int64_t i = self->groups.count; i < self->config->num_groupings; i++) {
    AP_TRY_PUSH(&self->world->arena, &self->groups, err, (ap_mpi_group){0});
    AP_TRY(make_group(self->world, &self->config->groupings[i], err, &self->groups.items[i]));
  }
  return AP_OK;
}

static ap_status extend(ap_fabric *base, int64_t num_groupings, const ap_grouping *groupings,
                        ap_error *err) {
  (void)err;
  ap_fabric_config *config = &((mpi_fabric *)base)->config;
  config->num_groupings = num_groupings;
  config->groupings = groupings;
  return AP_OK;
}

static ap_status connect_rank(ap_fabric *base, int64_t rank, ap_device *device, ap_error *err,
                              ap_endpoint **out_endpoint) {
  (void)rank, (void)device;
  mpi_fabric *fabric = (mpi_fabric *)base;
  ap_mpi_world *world = fabric->world;
  const ap_fabric_config *config = &fabric->config;
  *out_endpoint = NULL;
  ap_mpi_endpoint *self;
  AP_TRY_NEW(&world->arena, self, 1, err);
  *self = (ap_mpi_endpoint){
      .base = {&ap_mpi_endpoint_table},
      .world = world,
      .config = config,
      .piece_bytes = config->piece_bytes ? config->piece_bytes : DEFAULT_PIECE_BYTES,
      .staging_bytes = ap_max(STAGING_BYTES, (int64_t)world->size * LEAST_SLOT_BYTES)};
  AP_TRY_NEW(&world->arena, self->staging, self->staging_bytes, err);
  AP_TRY_NEW(&world->arena, self->addends, world->size, err);
  fabric->endpoint = self;
  AP_TRY(ap_mpi_join_groups(&self->base, err));
  *out_endpoint = &self->base;
  return AP_OK;
}

static void abort_fabric(ap_fabric *base, const ap_error *reason) {
  ap_mpi_world_abort(((mpi_fabric *)base)->world, reason);
}

static void close_fabric(ap_fabric *base) {
  mpi_fabric *fabric = (mpi_fabric *)base;
  ap_mpi mpi;
  if (fabric->endpoint && !fabric->world->has_failed && ap_mpi_find_running(&mpi))
    for (int64_t i = 0; i < fabric->endpoint->groups.count; i++)
      if (fabric->endpoint->groups.items[i].comm)
        mpi.MPI_Comm_free(&fabric->endpoint->groups.items[i].comm);
  if (fabric->world)
    ap_mpi_world_close(fabric->world);
  free(fabric);
}

static ap_status join(mpi_fabric *fabric, ap_error *err, ap_neighbours *out_neighbours) {
  const ap_launcher *launcher = fabric->config.launcher;
  AP_TRY(ap_mpi_world_open(fabric->config.timeout_seconds, err, &fabric->world));
  ap_mpi_world *world = fabric->world;
  world->board = fabric->config.board;
  if (world->size != launcher->world_size || world->rank != launcher->rank)
    return ap_fail(err, AP_UNAVAILABLE,
                   "%s started this process as rank %" PRId64 " of %" PRId64
                   ", but to MPI it is rank %d of %d",
                   launcher->name, launcher->rank, launcher->world_size, world->rank, world->size);
  return call_roll(fabric, err, out_neighbours);
}

ap_status ap_mpi_fabric_open(const ap_fabric_config *config, ap_error *err,
                             ap_neighbours *out_neighbours, ap_fabric **out_fabric) {
  static const ap_fabric_table table = {.close = close_fabric,
                                        .connect = connect_rank,
                                        .extend = extend,
                                        .abort = abort_fabric,
                                        .meet = meet_all};
  *out_fabric = NULL;
  mpi_fabric *fabric = malloc(sizeof *fabric);
  if (!fabric)
    return ap_out_of_memory(err);
  *fabric = (mpi_fabric){.base = {&table}, .config = *config};
  ap_status status = join(fabric, err, out_neighbours);
  if (status == AP_OK)
    *out_fabric = &fabric->base;
  else
    close_fabric(&fabric->base);
  return status;
}
