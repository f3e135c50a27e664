/* A function on its way to a plan. Each stage of the lowering fills in more of it:
 *
 *   values.c     which values get memory, and which are computed where they are used
 *   bindings.c   the tensors that the outside sees
 *   fusion.c     which of the stored values share a kernel
 *   actions.c    one list of kernels, products and collectives; loops.c builds the fused kernels
 *   job_order.c  the order in which all stages run their jobs
 *   timeline.c   for each kind of rank: its actions, their streams and their events
 *   placement.c  its buffers' offsets
 *   emit.c       the plan dialect */
#ifndef AP_CODEGEN_SCHEDULE_H
#define AP_CODEGEN_SCHEDULE_H

#include "codegen/spelling/spelling.h"
#include "ir/builder.h"
#include "ir/function.h"

/* Bytes in the arena. Values that differ only in their type share them. */
typedef struct ap_storage {
  int64_t id;
  int64_t bytes;
  const ap_mesh *mesh; /* NULL for scratch space */
  bool is_argument, is_output;
  bool is_per_micro_batch; /* each micro-batch has its own */
  bool is_updated;         /* by an ap.update somewhere */
  bool is_overwritten;     /* by one that fusion has passed */
  const struct ap_group *writer;
} ap_storage;

enum { AP_MAX_LEAVES = 12 };

typedef struct ap_value {
  MlirValue handle;
  const ap_type *type;
  const ap_op *op;     /* NULL for an argument or a copy */
  ap_storage *storage; /* NULL if it is computed where it is used */
  bool is_stored;
  bool in_memory;         /* a stored value that only its own kernel reads stays in registers */
  struct ap_stage *stage; /* NULL unless one stage alone makes it */
  struct ap_value *total; /* that it is a term of, over the micro-batches */
  bool is_returned;

  int64_t num_users;
  const ap_op *last_user;
  /* Of a value that is not stored: what computing it takes. */
  int num_leaves, num_ops, arithmetic;
  const struct ap_value *leaves[AP_MAX_LEAVES];
} ap_value;

/* How a stage reads a stored value. */
typedef struct ap_load {
  ap_value *value;
  bool same_row;     /* only in the row that the stage is at */
  bool same_element; /* only at the index that the stage is at */
} ap_load;

/* The making of one stored value. */
typedef struct ap_stage {
  ap_value *target;
  ap_value *source;     /* the target itself, what it copies, or what it reduces */
  const ap_op *reduces; /* NULL for a stage that maps element to element */
  const struct ap_group *group;
  bool accumulates;       /* into the target, which the first micro-batch overwrites */
  bool is_loop;           /* over the last dim; otherwise it makes one element a row */
  int phase;              /* stages of one phase share a loop */
  AP_VEC(int64_t) splits; /* columns where a concat or pad changes sides, ascending */
  AP_VEC(ap_load) loads;
  int node;
} ap_stage;

/* One kernel's stages, or else one op that is no loop of ours. */
typedef struct ap_group {
  MlirOperation origin;
  ap_job_key job;
  const ap_op *op;
  const ap_type *rows; /* its first `num_row_dims` dims are the kernel's rows */
  int num_row_dims;
  unsigned reduced_rows;
  int64_t num_buffers; /* at most */
  AP_VEC(ap_stage *) stages;
} ap_group;

enum { AP_MAX_DONORS = 4 };

typedef struct ap_use {
  ap_storage *storage;
  const ap_type *type;               /* NULL for scratch space */
  ap_storage *donors[AP_MAX_DONORS]; /* inputs whose bytes it may take, if they are dead after */
} ap_use;

/* The actions of one job, which runs them once for each of its micro-batches. */
typedef struct ap_routine {
  int64_t first, count;
  bool is_run;
} ap_routine;

typedef struct ap_timed_job {
  ap_routine *routine; /* NULL if the job has nothing to do */
  ap_job_key key;
  const ap_mesh *mesh; /* of its chunk; NULL where every rank has the job */
  int64_t micro_batch, time, sequence;
} ap_timed_job;

typedef struct ap_action {
  ap_opcode opcode;
  MlirOperation origin;
  const ap_routine *routine;
  const ap_mesh *meshes[2]; /* a rank in either takes part */
  int num_uses, num_read;
  ap_use *uses;
  int64_t kernel;
  int num_cuts;
  const ap_cut *cuts;
  const char *spec;
  ap_step step;
  int rest_of_bucket; /* how many of the next actions go in the same call */
} ap_action;

typedef struct ap_bound {
  ap_binding binding; /* all but its type */
  MlirLocation location;
  ap_value *value;
} ap_bound;

typedef struct ap_schedule {
  ap_program *program;
  ap_arena *arena;
  ap_error *err;
  MlirOperation function;
  ap_target target;
  ap_map values;
  int64_t num_ops, num_storages;
  ap_op *ops;
  ap_value ***tensors; /* by op and tensor */
  AP_VEC(ap_bound) bindings;
  AP_VEC(ap_group *) groups;
  AP_VEC(ap_action) actions;
  ap_map routines; /* by job key */
  AP_VEC(ap_timed_job) jobs;
  int64_t num_micro_batches;
  AP_VEC(ap_kernel) kernels;
  ap_map kernels_by_source, spelled_loops;
} ap_schedule;

static inline ap_value *ap_value_of(const ap_schedule *schedule, MlirValue handle) {
  return ap_map_find(&schedule->values, &handle, sizeof handle);
}

/* `op` is one of the schedule's `ops`. */
static inline ap_value *ap_operand_value(const ap_schedule *schedule, const ap_op *op,
                                         int operand) {
  return schedule->tensors[op - schedule->ops][operand];
}

static inline ap_value *ap_result_value(const ap_schedule *schedule, const ap_op *op, int result) {
  return schedule->tensors[op - schedule->ops][op->num_operands + result];
}

static inline bool ap_in_one_bucket(MlirOperation a, MlirOperation b) {
  return ap_get(a, "ap.bucket").ptr && ap_get(a, "ap.bucket").ptr == ap_get(b, "ap.bucket").ptr;
}

/* Whether a reshape only adds or drops dims of size 1, so that kernels can see through it. */
bool ap_is_unit_reshape(const ap_op *op);
AP_NODISCARD ap_status ap_add_storage(ap_schedule *schedule, int64_t bytes, const ap_mesh *mesh,
                                      ap_storage **out_storage);

AP_NODISCARD ap_status ap_choose_stored_values(ap_schedule *schedule);
AP_NODISCARD ap_status ap_list_bindings(ap_schedule *schedule);
AP_NODISCARD ap_status ap_fuse(ap_schedule *schedule);
AP_NODISCARD ap_status ap_list_actions(ap_schedule *schedule);
AP_NODISCARD ap_status ap_order_jobs(ap_schedule *schedule);

#endif
