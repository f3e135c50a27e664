/* The built-in groups of rows, and what they share. */
#ifndef AP_IR_OPS_ROWS_H
#define AP_IR_OPS_ROWS_H

#include <inttypes.h>

#include "base/checked.h"
#include "ir/builder.h"
#include "ir/element.h"
#include "ir/ops/blocks.h"
#include "ir/rule.h"

extern const ap_op_def ap_attention_rows[], ap_choice_rows[], ap_convolution_rows[], ap_ctc_rows[],
    ap_custom_gradient_rows[], ap_elementwise_rows[], ap_embedding_rows[], ap_function_rows[],
    ap_gather_rows[], ap_grouped_rows[], ap_integer_rows[], ap_layout_rows[], ap_loss_rows[],
    ap_matmul_rows[], ap_micro_batch_rows[], ap_norm_rows[], ap_reduce_rows[], ap_routing_rows[],
    ap_scan_rows[], ap_sequence_rows[], ap_sort_rows[], ap_source_rows[], ap_view_rows[],
    ap_window_rows[];

#define AP_TAKES(count) .min_operands = (count), .max_operands = (count)

#define AP_BINARY(op_name, ...) {.name = "ap." op_name, AP_TAKES(2), __VA_ARGS__}
#define AP_UNARY(op_name, ...)                                                                     \
  {.name = "ap." op_name,                                                                          \
   AP_TAKES(1),                                                                                    \
   .shape = ap_float_shape,                                                                        \
   .rule = ap_elementwise_rule,                                                                    \
   __VA_ARGS__}

/* The attribute `dim`, once it has been checked. */
static inline int ap_dim_of(const ap_op *op) { return (int)ap_attr_of(op, "dim")->number; }

static inline bool ap_wants(const ap_backward *backward, int operand) {
  return backward->wanted >> operand & 1;
}

/* For shape checks. `what` names the operand in the message. */
AP_NODISCARD ap_status ap_expect_float(const ap_type *type, const char *what, ap_error *err);
AP_NODISCARD ap_status ap_expect_dtype(const ap_type *type, ap_dtype dtype, const char *what,
                                       ap_error *err);
AP_NODISCARD ap_status ap_expect_same_dtype(const ap_type *a, const ap_type *b, ap_error *err);
AP_NODISCARD ap_status ap_expect_dim(const ap_type *type, int64_t dim, ap_error *err);
/* Checks the attribute `dim` against the first operand. */
AP_NODISCARD ap_status ap_expect_own_dim(const ap_op *op, ap_error *err);
/* Checks the attributes `p` and `id`. */
AP_NODISCARD ap_status ap_expect_dropout(const ap_op *op, ap_error *err);
AP_NODISCARD ap_status ap_expect_id(const ap_op *op, ap_error *err);
bool ap_broadcasts_to(const ap_type *part, const ap_type *whole);
/* Widens the shape of `*result` to what it and `other` broadcast to. */
AP_NODISCARD ap_status ap_broadcast_with(ap_type *result, const ap_type *other, ap_error *err);
/* The shape check of an op whose result is like its first operand, a float tensor. */
AP_NODISCARD ap_status ap_float_shape(const ap_op *op, ap_type *results, ap_error *err);
/* Of ops on two operands that broadcast: of any one dtype, of any but i1, or floats. */
AP_NODISCARD ap_status ap_binary_shape(const ap_op *op, ap_type *results, ap_error *err);
AP_NODISCARD ap_status ap_number_shape(const ap_op *op, ap_type *results, ap_error *err);
AP_NODISCARD ap_status ap_float_binary_shape(const ap_op *op, ap_type *results, ap_error *err);
/* Of an op whose result is like its first operand, but has the declared size in its `dim`. */
AP_NODISCARD ap_status ap_resized_shape(const ap_op *op, ap_type *results, ap_error *err);
AP_NODISCARD ap_status ap_concat_shape(const ap_op *op, ap_type *results, ap_error *err);

/* The rule of an elementwise op that is linear in its first operand. */
void ap_linear_rule(const ap_op *op, ap_rule *rule);

/* Sets an operand's gradient, from one of the shape that the operand broadcasts to. */
void ap_give(ap_backward *backward, int operand, MlirValue grad);
/* Zeros, so that an optimizer still decays a weight that is only rounded. */
void ap_flat_gradient(ap_backward *backward);
/* The gradient of a gather from `like`, in f32. */
MlirValue ap_build_scatter_sum(ap_builder *builder, MlirValue updates, MlirValue index, int dim,
                               const ap_type *like);

/* A kernel whose statements run for each element of the first result. Each dim of a tensor takes
 * the index of the result's dim of the same number and size, until ap_make_inner() gives all of it
 * to the statements. Returns NULL if memory ran out. */
AP_PRINTF(4, 5)
ap_sliced_tensor *ap_kernel_slices(ap_element *e, const ap_op *op, ap_own_kernel *out_kernel,
                                   const char *format, ...);
void ap_make_inner(ap_element *e, const ap_op *op, ap_sliced_tensor *tensors, int tensor, int dim,
                   char letter);
/* The same, with the op's `dim` inner. `letters` names it in each tensor. */
AP_PRINTF(5, 6)
void ap_kernel_along(ap_element *e, const ap_op *op, const char *letters, ap_own_kernel *out_kernel,
                     const char *format, ...);

#endif
