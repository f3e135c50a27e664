/* Rings, their leases and their events: micro-batches in flight never share bytes. */
#include "runtime/plan/check.h"
#include "runtime/plan/leases.h"
#include "runtime/plan/query.h"
#include "tests/unit/runtime/sketch.h"

static const int64_t slot = AP_BUFFER_ALIGNMENT, rings_at = 1 << 16;

START_TEST(a_lease_takes_the_lowest_free_bytes) {
  /* By ring. 3 starts in the job in which 0 ends; 4 fits no gap, 5 fills one, and 6 part of it. */
  ap_lease leases[] = {{6, 0, 5, 5, .bytes = 1}, {1, 0, 0, 9, .bytes = 1}, {0, 0, 0, 2, .bytes = 2},
                       {2, 0, 1, 2, .bytes = 1}, {3, 0, 2, 9, .bytes = 1}, {5, 0, 3, 4, .bytes = 2},
                       {4, 0, 3, 9, .bytes = 3}};
  static const int64_t offsets[] = {0, 2, 3, 4, 5, 0, 0};
  ap_error err;
  ap_arena arena = {0};
  int64_t bytes;
  ASSERT_OK(ap_place_leases(leases, AP_COUNT(leases), &arena, &err, &bytes));
  ck_assert_int_eq(bytes, 8);
  for (int i = 0; i < AP_COUNT(leases); i++)
    ck_assert_int_eq(leases[i].offset, offsets[leases[i].ring]);
  leases[0].bytes = INT64_MAX;
  ASSERT_OK(ap_place_leases(leases, AP_COUNT(leases), &arena, &err, &bytes));
  ck_assert_int_eq(bytes, INT64_MAX);
  ap_arena_release(&arena);
}
END_TEST

enum { LEASES = 40 };

static bool is_free(const ap_lease *earlier, const ap_lease *lease, int64_t offset) {
  for (; earlier < lease; earlier++)
    if (earlier->last >= lease->first && earlier->offset < offset + lease->bytes &&
        offset < earlier->offset + earlier->bytes)
      return false;
  return true;
}

START_TEST(leases_are_placed_as_the_format_says) {
  uint64_t state = 2;
  for (int round = 0; round < 500; round++) {
    ap_lease leases[LEASES];
    for (int i = 0; i < LEASES; i++) {
      int64_t first = test_random(&state, 30), last = first + test_random(&state, 10);
      leases[i] = (ap_lease){i, 0, first, last, .bytes = 1 + test_random(&state, 6)};
    }
    ap_error err;
    ap_arena arena = {0};
    int64_t bytes, top = 0, misplaced = 0;
    ASSERT_OK(ap_place_leases(leases, LEASES, &arena, &err, &bytes));
    for (const ap_lease *lease = leases; lease < leases + LEASES; lease++) {
      int64_t lowest = 0;
      while (!is_free(leases, lease, lowest))
        lowest++;
      misplaced += lease->offset != lowest;
      top = ap_max(top, lowest + lease->bytes);
    }
    ck_assert(misplaced == 0 && bytes == top);
    ap_arena_release(&arena);
  }
}
END_TEST

/* Puts buffer i in ring i. A `pool` of some slots makes the rings leased. */
static void add_rings(ap_plan *plan, int count, int64_t slots, int64_t pool) {
  ap_plan_program *program = plan->programs;
  program->rings = ap_arena_array(&plan->arena, count, sizeof *program->rings);
  ck_assert_ptr_nonnull(program->rings);
  program->num_rings = count;
  program->pool = (ap_range){rings_at, pool * slot};
  program->arena_bytes = 2 * rings_at;
  for (int i = 0; i < count; i++) {
    program->rings[i] = (ap_ring){rings_at + i * slots * slot, slot, slots, .is_leased = pool > 0};
    program->buffers[i] = (ap_buffer){program->buffers[i].type, AP_SPACE_RING, i, 0, slot};
  }
}

enum { KEPT, OTHER };
enum { F_WAIT, F_WRITE, F_RECORD, T_WAIT, T_READ, T_RECORD, B_READ, O_WRITE };

/* F fills a slot, T reads it on the other stream and B on the same one. Before F fills it again,
 * it waits for the slot's T. `jobs` reads as "F0 T0 F1". */
