/* The ops that grouped products run as. Each rank sorts its rows by expert, and the rows then lie
 * in *ragged* tensors: dim 0 of a block has room for a round's rows, and the counts say how many of
 * those are real. The other dims of the ids stay, with size 1, so that ops keep their attributes.
 *
 *   counts, order, place = route(ids)            counts: [other blocks, senders, experts]
 *   sorted = sort_rows(counts, rows, order)
 *   ragged = dispatch(counts, sorted)            to the experts' ranks
 *   ragged = ragged_matmul(counts, ragged, stack)
 *   stack  = ragged_outer(counts, ragged, ragged, the round before?)
 *   sorted = combine(counts, ragged, the round before?)
 *   rows   = unsort_rows(sorted, place)
 *
 * With one sender there is no dispatch or combine: a rank sorts only the rows of its own experts.
 * Any other op with a ragged operand runs in that operand's round, on its real rows. */
#ifndef AP_IR_OPS_ROUTING_H
#define AP_IR_OPS_ROUTING_H

#include "ir/op.h"
#include "runtime/plan/plan.h"

enum { AP_ROUTED_COUNTS, AP_ROUTED_ROWS };
/* Each has ops of its own. */
enum { AP_MAX_ROUNDS = 64 };

/* Compares as bytes. */
typedef struct ap_round {
  MlirValue counts; /* null for an op that is in no round */
  int64_t index;    /* or AP_SENT_ROWS */
  int64_t capacity;
  int64_t axes; /* that split the experts */
} ap_round;

/* The round that a routed op names. */
ap_round ap_own_round(const ap_op *op);

MlirValue ap_before_reshards(ap_program *program, MlirValue value);
/* The ap.route that made the counts of a routed op. */
AP_NODISCARD ap_status ap_read_route(ap_program *program, const ap_op *op, ap_op *out_route);

/* Whether its last operand is its own result from the round before, which it adds to in place. */
static inline bool ap_continues_round(const ap_op *op) {
  return op->def->ends_round && op->num_operands > op->def->min_operands;
}

#endif
