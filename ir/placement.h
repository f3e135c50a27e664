/* The placements that an op's rule allows.
 *
 * Giving mesh axes to the rule's factors gives a layout to every operand and result: a placement. A
 * split factor that a result lacks leaves that result pending. */
#ifndef AP_IR_PLACEMENT_H
#define AP_IR_PLACEMENT_H

#include "ir/rule.h"

typedef struct ap_placement {
  ap_layout layouts[AP_MAX_TENSORS];
  int64_t parts;           /* how many ranks share the work */
  int64_t statistic_bytes; /* what a rank receives inside the op; 0 if it is local */
  bool carries;            /* an operand is taken while pending */
  bool is_heavy;
} ap_placement;

/* A layout that a tensor has, or that someone wants it in. */
typedef struct ap_suggestion {
  int tensor;
  const ap_layout *layout;
} ap_suggestion;

/* Returns false to end the search. */
typedef bool (*ap_placement_visitor)(void *context, const ap_placement *placement);

/* Visits the placements on `mesh` that can be put together from the suggestions, the most split
 * first. There is always at least one. */
void ap_visit_placements(const ap_op *op, const ap_mesh *mesh, int num_suggestions,
                         const ap_suggestion *suggestions, ap_placement_visitor visit,
                         void *context);

/* Whether the layouts, one for each tensor, are a placement. Otherwise `*out_placement` is the one
 * nearest to them. */
bool ap_match_placement(const ap_op *op, const ap_layout *layouts, ap_placement *out_placement);

/* An op whose placement differs from its types records it in this attribute until partition. */
#define AP_COMPUTES_IN "ap.computes_in"

void ap_record_placement(const ap_op *op, const ap_layout *layouts);
/* The recorded placement, or else the op's own layouts. */
AP_NODISCARD ap_status ap_read_placement(ap_program *program, const ap_op *op,
                                         ap_layout *out_layouts);

#endif
