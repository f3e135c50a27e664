#include "base/mesh.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"

ap_axis_set ap_axes_set(ap_axes axes) {
  ap_axis_set set = 0;
  for (; axes; axes >>= 4)
    set |= 1U << (axes & 15) >> 1;
  return set;
}

ap_axes ap_axes_of(ap_axis_set set) {
  ap_axes axes = 0;
  for (int axis = AP_MAX_AXES - 1; axis >= 0; axis--)
    if (set >> axis & 1)
      axes = axes << 4 | ap_axes_one(axis);
  return axes;
}

ap_axes ap_axes_filter(ap_axes axes, ap_axis_set kept) {
  ap_axes filtered = 0;
  for (; axes; axes >>= 4)
    if (ap_axes_set(axes & 15) & kept)
      filtered = ap_axes_join(filtered, axes & 15);
  return filtered;
}

ap_axes ap_axes_common_prefix(ap_axes a, ap_axes b) {
  return a == b ? a : ap_axes_take(a, __builtin_ctz(a ^ b) / 4);
}

static ap_status measure_axes(ap_mesh *mesh, ap_error *err) {
  if (mesh->num_axes < 0 || mesh->num_axes > AP_MAX_AXES)
    return ap_fail(err, AP_INVALID, "a mesh of %d axes is over the limit of %d", mesh->num_axes,
                   AP_MAX_AXES);
  mesh->size = 1;
  for (int axis = mesh->num_axes - 1; axis >= 0; axis--) {
    const char *name = mesh->axis_names[axis];
    if (!*name)
      return ap_fail(err, AP_INVALID, "a mesh axis has an empty name");
    if (ap_mesh_axis(mesh, name, strlen(name)) != axis)
      return ap_fail(err, AP_INVALID, "the mesh names axis '%s' twice", name);
    if (mesh->shape[axis] < 1)
      return ap_fail(err, AP_INVALID, "axis '%s' has size %" PRId64 ", but needs at least 1", name,
                     mesh->shape[axis]);
    mesh->strides[axis] = mesh->size;
    if (!ap_checked_mul(mesh->size, mesh->shape[axis], &mesh->size) || mesh->size > AP_MAX_RANKS)
      return ap_fail(err, AP_INVALID, "the mesh is over the limit of %d ranks", AP_MAX_RANKS);
  }
  return AP_OK;
}

static ap_status index_ranks(ap_mesh *mesh, ap_arena *arena, ap_error *err) {
  bool consecutive = true;
  mesh->lowest_rank = mesh->highest_rank = mesh->ranks[0];
  for (int64_t position = 0; position < mesh->size; position++) {
    int64_t rank = mesh->ranks[position];
    if (rank < 0 || rank >= AP_MAX_RANKS)
      return ap_fail(err, AP_INVALID, "rank %" PRId64 " is outside the limits of 0 and %d", rank,
                     AP_MAX_RANKS - 1);
    consecutive &= rank == mesh->ranks[0] + position;
    mesh->lowest_rank = ap_min(mesh->lowest_rank, rank);
    mesh->highest_rank = ap_max(mesh->highest_rank, rank);
  }
  if (consecutive)
    return AP_OK;

  int64_t span = mesh->highest_rank - mesh->lowest_rank + 1;
  int32_t *positions;
  AP_TRY_NEW(arena, positions, span, err);
  memset(positions, -1, (size_t)span * sizeof *positions);
  for (int64_t position = 0; position < mesh->size; position++) {
    int32_t *slot = &positions[mesh->ranks[position] - mesh->lowest_rank];
    if (*slot >= 0)
      return ap_fail(err, AP_INVALID, "the mesh names rank %" PRId64 " twice",
                     mesh->ranks[position]);
    *slot = (int32_t)position;
  }
  mesh->positions = positions;
  return AP_OK;
}

ap_status ap_mesh_finish(ap_mesh *mesh, int64_t num_ranks, ap_arena *arena, ap_error *err) {
  AP_TRY(measure_axes(mesh, err));
  mesh->lowest_rank = 0;
  mesh->highest_rank = mesh->size - 1;
  mesh->positions = NULL;
  if (!mesh->ranks)
    return AP_OK;
  if (num_ranks != mesh->size)
    return ap_fail(err, AP_INVALID, "the mesh has room for %" PRId64 " ranks, but lists %" PRId64,
                   mesh->size, num_ranks);
  return index_ranks(mesh, arena, err);
}

