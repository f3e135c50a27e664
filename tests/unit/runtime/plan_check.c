/* Plants each kind of fault in a sound plan, and sees it refused. */
#include <stdlib.h>

#include "runtime/plan/check.h"
#include "tests/unit/runtime/sample.h"

static void expect_refusal(ap_plan *plan, const char *words) {
  ap_error err;
  ASSERT_REFUSED(ap_plan_check(plan, &err), words);
  ap_plan_destroy(plan);
}

#define PLANT(fault, words)                                                                        \
  do {                                                                                             \
    ap_plan *plan = sample_plan();                                                                 \
    ap_plan_program *first = &plan->programs[0], *second = &plan->programs[1];                     \
    (void)first, (void)second, (fault);                                                            \
    expect_refusal(plan, (words));                                                                 \
  } while (0)

START_TEST(the_sample_is_sound) {
  ap_error err;
  ap_plan *plan = sample_plan();
  ASSERT_OK(ap_plan_check(plan, &err));
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(wrong_structure_is_refused) {
  PLANT(plan->num_programs = 1, "rank 2 is in a mesh, but has no program");
  PLANT(plan->world_size = 4, "outside the world");
  PLANT(first->buffers[SAMPLE_SUM].offset = first->arena_bytes, "outside the arena");
  PLANT(first->buffers[SAMPLE_SUM].bytes = INT64_MAX, "outside the arena");
  PLANT(first->buffers[SAMPLE_SUM].offset = 0, "control block");
  PLANT(first->buffers[SAMPLE_SUM].offset += 4, "not aligned");
  PLANT(first->buffers[SAMPLE_SUM].bytes -= 1, "its type needs 32");
  PLANT(second->bound_buffers[SAMPLE_Y] = -1, "binding 2: it has no buffer");
  PLANT(second->instructions[SECOND_LAUNCH].kernel = 1, "no kernel 1");
  PLANT(second->instructions[SECOND_LAUNCH].mesh = 0, "cuts are on another mesh");
  PLANT(first->instructions[FIRST_MATMUL].spec = "km,kn->mn", "do not match");
  PLANT(first->instructions[FIRST_MATMUL].spec = "mk,kn->m", "does not fit");
  PLANT(first->buffers[SAMPLE_PARTIAL].offset = first->buffers[SAMPLE_X].offset, "overlaps");
  PLANT(first->instructions[FIRST_ALL_REDUCE].collective = AP_STEP_ALL_GATHER, "no all_gather");
  PLANT(first->instructions[FIRST_WAIT].event = 9, "no event 9");
  PLANT(first->jobs[0].count++, "runs past");
}
END_TEST

START_TEST(too_little_or_overlapping_scratch_is_refused) {
  for (int overlaps = 0; overlaps < 2; overlaps++) {
    sketch s = {0};
    const ap_mesh *mesh = sketch_mesh(&s, "x2", NULL);
    int64_t source = sketch_tensor(&s, sketch_type(mesh, AP_F32, "4 4x"));
    int64_t target = sketch_tensor(&s, sketch_type(mesh, AP_F32, "4 4"));
    int64_t scratch = sketch_collective(&s, AP_STEP_ALL_GATHER, source, target)->buffers[2];
    ap_buffer *buffers = sketch_finish(&s)->programs[0].buffers;
    if (overlaps)
      buffers[scratch].offset = buffers[target].offset;
    else
      buffers[scratch].bytes--;
    expect_refusal(s.plan, overlaps ? "overlap" : "63 bytes of scratch, but needs 64");
  }
}
END_TEST

static void drop(ap_plan_program *program, int64_t index) {
  program->jobs[0].count = --program->num_instructions;
  memmove(&program->instructions[index], &program->instructions[index + 1],
          (size_t)(program->num_instructions - index) * sizeof *program->instructions);
}

static void swap(ap_plan_program *program, int64_t a, int64_t b) {
  ap_instruction kept = program->instructions[a];
  program->instructions[a] = program->instructions[b];
  program->instructions[b] = kept;
}

static void repeat_job(ap_plan_program *program) {
  program->jobs[program->num_jobs++] = program->jobs[0];
}

START_TEST(a_send_needs_its_receive) {
  PLANT(drop(second, SECOND_EXCHANGE),
        "exchange of 4x2xf32 at model.mlir:3:8, which program 1 never");
  PLANT(drop(first, FIRST_EXCHANGE), "which program 0 never joins");
  PLANT(repeat_job(first), "which program 1 never joins");
}
END_TEST

/* A second mesh on rank 0 gives the two members of the group different programs. */
static ap_plan *two_all_reduces(ap_dtype dtype, const char *pending, const char *whole) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", NULL);
  sketch_mesh(&s, "y1", NULL);
  int64_t a = sketch_tensor(&s, sketch_type(mesh, AP_F32, "4 +x"));
  int64_t b = sketch_tensor(&s, sketch_type(mesh, dtype, pending));
  sketch_collective(&s, AP_STEP_ALL_REDUCE, a, sketch_tensor(&s, sketch_type(mesh, AP_F32, "4")));
  sketch_collective(&s, AP_STEP_ALL_REDUCE, b, sketch_tensor(&s, sketch_type(mesh, dtype, whole)));
  ap_error err;
  ASSERT_OK(ap_plan_check(sketch_finish(&s), &err));
  swap(&s.plan->programs[1], 0, 1);
  return s.plan;
}

