/* Sessions on the CPU: feeding, fetching, faults, the report, and building kernels. */
#include <glob.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "runtime/host/elements.h"
#include "runtime/io/file.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sample.h"

enum { COUNT = 35 };

static ap_plan *one_tensor(const char *name, const char *mesh, ap_dtype dtype, const char *dims) {
  sketch s = {0};
  sketch_bind(&s, name, AP_BINDING_INPUT, sketch_type(sketch_mesh(&s, mesh, NULL), dtype, dims));
  return sketch_finish(&s);
}

static void fetch_seeded(ap_plan *plan, int64_t seed, int64_t data[COUNT]) {
  ap_error err;
  ap_session *session = sketch_open(plan, seed);
  memset(data, 0, COUNT * sizeof *data);
  ASSERT_OK(ap_session_feed_seeded(session, 0, &err));
  ASSERT_OK(ap_session_fetch(session, 0, data, COUNT * ap_dtype_bytes(plan->types->dtype), &err));
  ap_session_close(session);
  ap_plan_destroy(plan);
}

START_TEST(seeded_values_depend_on_seed_and_name_but_not_layout) {
  ap_dtype dtype = (ap_dtype)_i;
  int64_t whole[COUNT], other[COUNT];
  fetch_seeded(one_tensor("a", "x1", dtype, "5 7"), 3, whole);
  fetch_seeded(one_tensor("a", "x4 y2 z2", dtype, "5x 7z"), 3, other);
  ck_assert_mem_eq(whole, other, sizeof whole);
  fetch_seeded(one_tensor("b", "x1", dtype, "5 7"), 3, other);
  ck_assert_mem_ne(whole, other, sizeof whole);
  fetch_seeded(one_tensor("a", "x1", dtype, "5 7"), 4, other);
  ck_assert_mem_ne(whole, other, sizeof whole);
  double least = INFINITY, most = -INFINITY, low = ap_dtype_is_float(dtype) ? -1 : 0;
  double high = dtype == AP_I64 ? 9 : 1;
  for (int i = 0; i < COUNT; i++) {
    least = fmin(least, ap_element_get(dtype, whole, i));
    most = fmax(most, ap_element_get(dtype, whole, i));
  }
  ck_assert(least >= low && most <= high && most - least > 0.7 * (high - low));
}
END_TEST

START_TEST(a_pending_argument_is_fed_in_unequal_shares) {
  static const char *const layouts[] = {"5 7y +x", "5 7y >x", "5 7y <x"};
  ap_dtype dtype = (ap_dtype)_i;
  for (int layout = dtype == AP_I1; layout < AP_COUNT(layouts); layout++) {
    int64_t fed[COUNT] = {0}, fetched[COUNT] = {0}, bytes = COUNT * ap_dtype_bytes(dtype);
    for (int i = 0; i < COUNT; i++)
      if (ap_dtype_is_float(dtype))
        ap_element_set(dtype, fed, i, i == 9 ? -INFINITY : i == 10 ? 3e38 : 0.37 * (i - 20));
      else if (dtype == AP_I64)
        fed[i] = i == 9 ? INT64_MIN : i == 10 ? INT64_MAX : i - 20;
      else
        ((uint8_t *)fed)[i] = i % 3 == 0;
    ap_error err;
    ap_plan *plan = one_tensor("a", "x3 y2", dtype, layouts[layout]);
    ap_session *session = sketch_open(plan, 0);
    ASSERT_OK(ap_session_feed(session, 0, fed, bytes, &err));
    ck_assert_mem_ne(ap_bound_region(&session->ranks[0], 0).data,
                     ap_bound_region(&session->ranks[2], 0).data,
                     (size_t)(20 * ap_dtype_bytes(dtype)));
    ASSERT_OK(ap_session_fetch(session, 0, fetched, bytes, &err));
    for (int i = 0; dtype == AP_F32 && layout == AP_SUM && i < COUNT; i++) {
      double want = ap_element_get(dtype, fed, i);
      if (fabs(ap_element_get(dtype, fetched, i) - want) <= 3e-7 * fabs(want) && isfinite(want))
        ap_element_set(dtype, fetched, i, want);
    }
    ck_assert_mem_eq(fed, fetched, sizeof fed);
    ap_session_close(session);
    ap_plan_destroy(plan);
  }
}
END_TEST

