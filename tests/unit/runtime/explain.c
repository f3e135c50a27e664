/* The simulated schedule, the memory over it and the phrases of `explain`, on a plan made by hand.
 */
#include "explain/explanation.h"
#include "explain/memory.h"
#include "runtime/plan/check.h"
#include "tests/unit/runtime/sketch.h"

enum { SIDE = 8, BYTES = 4 * SIDE * SIDE, FLOPS = 2 * SIDE * SIDE * SIDE, MICRO_BATCHES = 3 };

/* A product takes a second, and all else next to no time. */
static const ap_cluster cluster = {.ranks_per_node = 2,
                                   .memory_bytes = 1e9,
                                   .peak_flops = {FLOPS},
                                   .products = {{1, {{1, FLOPS}}}},
                                   .kernels = {1, {{1, 1e24}}},
                                   .link = {1, {{1, 1e24}}}};

/* Two stages, whose F and B are one product each. The first runs a forward job before it needs the
 * gradient that it has just been sent. */
static ap_plan *two_stages(void) {
  sketch s = {0};
  const ap_mesh *meshes[] = {sketch_mesh(&s, "x1", NULL), sketch_mesh(&s, "x1", (int64_t[]){1})};
  enum { WEIGHT, RESULT, ARRIVED, LEAVING, TENSORS };
  int64_t tensors[2][TENSORS];
  for (int stage = 0; stage < 2; stage++) {
    ap_type type = sketch_type(meshes[stage], AP_F32, "8 8");
    tensors[stage][WEIGHT] = sketch_bind(&s, "w", AP_BINDING_PARAM, type);
    for (int i = RESULT; i < TENSORS; i++)
      tensors[stage][i] = sketch_tensor(&s, type);
  }
  const int64_t *first = tensors[0], *second = tensors[1];
  sketch_matmul(&s, "mk,kn->mn", first[WEIGHT], first[WEIGHT], first[LEAVING]);
  sketch_collective(&s, AP_STEP_EXCHANGE, first[LEAVING], second[ARRIVED]);
  sketch_matmul(&s, "mk,kn->mn", second[ARRIVED], second[WEIGHT], second[RESULT]);
  sketch_matmul(&s, "mk,kn->mn", second[RESULT], second[WEIGHT], second[LEAVING]);
  sketch_collective(&s, AP_STEP_EXCHANGE, second[LEAVING], first[ARRIVED]);
  sketch_matmul(&s, "mk,kn->mn", first[ARRIVED], first[WEIGHT], first[RESULT]);

  ap_plan *plan = sketch_finish(&s);
  static const char *const orders[] = {"F0 T1 T2 F0 B3 T1 T2 F0 B3 T1 T2 B3",
                                       "T0 F1 B2 T3 T0 F1 B2 T3 T0 F1 B2 T3"};
  for (int stage = 0; stage < 2; stage++) {
    ap_plan_program *program = &plan->programs[stage];
    for (program->num_jobs = 0; program->num_jobs < INT64_C(4) * MICRO_BATCHES;
         program->num_jobs++) {
      const char *job = orders[stage] + 3 * program->num_jobs;
      program->jobs[program->num_jobs] = (ap_job){job[0], 0, stage, job[1] - '0', 1};
    }
  }
  plan->cluster = &cluster;
  ap_error err;
  ASSERT_OK(ap_plan_check(plan, &err));
  return plan;
}

static explanation explanation_of(const ap_plan *plan) {
  ap_error err;
  explanation s;
  ASSERT_OK(explain_plan(plan, "two stages", AP_ALL_RANKS, &err, &s));
  return s;
}

