/* Buckets: several collectives give what they give alone, in one call, and unsound ones are
 * refused. */
#include <stdlib.h>

#include "runtime/plan/check.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sketch.h"

enum { MEMBERS = 3, MOST_ELEMENTS = 2 * 8192 };

/* Some members are repacked, one travels row by row, and some are empty on a few ranks or on all.
 */
static const struct {
  ap_step_kind kind;
  const char *from[MEMBERS], *to[MEMBERS];
} cases[] = {
    {AP_STEP_ALL_REDUCE, {"1y 3 +x", "0 +x", "2y +x"}, {"1y 3", "0", "2y"}},
    {AP_STEP_ALL_GATHER, {"1y 2 4x", "6x", "2 8192x"}, {"1y 2 4", "6", "2 8192"}},
    {AP_STEP_REDUCE_SCATTER, {"3 4 +x", "2y 6 +x", "5 2 +x"}, {"3 4x", "2y 6x", "5 2x"}},
    {AP_STEP_ALL_TO_ALL, {"4x 6", "2 2x 1y", "6 4x"}, {"4 6x", "2x 2 1y", "6x 4"}},
    {AP_STEP_EXCHANGE, {"5 7xy", "1x", "4 5 +xy"}, {"5yx 7", "1", "4 5y"}},
};

/* Member i turns tensor 2i into tensor 2i+1. Tensors that are not bound lie in the arena. */
static ap_plan *bucket_of(int which, bool bound) {
  static const char *const names[MEMBERS] = {"a", "b", "c"};
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2 y3", NULL);
  for (int i = 0; i < MEMBERS; i++) {
    ap_type from = sketch_type(mesh, AP_I64, cases[which].from[i]);
    ap_type to = sketch_type(mesh, AP_I64, cases[which].to[i]);
    if (bound) {
      sketch_bind(&s, names[i], AP_BINDING_INPUT, from);
      sketch_bind(&s, names[i], AP_BINDING_RESULT, to);
    } else {
      sketch_tensor(&s, from);
      sketch_tensor(&s, to);
    }
  }
  for (int64_t i = 0; i < MEMBERS; i++)
    sketch_collective(&s, cases[which].kind, 2 * i, 2 * i + 1)->joins_next = i < MEMBERS - 1;
  return sketch_finish(&s);
}

