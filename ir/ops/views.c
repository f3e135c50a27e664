/* Ops that only move elements. All are linear. */
#include "ir/ops/rows.h"

static ap_status reshape_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0].dtype = op->tensors[0]->dtype;
  if (ap_type_elements(op->tensors[0]) == ap_type_elements(&results[0]))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "cannot turn %s into %s, which has another number of elements",
                 ap_shape_phrase(op->tensors[0]).text, ap_shape_phrase(&results[0]).text);
}

typedef struct cursor {
  const ap_type *type;
  int dim;
  int64_t rest; /* of this dim; 1 once it is used up */
} cursor;

static bool next_is_unit(const cursor *c) {
  return c->rest == 1 && c->dim + 1 < c->type->rank && c->type->shape[c->dim + 1] == 1;
}

static bool advance(cursor *c) {
  while (c->rest == 1 && c->dim + 1 < c->type->rank)
    c->rest = c->type->shape[++c->dim];
  return c->rest != 1;
}

/* Walks both shapes from the major end and shares each common divisor. Where the sizes stop
 * dividing each other, as in 6x4 to 4x6, the rest of that group of dims stays whole. */
static void reshape_rule(const ap_op *op, ap_rule *rule) {
  cursor in = {op->tensors[0], -1, 1}, out = {op->tensors[1], -1, 1};
  rule->linear[0] = 1;
  while (ap_type_elements(in.type) > 0) {
    if (next_is_unit(&in) && next_is_unit(&out)) {
      rule->dims[0][++in.dim] = rule->dims[1][++out.dim] = ap_rule_factor(rule, 1);
      continue;
    }
    if (!advance(&in) || !advance(&out))
      return;
    int64_t shared = ap_gcd(in.rest, out.rest);
    if (shared > 1) {
      ap_factors factor = ap_rule_factor(rule, shared);
      rule->dims[0][in.dim] |= factor;
      rule->dims[1][out.dim] |= factor;
      in.rest /= shared;
      out.rest /= shared;
    }
    if (in.rest == 1 || out.rest == 1)
      continue;
    while (in.rest != out.rest) {
      cursor *smaller = in.rest < out.rest ? &in : &out;
      smaller->rest *= smaller->type->shape[++smaller->dim];
    }
    in.rest = out.rest = 1;
  }
}

static void reshape_gradient(ap_backward *g) {
  g->grads[0] = ap_build_reshape_like(g->builder, g->grad, g->op->tensors[0]);
}

static ap_status broadcast_shape(const ap_op *op, ap_type *results, ap_error *err) {
  results[0].dtype = op->tensors[0]->dtype;
  if (ap_broadcasts_to(op->tensors[0], &results[0]))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "cannot broadcast %s to %s", ap_shape_phrase(op->tensors[0]).text,
                 ap_shape_phrase(&results[0]).text);
}

static void broadcast_gradient(ap_backward *g) {
  g->grads[0] = ap_build_sum_to(g->builder, g->grad, g->op->tensors[0]);
}

static int broadcast_element(ap_element *e, const ap_op *op, const ap_index *at) {
  return ap_element_read_broadcast(e, op, 0, at);
}

static ap_status transpose_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *x = op->tensors[0];
  const ap_dims *perm = &ap_attr_of(op, "perm")->dims;
  unsigned seen = 0;
  results[0] = *x;
  for (int i = 0; i < perm->count; i++) {
    AP_TRY(ap_expect_dim(x, perm->at[i], err));
    seen |= 1U << perm->at[i];
    results[0].shape[i] = x->shape[perm->at[i]];
  }
  if (perm->count != x->rank || seen != (1U << x->rank) - 1)
    return ap_fail(err, AP_INVALID, "needs a perm that lists each of the %d dims once", x->rank);
  return AP_OK;
}

static void transpose_rule(const ap_op *op, ap_rule *rule) {
  const ap_dims *perm = &ap_attr_of(op, "perm")->dims;
  ap_rule_each_dim(rule, op, 0);
  for (int i = 0; i < perm->count; i++)
    rule->dims[1][i] = rule->dims[0][perm->at[i]];
  rule->linear[0] = 1;
}

