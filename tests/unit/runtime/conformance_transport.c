/* What every transport must do. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/host/elements.h"
#include "tests/unit/runtime/rig.h"

static const double patience_seconds = 60;
enum { WHOLE_WORLD = RIG_GROUPINGS - 1 };

/* What member `index` of the rank's group put in its source. */
static double member_value(const rig_rank *r, const ap_collective *call, int64_t index,
                           int64_t element) {
  const ap_grouping *g = &r->groupings[call->grouping];
  int64_t position = ap_mesh_move(g->mesh, ap_mesh_position(g->mesh, r->rank), g->axes, index);
  return rig_value(call->dtype, element, ap_mesh_rank(g->mesh, position));
}

static double expected(const rig_rank *r, const ap_collective *call, int64_t own, int64_t size,
                       int64_t i) {
  int64_t count = call->count;
  if (call->kind == AP_STEP_BROADCAST)
    return member_value(r, call, call->root, i);
  if (call->kind == AP_STEP_ALL_GATHER)
    return member_value(r, call, i / count, i % count);
  if (call->kind == AP_STEP_ALL_TO_ALL)
    return member_value(r, call, i / count, own * count + i % count);
  i += call->kind == AP_STEP_REDUCE_SCATTER ? own * count : 0;
  double total = member_value(r, call, 0, i);
  for (int64_t member = 1; member < size; member++)
    total = rig_reduce(call->dtype, call->reduction, total, member_value(r, call, member, i));
  return total;
}

static void check_collective(rig_rank *r, ap_collective call, bool in_place) {
  const ap_grouping *g = &r->groupings[call.grouping];
  int64_t size = ap_mesh_parts(g->mesh, g->axes);
  int64_t own = ap_mesh_index(g->mesh, ap_mesh_position(g->mesh, r->rank), g->axes);
  bool gathers = call.kind == AP_STEP_ALL_GATHER || call.kind == AP_STEP_ALL_TO_ALL;
  int64_t filled = gathers ? size * call.count : call.count;
  call.root = size - 1;
  call.source = call.kind == AP_STEP_BROADCAST && own != call.root ? NULL : rig_slot(r, 0);
  call.target = rig_slot(r, in_place ? 0 : 1);
  rig_fill(r, rig_slot(r, 1), call.dtype, filled + 1, -1);
  bool scatters = call.kind == AP_STEP_REDUCE_SCATTER || call.kind == AP_STEP_ALL_TO_ALL;
  rig_fill(r, rig_slot(r, 0), call.dtype, (scatters ? size : 1) * call.count + 1, r->rank);
  double *want = rig_read(r, call.target, call.dtype, filled + 1);
  for (int64_t i = 0; i < filled; i++)
    want[i] = expected(r, &call, own, size, i);
  ap_error err;
  ASSERT_OK(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &call, &err));
  rig_expect(rig_read(r, call.target, call.dtype, filled + 1), want, filled + 1);
}

static void check_collectives(rig_rank *r) {
  ap_collective call = {.kind = (ap_step_kind)r->variant};
  bool reduces = call.kind == AP_STEP_ALL_REDUCE || call.kind == AP_STEP_REDUCE_SCATTER;
  int round = 0;
  for (call.grouping = 0; call.grouping < RIG_GROUPINGS; call.grouping++)
    for (int dtype = AP_F32; dtype <= AP_I1; dtype++)
      for (int reduction = dtype == AP_I1; reduction <= (reduces ? AP_MIN : dtype == AP_I1);
           reduction++) {
        static const int64_t counts[] = {1, 7, 64, 2501, 33};
        call.dtype = (ap_dtype)dtype;
        call.reduction = (ap_reduction)reduction;
        call.count = counts[round % AP_COUNT(counts)];
        check_collective(r, call, call.kind == AP_STEP_ALL_REDUCE && round % 2);
        round++;
      }
}

START_TEST(collectives_follow_the_order_of_the_group) {
  rig_run(rig_most_ranks(), patience_seconds, _i, check_collectives);
}
END_TEST

