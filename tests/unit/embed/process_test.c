/* A session as a guest in its process: other threads, forked children, and the caller's OpenMP. */
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "autopar/dlpack.h"
#include "tests/unit/embed/model.h"

#define DATA "mesh=dp=2 shard=x=dp,_"

enum { THREADS = 3, STEPS_EACH = 20 };

typedef struct caller {
  pthread_t thread;
  ap_session *session;
  int64_t fetched;
  ap_status status;
  ap_error err;
} caller;

static atomic_bool is_stopping;

static ap_status step_and_fetch(caller *c) {
  double loss;
  float weights[16 * MODEL_WIDTH];
  AP_TRY(ap_session_step(c->session, 0.01, &c->err, &loss));
  return ap_session_fetch(c->session, c->fetched, weights, sizeof weights, &c->err);
}

static void *take_some_steps(void *argument) {
  caller *c = argument;
  for (int i = 0; i < STEPS_EACH && c->status == AP_OK; i++)
    c->status = step_and_fetch(c);
  return NULL;
}

static void *step_until_stopped(void *argument) {
  caller *c = argument;
  while (!is_stopping && c->status == AP_OK)
    c->status = step_and_fetch(c);
  return NULL;
}

static void *close_session(void *argument) {
  ap_session_close(((caller *)argument)->session);
  return NULL;
}

static void start(caller *c, ap_session *session, const ap_plan *plan, void *(*body)(void *)) {
  *c = (caller){.session = session, .fetched = host_tensor(plan, "w1", AP_BINDING_PARAM)};
  ck_assert_int_eq(pthread_create(&c->thread, NULL, body, c), 0);
}

static void finish(caller *c) {
  pthread_join(c->thread, NULL);
  ck_assert_msg(c->status == AP_OK, "%s", c->err.message);
}

/* With one batch and one rate, the order of the steps does not matter. */
START_TEST(threads_take_turns) {
  const ap_plan *plan = model_training(8, DATA);
  ap_session *shared = model_open(plan), *plain = model_open(plan);
  caller callers[THREADS];
  for (int i = 0; i < THREADS; i++)
    start(&callers[i], shared, plan, take_some_steps);
  for (int i = 0; i < THREADS; i++)
    finish(&callers[i]);
  for (int i = 0; i < THREADS; i++) {
    start(&callers[i], plain, plan, take_some_steps);
    finish(&callers[i]);
  }
  ck_assert_int_eq(ap_session_steps_done(shared), (int64_t)THREADS * STEPS_EACH);
  assert_same_state(model_state_of(shared, plan), model_state_of(plain, plan));
  start(callers, shared, plan, close_session);
  finish(callers);
  ap_session_close(plain);
}

static void *save_and_load(void *argument) {
  caller *c = argument;
  for (int i = 0; i < STEPS_EACH && c->status == AP_OK; i++) {
    c->status = ap_session_save(c->session, model_folder(), &c->err);
    if (c->status == AP_OK)
      c->status = ap_session_load(c->session, model_folder(), &c->err);
  }
  return NULL;
}

/* A checkpoint switches to the training plan for a while, which no other thread may see. */
START_TEST(a_checkpoint_is_one_turn) {
  const ap_plan *training = model_training(8, DATA), *evaluation = model_evaluation(8, DATA);
  ap_session *session = model_open(training);
  double expected = model_step(session, evaluation, 0), loss;
  caller saver;
  start(&saver, session, training, save_and_load);
  for (int i = 0; i < 10 * STEPS_EACH; i++) {
    ASSERT_OK(ap_session_step(session, 0.01, &err, &loss));
    ck_assert_double_eq(loss, expected);
  }
  finish(&saver);
  model_remove_folder();
  ap_session_close(session);
}

