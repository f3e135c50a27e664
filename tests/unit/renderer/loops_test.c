/* Fused loops, in the shapes that lead each target to each way of sharing out the work. */
#include <math.h>

#include "tests/unit/renderer/draft.h"

typedef struct matrix {
  const char *name;
  ap_dtype dtype;
  dim rows, columns;
} matrix;

static const matrix matrices[] = {
    {"aligned", AP_F32, {5}, {64}},          {"odd", AP_F32, {3}, {37}},
    {"narrow", AP_F32, {300}, {3}},          {"wide", AP_F32, {2}, {1100}},
    {"one long row", AP_F32, {1}, {140004}}, {"bf16", AP_BF16, {9}, {72}},
    {"uneven", AP_BF16, {2, 3}, {45, 50}},   {"uneven long rows", AP_F32, {2, 3}, {70001, 140000}},
    {"no rows", AP_F32, {0, 3}, {8}},        {"no columns", AP_F32, {3}, {0, 40}},
};

static int64_t elements(const matrix *m) { return room_of(m->rows) * room_of(m->columns); }

static draft *draft_over(const matrix *m, ap_extent *out_width) {
  draft *d = new_draft(m->name);
  add_row_dim(d, m->rows);
  *out_width = extent_of(d->kernel_case, m->columns);
  return d;
}

/* x = keep ? x * scale[row] + bias[column] : column, in place, with a comparison beside it. */
START_TEST(maps) {
  for (const matrix *m = matrices; m < matrices + AP_COUNT(matrices); m++) {
    ap_extent width;
    draft *d = draft_over(m, &width);
    int x = input(d, m->dtype, elements(m), -2, 2), keep = input(d, AP_I1, elements(m), 0, 2);
    int scale = input(d, AP_F32, room_of(m->rows), 1, 2);
    int bias = input(d, AP_F32, room_of(m->columns), -1, 1);
    int y = output(d, m->dtype, elements(m), m->dtype == AP_F32 ? 3e-7 : 0.02);
    int less = output(d, AP_I1, elements(m), 0);
    tensor *buffers = d->kernel_case->buffers;
    buffers[y].is_alias = true;
    memcpy(buffers[y].expected, buffers[x].before, (size_t)elements(m) * sizeof(double));

    begin_loop(d, 0, width);
    int row = leaf(d, AP_NODE_ROW, 0), value = load(d, row_of(d, x, row, width));
    int added = load(d, (ap_access){bias, integer(d, 0), 1, 0});
    int scaled = FORMULA(d, m->dtype, "$0 * $1", value, load(d, element_of(scale, row)));
    int column = FORMULA(d, m->dtype, "(float)$0", leaf(d, AP_NODE_COLUMN, 0));
    FORMULA(d, AP_F32, "ap_exp($0)", value);
    store(d, row_of(d, y, row, width),
          FORMULA(d, m->dtype, "$0 ? $1 : $2", load(d, row_of(d, keep, row, width)),
                  FORMULA(d, m->dtype, "$0 + $1", scaled, added), column));
    store(d, row_of(d, less, row, width), FORMULA(d, AP_I1, "$0 < $1", value, added));
    finish(d);
    ck_assert_ptr_null(strstr(d->kernel_case->launches.kernels[0].source, "ap_exp"));
  }
  run_cases();
}

START_TEST(softmaxes) {
  for (const matrix *m = matrices; m < matrices + AP_COUNT(matrices); m++) {
    ap_extent width;
    draft *d = draft_over(m, &width);
    int x = input(d, m->dtype, elements(m), -3, 3);
    int y = output(d, m->dtype, elements(m), 0), lse = output(d, AP_F32, room_of(m->rows), 1e-6);
    d->kernel_case->buffers[y].relative += 1e-6;
    plant(d, x, 1, -INFINITY);

    begin_loop(d, 0, width);
    int row = leaf(d, AP_NODE_ROW, 0);
    ap_access source = row_of(d, x, row, width);
    int maximum = accumulate(d, AP_MAX, load(d, source));
    begin_loop(d, 0, width);
    int top = leaf(d, AP_NODE_ACCUMULATOR, maximum);
    int sum = accumulate(
        d, AP_SUM,
        FORMULA(d, AP_F32, "ap_exp($0)", FORMULA(d, AP_F32, "$0 - $1", load(d, source), top)));
    begin_once(d);
    int total = leaf(d, AP_NODE_ACCUMULATOR, sum);
    store(d, element_of(lse, row),
          FORMULA(d, AP_F32, "$0 + $1", top, FORMULA(d, AP_F32, "ap_log($0)", total)));
    begin_loop(d, 0, width);
    int weight =
        FORMULA(d, AP_F32, "ap_exp($0)", FORMULA(d, AP_F32, "$0 - $1", load(d, source), top));
    store(d, row_of(d, y, row, width), FORMULA(d, m->dtype, "$0 / $1", weight, total));
    finish(d);
    ck_assert_int_eq(d->kernel_case->launches.count, room_of(m->columns) > 100000 ? 3 : 1);
  }
  run_cases();
}

