/* Plants each kind of fault in the rounds of a sound plan, and sees it refused. */
#include "runtime/plan/calls.h"
#include "runtime/plan/check.h"
#include "runtime/plan/rounds.h"
#include "tests/unit/runtime/sketch.h"

enum { COUNTS, SORTED, ARRIVED, STACK, PRODUCT, OTHER };
enum { ROUND, DISPATCH, MATMUL };

/* Two ranks send 3 rows each to 4 experts, in rounds of 5. `other` is a spare tensor. */
static ap_plan *dispatch_plan(ap_dtype dtype, const char *other) {
  static const int64_t numbers[] = {0, 5, 6};
  static const ap_cut experts = {4, 1};
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", NULL);
  sketch_tensor(&s, sketch_type(mesh, AP_I64, "1 2 4"));
  const char *const floats[] = {"6x 8", "10x 8", "4x 8 7", "10x 7"};
  for (int i = 0; i < AP_COUNT(floats); i++)
    sketch_tensor(&s, sketch_type(mesh, AP_F32, floats[i]));
  sketch_tensor(&s, sketch_type(mesh, dtype, other));
  int64_t kernel = sketch_kernel(&s, "", 1);
  ap_instruction *round = sketch_launch(&s, kernel, 1, 1, (int64_t[]){COUNTS});
  round->opcode = AP_OP_ROUND;
  round->name = "";
  round->numbers = (ap_numbers){AP_ROUND_NUMBERS, numbers};
  round->cuts = &experts;
  round->num_cuts = 1;
  ap_instruction *dispatch = sketch_launch(&s, kernel, 1, 2, (int64_t[]){SORTED, ARRIVED});
  dispatch->opcode = AP_OP_COLLECTIVE;
  dispatch->collective = AP_STEP_ALL_TO_ALL;
  ap_instruction *matmul = sketch_matmul(&s, "rm,emn->rn", ARRIVED, STACK, PRODUCT);
  matmul->name = AP_RAGGED_MATMUL;
  dispatch->is_ragged = matmul->is_ragged = true;
  return sketch_finish(&s);
}

#define PLANT_WITH(dtype, other, fault, words)                                                     \
  do {                                                                                             \
    ap_error err;                                                                                  \
    ap_plan *plan = dispatch_plan((dtype), (other));                                               \
    ap_instruction *at = plan->programs->instructions;                                             \
    (void)at, (fault);                                                                             \
    ASSERT_REFUSED(ap_plan_check(plan, &err), (words));                                            \
    ap_plan_destroy(plan);                                                                         \
  } while (0)
#define PLANT(fault, words) PLANT_WITH(AP_F32, "1", (fault), (words))

START_TEST(the_plan_is_sound) {
  ap_error err;
  ap_plan *plan = dispatch_plan(AP_F32, "1");
  ASSERT_OK(ap_plan_check(plan, &err));
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(all_ranks_of_a_round_have_the_same_counts) {
  const int64_t other[] = {OTHER};
  PLANT_WITH(AP_I64, "1 2x 4", at[ROUND].buffers = other, "need the same counts");
  PLANT_WITH(AP_I64, "1 2 4 +x", at[ROUND].buffers = other, "need the same counts");
  PLANT_WITH(AP_I64, "1 2 3", at[ROUND].buffers = other, "for each sender and expert");
  PLANT_WITH(AP_I64, "1 1 4", at[ROUND].buffers = other, "the counts of all senders");
  PLANT(at[ROUND].numbers.count = 2, "3 numbers");
  PLANT(at[ROUND] = at[DISPATCH], "follows no round");
}
END_TEST

START_TEST(no_counts_take_a_round_outside_its_buffers) {
  const int64_t too_many[] = {0, 6, 6}, into_other[] = {SORTED, OTHER};
  const int64_t other_stack[] = {ARRIVED, OTHER, PRODUCT};
  PLANT(at[ROUND].numbers.items = too_many, "no room for the rows");
  PLANT_WITH(AP_F32, "10x 4", at[DISPATCH].buffers = into_other, "cannot move rows");
  PLANT_WITH(AP_BF16, "10x 8", at[DISPATCH].buffers = into_other, "cannot move rows");
  PLANT_WITH(AP_F32, "2x 8 7", at[MATMUL].buffers = other_stack, "its round's experts");
  PLANT_WITH(AP_F32, "4 8 7", at[MATMUL].buffers = other_stack, "its round's experts");
  PLANT(at[MATMUL].spec = "rk,emn->rn", "do not fit its matrices");
  PLANT(at[MATMUL].is_ragged = false, "is called in a round");
  PLANT(at[DISPATCH].joins_next = true, "goes alone");
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("plan rounds");
  TCase *tests = tcase_create("plan rounds");
  tcase_add_test(tests, the_plan_is_sound);
  tcase_add_test(tests, all_ranks_of_a_round_have_the_same_counts);
  tcase_add_test(tests, no_counts_take_a_round_outside_its_buffers);
  suite_add_tcase(suite, tests);
  return suite;
}
