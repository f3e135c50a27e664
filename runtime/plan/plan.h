/* A plan in memory: what the compiler writes and the runtime runs.
 *
 * Nothing here is per rank. Ranks that belong to the same meshes share a program; buffers have
 * room for the largest block, and the loader derives each rank's own extents, offsets and peers
 * from the types.
 *
 * Nothing here is per micro-batch either, but the list of jobs: they share their instructions, and
 * differ by the slot of each ring that they use. */
#ifndef AP_RUNTIME_PLAN_PLAN_H
#define AP_RUNTIME_PLAN_PLAN_H

#include <string.h>

#include "autopar/options.h"
#include "base/reshard_step.h"
#include "runtime/plan/switches.h"

/* Plans store the numbers of every enum in this file. */
typedef enum ap_target { AP_TARGET_CPU = 0, AP_TARGET_CUDA = 1 } ap_target;
enum { AP_NUM_TARGETS = 2 };

enum {
  AP_BUFFER_ALIGNMENT = 256, /* of every offset */
  AP_MAX_KERNEL_BUFFERS = 64,
  AP_MAX_KERNEL_CUTS = 32,
  AP_MAX_JOBS = 1 << 24, /* of all programs together */
  AP_NUM_BINDING_ROLES = AP_BINDING_BUFFER + 1,
};

/* The result that --grad-norm adds. */
#define AP_SQUARED_NORM_NAME "optimizer.squared_norm"
/* A plan that has this result leaves its state alone when an index is out of range. */
#define AP_FAULTS_NAME "optimizer.faults"

/* The step's inputs, which the executor writes, and the place where a kernel reports an id or label
 * outside 0..fault_bound-1. Kernel preludes declare the same struct. */
enum { AP_FAULT_DIVISOR = 0, AP_FAULT_ASSERTION = -1 }; /* the bounds that stand for other faults */
typedef struct ap_control {
  int64_t step; /* 1 in the first step */
  int64_t seed;
  double learning_rate;
  int64_t faulted, fault_value, fault_bound;
} ap_control;

/* `source` follows the plan's prelude and defines one function, named by the macro AP_KERNEL.
 *
 * CPU, in C11, called once by each of the rank's workers, which share the work:
 *   void AP_KERNEL(void *const *buffers, const int64_t *cuts, ap_control *control,
 *                  void *workspace, int64_t worker, int64_t workers);
 * CUDA, with each buffer and each number as a parameter of its own:
 *   extern "C" __global__ void AP_KERNEL(ap_control *control, T0 *buffer0, ..., long long cut0,
 * ...);
 *
 * The numbers are the offset and then the extent of each of the launch's cuts. Kernels are built
 * without contracting a * b + c: their source spells each fused multiply-add, so a value that two
 * kernels compute has the same bits in both. */
typedef struct ap_kernel {
  const char *source;
  int64_t work;         /* about how many elements it touches; small kernels get one worker */
  int64_t worker_bytes; /* CPU: the workspace of each worker, aligned to 64 */
  int64_t blocks, threads, shared_bytes; /* CUDA: a one-dimensional grid; dynamic shared memory */
} ap_kernel;

/* All the kernels, built ahead of time for one architecture. */
typedef struct ap_image {
  const char *arch;
  const void *bytes;
  int64_t size;
} ap_image;

/* A rank's block of a dim of `size` that is split over `axes`. One of size AP_MICRO_BATCH_CUT has
 * no axes; its offset is the job's micro-batch, and its extent 1. Nor has one of size
 * AP_RAGGED_CUT, whose extent is the rows of the running round. */
enum { AP_MICRO_BATCH_CUT = -1, AP_RAGGED_CUT = -2 };
typedef struct ap_cut {
  int64_t size;
  ap_axes axes;
} ap_cut;

/* Bytes of which each micro-batch in flight needs its own slot; at most `slots` are in flight.
 *
 * In a fixed ring, micro-batch i has slot i % slots, from `offset` on. A leased ring has no place
 * of its own: leases.h finds each of its slots in the program's pool, where the chunks of an
 * interleaved schedule take turns. Only the jobs of micro-batches use rings, and their other
 * buffers lie clear of the pool and of all rings. */
typedef struct ap_ring {
  int64_t offset, slot_bytes, slots;
  bool is_leased;
  int64_t *leases; /* derived by ap_plan_check(), for a leased ring: by micro-batch, an offset */
} ap_ring;

typedef enum ap_space {
  AP_SPACE_ARENA = 0, /* transient: the session's plans share it */
  AP_SPACE_RING = 1,  /* the job's slot of ring `index` */
  AP_SPACE_HELD = 2,  /* the session's memory for binding `index` */
} ap_space;

/* Buffers may overlap: a reshape shares its operand's bytes, and dead buffers are reused. */
typedef struct ap_buffer {
  int64_t type; /* -1 for scratch space */
  ap_space space;
  int64_t index; /* 0 for the arena */
  int64_t offset;
  int64_t bytes; /* 0 for the far side of a collective between meshes */
} ap_buffer;

/* instructions.c says which fields each has. */
typedef enum ap_opcode {
  AP_OP_LAUNCH,     /* buffers: as the kernel takes them */
  AP_OP_CALL,       /* to a library. Buffers: its tensors and, if it needs one, a workspace */
  AP_OP_COLLECTIVE, /* buffers: source, target and, if it needs any, scratch */
  AP_OP_RECORD,     /* the event follows all that its stream has been given */
  AP_OP_WAIT,       /* the stream waits for the event's latest record in this step, if it has one */
  AP_OP_TEST,  /* buffers: an i1 scalar. It decides on the job's conditional instructions, until the
                  next test */
  AP_OP_ROUND, /* buffers: counts. It gives the job's ragged instructions their rows; see rounds.h
                */
} ap_opcode;

