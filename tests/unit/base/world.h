/* Seeded random meshes and layouts, and what a layout means element by element.
 *
 * The meaning is worked out from the definition, without the box arithmetic that it judges. */
#ifndef AP_TESTS_UNIT_BASE_WORLD_H
#define AP_TESTS_UNIT_BASE_WORLD_H

#include "base/layout.h"

enum { WORLD_RANKS = 16 };

/* Starts as {.state = seed}. */
typedef struct world {
  uint64_t state;
  ap_arena arena;
} world;

/* From 0 to below `bound`. */
int64_t world_draw(world *w, int64_t bound);
/* Up to three axes, on ranks below WORLD_RANKS, in order or not. */
const ap_mesh *world_mesh(world *w);
/* Up to three small dims, which often do not divide, and no layout. */
ap_type world_tensor(world *w);
ap_layout world_layout(world *w, const ap_mesh *mesh, int rank, bool may_be_pending);

/* A mesh of the axes x, y and z on ranks 0, 1, 2, ... */
const ap_mesh *world_grid(world *w, int64_t x, int64_t y, int64_t z);

/* Whether the rank's block has the element with this row-major index. */
bool world_holds(const ap_type *type, int64_t rank, int64_t element);
/* The bytes of the rank's block in `to` that are not in its block in `from`. */
int64_t world_lacking_bytes(const ap_type *from, const ap_type *to, int64_t rank);

#endif