/* Larger than what a transport stages at once, and no multiple of the group. */
static void check_large(rig_rank *r) {
  ap_step_kind kind = (ap_step_kind)r->variant;
  bool is_whole = kind == AP_STEP_ALL_REDUCE || kind == AP_STEP_BROADCAST;
  int64_t count = 600001 / (is_whole ? 1 : r->world_size);
  check_collective(r, (ap_collective){.kind = kind, .grouping = WHOLE_WORLD, .count = count},
                   kind == AP_STEP_ALL_REDUCE);
}

START_TEST(large_collectives_arrive_whole) {
  rig_run(rig_has_world(3) ? 3 : rig_most_ranks(), patience_seconds, _i, check_large);
}
END_TEST

/* Segment i starts i runs of `spacing` elements into its slot. The last all-reduce is in place. */
static void check_segments(rig_rank *r) {
  static const int64_t counts[] = {5, 1, 301, 17}, spacing = 2048;
  enum { SEGMENTS = AP_COUNT(counts) };
  ap_step_kind kind = (ap_step_kind)r->variant;
  int64_t size = r->world_size, total = SEGMENTS * spacing;
  const ap_grouping *g = &r->groupings[WHOLE_WORLD];
  int64_t own = ap_mesh_index(g->mesh, ap_mesh_position(g->mesh, r->rank), g->axes);
  bool gathers = kind == AP_STEP_ALL_GATHER || kind == AP_STEP_ALL_TO_ALL;
  rig_fill(r, rig_slot(r, 1), AP_F32, total, -1);
  double *want = rig_read(r, rig_slot(r, 1), AP_F32, total);
  ap_collective segments[SEGMENTS];
  for (int i = 0; i < SEGMENTS; i++) {
    bool in_place = kind == AP_STEP_ALL_REDUCE && i == SEGMENTS - 1;
    float *source = (float *)rig_slot(r, in_place) + i * spacing;
    rig_fill(r, source, AP_F32, in_place ? counts[i] : spacing, r->rank);
    segments[i] =
        (ap_collective){.kind = kind,
                        .grouping = WHOLE_WORLD,
                        .count = counts[i],
                        .root = i % size,
                        .source = kind == AP_STEP_BROADCAST && own != i % size ? NULL : source,
                        .target = (float *)rig_slot(r, 1) + i * spacing};
    for (int64_t j = 0; j < (gathers ? size : 1) * counts[i]; j++)
      want[i * spacing + j] = expected(r, &segments[i], own, size, j);
  }
  ap_error err;
  ASSERT_OK(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, SEGMENTS, segments,
                                           &err));
  rig_expect(rig_read(r, rig_slot(r, 1), AP_F32, total), want, total);
}

START_TEST(one_call_moves_several_segments) {
  rig_run(rig_most_ranks(), patience_seconds, _i, check_segments);
}
END_TEST

/* Two ranks swap five messages each way. Rank 0 does so in one exchange, with its receives first;
 * rank 1 in one exchange too, or in an exchange for each message. */
static void check_messages_in_order(rig_rank *r) {
  enum { EACH_WAY = 5, COUNT = 2 * EACH_WAY };
  const int64_t spacing = 64, total = EACH_WAY * spacing;
  rig_fill(r, rig_slot(r, 0), AP_I64, total, r->rank);
  double *want = rig_read(r, rig_slot(r, 1), AP_I64, total);
  ap_message messages[COUNT];
  for (int64_t i = 0; i < COUNT; i++) {
    bool is_send = r->rank == 0 ? i >= EACH_WAY : i % 2;
    int64_t turn = r->rank == 0 ? i % EACH_WAY : i / 2, count = 10 + turn / 2;
    messages[i] = (ap_message){1 - r->rank, is_send,
                               (int64_t *)rig_slot(r, !is_send) + turn * spacing, 8 * count};
    for (int64_t j = turn * spacing; j < turn * spacing + count; j++)
      want[j] = rig_value(AP_I64, j, 1 - r->rank);
  }
  ap_error err;
  int64_t at_once = r->rank == 1 && r->variant ? 1 : COUNT;
  for (int64_t i = 0; i < COUNT; i += at_once)
    ASSERT_OK(r->endpoint->table->exchange(r->endpoint, AP_STREAM_COMMUNICATION, at_once,
                                           &messages[i], &err));
  rig_expect(rig_read(r, rig_slot(r, 1), AP_I64, total), want, total);
}

