/* Reads an attention's mask as structure: a causal mask, a window and documents. What is left stays
 * a mask, which for padding has one element for each key. */
#ifndef AP_IR_PATTERNS_MASKS_H
#define AP_IR_PATTERNS_MASKS_H

#include "ir/ops/attention.h"

enum { AP_MAX_MASK_TERMS = 8 };

/* An i1 value, and what it is where a key is seen. */
typedef struct ap_mask_test {
  MlirValue value;
  bool sees_if;
} ap_mask_test;

/* Starts as ap_start_mask() gives it. */
typedef struct ap_mask {
  ap_type scores;
  int64_t least, most; /* of a key's position less its query's */
  MlirValue ids[2];    /* of the queries and of the keys, as they were compared */
  int num_tests, num_bounds, num_addends;
  ap_mask_test tests[AP_MAX_MASK_TERMS];  /* that are no structure */
  ap_mask_test bounds[AP_MAX_MASK_TERMS]; /* that `least` and `most` come from */
  MlirValue addends[AP_MAX_MASK_TERMS];   /* that hide nothing for certain */
  int num_choices;                        /* between a score and a number that hides it */
  double hidden;                          /* the greatest such number */
  bool replaces_scores;                   /* rather than adds to them */
  bool is_too_long;
} ap_mask;

ap_mask ap_start_mask(const ap_type *scores);
/* Takes in a value that is added to the scores. */
void ap_read_added_mask(ap_builder *builder, ap_mask *mask, MlirValue value);
/* If the op puts a number that hides in place of some scores, takes that in and gives the scores.
 * Otherwise null. */
MlirValue ap_read_masked_fill(ap_builder *builder, ap_mask *mask, const ap_op *op);

/* The attention of `parts` under `mask`, which replaces their own. Null if the mask has no
 * structure, or none that gives the same results. */
MlirValue ap_build_structured(ap_builder *builder, ap_attention_parts parts, const ap_mask *mask,
                              const ap_op *like);

/* Whether each element of an added mask is known to be 0 or -infinity. It may have a layout. */
bool ap_only_hides(ap_builder *builder, MlirValue mask);

#endif
