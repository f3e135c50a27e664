#include "tests/gpu/rig.h"

#include <pthread.h>

TCase *rig_case(Suite *suite) {
  TCase *tests = tcase_create("gpu");
  tcase_set_timeout(tests, 120);
  suite_add_tcase(suite, tests);
  return tests;
}

/* By the GPU's ordinal. */
static struct {
  char *memory;
  ap_module *module;
} parts[RIG_MAX_RANKS];

ap_status rig_open(rig *bench, int64_t num_gpus, ap_error *err) {
  bench->plan.target = AP_TARGET_CUDA;
  AP_TRY(ap_cuda_backend_open(num_gpus, err, &bench->backend));
  ap_status status =
      bench->backend->table->build(bench->backend, &bench->plan, err, &bench->binary);
  if (status != AP_OK)
    bench->backend->table->close(bench->backend);
  return status;
}

static void close_backend(rig *bench) {
  bench->backend->table->discard(bench->backend, bench->binary);
  bench->backend->table->close(bench->backend);
}

ap_device *rig_device(rig *bench, int64_t gpu) {
  ap_error err;
  ap_device *device;
  ASSERT_OK(bench->backend->table->open_device(bench->backend, gpu, &err, &device));
  ASSERT_OK(device->table->allocate(device, RIG_ARENA_BYTES, &err, &parts[gpu].memory));
  ASSERT_OK(device->table->load(device, bench->binary, 1, &err, &parts[gpu].module));
  return device;
}

void rig_close(ap_device *device) {
  device->table->unload(device, rig_module(device));
  device->table->deallocate(device, rig_memory(device), RIG_ARENA_BYTES);
  device->table->close(device);
}

ap_device *rig_start(rig *bench) {
  ap_error err;
  ASSERT_OK(rig_open(bench, 1, &err));
  return rig_device(bench, 0);
}

void rig_stop(rig *bench, ap_device *device) {
  rig_close(device);
  close_backend(bench);
}

char *rig_memory(const ap_device *device) { return parts[device->ordinal].memory; }
ap_module *rig_module(const ap_device *device) { return parts[device->ordinal].module; }

char *rig_slot(const ap_device *device, int slot) {
  return rig_memory(device) + (int64_t)(slot + 1) * RIG_SLOT_BYTES;
}

void rig_write(ap_device *device, int slot, const void *host, int64_t bytes) {
  ap_error err;
  ASSERT_OK(device->table->write(device, rig_slot(device, slot), host, bytes, &err));
}

void rig_read(ap_device *device, int slot, void *host, int64_t bytes) {
  ap_error err;
  ASSERT_OK(rig_drain(device, &err));
  ASSERT_OK(device->table->read(device, host, rig_slot(device, slot), bytes, &err));
}

ap_status rig_launch(ap_device *device, ap_stream stream, int64_t kernel, int slot, ap_error *err) {
  void *buffers[] = {rig_slot(device, slot)};
  return device->table->launch(device, stream, rig_module(device), kernel, 1, buffers, 0, NULL,
                               err);
}

ap_status rig_drain(ap_device *device, ap_error *err) {
  for (bool drained = false; !drained;)
    AP_TRY(device->table->poll(device, err, &drained));
  return AP_OK;
}

static void *run_rank(void *argument) {
  rig_rank *self = argument;
  rig_world *world = self->world;
  const ap_launcher *launcher = world->config.launcher;
  self->device = rig_device(&world->bench, launcher ? launcher->local_rank : self->rank);
  self->status = world->fabric->table->connect(world->fabric, self->rank, self->device, &self->err,
                                               &self->endpoint);
  if (self->status == AP_OK && world->body)
    self->status = world->body(self, &self->err);
  if (self->status == AP_OK)
    self->status = self->endpoint->table->drain(self->endpoint, &self->err);
  if (self->status != AP_OK && world->spreads_failures)
    world->fabric->table->abort(world->fabric, &self->err);
  if (self->endpoint)
    self->endpoint->table->close(self->endpoint);
  rig_close(self->device);
  return NULL;
}

void rig_run(rig_world *world) {
  ap_error err;
  ap_fabric_config config = world->config;
  ap_mesh mesh = {.name = "m", .num_axes = 1, .axis_names = {"all"}, .shape = {config.world_size}};
  ASSERT_OK(ap_mesh_finish(&mesh, 0, &world->bench.plan.arena, &err));
  ap_grouping everyone = {&mesh, ap_axes_one(0)};
  if (config.num_groupings == 0) {
    config.num_groupings = 1;
    config.groupings = &everyone;
  }
  if (config.timeout_seconds == 0)
    config.timeout_seconds = 600; /* longer than the test may take */
  const ap_launcher *launcher = config.launcher;
  if (launcher)
    world->absent = ~(1U << launcher->rank);
  ASSERT_OK(rig_open(&world->bench, launcher ? launcher->local_size : config.world_size, &err));
  ASSERT_OK(ap_nccl_fabric_open(&config, &err, &world->fabric));

  pthread_t threads[RIG_MAX_RANKS];
  int num_threads = 0;
  for (int64_t rank = 0; rank < config.world_size; rank++) {
    world->ranks[rank] = (rig_rank){.world = world, .rank = rank};
    if (!(world->absent >> rank & 1))
      ck_assert(pthread_create(&threads[num_threads++], NULL, run_rank, &world->ranks[rank]) == 0);
  }
  for (int i = 0; i < num_threads; i++)
    pthread_join(threads[i], NULL);
  world->fabric->table->close(world->fabric);
  close_backend(&world->bench);
  ap_arena_release(&world->bench.plan.arena);
}

ap_status rig_collective(rig_rank *self, ap_step_kind kind, int64_t grouping, int64_t count,
                         ap_error *err) {
  ap_collective call = {.kind = kind,
                        .grouping = grouping,
                        .count = count,
                        .source = rig_slot(self->device, 0),
                        .target = rig_slot(self->device, 1)};
  return self->endpoint->table->collective(self->endpoint, AP_STREAM_COMMUNICATION, 1, &call, err);
}

void assert_outcome(const rig_world *world, int rank, const char *words) {
  ap_error err = world->ranks[rank].err;
  if (words)
    ASSERT_REFUSED(world->ranks[rank].status, words);
  else
    ASSERT_OK(world->ranks[rank].status);
}
