/* A declared op's rule: its text, and the shapes and factors that follow from it. */
#include "ir/declared/declared.h"
#include "ir/ops/rows.h"

static bool is_letter(char c) { return c >= 'a' && c <= 'z'; }

static bool skip(const char **at, const char *word) {
  *at += strspn(*at, " ");
  bool found = strncmp(*at, word, strlen(word)) == 0;
  *at += found ? strlen(word) : 0;
  return found;
}

static ap_status parse_term(const char **at, ap_error *err, ap_term *term) {
  term->has_dots = skip(at, "...");
  for (; skip(at, "") && is_letter(**at); ++*at) {
    if (term->count == AP_MAX_DIMS)
      return ap_fail(err, AP_INVALID, "a tensor is over the limit of %d dims", AP_MAX_DIMS);
    term->letters[term->count++] = **at - 'a';
    term->set |= 1U << (**at - 'a');
  }
  if (!skip(at, ":"))
    return AP_OK;
  term->has_dtype = true;
  /* In this order, "i1" is not taken for the start of another name. */
  for (term->dtype = AP_F32; term->dtype <= AP_I1; term->dtype++)
    if (skip(at, ap_dtype_name(term->dtype)))
      return AP_OK;
  return ap_fail(err, AP_INVALID, "expected f32, bf16, i64 or i1 at '%.40s'", *at);
}

static ap_status parse_terms(ap_declared *d, const char **at, int *count, ap_error *err) {
  do {
    if (d->num_operands + d->num_results == AP_MAX_DECLARED_TENSORS ||
        d->num_results == AP_MAX_RESULTS)
      return ap_fail(err, AP_INVALID, "it is over the limit of %d tensors or %d results",
                     AP_MAX_DECLARED_TENSORS, AP_MAX_RESULTS);
    AP_TRY(parse_term(at, err, &d->terms[d->num_operands + d->num_results]));
    ++*count;
  } while (skip(at, ","));
  return AP_OK;
}

static ap_status parse_letters(const char *text, ap_letters known, const char *field, ap_error *err,
                               ap_letters *out_set) {
  for (; text && skip(&text, "") && *text; text++) {
    if (!is_letter(*text) || !(known >> (*text - 'a') & 1))
      return ap_fail(err, AP_INVALID, "it lacks the '%c' that `%s` lists", *text, field);
    *out_set |= 1U << (*text - 'a');
  }
  return AP_OK;
}

static char first_of(ap_letters set) { return (char)('a' + __builtin_ctz(set)); }

/* -1 if there is none. */
static int size_attribute(const ap_declared *d, int letter) {
  for (int i = 0; i < AP_MAX_OP_ATTRIBUTES && d->spec.attributes[i]; i++)
    if (d->spec.attributes[i][0] == 'a' + letter && !d->spec.attributes[i][1])
      return i;
  return -1;
}

static ap_status check_term(const ap_declared *d, const ap_term *term, bool is_result,
                            ap_letters read, ap_error *err) {
  ap_letters seen = 0;
  for (int i = 0; i < term->count; i++) {
    int letter = term->letters[i];
    if ((seen & ~d->whole) >> letter & 1)
      return ap_fail(err, AP_INVALID, "a tensor has '%c' twice, so it must be whole", 'a' + letter);
    seen |= 1U << letter;
    if (!(read >> letter & 1) && (size_attribute(d, letter) < 0 || !(d->whole >> letter & 1)))
      return ap_fail(err, AP_INVALID,
                     "no operand has '%c', so it must be whole, and the name of an attribute",
                     'a' + letter);
  }
  ap_letters lost = read & ~term->set & ~d->whole & ~d->summed;
  if (is_result && lost)
    return ap_fail(err, AP_INVALID, "a result lacks '%c', so it must be whole or summed",
                   first_of(lost));
  return AP_OK;
}

ap_status ap_parse_rule(ap_declared *d, ap_error *err) {
  const char *at = d->spec.rule;
  AP_TRY(parse_terms(d, &at, &d->num_operands, err));
  if (!skip(&at, "->"))
    return ap_fail(err, AP_INVALID, "expected a small letter, ',' or '->' at '%.40s'", at);
  AP_TRY(parse_terms(d, &at, &d->num_results, err));
  if (*at)
    return ap_fail(err, AP_INVALID, "expected a small letter or ',' at '%.40s'", at);

  ap_letters read = 0, all = 0;
  bool has_dots = false;
  for (int i = 0; i < d->num_operands + d->num_results; i++) {
    all |= d->terms[i].set;
    read |= i < d->num_operands ? d->terms[i].set : 0;
    has_dots |= i < d->num_operands && d->terms[i].has_dots;
    if (i >= d->num_operands && d->terms[i].has_dots != has_dots)
      return ap_fail(err, AP_INVALID, "results have '...' if and only if an operand has");
  }
  if (__builtin_popcount(all) > AP_MAX_FACTORS - AP_MAX_DIMS)
    return ap_fail(err, AP_INVALID, "it is over the limit of %d letters",
                   AP_MAX_FACTORS - AP_MAX_DIMS);
  AP_TRY(parse_letters(d->spec.whole, all, "whole", err, &d->whole));
  AP_TRY(parse_letters(d->spec.summed, all, "summed", err, &d->summed));
  if (d->whole & d->summed)
    return ap_fail(err, AP_INVALID, "'%c' is both whole and summed",
                   first_of(d->whole & d->summed));
  for (int i = 0; i < d->num_operands + d->num_results; i++)
    AP_TRY(check_term(d, &d->terms[i], i >= d->num_operands, read, err));
  return AP_OK;
}

