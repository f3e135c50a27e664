/* Reductions. Splitting a reduced dim leaves the result pending. */
#include "ir/ops/rows.h"

static const char *const kinds[] = {"sum", "max", "min", "mean", NULL};

static ap_reduce_kind kind_of(const ap_op *op) {
  return (ap_reduce_kind)ap_attr_of(op, "kind")->number;
}

static ap_type without_dims(const ap_type *x, unsigned reduced, bool keep_dims) {
  ap_type rest = {.dtype = x->dtype, .layout.mesh = x->layout.mesh};
  for (int dim = 0; dim < x->rank; dim++)
    if (!(reduced >> dim & 1)) {
      rest.layout.dims[rest.rank] = x->layout.dims[dim];
      rest.shape[rest.rank++] = x->shape[dim];
    } else if (keep_dims) {
      rest.shape[rest.rank++] = 1;
    }
  return rest;
}

static int64_t reduced_count(const ap_op *op) {
  const ap_dims *dims = &ap_attr_of(op, "dims")->dims;
  int64_t count = 1;
  for (int i = 0; i < dims->count; i++)
    count *= op->tensors[0]->shape[dims->at[i]];
  return count;
}

/* A float result may be of the other float type: the sum is kept in f32 either way. */
static ap_status reduce_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *x = op->tensors[0];
  const ap_dims *dims = &ap_attr_of(op, "dims")->dims;
  for (int i = 0; i < dims->count; i++)
    AP_TRY(ap_expect_dim(x, dims->at[i], err));
  unsigned reduced;
  ap_reduction reduction = ap_reduce_of(op, &reduced);
  if (__builtin_popcount(reduced) != dims->count)
    return ap_fail(err, AP_INVALID, "names a dim twice");
  if (kind_of(op) == AP_REDUCE_MEAN)
    AP_TRY(ap_expect_float(x, "a mean", err));
  if (reduction == AP_SUM && x->dtype == AP_I1)
    return ap_fail(err, AP_INVALID, "cannot sum i1; convert it with ap.cast");
  if (reduction != AP_SUM && reduced_count(op) == 0)
    return ap_fail(err, AP_INVALID, "has no element to take the %s of", kinds[kind_of(op)]);
  ap_dtype declared = results[0].dtype;
  results[0] = without_dims(x, reduced, ap_attr_of(op, "keep_dims")->number);
  if (reduction == AP_SUM && ap_dtype_is_float(x->dtype) && ap_dtype_is_float(declared))
    results[0].dtype = declared;
  return AP_OK;
}

static void keep_other_dims(const ap_op *op, ap_rule *rule, unsigned reduced) {
  const ap_type *x = op->tensors[0];
  bool keep_dims = x->rank == op->tensors[1]->rank;
  ap_rule_each_dim(rule, op, 0);
  for (int dim = 0, kept = 0; dim < x->rank; dim++)
    if (!(reduced >> dim & 1))
      rule->dims[1][keep_dims ? dim : kept++] = rule->dims[0][dim];
}

static void reduce_rule(const ap_op *op, ap_rule *rule) {
  unsigned reduced;
  rule->reduction = ap_reduce_of(op, &reduced);
  rule->linear[0] = 1;
  keep_other_dims(op, rule, reduced);
}

/* Kernels reduce either along rows or across them, and only by sum, max or min. A mean divides by
 * the global count. */
static void reduce_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  const ap_op *op = x->op;
  const ap_type *type = op->tensors[0];
  ap_dims dims = ap_attr_of(op, "dims")->dims;
  bool keep_dims = ap_attr_of(op, "keep_dims")->number;
  ap_dtype dtype = ap_result_of(op)->dtype;
  unsigned reduced;
  ap_reduction reduction = ap_reduce_of(op, &reduced);

  if (dims.count == 0) {
    x->result = ap_build_cast(b, x->operands[0], dtype);
  } else if (kind_of(op) == AP_REDUCE_MEAN) {
    MlirValue sum = ap_build_reduce_into(b, x->operands[0], AP_REDUCE_SUM, dims, keep_dims, dtype);
    x->result = ap_build_scale(b, sum, 1 / (double)reduced_count(op));
  } else if (dims.count > 1 && reduced >> (type->rank - 1)) {
    ap_dims others = {0};
    for (int dim = 0; dim < type->rank - 1; dim++)
      if (reduced >> dim & 1)
        others.at[others.count++] = dim;
    bool widen = reduction == AP_SUM && ap_dtype_is_float(dtype);
    MlirValue rows = ap_build_reduce_into(b, x->operands[0], kind_of(op), AP_DIMS(type->rank - 1),
                                          false, widen ? AP_F32 : dtype);
    x->result = ap_build_reduce_into(b, rows, kind_of(op), others, keep_dims, dtype);
    if (keep_dims)
      x->result = ap_build_unsqueeze(b, x->result, type->rank - 1);
  }
}

