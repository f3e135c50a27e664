/* The caller's tensors on a GPU, in and out by DLPack. The caller never waits between its own work
 * and the session's calls. Under mpirun, four processes each have the tensors on their own GPU. */
#include <math.h>
#include <stdlib.h>

#include "tests/gpu/caller.h"

enum { ROWS = 16, COUNT = ROWS * MODEL_WIDTH };

static const struct {
  const char *strategy;
  int gpu;
} cases[] = {{"", 0},
             {"mesh=dp=2 shard=x=dp,_ zero=3", 1},
             {"mesh=dp=2,tp=2 shard=x=dp,_ shard=w0=tp,_ shard=w1=_,tp", 2},
             {"mesh=dp=2,pp=2 shard=x=dp,_ pipeline-axis=pp micro-batches=2", 0}};
enum { ON_TWO_GPUS = 1, ON_FOUR_GPUS = 2 };

static int64_t shape[] = {ROWS, MODEL_WIDTH}; /* of x, y and w1 */
static const ap_plan *plan;
static ap_session *session, *plain; /* the second gets the same from the host */
static int64_t x, y, w1;
static int gpu;

/* The stand-ins run the default stream as late as they may and the session's compute stream as
 * early, or the other way round. */
static void start(int number) {
  setenv("FAKE_GPU_EAGER_DEFAULT_STREAM", number % 2 ? "1" : "0", 1);
  setenv("FAKE_GPU_EAGER_STREAM", number % 2 ? "1" : "0", 1);
  const char *local_rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  gpu = local_rank ? (int)strtol(local_rank, NULL, 10) : cases[number / 2].gpu;
  plan = model_training(ROWS, cases[number / 2].strategy);
  x = host_tensor(plan, "x", AP_BINDING_INPUT);
  y = host_tensor(plan, "y", AP_BINDING_RESULT);
  w1 = host_tensor(plan, "w1", AP_BINDING_PARAM);
  caller_use_gpu(gpu);
  session = model_open(plan);
  plain = model_open(plan);
}

static void stop(void) {
  assert_same_state(model_state_of(session, plan), model_state_of(plain, plan));
  ap_session_close(plain);
  ap_session_close(session);
}

static void produce(const caller_matrix *matrix, int64_t tensor, int number) {
  for (int i = 0; i < COUNT; i++)
    matrix->host[i] = cosf((float)(i * i + number));
  caller_upload(matrix);
  ASSERT_OK(ap_session_feed(plain, tensor, matrix->host, (int64_t)matrix->bytes, &err));
}

static void step_both(void) {
  double loss, expected;
  ASSERT_OK(ap_session_step(session, 0.01, &err, &loss));
  ASSERT_OK(ap_session_step(plain, 0.01, &err, &expected));
  ck_assert_double_eq(loss, expected);
}

/* Only rank 0's tensors are written. */
static void assert_holds(const caller_matrix *matrix, int64_t tensor) {
  float expected[COUNT];
  caller_download(matrix);
  ASSERT_OK(ap_session_fetch(plain, tensor, expected, sizeof expected, &err));
  if (ap_session_first_rank(session) == 0)
    ck_assert_mem_eq(matrix->host, expected, sizeof expected);
}

static void spoil(const caller_matrix *matrix) {
  CU(cuMemsetD8Async, matrix->address, 0xff, matrix->bytes, CU_STREAM_LEGACY);
}

START_TEST(copies_keep_their_place_in_the_default_stream) {
  start(_i);
  caller_matrix matrix = caller_allocate(gpu, shape);
  for (int i = 0; i < 3; i++) {
    int64_t fed = i == 1 ? w1 : x, fetched = i == 1 ? y : w1;
    produce(&matrix, fed, i);
    ASSERT_OK(ap_session_feed_dlpack(session, fed, &matrix.tensor, &err));
    spoil(&matrix);
    step_both();
    spoil(&matrix);
    ASSERT_OK(ap_session_fetch_dlpack(session, fetched, &matrix.tensor, &err));
    assert_holds(&matrix, fetched);
  }
  caller_free(&matrix);
  stop();
}

START_TEST(bound_tensors_follow_replayed_steps) {
  start(_i);
  caller_matrix input = caller_allocate(gpu, shape), weights = caller_allocate(gpu, shape);
  produce(&weights, w1, 9);
  ASSERT_OK(ap_session_bind(session, x, &input.tensor, &err));
  ASSERT_OK(ap_session_bind(session, w1, &weights.tensor, &err));
  for (int i = 0; i < 3; i++) {
    produce(&input, x, i);
    step_both();
    assert_holds(&weights, w1);
  }
  ck_assert_int_eq(model_count_reported(session, "replayed"), 2);
  caller_free(&input);
  caller_free(&weights);
  stop();
}

START_TEST(weights_are_rank_0s_and_batches_must_agree) {
  start(2 * ON_FOUR_GPUS);
  caller_matrix matrix = caller_allocate(gpu, shape);
  int rank = (int)ap_session_first_rank(session);
  produce(&matrix, w1, rank);
  ASSERT_OK(ap_session_feed_dlpack(session, w1, &matrix.tensor, &err));
  produce(&matrix, w1, 0);
  produce(&matrix, x, rank == 2);
  ASSERT_OK(ap_session_feed_dlpack(session, x, &matrix.tensor, &err));
  double loss;
  ASSERT_REFUSED(ap_session_step(session, 0.01, &err, &loss), "'x' differs between rank 2 and");
  produce(&matrix, x, 0);
  ASSERT_OK(ap_session_feed_dlpack(session, x, &matrix.tensor, &err));
  step_both();
  caller_free(&matrix);
  stop();
}

