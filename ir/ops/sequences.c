/* Ops that put a long dim in another order, or take it a block or a chunk at a time.
 *
 * In the zigzag order, the first half of each block comes from the front of the sequence and the
 * second from its back. So under a causal mask all blocks see equally many keys. The blocks are
 * those of any layout, and a short last one takes what is left in the middle. */
#include "ir/ops/sequences.h"

#include "ir/ops/rows.h"

static ap_status own_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0] = *op->tensors[0];
  return ap_expect_own_dim(op, err);
}

static int64_t blocks_of(const ap_op *op) { return ap_attr_of(op, "blocks")->number; }

static ap_status zigzag_shape(const ap_op *op, ap_type *results, ap_error *err) {
  if (blocks_of(op) < 1 || blocks_of(op) > AP_MAX_RANKS)
    return ap_fail(err, AP_INVALID, "needs from 1 to %d blocks", AP_MAX_RANKS);
  return own_shape(op, results, err);
}

static void zigzag_rule(const ap_op *op, ap_rule *rule) {
  int dim = ap_dim_of(op);
  ap_rule_all_but(rule, op, 0, dim);
  rule->positional = rule->dims[1][dim] = ap_rule_factor(rule, op->tensors[0]->shape[dim]);
  rule->linear[0] = op->tensors[0]->dtype != AP_I1;
}

static MlirValue build_order(ap_builder *b, MlirValue x, int dim, int64_t blocks, bool inverse,
                             ap_axes axes) {
  ap_type like = *ap_type_of(b, x);
  like.layout.dims[dim] = axes;
  return AP_BUILD(b, "ap.zigzag", AP_OPERANDS(x), .like = &like,
                  .attrs = {{"dim", .number = dim},
                            {"blocks", .number = blocks},
                            {"inverse", .number = inverse}});
}

static MlirValue build_whole(ap_builder *b, MlirValue x, int dim, const char *reason) {
  ap_layout whole = ap_type_of(b, x)->layout;
  whole.dims[dim] = 0;
  return ap_build_reshard(b, x, &whole, reason);
}

MlirValue ap_build_zigzag(ap_builder *builder, MlirValue x, int dim, int64_t blocks, ap_axes axes) {
  return build_order(builder, x, dim, blocks, false, axes);
}

MlirValue ap_build_true_order(ap_builder *builder, MlirValue x, int dim, int64_t blocks,
                              const char *reason) {
  return build_order(builder, build_whole(builder, x, dim, reason), dim, blocks, true, 0);
}

static void zigzag_gradient(ap_backward *g) {
  int dim = ap_dim_of(g->op);
  MlirValue whole = build_whole(g->builder, g->grad, dim, "the gradient of ap.zigzag");
  g->grads[0] = build_order(g->builder, whole, dim, blocks_of(g->op),
                            !ap_attr_of(g->op, "inverse")->number, 0);
}

/* The position of the token that is stored at `index`, as ap_zigzag_block() has it. */
static int position_at(ap_element *e, int index, int64_t length, int64_t size) {
  int block = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 / %" PRId64, size);
  int token = ap_element_formula(e, AP_I64, AP_ARGS(index, block), "$0 - $1 * %" PRId64, size);
  int gap =
      ap_element_formula(e, AP_I64, AP_ARGS(block), "ap_max_i64(%" PRId64 " - $0 * %" PRId64 ", 0)",
                         length - size, size);
  return ap_element_formula(e, AP_I64, AP_ARGS(block, token, gap),
                            "$0 * %" PRId64 " + $1 + ($1 >= %" PRId64 " ? $2 : 0)", size / 2,
                            size / 2);
}

/* Where the token at `position` is stored. The full blocks' second halves are the sequence's back.
 */
static int index_at(ap_element *e, int position, int64_t length, int64_t size) {
  int64_t half = size / 2, rest = size - half, full = length / size;
  int in_front = ap_element_formula(e, AP_I64, AP_ARGS(position),
                                    "$0 + ap_min_i64($0 / %" PRId64 ", %" PRId64 ") * %" PRId64,
                                    ap_max(half, 1), full, rest);
  int from_end = ap_element_formula(e, AP_I64, AP_ARGS(position), "%" PRId64 " - $0", length - 1);
  int in_back = ap_element_formula(e, AP_I64, AP_ARGS(from_end),
                                   "($0 / %" PRId64 " + 1) * %" PRId64 " - 1 - $0 %% %" PRId64,
                                   rest, size, rest);
  return ap_element_formula(e, AP_I64, AP_ARGS(from_end, in_back, in_front),
                            "$0 < %" PRId64 " ? $1 : $2", full * rest);
}

static int zigzag_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *to = op->tensors[1];
  int dim = ap_dim_of(op);
  ap_index there[AP_MAX_DIMS];
  memcpy(there, at, (size_t)to->rank * sizeof *at);
  int64_t length = to->shape[dim], size = ap_ceil_div(length, blocks_of(op));
  there[dim] = (ap_index){0};
  if (length > 1) {
    int own = ap_index_node(e, ap_index_global(e, at[dim], to, dim));
    there[dim].node =
        (ap_attr_of(op, "inverse")->number ? index_at : position_at)(e, own, length, size);
  }
  return ap_element_read(e, op, 0, there);
}

