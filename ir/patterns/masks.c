#include "ir/patterns/masks.h"

#include <math.h>

#include "base/checked.h"
#include "ir/patterns/matching.h"

enum { MAX_DEPTH = 16, OF_QUERIES = 0, OF_KEYS = 1 };

/* Beside a key that is seen, a score this low has a weight of exactly 0. */
static const double HIDING = -1e9;

ap_mask ap_start_mask(const ap_type *scores) {
  return (ap_mask){
      .scores = *scores, .least = -AP_MAX_ELEMENTS, .most = AP_MAX_ELEMENTS, .hidden = -INFINITY};
}

/* The size of a value in a dim of the scores that it broadcasts to. */
static int64_t size_in(const ap_type *type, int dim) {
  int own = dim - (AP_ATTENTION_DIMS - type->rank);
  return own < 0 ? 1 : type->shape[own];
}

/* The value before any broadcast, and any reshape that only adds leading dims. */
static MlirValue before_broadcasting(ap_builder *b, MlirValue value) {
  ap_op op;
  if (ap_made_by(b, value, "ap.broadcast", &op))
    return before_broadcasting(b, ap_tensor_value(&op, 0));
  if (!ap_made_by(b, value, "ap.reshape", &op) || op.tensors[0]->rank > AP_ATTENTION_DIMS)
    return value;
  for (int dim = 0; dim < AP_ATTENTION_DIMS; dim++)
    if (size_in(op.tensors[0], dim) != size_in(op.tensors[1], dim))
      return value;
  return before_broadcasting(b, ap_tensor_value(&op, 0));
}

static double number_of(ap_builder *b, MlirValue value) {
  return ap_number_of(b, before_broadcasting(b, value));
}

/* Adds `sign` times the value to `sum`: the factors of the two positions, and then a number. */
static bool add_positions(ap_builder *b, const ap_mask *mask, MlirValue value, int sign,
                          double *sum, int depth) {
  ap_op op;
  value = before_broadcasting(b, value);
  if (ap_made_by(b, value, "ap.iota", &op)) {
    const ap_type *line = ap_result_of(&op);
    int dim = AP_ATTENTION_DIMS - line->rank + (int)ap_attr_of(&op, "dim")->number;
    if (dim < AP_TOKENS || size_in(line, dim) != mask->scores.shape[dim])
      return false;
    sum[dim - AP_TOKENS] += sign;
    return true;
  }
  bool subtracts = ap_made_by(b, value, "ap.sub", &op);
  if (subtracts || ap_made_by(b, value, "ap.add", &op))
    return depth < MAX_DEPTH / 2 &&
           add_positions(b, mask, ap_tensor_value(&op, 0), sign, sum, depth + 1) &&
           add_positions(b, mask, ap_tensor_value(&op, 1), subtracts ? -sign : sign, sum,
                         depth + 1);
  sum[2] += sign * ap_number_of(b, value);
  return fabs(sum[2]) < (double)AP_MAX_ELEMENTS;
}

/* Takes in that `sign` * small + `margin` <= large. */
static bool read_bound(ap_builder *b, ap_mask *mask, MlirValue small, int sign, MlirValue large,
                       int margin) {
  double sum[] = {0, 0, margin};
  if (!add_positions(b, mask, small, sign, sum, 0) || !add_positions(b, mask, large, -1, sum, 0) ||
      fabs(sum[OF_KEYS]) != 1 || sum[OF_QUERIES] != -sum[OF_KEYS])
    return false;
  if (sum[OF_KEYS] > 0)
    mask->most = ap_min(mask->most, (int64_t)-sum[2]);
  else
    mask->least = ap_max(mask->least, (int64_t)sum[2]);
  return true;
}

/* An integer's size is written as the larger of it and its negative. */
static bool read_bounds(ap_builder *b, ap_mask *mask, MlirValue small, MlirValue large,
                        int margin) {
  ap_op size, negative;
  if (!ap_made_by(b, before_broadcasting(b, small), "ap.max", &size))
    return read_bound(b, mask, small, 1, large, margin);
  MlirValue x = ap_tensor_value(&size, 0);
  return ap_made_by(b, ap_tensor_value(&size, 1), "ap.neg", &negative) &&
         ap_tensor_value(&negative, 0).ptr == x.ptr && !isnan(number_of(b, large)) &&
         read_bound(b, mask, x, 1, large, margin) && read_bound(b, mask, x, -1, large, margin);
}

