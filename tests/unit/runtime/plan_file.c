/* Plan files: they come back as they were stored, old ones run, and damaged ones are refused. */
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/io/file.h"
#include "runtime/plan/fields.h"
#include "runtime/plan/format.h"
#include "tests/unit/runtime/sample.h"

enum { VERSION_AT = 8, HEADER_BYTES = 24, CHECKSUM_BYTES = 16 };

static ap_text encode(ap_plan *plan) {
  ap_error err;
  ap_text bytes = {0};
  ASSERT_OK(ap_plan_encode(plan, &bytes, &err));
  ap_plan_destroy(plan);
  return bytes;
}

static void seal(ap_text *bytes) {
  char *checksum = bytes->data + bytes->length - CHECKSUM_BYTES;
  ap_digest digest = ap_digest_of(bytes->data, bytes->length - CHECKSUM_BYTES);
  ap_word_store(checksum, digest.low);
  ap_word_store(checksum + AP_WORD_BYTES, digest.high);
}

static void check_sample(const char *path) {
  static const float x[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, w[] = {1, 0, 0, 1, 1, -1};
  static const float want[] = {6, 1, 13, 2, 20, 3, 27, 4};
  ap_error err;
  ap_plan *plan;
  ASSERT_OK(ap_plan_load(path, &err, &plan));
  ck_assert(ap_plan_learning_rate(plan) == 0.25 && plan->bindings[SAMPLE_X].is_batch);
  ck_assert_str_eq(plan->settings[0].value, "none");
  ck_assert_str_eq(plan->warnings[0], "a warning");
  ck_assert_mem_eq(plan->images[0].bytes, "\0cubin\0", 7);
  ck_assert_str_eq(plan->programs[0].instructions[FIRST_ALL_REDUCE].cause, "a cause");
  ck_assert_str_eq(plan->programs[0].instructions[FIRST_MATMUL].location, "model.mlir:3:8");

  ap_session *session = sketch_open(plan, 0);
  float y[AP_COUNT(want)];
  double loss;
  ASSERT_OK(ap_session_feed(session, SAMPLE_X, x, sizeof x, &err));
  ASSERT_OK(ap_session_feed(session, SAMPLE_W, w, sizeof w, &err));
  for (int step = 0; step < 2; step++)
    ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, SAMPLE_Y, y, sizeof y, &err));
  ck_assert_mem_eq(y, want, sizeof want);
  ap_session_close(session);
  ap_plan_destroy(plan);
}

START_TEST(a_saved_plan_runs) {
  ap_error err;
  ap_plan *plan = sample_plan();
  ASSERT_OK(ap_plan_save(plan, test_path("sample.plan"), &err));
  ap_plan_destroy(plan);
  check_sample(test_path("sample.plan"));
}
END_TEST

/* The file is never regenerated: every later release must open it. */
START_TEST(a_version_1_plan_runs) { check_sample(AP_TEST_DATA "/version-1.plan"); }
END_TEST

START_TEST(a_loaded_plan_saves_the_same_bytes) {
  ap_error err;
  ap_plan *plan;
  ap_text first = encode(sample_plan());
  ASSERT_OK(ap_plan_decode(first.data, first.length, "a.plan", &err, &plan));
  ap_text second = encode(plan);
  ck_assert_uint_eq(first.length, second.length);
  ck_assert(memcmp(first.data, second.data, first.length) == 0);
  ap_text_release(&first);
  ap_text_release(&second);
}
END_TEST

START_TEST(buckets_micro_batch_cuts_and_every_role_are_stored) {
  static const ap_cut by_micro_batch = {.size = AP_MICRO_BATCH_CUT};
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x2", NULL);
  ap_type scalar = sketch_type(mesh, AP_F32, "");
  int64_t mark = sketch_bind(&s, "skipped", AP_BINDING_SKIPPED, scalar);
  int64_t addend = sketch_tensor(&s, sketch_type(mesh, AP_F32, "+x"));
  sketch_collective(&s, AP_STEP_ALL_REDUCE, addend, mark)->joins_next = true;
  sketch_collective(&s, AP_STEP_ALL_REDUCE, addend, sketch_tensor(&s, scalar));
  ap_instruction *launch = sketch_launch(&s, sketch_kernel(&s, "", 1), 0, 1, &mark);
  launch->num_cuts = 1;
  launch->cuts = &by_micro_batch;

  ap_error err;
  ap_plan *plan;
  ap_text bytes = encode(sketch_finish(&s));
  ASSERT_OK(ap_plan_decode(bytes.data, bytes.length, "a.plan", &err, &plan));
  const ap_instruction *stored = plan->programs->instructions;
  ck_assert(stored[0].joins_next && !stored[1].joins_next);
  ck_assert(stored[2].cuts->size == AP_MICRO_BATCH_CUT &&
            plan->bindings->role == AP_BINDING_SKIPPED);
  ap_plan_destroy(plan);
  ap_text_release(&bytes);
}
END_TEST

