/* The conformance suite, which every device and transport must pass. AUTOPAR_TEST_TARGET=cpu|cuda
 * picks the pair; under mpirun, the CPU's transport is MPI and each process runs one rank. */
#include "tests/unit/runtime/rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/host/elements.h"
#include "runtime/host/team.h"

static const char *const kernel_sources[] = {
    [AP_TARGET_CPU] =
        "void AP_KERNEL(void *const *buffers, const i64 *cuts, ap_control *control,\n"
        "               void *workspace, i64 worker, i64 workers) {\n"
        "  volatile float *added = workspace;\n"
        "  *added = cuts[0] + control->step + control->seed + control->learning_rate;\n"
        "  for (i64 i = cuts[1] * worker / workers; i < cuts[1] * (worker + 1) / workers; i++)\n"
        "    ((float *)buffers[1])[i] = ((float *)buffers[0])[i] + *added;\n"
        "}\n",
    [AP_TARGET_CUDA] =
        "extern \"C\" __global__ void AP_KERNEL(ap_control *control, const float *source,\n"
        "                                     float *target, long long offset, long long extent) "
        "{\n"
        "  float added = offset + control->step + control->seed + control->learning_rate;\n"
        "  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < extent;\n"
        "       i += gridDim.x * blockDim.x)\n"
        "    target[i] = source[i] + added;\n"
        "}\n"};

static ap_launcher find_launcher(void) {
  ap_launcher launcher;
  ap_error err;
  if (ap_launcher_detect(&err, &launcher) != AP_OK)
    abort();
  return launcher;
}

bool rig_has_world(int64_t world_size) {
  return find_launcher().name ? world_size == rig_most_ranks() : world_size <= rig_most_ranks();
}

int64_t rig_most_ranks(void) {
  if (find_launcher().name)
    return find_launcher().world_size;
  const char *text = getenv("AUTOPAR_TEST_RANKS");
  return text ? ap_min(ap_max(strtol(text, NULL, 10), 1), 6) : 6;
}

static ap_plan *make_plan(int64_t world_size) {
  sketch s = {0};
  char axes[32];
  int64_t ranks[8], minor = world_size % 2 ? 1 : 2;
  for (int64_t i = 0; i < world_size; i++)
    ranks[i] = world_size - 1 - i;
  snprintf(axes, sizeof axes, "x%d y%d", (int)(world_size / minor), (int)minor);
  const ap_mesh *mesh = sketch_mesh(&s, axes, ranks);
  ap_type square = sketch_type(mesh, AP_F32, "1024 1024");
  int64_t slots[RIG_SLOTS];
  for (int i = 0; i < RIG_SLOTS; i++)
    slots[i] = sketch_tensor(&s, square);
  sketch_matmul(&s, "mk,kn->mn", slots[0], slots[1], slots[2]);
  for (int64_t work = 1; work <= 1 << 20; work <<= 20) {
    static const ap_cut whole = {.size = 1024};
    int64_t kernel = sketch_kernel(&s, kernel_sources[test_target()], work);
    s.plan->kernels[kernel].worker_bytes = 64;
    ap_instruction *launch = sketch_launch(&s, kernel, 1, 2, slots);
    launch->num_cuts = 1;
    launch->cuts = &whole;
  }
  return sketch_finish(&s);
}

typedef struct rig {
  ap_plan *plan;
  ap_backend *backend;
  ap_binary *binary;
  rig_rank ranks[8];
  void (*body)(rig_rank *r);
} rig;

static void open_and_run(void *context, int64_t member, int64_t members) {
  (void)members;
  rig *all = context;
  rig_rank *r = &all->ranks[member];
  ap_error err;
  ASSERT_OK(all->backend->table->open_device(all->backend, member, &err, &r->device));
  ASSERT_OK(
      r->device->table->allocate(r->device, (int64_t)RIG_SLOTS * RIG_SLOT_BYTES, &err, &r->memory));
  ASSERT_OK(r->device->table->load(r->device, all->binary, all->plan->programs->num_events, &err,
                                   &r->module));
  ASSERT_OK(r->fabric->table->connect(r->fabric, r->rank, r->device, &err, &r->endpoint));
  all->body(r);
}

static void close_rank(void *context, int64_t member, int64_t members) {
  (void)members;
  rig_rank *r = &((rig *)context)->ranks[member];
  if (!r->endpoint->table->close(r->endpoint))
    return;
  r->device->table->unload(r->device, r->module);
  r->device->table->deallocate(r->device, r->memory, (int64_t)RIG_SLOTS * RIG_SLOT_BYTES);
  r->device->table->close(r->device);
}

/* AUTOPAR_TEST_PIECE_BYTES makes MPI cut small calls as it cuts those that overflow an int. */
static ap_fabric *open_fabric(ap_fabric_config config) {
  ap_error err;
  ap_fabric *fabric;
  const char *piece = getenv("AUTOPAR_TEST_PIECE_BYTES");
  config.piece_bytes = piece ? strtol(piece, NULL, 10) : 0;
  if (config.launcher)
    ASSERT_OK(ap_mpi_fabric_open(&config, &err, &(ap_neighbours){0}, &fabric));
  else if (test_target() == AP_TARGET_CPU)
    ASSERT_OK(ap_thread_fabric_open(&config, &err, &fabric));
  else
    ASSERT_OK(ap_nccl_fabric_open(&config, &err, &fabric));
  return fabric;
}

