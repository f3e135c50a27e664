/* Trials become the kernels of one plan, and run through the target's device table. */
#include "tests/unit/renderer/kernel_case.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/hash.h"
#include "runtime/device/device.h"

enum { GUARD_BYTE = 0xfb, MAX_CASES = 32 };

ap_arena test_arena;
static struct {
  kernel_case *items[MAX_CASES];
  int64_t count;
} cases;

void *allocate(int64_t count, size_t size) {
  void *memory = ap_arena_array(&test_arena, count, size);
  if (!memory)
    ck_abort_msg("out of memory");
  return memory;
}

static ap_target tested_target(void) {
  const char *name = getenv("AUTOPAR_TEST_TARGET");
  if (!name || strcmp(name, "cpu") == 0)
    return AP_TARGET_CPU;
  ck_assert_str_eq(name, "cuda");
  return AP_TARGET_CUDA;
}

const ap_renderer *tested_renderer(void) { return ap_renderer_of(tested_target()); }

static void release(void) {
  ap_arena_release(&test_arena);
  cases.count = 0;
}

TCase *add_test_case(Suite *suite) {
  TCase *tests = tcase_create("cases");
  tcase_set_timeout(tests, 600);
  tcase_add_checked_fixture(tests, NULL, release);
  suite_add_tcase(suite, tests);
  return tests;
}

kernel_case *new_case(const char *name) {
  kernel_case *t = allocate(1, sizeof *t);
  t->name = name;
  ck_assert_int_lt(cases.count, MAX_CASES);
  cases.items[cases.count++] = t;
  return t;
}

double round_to(ap_dtype dtype, double value) {
  if (!ap_dtype_is_float(dtype))
    return floor(value);
  value = (float)value;
  if (dtype == AP_F32 || !isnormal(value))
    return value;
  int last_place = (int)fmax(ilogb(value), -126) - 7;
  return (float)ldexp(rint(ldexp(value, -last_place)), last_place);
}

tensor *add_tensor(kernel_case *t, ap_dtype dtype, int64_t count, double low, double high) {
  ck_assert_int_lt(t->num_buffers, MAX_CASE_BUFFERS);
  tensor *added = &t->buffers[t->num_buffers++];
  *added = (tensor){.dtype = dtype, .count = count};
  added->before = allocate(count, sizeof(double));
  added->expected = allocate(count, sizeof(double));
  for (int64_t i = 0; i < count; i++) {
    int64_t key[] = {t->num_buffers, i};
    double unit = (double)(ap_hash(key, sizeof key) >> 11) * 0x1p-53;
    added->before[i] = added->expected[i] = round_to(dtype, low + (high - low) * unit);
  }
  return added;
}

/* A bf16 is the upper half of a float, which comes last in memory. */
static void encode(ap_dtype dtype, double value, char *place) {
  int64_t size = ap_dtype_bytes(dtype);
  if (ap_dtype_is_float(dtype)) {
    float single = (float)value;
    memcpy(place, (char *)&single + sizeof single - size, (size_t)size);
  } else {
    int64_t integer = (int64_t)value;
    memcpy(place, &integer, (size_t)size);
  }
}

static double decode(ap_dtype dtype, const char *place) {
  int64_t size = ap_dtype_bytes(dtype), integer = 0;
  float single = 0;
  if (ap_dtype_is_float(dtype)) {
    memcpy((char *)&single + sizeof single - size, place, (size_t)size);
    return single;
  }
  memcpy(&integer, place, (size_t)size);
  return (double)integer;
}

/* The scratch space counts as the buffer after the last. */
static int64_t bytes_of(const kernel_case *t, int buffer) {
  if (buffer == t->num_buffers)
    return t->launches.scratch_bytes;
  return t->buffers[buffer].count * ap_dtype_bytes(t->buffers[buffer].dtype);
}