static void transpose_gradient(ap_backward *g) {
  const ap_dims *perm = &ap_attr_of(g->op, "perm")->dims;
  ap_dims inverse = {.count = perm->count};
  for (int i = 0; i < perm->count; i++)
    inverse.at[perm->at[i]] = i;
  g->grads[0] = ap_build_transpose(g->builder, g->grad, inverse);
}

static int transpose_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_dims *perm = &ap_attr_of(op, "perm")->dims;
  ap_index there[AP_MAX_DIMS];
  for (int i = 0; i < perm->count; i++)
    there[perm->at[i]] = at[i];
  return ap_element_read(e, op, 0, there);
}

static ap_status slice_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *x = op->tensors[0];
  const ap_dims *starts = &ap_attr_of(op, "starts")->dims, *ends = &ap_attr_of(op, "ends")->dims;
  if (starts->count != x->rank || ends->count != x->rank)
    return ap_fail(err, AP_INVALID, "needs a start and an end for each of the %d dims", x->rank);
  results[0] = *x;
  for (int dim = 0; dim < x->rank; dim++) {
    if (starts->at[dim] < 0 || starts->at[dim] > ends->at[dim] || ends->at[dim] > x->shape[dim])
      return ap_fail(err, AP_INVALID,
                     "takes %" PRId64 "..%" PRId64 " of dim %d, which has size %" PRId64,
                     starts->at[dim], ends->at[dim], dim, x->shape[dim]);
    results[0].shape[dim] = ends->at[dim] - starts->at[dim];
  }
  return AP_OK;
}

/* Slice, pad and concat split only the dims whose size they keep. */
static void window_rule(const ap_op *op, ap_rule *rule) {
  const ap_type *result = ap_result_of(op);
  for (int dim = 0; dim < result->rank; dim++) {
    bool kept = true;
    for (int i = 0; i < op->num_operands; i++)
      kept &= op->tensors[i]->shape[dim] == result->shape[dim];
    ap_factors factor = kept ? ap_rule_factor(rule, result->shape[dim]) : 0;
    for (int tensor = 0; tensor <= op->num_operands; tensor++)
      rule->dims[tensor][dim] = factor;
  }
  for (int i = 0; i < op->num_operands; i++)
    rule->linear[0] |= UINT64_C(1) << i;
}

static void slice_gradient(ap_backward *g) {
  g->grads[0] = AP_BUILD(g->builder, "ap.pad", AP_OPERANDS(g->grad),
                         .attrs = {*ap_attr_of(g->op, "starts")}, .like = g->op->tensors[0]);
}

static void slice_resize(ap_attr *attrs, int dim, int64_t size) { attrs[1].dims.at[dim] = size; }

static int slice_element(ap_element *e, const ap_op *op, const ap_index *at) {
  const ap_dims *starts = &ap_attr_of(op, "starts")->dims;
  ap_index there[AP_MAX_DIMS];
  for (int dim = 0; dim < starts->count; dim++) {
    there[dim] = at[dim];
    there[dim].offset += starts->at[dim];
  }
  return ap_element_read(e, op, 0, there);
}

static ap_status pad_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_type *x = op->tensors[0];
  const ap_dims *starts = &ap_attr_of(op, "starts")->dims;
  bool fits = starts->count == x->rank && results[0].rank == x->rank;
  for (int dim = 0; fits && dim < x->rank; dim++)
    fits = starts->at[dim] >= 0 && starts->at[dim] <= results[0].shape[dim] - x->shape[dim];
  results[0].dtype = x->dtype;
  return fits ? AP_OK : ap_fail(err, AP_INVALID, "does not fit its operand into its result");
}

static MlirValue build_window(ap_backward *g, ap_dims starts, const ap_type *like) {
  ap_dims ends = starts;
  for (int dim = 0; dim < like->rank; dim++)
    ends.at[dim] += like->shape[dim];
  return ap_build_slice(g->builder, g->grad, starts, ends);
}

static void pad_gradient(ap_backward *g) {
  g->grads[0] = build_window(g, ap_attr_of(g->op, "starts")->dims, g->op->tensors[0]);
}

