/* Rounds of experts as they run; runtime/plan/rounds.h describes them. The host reads a layer's
 * counts once, and derives from them the sizes of all its products, kernels and messages. */
#ifndef AP_RUNTIME_EXECUTOR_ROUNDS_H
#define AP_RUNTIME_EXECUTOR_ROUNDS_H

#include "base/map.h"
#include "runtime/plan/rounds.h"
#include "runtime/transport/transport.h"

typedef struct ap_executor ap_executor;

/* Starts as {0}. Its memory is in the executor's `call_arena`. */
typedef struct ap_running_round {
  ap_map known; /* the counts that have been read, by their place on the device */
  const ap_instruction *instruction;
  const struct ap_counts *counts;
  int64_t rows;
  AP_VEC(int64_t) expert_rows; /* by expert of this rank */
  AP_VEC(ap_message) messages;
} ap_running_round;

/* `tally`, unless NULL, gains the rows that each of the rank's experts has in all rounds. */
AP_NODISCARD ap_status ap_start_round(ap_executor *executor, const ap_instruction *round,
                                      const void *counts, int64_t *tally, ap_error *err);

/* A dispatch or a combine, from `buffers[0]` to `buffers[1]`. */
AP_NODISCARD ap_status ap_exchange_rows(ap_executor *executor, const ap_instruction *exchange,
                                        void *const *buffers, ap_error *err);

#endif