static bool is_line(ap_builder *b, const ap_mask *mask, MlirValue value, int side) {
  const ap_type *type = ap_type_of(b, value);
  return size_in(type, AP_HEADS) == 1 && size_in(type, AP_DEPTH - side) == 1 &&
         size_in(type, AP_TOKENS + side) == mask->scores.shape[AP_TOKENS + side];
}

static bool read_documents(ap_builder *b, ap_mask *mask, const ap_op *comparison) {
  for (int i = 0; i < 2 && !mask->ids[0].ptr; i++) {
    MlirValue x = before_broadcasting(b, ap_tensor_value(comparison, i));
    MlirValue y = before_broadcasting(b, ap_tensor_value(comparison, 1 - i));
    if (is_line(b, mask, x, OF_QUERIES) && is_line(b, mask, y, OF_KEYS)) {
      mask->ids[OF_QUERIES] = x;
      mask->ids[OF_KEYS] = y;
      return true;
    }
  }
  return false;
}

static void add_test(ap_mask *mask, ap_mask_test *list, int *count, ap_mask_test test) {
  if (*count == AP_MAX_MASK_TERMS)
    mask->is_too_long = true;
  else
    list[(*count)++] = test;
}

static bool read_comparison(ap_builder *b, ap_mask *mask, const ap_op *op, ap_mask_test test) {
  ap_comparison kind = (ap_comparison)ap_attr_of(op, "kind")->number;
  if (op->tensors[0]->dtype != AP_I64)
    return false;
  if (kind == AP_EQ || kind == AP_NE)
    return (kind == AP_EQ) == test.sees_if && read_documents(b, mask, op);
  int small = (kind == AP_LT || kind == AP_LE) == test.sees_if ? 0 : 1;
  bool is_strict = (kind == AP_LT || kind == AP_GT) == test.sees_if;
  if (!read_bounds(b, mask, ap_tensor_value(op, small), ap_tensor_value(op, 1 - small), is_strict))
    return false;
  add_test(mask, mask->bounds, &mask->num_bounds, test);
  return true;
}

/* The other operand, if one is this number everywhere; otherwise null. */
static MlirValue beside_number(ap_builder *b, const ap_op *op, double number) {
  for (int i = 0; i < 2; i++)
    if (number_of(b, ap_tensor_value(op, i)) == number)
      return ap_tensor_value(op, 1 - i);
  return (MlirValue){0};
}

static void read_test(ap_builder *b, ap_mask *mask, MlirValue value, bool sees_if, int depth) {
  ap_op op;
  ap_mask_test test = {before_broadcasting(b, value), sees_if};
  mask->is_too_long |= depth > MAX_DEPTH;
  if (mask->is_too_long || number_of(b, value) == sees_if)
    return;
  bool is_all =
      ap_made_by(b, test.value, "ap.and", &op) || ap_made_by(b, test.value, "ap.min", &op);
  bool is_any = ap_made_by(b, test.value, "ap.or", &op) || ap_made_by(b, test.value, "ap.max", &op);
  if ((is_all || is_any) && is_all == sees_if) {
    for (int i = 0; i < 2; i++)
      read_test(b, mask, ap_tensor_value(&op, i), sees_if, depth + 1);
  } else if ((is_all || is_any) && beside_number(b, &op, is_all).ptr) {
    read_test(b, mask, beside_number(b, &op, is_all), sees_if, depth + 1);
  } else if (ap_made_by(b, test.value, "ap.xor", &op) && beside_number(b, &op, 1).ptr) {
    read_test(b, mask, beside_number(b, &op, 1), !sees_if, depth + 1);
  } else if (!ap_made_by(b, test.value, "ap.compare", &op) ||
             !read_comparison(b, mask, &op, test)) {
    add_test(mask, mask->tests, &mask->num_tests, test);
  }
}

/* The operand that a select gives where it does not hide, or 0. */
static int read_choice(ap_builder *b, ap_mask *mask, const ap_op *select, bool is_added) {
  for (int kept = 1; kept <= 2; kept++) {
    double other = number_of(b, ap_tensor_value(select, 3 - kept));
    if (!(other <= HIDING) || (is_added && number_of(b, ap_tensor_value(select, kept)) != 0))
      continue;
    mask->num_choices++;
    mask->hidden = fmax(mask->hidden, other);
    read_test(b, mask, ap_tensor_value(select, 0), kept == 1, 0);
    return kept;
  }
  return 0;
}

