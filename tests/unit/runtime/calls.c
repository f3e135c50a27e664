/* What a rank reads from a library call, and the calls and held buffers that are refused. */
#include "runtime/plan/calls.h"
#include "runtime/plan/check.h"
#include "runtime/plan/query.h"
#include "tests/unit/runtime/sketch.h"

enum { X, W, BIAS, Y, WORKSPACE, NUM_BUFFERS };
enum { WORKSPACE_BYTES = 100 };

/* y = x w^T + bias, with 5 rows on 4 ranks: 2, 2, 1 and none. */
static ap_plan *linear(void) {
  static const int64_t buffers[] = {X, W, BIAS, Y, WORKSPACE}, numbers[] = {1};
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x4", NULL);
  sketch_bind(&s, "x", AP_BINDING_INPUT, sketch_type(mesh, AP_F32, "7 5x 3"));
  sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(mesh, AP_F32, "4 3"));
  sketch_bind(&s, "bias", AP_BINDING_BUFFER, sketch_type(mesh, AP_F32, "4"));
  sketch_bind(&s, "y", AP_BINDING_RESULT, sketch_type(mesh, AP_F32, "7 5x 4"));
  s.buffers[s.num_buffers++] = (ap_buffer){.type = -1, .bytes = WORKSPACE_BYTES};
  ap_instruction *call = sketch_matmul(&s, "bmk,nk,n->bmn", X, W, Y);
  call->buffers = buffers;
  call->num_buffers = NUM_BUFFERS;
  call->num_read = Y;
  call->numbers = (ap_numbers){AP_COUNT(numbers), numbers};
  return sketch_finish(&s);
}

static void assert_dim(const ap_strided *tensor, char letter, ap_strided_dim wanted) {
  ap_strided_dim dim = ap_dim_named(tensor, letter);
  ck_assert_mem_eq(&dim, &wanted, sizeof dim);
}

START_TEST(each_rank_has_its_own_extents_and_strides) {
  static const int64_t rows[] = {2, 2, 1, 0};
  ap_error err;
  ap_library_call call;
  ap_plan *plan = linear();
  plan->switches.deterministic = true;
  ASSERT_OK(ap_plan_check(plan, &err));
  ASSERT_OK(ap_read_call(plan, plan->programs, plan->programs->instructions, _i, &err, &call));
  ck_assert(call.num_tensors == WORKSPACE && call.num_read == Y);
  ck_assert(call.workspace_bytes == WORKSPACE_BYTES && call.switches.deterministic &&
            !call.switches.tf32);
  ck_assert(call.numbers[0] == 1 && call.numbers[1] == 0);
  ck_assert_int_eq(ap_count_empty_results(&call), rows[_i] == 0);
  ck_assert_int_eq(ap_matmul_flops(AP_MATMUL, &call), rows[_i] * 2 * 7 * 3 * 4);
  assert_dim(&call.tensors[W], 'n', (ap_strided_dim){4, 3, 0, 4});
  assert_dim(&call.tensors[W], 'b', (ap_strided_dim){1, 0, 0, 1});
  if (rows[_i] > 0) {
    assert_dim(&call.tensors[X], 'm', (ap_strided_dim){rows[_i], 3, INT64_C(2) * _i, 5});
    assert_dim(&call.tensors[Y], 'b', (ap_strided_dim){7, 4 * rows[_i], 0, 7});
  }
  ap_plan_destroy(plan);
}
END_TEST

#define PLANT(fault, words)                                                                        \
  do {                                                                                             \
    ap_error err;                                                                                  \
    ap_plan *plan = linear();                                                                      \
    ap_buffer *buffers = plan->programs->buffers;                                                  \
    ap_instruction *call = plan->programs->instructions;                                           \
    (void)buffers, (void)call, (fault);                                                            \
    ASSERT_REFUSED(ap_plan_check(plan, &err), (words));                                            \
    ap_plan_destroy(plan);                                                                         \
  } while (0)

START_TEST(unsound_calls_are_refused) {
  PLANT(call->spec = "bmk,nk->bmn", "does not fit");
  PLANT(call->spec = "bmk,nk,n->bmn,", "does not fit");
  PLANT(call->spec = "bmk,nk,n-", "does not fit");
  PLANT(call->spec = "bmk,kn,n->bmn", "calls 'k' do not match");
  PLANT(call->spec = "bmk,nk,z->bmn", "bias is like one row");
  PLANT(call->num_read = WORKSPACE, "no result");
  PLANT(call->numbers.count = AP_MAX_CALL_NUMBERS + 1, "too many tensors or numbers");
  PLANT((call->kernels = (ap_numbers){1, (int64_t[]){0}}), "no kernel 0");
  PLANT(buffers[WORKSPACE].offset = buffers[Y].offset, "overlaps");
  PLANT(buffers[W].type = -1, "not tensors on the same ranks");
  PLANT((plan->types[W].dtype = AP_BF16, buffers[W].bytes /= 2), "both f32 or both bf16");
  PLANT(plan->types[Y].dtype = AP_BF16, "its result is like them or f32");
  PLANT((plan->types[BIAS].dtype = AP_BF16, buffers[BIAS].bytes /= 2), "bias is like one row");
}
END_TEST

START_TEST(unsound_held_buffers_are_refused) {
  PLANT(buffers[BIAS].index = W, "not the session's memory for it");
  PLANT(buffers[W].index = BIAS, "outside a held tensor");
  PLANT(buffers[W].index = Y, "a ring or a tensor that these ranks lack");
  PLANT(buffers[W].index = -1, "a ring or a tensor that these ranks lack");
  PLANT((buffers[WORKSPACE] = (ap_buffer){-1, AP_SPACE_HELD, X, 0, 4}),
        "writes a tensor of the session's");
}
END_TEST

/* Every held tensor starts at offset 0, so only the index tells them apart. */
START_TEST(streams_race_for_a_held_tensor_but_not_for_two) {
  sketch s = {0};
  ap_type type = sketch_type(sketch_mesh(&s, "x1", NULL), AP_F32, "4");
  int64_t tensors[] = {sketch_bind(&s, "a", AP_BINDING_PARAM, type),
                       sketch_bind(&s, "b", AP_BINDING_STATE, type)};
  int64_t kernel = sketch_kernel(&s, "", 1);
  sketch_launch(&s, kernel, 0, 1, &tensors[0]);
  sketch_launch(&s, kernel, 1, 1, &tensors[_i])->stream = AP_STREAM_COMMUNICATION;
  ap_error err;
  if (_i == 0)
    ASSERT_REFUSED(ap_plan_check(sketch_finish(&s), &err), "two streams");
  else
    ASSERT_OK(ap_plan_check(sketch_finish(&s), &err));
  ap_plan_destroy(s.plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("calls");
  TCase *tests = tcase_create("calls");
  tcase_set_timeout(tests, 120);
  tcase_add_loop_test(tests, each_rank_has_its_own_extents_and_strides, 0, 4);
  tcase_add_test(tests, unsound_calls_are_refused);
  tcase_add_test(tests, unsound_held_buffers_are_refused);
  tcase_add_loop_test(tests, streams_race_for_a_held_tensor_but_not_for_two, 0, 2);
  suite_add_tcase(suite, tests);
  return suite;
}
