/* A ring's hop is an exchange: the same layout on a mesh whose ranks are rotated puts each block on
 * the next rank. That mesh comes late, so that no earlier pass takes it for a pipeline's stage. */
#include "passes/passes.h"

static ap_status add_rotated_mesh(ap_program *program, const ap_mesh *mesh, ap_axes axes) {
  int64_t *ranks, parts = ap_mesh_parts(mesh, axes);
  AP_TRY_NEW(&program->arena, ranks, mesh->size, &program->error);
  for (int64_t position = 0; position < mesh->size; position++) {
    int64_t next = (ap_mesh_index(mesh, position, axes) + 1) % parts;
    ranks[position] = ap_mesh_rank(mesh, ap_mesh_move(mesh, position, axes, next));
  }
  ap_mesh rotated = *mesh;
  rotated.ranks = ranks;
  return ap_program_add_mesh(program, ap_arena_printf(&program->arena, "%s_next", mesh->name),
                             &rotated);
}

static ap_status lower(ap_program *program, ap_map *rotated, const ap_op *op) {
  const ap_layout *layout = &op->tensors[0]->layout;
  if (layout->pending)
    return ap_fail_at(program, mlirOperationGetLocation(op->handle),
                      "a value cannot be rotated while it has a reduction pending");
  struct {
    const ap_mesh *mesh;
    uint64_t axes;
  } key = {layout->mesh, layout->dims[ap_attr_of(op, "dim")->number]};
  bool added;
  ap_layout *moved =
      ap_map_insert(rotated, &program->arena, &key, sizeof key, sizeof *moved, &added);
  if (!moved)
    return ap_out_of_memory(&program->error);
  if (added)
    AP_TRY(add_rotated_mesh(program, key.mesh, (ap_axes)key.axes));
  const ap_mesh *next = added ? program->meshes.items[program->meshes.count - 1] : moved->mesh;
  *moved = *layout;
  moved->mesh = next;

  ap_builder b = ap_builder_at(program, op->handle);
  MlirValue sent =
      ap_build_layout_op(&b, "ap.exchange", ap_tensor_value(op, 0), moved, "a hop of a ring");
  MlirValue arrived = ap_build_layout_op(&b, "ap.rebase", sent, layout, NULL);
  AP_TRY(b.status);
  mlirValueReplaceAllUsesOfWith(ap_tensor_value(op, 1), arrived);
  mlirOperationDestroy(op->handle);
  return AP_OK;
}

AP_DEFINE_PASS(ap_lower_rotations) {
  (void)options;
  ap_operations ops;
  ap_map rotated = {0};
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++) {
    const ap_op_def *def = ap_row_of(program, ops.items[i]);
    ap_op op;
    if (!def || !def->rotates)
      continue;
    AP_TRY(ap_read_op(program, ops.items[i], &op));
    AP_TRY(lower(program, &rotated, &op));
  }
  return AP_OK;
}
