/* What the parts of --ap-chunk-loss share:
 *
 *   chunk_loss.c   the pass, which finds a head, the ops on its logits, and those between them
 *   chunks.c       builds such a set of ops again, a chunk of the rows at a time */
#ifndef AP_PASSES_SEQUENCE_LOGITS_H
#define AP_PASSES_SEQUENCE_LOGITS_H

#include "ir/rule.h"
#include "passes/passes.h"

/* An op that treats the logits' rows alike. */
typedef struct ap_row_op {
  ap_op op;
  ap_trail trail;
} ap_row_op;

typedef struct ap_head {
  ap_program *program;
  const ap_type *logits;
  int dim; /* of their rows, which is cut */
  int64_t num_chunks;
  ap_map wide; /* by value, its dim of rows: the logits, and what comes of them at their size */
} ap_head;

typedef AP_VEC(ap_row_op) ap_row_ops;

/* Whether the rows in that dim pass through the op one by one, split as the logits' are. */
bool ap_follow_logit_rows(const ap_head *head, const ap_op *op, int tensor, int dim,
                          ap_trail *out_trail);

/* Builds the ops, which are in order, in `role` before `place`. Their results that are not wide are
 * joined or added up, and replace the old ones. Wide values of other ops are computed again. */
AP_NODISCARD ap_status ap_build_in_chunks(const ap_head *head, const ap_row_ops *ops, ap_role role,
                                          MlirOperation place);

#endif
