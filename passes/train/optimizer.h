/* What the two halves of the optimizer's pass share: optimizer.c builds the updates, and guards.c
 * what they wait for. */
#ifndef AP_PASSES_TRAIN_OPTIMIZER_H
#define AP_PASSES_TRAIN_OPTIMIZER_H

#include "passes/train/update.h"

/* The scalars that the updates on one mesh share. */
typedef struct mesh_scalars {
  const ap_mesh *mesh;
  MlirValue squares[1 << AP_MAX_AXES]; /* by the axes over which they are pending */
  MlirValue clip;
  MlirValue is_finite, skipped; /* under --amp */
  MlirValue has_faulted;        /* where an index may be out of range */
  MlirValue updates;            /* null if every step does */
  MlirValue group_table;
} mesh_scalars;

typedef struct entry {
  MlirOperation op;
  MlirValue param, gradient;
  mesh_scalars *scalars;
  ap_update update;
} entry;

typedef struct optimizer {
  ap_program *program;
  MlirOperation function;
  const ap_option_values *options;
  int64_t num_groups, num_settings;
  bool has_group_table;
  ap_builder builder;
  AP_VEC(entry) entries;
  AP_VEC(mesh_scalars *) meshes;
  ap_map by_mesh;
  ap_map functions;                /* by symbol */
  ap_update_function built_ins[2]; /* with the options' numbers, and with a group's */
  ap_map shared;                   /* by function, mesh and group */
  ap_map lone_meshes;              /* by rank */
  ap_attributes arguments, results;
} optimizer;

static inline void start_entry(optimizer *o, const entry *e) {
  ap_builder_inherit(&o->builder, e->op, AP_ROLE_OPTIMIZER);
  o->builder.mesh = e->scalars->mesh;
}

MlirValue ap_add_optimizer_argument(optimizer *o, const char *name, const char *mark,
                                    MlirType type);

/* Before the updates: the gradients' norm, the clipping, and whether the step updates at all. */
AP_NODISCARD ap_status ap_guard_updates(optimizer *o);
/* After them: counts a skipped step on every mesh, and adds a result that reports it. */
void ap_report_skip(optimizer *o);

#endif
