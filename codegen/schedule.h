/* A function on its way to a plan. Each stage of the lowering fills in more of it:
 *
 *   values.c     which values get memory, and which are computed where they are used
 *   conditions.c which of them only one side of an ap.cond needs
 *   rounds.c     which of them have the rows of a round of experts
 *   epilogues.c  which of them products write by themselves
 *   aliases.c    which share their bytes, under other strides or as parts
 *   bindings.c   the tensors that the outside sees
 *   fusion.c     which of the stored values share a kernel
 *   actions.c    one list of kernels, library calls and collectives
 *   loops.c      the fused kernels of that list
 *   job_order.c  the order in which all stages run their jobs
 *   timeline.c   for each kind of rank: its actions, and how long its storages live
 *   rings.c      the storages of which several micro-batches hold one each
 *   streams.c    its streams and events
 *   placement.c  its buffers' offsets
 *   emit.c       the plan dialect */
#ifndef AP_CODEGEN_SCHEDULE_H
#define AP_CODEGEN_SCHEDULE_H

#include "codegen/lower.h"
#include "codegen/renderer/renderer.h"
#include "ir/builder.h"
#include "ir/function.h"
#include "ir/ops/routing.h"

/* Bytes in the arena. Values that differ only in their type share them. */
typedef struct ap_storage {
  int64_t id;
  int64_t bytes;
  const ap_mesh *mesh; /* NULL for scratch space */
  bool is_argument, is_output;
  int64_t argument;        /* its number, which is that of its binding too */
  bool is_per_micro_batch; /* each micro-batch has its own */
  bool is_updated;         /* by an ap.update somewhere */
  bool is_overwritten;     /* by one that fusion has passed */
  const struct ap_group *writer;
} ap_storage;

enum { AP_MAX_LEAVES = 12 };

/* When a value is needed: always, or only if a scalar is true, or only if it is false. */
typedef struct ap_condition {
  struct ap_value *test; /* NULL for always */
  bool is_negated;
} ap_condition;

static inline bool ap_same_condition(ap_condition a, ap_condition b) {
  return a.test == b.test && a.is_negated == b.is_negated;
}

typedef struct ap_value {
  MlirValue handle;
  const ap_type *type;
  const ap_op *op;     /* NULL for an argument or a copy */
  ap_storage *storage; /* NULL if it is computed where it is used */
  bool is_stored;
  bool in_memory;         /* a stored value that only its own kernel reads stays in registers */
  struct ap_stage *stage; /* NULL unless one stage alone makes it */
  struct ap_value *total; /* that it is a term of, over the micro-batches */
  bool is_returned, is_demanded;
  ap_condition condition;
  const ap_op *round;   /* of a ragged value: an op that names its round */
  bool is_read_by_host; /* of counts */

  int64_t offset;              /* in the storage; until it has one, in `part_of` */
  struct ap_value *part_of;    /* whose bytes it has, or some of them */
  bool needs_no_stage;         /* it is in memory without a kernel of its own */
  bool is_read_dense;          /* by an op that takes no strides */
  bool is_read_through;        /* a transpose whose strided readers take its operand */
  struct ap_value *transposed; /* of a strided result: the transpose that it is written as */
  struct ap_value *written_as; /* of a product's result: what the product writes instead */
  struct ap_value *bias;       /* of a product's result: what the product adds to it */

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
  ap_condition condition;
  const ap_op *round; /* that names the round which it runs in; NULL for none */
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
  ap_range bytes;                    /* of the storage */
  const ap_type *type;               /* NULL for scratch space */
  ap_storage *donors[AP_MAX_DONORS]; /* inputs whose bytes it may take, if they are dead after */
} ap_use;

/* The actions of one job, which runs them once for each of its micro-batches. */
typedef struct ap_routine {
  int64_t id;
  int64_t first, count;
  bool is_run;
} ap_routine;

typedef struct ap_timed_job {
  ap_routine *routine;
  ap_job_key key;
  const ap_mesh *mesh; /* of its chunk; NULL where every rank has the job */
  int64_t micro_batch, time, sequence;
} ap_timed_job;

typedef struct ap_action {
  ap_instruction instruction; /* but for its stream, buffers, mesh and location */
  MlirOperation origin;
  const ap_routine *routine;
  const ap_mesh *meshes[2]; /* a rank in either takes part */
  int num_uses;
  ap_use *uses;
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
  ap_lowering options;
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
  ap_map kernels_by_source, rendered_loops;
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

/* Either may be NULL. */
static inline bool ap_name_same_round(const ap_op *a, const ap_op *b) {
  ap_round first = a ? ap_own_round(a) : (ap_round){0},
           second = b ? ap_own_round(b) : (ap_round){0};
  return memcmp(&first, &second, sizeof first) == 0;
}

static inline bool ap_takes_strided(const ap_op *op, int tensor) {
  return op->def->strided && op->def->strided(op) >> tensor & 1;
}

static inline ap_use ap_use_of(const ap_value *value) {
  return (ap_use){
      value->storage, {value->offset, ap_type_block_bytes(value->type)}, .type = value->type};
}

static inline bool ap_is_whole(const ap_use *use) {
  return use->bytes.extent == use->storage->bytes;
}

/* A value as it lies in memory: dim i of `stored` is its dim order[i]. */
typedef struct ap_strided_value {
  const ap_value *stored;
  int order[AP_MAX_DIMS];
} ap_strided_value;

ap_strided_value ap_strided_value_of(const ap_schedule *schedule, const ap_value *value);

/* Dense, in its own order. */
void ap_put_in_memory(const ap_schedule *schedule, ap_value *value);

/* Whether a reshape only adds or drops dims of size 1, so that kernels can see through it. */
bool ap_is_unit_reshape(const ap_op *op);
AP_NODISCARD ap_status ap_add_storage(ap_schedule *schedule, int64_t bytes, const ap_mesh *mesh,
                                      ap_storage **out_storage);

/* Rewrites the function, so it comes before all else. */
AP_NODISCARD ap_status ap_narrow_biases(ap_schedule *schedule);
AP_NODISCARD ap_status ap_choose_stored_values(ap_schedule *schedule);
/* Parts of that, once it is known what the ops need in memory. */
void ap_find_conditions(ap_schedule *schedule);
AP_NODISCARD ap_status ap_find_rounds(ap_schedule *schedule);
void ap_choose_epilogue(ap_schedule *schedule, const ap_op *op);
void ap_choose_aliases(ap_schedule *schedule);
AP_NODISCARD ap_status ap_list_bindings(ap_schedule *schedule);
AP_NODISCARD ap_status ap_fuse(ap_schedule *schedule);
AP_NODISCARD ap_status ap_list_actions(ap_schedule *schedule);
/* A part of that: makes `action` the start of the round that the op names. */
AP_NODISCARD ap_status ap_describe_round(ap_schedule *schedule, const ap_op *namer,
                                         ap_action *action);
AP_NODISCARD ap_status ap_order_jobs(ap_schedule *schedule);

#endif