START_TEST(wrong_calls_are_refused) {
  ap_error err;
  float data[12] = {0};
  double loss;
  ap_plan *plan = sample_plan();
  ap_session *session = sketch_open(plan, 0);
  ASSERT_REFUSED(ap_session_feed(session, 3, data, sizeof data, &err), "no tensor number 3");
  ASSERT_REFUSED(ap_session_feed(session, SAMPLE_W, data, sizeof data, &err), "'w' has 24 bytes");
  ASSERT_REFUSED(ap_session_feed_seeded(session, SAMPLE_Y, &err), "cannot be fed");
  ASSERT_REFUSED(ap_session_fetch(session, SAMPLE_Y, data, 32, &err), "before the first step");
  ASSERT_OK(ap_session_feed(session, SAMPLE_X, data, sizeof data, &err));
  ASSERT_REFUSED(ap_session_step(session, 0, &err, &loss), "'w' has not been fed");
  ap_session_close(session);
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(the_report_has_each_ranks_figures) {
  ap_error err;
  char *json;
  ap_plan *plan = sample_plan();
  ASSERT_OK(ap_plan_report(plan, 1, 0.5, &err, &json));
  ck_assert_str_eq(
      json, "{\"compile_seconds\": 0.5, \"strategy\": [\"--optimizer=none\"], "
            "\"ranks\": [{\"rank\": 1, \"received_bytes\": "
            "32, \"collectives\": {\"all_reduce\": 1, \"exchange\": 1}, \"matmul_flops\": 16, "
            "\"attention_flops\": 0, "
            "\"library_calls\": {\"matmul\": 1, \"attention\": 0, \"convolution\": 0}, "
            "\"launches\": 0, \"kernel_bytes\": 0, "
            "\"state_bytes\": 8, \"peak_bytes\": 3328, \"params\": [\"w\"], "
            "\"jobs\": [[\"F\", 0, 0]]}]}");
  free(json);
  ASSERT_REFUSED(ap_plan_report(plan, 5, 0, &err, &json), "no rank 5");
  ap_plan_destroy(plan);
}
END_TEST

/* The loss is the pending sum of the ranks' ids, which must be below 10. */
static ap_plan *sum_of_ids(void) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", (int64_t[]){2, 1});
  sketch_bind(&s, "positions", AP_BINDING_INPUT, sketch_type(mesh, AP_I64, "1"));
  int64_t ids = sketch_bind(&s, "ids", AP_BINDING_INPUT, sketch_type(mesh, AP_I64, "2x 3"));
  int64_t loss = sketch_bind(&s, "loss", AP_BINDING_RESULT, sketch_type(mesh, AP_F32, "+x"));
  s.plan->bindings[0].index_bound = 100;
  int64_t kernel = sketch_kernel(
      &s,
      "void AP_KERNEL(void *const *b, const i64 *cuts, ap_control *c, void *w, i64 m, i64 n) {\n"
      "  const i64 *ids = b[0];\n"
      "  *(float *)b[1] = ids[0] + ids[1] + ids[2];\n"
      "  for (int i = 0; i < 3; i++)\n"
      "    if (ids[i] >= 10) c->faulted = 1, c->fault_value = ids[i], c->fault_bound = 10;\n"
      "}\n",
      3);
  sketch_launch(&s, kernel, 1, 2, (int64_t[]){ids, loss});
  return sketch_finish(&s);
}

static void check_sum_of_ids(bool trains) {
  ap_error err;
  double loss;
  int64_t position = 12, ids[] = {1, 2, 3, 4, 5, 6};
  ap_plan *plan = sum_of_ids();
  plan->trains = trains;
  ap_session *session = sketch_open(plan, 0);
  ASSERT_OK(ap_session_feed(session, 0, &position, sizeof position, &err));
  ASSERT_OK(ap_session_feed(session, 1, ids, sizeof ids, &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ck_assert(loss == 21);
  ids[5] = 12;
  ASSERT_OK(ap_session_feed(session, 1, ids, sizeof ids, &err));
  ASSERT_REFUSED(ap_session_step(session, 0, &err, &loss),
                 "step 2: ids[1, 2] is 12, outside the range 0 to 9");
  ids[5] = 9;
  if (trains) {
    ASSERT_REFUSED(ap_session_step(session, 0, &err, &loss), "can only be closed");
  } else {
    ASSERT_OK(ap_session_feed(session, 1, ids, sizeof ids, &err));
    ASSERT_OK(ap_session_step(session, 0, &err, &loss));
    ck_assert(loss == 24);
  }
  ap_session_close(session);
  ap_plan_destroy(plan);
}

static ino_t only_cache_entry(void) {
  glob_t found;
  struct stat info = {0};
  ck_assert(glob(test_path("cache/*"), 0, NULL, &found) == 0 && found.gl_pathc == 1);
  ck_assert_int_eq(stat(found.gl_pathv[0], &info), 0);
  globfree(&found);
  return info.st_ino;
}

START_TEST(kernels_are_built_once_and_their_faults_are_placed) {
  setenv("AUTOPAR_CACHE_DIR", test_path("cache"), 1);
  check_sum_of_ids(true);
  ino_t built = only_cache_entry();
  check_sum_of_ids(false);
  ck_assert(only_cache_entry() == built);
}
END_TEST

static void expect_refusal(ap_plan *plan, const char *words) {
  ap_error err;
  ap_session *session;
  ASSERT_REFUSED(ap_session_open(plan, &(ap_session_config){0}, &err, &session), words);
  ck_assert(!session);
  ap_plan_destroy(plan);
}

START_TEST(what_cannot_run_is_refused_at_the_start) {
  expect_refusal(one_tensor("a", "x2", AP_F32, "1000000 100000000"),
                 "GB of memory for its 2 ranks");
  expect_refusal(one_tensor("a", "x5000", AP_F32, "1"), "limit of 4096");
  ap_plan *plan = sum_of_ids();
  plan->kernels[0].source = "#error planted\n";
  expect_refusal(plan, "planted");
  setenv("AUTOPAR_CC", "no such compiler; true", 1);
  expect_refusal(sum_of_ids(), "'no such compiler; true' was not found");
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("session");
  TCase *tests = tcase_create("session");
  tcase_set_timeout(tests, 120);
  tcase_add_loop_test(tests, seeded_values_depend_on_seed_and_name_but_not_layout, 0, AP_I1 + 1);
  tcase_add_loop_test(tests, a_pending_argument_is_fed_in_unequal_shares, 0, AP_I1 + 1);
  tcase_add_test(tests, wrong_calls_are_refused);
  tcase_add_test(tests, the_report_has_each_ranks_figures);
  tcase_add_test(tests, kernels_are_built_once_and_their_faults_are_placed);
  tcase_add_test(tests, what_cannot_run_is_refused_at_the_start);
  suite_add_tcase(suite, tests);
  return suite;
}