/* Gives the number of the first call that was not refused, counting from 1. */
static int call_everything(ap_session *session, const ap_plan *plan) {
  double loss;
  int64_t vote;
  char *report;
  const ap_status statuses[] = {ap_session_step(session, 0.01, &err, &loss),
                                ap_session_feed_seeded(session, 0, &err),
                                ap_session_feed(session, 0, &loss, sizeof loss, &err),
                                ap_session_fetch(session, 0, &loss, sizeof loss, &err),
                                ap_session_bind(session, 0, NULL, &err),
                                ap_session_use_plan(session, plan, &err),
                                ap_session_agree(session, 0, &err, &vote),
                                ap_session_set_note(session, "a", "b", &err),
                                ap_session_start_trace(session, &err),
                                ap_session_report(session, 0, 0, &err, &report),
                                ap_session_load(session, "no-such-checkpoint", &err),
                                ap_session_save(session, "no-such-checkpoint", &err)};
  for (int i = 0; i < AP_COUNT(statuses); i++)
    if (statuses[i] != AP_INVALID)
      return i + 1;
  bool reads = ap_session_steps_done(session) >= 0 && !ap_session_note(session, "a");
  ap_session_close(session);
  return reads && strstr(err.message, "a forked child cannot use it") ? 0 : 99;
}

/* The second time, another thread is in the middle of a call at most forks. */
START_TEST(a_forked_child_is_refused) {
  const ap_plan *plan = model_training(8, DATA);
  ap_session *session = model_open(plan);
  caller busy;
  is_stopping = _i == 0;
  start(&busy, session, plan, step_until_stopped);
  for (int i = 0; i < 10; i++) {
    pid_t child = fork();
    if (child == 0) {
      signal(SIGALRM, SIG_DFL);
      alarm(20);
      _exit(call_everything(session, plan));
    }
    int outcome;
    ck_assert_int_eq(waitpid(child, &outcome, 0), child);
    ck_assert(WIFEXITED(outcome));
    ck_assert_int_eq(WEXITSTATUS(outcome), 0);
  }
  is_stopping = true;
  finish(&busy);
  model_step(session, plan, 0);
  ap_session_close(session);
}

START_TEST(a_forked_child_may_open_its_own_session) {
  const ap_plan *plan = model_training(8, DATA);
  ap_session *session = model_open(plan);
  double loss = model_step(session, plan, 0);
  pid_t child = fork();
  if (child == 0) {
    ck_assert_double_eq(model_step(model_open(plan), plan, 0), loss);
    _exit(0);
  }
  int outcome;
  ck_assert_int_eq(waitpid(child, &outcome, 0), child);
  ck_assert_int_eq(outcome, 0);
  ap_session_close(session);
}

/* The first rank multiplies on the thread that calls the session. */
START_TEST(openmp_keeps_the_callers_threads) {
  void *library = dlopen("libgomp.so.1", RTLD_NOW);
  ck_assert_ptr_nonnull(library);
  int (*get_threads)(void) = (int (*)(void))dlsym(library, "omp_get_max_threads");
  ((void (*)(int))dlsym(library, "omp_set_num_threads"))(3);
  const ap_plan *plan = model_training(8, DATA);
  ap_session *session = model_open(plan);
  model_step(session, plan, 0);
  ck_assert_int_eq(get_threads(), 3);
  ap_session_close(session);
}

START_TEST(loading_openmp_pins_no_thread) {
  cpu_set_t before, after;
  setenv("OMP_PROC_BIND", "true", 1);
  ck_assert_int_eq(sched_getaffinity(0, sizeof before, &before), 0);
  const ap_plan *plan = model_training(8, DATA);
  ap_session *session = model_open(plan);
  model_step(session, plan, 0);
  ap_session_close(session);
  ck_assert_int_eq(sched_getaffinity(0, sizeof after, &after), 0);
  ck_assert(CPU_EQUAL(&before, &after));
}

Suite *test_suite(void) {
  Suite *suite = suite_create("process");
  TCase *tests = model_case(suite);
  tcase_add_test(tests, threads_take_turns);
  tcase_add_test(tests, a_checkpoint_is_one_turn);
  tcase_add_loop_test(tests, a_forked_child_is_refused, 0, 2);
  if (!model_is_on_gpus()) {
    tcase_add_test(tests, a_forked_child_may_open_its_own_session);
    tcase_add_test(tests, openmp_keeps_the_callers_threads);
    tcase_add_test(tests, loading_openmp_pins_no_thread);
  }
  return suite;
}