static ap_status block_slice_shape(const ap_op *op, ap_type *results, ap_error *err) {
  int64_t start = ap_attr_of(op, "start")->number;
  if (start < 0 || start > AP_MAX_ELEMENTS)
    return ap_fail(err, AP_INVALID, "needs a start from 0 to 2^48");
  return ap_resized_shape(op, results, err);
}

/* The operand's element that lies `shift` further along the rank's block, or else `otherwise`. */
static int shifted_element(ap_element *e, const ap_op *op, int operand, const ap_index *at,
                           int64_t shift, int otherwise) {
  const ap_type *part = op->tensors[operand];
  int dim = ap_dim_of(op);
  ap_index there[AP_MAX_DIMS];
  memcpy(there, at, (size_t)part->rank * sizeof *at);
  there[dim].offset += shift;
  int inside = ap_index_guard(e, &there[dim], part, dim);
  if (inside == AP_NEVER)
    return otherwise;
  return ap_element_select(e, part->dtype, inside, ap_element_read(e, op, operand, there),
                           otherwise);
}

static int block_slice_element(ap_element *e, const ap_op *op, const ap_index *at) {
  return shifted_element(e, op, 0, at, ap_attr_of(op, "start")->number,
                         ap_element_integer(e, op->tensors[0]->dtype, 0));
}

static int block_concat_element(ap_element *e, const ap_op *op, const ap_index *at) {
  int node = ap_element_integer(e, op->tensors[0]->dtype, 0);
  int64_t start = 0;
  for (int i = 0; i < op->num_operands; i++) {
    node = shifted_element(e, op, i, at, -start, node);
    start += ap_type_block_extent(op->tensors[i], ap_dim_of(op));
  }
  return node;
}

/* A whole dim takes the plain ops, which may need no copy. */
MlirValue ap_build_block_slice(ap_builder *builder, MlirValue x, int dim, int64_t start,
                               int64_t size) {
  ap_type like = *ap_type_of(builder, x);
  if (start == 0 && size == like.shape[dim])
    return x;
  like.shape[dim] = size;
  if (like.layout.dims[dim])
    return AP_BUILD(builder, "ap.block_slice", AP_OPERANDS(x), .like = &like,
                    .attrs = {{"dim", .number = dim}, {"start", .number = start}});
  ap_dims starts = {.count = like.rank}, ends = {.count = like.rank};
  memcpy(ends.at, like.shape, (size_t)like.rank * sizeof *like.shape);
  starts.at[dim] = start;
  ends.at[dim] += start;
  return ap_build_slice(builder, x, starts, ends);
}

MlirValue ap_build_block_concat(ap_builder *builder, int count, const MlirValue *parts, int dim) {
  return AP_BUILD(builder,
                  ap_type_of(builder, parts[0])->layout.dims[dim] ? "ap.block_concat" : "ap.concat",
                  .num_operands = count, .operands = parts, .attrs = {{"dim", .number = dim}});
}

MlirValue ap_build_rotate(ap_builder *builder, MlirValue x, int dim) {
  return AP_BUILD(builder, "ap.rotate", AP_OPERANDS(x), .attrs = {{"dim", .number = dim}});
}

static ap_status same_types_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0] = *op->tensors[0];
  const ap_type *last = op->tensors[op->num_operands - 1];
  if (last->dtype == results[0].dtype && ap_type_same_shape(last, &results[0]))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "needs operands of one type");
}

MlirValue ap_build_running_sum(ap_builder *builder, MlirValue sum, MlirValue term) {
  sum = ap_build_cast(builder, sum, AP_F32);
  return ap_build_binary(builder, "ap.running_sum", sum, ap_build_cast(builder, term, AP_F32));
}

#define DIM {.name = "dim", .kind = AP_ATTR_INT}

/* Those without a rule keep their operands' layout. */
const ap_op_def ap_sequence_rows[] = {
    {.name = "ap.zigzag",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = {DIM, {.name = "blocks", .kind = AP_ATTR_INT}, {.name = "inverse", .optional = true}},
     .shape = zigzag_shape,
     .rule = zigzag_rule,
     .gradient = zigzag_gradient,
     .element = zigzag_element,
     .reorders = true},
    /* A rank with an empty block still reads one element, which must not start a computation. */
    {.name = "ap.block_slice",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = {DIM, {.name = "start", .kind = AP_ATTR_INT}},
     .shape = block_slice_shape,
     .element = block_slice_element,
     .stored_operands = 1},
    {.name = "ap.block_concat",
     .form = AP_FORM_VIEW,
     .min_operands = 1,
     .max_operands = AP_MAX_OPERANDS,
     .attrs = {DIM},
     .shape = ap_concat_shape,
     .element = block_concat_element,
     .stored_operands = ~0U},
    {.name = "ap.running_sum",
     AP_TAKES(2),
     .shape = same_types_shape,
     .formula = "$0 + $1",
     .stored_operands = 1,
     .frees_terms = true},
    /* It runs as an exchange to a mesh whose ranks are rotated, and an ap.rebase from there. */
    {.name = "ap.rotate",
     .form = AP_FORM_KERNEL,
     AP_TAKES(1),
     .attrs = {DIM},
     .shape = own_shape,
     .rotates = true},
    {.name = "ap.rebase",
     .form = AP_FORM_RESHAPE,
     AP_TAKES(1),
     .shape = same_types_shape,
     .rebases = true},
    {0},
};
