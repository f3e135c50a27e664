/* A module as one pass sees it: its meshes, its types decoded once, and the first error. */
#ifndef AP_IR_PROGRAM_H
#define AP_IR_PROGRAM_H

#include "base/layout.h"
#include "base/map.h"
#include "ir/op_table.h"

enum { AP_MAX_MESHES = 4096, AP_RECENT_ROWS = 127 };

typedef struct ap_program {
  ap_arena arena;
  MlirContext context;
  MlirOperation module;
  const ap_op_table *op_table;
  AP_VEC(const ap_mesh *) meshes;
  int64_t total_span;
  ap_map meshes_by_name, types, type_handles, rows, signatures, routes;
  struct ap_recent_row {
    MlirIdentifier name;
    const struct ap_op_def *def;
  } recent_rows[AP_RECENT_ROWS]; /* in front of `rows`, since passes ask for every op's */
  ap_error error;
  MlirLocation error_location;
} ap_program;

/* Reads the module's meshes. ap_program_close() is due even on failure. */
AP_NODISCARD ap_status ap_program_open(ap_program *program, MlirOperation module);
void ap_program_close(ap_program *program);

/* The ranks from 0 to the highest that a mesh names. */
int64_t ap_world_size(const ap_program *program);

/* Records an error and its place, and yields `status`. */
#define ap_fail_at(program, location, ...)                                                         \
  ((program)->error_location = (location), ap_fail(&(program)->error, AP_INVALID, __VA_ARGS__))

/* Gives `location` to the error, if `status` is one. */
static inline ap_status ap_located(ap_program *program, MlirLocation location, ap_status status) {
  if (status != AP_OK)
    program->error_location = location;
  return status;
}

/* Declares a mesh like `axes`, after those at the top of the module, and last in `meshes`. */
AP_NODISCARD ap_status ap_program_add_mesh(ap_program *program, const char *name,
                                           const ap_mesh *axes);

/* Erases the module's first `count` ap.mesh ops. `meshes` stays as it is. */
void ap_program_erase_meshes(ap_program *program, int64_t count);

/* Whether the module holds a plan in place of a program. */
bool ap_program_is_lowered(const ap_program *program);

/* Reads a tensor type without its layout, which needs no program. */
AP_NODISCARD ap_status ap_read_shape(MlirType handle, ap_error *err, ap_type *out_type);

/* Types are the program's, and equal types have one address. */
AP_NODISCARD ap_status ap_read_type(ap_program *program, MlirType handle, const ap_type **out_type);
AP_NODISCARD ap_status ap_value_type(ap_program *program, MlirValue value,
                                     const ap_type **out_type);
AP_NODISCARD ap_status ap_type_handle(ap_program *program, const ap_type *type,
                                      MlirType *out_handle);
AP_NODISCARD ap_status ap_set_layout(ap_program *program, MlirValue value, const ap_layout *layout);

/* Between #ap.dist and the layout of a tensor with `rank` dims. */
AP_NODISCARD ap_status ap_read_layout(ap_program *program, MlirAttribute attribute, int rank,
                                      ap_layout *out_layout);
MlirAttribute ap_layout_attr(MlirContext context, const ap_layout *layout, int rank);

/* Between an array of axis names and a list of axes. */
AP_NODISCARD ap_status ap_read_axes(const ap_mesh *mesh, MlirAttribute names, ap_error *err,
                                    ap_axes *out_axes);
MlirAttribute ap_axes_attr(MlirContext context, const ap_mesh *mesh, ap_axes axes);
AP_NODISCARD ap_status ap_find_axis(const ap_mesh *mesh, MlirStringRef name, ap_error *err,
                                    int *out_axis);
AP_NODISCARD ap_status ap_find_mesh(ap_program *program, MlirAttribute symbol,
                                    const ap_mesh **out_mesh);

#endif