/* Each dtype under each of its reductions. The last row holds a NaN, if it is not the only one. */
START_TEST(accumulators) {
  for (const matrix *m = matrices; m < matrices + AP_COUNT(matrices); m++) {
    ap_extent width;
    draft *d = draft_over(m, &width);
    const ap_dtype dtypes[] = {m->dtype, AP_I64, AP_I1};
    int inputs[] = {input(d, m->dtype, elements(m), 1, 2), input(d, AP_I64, elements(m), -9e9, 1e9),
                    input(d, AP_I1, elements(m), 0, 1.02)};
    if (m->rows.size > 1 && m->columns.size > 0)
      plant(d, inputs[0], m->rows.size * m->columns.size - 2, NAN);
    begin_loop(d, 0, width);
    int row = leaf(d, AP_NODE_ROW, 0);
    for (int i = 0; i < AP_COUNT(inputs); i++) {
      int value = load(d, row_of(d, inputs[i], row, width));
      for (int reduction = dtypes[i] == AP_I1 ? AP_MAX : AP_SUM; reduction <= AP_MIN; reduction++)
        accumulate(d, reduction, value);
    }
    begin_once(d);
    for (int a = 0; a < d->loops.num_accumulators; a++)
      store(d, element_of(output(d, d->accumulators[a].dtype, room_of(m->rows), 0), row),
            leaf(d, AP_NODE_ACCUMULATOR, a));
    finish(d);
  }
  run_cases();
}

/* A float total would be off in its fourth digit. */
static void draft_long_sum(void) {
  enum { COUNT = 3000001 };
  draft *d = new_draft("long sum");
  int x = input(d, AP_F32, COUNT, 0.1, 0.1), y = output(d, AP_F32, 1, 0);
  begin_loop(d, 0, (ap_extent){COUNT, AP_NO_CUT});
  int zero = integer(d, 0), sum = accumulate(d, AP_SUM, load(d, (ap_access){x, zero, 1, 0}));
  begin_once(d);
  store(d, element_of(y, zero), leaf(d, AP_NODE_ACCUMULATOR, sum));
  finish(d);
  ck_assert_int_eq(d->kernel_case->launches.count, 2);
}

/* y = [x's columns backwards, then a constant], and a sum that takes in both pieces and one more
 * term. */
static void draft_concat(const char *name, int64_t first, int64_t second, bool sums) {
  enum { OUTER = 2, INNER = 3, ROWS = OUTER * INNER };
  draft *d = new_draft(name);
  add_row_dim(d, (dim){OUTER});
  add_row_dim(d, (dim){INNER});
  ap_extent width = {first + second, AP_NO_CUT}, piece = {first, AP_NO_CUT};
  int x = input(d, AP_F32, ROWS * first, 0, 1), y = output(d, AP_F32, ROWS * width.largest, 0);
  begin_loop(d, 0, piece);
  int outer = FORMULA(d, AP_I64, "$0 * $1", leaf(d, AP_NODE_ROW, 0), integer(d, INNER));
  int row = FORMULA(d, AP_I64, "$0 + $1", outer, leaf(d, AP_NODE_ROW, 1));
  int last = FORMULA(d, AP_I64, "$0 + $1", row_of(d, x, row, piece).base, integer(d, first - 1));
  int value = load(d, (ap_access){x, last, -1, 1});
  ap_access target = row_of(d, y, row, width);
  store(d, target, value);
  int sum = sums ? accumulate(d, AP_SUM, value) : -1;
  begin_loop(d, first, width);
  int padding = FORMULA(d, AP_F32, "0x1.8p+0f", -1);
  store(d, target, padding);
  if (sums) {
    add_to(d, sum, padding);
    begin_once(d);
    add_to(d, sum, padding);
    begin_once(d);
    store(d, element_of(output(d, AP_F32, ROWS, 0), row), leaf(d, AP_NODE_ACCUMULATOR, sum));
  }
  finish(d);
}

