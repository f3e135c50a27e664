/* The stand-ins prove something only if they are strict: each test plants a fault and sees it. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/gpu/rig.h"

enum {
  WRITE_SEVEN,
  COPY_FIRST,
  ROTATE,
  ROTATE_UNSYNCED,
  WARP_OPERATIONS,
  COPY_ASYNC,
  TOO_WIDE,
  FIRST_FAULTY
};

static ap_kernel kernels[] = {
    [WRITE_SEVEN] = {KERNEL("int", "x[0] = 7;"), .blocks = 1, .threads = 1},
    [COPY_FIRST] = {KERNEL("int", "x[1] = x[0];"), .blocks = 1, .threads = 1},
    [ROTATE] = {KERNEL("int", "__shared__ int s[64]; s[threadIdx.x] = threadIdx.x; __syncthreads();"
                              "x[blockIdx.x * 64 + threadIdx.x] = s[(threadIdx.x + 33) % 64];"),
                .blocks = 2, .threads = 64},
    [ROTATE_UNSYNCED] = {KERNEL("int", "__shared__ int s[64]; s[threadIdx.x] = threadIdx.x;"
                                       "x[threadIdx.x] = s[(threadIdx.x + 33) % 64];"),
                         .blocks = 1, .threads = 64},
    [WARP_OPERATIONS] = {KERNEL("int", "int t = threadIdx.x; x += 5 * t;"
                                       "x[0] = __shfl_xor_sync(~0u, t, 5);"
                                       "x[1] = __shfl_down_sync(~0u, t, 3, 8);"
                                       "x[2] = __shfl_sync(~0u, t, 2, 16);"
                                       "x[3] = __ballot_sync(0xffffu << (t & 16), t % 2);"
                                       "if (t % 32 == 9) return; x[4] = __shfl_sync(~0u, t, 9);"),
                         .blocks = 1, .threads = 64},
    [COPY_ASYNC] = {KERNEL("int", "__shared__ uint4 s; s.x = 0; x[0] = 7;"
                                  "unsigned to = __cvta_generic_to_shared(&s);"
                                  "asm(\"cp.async.cg.shared.global [%0], [%1], 16, 16;\""
                                  "    :: \"r\"(to), \"l\"(x));"
                                  "x[1] = s.x; asm(\"cp.async.wait_all;\"); x[2] = s.x;"),
                    .blocks = 1, .threads = 1},
    [TOO_WIDE] = {KERNEL("int", ""), .blocks = 1, .threads = 512},
    [FIRST_FAULTY] = {KERNEL("int", "if (threadIdx.x < 32) __syncthreads();"), .blocks = 1,
                      .threads = 64},
    {KERNEL("int", "if (threadIdx.x < 32) __syncthreads(); else { x[0] = 1; __syncthreads(); }"),
     .blocks = 1, .threads = 64},
    {KERNEL("int", "if (threadIdx.x < 9) __shfl_sync(~0u, 1, 0); __syncthreads();"), .blocks = 1,
     .threads = 32},
    {KERNEL("int", "__shfl_sync(1u, 1, 0);"), .blocks = 1, .threads = 2},
    {KERNEL("float", "float4 four = *(float4 *)(x + 1); x[0] = four.y;"), .blocks = 1,
     .threads = 1},
    {"struct __align__(16) pack { short lanes[8]; };" KERNEL("float", "*(pack *)(x + 2) = {};"),
     .blocks = 1, .threads = 1},
};
static const char *const faults[] = {"divergent", "divergent",  "divergent",
                                     "divergent", "misaligned", "misaligned"};

static rig bench;
static ap_error err;

static ap_device *start(void) {
  bench = (rig){.plan = {.num_kernels = AP_COUNT(kernels), .kernels = kernels}};
  return rig_start(&bench);
}

/* What COPY_FIRST saw, with one kernel on each stream. */
static int seen(int eager_stream, ap_stream first_stream, int first, int second, bool waits) {
  setenv("FAKE_GPU_EAGER_STREAM", eager_stream ? "1" : "0", 1);
  ap_device *device = start();
  ap_stream second_stream = (ap_stream)(1 - first_stream);
  ASSERT_OK(rig_launch(device, first_stream, first, 0, &err));
  ASSERT_OK(device->table->record(device, first_stream, 0, &err));
  if (waits)
    ASSERT_OK(device->table->wait(device, second_stream, 0, &err));
  ASSERT_OK(rig_launch(device, second_stream, second, 0, &err));
  int x[2];
  rig_read(device, 0, x, sizeof x);
  rig_stop(&bench, device);
  return x[1];
}

