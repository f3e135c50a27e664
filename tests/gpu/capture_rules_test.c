/* The stand-ins' rules of stream capture and of loading kernels. Each test breaks one. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "tests/gpu/rig.h"
#include "tests/gpu/stand_ins/fake_gpu.h"

enum { INCREMENT, COPY_FIRST };

static ap_kernel kernels[] = {
    [INCREMENT] = {KERNEL("int", "x[0]++;"), .blocks = 1, .threads = 1},
    [COPY_FIRST] = {KERNEL("int", "x[1] = x[0];"), .blocks = 1, .threads = 1}};

static rig bench;
static ap_error err;
static ap_device *device;
static const ap_driver *driver;
static CUstream first, second;
static CUevent event;
static CUgraph graph;

static CUresult load_kernel(const ap_device *on, uint64_t key) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  return ((__typeof__(fake_load_kernel) *)dlsym(library, "fake_load_kernel"))(
      ((const ap_cuda_device *)on)->context, key);
}

#define GIVES(result, call) ck_assert_int_eq(driver->call, (result))

static void start(void) {
  bench = (rig){.plan = {.num_kernels = AP_COUNT(kernels), .kernels = kernels}};
  device = rig_start(&bench);
  const ap_cuda_device *cuda = (ap_cuda_device *)device;
  driver = cuda->driver;
  first = cuda->streams[AP_STREAM_COMPUTE].handle;
  second = cuda->streams[AP_STREAM_COMMUNICATION].handle;
  event = cuda->events.items[0];
}

static void begin(void) {
  GIVES(CUDA_SUCCESS, cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
}

static CUresult make_forbidden_call(int number) {
  CUdeviceptr address;
  void *pinned;
  int pageable = 0;
  switch (number) {
  case 0:
    return driver->cuStreamSynchronize(first);
  case 1:
    return driver->cuStreamQuery(first);
  case 2:
    return driver->cuEventQuery(event);
  case 3:
    return driver->cuMemAlloc(&address, 4);
  case 4:
    return driver->cuMemAllocHost(&pinned, 4);
  case 5:
    return driver->cuMemcpyHtoDAsync(ap_cuda_address(rig_memory(device)), &pageable, 4, first);
  case 6:
    return driver->cuMemFree(ap_cuda_address(rig_memory(device)));
  default:
    return load_kernel(device, 1);
  }
}

START_TEST(a_call_that_waits_or_allocates_spoils_the_capture) {
  start();
  begin();
  ck_assert_int_eq(make_forbidden_call(_i), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  ASSERT_REFUSED(rig_launch(device, AP_STREAM_COMPUTE, INCREMENT, 0, &err), "cuLaunchKernel");
  GIVES(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(first, &graph));
  ck_assert_ptr_null(graph);
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, INCREMENT, 0, &err));
  rig_stop(&bench, device);
}

START_TEST(a_capture_cannot_wait_for_work_before_it) {
  start();
  GIVES(CUDA_SUCCESS, cuEventRecord(event, second));
  begin();
  GIVES(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, cuStreamWaitEvent(first, event, 0));
  GIVES(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(first, &graph));
  rig_stop(&bench, device);
}

START_TEST(a_forked_stream_must_join) {
  start();
  begin();
  GIVES(CUDA_SUCCESS, cuEventRecord(event, first));
  GIVES(CUDA_SUCCESS, cuStreamWaitEvent(second, event, 0));
  ASSERT_OK(rig_launch(device, AP_STREAM_COMMUNICATION, INCREMENT, 0, &err));
  GIVES(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, cuStreamEndCapture(second, &graph));
  GIVES(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, cuStreamEndCapture(first, &graph));
  GIVES(CUDA_ERROR_CAPTURED_EVENT, cuStreamWaitEvent(second, event, 0));
  GIVES(CUDA_ERROR_CAPTURED_EVENT, cuEventQuery(event));
  rig_stop(&bench, device);
}

static void *end_elsewhere(void *result) {
  *(CUresult *)result = driver->cuStreamEndCapture(first, &graph);
  return NULL;
}

START_TEST(a_capture_keeps_to_its_thread_and_off_the_default_stream) {
  start();
  GIVES(CUDA_ERROR_NOT_SUPPORTED, cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_GLOBAL));
  GIVES(CUDA_ERROR_ILLEGAL_STATE,
        cuStreamBeginCapture(CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  begin();
  GIVES(CUDA_ERROR_ILLEGAL_STATE, cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  pthread_t thread;
  CUresult result;
  ck_assert_int_eq(pthread_create(&thread, NULL, end_elsewhere, &result), 0);
  pthread_join(thread, NULL);
  ck_assert_int_eq(result, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  GIVES(CUDA_SUCCESS, cuEventRecord(event, first));
  GIVES(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, cuStreamWaitEvent(CU_STREAM_LEGACY, event, 0));
  GIVES(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(first, &graph));
  rig_stop(&bench, device);
}

/* A capture runs nothing, and in a replay only captured events order the streams. */
START_TEST(a_wait_that_a_graph_lacks_gives_a_wrong_answer) {
  setenv("FAKE_GPU_EAGER_STREAM", "1", 1);
  start();
  const ap_gpu_table *gpu = device->table->gpu;
  ap_step_graph *step;
  ASSERT_OK(gpu->begin_capture(device, &err));
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, INCREMENT, 0, &err));
  ASSERT_OK(device->table->record(device, AP_STREAM_COMPUTE, 0, &err));
  if (_i)
    ASSERT_OK(device->table->wait(device, AP_STREAM_COMMUNICATION, 0, &err));
  ASSERT_OK(rig_launch(device, AP_STREAM_COMMUNICATION, COPY_FIRST, 0, &err));
  ASSERT_OK(gpu->end_capture(device, &err, &step));
  int x[2];
  rig_read(device, 0, x, sizeof x);
  ck_assert_int_eq(x[0], 0);
  for (int i = 0; i < 3; i++)
    ASSERT_OK(gpu->replay(device, step, &err));
  rig_read(device, 0, x, sizeof x);
  ck_assert_int_eq(x[0], 3);
  ck_assert_int_eq(x[1], _i ? 3 : 2);
  gpu->drop_graph(device, step);
  rig_stop(&bench, device);
}

