#include "ir/ops/routing.h"

#include "ir/call.h"
#include "ir/ops/rows.h"

enum { COUNTS, ROWS, OTHER };
enum { ROUTE_IDS, ROUTE_COUNTS, ROUTE_ORDER, ROUTE_PLACE };

static ap_axes leading_axes(const ap_type *type) { return type->layout.dims[0]; }

ap_round ap_own_round(const ap_op *op) {
  if (!op->def->attrs[0].name || strcmp(op->def->attrs[0].name, "round") != 0)
    return (ap_round){0};
  const ap_type *ragged = op->def->ends_round ? op->tensors[ROWS] : ap_result_of(op);
  return (ap_round){.counts = mlirOperationGetOperand(op->handle, COUNTS),
                    .index = ap_attr_of(op, "round")->number,
                    .capacity = ap_type_block_extent(ragged, 0),
                    .axes = ap_axes_filter(leading_axes(ragged),
                                           ~ap_axes_set(leading_axes(op->tensors[COUNTS])))};
}

MlirValue ap_before_reshards(ap_program *program, MlirValue value) {
  while (ap_changes_layout(ap_row_of(program, ap_producer_of(value))))
    value = mlirOperationGetOperand(ap_producer_of(value), 0);
  return value;
}

ap_status ap_read_route(ap_program *program, const ap_op *op, ap_op *out_route) {
  MlirOperation maker = ap_producer_of(ap_before_reshards(program, ap_tensor_value(op, COUNTS)));
  return ap_is(maker, "ap.route")
             ? ap_read_op(program, maker, out_route)
             : ap_fail_at(program, mlirOperationGetLocation(op->handle),
                          "'%s' needs the counts of an ap.route", op->def->name);
}

/* Only hand-written IR meets a rule, and then runs on whole tensors. */
static void whole_rule(const ap_op *op, ap_rule *rule) { (void)op, (void)rule; }

static bool has_rows_like(const ap_type *a, int a_first, const ap_type *b, int b_first) {
  return a_first <= a->rank && a->rank - a_first == b->rank - b_first &&
         memcmp(&a->shape[a_first], &b->shape[b_first],
                (size_t)(a->rank - a_first) * sizeof *a->shape) == 0;
}

static ap_status route_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *ids = op->tensors[ROUTE_IDS];
  AP_TRY(ap_expect_dtype(ids, AP_I64, "its ids", err));
  int64_t rows = ap_attr_of(op, "rows")->number;
  if (op->num_results != 3 || ids->rank == 0 || results[0].rank != 3 ||
      rows < ap_type_elements(ids))
    return ap_fail(err, AP_INVALID, "gives counts of 3 dims, an order and a place for each id");
  results[0].dtype = AP_I64;
  results[1] = results[2] = *ids;
  for (int dim = 0; dim < ids->rank; dim++)
    results[1].shape[dim] = dim == 0 ? rows : 1;
  return AP_OK;
}

/* A counting sort with an item for each expert. `order` has indices into the largest block. */
static void route_kernel(ap_element *e, const ap_op *op, ap_own_kernel *out_kernel) {
  const ap_type *ids = op->tensors[ROUTE_IDS], *counts = op->tensors[ROUTE_COUNTS];
  ap_text rows = {0}, index = {0};
  ap_text_puts(&rows, "1");
  ap_text_puts(&index, "0");
  int64_t stride = 1;
  for (int dim = ids->rank - 1; dim >= 0 && !rows.failed; dim--) {
    if (ap_type_block_extent(ids, dim) > 1)
      ap_text_printf(&index, " + i / (%s) %% ap_n0_%d * %" PRId64, rows.data, dim, stride);
    ap_text_printf(&rows, " * ap_n0_%d", dim);
    stride *= ap_max(ap_type_block_extent(ids, dim), 1);
  }
  e->failed |= rows.failed || index.failed;
  ap_sliced_tensor *tensors =
      ap_kernel_slices(e, op, out_kernel,
                       "const ap_i64 rows = %s, expert = ap_at2, end = first_o + n_o;\n"
                       "ap_i64 at = 0, count = 0;\n"
                       "for (ap_i64 i = 0; i < rows; i++) {\n"
                       "  at += (ap_b0[i] >= first_o) & (ap_b0[i] < expert);\n"
                       "  count += ap_b0[i] == expert;\n"
                       "}\n"
                       "ap_b1[expert] = count;\n"
                       "for (ap_i64 i = 0; i < rows; i++) {\n"
                       "  const ap_i64 id = ap_b0[i];\n"
                       "  if (id < first_o || id >= end) {\n"
                       "    if (expert == 0)\n"
                       "      ap_b3[i] = -1;\n"
                       "  } else if (id == expert) {\n"
                       "    ap_b2[at] = %s;\n"
                       "    ap_b3[i] = at++;\n"
                       "  }\n"
                       "}",
                       e->failed ? "" : rows.data, e->failed ? "" : index.data);
  ap_text_release(&rows);
  ap_text_release(&index);
  if (!tensors)
    return;
  /* The experts that this rank sorts for stand in the place of the senders, of which it is one. */
  ap_type own = {.rank = 1, .shape = {counts->shape[2]}, .layout.mesh = counts->layout.mesh};
  own.layout.dims[0] =
      ap_axes_filter(leading_axes(op->tensors[ROUTE_ORDER]), ~ap_layout_split_axes(&ids->layout));
  tensors[ROUTE_COUNTS].dims[1] = (ap_sliced_dim){.letter = 'o',
                                                  .is_inner = true,
                                                  .extent = ap_element_extent(e, &own, 0),
                                                  .cut = ap_element_cut(e, &own, 0)};
}