START_TEST(a_missing_wait_gives_a_wrong_answer) {
  ap_stream stream = (ap_stream)_i;
  for (int eager = 0; eager < 2; eager++) {
    ck_assert_int_eq(seen(eager, stream, WRITE_SEVEN, COPY_FIRST, true), 7);
    ck_assert_int_eq(seen(eager, stream, COPY_FIRST, WRITE_SEVEN, true), 0);
  }
  ck_assert_int_eq(seen(1 - _i, stream, WRITE_SEVEN, COPY_FIRST, false), 0);
  ck_assert_int_eq(seen(1 - _i, stream, COPY_FIRST, WRITE_SEVEN, false), 7);
}

static ap_status race(rig_rank *self, ap_error *error) {
  AP_TRY(rig_launch(self->device, AP_STREAM_COMPUTE, WRITE_SEVEN, 0, error));
  AP_TRY(rig_launch(self->device, AP_STREAM_COMMUNICATION, COPY_FIRST, 0, error));
  int x[2];
  rig_read(self->device, 0, x, sizeof x);
  return x[1] == 7 ? AP_OK : ap_fail(error, AP_FAILED, "read too early");
}

START_TEST(two_ranks_try_both_orders) {
  rig_world world = {.config = {.world_size = 2}, .body = race};
  world.bench.plan = (ap_plan){.num_kernels = AP_COUNT(kernels), .kernels = kernels};
  rig_run(&world);
  assert_outcome(&world, 0, NULL);
  assert_outcome(&world, 1, "read too early");
}

static int count_wrong_rotations(ap_device *device, int kernel, int count) {
  int x[128], wrong = 0;
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, kernel, 0, &err));
  rig_read(device, 0, x, sizeof x);
  for (int i = 0; i < count; i++)
    wrong += x[i] != (i + 33) % 64;
  return wrong;
}

START_TEST(an_asynchronous_copy_arrives_only_at_its_wait) {
  ap_device *device = start();
  int x[3];
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, COPY_ASYNC, 0, &err));
  rig_read(device, 0, x, sizeof x);
  ck_assert_int_eq(x[1], -1);
  ck_assert_int_eq(x[2], 7);
  rig_stop(&bench, device);
}

START_TEST(a_missing_barrier_gives_a_wrong_answer) {
  ap_device *device = start();
  for (int launch = 0; launch < 2; launch++)
    ck_assert_int_eq(count_wrong_rotations(device, ROTATE, 128), 0);
  for (int launch = 0; launch < 2; launch++)
    ck_assert_int_gt(count_wrong_rotations(device, ROTATE_UNSYNCED, 64), 0);
  rig_stop(&bench, device);
}

START_TEST(warp_operations_follow_their_definitions) {
  ap_device *device = start();
  int x[64][5];
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, WARP_OPERATIONS, 0, &err));
  rig_read(device, 0, x, sizeof x);
  for (int t = 0; t < 64; t++) {
    ck_assert_int_eq(x[t][0], t ^ 5);
    ck_assert_int_eq(x[t][1], t % 8 < 5 ? t + 3 : t);
    ck_assert_int_eq(x[t][2], t / 16 * 16 + 2);
    ck_assert_uint_eq((unsigned)x[t][3], 0xaaaaU << (t & 16));
    ck_assert_int_eq(x[t][4], t % 32 == 9 ? 0 : -1); /* garbage, from a lane that has exited */
  }
  rig_stop(&bench, device);
}

START_TEST(faults_in_kernels_are_caught_and_stick) {
  ap_device *device = start();
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, FIRST_FAULTY + _i, 0, &err));
  ASSERT_REFUSED(rig_drain(device, &err), faults[_i]);
  ASSERT_REFUSED(rig_launch(device, AP_STREAM_COMPUTE, WRITE_SEVEN, 0, &err), faults[_i]);
  rig_stop(&bench, device);
}

