/* Several plans over one session's state. All have four ranks, so mpirun can run this too. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/embed/model.h"

#define SPLIT "mesh=dp=2,tp=2 shard=x=dp,_ shard=w0=_,tp shard=w1=tp,_"
#define STAGES "mesh=dp=2,pp=2 shard=x=dp,_ pipeline-axis=pp micro-batches=2"
#define DATA "mesh=dp=4 shard=x=dp,_"

static const struct {
  const char *training, *evaluation;
} strategies[] = {
    {SPLIT, SPLIT},
    {STAGES, STAGES},
    {DATA " zero=2 micro-batches=2", DATA},
    {DATA " zero=3", DATA " zero=3"},
    {DATA " zero=1 amp=bf16", DATA " zero=1 amp=bf16"},
};

/* Once no process reads it any more. */
static void remove_folder(ap_session *session) {
  int64_t any;
  ASSERT_OK(ap_session_agree(session, 0, &err, &any));
  if (ap_session_first_rank(session) == 0)
    model_remove_folder();
}

/* In a session of its own, which takes the state from the checkpoint and leaves it there. */
static double step_alone(const ap_plan *plan, int number, bool trains) {
  ap_session *alone = host_open(plan);
  ASSERT_OK(ap_session_load(alone, model_folder(), &err));
  double loss = model_step(alone, plan, number);
  if (trains)
    ASSERT_OK(ap_session_save(alone, model_folder(), &err));
  ap_session_close(alone);
  return loss;
}

START_TEST(plans_in_turn_give_the_numbers_of_separate_runs) {
  const ap_plan *plans[] = {model_training(8, strategies[_i].training),
                            model_training(24, strategies[_i].training),
                            model_evaluation(16, strategies[_i].evaluation)};
  static const int turns[] = {0, 0, 2, 1, 0, 2, 1, 0};
  double losses[AP_COUNT(turns)];
  ap_session *session = model_open(plans[0]);
  ASSERT_OK(ap_session_save(session, model_folder(), &err));
  for (int i = 0; i < AP_COUNT(turns); i++)
    losses[i] = model_step(session, plans[turns[i]], i);
  ck_assert_int_eq(ap_session_steps_done(session), 6);
  ASSERT_OK(ap_session_use_plan(session, plans[2], &err));
  ck_assert_int_eq(model_count_reported(session, "\"lr\""), 6);
  model_state together = model_state_of(session, plans[1]);

  for (int i = 0; i < AP_COUNT(turns); i++)
    ck_assert_double_eq(step_alone(plans[turns[i]], i, turns[i] < 2), losses[i]);
  ASSERT_OK(ap_session_load(session, model_folder(), &err));
  assert_same_state(model_state_of(session, plans[1]), together);
  remove_folder(session);
  ap_session_close(session);
}

/* Evaluation reduces over tp alone, so training brings groups that the session lacks. */
START_TEST(training_may_come_after_evaluation) {
  const ap_plan *evaluation = model_evaluation(8, "mesh=dp=2,tp=2 shard=w0=_,tp shard=w1=tp,_");
  const ap_plan *training = model_training(8, SPLIT);
  ap_session *session = model_open(evaluation), *plain = model_open(training);
  double before = model_step(session, evaluation, 0);
  ck_assert_double_eq(model_step(session, evaluation, 0), before);
  ck_assert_int_eq(ap_session_steps_done(session), 2);
  for (int i = 0; i < 3; i++)
    ck_assert_double_eq(model_step(session, training, i), model_step(plain, training, i));
  ck_assert_int_eq(ap_session_steps_done(session), 3);
  assert_same_state(model_state_of(session, training), model_state_of(plain, training));
  ck_assert_double_ne(model_step(session, evaluation, 0), before);
  ap_session_close(plain);
  ap_session_close(session);
}