START_TEST(the_messages_of_a_pair_are_matched_in_order) {
  rig_run(2, patience_seconds, _i, check_messages_in_order);
}
END_TEST

/* A rank sends to those that are 1, 2, ... `reach` further on, and lists its sends first. */
static void check_exchanges(rig_rank *r) {
  const int64_t spacing = 8192;
  int64_t world = r->world_size;
  for (int64_t reach = 1; reach < world; reach++) {
    ap_message messages[16];
    rig_fill(r, rig_slot(r, 0), AP_I1, spacing, r->rank + reach);
    double *want = rig_read(r, rig_slot(r, 1), AP_I1, world * spacing);
    for (int64_t i = 1; i <= reach; i++) {
      int64_t sender = (r->rank + world - i) % world, bytes = 1000 * i + sender;
      messages[i - 1] =
          (ap_message){(r->rank + i) % world, true, rig_slot(r, 0), 1000 * i + r->rank};
      messages[reach + i - 1] =
          (ap_message){sender, false, (char *)rig_slot(r, 1) + i * spacing + 1, bytes};
      for (int64_t j = 0; j < bytes; j++)
        want[i * spacing + 1 + j] = rig_value(AP_I1, j, sender + reach);
    }
    ap_error err;
    ASSERT_OK(r->endpoint->table->exchange(r->endpoint, AP_STREAM_COMMUNICATION, 2 * reach,
                                           messages, &err));
    rig_expect(rig_read(r, rig_slot(r, 1), AP_I1, world * spacing), want, world * spacing);
  }
}

START_TEST(messages_progress_together) {
  rig_run(rig_most_ranks(), patience_seconds, 0, check_exchanges);
}
END_TEST

/* Rank 0 takes the others' messages one exchange at a time, last rank first. */
static void check_early_senders(rig_rank *r) {
  ap_error err;
  rig_fill(r, rig_slot(r, 0), AP_I64, 10, r->rank);
  for (int64_t peer = r->world_size - 1; peer > 0; peer--) {
    if (r->rank != 0 && r->rank != peer)
      continue;
    ap_message message = {peer - r->rank, r->rank != 0, rig_slot(r, 0), 80};
    ASSERT_OK(r->endpoint->table->exchange(r->endpoint, AP_STREAM_COMPUTE, 1, &message, &err));
    double *want = rig_doubles(10);
    for (int64_t i = 0; i < 10; i++)
      want[i] = rig_value(AP_I64, i, peer);
    rig_expect(rig_read(r, rig_slot(r, 0), AP_I64, 10), want, 10);
  }
}

START_TEST(a_message_waits_for_its_own_receive) {
  rig_run(rig_most_ranks(), patience_seconds, 0, check_early_senders);
}
END_TEST

static ap_status reduce_over_world(rig_rank *r, ap_reduction reduction, int64_t count,
                                   ap_error *err) {
  ap_collective call = {.kind = AP_STEP_ALL_REDUCE,
                        .grouping = WHOLE_WORLD,
                        .reduction = reduction,
                        .count = count,
                        .source = rig_slot(r, 0),
                        .target = rig_slot(r, 1)};
  AP_TRY(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &call, err));
  return r->endpoint->table->drain(r->endpoint, err);
}

/* Sums that round: every member must get the bits that rank 0 got. */
static void check_equal_bits(rig_rank *r) {
  enum { COUNT = 999 };
  float values[COUNT];
  for (int i = 0; i < COUNT; i++)
    values[i] = powf(-3.7F, (float)((r->rank * 5 + i) % 13)) / (float)(i + 1);
  ap_error err;
  ASSERT_OK(r->device->table->write(r->device, rig_slot(r, 0), values, sizeof values, &err));
  ASSERT_OK(reduce_over_world(r, AP_SUM, COUNT, &err));
  double *first_run = rig_read(r, rig_slot(r, 1), AP_F32, COUNT);
  ASSERT_OK(reduce_over_world(r, AP_SUM, COUNT, &err));
  ap_collective share = {.kind = AP_STEP_BROADCAST,
                         .grouping = WHOLE_WORLD,
                         .count = COUNT,
                         .root = r->world_size - 1,
                         .source = r->rank == 0 ? rig_slot(r, 1) : NULL,
                         .target = rig_slot(r, 2)};
  ASSERT_OK(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &share, &err));
  rig_expect(rig_read(r, rig_slot(r, 2), AP_F32, COUNT), first_run, COUNT);
}

