/* What the passes for experts share. ir/ops/routing.h has the ops that they build.
 *
 *   route.c    --ap-route-experts, and which other ops run on the experts' side
 *   sorting.c  the way of one tensor of rows to the experts, and back
 *   gathers.c  where rows are gathered instead of sent: the smallest tensors to gather and to sum
 *   rounds.c   --ap-expert-rounds
 *   overlap.c  other work beside the exchanges */
#ifndef AP_PASSES_EXPERTS_EXPERTS_H
#define AP_PASSES_EXPERTS_EXPERTS_H

#include "ir/ops/routing.h"
#include "passes/pipeline/pipeline.h"

/* The rows that one tensor of ids sends to one set of experts. */
typedef struct ap_routing {
  ap_type ids;       /* in the layout in which its rows are sorted */
  ap_axes experts;   /* that split the stack */
  ap_axes blocks;    /* that split ragged tensors: the rows' other axes, and then those */
  bool exchanges;    /* by an all-to-all; otherwise each rank has all the rows of its group */
  int64_t sent_rows; /* the most that a rank sorts */
  int64_t capacity;  /* of a round */
  MlirValue counts, order, place;
} ap_routing;

/* Chooses the cheaper way for the rows of a grouped product, and sorts its ids. */
ap_routing ap_build_routing(ap_builder *builder, const ap_op *product, const ap_type *stack,
                            double capacity, bool is_reported);

/* How many of the first dims of `type` are the routing's rows; 0 if they are not. */
int ap_row_dims(const ap_routing *routing, const ap_type *type);
/* The type of such a tensor on the experts' side. */
ap_type ap_ragged_type(const ap_routing *routing, const ap_type *type);

/* A routed op in the first round. It gets the counts as its first operand, and `like` exactly. */
MlirValue ap_build_in_round(ap_builder *builder, const ap_routing *routing, ap_request request);
MlirValue ap_build_dispatch(ap_builder *builder, const ap_routing *routing, MlirValue rows);
/* Without an exchange, the sum over the experts' axes is still pending in the result. */
MlirValue ap_build_combine(ap_builder *builder, const ap_routing *routing, MlirValue ragged,
                           const ap_type *like);
MlirValue ap_build_unsort(ap_builder *builder, MlirValue sorted, MlirValue place,
                          const ap_type *like);

/* Whether the op is cheap, and gives the same result wherever it is built again. */
bool ap_is_light(const ap_op *op);

/* The value gathered over these axes, and the bytes of the blocks that are gathered for it. */
MlirValue ap_build_gathered(ap_builder *builder, MlirValue value, ap_axis_set axes);
double ap_gathered_bytes(ap_program *program, MlirValue value, ap_axis_set axes);
/* `reshard` resolves an ap.unsort_rows over these axes. Moves it past the ops that shrink it. */
AP_NODISCARD ap_status ap_sum_late(ap_program *program, MlirOperation reshard, ap_axis_set axes);

/* Moves work that does not depend on an exchange of rows to just after it. */
AP_NODISCARD ap_status ap_overlap_exchange(ap_program *program, MlirOperation exchange);

static inline bool ap_reads_from(const ap_map *ops, MlirOperation op) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(op); i++)
    if (ap_is_in(ops, ap_producer_of(mlirOperationGetOperand(op, i))))
      return true;
  return false;
}

#endif