START_TEST(a_group_agrees_on_counts_types_and_order) {
  expect_refusal(two_all_reduces(AP_F32, "5 +x", "5"), "different collectives");
  expect_refusal(two_all_reduces(AP_I64, "4 +x", "4"), "different collectives");
  expect_refusal(two_all_reduces(AP_F32, "4 >x", "4"), "different collectives");
  ap_plan *plan = two_all_reduces(AP_F32, "5 +x", "5");
  drop(&plan->programs[1], 0);
  expect_refusal(plan, "never joins");
}
END_TEST

/* Each stage of a ring sends to the next. That is sound only while one of them receives first. */
START_TEST(unbuffered_sends_in_a_cycle_are_refused) {
  sketch s = {0};
  const ap_mesh *stages[3];
  int num_stages = _i;
  for (int64_t i = 0; i < num_stages; i++)
    stages[i] = sketch_mesh(&s, "x1", &i);
  for (int i = 0; i < num_stages; i++) {
    int64_t source = sketch_tensor(&s, sketch_type(stages[i], AP_F32, "4"));
    int64_t target = sketch_tensor(&s, sketch_type(stages[(i + 1) % num_stages], AP_F32, "4"));
    sketch_collective(&s, AP_STEP_EXCHANGE, source, target);
  }
  ap_error err;
  ASSERT_OK(ap_plan_check(sketch_finish(&s), &err));
  for (int i = 1; i < num_stages; i++)
    swap(&s.plan->programs[i], 0, 1);
  expect_refusal(s.plan, "cycle of waits");
}
END_TEST

START_TEST(streams_need_events) {
  PLANT(drop(first, FIRST_WAIT), "buffer 3 on two streams with no event between");
  PLANT(swap(first, FIRST_MATMUL, FIRST_RECORD), "two streams");
  PLANT(drop(second, SECOND_WAIT), "two streams");
  PLANT(second->instructions[SECOND_RECORD].stream = AP_STREAM_COMPUTE, "two streams");
  PLANT(drop(first, FIRST_RECORD), "event 0, which is not recorded");
  PLANT(swap(second, SECOND_RECORD, SECOND_WAIT), "event 1, which is not recorded");
}
END_TEST

enum { ACCESSES = 12, EVENTS = 2 };

/* By the definition: closes "same stream, earlier" and "record, then wait" under transitivity. */
static bool races(const ap_plan_program *program) {
  uint32_t before[SKETCH_ROOM] = {0};
  int last[AP_NUM_STREAMS] = {-1, -1}, recorded[EVENTS] = {0};
  for (int i = 0; i < program->num_instructions; i++) {
    const ap_instruction *now = &program->instructions[i];
    before[i] = 1U << i | (last[now->stream] < 0 ? 0 : before[last[now->stream]]);
    last[now->stream] = i;
    if (now->opcode == AP_OP_RECORD)
      recorded[now->event] = i;
    if (now->opcode == AP_OP_WAIT)
      before[i] |= before[recorded[now->event]];
    for (int j = 0; now->num_buffers > 0 && j < i; j++) {
      const ap_instruction *then = &program->instructions[j];
      if (before[i] >> j & 1 || then->num_buffers == 0 || (now->num_read && then->num_read))
        continue;
      const ap_buffer *a = &program->buffers[now->buffers[0]];
      const ap_buffer *b = &program->buffers[then->buffers[0]];
      if (a->offset < b->offset + b->bytes && b->offset < a->offset + a->bytes)
        return true;
    }
  }
  return false;
}

START_TEST(races_are_found_exactly) {
  uint64_t state = 5;
  int num_racing = 0, rounds = 2000;
  for (int round = 0; round < rounds; round++) {
    sketch s = {0};
    ap_type type = sketch_type(sketch_mesh(&s, "x1", NULL), AP_I1, "1");
    int64_t kernel = sketch_kernel(&s, "", 1);
    for (int event = 0; event < EVENTS; event++)
      sketch_event(&s, AP_OP_RECORD, (ap_stream)event, event);
    for (int i = 0; i < ACCESSES; i++) {
      int64_t tensor = sketch_tensor(&s, type);
      sketch_launch(&s, kernel, (int)test_random(&state, 2), 1, &tensor)->stream =
          (ap_stream)test_random(&state, 2);
      ap_opcode opcode = test_random(&state, 2) ? AP_OP_RECORD : AP_OP_WAIT;
      ap_stream stream = (ap_stream)test_random(&state, 2);
      sketch_event(&s, opcode, stream, test_random(&state, EVENTS));
    }
    ap_plan_program *program = sketch_finish(&s)->programs;
    program->arena_bytes = 1 << 20;
    for (int i = 0; i < ACCESSES; i++) {
      program->buffers[i].offset = (1 + test_random(&state, 80)) * AP_BUFFER_ALIGNMENT;
      program->buffers[i].bytes = (1 + test_random(&state, 12)) * AP_BUFFER_ALIGNMENT / 2;
    }
    ap_error err;
    num_racing += races(program);
    ck_assert_int_eq(ap_plan_check(s.plan, &err) != AP_OK, races(program));
    ap_plan_destroy(s.plan);
  }
  ck_assert(num_racing > rounds / 5 && num_racing < rounds * 4 / 5);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("plan check");
  TCase *tests = tcase_create("plan check");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, the_sample_is_sound);
  tcase_add_test(tests, wrong_structure_is_refused);
  tcase_add_test(tests, too_little_or_overlapping_scratch_is_refused);
  tcase_add_test(tests, a_send_needs_its_receive);
  tcase_add_test(tests, a_group_agrees_on_counts_types_and_order);
  tcase_add_loop_test(tests, unbuffered_sends_in_a_cycle_are_refused, 2, 4);
  tcase_add_test(tests, streams_need_events);
  tcase_add_test(tests, races_are_found_exactly);
  suite_add_tcase(suite, tests);
  return suite;
}
