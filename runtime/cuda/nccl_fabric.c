/* Opens the NCCL transport, and settles which communicators there are. Every process derives the
 * same answer from the groupings, so all ranks make the same calls in the same order. */
#include "runtime/cuda/nccl_fabric.h"

#include <stdlib.h>

#include "base/map.h"

/* Maps a list of members to the first communicator that has them. */
typedef struct known_groups {
  ap_arena scratch;
  ap_map first;
  int64_t *members; /* room for the world */
} known_groups;

static ap_status find_or_add(known_groups *known, int64_t size, int32_t communicator, ap_error *err,
                             int32_t *out_communicator) {
  bool added;
  int32_t *first = ap_map_insert(&known->first, &known->scratch, known->members,
                                 (size_t)size * sizeof *known->members, sizeof *first, &added);
  if (!first)
    return ap_out_of_memory(err);
  if (added)
    *first = communicator;
  *out_communicator = *first;
  return AP_OK;
}

static ap_status assign_groups(ap_nccl_fabric *fabric, int32_t index, known_groups *known,
                               ap_error *err) {
  ap_nccl_grouping *grouping = &fabric->groupings[index];
  const ap_mesh *mesh = grouping->grouping.mesh;
  ap_axes axes = grouping->grouping.axes;
  if (mesh->highest_rank >= fabric->world_size)
    return ap_fail(err, AP_INVALID, "a mesh names a rank outside the world");
  grouping->size = ap_mesh_parts(mesh, axes);
  if (grouping->size == 1)
    return AP_OK;
  AP_TRY_NEW(&fabric->arena, grouping->communicator, mesh->size, err);
  for (int64_t first = 0; first < mesh->size; first++) {
    if (ap_mesh_index(mesh, first, axes) != 0)
      continue;
    for (int64_t i = 0; i < grouping->size; i++)
      known->members[i] = ap_mesh_rank(mesh, ap_mesh_move(mesh, first, axes, i));
    int32_t communicator;
    AP_TRY(find_or_add(known, grouping->size, index + 1, err, &communicator));
    grouping->splits |= communicator == index + 1;
    for (int64_t i = 0; i < grouping->size; i++)
      grouping->communicator[ap_mesh_move(mesh, first, axes, i)] = communicator;
  }
  return AP_OK;
}

static ap_status assign_communicators(ap_nccl_fabric *fabric, const ap_grouping *groupings,
                                      known_groups *known, ap_error *err) {
  AP_TRY_NEW(&known->scratch, known->members, fabric->world_size, err);
  for (int64_t rank = 0; rank < fabric->world_size; rank++)
    known->members[rank] = rank;
  int32_t world;
  AP_TRY(find_or_add(known, fabric->world_size, AP_WORLD_COMMUNICATOR, err, &world));
  AP_TRY_NEW(&fabric->arena, fabric->groupings, fabric->num_groupings, err);
  for (int32_t i = 0; i < fabric->num_groupings; i++) {
    fabric->groupings[i].grouping = groupings[i];
    AP_TRY(assign_groups(fabric, i, known, err));
  }
  return AP_OK;
}

/* The earlier groupings get the communicators that they had. */
static ap_status extend(ap_fabric *base, int64_t num_groupings, const ap_grouping *groupings,
                        ap_error *err) {
  ap_nccl_fabric *fabric = (ap_nccl_fabric *)base;
  known_groups known = {0};
  fabric->num_groupings = num_groupings;
  ap_status status = assign_communicators(fabric, groupings, &known, err);
  ap_arena_release(&known.scratch);
  return status;
}

static ap_status share_id(ap_nccl_fabric *fabric, const ap_fabric_config *config, ap_error *err) {
  struct {
    ap_terms terms;
    ncclUniqueId id;
  } first = {config->terms, fabric->id};
  AP_TRY(
      ap_launcher_share(config->launcher, &first, (int)sizeof first, fabric->timeout_seconds, err));
  fabric->launcher = config->launcher;
  fabric->id = first.id;
  return ap_terms_check(&first.terms, &config->terms, config->launcher->rank, err);
}

static ap_status start_nccl(ap_nccl_fabric *fabric, const ap_fabric_config *config, ap_error *err) {
  const ap_nccl *nccl = &fabric->nccl;
  const ap_launcher *launcher = config->launcher;
  AP_TRY(ap_nccl_load(err, &fabric->nccl));
  ncclResult_t result =
      !launcher || launcher->rank == 0 ? nccl->ncclGetUniqueId(&fabric->id) : ncclSuccess;
  if (result != ncclSuccess)
    return ap_fail(err, AP_UNAVAILABLE, "NCCL did not start: %s: %s",
                   nccl->ncclGetErrorString(result), nccl->ncclGetLastError(NULL));
  return launcher ? share_id(fabric, config, err) : AP_OK;
}

static void close_fabric(ap_fabric *base) {
  ap_nccl_fabric *fabric = (ap_nccl_fabric *)base;
  if (fabric->launcher)
    ap_launcher_end_share(fabric->launcher);
  ap_arena_release(&fabric->arena);
  free(fabric);
}

/* NCCL must not be entered during another call, so each rank aborts its own communicators. */
static void abort_fabric(ap_fabric *base, const ap_error *reason) {
  (void)reason;
  atomic_store(&((ap_nccl_fabric *)base)->aborted, true);
}

ap_status ap_nccl_fabric_open(const ap_fabric_config *config, ap_error *err,
                              ap_fabric **out_fabric) {
  static const ap_fabric_table table = {
      .close = close_fabric, .connect = ap_nccl_connect, .extend = extend, .abort = abort_fabric};
  *out_fabric = NULL;
  ap_nccl_fabric *fabric = malloc(sizeof *fabric);
  if (!fabric)
    return ap_out_of_memory(err);
  *fabric = (ap_nccl_fabric){.base = {&table},
                             .world_size = config->world_size,
                             .timeout_seconds = config->timeout_seconds};
  ap_status status = extend(&fabric->base, config->num_groupings, config->groupings, err);
  if (status == AP_OK && config->world_size > 1)
    status = start_nccl(fabric, config, err);
  if (status != AP_OK) {
    close_fabric(&fabric->base);
    return status;
  }
  *out_fabric = &fabric->base;
  return AP_OK;
}
