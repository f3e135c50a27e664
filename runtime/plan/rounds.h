/* Rounds of experts, as far as a plan knows them.
 *
 * The ranks that share a stack of experts know how many rows each of them sends to each expert. A
 * rank lines up its experts' rows by expert and then by sender, and round i has those from
 * i * capacity on. A round instruction says which round the ragged instructions after it are in. */
#ifndef AP_RUNTIME_PLAN_ROUNDS_H
#define AP_RUNTIME_PLAN_ROUNDS_H

#include "runtime/plan/query.h"

/* Its numbers. The last is how many rows the group routes, for predictions. */
enum { AP_ROUND_INDEX, AP_ROUND_CAPACITY, AP_ROUND_ROUTED, AP_ROUND_NUMBERS };

/* The round instruction of a ragged one, in a checked plan. */
static inline const ap_instruction *ap_round_of(const ap_instruction *ragged) {
  while (ragged->opcode != AP_OP_ROUND)
    ragged--;
  return ragged;
}

/* Whether it has work only if routing is uneven. Predictions leave those out. */
static inline bool ap_is_overflow(const ap_instruction *instruction) {
  return instruction->is_ragged && ap_round_of(instruction)->numbers.items[AP_ROUND_INDEX] > 0;
}

/* The experts of `rank`. */
ap_range ap_round_experts(const ap_plan *plan, const ap_instruction *round, int64_t rank);
/* The bytes of one row of the rank's block. */
int64_t ap_row_bytes(const ap_type *type, int64_t rank);

/* If all experts are chosen equally often: the rows of the rank's, and the bytes that it receives
 * by a dispatch or a combine of `type`. */
int64_t ap_even_rows(const ap_plan *plan, const ap_instruction *round, int64_t rank);
int64_t ap_even_received_bytes(const ap_plan *plan, const ap_instruction *exchange,
                               const ap_type *type, int64_t rank);

/* The report counts the tokens of the round instructions that name a layer. This is the room that
 * any rank needs for those of its own experts. */
int64_t ap_tally_size(const ap_plan *plan);
int64_t ap_tally_room(const ap_plan *plan, const ap_instruction *instruction);

#endif