/* The second pass reads what other lanes stored in the first. */
static void draft_reread(const char *name, int64_t columns) {
  draft *d = new_draft(name);
  add_row_dim(d, (dim){3});
  ap_extent width = {columns, AP_NO_CUT};
  int x = input(d, AP_F32, 3 * columns, 0, 1);
  int y = output(d, AP_F32, 3 * columns, 0), z = output(d, AP_F32, 3 * columns, 0);
  begin_loop(d, 0, width);
  int row = leaf(d, AP_NODE_ROW, 0);
  ap_access stored = row_of(d, y, row, width);
  store(d, stored, load(d, row_of(d, x, row, width)));
  begin_loop(d, 0, width)->reads_earlier_stores = true;
  int last = FORMULA(d, AP_I64, "$0 + $1", stored.base, integer(d, columns - 1));
  store(d, row_of(d, z, row, width), load(d, (ap_access){y, last, -1, 1}));
  finish(d);
}

/* Every column uses the row's counter, which a pass that is not a loop then raises in place. */
static void draft_counter(const char *name, int64_t columns) {
  draft *d = new_draft(name);
  add_row_dim(d, (dim){2});
  ap_extent width = {columns, AP_NO_CUT};
  int before = input(d, AP_F32, 2, 1, 9), after = output(d, AP_F32, 2, 0);
  int y = output(d, AP_F32, 2 * columns, 0);
  d->kernel_case->buffers[after].is_alias = true;
  begin_once(d);
  int row = leaf(d, AP_NODE_ROW, 0), counter = load(d, element_of(before, row));
  store(d, element_of(after, row), FORMULA(d, AP_F32, "$0 + $1", counter, counter));
  begin_loop(d, 0, width);
  store(d, row_of(d, y, row, width), counter);
  finish(d);
}

/* The second pass starts later than the first, and stores over what both of them load. */
static void draft_overwrite(const char *name, int64_t columns) {
  draft *d = new_draft(name);
  ap_extent width = {columns, AP_NO_CUT};
  int x = input(d, AP_F32, columns, 1, 2);
  int copy = output(d, AP_F32, columns, 0), doubled = output(d, AP_F32, columns, 0);
  tensor *buffers = d->kernel_case->buffers;
  buffers[doubled].is_alias = true;
  memcpy(buffers[doubled].expected, buffers[x].before, (size_t)columns * sizeof(double));
  begin_loop(d, 0, width);
  int zero = integer(d, 0);
  store(d, (ap_access){copy, zero, 1, 0}, load(d, (ap_access){x, zero, 1, 0}));
  begin_loop(d, columns / 2, width);
  int value = load(d, (ap_access){x, zero, 1, 0});
  store(d, (ap_access){doubled, zero, 1, 0}, FORMULA(d, AP_F32, "$0 + $1", value, value));
  finish(d);
}

static void draft_gather(const char *name, double planted_id) {
  enum { IDS = 70, TABLE = 11 };
  draft *d = new_draft(name);
  ap_extent width = extent_of(d->kernel_case, (dim){IDS - 1, IDS});
  int ids = input(d, AP_I64, IDS, 0, TABLE), table = input(d, AP_BF16, TABLE, -1, 1);
  int y = output(d, AP_F32, IDS, 0), global = output(d, AP_I64, INT64_C(2) * IDS, 0);
  plant(d, ids, 40, planted_id);
  begin_loop(d, 0, width);
  int zero = integer(d, 0), id = load(d, (ap_access){ids, zero, 1, 0});
  int checked = FORMULA(d, AP_I64, "ap_check_index(control, $0, $1)", id, integer(d, TABLE));
  store(d, (ap_access){y, zero, 1, 0}, load(d, element_of(table, checked)));
  int offset = leaf(d, AP_NODE_CUT_OFFSET, width.cut);
  store(d, (ap_access){global, zero, 2, 0},
        FORMULA(d, AP_I64, "$0 + $1", offset, leaf(d, AP_NODE_COLUMN, 0)));
  finish(d);
  ck_assert_int_eq(d->kernel_case->expected_control.faulted, planted_id < 0 || planted_id >= TABLE);
}

