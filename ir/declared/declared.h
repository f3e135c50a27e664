/* The row of an op that an embedder declares. Its hooks are the same for all such ops, and read
 * what differs from the row's other fields. */
#ifndef AP_IR_DECLARED_DECLARED_H
#define AP_IR_DECLARED_DECLARED_H

#include "autopar/op.h"
#include "ir/op.h"

enum { AP_NUM_LETTERS = 26, AP_MAX_DECLARED_TENSORS = 16 };

/* Bit i stands for the letter 'a' + i. */
typedef uint32_t ap_letters;

/* One tensor's part of a rule. */
typedef struct ap_term {
  bool has_dots, has_dtype;
  ap_dtype dtype;
  int count;
  int letters[AP_MAX_DIMS];
  ap_letters set;
} ap_term;

typedef struct ap_declared {
  ap_op_def group[2]; /* first, so that the two convert: the row, and the end of its group */
  ap_op_spec spec;
  int num_operands, num_results;
  ap_term terms[AP_MAX_DECLARED_TENSORS];
  ap_letters whole, summed;
} ap_declared;

static inline const ap_declared *ap_declared_of(const ap_op *op) {
  return (const ap_declared *)op->def;
}

/* How many dims of one of the op's tensors its "..." stands for. */
static inline int ap_count_dots(const ap_op *op, int tensor) {
  return op->tensors[tensor]->rank - ap_declared_of(op)->terms[tensor].count;
}

/* Fills in the tensors' terms and the sets of letters from the spec, or says what is wrong in it.
 */
AP_NODISCARD ap_status ap_parse_rule(ap_declared *declared, ap_error *err);

AP_NODISCARD ap_status ap_declared_shape(const ap_op *op, ap_type *results, ap_error *err);
void ap_declared_rule(const ap_op *op, ap_rule *rule);

/* Refuses a formula or a kernel that names an operand or an attribute which the op cannot have. */
AP_NODISCARD ap_status ap_check_text(const ap_declared *declared, ap_error *err);
/* Refuses an op that lacks a number which its text needs. */
AP_NODISCARD ap_status ap_check_numbers(const ap_op *op, ap_error *err);
/* Whether the kernel reads where its block lies along that letter. */
bool ap_reads_position(const ap_declared *declared, int letter);
int ap_declared_element(ap_element *element, const ap_op *op, const ap_index *at);
void ap_declared_kernel(ap_element *element, const ap_op *op, ap_own_kernel *out_kernel);

#endif
