/* A plan in memory: what the compiler writes and the runtime runs.
 *
 * Nothing here is per rank. Ranks that belong to the same meshes share a program; buffers have
 * room for the largest block, and the loader derives each rank's own extents, offsets and peers
 * from the types. */
#ifndef AP_RUNTIME_PLAN_PLAN_H
#define AP_RUNTIME_PLAN_PLAN_H

#include "autopar/options.h"
#include "base/reshard_step.h"

/* Plans store the numbers of every enum in this file. */
typedef enum ap_target { AP_TARGET_CPU = 0, AP_TARGET_CUDA = 1 } ap_target;

enum {
  AP_BUFFER_ALIGNMENT = 256, /* of every offset */
  AP_CONTROL_BYTES = 256,    /* the start of each arena, which holds an ap_control */
  AP_MAX_KERNEL_BUFFERS = 64,
  AP_MAX_KERNEL_CUTS = 32,
};

/* The step's inputs, which the executor writes, and the place where a kernel reports an id or label
 * outside 0..fault_bound-1. Kernel preludes declare the same struct. */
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
 * without contracting a * b + c, so a value that two kernels compute has the same bits in both. */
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
 * no axes; its offset is the job's micro-batch, and its extent 1. */
enum { AP_MICRO_BATCH_CUT = -1 };
typedef struct ap_cut {
  int64_t size;
  ap_axes axes;
} ap_cut;

/* Buffers may overlap: a reshape shares its operand's bytes, and dead buffers are reused. */
typedef struct ap_buffer {
  int64_t type; /* -1 for scratch space */
  int64_t offset;
  int64_t bytes; /* 0 for the far side of a collective between meshes */
} ap_buffer;

typedef enum ap_opcode {
  AP_OP_LAUNCH = 0,     /* buffers: as the kernel takes them */
  AP_OP_MATMUL = 1,     /* buffers: a, b, result */
  AP_OP_COLLECTIVE = 2, /* buffers: source, target and, if it needs any, scratch */
  AP_OP_RECORD = 3,     /* the event follows all that its stream has been given */
  AP_OP_WAIT = 4,       /* the stream waits for the event's latest record */
} ap_opcode;

typedef enum ap_stream { AP_STREAM_COMPUTE = 0, AP_STREAM_COMMUNICATION = 1 } ap_stream;
enum { AP_NUM_STREAMS = 2 };

typedef struct ap_instruction {
  ap_opcode opcode;
  ap_stream stream;
  int num_buffers;
  int num_read; /* the first buffers are only read; the rest are written, and may be read too */
  const int64_t *buffers;

  int64_t kernel; /* launch */
  int64_t mesh;   /* launch: the mesh of the cuts */
  int num_cuts;
  const ap_cut *cuts;

  /* matmul: one letter for each dim, as in "bsk,nk->bsn". A letter that the result lacks is summed
   * over. A letter that only one tensor has names a dim of size 1. */
  const char *spec;

  /* collective. An all-reduce's source and target may be the same bytes. */
  ap_step_kind collective;
  /* It and the next instruction, of the same kind, group, dtype and reduction, are one bucket: one
   * call to the transport. The buffers of a bucket's members are all live together. */
  bool joins_next;
  const char *cause; /* why it exists, for people; may be empty */

  int64_t event; /* record, wait */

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

/* A tensor that the outside sees. Results and gradients stay valid until the next step. Bindings
 * with one name and role are copies of one tensor on several meshes: all are fed, the first is
 * fetched. */
typedef struct ap_binding {
  const char *name;
  ap_binding_role role;
  int64_t type;
  bool is_batch;
  /* Seeded values: floats are uniform in center +- spread, integers in 0..index_bound-1. */
  double center, spread;
  int64_t index_bound;
} ap_binding;

/* Run by the ranks that are in all of `meshes` and in no other. A rank in no mesh is idle. */
typedef struct ap_plan_program {
  int64_t num_meshes;
  const int64_t *meshes; /* ascending */
  int64_t arena_bytes;
  int64_t num_events;
  int64_t num_buffers;
  ap_buffer *buffers;
  int64_t *bound_buffers; /* by binding; -1 for one that lives elsewhere */
  int64_t num_instructions;
  ap_instruction *instructions;
  int64_t num_jobs;
  ap_job *jobs; /* one step, in order; both streams are drained after the last */
} ap_plan_program;

typedef struct ap_plan {
  ap_arena arena; /* owns all that the plan points to; the struct itself is from calloc() */
  ap_target target;
  bool trains;
  bool allow_tf32;
  double learning_rate; /* the default for a run */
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

  /* Derived by ap_plan_check(). The public interface numbers tensors, not bindings. */
  int64_t num_tensors;
  int64_t *first_copies; /* by tensor: a binding */
  int64_t *next_copies;  /* by binding: another, or -1 */
} ap_plan;

#endif
