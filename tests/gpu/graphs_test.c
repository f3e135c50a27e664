/* Replayed steps against eager ones, and what a session leaves of the caller's context and memory.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tests/gpu/caller.h"

enum { STEPS = 5, ON_ONE_GPU = 2, ON_TWO_GPUS = 5 };

static const char *const strategies[] = {
    "",
    "micro-batches=4 amp=bf16 clip-norm=0.5",
    [ON_ONE_GPU] = "mesh=dp=2 shard=x=dp,_ zero=3 micro-batches=2 amp=bf16",
    "mesh=pp=2 pipeline-axis=pp micro-batches=4",
    "mesh=pp=2 pipeline-axis=pp micro-batches=4 schedule=zb",
    [ON_TWO_GPUS] = "mesh=dp=2,tp=2 shard=x=dp,_ shard=w0=_,tp shard=w1=tp,_ overlap-pieces=2",
    "mesh=dp=2,pp=2 shard=x=dp,_ pipeline-axis=pp micro-batches=4 zero=1"};

typedef struct run {
  double losses[STEPS];
  model_state state;
  int replayed;
} run;

/* Each step has its own batch, learning rate and masks. Before the last, a checkpoint of another
 * seed is loaded, which also restarts the report. */
static run train(const ap_plan *plan, const char *graphs, const char *folder) {
  run r;
  setenv("AUTOPAR_CUDA_GRAPHS", graphs, 1);
  ap_session *session = model_open(plan);
  for (int i = 0; i < STEPS - 1; i++) {
    r.losses[i] = model_step(session, plan, i);
    if (i == 0)
      ck_assert_int_eq(model_count_reported(session, "replayed"), 0);
  }
  r.state = model_state_of(session, plan);
  r.replayed = model_count_reported(session, "replayed");
  ASSERT_OK(ap_session_load(session, folder, &err));
  r.losses[STEPS - 1] = model_step(session, plan, STEPS);
  r.replayed += model_count_reported(session, "replayed");
  ck_assert_pstr_eq(ap_session_warning(session, 0), NULL);
  ap_session_close(session);
  return r;
}

START_TEST(replayed_steps_have_the_bits_of_eager_ones) {
  const ap_plan *plan = model_training(16, strategies[_i]);
  ap_session *other;
  ASSERT_OK(ap_session_open(plan, &(ap_session_config){.seed = 77}, &err, &other));
  model_feed_seeded(other, plan);
  ASSERT_OK(ap_session_save(other, model_folder(), &err));
  ap_session_close(other);
  run eager = train(plan, "0", model_folder()), replayed = train(plan, "1", model_folder());
  model_remove_folder();
  ck_assert_int_eq(eager.replayed, 0);
  ck_assert_int_eq(replayed.replayed, STEPS - 1);
  ck_assert_mem_eq(replayed.losses, eager.losses, sizeof eager.losses);
  assert_same_state(replayed.state, eager.state);
}

/* Through cuBLASLt and cuDNN. Gathered weights are in flight at the first use of each. */
START_TEST(a_transformer_block_is_replayed) {
  static char source[8192];
  const char *path = getenv("AUTOPAR_TEST_BLOCK");
  FILE *file = fopen(path ? path : "tests/gpu/block.mlir", "r");
  ck_assert(file && fread(source, 1, sizeof source - 1, file) > 0);
  fclose(file);
  const ap_plan *plan = model_compile(
      source, _i ? "optimizer=sgd amp=bf16 deterministic=true micro-batches=2 mesh=dp=2 "
                   "shard=ids=dp,_ shard=labels=dp,_ zero=3"
                 : "optimizer=sgd amp=bf16 deterministic=true micro-batches=2");
  double losses[2][3];
  for (int replays = 0; replays < 2; replays++) {
    setenv("AUTOPAR_CUDA_GRAPHS", replays ? "1" : "0", 1);
    ap_session *session = model_open(plan);
    for (int i = 0; i < 3; i++)
      ASSERT_OK(ap_session_step(session, 0.1, &err, &losses[replays][i]));
    ck_assert_int_eq(model_count_reported(session, "replayed"), replays ? 2 : 0);
    ap_session_close(session);
  }
  ck_assert_mem_eq(losses[0], losses[1], sizeof losses[0]);
  ck_assert_double_lt(losses[1][2], losses[1][0]);
}

static double used_mebibytes(void) {
  size_t free_bytes, total_bytes;
  CU(cuMemGetInfo, &free_bytes, &total_bytes);
  return (double)(total_bytes - free_bytes) / (1 << 20);
}

