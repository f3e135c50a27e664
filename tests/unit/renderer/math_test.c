/* The functions that formulas may use, over all magnitudes and at the edges. */
#include <float.h>
#include <math.h>

#include "tests/unit/renderer/draft.h"

enum { SWEPT = 1 << 16, COUNT = 2 * SWEPT };

/* Half of the inputs step through all bit patterns, and half lie where the functions bend. */
static int sweep(draft *d, double reach) {
  const double edges[] = {0,       -0.0,     INFINITY,   -INFINITY, NAN,     FLT_MAX,   -FLT_MAX,
                          FLT_MIN, 0x1p-149, 0x1.01p0,   0x1.03p0,  1,       -1,        0.625,
                          4,       88.7228f, 88.722839f, -103.9f,   -104.1f, 0x1.ffp127};
  int x = input(d, AP_F32, COUNT, -reach, reach);
  for (uint32_t i = 0; i < SWEPT; i++) {
    uint32_t bits = i << 16 | (i * 40503 & 0xffff);
    float value;
    memcpy(&value, &bits, sizeof value);
    plant(d, x, i, value);
  }
  for (int i = 0; i < AP_COUNT(edges); i++)
    plant(d, x, SWEPT + i, edges[i]);
  return x;
}

static ap_access whole(draft *d, int buffer) { return (ap_access){buffer, integer(d, 0), 1, 0}; }

/* `units` are the allowed error, in 2^-23 of the result. */
static void draft_function(const char *text, double reach, double units) {
  draft *d = new_draft(text);
  int x = sweep(d, reach), other = input(d, AP_F32, COUNT, -1, 1);
  int y = output(d, AP_F32, COUNT, units > 0 ? 0x1p-149 : 0);
  plant(d, other, SWEPT + 1, NAN);
  begin_loop(d, 0, (ap_extent){COUNT, AP_NO_CUT});
  store(d, whole(d, y), FORMULA(d, AP_F32, text, load(d, whole(d, x)), load(d, whole(d, other))));
  finish(d);
  tensor *result = &d->kernel_case->buffers[y];
  result->relative = units * 0x1p-23;
  for (int i = 0; i < COUNT; i++)
    if (units == 0 || result->expected[i] > FLT_MAX)
      result->expected[i] = round_to(AP_F32, result->expected[i]);
}

static void draft_rounding(void) {
  draft *d = new_draft("rounding to bf16");
  int x = sweep(d, 3), y = output(d, AP_BF16, COUNT, 0);
  d->kernel_case->buffers[y].relative = 0;
  begin_loop(d, 0, (ap_extent){COUNT, AP_NO_CUT});
  store(d, whole(d, y), FORMULA(d, AP_BF16, "$0", load(d, whole(d, x))));
  finish(d);
}

/* Returns the first number that the reference draws. */
static double draft_uniform(const char *name, ap_control control, int64_t id, int64_t first) {
  enum { DRAWS = 1000 };
  draft *d = new_draft(name);
  d->kernel_case->control = control;
  int y = output(d, AP_F32, DRAWS, 0);
  d->kernel_case->buffers[y].relative = 0;
  begin_loop(d, 0, (ap_extent){DRAWS, AP_NO_CUT});
  int index = FORMULA(d, AP_I64, "$0 + $1", integer(d, first), leaf(d, AP_NODE_COLUMN, 0));
  store(d, whole(d, y), FORMULA(d, AP_F32, "ap_uniform(control, $0, $1)", integer(d, id), index));
  finish(d);
  return d->kernel_case->buffers[y].expected[0];
}

START_TEST(functions) {
  draft_function("ap_exp($0)", 110, 1.5);
  draft_function("ap_log($0)", 3, 1.5);
  draft_function("ap_tanh($0)", 5, 1.5);
  draft_function("ap_erf($0)", 5, 1.5);
  draft_function("ap_sin($0)", 100, 1);
  draft_function("ap_cos($0)", 100, 1);
  draft_function("ap_floor($0)", 5, 0);
  draft_function("ap_sqrt($0)", 9, 0);
  draft_function("ap_max($0, $1)", 1, 0);
  draft_function("ap_min($0, $1)", 1, 0);
  draft_rounding();
  run_cases();
}

/* Philox4x32-10 of a zero counter and key is known to begin with 0x6627e8d5. */
START_TEST(random_numbers) {
  ck_assert_double_eq(draft_uniform("known answer", (ap_control){0}, 0, 0), 0x6627e8p-24);
  draft_uniform("every input", (ap_control){.step = 12, .seed = -0x123456789abc}, 7,
                (INT64_C(3) << 32) - 500);
  run_cases();
}

Suite *test_suite(void) {
  Suite *suite = suite_create("math");
  TCase *tests = add_test_case(suite);
  tcase_add_test(tests, functions);
  tcase_add_test(tests, random_numbers);
  return suite;
}
