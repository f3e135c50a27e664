/* The built-in groups of rows, and what they share. */
#ifndef AP_IR_OPS_ROWS_H
#define AP_IR_OPS_ROWS_H

#include <inttypes.h>

#include "base/checked.h"
#include "ir/builder.h"
#include "ir/element.h"
#include "ir/rule.h"

extern const ap_op_def ap_attention_rows[], ap_elementwise_rows[], ap_embedding_rows[],
    ap_layout_rows[], ap_loss_rows[], ap_matmul_rows[], ap_micro_batch_rows[], ap_norm_rows[],
    ap_reduce_rows[], ap_source_rows[], ap_view_rows[];

#define AP_TAKES(count) .min_operands = (count), .max_operands = (count)

static inline bool ap_wants(const ap_backward *backward, int operand) {
  return backward->wanted >> operand & 1;
}

/* For shape checks. `what` names the operand in the message. */
AP_NODISCARD ap_status ap_expect_float(const ap_type *type, const char *what, ap_error *err);
AP_NODISCARD ap_status ap_expect_dtype(const ap_type *type, ap_dtype dtype, const char *what,
                                       ap_error *err);
AP_NODISCARD ap_status ap_expect_same_dtype(const ap_type *a, const ap_type *b, ap_error *err);
AP_NODISCARD ap_status ap_expect_dim(const ap_type *type, int64_t dim, ap_error *err);
/* Checks the attributes `p` and `id`. */
AP_NODISCARD ap_status ap_expect_dropout(const ap_op *op, ap_error *err);
bool ap_broadcasts_to(const ap_type *part, const ap_type *whole);
/* Widens the shape of `*result` to what it and `other` broadcast to. */
AP_NODISCARD ap_status ap_broadcast_with(ap_type *result, const ap_type *other, ap_error *err);
/* The shape check of an op whose result is like its first operand, a float tensor. */
AP_NODISCARD ap_status ap_float_shape(const ap_op *op, ap_type *results, ap_error *err);

/* The rule of an elementwise op that is linear in its first operand. */
void ap_linear_rule(const ap_op *op, ap_rule *rule);

#endif
