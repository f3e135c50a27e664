/* A caller's buffers as a session's tensors. The loss is sum(x * w), so its gradient is x. */
#include "autopar/dlpack.h"
#include "tests/unit/embed/host.h"

enum { ROWS = 3, COLUMNS = 2, COUNT = ROWS * COLUMNS };

static int64_t shape[] = {ROWS, COLUMNS};
static ap_plan *plan;
static ap_session *session;
static int64_t x, w, gradient, loss;

static void start(void) {
  MlirModule module =
      host_parse("!T = tensor<3x2xf32>\n"
                 "func.func @main(%x: !T {ap.name = \"x\"}, %w: !T {ap.name = \"w\", ap.param}) -> "
                 "tensor<f32> {\n"
                 "  %0 = ap.mul %x, %w : (!T, !T) -> !T\n"
                 "  %1 = ap.reduce %0 {kind = \"sum\", dims = [0, 1]} : (!T) -> tensor<f32>\n"
                 "  return %1 : tensor<f32>\n}\n");
  ASSERT_OK(
      ap_compile_module(module, host_options("mesh=dp=2 shard=*=dp,_ optimizer=sgd"), &err, &plan));
  session = host_open(plan);
  x = host_tensor(plan, "x", AP_BINDING_INPUT);
  w = host_tensor(plan, "w", AP_BINDING_PARAM);
  gradient = host_tensor(plan, "w", AP_BINDING_GRADIENT);
  loss = host_tensor(plan, "out0", AP_BINDING_RESULT);
}

static void stop(void) {
  ap_session_close(session);
  ap_plan_destroy(plan);
}

static DLTensor matrix(void *data, int64_t *strides) {
  return (DLTensor){data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0};
}

START_TEST(bound_buffers_are_read_and_written_by_each_step) {
  start();
  float input[COUNT] = {1, 2, 3, 4, 5, 6}, weights[COUNT] = {1, 1, 1, 1, 1, 1};
  float by_column[COUNT] = {0}, total = 0;
  DLTensor buffer = matrix(input, NULL);
  ASSERT_OK(ap_session_bind(session, x, &buffer, &err));
  buffer = matrix(weights, NULL);
  ASSERT_OK(ap_session_bind(session, w, &buffer, &err));
  buffer = matrix(by_column, (int64_t[]){1, ROWS});
  ASSERT_OK(ap_session_bind(session, gradient, &buffer, &err));
  buffer = (DLTensor){&total, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, NULL, NULL, 0};
  ASSERT_OK(ap_session_bind(session, loss, &buffer, &err));

  double returned;
  ASSERT_OK(ap_session_step(session, 0.5, &err, &returned));
  ck_assert(total == 21 && returned == 21);
  for (int i = 0; i < COUNT; i++) {
    ck_assert_float_eq(weights[i], 1 - input[i] / 2);
    ck_assert_float_eq(by_column[i % COLUMNS * ROWS + i / COLUMNS], input[i]);
    input[i] = 2;
  }
  ASSERT_OK(ap_session_bind(session, gradient, NULL, &err));
  ASSERT_OK(ap_session_step(session, 0.5, &err, &returned));
  ck_assert_float_eq(total, 2 * (COUNT - 10.5F));
  ck_assert_float_eq(weights[5], -3);
  ck_assert_float_eq(by_column[5], 6);
  stop();
}
END_TEST

START_TEST(strides_may_be_negative_or_zero) {
  start();
  float padded[] = {9, 1, 2, 3}, fetched[COUNT];
  DLTensor buffer = matrix(padded, (int64_t[]){-1, 0});
  buffer.byte_offset = 3 * sizeof(float);
  ASSERT_OK(ap_session_feed_dlpack(session, w, &buffer, &err));
  ASSERT_REFUSED(ap_session_fetch_dlpack(session, w, &buffer, &err), "its elements overlap");
  buffer = matrix(fetched, NULL);
  ASSERT_OK(ap_session_fetch_dlpack(session, w, &buffer, &err));
  static const float expected[COUNT] = {3, 3, 2, 2, 1, 1};
  for (int i = 0; i < COUNT; i++)
    ck_assert_float_eq(fetched[i], expected[i]);
  stop();
}
END_TEST

START_TEST(wrong_buffers_are_refused_and_change_nothing) {
  start();
  float data[COUNT] = {1, 1, 1, 1, 1, 1};
  const DLTensor right = matrix(data, NULL);
  ASSERT_OK(ap_session_bind(session, x, &right, &err));
  ASSERT_OK(ap_session_feed_dlpack(session, w, &right, &err));
  DLTensor wrong[] = {right, right, right, right, right, right, right};
  wrong[0].dtype.bits = 64;
  wrong[1].ndim = 1;
  wrong[2].shape = (int64_t[]){ROWS, 5};
  wrong[3].device.device_type = kDLCUDA;
  wrong[4].data = NULL;
  wrong[5].byte_offset = 1;
  wrong[6].strides = (int64_t[]){INT64_MIN, 1};
  static const char *const causes[] = {"for 'x': it holds float64, but the tensor is 3x2xf32",
                                       "it has 1 dims",
                                       "dim 1 has the size 5",
                                       "not in host memory",
                                       "no data",
                                       "not aligned",
                                       "overflow"};
  for (int i = 0; i < AP_COUNT(wrong); i++)
    ASSERT_REFUSED(ap_session_bind(session, x, &wrong[i], &err), causes[i]);
  ASSERT_REFUSED(ap_session_bind(session, 99, &right, &err), "no tensor number 99");
  ASSERT_REFUSED(ap_session_feed_dlpack(session, x, NULL, &err), "it is null");
  double returned;
  ASSERT_OK(ap_session_step(session, 0, &err, &returned));
  ck_assert_double_eq(returned, COUNT);
  stop();
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("DLPack");
  TCase *tests = host_case(suite);
  tcase_add_test(tests, bound_buffers_are_read_and_written_by_each_step);
  tcase_add_test(tests, strides_may_be_negative_or_zero);
  tcase_add_test(tests, wrong_buffers_are_refused_and_change_nothing);
  return suite;
}
