/* The NCCL transport on the stand-ins: its communicators, old libraries, and how it fails. */
#include <stdlib.h>

#include "runtime/cuda/nccl_fabric.h"
#include "tests/gpu/rig.h"

static ap_error err;

START_TEST(an_old_nccl_is_refused) {
  ap_fabric_config config = {.world_size = 2};
  ap_fabric *fabric;
  setenv("FAKE_NCCL_VERSION", "21805", 1);
  ASSERT_REFUSED(ap_nccl_fabric_open(&config, &err, &fabric), "found NCCL 2.18.5 in ");
  setenv("FAKE_NCCL_VERSION", "2708", 1);
  ASSERT_REFUSED(ap_nccl_fabric_open(&config, &err, &fabric), "found NCCL 2.7.8 in ");
  ck_assert(strstr(err.message, "2.22 or later is needed"));
}

/* Element i of rank r starts as 100 r + i. */
static void number_elements(rig_rank *self) {
  float values[2 * RIG_MAX_RANKS];
  for (int i = 0; i < AP_COUNT(values); i++)
    values[i] = (float)(100 * self->rank + i);
  rig_write(self->device, 0, values, sizeof values);
}

static ap_status check_all_to_all(rig_rank *self, ap_error *error) {
  float values[RIG_MAX_RANKS][2];
  number_elements(self);
  AP_TRY(rig_collective(self, AP_STEP_ALL_TO_ALL, 0, 2, error));
  rig_read(self->device, 1, values, sizeof values);
  for (int64_t peer = 0; peer < self->world->config.world_size; peer++)
    for (int i = 0; i < 2; i++)
      ck_assert_float_eq(values[peer][i], (float)(100 * peer + 2 * self->rank + i));
  return AP_OK;
}

START_TEST(a_world_of_one_needs_no_nccl) {
  setenv("FAKE_NCCL_VERSION", "2708", 1);
  rig_world world = {.config = {.world_size = 1}, .body = check_all_to_all};
  rig_run(&world);
  assert_outcome(&world, 0, NULL);
}

START_TEST(all_to_all_works_with_and_without_nccls_own) {
  setenv("FAKE_NCCL_VERSION", _i ? "22707" : "22809", 1);
  rig_world world = {.config = {.world_size = 3}, .body = check_all_to_all};
  rig_run(&world);
  for (int rank = 0; rank < 3; rank++)
    assert_outcome(&world, rank, NULL);
}

/* Rank 4 is idle. The pair's one group is also a row of the grid. */
static ap_mesh grid = {.name = "grid", .num_axes = 2, .axis_names = {"x", "y"}, .shape = {2, 2}};
static ap_mesh pair = {.name = "pair", .num_axes = 1, .axis_names = {"p"}, .shape = {2}};
static ap_mesh turned = {.name = "turned", .num_axes = 1, .axis_names = {"t"}, .shape = {2}};
static ap_mesh line = {.name = "line", .num_axes = 1, .axis_names = {"l"}, .shape = {5}};
enum { ROWS, PAIR, TURNED, LINE, COLUMNS_FIRST, NUM_GROUPINGS };

static ap_status gather_in_each_grouping(rig_rank *self, ap_error *error) {
  const ap_nccl_fabric *fabric = (ap_nccl_fabric *)self->world->fabric;
  number_elements(self);
  for (int g = 0; g < NUM_GROUPINGS; g++) {
    ck_assert(fabric->groupings[g].splits == (g != PAIR && g != LINE));
    const ap_grouping *grouping = &self->world->config.groupings[g];
    int64_t position = ap_mesh_position(grouping->mesh, self->rank);
    if (position < 0)
      continue;
    float values[RIG_MAX_RANKS];
    AP_TRY(rig_collective(self, AP_STEP_ALL_GATHER, g, 1, error));
    rig_read(self->device, 1, values, sizeof values);
    for (int64_t i = 0; i < ap_mesh_parts(grouping->mesh, grouping->axes); i++) {
      int64_t member = ap_mesh_move(grouping->mesh, position, grouping->axes, i);
      ck_assert_float_eq(values[i], (float)(100 * ap_mesh_rank(grouping->mesh, member)));
    }
  }
  return AP_OK;
}

static void use_five_groupings(rig_world *world) {
  static ap_grouping groupings[NUM_GROUPINGS];
  static const int64_t ranks[] = {2, 3, 2};
  pair.ranks = ranks;
  turned.ranks = ranks + 1;
  ap_mesh *meshes[] = {&grid, &pair, &turned, &line};
  for (int i = 0; i < AP_COUNT(meshes); i++) {
    ASSERT_OK(ap_mesh_finish(meshes[i], meshes[i]->ranks ? 2 : 0, &world->bench.plan.arena, &err));
    groupings[i] = (ap_grouping){meshes[i], ap_axes_one(meshes[i]->num_axes - 1)};
  }
  groupings[COLUMNS_FIRST] = (ap_grouping){&grid, ap_axes_join(ap_axes_one(1), ap_axes_one(0))};
  world->config.world_size = 5;
  world->config.num_groupings = NUM_GROUPINGS;
  world->config.groupings = groupings;
}

