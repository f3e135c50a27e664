/* Jobs come back from their loops as they were, in room that does not grow with their number. */
#include "runtime/plan/job_loops.h"
#include "tests/unit/runtime/sketch.h"

typedef AP_VEC(ap_job) job_list;

static void add(ap_arena *arena, job_list *jobs, char kind, int64_t micro_batch, int64_t chunk) {
  ck_assert(AP_PUSH(arena, jobs, (ap_job){kind, micro_batch, chunk, kind + chunk, 1}));
}

/* Returns how many jobs the loops store. */
static int64_t round_trip(ap_arena *arena, const job_list *jobs) {
  ap_error err;
  ap_job_loops loops;
  ap_plan_program program = {0};
  int64_t total = 0, stored = 0;
  ck_assert(ap_roll_jobs(jobs->items, jobs->count, arena, &loops));
  ASSERT_OK(ap_unroll_jobs(&loops, &total, arena, &err, &program));
  bool same = program.num_jobs == jobs->count && total == jobs->count;
  for (int64_t i = 0; same && i < jobs->count; i++) {
    const ap_job *a = &jobs->items[i], *b = &program.jobs[i];
    same = a->kind == b->kind && a->micro_batch == b->micro_batch && a->chunk == b->chunk &&
           a->first == b->first && a->count == b->count;
  }
  ck_assert(same);
  for (int64_t i = 0; i < loops.count; i++)
    stored += loops.items[i].num_jobs;
  return stored;
}

/* The first stage's jobs: groups of `stages` micro-batches pass each chunk in turn. */
static int64_t stored_jobs(int64_t stages, int64_t chunks, int64_t micro_batches) {
  ap_arena arena = {0};
  job_list jobs = {0};
  int64_t passes = micro_batches * chunks, warmup = stages * chunks - 1;
  add(&arena, &jobs, 'P', 0, 0);
  for (int64_t i = 0; i < passes + warmup; i++) {
    int64_t back = i - warmup, group = stages * chunks;
    if (i < passes)
      add(&arena, &jobs, 'F', i / group * stages + i % stages, i % group / stages);
    if (back >= 0)
      add(&arena, &jobs, 'B', back / group * stages + back % stages,
          chunks - 1 - back % group / stages);
  }
  add(&arena, &jobs, 'O', 0, 0);
  int64_t stored = round_trip(&arena, &jobs);
  ap_arena_release(&arena);
  return stored;
}

START_TEST(a_steady_state_is_stored_once) {
  /* P, the warm-up's F, the steady F and B, the last B, and O. */
  ck_assert_int_eq(stored_jobs(4, 1, 2048), 6);
  ck_assert_int_eq(stored_jobs(4, 3, 2048), stored_jobs(4, 3, 16));
}
END_TEST

/* Loops of a few jobs, in which one field of one job is off now and then. */
START_TEST(jobs_that_nearly_repeat_come_back_as_they_were) {
  uint64_t state = 1;
  int64_t given = 0, stored = 0;
  for (int round = 0; round < 1000; round++) {
    ap_arena arena = {0};
    job_list jobs = {0};
    int64_t body = 1 + test_random(&state, 4), step = test_random(&state, 4);
    for (int64_t i = 0, count = test_random(&state, 60); i < count; i++) {
      add(&arena, &jobs, "FBTW"[i % body], i / body * step, 0);
      ap_job *job = &jobs.items[i];
      int64_t *fields[] = {&job->micro_batch, &job->chunk, &job->first, &job->count};
      int64_t flaw = test_random(&state, 100);
      if (flaw < AP_COUNT(fields))
        ++*fields[flaw];
      else if (flaw == AP_COUNT(fields))
        job->kind = 'O';
    }
    given += jobs.count;
    stored += round_trip(&arena, &jobs);
    ap_arena_release(&arena);
  }
  ck_assert_int_lt(stored, given * 3 / 4);
}
END_TEST

START_TEST(loops_past_the_limits_are_refused) {
  static const ap_job two[] = {{.kind = 'F'}, {.kind = 'B', .micro_batch = INT64_MAX - 1}};
  static const struct {
    ap_job_loop loop;
    int64_t earlier_jobs;
    const char *words;
  } cases[] = {
      {{0, 1, 1, two}, 0, "no turn"},
      {{1, 1, 0, two}, 0, "no job"},
      {{2, -1, 1, two}, 0, "a step out of range"},
      {{2, AP_MAX_JOBS + 1, 1, two}, 0, "a step out of range"},
      {{INT64_MAX, 0, 2, two}, 0, "over the limit"},
      {{2, 0, 2, two}, AP_MAX_JOBS - 3, "over the limit"},
      {{3, 1, 2, two}, 0, "micro-batch is out of range"},
  };
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ap_error err;
    ap_arena arena = {0};
    ap_job_loops loops = {0};
    int64_t total = cases[i].earlier_jobs;
    ck_assert(AP_PUSH(&arena, &loops, cases[i].loop));
    ASSERT_REFUSED(ap_unroll_jobs(&loops, &total, &arena, &err, &(ap_plan_program){0}),
                   cases[i].words);
    ap_arena_release(&arena);
  }
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("job loops");
  TCase *tests = tcase_create("job loops");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, a_steady_state_is_stored_once);
  tcase_add_test(tests, jobs_that_nearly_repeat_come_back_as_they_were);
  tcase_add_test(tests, loops_past_the_limits_are_refused);
  suite_add_tcase(suite, tests);
  return suite;
}