static void draft_scalar(void) {
  draft *d = new_draft("scalar");
  d->kernel_case->control = (ap_control){.step = 37, .learning_rate = 0.25};
  int x = input(d, AP_F32, 1, 0.9, 0.9), y = output(d, AP_F32, 1, 0);
  begin_once(d);
  int zero = integer(d, 0);
  int power = FORMULA(d, AP_F32, "ap_power($0, control->step)", load(d, element_of(x, zero)));
  store(d, element_of(y, zero),
        FORMULA(d, AP_F32, "$0 * $1", power, FORMULA(d, AP_F32, "control->learning_rate", -1)));
  finish(d);
}

START_TEST(passes) {
  draft_long_sum();
  draft_concat("aligned pieces", 32, 16, false);
  draft_concat("odd pieces", 33, 7, false);
  draft_concat("long pieces", 17001, 5, false);
  draft_concat("summed pieces", 33, 7, true);
  draft_concat("long summed pieces", 135000, 8, true);
  draft_reread("short reread", 100);
  draft_reread("long reread", 20000);
  draft_counter("short counter", 100);
  draft_counter("long counter", 20000);
  draft_overwrite("short overwrite", 104);
  draft_overwrite("long overwrite", 40008);
  draft_gather("valid ids", 10);
  draft_gather("large id", 11);
  draft_gather("negative id", -1);
  draft_scalar();
  run_cases();
}

START_TEST(reductions_across_rows) {
  static const struct {
    const char *name;
    ap_dtype dtype;
    ap_reduction reduction;
    dim rows[3], columns;
    uint32_t reduced;
  } cases[] = {
      {"all rows", AP_F32, AP_SUM, {{2}, {3}, {5}}, {64}, 7},
      {"around a kept dim", AP_BF16, AP_SUM, {{4}, {3}, {5}}, {40}, 5},
      {"between kept dims", AP_F32, AP_MAX, {{2}, {7}, {3}}, {601}, 2},
      {"many rows", AP_F32, AP_SUM, {{2}, {1}, {40001}}, {5}, 6},
      {"many uneven rows", AP_F32, AP_SUM, {{1, 2}, {2}, {301, 400}}, {513, 1030}, 6},
      {"integers", AP_I64, AP_MIN, {{3}, {70}, {1}}, {6}, 6},
      {"any", AP_I1, AP_MAX, {{2}, {3}, {1}}, {50}, 1},
      {"no terms", AP_F32, AP_MAX, {{0, 300}, {2}, {1}}, {8}, 1},
      {"no columns", AP_F32, AP_SUM, {{5}, {2}, {1}}, {0, 8}, 1},
  };
  for (int i = 0; i < AP_COUNT(cases); i++) {
    draft *d = new_draft(cases[i].name);
    int64_t terms = room_of(cases[i].columns), results = terms;
    for (int r = 0; r < 3; r++) {
      add_row_dim(d, cases[i].rows[r]);
      terms *= room_of(cases[i].rows[r]);
      results *= cases[i].reduced >> r & 1 ? 1 : room_of(cases[i].rows[r]);
    }
    d->loops.reduced_rows = cases[i].reduced;
    ap_extent width = extent_of(d->kernel_case, cases[i].columns);
    int x = input(d, cases[i].dtype, terms, 0, cases[i].dtype == AP_I1 ? 1.4 : 1000);
    output(d, cases[i].dtype, results, 0);
    begin_loop(d, 0, width);
    int row = leaf(d, AP_NODE_ROW, 0);
    for (int r = 1; r < 3; r++) {
      int first = row_of(d, x, row, d->loops.rows[r]).base;
      row = FORMULA(d, AP_I64, "$0 + $1", first, leaf(d, AP_NODE_ROW, r));
    }
    accumulate(d, cases[i].reduction, load(d, row_of(d, x, row, width)));
    finish(d);
  }
  run_cases();
}

