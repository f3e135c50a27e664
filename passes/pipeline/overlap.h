/* What the parts of --ap-overlap share. Each takes one job's ops as a list, and reorders it:
 *
 *   overlap.c    the pass, and the place of the weight gradients' products
 *   buckets.c    collectives that share a call; those of gradients wait for their layer
 *   prefetch.c   weights are gathered ahead of their use
 *   pieces.c     an activation's collective and the products beside it run in turns
 *   estimate.c   how long those take on the cluster */
#ifndef AP_PASSES_PIPELINE_OVERLAP_H
#define AP_PASSES_PIPELINE_OVERLAP_H

#include "passes/memory/zero.h"
#include "passes/pipeline/pipeline.h"
#include "passes/work.h"

typedef struct ap_ordering {
  ap_program *program;
  MlirOperation function;
  MlirOperation end; /* the first op after those that may move */
  bool has_streams;  /* collectives run beside compute, which is worth some memory */
  const ap_cluster *cluster;
  ap_switches switches;
  int64_t num_pieces;      /* 0 to go by the estimate */
  ap_map weights;          /* the ops that only move or convert a parameter */
  ap_map weight_gradients; /* see ap_find_weight_gradients() */
  int64_t num_buckets;
  bool has_dead_ops;
} ap_ordering;

#define AP_TRY_APPEND(o, list, item)                                                               \
  AP_TRY_PUSH(&(o)->program->arena, (list), &(o)->program->error, (item))

static inline bool ap_is_collective(const ap_ordering *o, MlirOperation op) {
  return ap_has_form(o->program, op, AP_FORM_COLLECTIVE);
}

static inline bool ap_is_product(const ap_ordering *o, MlirOperation op) {
  return ap_has_form(o->program, op, AP_FORM_CONTRACT);
}

/* Whether it is a collective of an activation, or of an activation's gradient. */
static inline bool ap_moves_activations(const ap_ordering *o, MlirOperation op) {
  return ap_is_collective(o, op) && !ap_is_in(&o->weights, op) &&
         !ap_is_in(&o->weight_gradients, op);
}

/* Adds to `held` the results of an op that is put off, and the arguments that it has yet to read.
 */
AP_NODISCARD ap_status ap_hold(ap_ordering *o, ap_map *held, MlirOperation op);
/* For its operands; and an update, for the ops that read what it overwrites. */
bool ap_must_wait(const ap_ordering *o, const ap_map *held, MlirOperation op);

/* Collectives that are about to be issued together, in one bucket for each kind, group and dtype.
 */
typedef struct ap_batch {
  AP_VEC(struct ap_batch_member) members;
  MlirStringRef layer;
  int64_t bytes;
} ap_batch;

/* Whether it takes no more collectives of that layer. */
bool ap_batch_is_full(const ap_batch *batch, MlirStringRef layer);
AP_NODISCARD ap_status ap_batch_join(ap_ordering *o, ap_batch *batch, MlirOperation collective,
                                     MlirStringRef layer);
/* Appends the members to `order`, and empties the batch. */
AP_NODISCARD ap_status ap_batch_issue(ap_ordering *o, ap_batch *batch, ap_operations *order);

/* Appends the job to `order`. The collectives of weight gradients, or all in a job that runs once a
 * step, wait for each other and go in buckets. */
AP_NODISCARD ap_status ap_bucket_late(ap_ordering *o, const ap_operations *job, bool runs_once,
                                      ap_operations *order);

/* Fills in `weights`. */
AP_NODISCARD ap_status ap_find_weights(ap_ordering *o, const ap_operations *ops);
/* Moves the gathers of weights, with what only they need and what needs them, to `out_fetching`. */
AP_NODISCARD ap_status ap_split_off_fetches(ap_ordering *o, ap_operations *job,
                                            ap_operations *out_fetching);
/* Appends the job to `order`, with each layer's gathers a layer ahead, or else all at its start. */
AP_NODISCARD ap_status ap_prefetch_weights(ap_ordering *o, const ap_operations *job, bool at_once,
                                           ap_operations *order);

/* For a job whose ops are in the block in this order. Leaves those that it replaces unused. */
AP_NODISCARD ap_status ap_cut_into_pieces(ap_ordering *o, const ap_operations *job);

/* Seconds on one rank, for the whole of an op that runs in that many pieces. */
double ap_product_seconds(const ap_ordering *o, const ap_op *product, int64_t num_pieces);
double ap_collective_seconds(const ap_ordering *o, const ap_op *collective, int64_t num_pieces);
double ap_copy_seconds(const ap_ordering *o, const ap_type *type, int64_t num_pieces);

/* What the first rank of the mesh receives, were the collective between these types. */
int64_t ap_received_bytes(const ap_op *collective, const ap_type *from, const ap_type *to);

#endif