/* In place of a round's index: the rows that the rank itself sends. */
enum { AP_SENT_ROWS = -1 };

typedef struct ap_numbers {
  int64_t count;
  const int64_t *items;
} ap_numbers;

typedef enum ap_stream { AP_STREAM_COMPUTE = 0, AP_STREAM_COMMUNICATION = 1 } ap_stream;
enum { AP_NUM_STREAMS = 2 };

typedef struct ap_instruction {
  ap_opcode opcode;
  ap_stream stream;
  int num_buffers;
  int num_read; /* the first buffers are only read; the rest are written, and may be read too */
  const int64_t *buffers;

  /* launch: its one kernel. call: its fallback, if any, whose kernels run in turn. */
  ap_numbers kernels;
  int64_t mesh; /* of the cuts */
  int num_cuts;
  const ap_cut *cuts;
  int64_t kernel_bytes; /* what they read and write, on the rank with the largest blocks */
  ap_numbers tiles;     /* of an attention, for its FLOP; see attention.h */
  const char *refusal;  /* launch: why no library does this, for people; may be empty */
  /* launch: its ops that may fail the run, a line each: the `fault_bound`, a space and the op */
  const char *checks;
  bool is_conditional; /* launch, call */
  bool is_negated;     /* test */
  bool is_ragged;      /* launch, call, all-to-all: it has the rows of the last round */
  bool returns;        /* a ragged all-to-all: it combines, and does not dispatch */
  bool reads_counts;   /* round: they are new, so the host waits for them */

  /* call; calls.h says what they mean. A round has numbers, and perhaps the name of its layer. */
  const char *name, *spec;
  ap_numbers numbers;

  /* collective. An all-reduce's source and target may be the same bytes. */
  ap_step_kind collective;
  /* It and the next instruction, of the same kind, group, dtype and reduction, are one bucket: one
   * call to the transport. The buffers of a bucket's members are all live together. */
  bool joins_next;
  const char *cause; /* why it exists, for people; may be empty */

  /* record, wait. With `slots`, micro-batch i has event `event` + i % slots. */
  int64_t event, slots;

  const char *location; /* "file:line:column"; may be empty */
} ap_instruction;

/* A run of the program's instructions, which several jobs may share. */
typedef struct ap_job {
  /* 'P', 'F', 'B', 'W' or 'O', as in the report; or 'T', which the report leaves out: this rank's
   * part in a transfer between chunks. */
  char kind;
  int64_t micro_batch, chunk;
  int64_t first, count;
} ap_job;

/* A tensor that the outside sees. The session holds those that can be fed. Results and gradients
 * lie in the arena until the next step. Bindings with one name and role are copies of one tensor on
 * several meshes: all are fed, the first is fetched. */
typedef struct ap_binding {
  const char *name;
  ap_binding_role role;
  int64_t type;
  bool is_batch;
  /* Seeded values: floats are uniform in center +- spread, integers in 0..index_bound-1. */
  double center, spread;
  int64_t index_bound;
} ap_binding;

static inline bool ap_binding_counts_faults(const ap_binding *binding) {
  return binding->role == AP_BINDING_RESULT && strcmp(binding->name, AP_FAULTS_NAME) == 0;
}

/* Run by the ranks that are in all of `meshes` and in no other. A rank in no mesh is idle. */
typedef struct ap_plan_program {
  int64_t num_meshes;
  const int64_t *meshes; /* ascending */
  int64_t arena_bytes;
  int64_t num_events;
  int64_t num_rings;
  ap_ring *rings;
  ap_range pool; /* in the arena. The fixed rings follow it, one after another. */
  int64_t num_buffers;
  ap_buffer *buffers;
  int64_t *bound_buffers; /* by binding; -1 for one that lives elsewhere */
  int64_t num_instructions;
  ap_instruction *instructions;
  int64_t num_jobs;
  ap_job *jobs; /* one step, in order; both streams are drained after the last */
} ap_plan_program;

typedef struct ap_cluster ap_cluster;

typedef struct ap_plan {
  ap_arena arena; /* owns all that the plan points to; the struct itself is from calloc() */
  ap_target target;
  bool trains;
  ap_switches switches;
  double learning_rate; /* the default for a run */
  double model_flops;   /* of a step on one device with no recomputation; 0 if unknown */
  int64_t world_size;
  int64_t num_settings;
  ap_setting *settings; /* the options that it was compiled with, in their canonical spellings */
  int64_t num_warnings;
  const char **warnings; /* what explain should say about the program's annotations */
  int64_t num_meshes;
  ap_mesh *meshes;
  int64_t num_types;
  ap_type *types; /* each has a layout, on one of `meshes` */
  int64_t num_bindings;
  ap_binding *bindings;
  const char *prelude;
  int64_t num_kernels;
  ap_kernel *kernels;
  int64_t num_images;
  ap_image *images;
  int64_t num_programs;
  ap_plan_program *programs;

  const ap_cluster *cluster; /* that predictions are for; NULL if none was named. Not stored. */

  /* Derived by ap_plan_check(). The public interface numbers tensors, not bindings. */
  int64_t num_tensors;
  int64_t *first_copies; /* by tensor: a binding */
  int64_t *next_copies;  /* by binding: another, or -1 */
} ap_plan;

#endif