int ap_mesh_axis(const ap_mesh *mesh, const char *name, size_t length) {
  for (int axis = 0; axis < mesh->num_axes; axis++)
    if (strlen(mesh->axis_names[axis]) == length &&
        memcmp(mesh->axis_names[axis], name, length) == 0)
      return axis;
  return -1;
}

int64_t ap_mesh_position(const ap_mesh *mesh, int64_t rank) {
  if (rank < mesh->lowest_rank || rank > mesh->highest_rank)
    return -1;
  return mesh->positions ? mesh->positions[rank - mesh->lowest_rank] : rank - mesh->lowest_rank;
}

int64_t ap_mesh_rank(const ap_mesh *mesh, int64_t position) {
  return mesh->ranks ? mesh->ranks[position] : position;
}

int64_t ap_mesh_parts(const ap_mesh *mesh, ap_axes axes) {
  int64_t parts = 1;
  for (; axes; axes >>= 4)
    parts *= mesh->shape[ap_axes_at(axes, 0)];
  return parts;
}

static int64_t coordinate(const ap_mesh *mesh, int64_t position, int axis) {
  return position / mesh->strides[axis] % mesh->shape[axis];
}

int64_t ap_mesh_index(const ap_mesh *mesh, int64_t position, ap_axes axes) {
  int64_t index = 0;
  for (; axes; axes >>= 4) {
    int axis = ap_axes_at(axes, 0);
    index = index * mesh->shape[axis] + coordinate(mesh, position, axis);
  }
  return index;
}

int64_t ap_mesh_move(const ap_mesh *mesh, int64_t position, ap_axes axes, int64_t index) {
  for (int i = ap_axes_count(axes) - 1; i >= 0; i--) {
    int axis = ap_axes_at(axes, i);
    position +=
        (index % mesh->shape[axis] - coordinate(mesh, position, axis)) * mesh->strides[axis];
    index /= mesh->shape[axis];
  }
  return position;
}

ap_axis_set ap_mesh_wide_axes(const ap_mesh *mesh) {
  ap_axis_set wide = 0;
  for (int axis = 0; axis < mesh->num_axes; axis++)
    wide |= (ap_axis_set)(mesh->shape[axis] > 1) << axis;
  return wide;
}

ap_status ap_mesh_copy(const ap_mesh *mesh, ap_arena *arena, ap_error *err, ap_mesh *out_copy) {
  *out_copy = *mesh;
  bool copied = (out_copy->name = ap_arena_string(arena, mesh->name, strlen(mesh->name)));
  for (int axis = 0; copied && axis < mesh->num_axes; axis++)
    copied = (out_copy->axis_names[axis] =
                  ap_arena_string(arena, mesh->axis_names[axis], strlen(mesh->axis_names[axis])));
  if (copied && mesh->ranks)
    copied = (out_copy->ranks = ap_arena_copy(arena, mesh->ranks, mesh->size, sizeof(int64_t)));
  return copied ? ap_mesh_finish(out_copy, mesh->size, arena, err) : ap_out_of_memory(err);
}

bool ap_mesh_same_grid(const ap_mesh *a, const ap_mesh *b) {
  if (a == b)
    return true;
  if (a->num_axes != b->num_axes || a->lowest_rank != b->lowest_rank ||
      memcmp(a->shape, b->shape, (size_t)a->num_axes * sizeof *a->shape) != 0)
    return false;
  if (!a->positions || !b->positions)
    return !a->positions && !b->positions;
  return memcmp(a->ranks, b->ranks, (size_t)a->size * sizeof *a->ranks) == 0;
}

bool ap_mesh_overlap(const ap_mesh *a, const ap_mesh *b) {
  if (a->highest_rank < b->lowest_rank || b->highest_rank < a->lowest_rank)
    return false;
  for (int64_t position = 0; position < a->size; position++)
    if (ap_mesh_position(b, ap_mesh_rank(a, position)) >= 0)
      return true;
  return false;
}