START_TEST(a_step_is_captured_again_when_the_arena_moves) {
  const char *mesh = _i ? "mesh=dp=2" : "";
  const ap_plan *plan = model_training(16, _i ? "mesh=dp=2 shard=x=dp,_" : "");
  const ap_plan *small = model_large(64, mesh), *large = model_large(128, mesh);
  caller_use_gpu(0);
  ap_session *session = model_open(plan), *plain = model_open(plan);
  for (int i = 0; i < 2; i++)
    ck_assert_double_eq(model_step(session, plan, i), model_step(plain, plan, i));
  double before = used_mebibytes();
  ASSERT_OK(ap_session_use_plan(session, small, &err));
  ASSERT_OK(ap_session_use_plan(session, large, &err));
  ck_assert_double_eq_tol(used_mebibytes() - before, 128, 24);
  ck_assert_double_eq(model_step(session, plan, 2), model_step(plain, plan, 2));
  ASSERT_OK(ap_session_drop_plan(session, large, &err));
  ck_assert_double_eq_tol(used_mebibytes() - before, 64, 24);
  ck_assert_double_eq(model_step(session, plan, 3), model_step(plain, plan, 3));
  ck_assert_int_eq(model_count_reported(session, "replayed"), 3);
  ap_session_close(plain);
  ap_session_close(session);
}

START_TEST(traced_steps_are_not_replayed) {
  const ap_plan *plan = model_training(16, "");
  ap_session *session = model_open(plan), *plain = model_open(plan);
  for (int i = 0; i < 4; i++) {
    if (i == 2)
      ASSERT_OK(ap_session_start_trace(session, &err));
    ck_assert_double_eq(model_step(session, plan, i), model_step(plain, plan, i));
  }
  ck_assert_int_eq(model_count_reported(session, "replayed"), 1);
  ap_session_close(plain);
  ap_session_close(session);
}

static CUcontext callers[2];
static int depth;

/* The whole stack, and nothing below it. */
static void assert_contexts_kept(void) {
  CUcontext found;
  for (int i = depth - 1; i >= 0; i--) {
    CU(cuCtxPopCurrent, &found);
    ck_assert_ptr_eq(found, callers[i]);
  }
  CU(cuCtxGetCurrent, &found);
  ck_assert_ptr_null(found);
  for (int i = 0; i < depth; i++)
    CU(cuCtxPushCurrent, callers[i]);
}

#define KEEPS(call)                                                                                \
  do {                                                                                             \
    call;                                                                                          \
    assert_contexts_kept();                                                                        \
  } while (0)

/* The caller has no context, another GPU's, or that one pushed onto the session's. */
START_TEST(every_call_leaves_the_callers_contexts) {
  const ap_plan *plan = model_training(16, ""), *evaluation = model_evaluation(8, "");
  const ap_plan *huge = model_large(1 << 23, "");
  callers[0] = caller_use_gpu(0);
  caller_matrix matrix = caller_allocate(0, (int64_t[]){16, MODEL_WIDTH});
  depth = _i < 2 ? 2 * _i : _i - 1;
  callers[depth > 1] = _i < 2 ? callers[0] : caller_use_gpu(1);
  CU(cuCtxSetCurrent, NULL);
  for (int i = 0; i < depth; i++)
    CU(cuCtxPushCurrent, callers[i]);

  ap_session *session;
  int64_t w1 = host_tensor(plan, "w1", AP_BINDING_PARAM);
  KEEPS(ASSERT_REFUSED(ap_session_open(huge, NULL, &err, &session), "GPU memory"));
  KEEPS(session = model_open(plan));
  for (int i = 0; i < 3; i++)
    KEEPS(model_step(session, plan, i));
  KEEPS(model_state_of(session, plan));
  KEEPS(ASSERT_OK(ap_session_fetch_dlpack(session, w1, &matrix.tensor, &err)));
  KEEPS(ASSERT_OK(ap_session_bind(session, w1, &matrix.tensor, &err)));
  KEEPS(ASSERT_OK(ap_session_save(session, model_folder(), &err)));
  KEEPS(ASSERT_OK(ap_session_load(session, model_folder(), &err)));
  model_remove_folder();
  KEEPS(ASSERT_REFUSED(ap_session_load(session, model_folder(), &err), model_folder()));
  KEEPS(ASSERT_REFUSED(ap_session_use_plan(session, huge, &err), "GPU memory"));
  KEEPS(model_step(session, evaluation, 0));
  KEEPS(ASSERT_OK(ap_session_drop_plan(session, plan, &err)));
  KEEPS(ap_session_close(session));
  caller_use_gpu(0);
  caller_free(&matrix);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("graphs");
  TCase *tests = model_case(suite);
  bool has_two = caller_has_gpus(2, "the tests on two ranks");
  int end = caller_has_gpus(4, "the tests on four ranks") ? AP_COUNT(strategies)
            : has_two                                     ? ON_TWO_GPUS
                                                          : ON_ONE_GPU;
  tcase_add_loop_test(tests, replayed_steps_have_the_bits_of_eager_ones, 0, end);
  tcase_add_loop_test(tests, a_transformer_block_is_replayed, 0, 1 + has_two);
  tcase_add_loop_test(tests, a_step_is_captured_again_when_the_arena_moves, 0, 1 + has_two);
  tcase_add_test(tests, traced_steps_are_not_replayed);
  tcase_add_loop_test(tests, every_call_leaves_the_callers_contexts, 0, has_two ? 4 : 2);
  return suite;
}