/* Guard bytes follow each buffer. */
static int64_t offset_of(const kernel_case *t, int buffer) {
  int64_t offset = AP_BUFFER_ALIGNMENT; /* after the image of the control block */
  if (buffer < t->num_buffers && t->buffers[buffer].is_alias)
    return offset;
  for (int i = 0; i < buffer; i++)
    offset += ap_round_up(bytes_of(t, i) + 1, AP_BUFFER_ALIGNMENT);
  return offset;
}

static int64_t arena_bytes(const kernel_case *t) { return offset_of(t, t->num_buffers + 1); }

static void check_tensor(const kernel_case *t, int buffer, const char *bytes) {
  const tensor *x = &t->buffers[buffer];
  for (int64_t i = 0; i < x->count; i++) {
    double got = decode(x->dtype, bytes + i * ap_dtype_bytes(x->dtype)), want = x->expected[i];
    bool is_near = isfinite(want) ? fabs(got - want) <= x->relative * fabs(want) + x->absolute
                                  : got == want || (isnan(got) && isnan(want));
    if (!is_near)
      ck_abort_msg("%s: buffer %d[%" PRId64 "] is %.9g, not %.9g", t->name, buffer, i, got, want);
  }
}

static void check_image(const kernel_case *t, const char *image) {
  bool is_overwritten = false;
  for (int i = 1; i < t->num_buffers; i++)
    is_overwritten |= t->buffers[i].is_alias;
  for (int i = is_overwritten; i < t->num_buffers; i++)
    check_tensor(t, i, image + offset_of(t, i));
  for (int i = 0; i <= t->num_buffers; i++)
    ck_assert_msg(image[offset_of(t, i) + bytes_of(t, i)] == (char)GUARD_BYTE,
                  "%s: wrote beyond buffer %d", t->name, i);
  const ap_control *got = (const ap_control *)image, *want = &t->expected_control;
  ck_assert_int_eq(got->faulted, want->faulted);
  ck_assert_int_eq(got->fault_value, want->fault_value);
  ck_assert_int_eq(got->fault_bound, want->fault_bound);
}

/* Returns a hash of the buffers after the run. */
static uint64_t run_case(const kernel_case *t, ap_device *device, const ap_module *module,
                         char *memory, int64_t first_kernel, int workers) {
  ap_error err;
  int64_t size = arena_bytes(t);
  char *image = allocate(size, 1);
  memset(image, GUARD_BYTE, (size_t)size);
  memcpy(image, &t->control, sizeof t->control);
  void *buffers[MAX_CASE_BUFFERS + 1];
  for (int b = 0; b <= t->num_buffers; b++)
    buffers[b] = memory + offset_of(t, b);
  for (int b = 0; b < t->num_buffers; b++) {
    const tensor *x = &t->buffers[b];
    char *bytes = image + offset_of(t, b);
    for (int64_t i = 0; i < x->count && !x->is_alias; i++)
      encode(x->dtype, x->before[i], bytes + i * ap_dtype_bytes(x->dtype));
  }
  int64_t cuts[2 * MAX_CASE_CUTS + 1];
  memcpy(cuts, t->cuts, sizeof t->cuts);
  cuts[AP_COUNT(cuts) - 1] = workers;

  ASSERT_OK(device->table->write(device, memory, image, size, &err));
  ASSERT_OK(device->table->write(device, device->control, image, sizeof t->control, &err));
  for (int i = 0; i < t->launches.count; i++)
    ASSERT_OK(device->table->launch(device, AP_STREAM_COMPUTE, module, first_kernel + i,
                                    t->num_buffers + (t->launches.scratch_bytes > 0), buffers,
                                    t->num_cuts, cuts, &err));
  for (bool drained = false; !drained; sched_yield())
    ASSERT_OK(device->table->poll(device, &err, &drained));
  ASSERT_OK(device->table->read(device, image, memory, size, &err));
  ASSERT_OK(device->table->read(device, image, device->control, sizeof t->control, &err));
  check_image(t, image);
  return ap_hash(image, (size_t)offset_of(t, t->num_buffers));
}