START_TEST(every_flip_and_truncation_is_refused_by_name) {
  ap_error err;
  ap_plan *plan;
  ap_text bytes = encode(sample_plan());
  for (size_t at = 0; at < bytes.length; at++) {
    ASSERT_REFUSED(ap_plan_decode(bytes.data, at, "a.plan", &err, &plan), "a.plan: the plan is");
    unsigned char *byte = (unsigned char *)bytes.data + at;
    *byte ^= 1U << at % 8;
    ck_assert(ap_plan_recognize(bytes.data, bytes.length));
    ASSERT_REFUSED(ap_plan_decode(bytes.data, bytes.length, "a.plan", &err, &plan), "damaged");
    ck_assert(!plan && strstr(err.message, "a.plan"));
    *byte ^= 1U << at % 8;
  }
  ck_assert(!ap_plan_recognize("// A PLAN\r\n", 11) && !ap_plan_recognize("", 0));
  ap_text_release(&bytes);
}
END_TEST

START_TEST(a_newer_version_is_refused) {
  ap_error err;
  ap_plan *plan;
  ap_text bytes = encode(sample_plan());
  ap_word_store(bytes.data + VERSION_AT, 77);
  seal(&bytes);
  ASSERT_REFUSED(ap_plan_decode(bytes.data, bytes.length, "a.plan", &err, &plan), "version 77");
  ap_text_release(&bytes);
}
END_TEST

/* With a right checksum, only validation stands between a wrong field and the code that uses it. */
START_TEST(wrong_fields_are_refused_or_harmless) {
  static const int changes[] = {1, 2, 0x40, 0x80, 0xff};
  ap_text bytes = encode(sample_plan());
  int refused = 0, accepted = 0;
  for (size_t at = HEADER_BYTES; at < bytes.length - CHECKSUM_BYTES; at++)
    for (int i = 0; i < AP_COUNT(changes); i++) {
      ap_error err;
      ap_plan *plan;
      char *report = NULL, kept = bytes.data[at];
      bytes.data[at] = (char)(kept ^ changes[i]);
      seal(&bytes);
      if (ap_plan_decode(bytes.data, bytes.length, "a.plan", &err, &plan) == AP_OK)
        accepted += ap_plan_report(plan, 0, 0, &err, &report) == AP_OK;
      else
        refused += strncmp(err.message, "a.plan: the plan is not valid: ", 31) == 0;
      free(report);
      ap_plan_destroy(plan);
      bytes.data[at] = kept;
    }
  ck_assert_int_gt(refused, accepted);
  ck_assert_int_gt(accepted, 0);
  ap_text_release(&bytes);
}
END_TEST

static size_t size_of_stage(int64_t data_parallel) {
  static int64_t ranks[4096];
  char axes[32];
  snprintf(axes, sizeof axes, "d%d t4", (int)data_parallel);
  for (int64_t i = 0; i < 4 * data_parallel; i++)
    ranks[i] = i / 4 * 8 + i % 4 + 4;
  sketch s = {0};
  sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(sketch_mesh(&s, axes, ranks), AP_F32, "8t"));
  ap_text bytes = encode(sketch_finish(&s));
  ap_error err;
  ap_plan *plan;
  size_t size = bytes.length;
  ASSERT_OK(ap_plan_decode(bytes.data, size, "a.plan", &err, &plan));
  ck_assert(memcmp(plan->meshes[0].ranks, ranks, (size_t)data_parallel * 4 * sizeof *ranks) == 0);
  ap_plan_destroy(plan);
  ap_text_release(&bytes);
  return size;
}

START_TEST(the_size_does_not_grow_with_the_ranks) {
  ck_assert_uint_eq(size_of_stage(2), size_of_stage(1024));
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("plan file");
  TCase *tests = tcase_create("plan file");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, a_saved_plan_runs);
  tcase_add_test(tests, a_version_1_plan_runs);
  tcase_add_test(tests, a_loaded_plan_saves_the_same_bytes);
  tcase_add_test(tests, buckets_micro_batch_cuts_and_every_role_are_stored);
  tcase_add_test(tests, every_flip_and_truncation_is_refused_by_name);
  tcase_add_test(tests, a_newer_version_is_refused);
  tcase_add_test(tests, wrong_fields_are_refused_or_harmless);
  tcase_add_test(tests, the_size_does_not_grow_with_the_ranks);
  suite_add_tcase(suite, tests);
  return suite;
}