/* 4097^2 is 2^24 + 2^13 + 1, whose last 1 only a fused multiply-add keeps. */
static void draft_contraction(const char *formula, bool product_first, bool may_contract) {
  enum { COUNT = 8 };
  draft *d = new_draft(formula);
  d->loops.may_contract = may_contract;
  bool adds = strchr(formula, '+');
  double rounded = adds ? -0x1.002p24 : 0x1.002p24;
  int x = input(d, AP_F32, COUNT, 4097, 4097), z = input(d, AP_F32, COUNT, rounded, rounded);
  int y = output(d, AP_F32, COUNT, 0);
  begin_loop(d, 0, (ap_extent){COUNT, AP_NO_CUT});
  int zero = integer(d, 0), factor = load(d, (ap_access){x, zero, 1, 0});
  int product = FORMULA(d, AP_F32, "$0 * $1", factor, factor);
  int other = load(d, (ap_access){z, zero, 1, 0});
  store(d, (ap_access){y, zero, 1, 0},
        FORMULA(d, AP_F32, formula, product_first ? product : other,
                product_first ? other : product));
  finish(d);
  if (!may_contract || tested_renderer() == ap_renderer_of(AP_TARGET_CPU))
    memset(d->kernel_case->buffers[y].expected, 0, COUNT * sizeof(double));
}

START_TEST(contraction) {
  for (int i = 0; i < 8; i++)
    draft_contraction(i & 1 ? "$0 + $1" : "$0 - $1", i & 2, i & 4);
  run_cases();
}

/* One sum of `count` terms: `first`, then `rest` again and again, then `last`. It runs along a row
 * or, with a width of 1, across rows. */
static void draft_hard_sum(const char *name, bool across, int64_t count, double first, double rest,
                           double last) {
  draft *d = new_draft(name);
  int x = input(d, AP_F32, count, rest, rest), y = output(d, AP_F32, 1, 0);
  plant(d, x, 0, first);
  plant(d, x, count - 1, last);
  if (across) {
    add_row_dim(d, (dim){count});
    d->loops.reduced_rows = 1;
  }
  begin_loop(d, 0, (ap_extent){across ? 1 : count, AP_NO_CUT});
  int base = across ? leaf(d, AP_NODE_ROW, 0) : integer(d, 0);
  int sum = accumulate(d, AP_SUM, load(d, (ap_access){x, base, 1, across}));
  if (!across) {
    begin_once(d);
    store(d, element_of(y, base), leaf(d, AP_NODE_ACCUMULATOR, sum));
  }
  finish(d);
}

START_TEST(hard_sums) {
  for (int across = 0; across < 2; across++) {
    for (int64_t count = 8; count < 100000; count *= 80) {
      draft_hard_sum("cancellation", across, count, 0x1p30, 0.375, -0x1p30);
      draft_hard_sum("an infinity", across, count, -INFINITY, 1, 1);
      draft_hard_sum("both infinities", across, count, INFINITY, 1, -INFINITY);
      draft_hard_sum("the largest float", across, count, -0x1.8p104, 0, 0x1.fffffep127);
    }
  }
  run_cases();
}

START_TEST(refusals) {
  ap_error err;
  ap_launches launches;
  draft *d = new_draft("refused");
  begin_once(d);
  int wrong = FORMULA(d, AP_F32, "$0 + $1", integer(d, 1));
  ASSERT_REFUSED(tested_renderer()->loops(&d->loops, &test_arena, &err, &launches),
                 "'$0 + $1' names an argument beyond its 1");
  d->nodes[wrong].formula = "$0";
  add_row_dim(d, (dim){INT64_C(1) << 40});
  add_row_dim(d, (dim){INT64_C(1) << 40});
  ASSERT_REFUSED(tested_renderer()->loops(&d->loops, &test_arena, &err, &launches), "too large");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("loops");
  TCase *tests = add_test_case(suite);
  tcase_add_test(tests, maps);
  tcase_add_test(tests, softmaxes);
  tcase_add_test(tests, accumulators);
  tcase_add_test(tests, passes);
  tcase_add_test(tests, reductions_across_rows);
  tcase_add_test(tests, contraction);
  tcase_add_test(tests, hard_sums);
  tcase_add_test(tests, refusals);
  return suite;
}