static ap_status check_round(const ap_op *op, const ap_type *result, ap_error *err) {
  AP_TRY(ap_expect_dtype(op->tensors[COUNTS], AP_I64, "its counts", err));
  if (op->tensors[COUNTS]->rank != 3 || op->tensors[ROWS]->rank == 0 || result->rank == 0)
    return ap_fail(err, AP_INVALID, "needs counts of 3 dims, and rows");
  if (ap_continues_round(op) && !(op->tensors[op->num_operands - 1]->dtype == result->dtype &&
                                  ap_type_same_shape(op->tensors[op->num_operands - 1], result)))
    return ap_fail(err, AP_INVALID, "needs a last operand like its result");
  return AP_OK;
}

static ap_status sort_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *rows = op->tensors[ROWS], *order = op->tensors[OTHER];
  AP_TRY(check_round(op, order, err));
  AP_TRY(ap_expect_dtype(order, AP_I64, "its order", err));
  if (order->rank > rows->rank)
    return ap_fail(err, AP_INVALID, "needs rows with the dims of its order");
  results[0] = *rows;
  memcpy(results[0].shape, order->shape, (size_t)order->rank * sizeof *order->shape);
  return AP_OK;
}

static int sort_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *rows = op->tensors[ROWS];
  ap_index there[AP_MAX_DIMS];
  memcpy(there, at, (size_t)rows->rank * sizeof *at);
  int index = ap_element_read(e, op, OTHER, at);
  for (int dim = op->tensors[OTHER]->rank - 1; dim >= 0; dim--) {
    int64_t extent = ap_max(ap_type_block_extent(rows, dim), 1);
    there[dim] = (ap_index){0};
    if (extent == 1)
      continue;
    there[dim].node = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 %% %" PRId64, extent);
    ap_index_guard(e, &there[dim], rows, dim);
    index = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 / %" PRId64, extent);
  }
  return ap_element_read(e, op, ROWS, there);
}

/* It may widen bf16, since no cast can follow while its result is pending. */
static ap_status unsort_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *sorted = op->tensors[0], *place = op->tensors[1];
  AP_TRY(ap_expect_float(sorted, "its rows", err));
  AP_TRY(ap_expect_dtype(place, AP_I64, "its places", err));
  if (place->rank == 0 || place->rank > sorted->rank)
    return ap_fail(err, AP_INVALID, "needs rows with the dims of its places");
  ap_dtype dtype = results[0].dtype == AP_F32 ? AP_F32 : sorted->dtype;
  results[0] = *sorted;
  results[0].dtype = dtype;
  memcpy(results[0].shape, place->shape, (size_t)place->rank * sizeof *place->shape);
  return AP_OK;
}

static int unsort_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *sorted = op->tensors[0];
  ap_dtype dtype = ap_result_of(op)->dtype;
  ap_index there[AP_MAX_DIMS] = {{.node = ap_element_read(e, op, 1, at)}};
  for (int dim = op->tensors[1]->rank; dim < sorted->rank; dim++)
    there[dim] = at[dim];
  int is_placed = ap_index_guard(e, &there[0], sorted, 0);
  int row = ap_element_formula(e, dtype, AP_ARGS(ap_element_read(e, op, 0, there)), "$0");
  return ap_element_select(e, dtype, is_placed, row, ap_element_integer(e, dtype, 0));
}

