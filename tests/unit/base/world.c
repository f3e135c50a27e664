#include "tests/unit/base/world.h"

#include "base/hash.h"
#include "tests/unit/unit.h"

int64_t world_draw(world *w, int64_t bound) {
  w->state = ap_hash(&w->state, sizeof w->state);
  return (int64_t)(w->state % (uint64_t)bound);
}

static const int64_t *shuffled(world *w, int count) {
  int64_t *items = ap_arena_array(&w->arena, count, sizeof *items);
  ck_assert(items);
  for (int i = 0; i < count; i++) {
    int64_t other = world_draw(w, i + 1);
    items[i] = items[other];
    items[other] = i;
  }
  return items;
}

static const ap_mesh *make_mesh(world *w, const int64_t *shape, const int64_t *ranks) {
  ap_mesh draft = {.name = "m", .axis_names = {"x", "y", "z"}, .ranks = ranks};
  int64_t size = 1;
  for (; draft.num_axes < 3 && shape[draft.num_axes] > 0; draft.num_axes++)
    size *= draft.shape[draft.num_axes] = shape[draft.num_axes];
  ap_error err;
  ASSERT_OK(ap_mesh_finish(&draft, size, &w->arena, &err));
  const ap_mesh *mesh = ap_arena_copy(&w->arena, &draft, 1, sizeof draft);
  ck_assert(mesh);
  return mesh;
}

const ap_mesh *world_grid(world *w, int64_t x, int64_t y, int64_t z) {
  return make_mesh(w, (int64_t[]){x, y, z}, NULL);
}

const ap_mesh *world_mesh(world *w) {
  static const int64_t shapes[][3] = {{1},    {2},    {3},       {4},       {2, 2},   {2, 3},
                                      {4, 2}, {1, 2}, {2, 2, 2}, {2, 1, 3}, {3, 2, 2}};
  const int64_t *shape = shapes[world_draw(w, AP_COUNT(shapes))];
  return make_mesh(w, shape, world_draw(w, 3) ? NULL : shuffled(w, WORLD_RANKS));
}

ap_type world_tensor(world *w) {
  static const int64_t sizes[] = {0, 1, 2, 3, 4, 4, 5, 6, 8, 8, 10, 12, 12};
  ap_type type = {.dtype = (ap_dtype)world_draw(w, AP_I1)};
  type.rank = (int)world_draw(w, 4);
  for (int dim = 0; dim < type.rank; dim++)
    type.shape[dim] = sizes[world_draw(w, AP_COUNT(sizes))];
  return type;
}

ap_layout world_layout(world *w, const ap_mesh *mesh, int rank, bool may_be_pending) {
  ap_layout layout = {.mesh = mesh};
  ap_axis_set pending = 0;
  const int64_t *order = shuffled(w, mesh->num_axes);
  for (int i = 0; i < mesh->num_axes; i++) {
    int64_t use = world_draw(w, rank + 1 + may_be_pending);
    if (use < rank)
      layout.dims[use] = ap_axes_join(layout.dims[use], ap_axes_one((int)order[i]));
    else if (use > rank)
      pending |= 1U << order[i];
  }
  return ap_layout_with_pending(layout, pending, world_draw(w, 4) ? AP_SUM : AP_MAX);
}

bool world_holds(const ap_type *type, int64_t rank, int64_t element) {
  const ap_mesh *mesh = type->layout.mesh;
  int64_t position = 0, coordinates[AP_MAX_AXES] = {0};
  while (position < mesh->size && (mesh->ranks ? mesh->ranks[position] : position) != rank)
    position++;
  if (position == mesh->size)
    return false;
  for (int axis = mesh->num_axes - 1; axis >= 0; axis--) {
    coordinates[axis] = position % mesh->shape[axis];
    position /= mesh->shape[axis];
  }
  for (int dim = type->rank - 1; dim >= 0; dim--) {
    int64_t size = type->shape[dim], parts = 1, own = 0;
    for (int i = 0; i < ap_axes_count(type->layout.dims[dim]); i++) {
      int axis = ap_axes_at(type->layout.dims[dim], i);
      parts *= mesh->shape[axis];
      own = own * mesh->shape[axis] + coordinates[axis];
    }
    if (element % size / ((size + parts - 1) / parts) != own)
      return false;
    element /= size;
  }
  return true;
}

int64_t world_lacking_bytes(const ap_type *from, const ap_type *to, int64_t rank) {
  int64_t lacking = 0;
  for (int64_t element = ap_type_elements(to) - 1; element >= 0; element--)
    lacking += world_holds(to, rank, element) && !world_holds(from, rank, element);
  return lacking * ap_dtype_bytes(to->dtype);
}