static ap_plan *stage(const char *jobs, int64_t slots, int64_t pool) {
  static const char kinds[] = "FTBO";
  static const int64_t firsts[] = {F_WAIT, T_WAIT, B_READ, O_WRITE, O_WRITE + 1};
  sketch s = {0};
  ap_type type = sketch_type(sketch_mesh(&s, "x1", NULL), AP_F32, "4");
  int64_t kept = sketch_tensor(&s, type), other = sketch_tensor(&s, type);
  int64_t kernel = sketch_kernel(&s, "", 1);
  sketch_event(&s, AP_OP_WAIT, AP_STREAM_COMPUTE, 1);
  sketch_launch(&s, kernel, 0, 1, &kept);
  sketch_event(&s, AP_OP_RECORD, AP_STREAM_COMPUTE, 0);
  sketch_event(&s, AP_OP_WAIT, AP_STREAM_COMMUNICATION, 0);
  sketch_launch(&s, kernel, 1, 1, &kept)->stream = AP_STREAM_COMMUNICATION;
  sketch_event(&s, AP_OP_RECORD, AP_STREAM_COMMUNICATION, 1);
  sketch_launch(&s, kernel, 1, 2, (int64_t[]){kept, other});
  sketch_launch(&s, kernel, 0, 1, &other);
  s.instructions[F_WAIT].slots = s.instructions[T_RECORD].slots = slots;
  ap_plan_program *program = sketch_finish(&s)->programs;
  add_rings(s.plan, 1, slots, pool);
  for (program->num_jobs = 0; *jobs; jobs += jobs[2] ? 3 : 2) {
    const int64_t *first = &firsts[strchr(kinds, *jobs) - kinds];
    program->jobs[program->num_jobs++] =
        (ap_job){*jobs, jobs[1] - '0', 0, first[0], first[1] - first[0]};
  }
  return s.plan;
}

/* No `words` for a sound plan. */
static void expect(ap_plan *plan, const char *words) {
  ap_error err;
  if (words)
    ASSERT_REFUSED(ap_plan_check(plan, &err), words);
  else
    ASSERT_OK(ap_plan_check(plan, &err));
  ap_plan_destroy(plan);
}

static const char three_in_flight[] = "F0 F1 B0 F2 B1 F3 F4 B2 B3 B4 O0";

START_TEST(a_ring_needs_a_slot_for_each_micro_batch_in_flight) {
  expect(stage(three_in_flight, 3, 0), NULL);
  expect(stage(three_in_flight, 2, 0), "ring 0 has too few slots (2): job 7 needs that of "
                                       "micro-batch 2, which micro-batch 4 has taken");
  expect(stage("F0 B0 F1 B1", 1, 0), NULL);
  expect(stage("F0 F1 B0 B1", 1, 0), "too few slots");
}
END_TEST

START_TEST(a_pool_needs_room_for_its_leases) {
  static const int64_t slots[] = {0, 1, 0, 1, 2};
  ap_error err;
  ap_plan *plan = stage(three_in_flight, 3, 3);
  ASSERT_OK(ap_plan_check(plan, &err));
  for (int i = 0; i < AP_COUNT(slots); i++)
    ck_assert_int_eq(ap_slot_offset(plan->programs->rings, i), rings_at + slots[i] * slot);
  ap_plan_destroy(plan);
  expect(stage(three_in_flight, 3, 2), "lease 768 bytes, but its pool has 512");
}
END_TEST

#define PLANT(fault, words)                                                                        \
  do {                                                                                             \
    ap_plan *plan = stage("F0 T0 F1 T1 B0 F2 T2 B1 F3 T3 B2 B3 O0", 2, 0);                         \
    ap_plan_program *program = plan->programs;                                                     \
    (void)(fault);                                                                                 \
    expect(plan, (words));                                                                         \
  } while (0)

START_TEST(unsound_rings_are_refused) {
  PLANT(program, NULL);
  PLANT(program->rings->slots = 0, "it is empty");
  PLANT(program->rings->slot_bytes += 4, "not aligned");
  PLANT(program->rings->offset += slot, "does not start where");
  PLANT(program->rings->slots = INT64_MAX, "ring 0: it is outside the arena");
  PLANT(program->rings->is_leased = true, "larger than the pool");
  PLANT(program->pool.extent = program->arena_bytes, "its pool is outside");
  PLANT(program->buffers[KEPT].offset = slot, "outside a slot");
  PLANT(program->buffers[KEPT].index = 1, "a ring or a tensor that these ranks lack");
  PLANT(program->buffers[OTHER].offset = rings_at + slot, "overlaps the rings");
  PLANT(program->jobs[0].kind = 'P', "its job has no micro-batch");
  PLANT(program->jobs[0].micro_batch = INT64_MAX, "too many micro-batches");
}
END_TEST

START_TEST(micro_batches_that_race_for_a_slot_are_refused) {
  PLANT(program->instructions[T_RECORD].stream = AP_STREAM_COMPUTE, "two streams");
  PLANT(program->instructions[F_WAIT].slots = 3, "two streams");
  PLANT(program->instructions[F_WAIT].slots = 0, "not recorded");
  PLANT(program->instructions[T_RECORD].slots = 4, "not for all its slots");
  /* Micro-batch 1 leases the bytes of 0, but waits for the event of another slot. */
  expect(stage("F0 T0 F1 T1", 2, 2), "two streams");
}
END_TEST