/* The operand's element if it lies at `starts` in the result and covers `at`, else `otherwise`. */
static int window_element(ap_element *e, const ap_op *op, int operand, const ap_dims *starts,
                          const ap_index *at, int otherwise) {
  const ap_type *part = op->tensors[operand];
  ap_index there[AP_MAX_DIMS];
  int inside = AP_ALWAYS;
  for (int dim = 0; dim < part->rank; dim++) {
    there[dim] = at[dim];
    there[dim].offset -= starts->at[dim];
    if (part->shape[dim] != ap_result_of(op)->shape[dim])
      inside = ap_element_both(e, inside, ap_index_guard(e, &there[dim], part, dim));
  }
  if (inside == AP_NEVER)
    return otherwise;
  return ap_element_select(e, part->dtype, inside, ap_element_read(e, op, operand, there),
                           otherwise);
}

static int pad_element(ap_element *e, const ap_op *op, const ap_index *at) {
  int zero = ap_element_integer(e, op->tensors[0]->dtype, 0);
  return window_element(e, op, 0, &ap_attr_of(op, "starts")->dims, at, zero);
}

ap_status ap_concat_shape(const ap_op *op, ap_type *results, ap_error *err) {
  int64_t along = ap_attr_of(op, "dim")->number;
  AP_TRY(ap_expect_dim(op->tensors[0], along, err));
  results[0] = *op->tensors[0];
  for (int i = 1; i < op->num_operands; i++) {
    ap_type part = *op->tensors[i];
    AP_TRY(ap_expect_same_dtype(&results[0], &part, err));
    results[0].shape[along] += part.shape[along];
    part.shape[along] = results[0].shape[along];
    if (!ap_type_same_shape(&part, &results[0]))
      return ap_fail(err, AP_INVALID, "cannot join %s and %s along dim %" PRId64,
                     ap_shape_phrase(op->tensors[0]).text, ap_shape_phrase(op->tensors[i]).text,
                     along);
  }
  return AP_OK;
}

static void concat_gradient(ap_backward *g) {
  int64_t along = ap_attr_of(g->op, "dim")->number;
  ap_dims starts = {.count = g->op->tensors[0]->rank};
  for (int i = 0; i < g->op->num_operands; i++) {
    if (ap_wants(g, i))
      g->grads[i] = build_window(g, starts, g->op->tensors[i]);
    starts.at[along] += g->op->tensors[i]->shape[along];
  }
}

static int concat_element(ap_element *e, const ap_op *op, const ap_index *at) {
  int64_t along = ap_attr_of(op, "dim")->number;
  ap_dims starts = {0};
  int node = ap_element_integer(e, op->tensors[0]->dtype, 0);
  for (int i = 0; i < op->num_operands; i++) {
    node = window_element(e, op, i, &starts, at, node);
    starts.at[along] += op->tensors[i]->shape[along];
  }
  return node;
}

const ap_op_def ap_view_rows[] = {
    {.name = "ap.reshape",
     .form = AP_FORM_RESHAPE,
     AP_TAKES(1),
     .shape = reshape_shape,
     .rule = reshape_rule,
     .gradient = reshape_gradient},
    {.name = "ap.broadcast",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .shape = broadcast_shape,
     .rule = ap_linear_rule,
     .gradient = broadcast_gradient,
     .element = broadcast_element,
     .repeats_operand = true},
    {.name = "ap.transpose",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = {{.name = "perm", .kind = AP_ATTR_INTS}},
     .shape = transpose_shape,
     .rule = transpose_rule,
     .gradient = transpose_gradient,
     .element = transpose_element,
     .permutes = true},
    {.name = "ap.slice",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = {{.name = "starts", .kind = AP_ATTR_INTS}, {.name = "ends", .kind = AP_ATTR_INTS}},
     .shape = slice_shape,
     .rule = window_rule,
     .gradient = slice_gradient,
     .element = slice_element,
     .resize = slice_resize,
     .slices = true},
    {.name = "ap.pad",
     .form = AP_FORM_VIEW,
     AP_TAKES(1),
     .attrs = {{.name = "starts", .kind = AP_ATTR_INTS}},
     .shape = pad_shape,
     .rule = window_rule,
     .gradient = pad_gradient,
     .element = pad_element},
    {.name = "ap.concat",
     .form = AP_FORM_VIEW,
     .min_operands = 1,
     .max_operands = AP_MAX_OPERANDS,
     .attrs = {{.name = "dim", .kind = AP_ATTR_INT}},
     .shape = ap_concat_shape,
     .rule = window_rule,
     .gradient = concat_gradient,
     .element = concat_element,
     .joins = true},
    {0},
};