static ap_status reduce(rig_rank *self, ap_error *error) {
  return rig_collective(self, AP_STEP_ALL_REDUCE, 0, 4, error);
}

static ap_status capture_and_replay(rig_rank *self, ap_error *error) {
  const ap_gpu_table *gpu = self->device->table->gpu;
  ap_step_graph *step;
  ap_error later;
  AP_TRY(gpu->begin_capture(self->device, error));
  ap_status status = reduce(self, error);
  ap_status ended = gpu->end_capture(self->device, &later, &step);
  AP_TRY(status);
  ck_assert_int_eq(ended, AP_OK);
  status = gpu->replay(self->device, step, error);
  if (status == AP_OK)
    status = self->endpoint->table->drain(self->endpoint, error);
  gpu->drop_graph(self->device, step);
  return status;
}

static int capturing_ranks;

static ap_status capture_on_some(rig_rank *self, ap_error *error) {
  AP_TRY(reduce(self, error));
  AP_TRY(self->endpoint->table->drain(self->endpoint, error));
  return self->rank < capturing_ranks ? capture_and_replay(self, error) : reduce(self, error);
}

START_TEST(nccl_connects_only_outside_a_capture) {
  rig_world world = {.config = {.world_size = 2}, .body = capture_and_replay};
  rig_run(&world);
  assert_outcome(&world, 0, "cannot connect in a capture");
}

START_TEST(nccl_needs_all_ranks_to_capture_or_none) {
  capturing_ranks = _i;
  rig_world world = {.config = {.world_size = 2}, .spreads_failures = true};
  world.body = capture_on_some;
  rig_run(&world);
  ck_assert_int_eq(world.ranks[0].status == AP_OK && world.ranks[1].status == AP_OK, _i != 1);
  ck_assert(_i != 1 || strstr(world.ranks[0].err.message, "calls do not match") ||
            strstr(world.ranks[1].err.message, "calls do not match"));
}

static ap_status load_late(rig_rank *self, ap_error *error) {
  ck_assert_int_eq(load_kernel(self->device, 1), CUDA_SUCCESS);
  AP_TRY(reduce(self, error));
  ck_assert_int_eq(load_kernel(self->device, 1), CUDA_SUCCESS);
  ck_assert_int_eq(load_kernel(self->device, 2), CUDA_ERROR_LAUNCH_TIMEOUT);
  AP_TRY(self->endpoint->table->drain(self->endpoint, error));
  ck_assert_int_eq(load_kernel(self->device, 2), CUDA_SUCCESS);
  return AP_OK;
}

START_TEST(a_kernel_cannot_be_loaded_with_a_collective_in_flight) {
  rig_world world = {.config = {.world_size = 2}, .body = load_late};
  rig_run(&world);
  assert_outcome(&world, 0, NULL);
  assert_outcome(&world, 1, NULL);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("capture rules");
  TCase *tests = rig_case(suite);
  tcase_add_loop_test(tests, a_call_that_waits_or_allocates_spoils_the_capture, 0, 8);
  tcase_add_test(tests, a_capture_cannot_wait_for_work_before_it);
  tcase_add_test(tests, a_forked_stream_must_join);
  tcase_add_test(tests, a_capture_keeps_to_its_thread_and_off_the_default_stream);
  tcase_add_loop_test(tests, a_wait_that_a_graph_lacks_gives_a_wrong_answer, 0, 2);
  tcase_add_test(tests, nccl_connects_only_outside_a_capture);
  tcase_add_loop_test(tests, nccl_needs_all_ranks_to_capture_or_none, 0, 3);
  tcase_add_test(tests, a_kernel_cannot_be_loaded_with_a_collective_in_flight);
  return suite;
}