static void read_addend(ap_builder *b, ap_mask *mask, MlirValue value, int depth) {
  ap_op op;
  value = before_broadcasting(b, value);
  mask->is_too_long |= depth > MAX_DEPTH;
  if (mask->is_too_long || number_of(b, value) == 0)
    return;
  if (ap_made_by(b, value, "ap.add", &op)) {
    for (int i = 0; i < 2; i++)
      read_addend(b, mask, ap_tensor_value(&op, i), depth + 1);
    return;
  }
  /* A cast keeps 0 and -infinity, but might round a finite number to that. */
  bool is_cast = ap_made_by(b, value, "ap.cast", &op) && ap_only_hides(b, value);
  if (ap_made_by(b, is_cast ? ap_tensor_value(&op, 0) : value, "ap.select", &op) &&
      read_choice(b, mask, &op, true))
    return;
  if (mask->num_addends == AP_MAX_MASK_TERMS)
    mask->is_too_long = true;
  else
    mask->addends[mask->num_addends++] = value;
}

void ap_read_added_mask(ap_builder *builder, ap_mask *mask, MlirValue value) {
  read_addend(builder, mask, value, 0);
}

MlirValue ap_read_masked_fill(ap_builder *builder, ap_mask *mask, const ap_op *op) {
  int kept = read_choice(builder, mask, op, false);
  mask->replaces_scores |= kept != 0;
  return kept ? ap_tensor_value(op, kept) : (MlirValue){0};
}

bool ap_only_hides(ap_builder *builder, MlirValue mask) {
  MlirOperation op = ap_producer_of(mask);
  const ap_op_def *def = ap_row_of(builder->program, op);
  if (def && (def->converts || def->repeats_operand || def->reorders || ap_changes_layout(def)))
    return ap_only_hides(builder, mlirOperationGetOperand(op, 0));
  if (def && def->chooses)
    return ap_only_hides(builder, mlirOperationGetOperand(op, 1)) &&
           ap_only_hides(builder, mlirOperationGetOperand(op, 2));
  double number = ap_number_behind(builder, mask);
  return number == 0 || number == -INFINITY;
}

/* False if the bounds are neither a causal mask nor a window. */
static bool take_bounds(const ap_mask *mask, ap_attention_parts *parts) {
  int64_t most = parts->causal ? ap_min(mask->most, 0) : mask->most;
  bool looks_far = mask->least <= 1 - mask->scores.shape[AP_TOKENS];
  if (looks_far && most >= mask->scores.shape[AP_DEPTH] - 1)
    return true;
  if (mask->least > 0 || (most != 0 && most != -mask->least))
    return false;
  parts->causal = most == 0;
  parts->window = looks_far && parts->causal ? 0 : 1 - mask->least;
  return true;
}

static MlirValue before_reshaping(ap_builder *b, MlirValue value) {
  ap_op op;
  return ap_made_by(b, value, "ap.reshape", &op) ? ap_tensor_value(&op, 0) : value;
}

/* A line of the queries or of the keys, as [batch, tokens]. */
static MlirValue build_ids(ap_builder *b, const ap_mask *mask, MlirValue line, int side) {
  int64_t tokens = mask->scores.shape[AP_TOKENS + side];
  MlirValue rows = ap_build_reshape(b, before_reshaping(b, line),
                                    AP_DIMS(size_in(ap_type_of(b, line), AP_BATCH), tokens));
  return ap_build_broadcast(b, rows, AP_DIMS(mask->scores.shape[AP_BATCH], tokens));
}

static MlirValue choose(ap_builder *b, ap_mask_test test, MlirValue seen, MlirValue hidden) {
  return ap_build_select(b, test.value, test.sees_if ? seen : hidden, test.sees_if ? hidden : seen);
}

/* Null if nothing is left. */
static MlirValue build_rest(ap_builder *b, const ap_mask *mask, bool has_bounds) {
  ap_dtype dtype = mask->scores.dtype;
  MlirValue rest = {0};
  for (int i = 0; i < mask->num_addends; i++)
    rest = i == 0 ? mask->addends[i] : AP_ADD(b, rest, mask->addends[i]);
  for (int i = 0; i < mask->num_tests + (has_bounds ? mask->num_bounds : 0); i++) {
    rest = rest.ptr ? rest : ap_build_constant(b, dtype, 0);
    rest = choose(b, i < mask->num_tests ? mask->tests[i] : mask->bounds[i - mask->num_tests], rest,
                  ap_build_constant(b, dtype, -INFINITY));
  }
  return rest;
}