/* So that the machine's cores do not decide how many workers there are, one plays them all, as many
 * as the number after the cuts says. Each finds a dirty workspace, and faults if it overruns it. */
static ap_kernel with_played_workers(ap_kernel kernel, int64_t number) {
  const char *name = strstr(kernel.source, "AP_KERNEL");
  ck_assert_ptr_nonnull(name);
  kernel.source = ap_arena_printf(
      &test_arena,
      "%.*s played%" PRId64 "%s"
      "void AP_KERNEL(void *const *buffers, const ap_i64 *cuts, ap_control *control,\n"
      "               void *workspace, ap_i64 worker, ap_i64 workers) {\n"
      "  ap_i64 played = cuts[%d], guard = %" PRId64 ";\n"
      "  for (ap_i64 each = played - 1; worker == 0 && each >= 0; each--) {\n"
      "    for (ap_i64 i = 0; i <= guard; i++) ((ap_i1 *)workspace)[i] = 0xfe;\n"
      "    played%" PRId64 "(buffers, cuts, control, workspace, each, played);\n"
      "    control->faulted += ((ap_i1 *)workspace)[guard] != 0xfe;\n"
      "  }\n"
      "}\n",
      (int)(name - kernel.source), kernel.source, number, name + strlen("AP_KERNEL"),
      2 * MAX_CASE_CUTS, kernel.worker_bytes, number);
  ck_assert_ptr_nonnull(kernel.source);
  kernel.worker_bytes += 64;
  return kernel;
}

/* Every kernel claims much work, so that each is optimized. */
static ap_plan make_plan(ap_plan_program *program) {
  ap_plan plan = {.target = tested_target(), .world_size = 1};
  plan.prelude = tested_renderer()->prelude(&test_arena);
  ck_assert_ptr_nonnull(plan.prelude);
  plan.kernels = allocate(cases.count * AP_MAX_LAUNCHES, sizeof(ap_kernel));
  for (int64_t i = 0; i < cases.count; i++) {
    const kernel_case *t = cases.items[i];
    program->arena_bytes = ap_max(program->arena_bytes, arena_bytes(t));
    for (int k = 0; k < t->launches.count; k++) {
      ap_kernel kernel = t->launches.kernels[k];
      kernel.work = INT64_C(1) << 30;
      if (plan.target == AP_TARGET_CPU)
        kernel = with_played_workers(kernel, plan.num_kernels);
      plan.kernels[plan.num_kernels++] = kernel;
    }
  }
  return plan;
}

void run_cases(void) {
  ap_error err;
  ap_plan_program program = {0};
  ap_plan plan = make_plan(&program);
  ap_backend *backend;
  ap_device *device;
  ap_binary *binary;
  ap_module *module;
  char *memory;
  ASSERT_OK((plan.target == AP_TARGET_CPU ? ap_cpu_backend_open : ap_cuda_backend_open)(1, &err,
                                                                                        &backend));
  ASSERT_OK(backend->table->build(backend, &plan, &err, &binary));
  ASSERT_OK(backend->table->open_device(backend, 0, &err, &device));
  ASSERT_OK(device->table->load(device, binary, 0, &err, &module));
  ASSERT_OK(device->table->allocate(device, program.arena_bytes, &err, &memory));
  for (int64_t i = 0, kernel = 0; i < cases.count; i++) {
    const kernel_case *t = cases.items[i];
    uint64_t alone = run_case(t, device, module, memory, kernel, 1);
    uint64_t shared = run_case(t, device, module, memory, kernel, 3);
    ck_assert_msg(alone == shared, "%s: two runs differ", t->name);
    kernel += t->launches.count;
  }
  device->table->unload(device, module);
  device->table->deallocate(device, memory, program.arena_bytes);
  device->table->close(device);
  backend->table->discard(backend, binary);
  backend->table->close(backend);
}
