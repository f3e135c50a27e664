/* A grid of ranks with named axes, and lists and sets of those axes. */
#ifndef AP_BASE_MESH_H
#define AP_BASE_MESH_H

#include <stdbool.h>
#include <stdint.h>

#include "base/arena.h"

enum { AP_MAX_AXES = 8, AP_MAX_RANKS = 1 << 20 };
/* Of the distances from lowest to highest rank, over the meshes of a program. It bounds the memory
 * of rank tables, which a few bytes can describe. */
enum { AP_MAX_TOTAL_SPAN = 1 << 27 };

/* An ordered list of distinct axes, major first. Four bits an entry, so lists compare with ==.
 * 0 is the empty list. */
typedef uint32_t ap_axes;
/* Bit i stands for axis i. */
typedef uint32_t ap_axis_set;

static inline int ap_axes_count(ap_axes axes) { return axes ? (35 - __builtin_clz(axes)) / 4 : 0; }
static inline int ap_axes_at(ap_axes axes, int index) { return (int)(axes >> 4 * index & 15) - 1; }
static inline ap_axes ap_axes_one(int axis) { return (ap_axes)axis + 1; }

static inline ap_axes ap_axes_join(ap_axes major, ap_axes minor) {
  return major | (ap_axes)((uint64_t)minor << 4 * ap_axes_count(major));
}

static inline ap_axes ap_axes_take(ap_axes axes, int count) {
  return axes & (ap_axes)((UINT64_C(1) << 4 * count) - 1);
}

static inline ap_axes ap_axes_drop(ap_axes axes, int count) {
  return (ap_axes)((uint64_t)axes >> 4 * count);
}

static inline bool ap_axes_start_with(ap_axes axes, ap_axes prefix) {
  return ap_axes_take(axes, ap_axes_count(prefix)) == prefix;
}

ap_axis_set ap_axes_set(ap_axes axes);
/* The set's axes in mesh order. */
ap_axes ap_axes_of(ap_axis_set set);
/* The entries of `axes` that are in `kept`. */
ap_axes ap_axes_filter(ap_axes axes, ap_axis_set kept);
ap_axes ap_axes_common_prefix(ap_axes a, ap_axes b);

/* A position is a row-major index into the grid. */
typedef struct ap_mesh {
  const char *name;
  int num_axes;
  const char *axis_names[AP_MAX_AXES];
  int64_t shape[AP_MAX_AXES];
  const int64_t *ranks; /* by position; NULL for 0, 1, 2, ... */

  /* Derived by ap_mesh_finish(). */
  int64_t size;
  int64_t strides[AP_MAX_AXES];
  int64_t lowest_rank, highest_rank;
  const int32_t *positions; /* by rank - lowest_rank; NULL where the ranks are consecutive */
} ap_mesh;

/* Checks the given fields and derives the rest. `num_ranks` is the length of `ranks`, if any. */
AP_NODISCARD ap_status ap_mesh_finish(ap_mesh *mesh, int64_t num_ranks, ap_arena *arena,
                                      ap_error *err);
/* With its names and ranks, in `arena`. */
AP_NODISCARD ap_status ap_mesh_copy(const ap_mesh *mesh, ap_arena *arena, ap_error *err,
                                    ap_mesh *out_copy);

/* -1 if there is no such axis. */
int ap_mesh_axis(const ap_mesh *mesh, const char *name, size_t length);
/* -1 if the rank is not in the mesh. */
int64_t ap_mesh_position(const ap_mesh *mesh, int64_t rank);
int64_t ap_mesh_rank(const ap_mesh *mesh, int64_t position);

/* The product of the axes' sizes. */
int64_t ap_mesh_parts(const ap_mesh *mesh, ap_axes axes);
/* The coordinates of `position` on `axes`, read as one number below ap_mesh_parts(). */
int64_t ap_mesh_index(const ap_mesh *mesh, int64_t position, ap_axes axes);
/* The position whose ap_mesh_index() is `index`, and that is `position` on every other axis. */
int64_t ap_mesh_move(const ap_mesh *mesh, int64_t position, ap_axes axes, int64_t index);

/* The axes that have more than one rank. */
ap_axis_set ap_mesh_wide_axes(const ap_mesh *mesh);
/* Whether the meshes differ in nothing but names. */
bool ap_mesh_same_grid(const ap_mesh *a, const ap_mesh *b);
bool ap_mesh_overlap(const ap_mesh *a, const ap_mesh *b);

#endif
