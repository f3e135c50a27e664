/* Between the whole batch and one micro-batch.
 *
 * The batch lies in blocks, as its first argument is split. Each block is cut into parts whose
 * sizes differ by at most one, the larger first, and a micro-batch is one part of every block. Laid
 * end to end, these parts are again the blocks of an ordinary tensor, so no row changes rank. */
#include "ir/ops/rows.h"

/* The entries of `batch`. */
enum { ROWS, BLOCK, COUNT, PART, NUM_ENTRIES };

typedef struct cutting {
  int dim;
  int64_t rows, block, count, part; /* `part` is of a full block, in this micro-batch */
  int64_t unit;                     /* the elements of the dim that one row takes */
} cutting;

static cutting cutting_of(const ap_op *op, const ap_type *whole) {
  const int64_t *batch = ap_attr_of(op, "batch")->dims.at;
  int dim = (int)ap_attr_of(op, "dim")->number;
  return (cutting){dim,          batch[ROWS], batch[BLOCK],
                   batch[COUNT], batch[PART], whole->shape[dim] / batch[ROWS]};
}

static ap_status check_cutting(const ap_op *op, const ap_type *whole, const ap_type *part,
                               ap_error *err) {
  const ap_dims *batch = &ap_attr_of(op, "batch")->dims;
  int64_t dim = ap_attr_of(op, "dim")->number;
  AP_TRY(ap_expect_dim(whole, dim, err));
  ap_type resized = *whole;
  resized.shape[dim] = part->shape[dim];
  bool fits = batch->count == NUM_ENTRIES && part->dtype == whole->dtype &&
              ap_type_same_shape(&resized, part);
  for (int i = 0; fits && i < NUM_ENTRIES; i++)
    fits = batch->at[i] > 0 && batch->at[i] <= batch->at[ROWS];
  if (!fits || whole->shape[dim] == 0 || whole->shape[dim] % batch->at[ROWS] != 0)
    return ap_fail(err, AP_INVALID,
                   "needs batch = [rows, block, micro-batches, part] to fit its tensors");
  return AP_OK;
}

static ap_status slice_shape(const ap_op *op, ap_type *results, ap_error *err) {
  return check_cutting(op, op->tensors[0], &results[0], err);
}

static ap_status pad_shape(const ap_op *op, ap_type *results, ap_error *err) {
  return check_cutting(op, &results[0], op->tensors[0], err);
}

/* The first row, within block `block`, of the part that comes `later` after the running one. */
static int part_start(ap_element *e, const cutting *c, int block, int later) {
  int micro = ap_element_formula(e, AP_I64, AP_ARGS(ap_element_micro_batch(e)), "$0 + %d", later);
  int rest = ap_element_formula(e, AP_I64, AP_ARGS(block), "%" PRId64 " - $0 * %" PRId64, c->rows,
                                c->block);
  int size = ap_element_formula(e, AP_I64, AP_ARGS(rest), "$0 < %" PRId64 " ? $0 : %" PRId64,
                                c->block, c->block);
  int extra = ap_element_formula(e, AP_I64, AP_ARGS(size), "$0 %% %" PRId64, c->count);
  return ap_element_formula(e, AP_I64, AP_ARGS(micro, size, extra),
                            "$0 * ($1 / %" PRId64 ") + ($0 < $2 ? $0 : $2)", c->count);
}

static int slice_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *whole = op->tensors[0], *part = op->tensors[1];
  cutting c = cutting_of(op, whole);
  int index = ap_index_node(e, ap_index_global(e, at[c.dim], part, c.dim));
  int block = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 / %" PRId64, c.part * c.unit);
  int moved =
      ap_element_formula(e, AP_I64, AP_ARGS(index, block, part_start(e, &c, block, 0)),
                         "$0 + ($1 * %" PRId64 " + $2) * %" PRId64, c.block - c.part, c.unit);
  ap_index there[AP_MAX_DIMS];
  memcpy(there, at, (size_t)whole->rank * sizeof *at);
  there[c.dim] = ap_index_local(e, (ap_index){.node = moved}, whole, c.dim);
  /* A rank whose part is empty may still evaluate one element, which must stay in bounds. */
  (void)ap_index_guard(e, &there[c.dim], whole, c.dim);
  return ap_element_read(e, op, 0, there);
}