START_TEST(launch_bounds_are_enforced) {
  ap_device *device = start();
  ASSERT_REFUSED(rig_launch(device, AP_STREAM_COMPUTE, TOO_WIDE, 0, &err), "invalid argument");
  rig_stop(&bench, device);
}

START_TEST(memory_starts_as_garbage_and_is_out_of_the_hosts_reach) {
  ap_device *device = start();
  const ap_driver *driver = ((ap_cuda_device *)device)->driver;
  CUdeviceptr fresh;
  float garbage;
  ck_assert_int_eq(driver->cuMemAlloc(&fresh, sizeof garbage), CUDA_SUCCESS);
  ck_assert_int_eq(driver->cuMemcpyDtoHAsync(&garbage, fresh, sizeof garbage, CU_STREAM_LEGACY),
                   CUDA_SUCCESS);
  ck_assert(isnan(garbage) && driver->cuMemFree(fresh) == CUDA_SUCCESS);
  int ends[2];
  ck_assert_int_eq(pipe(ends), 0);
  ck_assert(write(ends[1], rig_memory(device), 1) < 0 && errno == EFAULT);
  rig_stop(&bench, device);
}

START_TEST(bounds_and_owners_are_checked) {
  bench = (rig){.plan = {.num_kernels = AP_COUNT(kernels), .kernels = kernels}};
  ASSERT_OK(rig_open(&bench, 2, &err));
  ap_device *device = rig_device(&bench, 0), *other = rig_device(&bench, 1);
  char *last = rig_memory(device) + RIG_ARENA_BYTES - 1;
  ASSERT_OK(device->table->zero(device, AP_STREAM_COMPUTE, last, 1, &err));
  ASSERT_REFUSED(device->table->zero(device, AP_STREAM_COMPUTE, last, 2, &err), "invalid");
  ASSERT_REFUSED(other->table->zero(other, AP_STREAM_COMPUTE, last, 1, &err), "invalid");
  void *foreign[] = {rig_memory(device)}, *host[] = {&err};
  ASSERT_REFUSED(other->table->launch(other, AP_STREAM_COMPUTE, rig_module(other), 0, 1, foreign, 0,
                                      NULL, &err),
                 "illegal memory");
  ASSERT_REFUSED(
      other->table->launch(other, AP_STREAM_COMPUTE, rig_module(other), 0, 1, host, 0, NULL, &err),
      "illegal memory");
  rig_close(other);
  rig_stop(&bench, device);
}

static int mismatch;

static ap_status call_differently(rig_rank *self, ap_error *error) {
  ap_collective call = {
      .count = 4, .source = rig_slot(self->device, 0), .target = rig_slot(self->device, 1)};
  ap_collective changed[] = {call, call, call, call};
  changed[0].count = 5;
  changed[1].dtype = AP_I64;
  changed[2].dtype = AP_I1;
  changed[3].kind = AP_STEP_ALL_GATHER;
  return self->endpoint->table->collective(self->endpoint, AP_STREAM_COMMUNICATION, 1,
                                           self->rank ? &changed[mismatch] : &call, error);
}

START_TEST(nccl_refuses_calls_that_differ) {
  mismatch = _i;
  rig_world world = {.config = {.world_size = 2}, .spreads_failures = true};
  world.body = call_differently;
  rig_run(&world);
  ck_assert(world.ranks[0].status != AP_OK && world.ranks[1].status != AP_OK);
  ck_assert(strstr(world.ranks[0].err.message, "calls do not match") ||
            strstr(world.ranks[1].err.message, "calls do not match"));
}

static ap_status overlap(rig_rank *self, ap_error *error) {
  char *buffer = rig_slot(self->device, 0);
  ap_collective call = {.kind = (ap_step_kind)mismatch, .count = 4, .source = buffer + 4};
  call.target = buffer;
  return self->endpoint->table->collective(self->endpoint, AP_STREAM_COMMUNICATION, 1, &call,
                                           error);
}