/* Runs a step, in which each result must come out as its input, and the figures as predicted. */
static ap_session *run_checked(ap_plan *plan) {
  ap_error err;
  double loss;
  ap_session *session = sketch_open(plan, 1);
  for (int64_t i = 0; i < plan->num_tensors; i += 2)
    ASSERT_OK(ap_session_feed_seeded(session, i, &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i += 2) {
    int64_t fed[MOST_ELEMENTS] = {0}, got[MOST_ELEMENTS] = {0};
    ASSERT_OK(ap_session_fetch(session, i, fed, info.bytes, &err));
    ASSERT_OK(ap_session_fetch(session, i + 1, got, info.bytes, &err));
    ck_assert(memcmp(fed, got, sizeof fed) == 0);
  }
  char *predicted, *counted;
  ASSERT_OK(ap_plan_report(plan, AP_ALL_RANKS, 0, &err, &predicted));
  ASSERT_OK(ap_session_report(session, AP_ALL_RANKS, 0, &err, &counted));
  ck_assert(strcmp(strstr(predicted, "\"ranks\""), strstr(counted, "\"ranks\"")) == 0);
  free(predicted);
  free(counted);
  return session;
}

START_TEST(a_bucket_is_one_call_with_the_bytes_of_its_members) {
  ap_plan *joined = bucket_of(_i, true), *apart = bucket_of(_i, true);
  for (int i = 0; i < MEMBERS; i++)
    apart->programs->instructions[i].joins_next = false;
  ap_session *one = run_checked(joined), *many = run_checked(apart);
  ck_assert_int_gt(many->hosted->outcomes[0].counted.collectives[cases[_i].kind], 1);
  for (int64_t rank = 0; rank < joined->world_size; rank++) {
    const ap_figures *got = &one->hosted->outcomes[rank].counted,
                     *alone = &many->hosted->outcomes[rank].counted;
    ck_assert_int_eq(got->received_bytes, alone->received_bytes);
    ck_assert_int_eq(got->collectives[cases[_i].kind], alone->collectives[cases[_i].kind] > 0);
  }
  ap_session_close(one);
  ap_session_close(many);
  ap_plan_destroy(joined);
  ap_plan_destroy(apart);
}
END_TEST

/* Three stages in a ring. Each has its own two members of the bucket. */
START_TEST(a_bucket_of_exchanges_may_have_several_partners) {
  static const char *const names[] = {"a", "b", "c"};
  sketch s = {0};
  const ap_mesh *stages[AP_COUNT(names)];
  for (int64_t i = 0; i < AP_COUNT(stages); i++)
    stages[i] = sketch_mesh(&s, "x2", (int64_t[]){2 * i, 2 * i + 1});
  for (int i = 0; i < AP_COUNT(stages); i++) {
    const ap_mesh *next = stages[(i + 1) % AP_COUNT(stages)];
    int64_t source =
        sketch_bind(&s, names[i], AP_BINDING_INPUT, sketch_type(stages[i], AP_I64, "4x 6"));
    int64_t target =
        sketch_bind(&s, names[i], AP_BINDING_RESULT, sketch_type(next, AP_I64, "4 6x"));
    sketch_collective(&s, AP_STEP_EXCHANGE, source, target)->joins_next = i < AP_COUNT(stages) - 1;
  }
  ap_session *session = run_checked(sketch_finish(&s));
  for (int64_t rank = 0; rank < s.plan->world_size; rank++)
    ck_assert_int_eq(session->hosted->outcomes[rank].counted.collectives[AP_STEP_EXCHANGE], 1);
  ap_session_close(session);
  ap_plan_destroy(s.plan);
}
END_TEST

static void expect_refusal(ap_plan *plan, const char *words) {
  ap_error err;
  ASSERT_REFUSED(ap_plan_check(plan, &err), words);
  ap_plan_destroy(plan);
}

#define PLANT(fault, words)                                                                        \
  do {                                                                                             \
    ap_plan *plan = bucket_of(AP_STEP_ALL_GATHER, false);                                          \
    ap_plan_program *program = plan->programs;                                                     \
    (void)(fault);                                                                                 \
    expect_refusal(plan, (words));                                                                 \
  } while (0)

START_TEST(unsound_buckets_are_refused) {
  static const char unlike[] = "is in a bucket with the next",
                    collide[] = "bytes that another uses";
  PLANT(program->instructions[MEMBERS - 1].joins_next = true, unlike);
  PLANT(program->instructions[1].stream = AP_STREAM_COMMUNICATION, unlike);
  PLANT(program->instructions[1].collective = AP_STEP_EXCHANGE, unlike);
  PLANT((plan->types[2].dtype = plan->types[3].dtype = AP_F32, program), unlike);
  PLANT((plan->types[2].layout.dims[0] = ap_axes_one(1), program), unlike);
  PLANT(program->buffers[3].offset = program->buffers[0].offset, collide);
  PLANT(program->buffers[3].offset = program->buffers[5].offset, collide);
  PLANT(program->buffers[7].offset = program->buffers[6].offset, collide);
  PLANT(program->jobs[0].count--, "job 0 starts or ends inside a bucket");
  PLANT((program->jobs[0].first++, program->jobs[0].count--), "inside a bucket");
}
END_TEST

/* A second mesh on rank 0 gives the two members of the group different programs. */
START_TEST(a_group_agrees_on_its_buckets) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", NULL);
  sketch_mesh(&s, "y1", NULL);
  int64_t source = sketch_tensor(&s, sketch_type(mesh, AP_F32, "4 +x"));
  for (int i = 0; i < 2; i++)
    sketch_collective(&s, AP_STEP_ALL_REDUCE, source,
                      sketch_tensor(&s, sketch_type(mesh, AP_F32, "4")))
        ->joins_next = i == 0;
  ap_error err;
  ASSERT_OK(ap_plan_check(sketch_finish(&s), &err));
  s.plan->programs[1].instructions[0].joins_next = false;
  expect_refusal(s.plan, "different collectives or buckets");
}
END_TEST

/* Three messages between two stages. The bits say which of them each stage joins to the next. */
START_TEST(both_ends_of_a_transfer_bucket_it_alike) {
  const int joins[] = {_i / 4, _i % 4};
  sketch s = {0};
  const ap_mesh *from = sketch_mesh(&s, "x1", NULL), *to = sketch_mesh(&s, "x1", (int64_t[]){1});
  for (int i = 0; i < MEMBERS; i++) {
    int64_t source = sketch_tensor(&s, sketch_type(from, AP_F32, "4"));
    sketch_collective(&s, AP_STEP_EXCHANGE, source,
                      sketch_tensor(&s, sketch_type(to, AP_F32, "4")));
  }
  ap_plan *plan = sketch_finish(&s);
  for (int end = 0; end < AP_COUNT(joins); end++)
    for (int i = 0; i < MEMBERS; i++)
      plan->programs[end].instructions[i].joins_next = joins[end] >> i & 1;
  ap_error err;
  if (joins[0] == joins[1])
    ASSERT_OK(ap_plan_check(plan, &err));
  else
    ASSERT_REFUSED(ap_plan_check(plan, &err), "programs 0 and 1 bucket their messages differently");
  ap_plan_destroy(plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("buckets");
  TCase *tests = tcase_create("buckets");
  tcase_set_timeout(tests, 120);
  tcase_add_loop_test(tests, a_bucket_is_one_call_with_the_bytes_of_its_members, 0,
                      AP_COUNT(cases));
  tcase_add_test(tests, a_bucket_of_exchanges_may_have_several_partners);
  tcase_add_test(tests, unsound_buckets_are_refused);
  tcase_add_test(tests, a_group_agrees_on_its_buckets);
  tcase_add_loop_test(tests, both_ends_of_a_transfer_bucket_it_alike, 0, 16);
  suite_add_tcase(suite, tests);
  return suite;
}
