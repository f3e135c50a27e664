#include "tests/unit/embed/model.h"

#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static ap_plan *plans[16];
static int num_plans;

static void destroy_plans(void) {
  while (num_plans > 0)
    ap_plan_destroy(plans[--num_plans]);
}

TCase *model_case(Suite *suite) {
  TCase *tests = host_case(suite);
  tcase_add_checked_fixture(tests, NULL, destroy_plans);
  tcase_set_timeout(tests, 300);
  return tests;
}

bool model_is_on_gpus(void) {
  const char *target = getenv("AUTOPAR_TEST_TARGET");
  return target && strcmp(target, "cuda") == 0;
}

const ap_plan *model_compile(const char *source, const char *settings) {
  char all[512];
  snprintf(all, sizeof all, "target=%s %s", model_is_on_gpus() ? "cuda" : "cpu", settings);
  ck_assert_int_lt(num_plans, AP_COUNT(plans));
  ASSERT_OK(ap_compile_module(host_parse(source), host_options(all), &err, &plans[num_plans]));
  return plans[num_plans++];
}

static const ap_plan *compile_model(int rows, bool trains, const char *settings) {
  char source[2048], all[512];
  snprintf(source, sizeof source,
           "!X = tensor<%dx8xf32>\n!H = tensor<%dx16xf32>\n"
           "!A = tensor<8x16xf32>\n!B = tensor<16x8xf32>\n!V = tensor<8xf32>\n"
           "func.func @main(%%x: !X {ap.name = \"x\", ap.batch},\n"
           "    %%w0: !A {ap.name = \"w0\", ap.param}, %%w1: !B {ap.name = \"w1\", ap.param},\n"
           "    %%mean: !V {ap.name = \"mean\", ap.buffer})\n"
           "    -> (tensor<f32> {ap.name = \"loss\"}, !X {ap.name = \"y\"}) {\n"
           "  %%0 = ap.matmul %%x, %%w0 {ap.scope = \"layers.0\"} : (!X, !A) -> !H\n"
           "  %%1 = %s ap.scope = \"layers.0\"} : (!H) -> !H\n"
           "  %%2 = ap.matmul %%1, %%w1 {ap.scope = \"layers.1\"} : (!H, !B) -> !X\n"
           "  %%y = ap.sub %%2, %%mean {ap.scope = \"layers.1\"} : (!X, !V) -> !X\n"
           "  %%next = ap.reduce %%2 {kind = \"mean\", dims = [0], ap.scope = \"layers.1\"}"
           " : (!X) -> !V\n"
           "  %s\n"
           "  %%3 = ap.mul %%y, %%y {ap.scope = \"layers.1\"} : (!X, !X) -> !X\n"
           "  %%4 = ap.reduce %%3 {kind = \"mean\", dims = [0, 1], ap.scope = \"layers.1\"}"
           " : (!X) -> tensor<f32>\n"
           "  return %%4, %%y : tensor<f32>, !X\n}\n",
           rows, rows, trains ? "ap.dropout %0 {p = 0.25," : "ap.scale %0 {factor = 1.0,",
           trains ? "ap.update %mean, %next : !V, !V" : "");
  snprintf(all, sizeof all, "%s %s", trains ? "optimizer=adamw" : "", settings);
  return model_compile(source, all);
}

const ap_plan *model_training(int rows, const char *settings) {
  return compile_model(rows, true, settings);
}

const ap_plan *model_evaluation(int rows, const char *settings) {
  return compile_model(rows, false, settings);
}

const ap_plan *model_large(int mebibytes, const char *settings) {
  char source[512];
  snprintf(source, sizeof source,
           "!A = tensor<%dx1xf32>\n!B = tensor<1x262144xf32>\n!Y = tensor<%dx262144xf32>\n"
           "func.func @main(%%a: !A {ap.name = \"a\"}, %%b: !B {ap.name = \"b\"}) -> !Y {\n"
           "  %%y = ap.mul %%a, %%b : (!A, !B) -> !Y\n"
           "  return %%y : !Y\n}\n",
           mebibytes, mebibytes);
  return model_compile(source, settings);
}

void model_feed_seeded(ap_session *session, const ap_plan *plan) {
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++)
    if (info.role == AP_BINDING_INPUT || info.role == AP_BINDING_PARAM ||
        info.role == AP_BINDING_BUFFER)
      ASSERT_OK(ap_session_feed_seeded(session, i, &err));
}

ap_session *model_open(const ap_plan *plan) {
  ap_session *session = host_open(plan);
  model_feed_seeded(session, plan);
  return session;
}

void model_feed(ap_session *session, const ap_plan *plan, int number) {
  float batch[MODEL_MOST_ROWS * MODEL_WIDTH];
  for (int i = 0; i < AP_COUNT(batch); i++)
    batch[i] = sinf((float)(i * i + 7 * number));
  int64_t x = host_tensor(plan, "x", AP_BINDING_INPUT);
  ap_tensor_info info;
  ck_assert(ap_plan_tensor(plan, x, &info) && info.bytes <= (int64_t)sizeof batch);
  ASSERT_OK(ap_session_feed(session, x, batch, info.bytes, &err));
}

double model_step(ap_session *session, const ap_plan *plan, int number) {
  double loss;
  ASSERT_OK(ap_session_use_plan(session, plan, &err));
  model_feed(session, plan, number);
  ASSERT_OK(ap_session_step(session, 0.01 * (1 + number % 3), &err, &loss));
  ck_assert(isfinite(loss) && loss > 0);
  return loss;
}

model_state model_state_of(ap_session *session, const ap_plan *plan) {
  model_state state = {0};
  ap_tensor_info info;
  int64_t used = 0;
  ASSERT_OK(ap_session_use_plan(session, plan, &err));
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    if (info.role != AP_BINDING_PARAM && info.role != AP_BINDING_STATE &&
        info.role != AP_BINDING_BUFFER)
      continue;
    ck_assert_int_le(used + info.bytes, MODEL_MOST_BYTES);
    ASSERT_OK(ap_session_fetch_everywhere(session, i, state.bytes + used, info.bytes, &err));
    used += info.bytes;
  }
  ck_assert_int_gt(used, 0);
  return state;
}

void assert_same_state(model_state a, model_state b) {
  for (int i = 0; i < MODEL_MOST_BYTES; i++)
    if (a.bytes[i] != b.bytes[i])
      ck_abort_msg("the states differ at byte %d", i);
}

int model_count_reported(ap_session *session, const char *words) {
  char *report;
  int count = 0;
  ASSERT_OK(ap_session_report(session, 0, 0, &err, &report));
  for (const char *at = report; (at = strstr(at, words)); at++)
    count++;
  free(report);
  return count;
}

bool model_is_launched(void) { return getenv("OMPI_COMM_WORLD_RANK"); }

const char *model_folder(void) {
  static char path[64];
  snprintf(path, sizeof path, "test-checkpoint-%d",
           (int)(model_is_launched() ? getppid() : getpid()));
  return path;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
  (void)about, (void)kind, (void)place;
  return remove(path);
}

void model_remove_folder(void) {
  ck_assert_int_eq(nftw(model_folder(), remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}