void rig_run(int64_t world_size, double timeout_seconds, int variant, void (*body)(rig_rank *r)) {
  rig all = {.plan = make_plan(world_size), .body = body};
  const ap_mesh *mesh = all.plan->meshes;
  ap_grouping groupings[RIG_GROUPINGS] = {{mesh, ap_axes_one(0)},
                                          {mesh, ap_axes_one(1)},
                                          {mesh, ap_axes_join(ap_axes_one(1), ap_axes_one(0))}};
  ap_launcher launcher = find_launcher();
  int64_t hosted = launcher.name ? 1 : world_size;
  ap_fabric_config config = {.world_size = world_size,
                             .num_groupings = RIG_GROUPINGS,
                             .groupings = groupings,
                             .timeout_seconds = timeout_seconds,
                             .launcher = launcher.name ? &launcher : NULL};
  bool on_cpu = test_target() == AP_TARGET_CPU;
  ap_error err;
  ap_team *team;
  ASSERT_OK((on_cpu ? ap_cpu_backend_open : ap_cuda_backend_open)(world_size, &err, &all.backend));
  ASSERT_OK(all.backend->table->build(all.backend, all.plan, &err, &all.binary));
  ap_fabric *fabric = open_fabric(config);
  for (int64_t i = 0; i < hosted; i++)
    all.ranks[i] = (rig_rank){.rank = launcher.rank + i,
                              .world_size = world_size,
                              .groupings = groupings,
                              .fabric = fabric,
                              .variant = variant};
  ASSERT_OK(ap_team_start(hosted, false, &err, &team));
  ap_team_run(team, hosted, open_and_run, &all);
  ap_team_run(team, hosted, close_rank, &all);
  ap_team_stop(team);
  fabric->table->close(fabric);
  all.backend->table->discard(all.backend, all.binary);
  all.backend->table->close(all.backend);
  ap_plan_destroy(all.plan);
}

void *rig_slot(const rig_rank *r, int slot) { return r->memory + (int64_t)slot * RIG_SLOT_BYTES; }

/* Small whole numbers, whose sums are exact in any order and in any dtype. */
double rig_value(ap_dtype dtype, int64_t index, int64_t salt) {
  uint64_t state = (uint64_t)(index * 1009 + salt * 7919);
  test_random(&state, 2);
  int64_t value = test_random(&state, 9) - 4;
  return (double)(dtype == AP_I1 ? value & 1 : value);
}

double *rig_doubles(int64_t count) {
  double *numbers = calloc((size_t)count + 1, sizeof *numbers);
  if (!numbers)
    abort();
  return numbers;
}

void rig_fill(rig_rank *r, void *target, ap_dtype dtype, int64_t count, int64_t salt) {
  void *data = rig_doubles(count);
  for (int64_t i = 0; i < count; i++) {
    double value = rig_value(dtype, i, salt);
    if (dtype == AP_I64)
      ((int64_t *)data)[i] = (int64_t)value;
    else if (dtype == AP_I1)
      ((uint8_t *)data)[i] = (uint8_t)value;
    else
      ap_element_set(dtype, data, i, value);
  }
  ap_error err;
  ASSERT_OK(r->endpoint->table->drain(r->endpoint, &err));
  ASSERT_OK(r->device->table->write(r->device, target, data, count * ap_dtype_bytes(dtype), &err));
  free(data);
}

double *rig_read(rig_rank *r, const void *source, ap_dtype dtype, int64_t count) {
  void *data = rig_doubles(count);
  double *numbers = rig_doubles(count);
  ap_error err;
  ASSERT_OK(r->endpoint->table->drain(r->endpoint, &err));
  ASSERT_OK(r->device->table->read(r->device, data, source, count * ap_dtype_bytes(dtype), &err));
  for (int64_t i = 0; i < count; i++)
    numbers[i] = ap_element_get(dtype, data, i);
  free(data);
  return numbers;
}

void rig_expect(double *got, double *want, int64_t count) {
  int64_t i = 0;
  while (i < count && got[i] == want[i])
    i++;
  ck_assert_msg(i == count, "element %jd is %g, not %g", (intmax_t)i, got[i], want[i]);
  free(got);
  free(want);
}

double rig_reduce(ap_dtype dtype, ap_reduction reduction, double a, double b) {
  if (reduction == AP_MIN)
    return fmin(a, b);
  return reduction == AP_MAX || dtype == AP_I1 ? fmax(a, b) : a + b;
}

Suite *test_suite(void) {
  Suite *suite = suite_create("conformance");
  if (!find_launcher().name)
    add_device_tests(suite);
  add_transport_tests(suite);
  return suite;
}