/* As in PyTorch's amax and amin, ties share the gradient equally. */
static void reduce_gradient(ap_backward *g) {
  ap_builder *b = g->builder;
  const ap_type *type = g->op->tensors[0];
  unsigned reduced;
  ap_reduction reduction = ap_reduce_of(g->op, &reduced);
  ap_type kept = without_dims(type, reduced, true);
  MlirValue grad = ap_build_reshape_like(b, ap_build_cast(b, g->grad, type->dtype), &kept);
  if (kind_of(g->op) == AP_REDUCE_MEAN)
    grad = ap_build_scale(b, grad, 1 / (double)reduced_count(g->op));
  if (reduction == AP_SUM) {
    g->grads[0] = ap_build_broadcast_like(b, grad, type);
    return;
  }
  const char *reason = "the gradient of ap.reduce";
  MlirValue extreme = ap_build_reshape_like(b, ap_build_resolved(b, g->result, reason), &kept);
  MlirValue hit = ap_build_compare(b, AP_EQ, ap_build_resolved(b, g->operands[0], reason), extreme);
  MlirValue ties = ap_build_reduce(b, ap_build_cast(b, hit, AP_F32), AP_REDUCE_SUM,
                                   ap_attr_of(g->op, "dims")->dims, true);
  MlirValue share = AP_DIV(b, ap_build_cast(b, grad, AP_F32), ap_build_resolved(b, ties, reason));
  g->grads[0] = ap_build_cast(b, AP_MUL(b, share, ap_build_cast(b, hit, AP_F32)), type->dtype);
}

static ap_status argmax_shape(const ap_op *op, ap_type *results, ap_error *err) {
  int64_t dim = ap_attr_of(op, "dim")->number;
  AP_TRY(ap_expect_dim(op->tensors[0], dim, err));
  if (op->tensors[0]->shape[dim] == 0)
    return ap_fail(err, AP_INVALID, "has no element to choose: dim %" PRId64 " is empty", dim);
  results[0] = without_dims(op->tensors[0], 1U << dim, false);
  results[0].dtype = AP_I64;
  return AP_OK;
}

static void argmax_rule(const ap_op *op, ap_rule *rule) {
  int64_t dim = ap_attr_of(op, "dim")->number;
  keep_other_dims(op, rule, 1U << dim);
  rule->statistics = rule->dims[0][dim];
  rule->statistic_bytes = ap_dtype_bytes(op->tensors[0]->dtype) + ap_dtype_bytes(AP_I64);
}

/* The least index that holds the maximum. As in PyTorch, NaN is the greatest. */
static void argmax_expand(ap_expansion *x) {
  ap_builder *b = x->builder;
  const ap_type *type = x->op->tensors[0];
  int dim = (int)ap_attr_of(x->op, "dim")->number;
  MlirValue values = x->operands[0];
  MlirValue greatest =
      ap_build_statistic(b, values, AP_REDUCE_MAX, dim, "the maximum of ap.argmax");
  MlirValue hit = ap_build_compare(b, AP_EQ, values, greatest);
  if (ap_dtype_is_float(type->dtype))
    hit = ap_build_binary(b, "ap.max", hit, ap_build_compare(b, AP_NE, values, values));
  MlirValue indices = ap_build_iota(b, type, dim);
  MlirValue past = ap_build_constant(b, AP_I64, (double)type->shape[dim]);
  MlirValue first = ap_build_reduce(b, ap_build_select(b, hit, indices, past), AP_REDUCE_MIN,
                                    AP_DIMS(dim), false);
  x->result = ap_build_resolved(b, first, "the index of ap.argmax");
}

const ap_op_def ap_reduce_rows[] = {
    {.name = "ap.reduce",
     .form = AP_FORM_REDUCE,
     AP_TAKES(1),
     .attrs = {{.name = "kind", .kind = AP_ATTR_WORD, .words = kinds},
               {.name = "dims", .kind = AP_ATTR_INTS},
               {.name = "keep_dims", .optional = true}},
     .shape = reduce_shape,
     .rule = reduce_rule,
     .gradient = reduce_gradient,
     .expand = reduce_expand},
    {.name = "ap.argmax",
     .form = AP_FORM_COMPOSITE,
     AP_TAKES(1),
     .attrs = {{.name = "dim", .kind = AP_ATTR_INT}},
     .shape = argmax_shape,
     .rule = argmax_rule,
     .expand = argmax_expand},
    {0},
};