/* For each query of a causal attention, how many keys in its window are no padding. */
static MlirValue count_seen_keys(ap_builder *b, const ap_mask *mask, int64_t window) {
  int64_t rows = mask->scores.shape[AP_BATCH], length = mask->scores.shape[AP_DEPTH];
  MlirValue seen = ap_build_constant(b, AP_I64, 1);
  for (int i = 0; i < mask->num_tests; i++)
    seen = choose(b, mask->tests[i], seen, ap_build_constant(b, AP_I64, 0));
  MlirValue counts = ap_build_scan(b, build_ids(b, mask, seen, OF_KEYS), 1, "sum", false);
  if (window == 0)
    return counts;
  MlirValue earlier = ap_build_slice(b, counts, AP_DIMS(0, 0), AP_DIMS(rows, length - window));
  earlier = AP_BUILD(b, "ap.pad", AP_OPERANDS(earlier), .like = ap_type_of(b, counts),
                     .attrs = {{"starts", .dims = AP_DIMS(0, window)}});
  return AP_SUB(b, counts, earlier);
}

/* Under a finite mask, a query that sees no key weighs them all. Its own attention does that, with
 * ids that hide every key from the other queries, whose tiles are then skipped. */
static MlirValue build_blind_rows(ap_builder *b, ap_attention_parts parts, const ap_mask *mask,
                                  int64_t window) {
  MlirValue counts = count_seen_keys(b, mask, window);
  parts.tensors[AP_QUERY_DOCUMENTS] = counts;
  parts.tensors[AP_KEY_DOCUMENTS] = ap_build_filled(b, ap_type_of(b, counts), 0);
  parts.tensors[AP_MASK] = ap_build_constant(b, mask->scores.dtype, mask->hidden);
  return ap_build_attention_of(b, &parts);
}

static bool sees_itself(ap_builder *b, const ap_mask *mask) {
  return mask->num_tests + mask->num_addends == 0 &&
         mask->scores.shape[AP_TOKENS] <= mask->scores.shape[AP_DEPTH] &&
         before_reshaping(b, mask->ids[0]).ptr == before_reshaping(b, mask->ids[1]).ptr;
}

static bool is_only_padded(ap_builder *b, const ap_mask *mask) {
  bool holds = mask->num_choices == 1 && !mask->replaces_scores && mask->num_addends == 0 &&
               mask->num_tests > 0 && !mask->ids[0].ptr &&
               mask->scores.shape[AP_TOKENS] == mask->scores.shape[AP_DEPTH];
  for (int i = 0; i < mask->num_tests; i++)
    holds &= is_line(b, mask, mask->tests[i].value, OF_KEYS);
  return holds;
}

MlirValue ap_build_structured(ap_builder *builder, ap_attention_parts parts, const ap_mask *mask,
                              const ap_op *like) {
  ap_attention_parts plain = parts;
  bool takes_bounds = take_bounds(mask, &parts);
  bool has_structure = (takes_bounds && mask->num_bounds > 0) || mask->ids[0].ptr;
  bool is_exact = isinf(mask->hidden) || parts.tensors[AP_SINKS].ptr ||
                  (takes_bounds && sees_itself(builder, mask));
  if (mask->is_too_long || !has_structure || plain.window || plain.tensors[AP_KEY_DOCUMENTS].ptr ||
      (!is_exact && !(parts.causal && takes_bounds && is_only_padded(builder, mask))))
    return (MlirValue){0};
  for (int i = 0; i < mask->num_addends; i++)
    if (ap_type_of(builder, mask->addends[i])->dtype != mask->scores.dtype)
      return (MlirValue){0};
  parts.tensors[AP_MASK] = build_rest(builder, mask, !takes_bounds);
  for (int side = 0; side < 2 && mask->ids[side].ptr; side++)
    parts.tensors[AP_QUERY_DOCUMENTS + side] = build_ids(builder, mask, mask->ids[side], side);
  MlirValue out = ap_keeping_f32(ap_build_attention_of(builder, &parts), like);
  if (is_exact)
    return out;
  return AP_ADD(builder, out,
                ap_keeping_f32(build_blind_rows(builder, plain, mask, parts.window), like));
}