START_TEST(a_transfer_waits_for_both_its_ends) {
  static const char *const timelines[] = {"F..FB..FB..B", ".FB..FB..FB."};
  ap_plan *plan = two_stages();
  explanation s = explanation_of(plan);
  for (int stage = 0; stage < 2; stage++) {
    const lane *l = &s.schedule.lanes[stage];
    char timeline[] = "............";
    for (int64_t i = 0; i < l->program->num_jobs; i++)
      if (l->times->jobs[i].end > l->times->jobs[i].start)
        timeline[(int)(l->times->jobs[i].start + 0.5) % 12] = l->program->jobs[i].kind;
    ck_assert_str_eq(timeline, timelines[stage]);
  }
  ck_assert_double_eq_tol(s.schedule.length, 12, 1e-9);
  ck_assert_double_eq_tol(s.schedule.prediction.bubble_seconds, 6, 1e-9);
  ap_arena_release(&s.arena);
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(a_transfer_has_the_role_of_the_job_that_it_feeds) {
  ap_plan *plan = two_stages();
  explanation s = explanation_of(plan);
  ck_assert_mem_eq(s.schedule.lanes[0].roles, "FFBFBFBFBFBB", 12);
  ck_assert_mem_eq(s.schedule.lanes[1].roles, "FFBBFFBBFFBB", 12);
  const table *t = &s.tables[COLLECTIVE_TABLE];
  ck_assert_int_eq(t->rows.count, 2);
  for (int i = 0; i < 2; i++) {
    ck_assert_str_eq(t->rows.items[i].section, i ? "backward" : "forward");
    ck_assert_str_eq(t->rows.items[i].cells[0].text, "3");
    ck_assert_str_eq(t->rows.items[i].cells[5].text, "768 B");
  }
  ap_arena_release(&s.arena);
  ap_plan_destroy(plan);
}
END_TEST

/* While the second stage waits, it holds its weight and the buffer of the receive. */
START_TEST(a_buffer_is_live_only_from_its_write_to_its_last_use) {
  static const int tensors_held[] = {2, 3, 3, 2, 2, 3, 3, 2, 2, 3, 3, 1};
  ap_plan *plan = two_stages();
  explanation s = explanation_of(plan);
  ap_error err;
  memory_curve curve;
  ASSERT_OK(memory_follow(plan, &s.schedule.lanes[1], s.schedule.length, &err, &curve));
  ck_assert(curve.resident == BYTES && curve.highest == INT64_C(3) * BYTES);
  for (int i = 0; i < AP_COUNT(tensors_held); i++)
    ck_assert_int_eq(curve.live[(2 * i + 1) * MEMORY_SLICES / (2 * AP_COUNT(tensors_held))] / BYTES,
                     tensors_held[i]);
  ap_arena_release(&s.arena);
  ap_plan_destroy(plan);
}
END_TEST

static void expect_phrase(ap_phrase made, const char *wanted) {
  ck_assert_str_eq(made.text, wanted);
}

#define RANKS(...)                                                                                 \
  ranks_phrase(&(rank_list){(int64_t[]){__VA_ARGS__}, AP_COUNT(((int64_t[]){__VA_ARGS__})), 0})

START_TEST(figures_are_short) {
  expect_phrase(RANKS(5), "5");
  expect_phrase(RANKS(0, 2, 3, 4, 9), "0, 2-4, 9");
  expect_phrase(RANKS(1, 5, 9, 13), "1-13 by 4");
  expect_phrase(RANKS(10, 11, 20, 21, 30, 31, 40, 41), "10-11, 20-21, 30-31, ... (8)");
  expect_phrase(bytes_phrase(999), "999 B");
  expect_phrase(bytes_phrase(999960), "1.00 MB");
  expect_phrase(bytes_phrase(121240000), "121.2 MB");
  expect_phrase(line_phrase("a/b.mlir:3:8"), "b.mlir:3");
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("explain");
  TCase *tests = tcase_create("explain");
  tcase_add_test(tests, a_transfer_waits_for_both_its_ends);
  tcase_add_test(tests, a_transfer_has_the_role_of_the_job_that_it_feeds);
  tcase_add_test(tests, a_buffer_is_live_only_from_its_write_to_its_last_use);
  tcase_add_test(tests, figures_are_short);
  suite_add_tcase(suite, tests);
  return suite;
}