START_TEST(groups_with_the_same_ordered_members_share_a_communicator) {
  rig_world world = {.body = gather_in_each_grouping};
  use_five_groupings(&world);
  rig_run(&world);
  for (int rank = 0; rank < 5; rank++)
    assert_outcome(&world, rank, NULL);
}

static ap_status reduce_four_times(rig_rank *self, ap_error *error) {
  for (int i = 0; i < 4; i++)
    AP_TRY(rig_collective(self, AP_STEP_ALL_REDUCE, 0, 8, error));
  return AP_OK;
}

START_TEST(an_asynchronous_error_ends_every_rank) {
  setenv("FAKE_NCCL_FAULTY_GPU", "1", 1);
  setenv("FAKE_NCCL_ERROR_AT", "2", 1);
  rig_world world = {.config = {.world_size = 3}, .spreads_failures = true};
  world.body = reduce_four_times;
  rig_run(&world);
  assert_outcome(&world, 1, "all_reduce over all: NCCL failed: a remote error");
  assert_outcome(&world, 0, "another rank failed");
  assert_outcome(&world, 2, "another rank failed");
}

/* Work on two communicators is stuck, so aborting them one at a time would never return. */
static ap_status reduce_on_two_communicators(rig_rank *self, ap_error *error) {
  AP_TRY(rig_collective(self, AP_STEP_ALL_REDUCE, LINE, 8, error));
  return self->rank < 4 ? rig_collective(self, AP_STEP_ALL_REDUCE, ROWS, 8, error) : AP_OK;
}

START_TEST(a_hang_meets_the_deadline) {
  setenv("FAKE_NCCL_HANG_AT", "1", 1);
  rig_world world = {.config = {.timeout_seconds = 2}, .body = reduce_on_two_communicators};
  use_five_groupings(&world);
  rig_run(&world);
  for (int rank = 0; rank < 5; rank++)
    assert_outcome(&world, rank, "timed out after 2 s");
}

static ap_status flood_the_stream(rig_rank *self, ap_error *error) {
  AP_TRY(rig_collective(self, AP_STEP_ALL_REDUCE, 0, 8, error));
  ap_device *device = self->device;
  for (int i = 0; i < 5000; i++)
    AP_TRY(device->table->zero(device, AP_STREAM_COMMUNICATION, rig_memory(device), 4, error));
  return AP_OK;
}

START_TEST(a_hang_behind_a_full_queue_meets_the_deadline) {
  setenv("FAKE_NCCL_HANG_AT", "1", 1);
  rig_world world = {.config = {.world_size = 2, .timeout_seconds = 1}, .body = flood_the_stream};
  rig_run(&world);
  assert_outcome(&world, 0, "all_reduce over all: timed out");
  assert_outcome(&world, 1, "all_reduce over all: timed out");
}

START_TEST(a_rank_that_never_connects_meets_the_deadline) {
  rig_world world = {.config = {.world_size = 2, .timeout_seconds = 0.2}, .absent = 2};
  rig_run(&world);
  assert_outcome(&world, 0, "connecting the ranks: timed out");
}

/* The abort that follows works only if the group was closed. */
static ap_status send_to_nobody(rig_rank *self, ap_error *error) {
  AP_TRY(rig_collective(self, AP_STEP_ALL_REDUCE, 0, 8, error));
  ap_message messages[] = {{1 - self->rank, true, rig_slot(self->device, 0), 4},
                           {7, false, rig_slot(self->device, 1), 4}};
  ap_status status =
      self->endpoint->table->exchange(self->endpoint, AP_STREAM_COMMUNICATION, 2, messages, error);
  ck_assert_int_eq(((ap_nccl_fabric *)self->world->fabric)->nccl.ncclGroupEnd(), ncclInvalidUsage);
  ap_error later;
  ck_assert_int_eq(self->endpoint->table->drain(self->endpoint, &later), AP_FAILED);
  return status;
}

START_TEST(a_wrong_message_closes_its_group) {
  rig_world world = {.config = {.world_size = 2}, .body = send_to_nobody};
  rig_run(&world);
  assert_outcome(&world, 0, "exchange: NCCL failed: invalid argument");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("nccl transport");
  TCase *tests = rig_case(suite);
  tcase_add_test(tests, an_old_nccl_is_refused);
  tcase_add_test(tests, a_world_of_one_needs_no_nccl);
  tcase_add_loop_test(tests, all_to_all_works_with_and_without_nccls_own, 0, 2);
  tcase_add_test(tests, groups_with_the_same_ordered_members_share_a_communicator);
  tcase_add_test(tests, an_asynchronous_error_ends_every_rank);
  tcase_add_test(tests, a_hang_meets_the_deadline);
  tcase_add_test(tests, a_hang_behind_a_full_queue_meets_the_deadline);
  tcase_add_test(tests, a_rank_that_never_connects_meets_the_deadline);
  tcase_add_test(tests, a_wrong_message_closes_its_group);
  return suite;
}