START_TEST(wrong_tensors_are_refused_and_change_nothing) {
  start(0);
  caller_matrix matrix = caller_allocate(0, shape), elsewhere = matrix;
  if (_i) {
    caller_use_gpu(1);
    elsewhere = caller_allocate(1, shape);
    caller_use_gpu(0);
  }
  produce(&matrix, x, 0);
  ASSERT_OK(ap_session_bind(session, x, &matrix.tensor, &err));
  const DLTensor right = matrix.tensor;
  DLTensor wrong[] = {right, right, right, right, right, right, right, elsewhere.tensor};
  wrong[0].device.device_id = 1;
  wrong[1].strides = (int64_t[]){1, ROWS};
  wrong[2].dtype = (DLDataType){kDLBfloat, 16, 1};
  wrong[3].shape = (int64_t[]){MODEL_WIDTH, ROWS};
  wrong[4].data = matrix.host;
  wrong[5].device.device_type = kDLROCM;
  wrong[6].byte_offset = 2;
  wrong[7].device.device_id = 0;
  static const char *const causes[] = {
      "it is on GPU 1, but this process's ranks are on GPUs 0 to 0",
      "not those of a dense, row-major tensor",
      "it holds bfloat16, but the tensor is 16x8xf32",
      "its dim 0 has the size 8",
      "its first byte is not in a GPU's memory",
      "device type 10",
      "not aligned",
      "it claims GPU 0, but its data is on GPU 1"};
  for (int i = 0; i < AP_COUNT(wrong) - !_i; i++) {
    ASSERT_REFUSED(ap_session_feed_dlpack(session, w1, &wrong[i], &err), causes[i]);
    ASSERT_REFUSED(ap_session_fetch_dlpack(session, w1, &wrong[i], &err), causes[i]);
    ASSERT_REFUSED(ap_session_bind(session, x, &wrong[i], &err), causes[i]);
  }
  ASSERT_REFUSED(ap_session_fetch_dlpack(session, y, &right, &err), "before the first step");
  ASSERT_REFUSED(ap_session_feed_dlpack(session, y, &right, &err), "cannot be fed");
  step_both();
  caller_free(&matrix);
  stop();
}

/* Blocks that are uneven and cut in two dims, and truth values that are not 0 or 1. */
START_TEST(any_layout_and_type_crosses) {
  static const struct {
    const char *source;
    DLDataType dtype;
  } kinds[] = {{"!T = tensor<3x5x7xi64>\nfunc.func @main(%t: !T {ap.name = \"t\"}) -> !T {\n"
                "  %y = ap.add %t, %t : (!T, !T) -> !T\n  return %y : !T\n}\n",
                {kDLInt, 64, 1}},
               {"!T = tensor<3x5x7xi1>\nfunc.func @main(%t: !T {ap.name = \"t\"}) -> !T {\n"
                "  %y = ap.compare %t, %t {kind = \"ne\"} : (!T, !T) -> !T\n  return %y : !T\n}\n",
                {kDLUInt, 8, 1}}};
  plan = model_compile(kinds[_i].source, "mesh=a=2,b=2 shard=t=_,a,b");
  session = host_open(plan);
  caller_use_gpu(3);
  caller_matrix matrix = caller_allocate(3, (int64_t[]){105, 2});
  DLTensor tensor = {matrix.tensor.data,   {kDLCUDA, 3},          3, kinds[_i].dtype,
                     (int64_t[]){3, 5, 7}, (int64_t[]){35, 7, 1}, 0};
  unsigned char *bytes = (unsigned char *)matrix.host, expected[105 * 8], fetched[105 * 8];
  size_t size = (size_t)105 * kinds[_i].dtype.bits / 8;
  for (size_t i = 0; i < sizeof expected; i++) {
    bytes[i] = (unsigned char)(i % 3 ? i % 251 : 0);
    expected[i] = _i ? bytes[i] != 0 : bytes[i];
  }
  caller_upload(&matrix);
  ASSERT_OK(ap_session_feed_dlpack(session, 0, &tensor, &err));
  ASSERT_OK(ap_session_fetch(session, 0, fetched, (int64_t)size, &err));
  ck_assert_mem_eq(fetched, expected, size);
  spoil(&matrix);
  ASSERT_OK(ap_session_fetch_dlpack(session, 0, &tensor, &err));
  caller_download(&matrix);
  ck_assert_mem_eq(bytes, expected, size);
  caller_free(&matrix);
  ap_session_close(session);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("device tensors");
  TCase *tests = model_case(suite);
  bool is_launched = model_is_launched();
  bool has_two = caller_has_gpus(2, "the tests with a second GPU");
  bool has_four = caller_has_gpus(4, "the tests on four ranks");
  int first = is_launched ? ON_FOUR_GPUS : 0;
  int end = has_four ? AP_COUNT(cases) : has_two ? ON_FOUR_GPUS : ON_TWO_GPUS;
  tcase_add_loop_test(tests, copies_keep_their_place_in_the_default_stream, 2 * first, 2 * end);
  tcase_add_loop_test(tests, bound_tensors_follow_replayed_steps, 2 * first, 2 * end);
  if (is_launched && has_four)
    tcase_add_test(tests, weights_are_rank_0s_and_batches_must_agree);
  if (!is_launched)
    tcase_add_test(tests, wrong_tensors_are_refused_and_change_nothing);
  if (!is_launched && has_two)
    tcase_add_loop_test(tests, wrong_tensors_are_refused_and_change_nothing, 1, 2);
  if (!is_launched && has_four)
    tcase_add_loop_test(tests, any_layout_and_type_crosses, 0, 2);
  return suite;
}
