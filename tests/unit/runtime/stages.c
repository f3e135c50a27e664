/* What pipelines and mixed precision need of a session: jobs that share instructions, copies of a
 * tensor on several meshes, and skipped steps. */
#include <math.h>
#include <stdlib.h>

#include "runtime/plan/check.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sketch.h"

#define KERNEL(body)                                                                               \
  "void AP_KERNEL(void *const *b, const i64 *cuts, ap_control *c, void *w, i64 m, i64 n) {" body "}"

static void expect_in_report(ap_session *session, int64_t rank, const char *words) {
  ap_error err;
  char *json;
  ASSERT_OK(ap_session_report(session, rank, 0, &err, &json));
  ck_assert_msg(strstr(json, words), "%s lacks %s", json, words);
  free(json);
}

START_TEST(jobs_share_instructions_and_tell_kernels_their_micro_batch) {
  static const ap_cut cuts[] = {{.size = 4}, {.size = AP_MICRO_BATCH_CUT}};
  static ap_job jobs[] = {{'P', 0, 0, 0, 0}, {'F', 3, 1, 0, 1}, {'T', 7, 1, 0, 1},
                          {'B', 2, 1, 0, 1}, {'W', 5, 1, 0, 1}, {'O', 0, 0, 1, 0}};
  sketch s = {0};
  int64_t digits = sketch_bind(&s, "digits", AP_BINDING_STATE,
                               sketch_type(sketch_mesh(&s, "x1", NULL), AP_I64, ""));
  int64_t kernel =
      sketch_kernel(&s, KERNEL("*(i64 *)b[0] = *(i64 *)b[0] * 10 + cuts[2] * cuts[3];"), 1);
  ap_instruction *launch = sketch_launch(&s, kernel, 0, 1, &digits);
  launch->num_cuts = AP_COUNT(cuts);
  launch->cuts = cuts;
  ap_plan *plan = sketch_finish(&s);
  plan->programs->jobs = jobs;
  plan->programs->num_jobs = AP_COUNT(jobs);

  ap_error err;
  double loss;
  int64_t got;
  ap_session *session = sketch_open(plan, 0);
  for (int step = 0; step < 2; step++)
    ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, 0, &got, sizeof got, &err));
  ck_assert_int_eq(got, 37253725);
  expect_in_report(session, 0,
                   "[[\"P\", 0, 0], [\"F\", 3, 1], [\"B\", 2, 1], [\"W\", 5, 1], [\"O\", 0, 0]]");
  ap_session_close(session);
  jobs[1].kind = 'X';
  ASSERT_REFUSED(ap_plan_check(plan, &err), "job 1: its kind");
  ap_plan_destroy(plan);
}
END_TEST

enum { ELEMENTS = 24 };

/* Ranks 0 and 1 hold one copy of w, and ranks 1 and 2 another, which they turn into the result. */
static ap_plan *two_copies(const char *second_dims) {
  sketch s = {0};
  const ap_mesh *first = sketch_mesh(&s, "x2", NULL),
                *second = sketch_mesh(&s, "y2", (int64_t[]){1, 2});
  sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(first, AP_F32, "4x 6"));
  int64_t copy = sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(second, AP_F32, second_dims));
  int64_t result = sketch_bind(&s, "w", AP_BINDING_RESULT, sketch_type(second, AP_F32, "4 6"));
  s.plan->bindings[copy].center = 9;
  sketch_collective(&s, AP_STEP_ALL_GATHER, copy, result);
  return sketch_finish(&s);
}

START_TEST(copies_are_fed_alike_and_listed_once) {
  ap_plan *plan = two_copies("4 6y");
  ap_session *session = sketch_open(plan, 0);
  ap_tensor_info info;
  ck_assert(ap_plan_tensor(plan, 1, &info) && info.role == AP_BINDING_RESULT);
  ck_assert(!ap_plan_tensor(plan, 2, &info));

  ap_error err;
  double loss;
  float fed[ELEMENTS], first[ELEMENTS], second[ELEMENTS];
  for (int i = 0; i < ELEMENTS; i++)
    fed[i] = (float)i;
  ASSERT_OK(_i ? ap_session_feed_seeded(session, 0, &err)
               : ap_session_feed(session, 0, fed, sizeof fed, &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, 0, first, sizeof first, &err));
  ASSERT_OK(ap_session_fetch(session, 1, second, sizeof second, &err));
  for (int i = 0; i < ELEMENTS; i++)
    ck_assert(first[i] == second[i] && (_i ? first[i] != 0 : first[i] == fed[i]));
  for (int64_t rank = 0; rank < 3; rank++) {
    expect_in_report(session, rank, "\"params\": [\"w\"]");
    expect_in_report(session, rank, rank == 1 ? "\"state_bytes\": 96," : "\"state_bytes\": 48,");
  }
  ap_session_close(session);
  plan->types[0].shape[0] = 6;
  plan->types[0].shape[1] = 4;
  ASSERT_REFUSED(ap_plan_check(plan, &err), "one copy of 'w' is 6x4xf32, and another 4x6xf32");
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(a_skipped_step_is_reported) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", (int64_t[]){2, 1});
  int64_t mark = sketch_bind(&s, "skipped", AP_BINDING_SKIPPED, sketch_type(mesh, AP_I1, ""));
  int64_t result = sketch_bind(&s, "loss", AP_BINDING_RESULT, sketch_type(mesh, AP_F32, ""));
  int64_t kernel = sketch_kernel(
      &s, KERNEL("*(char *)b[0] = c->step == 2; *(float *)b[1] = 1.0f / (c->step - 2);"), 1);
  sketch_launch(&s, kernel, 0, 2, (int64_t[]){mark, result});
  ap_plan *plan = sketch_finish(&s);
  ap_session *session = sketch_open(plan, 0);
  ap_tensor_info info;
  ck_assert(ap_plan_tensor(plan, 0, &info) && info.role == AP_BINDING_RESULT);
  ck_assert(!ap_plan_tensor(plan, 1, &info) && !ap_session_skipped(session));
  ap_error err;
  for (int step = 1; step <= 3; step++) {
    double loss;
    ASSERT_OK(ap_session_step(session, 0, &err, &loss));
    ck_assert(ap_session_skipped(session) == (step == 2) && !isfinite(loss) == (step == 2));
  }
  expect_in_report(session, 0, "{\"loss\": null, ");
  expect_in_report(session, 0, ", \"skipped\": true}, {\"loss\": 1.0, ");
  ap_session_close(session);
  ap_plan_destroy(plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("stages");
  TCase *tests = tcase_create("stages");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, jobs_share_instructions_and_tell_kernels_their_micro_batch);
  tcase_add_loop_test(tests, copies_are_fed_alike_and_listed_once, 0, 2);
  tcase_add_test(tests, a_skipped_step_is_reported);
  suite_add_tcase(suite, tests);
  return suite;
}