START_TEST(inputs_are_shared_only_where_they_are_alike) {
  const ap_plan *training = model_training(8, SPLIT), *alike = model_evaluation(8, SPLIT);
  const ap_plan *whole =
      model_evaluation(8, "mesh=dp=2,tp=2 shard=x=_,_ shard=w0=_,tp shard=w1=tp,_");
  ap_session *session = model_open(training);
  double expected = model_step(session, alike, 1), loss;
  model_step(session, whole, 2);
  ASSERT_OK(ap_session_use_plan(session, alike, &err));
  ASSERT_REFUSED(ap_session_step(session, 0, &err, &loss), "'x' has not been fed");
  ASSERT_OK(ap_session_use_plan(session, training, &err));
  model_feed(session, training, 1);
  ASSERT_OK(ap_session_use_plan(session, alike, &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ck_assert_double_eq(loss, expected);
  ap_session_close(session);
}

START_TEST(a_plan_that_does_not_fit_is_refused_and_changes_nothing) {
  const ap_plan *training = model_training(8, SPLIT);
  const struct {
    const ap_plan *plan;
    const char *cause;
  } misfits[] = {
      {model_evaluation(8, "mesh=dp=2,tp=2 shard=w0=_,tp shard=w1=_,tp"),
       "only in one shape and layout"},
      {model_compile("!W = tensor<3xf32>\n"
                     "func.func @main(%new: !W {ap.name = \"new\", ap.param},\n"
                     "                %w1: !W {ap.name = \"w1\", ap.param}) -> !W {\n"
                     "  %y = ap.mul %new, %w1 : (!W, !W) -> !W\n  return %y : !W\n}\n",
                     "mesh=dp=2,tp=2"),
       "'w1' as 16x8xf32"},
      {model_evaluation(8, DATA), "on other meshes"},
      {model_evaluation(8, "mesh=dp=2"), "the plan has 2 ranks, and the session 4"},
      {model_evaluation(8, model_is_on_gpus() ? SPLIT " target=cpu" : SPLIT " target=cuda"),
       "another target"},
      {model_large(1 << 23, "mesh=dp=2,tp=2"),
       model_is_on_gpus() ? "GPU memory" : "more memory for this machine's ranks"},
      {NULL, "null"}};
  ap_session *session = model_open(training), *plain = model_open(training);
  for (int i = 0; i < AP_COUNT(misfits); i++) {
    ASSERT_REFUSED(ap_session_use_plan(session, misfits[i].plan, &err), misfits[i].cause);
    double loss;
    model_feed(session, training, i);
    ASSERT_OK(ap_session_step(session, 0.01 * (1 + i % 3), &err, &loss));
    ck_assert_double_eq(loss, model_step(plain, training, i));
  }
  assert_same_state(model_state_of(session, training), model_state_of(plain, training));
  /* This would fail if 'new' had stayed behind as state. */
  ASSERT_OK(ap_session_save(session, model_folder(), &err));
  remove_folder(session);
  ap_session_close(plain);
  ap_session_close(session);
}

START_TEST(results_last_until_another_plan_runs) {
  const ap_plan *training = model_training(8, SPLIT), *evaluation = model_evaluation(16, SPLIT);
  int64_t result = host_tensor(training, "loss", AP_BINDING_RESULT);
  ap_session *session = model_open(training);
  model_step(session, evaluation, 0);
  double loss = model_step(session, training, 0);
  float fetched;
  ASSERT_OK(ap_session_use_plan(session, evaluation, &err));
  ASSERT_OK(ap_session_use_plan(session, training, &err));
  ASSERT_OK(ap_session_fetch_everywhere(session, result, &fetched, sizeof fetched, &err));
  ck_assert_double_eq(fetched, loss);
  if (!model_is_launched())
    ASSERT_REFUSED(ap_session_fetch(session, result, NULL, sizeof fetched, &err), "nowhere to put");
  model_step(session, evaluation, 0);
  ASSERT_OK(ap_session_use_plan(session, training, &err));
  ASSERT_REFUSED(ap_session_fetch(session, result, &fetched, sizeof fetched, &err), "has no value");
  ap_session_close(session);
}

/* The first plan is freed too, so a sanitizer sees if the session still looks at it. */
START_TEST(the_state_outlives_a_dropped_plan) {
  const ap_plan *training = model_training(8, SPLIT), *evaluation = model_evaluation(16, SPLIT);
  char path[64];
  snprintf(path, sizeof path, "plans-test-%d.plan", (int)getpid());
  ap_plan *first;
  ASSERT_OK(ap_plan_save(training, path, &err));
  ASSERT_OK(ap_plan_load(path, &err, &first));
  unlink(path);
  ap_session *session = model_open(first), *plain = model_open(training);
  for (int i = 0; i < 2; i++)
    ck_assert_double_eq(model_step(session, first, i), model_step(plain, training, i));
  ASSERT_REFUSED(ap_session_drop_plan(session, first, &err), "in use");
  ASSERT_REFUSED(ap_session_drop_plan(session, evaluation, &err), "does not have");
  double loss = model_step(session, evaluation, 0);
  ASSERT_OK(ap_session_drop_plan(session, first, &err));
  ap_plan_destroy(first);
  ck_assert_double_eq(model_step(session, evaluation, 0), loss);
  ASSERT_REFUSED(ap_session_save(session, model_folder(), &err), "has all of its state");
  for (int i = 2; i < 4; i++)
    ck_assert_double_eq(model_step(session, training, i), model_step(plain, training, i));
  assert_same_state(model_state_of(session, training), model_state_of(plain, training));
  ap_session_close(plain);
  ap_session_close(session);
}

START_TEST(a_checkpoint_has_all_the_state_whichever_plan_is_in_use) {
  const ap_plan *training = model_training(8, SPLIT), *evaluation = model_evaluation(16, SPLIT);
  ap_session *session = model_open(training);
  model_step(session, training, 0);
  double evaluated = model_step(session, evaluation, 0), loss;
  ASSERT_OK(ap_session_save(session, model_folder(), &err));
  model_step(session, training, 1);
  model_state later = model_state_of(session, training);

  ASSERT_OK(ap_session_use_plan(session, evaluation, &err));
  ASSERT_OK(ap_session_load(session, model_folder(), &err));
  ck_assert_int_eq(ap_session_steps_done(session), 1);
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ck_assert_double_eq(loss, evaluated);
  model_step(session, training, 1);
  assert_same_state(model_state_of(session, training), later);
  remove_folder(session);
  ap_session_close(session);
}

START_TEST(a_trace_covers_a_later_plan) {
  const ap_plan *training = model_training(8, SPLIT), *evaluation = model_evaluation(16, SPLIT);
  ap_session *session = model_open(training);
  char path[64];
  snprintf(path, sizeof path, "plans-test-%d.json", (int)getpid());
  ASSERT_OK(ap_session_start_trace(session, &err));
  ASSERT_REFUSED(ap_session_write_trace(session, path, &err), "no timed step");
  model_step(session, evaluation, 0);
  ASSERT_OK(ap_session_write_trace(session, path, &err));
  ck_assert_int_eq(unlink(path), 0);
  ap_session_close(session);
}

static long resident_mebibytes(void) {
  char line[128], *rest;
  FILE *file = fopen("/proc/self/statm", "r");
  ck_assert(file && fgets(line, sizeof line, file));
  fclose(file);
  rest = strchr(line, ' ');
  return strtol(rest, NULL, 10) * sysconf(_SC_PAGESIZE) >> 20;
}

START_TEST(the_arena_is_that_of_the_largest_plan) {
  const ap_plan *small = model_large(128, ""), *large = model_large(192, "");
  ap_session *session = host_open(small);
  long before = resident_mebibytes();
  ASSERT_OK(ap_session_use_plan(session, large, &err));
  ck_assert_double_eq_tol(resident_mebibytes() - before, 64, 24);
  ASSERT_OK(ap_session_use_plan(session, small, &err));
  ASSERT_OK(ap_session_drop_plan(session, large, &err));
  ck_assert_double_eq_tol(resident_mebibytes() - before, 0, 24);
  ap_session_close(session);
}

START_TEST(processes_must_add_the_same_plan) {
  const ap_plan *training = model_training(8, SPLIT);
  ap_session *session = model_open(training);
  const ap_plan *own = model_evaluation(ap_session_first_rank(session) == 3 ? 8 : 16, SPLIT);
  ASSERT_REFUSED(ap_session_use_plan(session, own, &err), "rank 3");
  model_step(session, training, 0);
  ap_session_close(session);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("plans");
  TCase *tests = model_case(suite);
  tcase_add_loop_test(tests, plans_in_turn_give_the_numbers_of_separate_runs, 0,
                      AP_COUNT(strategies));
  tcase_add_test(tests, training_may_come_after_evaluation);
  tcase_add_test(tests, inputs_are_shared_only_where_they_are_alike);
  tcase_add_test(tests, a_plan_that_does_not_fit_is_refused_and_changes_nothing);
  tcase_add_test(tests, results_last_until_another_plan_runs);
  tcase_add_test(tests, the_state_outlives_a_dropped_plan);
  tcase_add_test(tests, a_checkpoint_has_all_the_state_whichever_plan_is_in_use);
  tcase_add_test(tests, a_trace_covers_a_later_plan);
  if (model_is_launched())
    tcase_add_test(tests, processes_must_add_the_same_plan);
  else if (!model_is_on_gpus())
    tcase_add_test(tests, the_arena_is_that_of_the_largest_plan);
  return suite;
}