static ap_status exchange_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0].dtype = op->tensors[ROWS]->dtype;
  AP_TRY(check_round(op, &results[0], err));
  if (!has_rows_like(op->tensors[ROWS], 1, &results[0], 1))
    return ap_fail(err, AP_INVALID, "changes only the number of rows");
  return AP_OK;
}

static bool is_transposed(const ap_op *op) { return ap_attr_of(op, "transpose_b")->number; }
static int64_t width_of(const ap_type *rows) { return rows->shape[rows->rank - 1]; }

static ap_status matmul_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *rows = op->tensors[ROWS], *stack = op->tensors[OTHER];
  AP_TRY(check_round(op, stack, err));
  AP_TRY(ap_expect_float(rows, "its rows", err));
  AP_TRY(ap_expect_same_dtype(rows, stack, err));
  if (rows->rank < 2 || stack->rank != 3 || stack->shape[1 + is_transposed(op)] != width_of(rows))
    return ap_fail(err, AP_INVALID, "cannot multiply the rows of %s by the matrices of %s",
                   ap_shape_phrase(rows).text, ap_shape_phrase(stack).text);
  results[0] = *rows;
  results[0].shape[rows->rank - 1] = stack->shape[2 - is_transposed(op)];
  return AP_OK;
}

static ap_status outer_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *a = op->tensors[ROWS], *b = op->tensors[OTHER];
  AP_TRY(check_round(op, &results[0], err));
  AP_TRY(ap_expect_float(a, "its rows", err));
  AP_TRY(ap_expect_same_dtype(a, b, err));
  if (a->rank < 2 || a->rank != b->rank)
    return ap_fail(err, AP_INVALID, "needs two tensors of rows");
  results[0] = (ap_type){.dtype = AP_F32,
                         .rank = 3,
                         .shape = {op->tensors[COUNTS]->shape[2], width_of(a), width_of(b)}};
  return AP_OK;
}

static void name_rows(char *letters, const ap_type *rows, char width) {
  memcpy(letters, "rABCDEFGHIJK", (size_t)rows->rank - 1);
  letters[rows->rank - 1] = width;
}

/* The call has neither the counts nor the round before, so its tensors are numbered from 0. */
static void ragged_call(const ap_op *op, ap_call_request *request) {
  bool is_outer = op->def->ends_round, swaps = !is_outer && is_transposed(op);
  request->name = AP_RAGGED_MATMUL;
  name_rows(request->letters[0], op->tensors[ROWS], swaps ? 'n' : 'm');
  name_rows(request->letters[is_outer ? 1 : 2], op->tensors[ROWS], swaps ? 'm' : 'n');
  memcpy(request->letters[is_outer ? 2 : 1], "emn", 3);
  request->numbers[AP_MATMUL_ACCUMULATES] = ap_continues_round(op);
  request->num_numbers = ap_continues_round(op) ? AP_MATMUL_NUMBERS : 0;
}

#define ROUTED(op_name, ...) {.name = (op_name), .rule = whole_rule, .is_routed = true, __VA_ARGS__}
#define ROUND {.name = "round", .kind = AP_ATTR_INT}

const ap_op_def ap_routing_rows[] = {
    ROUTED(
        "ap.route", .form = AP_FORM_KERNEL, AP_TAKES(1),
        .attrs = {{.name = "rows", .kind = AP_ATTR_INT}, {.name = "is_reported", .optional = true}},
        .max_results = 3, .shape = route_shape, .kernel = route_kernel),
    ROUTED("ap.sort_rows", AP_TAKES(3), .attrs = {ROUND}, .shape = sort_shape,
           .element = sort_element),
    ROUTED("ap.unsort_rows", AP_TAKES(2), .shape = unsort_shape, .element = unsort_element,
           .stored_operands = 1),
    ROUTED("ap.dispatch", .form = AP_FORM_KERNEL, AP_TAKES(2), .attrs = {ROUND},
           .shape = exchange_shape, .exchanges = true),
    ROUTED("ap.combine", .form = AP_FORM_KERNEL, .min_operands = 2, .max_operands = 3,
           .attrs = {ROUND}, .shape = exchange_shape, .exchanges = true, .ends_round = true),
    ROUTED("ap.ragged_matmul", .form = AP_FORM_KERNEL, AP_TAKES(3),
           .attrs = {ROUND, {.name = "transpose_b", .optional = true}}, .shape = matmul_shape,
           .call = ragged_call),
    ROUTED("ap.ragged_outer", .form = AP_FORM_KERNEL, .min_operands = 3, .max_operands = 4,
           .attrs = {ROUND}, .shape = outer_shape, .call = ragged_call, .ends_round = true),
    {0},
};