START_TEST(a_reduction_gives_the_same_bits_everywhere_and_again) {
  rig_run(rig_most_ranks(), patience_seconds, 0, check_equal_bits);
}
END_TEST

/* Rounding after each addend would lose every 1 that is added to the 256. */
static void check_bf16_sum(rig_rank *r) {
  uint16_t value = ap_float_to_bf16(r->rank == r->world_size - 1 ? 256 : 1);
  ap_collective call = {.kind = AP_STEP_ALL_REDUCE,
                        .grouping = WHOLE_WORLD,
                        .dtype = AP_BF16,
                        .count = 1,
                        .source = rig_slot(r, 0),
                        .target = rig_slot(r, 0)};
  ap_error err;
  ASSERT_OK(r->device->table->write(r->device, call.target, &value, sizeof value, &err));
  ASSERT_OK(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &call, &err));
  double *want = rig_doubles(1);
  want[0] = ap_bf16_to_float(ap_float_to_bf16((float)(255 + r->world_size)));
  rig_expect(rig_read(r, call.target, AP_BF16, 1), want, 1);
}

START_TEST(a_bf16_sum_is_rounded_once) {
  rig_run(rig_most_ranks(), patience_seconds, 0, check_bf16_sum);
}
END_TEST

/* Member m has a NaN at every index i with i % 7 == m. The all-reduce fills a slot, which is more
 * than NCCL's transport stages at once. */
static void check_nan_in(rig_rank *r, ap_step_kind kind, ap_dtype dtype) {
  bool scatters = kind == AP_STEP_REDUCE_SCATTER;
  int64_t count = scatters ? (size_t)7 * 11 : RIG_SLOT_BYTES / sizeof(float);
  int64_t given = scatters ? count * r->world_size : count;
  void *values = rig_doubles(given);
  for (int64_t i = 0; i < given; i++)
    ap_element_set(dtype, values, i, i % 7 == r->rank ? NAN : (double)(r->rank + 1));
  ap_error err;
  ASSERT_OK(r->device->table->write(r->device, rig_slot(r, 0), values,
                                    given * ap_dtype_bytes(dtype), &err));
  free(values);
  ap_collective call = {.kind = kind,
                        .grouping = WHOLE_WORLD,
                        .dtype = dtype,
                        .reduction = (ap_reduction)r->variant,
                        .count = count,
                        .source = rig_slot(r, 0),
                        .target = rig_slot(r, 1)};
  ASSERT_OK(r->endpoint->table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &call, &err));
  double *got = rig_read(r, rig_slot(r, 1), dtype, count), size = (double)r->world_size;
  double number = r->variant == AP_SUM ? size * (size + 1) / 2 : r->variant == AP_MAX ? size : 1;
  int64_t right = 0;
  while (right < count && (right % 7 < r->world_size ? isnan(got[right]) : got[right] == number))
    right++;
  ck_assert_int_eq(right, count);
  free(got);
}

static void check_nan(rig_rank *r) {
  for (ap_dtype dtype = AP_F32; dtype <= AP_BF16; dtype++) {
    check_nan_in(r, AP_STEP_ALL_REDUCE, dtype);
    check_nan_in(r, AP_STEP_REDUCE_SCATTER, dtype);
  }
}

START_TEST(a_nan_from_any_member_survives) {
  rig_run(rig_most_ranks(), patience_seconds, _i, check_nan);
}
END_TEST

static void check_absent_member(rig_rank *r) {
  ap_error err;
  if (r->rank != 0)
    ASSERT_REFUSED(reduce_over_world(r, AP_SUM, 4, &err), "all_reduce over y+x");
}