/* The sizes of letters are -1 until an operand gives them. */
static ap_status match_operand(const ap_op *op, int operand, ap_type *dots, int64_t *sizes,
                               ap_error *err) {
  const ap_term *term = &ap_declared_of(op)->terms[operand];
  ap_type type = *op->tensors[operand];
  int first = ap_count_dots(op, operand);
  if (first < 0 || (first > 0 && !term->has_dots))
    return ap_fail(err, AP_INVALID, "needs %s%d dims in operand %d, not %s",
                   term->has_dots ? "at least " : "", term->count, operand,
                   ap_shape_phrase(&type).text);
  if (term->has_dtype && type.dtype != term->dtype)
    return ap_fail(err, AP_INVALID, "needs %s for operand %d, not %s", ap_dtype_name(term->dtype),
                   operand, ap_dtype_name(type.dtype));
  for (int i = 0; i < term->count; i++) {
    int64_t *size = &sizes[term->letters[i]];
    if (*size >= 0 && *size != type.shape[first + i])
      return ap_fail(err, AP_INVALID,
                     "has the sizes %" PRId64 " and %" PRId64 " for '%c' in \"%s\"", *size,
                     type.shape[first + i], 'a' + term->letters[i], ap_declared_of(op)->spec.rule);
    *size = type.shape[first + i];
  }
  type.rank = first;
  return ap_broadcast_with(dots, &type, err);
}

static ap_status infer_result(const ap_op *op, const ap_term *term, const int64_t *sizes,
                              ap_error *err, ap_type *result) {
  if (result->rank + term->count > AP_MAX_DIMS)
    return ap_fail(err, AP_INVALID, "has a result over the limit of %d dims", AP_MAX_DIMS);
  result->dtype = term->has_dtype ? term->dtype : op->tensors[0]->dtype;
  if (ap_declared_of(op)->summed & ~term->set && result->dtype == AP_I1)
    return ap_fail(err, AP_INVALID, "cannot sum into an i1 result");
  for (int i = 0; i < term->count; i++) {
    int letter = term->letters[i];
    int64_t size = sizes[letter] >= 0
                       ? sizes[letter]
                       : ap_count_of(op->attrs[size_attribute(ap_declared_of(op), letter)].raw);
    if (size < 0)
      return ap_fail(err, AP_INVALID, "needs the attribute '%c', a size", 'a' + letter);
    result->shape[result->rank++] = size;
  }
  return AP_OK;
}

ap_status ap_declared_shape(const ap_op *op, ap_type *results, ap_error *err) {
  const ap_declared *d = ap_declared_of(op);
  if (op->num_results != d->num_results)
    return ap_fail(err, AP_INVALID, "has %d results, not %d", d->num_results, op->num_results);
  int64_t sizes[AP_NUM_LETTERS];
  memset(sizes, -1, sizeof sizes);
  ap_type dots = {0};
  for (int i = 0; i < op->num_operands; i++)
    AP_TRY(match_operand(op, i, &dots, sizes, err));
  for (int i = 0; i < op->num_results; i++) {
    results[i] = dots;
    AP_TRY(infer_result(op, &d->terms[op->num_operands + i], sizes, err, &results[i]));
  }
  return ap_check_numbers(op, err);
}

/* A sum stays pending only through an op that keeps its precision. */
static bool keeps_dtype(const ap_op *op, uint64_t operands) {
  bool keeps = ap_result_of(op)->dtype != AP_I1;
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    if (i >= op->num_operands || operands >> i & 1)
      keeps &= op->tensors[i]->dtype == ap_result_of(op)->dtype;
  return keeps;
}

void ap_declared_rule(const ap_op *op, ap_rule *rule) {
  const ap_declared *d = ap_declared_of(op);
  ap_factors dots[AP_MAX_DIMS], letters[AP_NUM_LETTERS] = {0};
  const int64_t *wide = ap_result_of(op)->shape;
  int num_dots = ap_count_dots(op, op->num_operands);
  for (int dim = 0; dim < num_dots; dim++)
    dots[dim] = ap_rule_factor(rule, wide[dim]);
  for (int tensor = 0; tensor < op->num_operands + op->num_results; tensor++) {
    const int64_t *shape = op->tensors[tensor]->shape;
    int first = ap_count_dots(op, tensor);
    for (int dim = 0; dim < first; dim++)
      if (shape[dim] == wide[num_dots - first + dim])
        rule->dims[tensor][dim] = dots[num_dots - first + dim];
    for (int i = 0; i < d->terms[tensor].count; i++) {
      int letter = d->terms[tensor].letters[i];
      if (!letters[letter] && !(d->whole >> letter & 1))
        letters[letter] = ap_rule_factor(rule, shape[first + i]);
      rule->dims[tensor][first + i] = letters[letter];
      rule->positional |= ap_reads_position(d, letter) ? letters[letter] : 0;
    }
  }
  for (int i = 0, groups = 0; i < AP_COUNT(d->spec.linear); i++)
    if (d->spec.linear[i] && keeps_dtype(op, d->spec.linear[i]))
      rule->linear[groups++] = d->spec.linear[i];
  rule->is_heavy = d->spec.is_heavy;
}