START_TEST(nccl_refuses_overlap_that_is_not_in_place) {
  mismatch = _i;
  rig_world world = {.config = {.world_size = 2}, .body = overlap};
  rig_run(&world);
  assert_outcome(&world, 0, "buffers overlap");
}

static ap_status send_then_receive(rig_rank *self, ap_error *error) {
  for (int i = 0; i < 2; i++) {
    ap_message message = {1 - self->rank, i == 0, rig_slot(self->device, i), 1};
    AP_TRY(self->endpoint->table->exchange(self->endpoint, AP_STREAM_COMMUNICATION, 1, &message,
                                           error));
  }
  return AP_OK;
}

START_TEST(nccl_does_not_buffer_sends) {
  rig_world world = {.config = {.world_size = 2, .timeout_seconds = 1}, .body = send_then_receive};
  rig_run(&world);
  assert_outcome(&world, 0, "exchange: timed out");
}

START_TEST(nccl_refuses_two_ranks_on_one_gpu) {
  setenv("CUDA_VISIBLE_DEVICES", "3,3", 1);
  rig_world world = {.config = {.world_size = 2}};
  rig_run(&world);
  assert_outcome(&world, 0, "same GPU");
}

static void settle(const ap_nccl *nccl, ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress)
    ck_assert_int_eq(nccl->ncclCommGetAsyncError(comm, &state), ncclSuccess);
  ck_assert_int_eq(state, ncclSuccess);
}

START_TEST(nccl_work_is_in_the_stream_only_after_polling) {
  ap_device *device = start();
  CUstream stream = ((ap_cuda_device *)device)->streams[0].handle;
  ap_nccl nccl;
  ASSERT_OK(ap_nccl_load(&err, &nccl));
  ncclUniqueId id;
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ck_assert_int_eq(nccl.ncclGetUniqueId(&id), ncclSuccess);
  ck_assert_int_eq(nccl.ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInProgress);
  settle(&nccl, comm);

  float value = 3;
  rig_write(device, 0, &value, sizeof value);
  for (int call = 0; call < 2; call++)
    ck_assert_int_eq(
        nccl.ncclAllGather(rig_slot(device, 0), rig_slot(device, 1), 1, ncclFloat, comm, stream),
        call == 0 ? ncclInProgress : ncclInvalidArgument);
  rig_read(device, 1, &value, sizeof value);
  ck_assert_float_eq(value, 0);
  settle(&nccl, comm);
  rig_read(device, 1, &value, sizeof value);
  ck_assert_float_eq(value, 3);

  ck_assert_int_eq(nccl.ncclGroupEnd(), ncclInvalidUsage);
  ck_assert_int_eq(nccl.ncclCommDestroy(comm), ncclInvalidUsage);
  ck_assert_int_eq(nccl.ncclCommAbort(comm), ncclSuccess);
  rig_stop(&bench, device);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("stand-ins");
  TCase *tests = rig_case(suite);
  tcase_add_loop_test(tests, a_missing_wait_gives_a_wrong_answer, 0, AP_NUM_STREAMS);
  tcase_add_test(tests, two_ranks_try_both_orders);
  tcase_add_test(tests, an_asynchronous_copy_arrives_only_at_its_wait);
  tcase_add_test(tests, a_missing_barrier_gives_a_wrong_answer);
  tcase_add_test(tests, warp_operations_follow_their_definitions);
  tcase_add_loop_test(tests, faults_in_kernels_are_caught_and_stick, 0, AP_COUNT(faults));
  tcase_add_test(tests, launch_bounds_are_enforced);
  tcase_add_test(tests, memory_starts_as_garbage_and_is_out_of_the_hosts_reach);
  tcase_add_test(tests, bounds_and_owners_are_checked);
  tcase_add_loop_test(tests, nccl_refuses_calls_that_differ, 0, 4);
  tcase_add_loop_test(tests, nccl_refuses_overlap_that_is_not_in_place, 0, AP_STEP_BROADCAST);
  tcase_add_test(tests, nccl_does_not_buffer_sends);
  tcase_add_test(tests, nccl_refuses_two_ranks_on_one_gpu);
  tcase_add_test(tests, nccl_work_is_in_the_stream_only_after_polling);
  return suite;
}
