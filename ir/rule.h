/* Sharding rules, and the placements that they allow.
 *
 * A rule lists an op's factors, like the letters of an einsum, and the dims that each belongs to.
 * Giving mesh axes to the factors gives a layout to every operand and result: a placement. A split
 * factor that a result lacks leaves that result pending. A dim with no factor stays whole. */
#ifndef AP_IR_RULE_H
#define AP_IR_RULE_H

#include "ir/op.h"

enum { AP_MAX_FACTORS = 32, AP_MAX_LINEAR_GROUPS = 2 };

/* Bit i stands for factor i. */
typedef uint32_t ap_factors;

struct ap_rule {
  int variant;      /* given: which of an op's alternative rules to describe */
  bool has_another; /* set to be asked for the next variant too */

  int num_factors;
  int64_t sizes[AP_MAX_FACTORS];
  /* By tensor and dim. Several factors run from major to minor, in the order of their making, and
   * may cover only the dim's major part. */
  ap_factors dims[AP_MAX_TENSORS][AP_MAX_DIMS];
  ap_reduction reduction;

  /* Splitting one of these makes the op's expansion reduce a few numbers for each row of operand 0,
   * `statistic_bytes` in all, and leaves nothing pending. */
  ap_factors statistics;
  int64_t statistic_bytes;

  /* The kernel reads global indices along these, so a part of one is not like a smaller whole. */
  ap_factors positional;

  /* Sets of operands. Where all of one set are pending alike, the result can stay pending. */
  uint64_t linear[AP_MAX_LINEAR_GROUPS];
  /* Its work or memory is what users split models for: no saving of traffic undoes that split. */
  bool is_heavy;
};

ap_factors ap_rule_factor(ap_rule *rule, int64_t size);
/* One factor for each dim of `tensor`, in order: factor i is dim i, if they are the first. */
void ap_rule_each_dim(ap_rule *rule, const ap_op *op, int tensor);
/* Gives `tensor` the factors of the dims of `whole` that it broadcasts to. */
void ap_rule_broadcast(ap_rule *rule, const ap_op *op, int tensor, int whole);

/* Every operand broadcasts to the result. */
void ap_elementwise_rule(const ap_op *op, ap_rule *rule);

void ap_describe_rule(const ap_op *op, int variant, ap_rule *out_rule);

/* Where the major factor of one dim is in an op's other tensors. */
typedef struct ap_trail {
  int dims[AP_MAX_TENSORS]; /* -1 in a tensor that lacks it */
  int64_t size;
  bool is_positional;
  ap_reduction reduction; /* over it, in a result that lacks it */
} ap_trail;

/* False if the op needs the dim whole, or makes it the minor part of another. */
bool ap_follow_dim(const ap_op *op, int tensor, int dim, ap_trail *out_trail);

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