static void check_absent_peer(rig_rank *r) {
  ap_error err;
  ap_message message = {0, false, rig_slot(r, 0), 4};
  if (r->rank != 0)
    ASSERT_REFUSED(
        r->endpoint->table->exchange(r->endpoint, AP_STREAM_COMPUTE, 1, &message, &err) ||
            r->endpoint->table->drain(r->endpoint, &err),
        "exchange");
}

static void only_connect(rig_rank *r) { (void)r; }

/* The timeout also holds for connecting, which takes a real NCCL several seconds. Processes first
 * meet without it, as one of them may have sat out the last timeout. */
START_TEST(an_absent_rank_times_out_by_name) {
  const char *seconds = getenv("AUTOPAR_TEST_TIMEOUT");
  rig_run(2, patience_seconds, 0, only_connect);
  rig_run(2, seconds ? strtod(seconds, NULL) : 1, 0, _i ? check_absent_peer : check_absent_member);
}
END_TEST

static void check_abort(rig_rank *r) {
  ap_error err;
  ASSERT_OK(reduce_over_world(r, AP_SUM, 4, &err));
  ap_message message = {0, false, rig_slot(r, 0), 4};
  /* Once rank 0 has heard from all the others, they are past the first collective. */
  for (int64_t peer = 1; peer < r->world_size; peer++)
    if (r->rank == 0 || r->rank == peer)
      ASSERT_OK(r->endpoint->table->exchange(
          r->endpoint, AP_STREAM_COMPUTE, 1,
          &(ap_message){peer - r->rank, r->rank != 0, rig_slot(r, 2), 4}, &err));
  if (r->rank == 0) {
    ASSERT_OK(r->endpoint->table->drain(r->endpoint, &err));
    r->fabric->table->abort(r->fabric, &(ap_error){"rank 0: a test"});
  } else if (r->rank % 2) {
    ck_assert(reduce_over_world(r, AP_SUM, 4, &err) != AP_OK);
  } else {
    ck_assert(r->endpoint->table->exchange(r->endpoint, AP_STREAM_COMPUTE, 1, &message, &err) ||
              r->endpoint->table->drain(r->endpoint, &err));
  }
}

/* The timeout is longer than the test may take, so only the abort can end the waits. */
START_TEST(an_abort_ends_every_wait) {
  rig_run(rig_has_world(3) ? 3 : rig_most_ranks(), 1e6, 0, check_abort);
}
END_TEST

void add_transport_tests(Suite *suite) {
  TCase *tests = tcase_create("transport");
  tcase_set_timeout(tests, 2 * patience_seconds);
  tcase_add_loop_test(tests, collectives_follow_the_order_of_the_group, 0, AP_STEP_EXCHANGE);
  tcase_add_loop_test(tests, one_call_moves_several_segments, 0, AP_STEP_EXCHANGE);
  tcase_add_test(tests, a_reduction_gives_the_same_bits_everywhere_and_again);
  if (test_target() == AP_TARGET_CUDA)
    puts("skipped: bf16 sums in f32, which NCCL does not promise");
  else
    tcase_add_test(tests, a_bf16_sum_is_rounded_once);
  tcase_add_loop_test(tests, a_nan_from_any_member_survives, AP_SUM, AP_MIN + 1);
  if (rig_most_ranks() > 1) {
    tcase_add_test(tests, messages_progress_together);
    tcase_add_test(tests, a_message_waits_for_its_own_receive);
    tcase_add_test(tests, an_abort_ends_every_wait);
  } else {
    puts("skipped: messages, timeouts and aborts, which need two ranks");
  }
  if (rig_has_world(2)) {
    tcase_add_loop_test(tests, the_messages_of_a_pair_are_matched_in_order, 0, 2);
    tcase_add_loop_test(tests, an_absent_rank_times_out_by_name, 0, 2);
  }
  fflush(stdout);
  suite_add_tcase(suite, tests);

  TCase *large = tcase_create("large");
  tcase_set_timeout(large, 2 * patience_seconds);
  tcase_add_loop_test(large, large_collectives_arrive_whole, 0, AP_STEP_EXCHANGE);
  suite_add_tcase(suite, large);
}