/* The optimizer may reuse the rings' bytes, but not while a transfer still reads them. */
START_TEST(a_job_after_the_loop_waits_for_the_slots) {
  ap_plan *plan = stage(_i ? "F0 T0 F1 T1 O0" : "F0 T0 F1 O0", 2, 0);
  plan->programs->buffers[OTHER].offset = rings_at + _i * slot;
  expect(plan, "two streams");
  plan = stage("F0 F1 O0", 2, 0);
  plan->programs->buffers[OTHER].offset = rings_at + _i * slot;
  expect(plan, NULL);
}
END_TEST

enum { RINGS = 2, BODIES = 3, BODY = 5, MICRO_BATCHES = 8, EVENTS = 4 };
enum { STEP = BODIES * BODY * MICRO_BATCHES };

/* By the definition, on the bytes and the events that each micro-batch really has. */
static bool races(const ap_plan_program *program) {
  const ap_instruction *step[STEP];
  int64_t addresses[STEP], known[AP_NUM_STREAMS] = {-1, -1}, recorded[EVENTS] = {0}, count = 0;
  for (const ap_job *job = program->jobs; job < program->jobs + program->num_jobs; job++)
    for (int64_t i = job->first; i < job->first + job->count; i++, count++) {
      const ap_instruction *now = step[count] = &program->instructions[i];
      int64_t *record = &recorded[ap_event_of(now, job->micro_batch)];
      if (now->opcode == AP_OP_RECORD)
        *record = count + 1;
      if (now->opcode == AP_OP_WAIT && *record && step[*record - 1]->stream != now->stream)
        known[now->stream] = ap_max(known[now->stream], *record - 1);
      addresses[count] =
          now->num_buffers ? ap_slot_offset(&program->rings[now->buffers[0]], job->micro_batch) : 0;
      for (int64_t j = 0; now->num_buffers && j < count; j++)
        if (j > known[now->stream] && step[j]->stream != now->stream &&
            addresses[j] == addresses[count] && !(now->num_read && step[j]->num_read))
          return true;
    }
  return false;
}

static void draw_instruction(sketch *s, uint64_t *state) {
  ap_stream stream = (ap_stream)test_random(state, 2);
  int64_t choice = test_random(state, 3), which = test_random(state, 2);
  if (choice == 0) {
    sketch_launch(s, 0, (int)test_random(state, 2), 1, &which)->stream = stream;
    return;
  }
  sketch_event(s, choice == 1 ? AP_OP_RECORD : AP_OP_WAIT, stream, which);
  s->instructions[s->num_instructions - 1].slots = 1 + test_random(state, EVENTS - 1);
}

START_TEST(races_between_micro_batches_are_found_exactly) {
  uint64_t state = 3;
  int num_racing = 0, rounds = 20000;
  for (int round = 0; round < rounds; round++) {
    sketch s = {0};
    ap_type type = sketch_type(sketch_mesh(&s, "x1", NULL), AP_F32, "4");
    sketch_kernel(&s, "", 1);
    for (int i = 0; i < RINGS; i++)
      sketch_tensor(&s, type);
    for (int i = 0; i < BODIES * BODY; i++)
      draw_instruction(&s, &state);
    ap_plan_program *program = sketch_finish(&s)->programs;
    int64_t slots = 1 + test_random(&state, 3), delay = test_random(&state, slots);
    add_rings(s.plan, RINGS, slots, 0);
    program->num_jobs = 0;
    for (int64_t i = 0; i < MICRO_BATCHES; i++)
      for (int64_t body = 0; body < BODIES; body++)
        if (body == 0 || i >= delay)
          program->jobs[program->num_jobs++] =
              (ap_job){'F', body == 0 ? i : i - delay, 0, body * BODY, BODY};
    num_racing += races(program);
    expect(s.plan, races(program) ? "two streams" : NULL);
  }
  ck_assert(num_racing > rounds / 5 && num_racing < rounds * 4 / 5);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("rings");
  TCase *tests = tcase_create("rings");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, a_lease_takes_the_lowest_free_bytes);
  tcase_add_test(tests, leases_are_placed_as_the_format_says);
  tcase_add_test(tests, a_ring_needs_a_slot_for_each_micro_batch_in_flight);
  tcase_add_test(tests, a_pool_needs_room_for_its_leases);
  tcase_add_test(tests, unsound_rings_are_refused);
  tcase_add_test(tests, micro_batches_that_race_for_a_slot_are_refused);
  tcase_add_loop_test(tests, a_job_after_the_loop_waits_for_the_slots, 0, 2);
  tcase_add_test(tests, races_between_micro_batches_are_found_exactly);
  suite_add_tcase(suite, tests);
  return suite;
}
