/* What a session asks of the driver, by the stand-in's counts, and how it meets a failed capture.
 */
#include <stdlib.h>

#include "tests/gpu/caller.h"
#include "tests/gpu/stand_ins/fake_gpu.h"

#define DATA "mesh=dp=2 shard=x=dp,_"

typedef struct counts {
  long enqueued, graph_launches, host_waits;
} counts;

/* Since the last time. */
static counts take_counts(void) {
  fake_tally *tally = caller_symbol("fake_counts");
  counts taken = {tally->enqueued, tally->graph_launches, tally->host_waits};
  tally->enqueued = tally->graph_launches = tally->host_waits = 0;
  return taken;
}

START_TEST(a_replayed_step_makes_the_same_few_calls_whatever_its_length) {
  const ap_plan *plans[] = {model_training(16, ""),
                            model_training(16, "micro-batches=4 amp=bf16 clip-norm=0.5")};
  counts eager[2], replayed[2];
  for (int i = 0; i < 2; i++) {
    ap_session *session = model_open(plans[i]);
    take_counts();
    model_step(session, plans[i], 0);
    eager[i] = take_counts();
    model_step(session, plans[i], 1);
    take_counts();
    model_step(session, plans[i], 2);
    replayed[i] = take_counts();
    ck_assert_int_eq(eager[i].graph_launches, 0);
    ck_assert_int_eq(replayed[i].graph_launches, 1);
    /* The batch and the control block go in; that block, the loss and a flag come out. */
    ck_assert_int_le(replayed[i].enqueued, 5);
    ap_session_close(session);
  }
  ck_assert_int_gt(eager[1].enqueued, eager[0].enqueued);
  ck_assert_int_gt(eager[0].enqueued, 10);
}

START_TEST(feeding_does_not_wait_for_the_gpu) {
  const ap_plan *plan = model_training(16, _i ? DATA : "");
  ap_session *session = model_open(plan), *plain = model_open(plan);
  int64_t x = host_tensor(plan, "x", AP_BINDING_INPUT);
  take_counts();
  model_feed(session, plan, 1);
  counts fed = take_counts();
  ck_assert_int_eq(fed.host_waits, 0);
  ck_assert_int_eq(fed.enqueued, 1 + _i);
  double loss;
  ASSERT_OK(ap_session_step(session, 0.02, &err, &loss));
  ck_assert_double_eq(loss, model_step(plain, plan, 1));

  caller_use_gpu(0);
  caller_matrix matrix = caller_allocate(0, (int64_t[]){16, MODEL_WIDTH});
  take_counts();
  ASSERT_OK(ap_session_feed_dlpack(session, x, &matrix.tensor, &err));
  ASSERT_OK(ap_session_fetch_dlpack(session, x, &matrix.tensor, &err));
  ck_assert_int_eq(take_counts().host_waits > 0, _i);
  matrix.tensor.byte_offset = matrix.bytes / 2;
  ASSERT_REFUSED(ap_session_feed_dlpack(session, x, &matrix.tensor, &err), "its last byte");
  caller_free(&matrix);
  ap_session_close(plain);
  ap_session_close(session);
}

/* The stand-in copies as late as it may, so a half that is filled again too early shows. */
START_TEST(a_tensor_larger_than_the_pinned_memory_arrives_whole) {
  enum { COUNT = 5000011 };
  const ap_plan *plan =
      model_compile("!T = tensor<5000011xf32>\nfunc.func @main(%t: !T {ap.name = \"t\"}) -> !T {\n"
                    "  %y = ap.add %t, %t : (!T, !T) -> !T\n  return %y : !T\n}\n",
                    "");
  ap_session *session = host_open(plan);
  static float values[COUNT];
  for (int i = 0; i < COUNT; i++)
    values[i] = (float)i;
  ASSERT_OK(ap_session_feed(session, 0, values, sizeof values, &err));
  memset(values, 0, sizeof values);
  ASSERT_OK(ap_session_fetch(session, 0, values, sizeof values, &err));
  int right = 0;
  while (right < COUNT && values[right] == (float)right)
    right++;
  ck_assert_int_eq(right, COUNT);
  ap_session_close(session);
}

START_TEST(if_one_gpu_cannot_capture_all_go_on_eagerly_with_one_warning) {
  const ap_plan *plan = model_training(16, DATA), *evaluation = model_evaluation(8, DATA);
  ap_session *session = model_open(plan), *plain = model_open(plan);
  double losses[4];
  for (int i = 0; i < 4; i++)
    losses[i] = model_step(plain, plan, i);
  setenv("FAKE_GPU_WITHOUT_GRAPHS", _i ? "1" : "0", 1);
  take_counts();
  for (int i = 0; i < 4; i++) {
    ck_assert_double_eq(model_step(session, plan, i), losses[i]);
    model_step(session, evaluation, i);
  }
  ck_assert_int_eq(take_counts().graph_launches, 0);
  ck_assert_int_eq(model_count_reported(session, "replayed"), 0);
  const char *warning = ap_session_warning(session, 0);
  ck_assert(warning && strstr(warning, "no CUDA graph") && strstr(warning, "out of memory"));
  ck_assert_pstr_eq(ap_session_warning(session, 1), NULL);
  ap_session_close(plain);
  ap_session_close(session);
}

START_TEST(a_capture_that_nccl_refuses_names_the_way_out) {
  const ap_plan *plan = model_training(16, DATA);
  setenv("FAKE_NCCL_WITHOUT_GRAPHS", "1", 1);
  CUcontext own = caller_use_gpu(5), found;
  ap_session *session = model_open(plan);
  double loss;
  model_step(session, plan, 0);
  ASSERT_REFUSED(ap_session_step(session, 0, &err, &loss), "AUTOPAR_CUDA_GRAPHS=0");
  ck_assert_ptr_nonnull(strstr(err.message, "this NCCL cannot be captured"));
  ap_session_close(session);
  CU(cuCtxGetCurrent, &found);
  ck_assert_ptr_eq(found, own);
}

/* The faults count NCCL's operations as they run, so this one comes in a replay. */
START_TEST(a_fault_in_a_replayed_step_ends_it) {
  const ap_plan *plan = model_training(16, DATA);
  setenv(_i ? "FAKE_NCCL_HANG_AT" : "FAKE_NCCL_ERROR_AT", "20", 1);
  ap_session *session;
  ASSERT_OK(ap_session_open(plan, &(ap_session_config){.timeout_seconds = 10}, &err, &session));
  model_feed_seeded(session, plan);
  double loss;
  ap_status status = AP_OK;
  for (int i = 0; i < 30 && status == AP_OK; i++)
    status = ap_session_step(session, 0.01, &err, &loss);
  ASSERT_REFUSED(status, _i ? "timed out" : "NCCL failed");
  ck_assert_int_gt(model_count_reported(session, "replayed"), 0);
  ap_session_close(session);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("host calls");
  TCase *tests = model_case(suite);
  tcase_add_test(tests, a_replayed_step_makes_the_same_few_calls_whatever_its_length);
  tcase_add_loop_test(tests, feeding_does_not_wait_for_the_gpu, 0, 2);
  tcase_add_test(tests, a_tensor_larger_than_the_pinned_memory_arrives_whole);
  tcase_add_loop_test(tests, if_one_gpu_cannot_capture_all_go_on_eagerly_with_one_warning, 0, 2);
  tcase_add_test(tests, a_capture_that_nccl_refuses_names_the_way_out);
  tcase_add_loop_test(tests, a_fault_in_a_replayed_step_ends_it, 0, 2);
  return suite;
}