static int pad_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *part = op->tensors[0], *whole = op->tensors[1];
  cutting c = cutting_of(op, whole);
  int index = ap_index_node(e, ap_index_global(e, at[c.dim], whole, c.dim));
  int block = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 / %" PRId64, c.block * c.unit);
  int row = ap_element_formula(e, AP_I64, AP_ARGS(index), "$0 / %" PRId64 " %% %" PRId64, c.unit,
                               c.block);
  int start = part_start(e, &c, block, 0);
  int inside = ap_element_formula(e, AP_I1, AP_ARGS(row, start, part_start(e, &c, block, 1)),
                                  "($0 >= $1) & ($0 < $2)");
  int moved =
      ap_element_formula(e, AP_I64, AP_ARGS(index, block, start),
                         "$0 - ($1 * %" PRId64 " + $2) * %" PRId64, c.block - c.part, c.unit);
  ap_index there[AP_MAX_DIMS];
  memcpy(there, at, (size_t)whole->rank * sizeof *at);
  there[c.dim] = ap_index_local(e, (ap_index){.node = moved}, part, c.dim);
  inside = ap_element_both(e, inside, ap_index_guard(e, &there[c.dim], part, c.dim));
  int value = ap_element_read(e, op, 0, there);
  return ap_element_select(e, whole->dtype, inside, value, ap_element_integer(e, whole->dtype, 0));
}

static ap_status pick_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *all = op->tensors[0];
  if (all->rank == 0 || all->shape[0] == 0)
    return ap_fail(err, AP_INVALID, "needs a dim 0 that counts the micro-batches");
  results[0] = (ap_type){.dtype = all->dtype, .rank = all->rank - 1};
  memcpy(results[0].shape, all->shape + 1, (size_t)results[0].rank * sizeof *all->shape);
  return AP_OK;
}

static ap_status place_shape(const ap_op *op, ap_type *results, ap_error *err) {
  ap_type one;
  AP_TRY(pick_shape(&(ap_op){.tensors = &op->tensors[1]}, &one, err));
  results[0].dtype = op->tensors[0]->dtype;
  return ap_type_same_shape(&one, op->tensors[0])
             ? AP_OK
             : ap_fail(err, AP_INVALID, "needs a result with one more dim than its operand");
}

static void one_of_all_rule(const ap_op *op, ap_rule *rule) {
  int one = op->tensors[1]->rank < op->tensors[0]->rank;
  ap_rule_each_dim(rule, op, one);
  for (int dim = 0; dim < op->tensors[one]->rank; dim++)
    rule->dims[1 - one][dim + 1] = rule->dims[one][dim];
  rule->linear[0] = 1;
}

static int pick_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_type *all = op->tensors[0];
  ap_index there[AP_MAX_DIMS] = {{.node = ap_element_micro_batch(e)}};
  memcpy(there + 1, at, (size_t)(all->rank - 1) * sizeof *at);
  (void)ap_index_guard(e, &there[0], all, 0);
  return ap_element_read(e, op, 0, there);
}

static int place_element(ap_element *e, const ap_op *op, const ap_index *at) {
  ap_dtype dtype = op->tensors[0]->dtype;
  int is_own = ap_element_formula(
      e, AP_I1, AP_ARGS(ap_index_node(e, at[0]), ap_element_micro_batch(e)), "$0 == $1");
  return ap_element_select(e, dtype, is_own, ap_element_read(e, op, 0, at + 1),
                           ap_element_integer(e, dtype, 0));
}

static ap_status accumulate_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0] = *op->tensors[0];
  for (int i = 1; i < op->num_operands; i++)
    if (op->tensors[i]->dtype != results[0].dtype ||
        !ap_type_same_shape(op->tensors[i], &results[0]))
      return ap_fail(err, AP_INVALID, "needs operands of one type");
  return AP_OK;
}

static const char *const reductions[] = {"sum", "max", "min", NULL};

#define CUTTING_ATTRS                                                                              \
  {                                                                                                \
    {.name = "dim", .kind = AP_ATTR_INT}, { .name = "batch", .kind = AP_ATTR_INTS }                \
  }

const ap_op_def ap_micro_batch_rows[] = {
    {.name = "ap.micro_slice",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = CUTTING_ATTRS,
     .shape = slice_shape,
     .element = slice_element},
    /* Zeros in the rows of the other micro-batches. */
    {.name = "ap.micro_pad",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = CUTTING_ATTRS,
     .shape = pad_shape,
     .element = pad_element,
     .stored_operands = 1},
    /* For independent micro-batches, which dim 0 counts: the running one's entry, and the reverse.
     */
    {.name = "ap.micro_pick",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .shape = pick_shape,
     .rule = one_of_all_rule,
     .element = pick_element,
     .varies_by_micro_batch = true},
    {.name = "ap.micro_place",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .shape = place_shape,
     .rule = one_of_all_rule,
     .element = place_element,
     .collects = true,
     .stored_operands = 1,
     .varies_by_micro_batch = true},
    /* One operand for each size of micro-batch, of which there are at most three. */
    {.name = "ap.accumulate",
     .form = AP_FORM_ACCUMULATE,
     .min_operands = 1,
     .max_operands = 3,
     .attrs = {{.name = "kind", .kind = AP_ATTR_WORD, .words = reductions}},
     .shape = accumulate_shape},
    {0},
};
