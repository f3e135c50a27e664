/* How each value of a step relates to the rows of the batch.
 *
 * A micro-batch is one more split of the batch, in time. The ops' sharding rules say where that
 * split goes: it passes through a dim, or ends in a sum that stays pending until the last
 * micro-batch. */
#ifndef AP_PASSES_MEMORY_MICRO_BATCH_H
#define AP_PASSES_MEMORY_MICRO_BATCH_H

#include "ir/rule.h"
#include "passes/passes.h"

typedef enum ap_batch_state {
  AP_BATCH_INVARIANT, /* the same for every micro-batch, so made once, before them */
  AP_BATCH_REPEATED,  /* as above, but too large to keep: a weight that ZeRO-3 gathers */
  AP_BATCH_DATA,      /* has rows but needs no weight, so it can be made whole or in parts */
  AP_BATCH_ROWS,      /* has rows, and exists only in parts */
  AP_BATCH_PARTIAL,   /* each micro-batch gives one term of it */
  AP_BATCH_FINAL,     /* known only after the last micro-batch */
} ap_batch_state;

typedef struct ap_batch_value {
  ap_batch_state state;
  int dim;                /* whose major part is the batch; -1 without rows */
  ap_reduction reduction; /* of a partial value */
  bool needs_weights;
} ap_batch_value;

typedef struct ap_batch_states {
  ap_program *program;
  int64_t rows;
  ap_map values;
} ap_batch_states;

/* Refuses a function that mixes rows, or that needs a sum over the batch to go on with its rows. */
AP_NODISCARD ap_status ap_find_batch_states(ap_batch_states *states, MlirOperation function);

static inline const ap_batch_value *ap_batch_value_of(const ap_batch_states *states,
                                                      MlirValue value) {
  return ap_map_find(&states->values, &value, sizeof value);
}

/* Whether the rows in that dim pass through the op one by one. */
bool ap_follow_rows(const ap_batch_states *states, const ap_op *op, int tensor, int dim,
                    ap_trail *out_trail);
/* The operand whose rows an op follows, or -1. */
int ap_leading_operand(const ap_batch_states *states, const ap_op *op);

/* On a function that is written for one micro-batch: how many there are. */
#define AP_INDEPENDENT "ap.independent"

/* Runs such a function's ops for each micro-batch, and gives the optimizer their means. */
AP_NODISCARD ap_status ap_loop_over_micro_batches(ap_program *program, MlirOperation function);

/* Whether the sum of its results is its result of the sums of its operands. */
bool ap_is_linear(const ap_op *op);
/* Whether it changes a layout with traffic, which can wait for the last micro-batch. */
bool ap_can_wait(ap_program *program, const ap_op *op);

#endif
