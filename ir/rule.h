/* Sharding rules. A rule lists an op's factors, like the letters of an einsum, and the dims that
 * each belongs to. A dim with no factor stays whole. placement.h gives the factors mesh axes. */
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

  /* Rows travel to the ranks that have their part of this factor, so it may share axes with the
   * factors before it, which are the rows'. */
  ap_factors routed;

  /* Sets of operands. Where all of one set are pending alike, the result can stay pending. */
  uint64_t linear[AP_MAX_LINEAR_GROUPS];
  uint64_t unread; /* operands that only its gradient reads, which stay in any layout */
  /* Its work or memory is what users split models for: no saving of traffic undoes that split. */
  bool is_heavy;
};

ap_factors ap_rule_factor(ap_rule *rule, int64_t size);
/* One factor for each dim of `tensor`, in order: factor i is dim i, if they are the first. */
void ap_rule_each_dim(ap_rule *rule, const ap_op *op, int tensor);
/* The same for every tensor, but for one dim, which stays whole. They broadcast to `tensor`. */
void ap_rule_all_but(ap_rule *rule, const ap_op *op, int tensor, int whole_dim);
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

#endif
