/* The CUDA back end on the stand-ins: what it refuses, its images and its copies. */
#include <stdlib.h>

#include "runtime/cuda/copy_kernel.h"
#include "runtime/device/kernel_cache.h"
#include "runtime/host/elements.h"
#include "tests/gpu/rig.h"

static ap_kernel write_seven = {KERNEL("int", "x[0] = 7;"), .blocks = 1, .threads = 1};
static ap_error err;

START_TEST(too_few_gpus_are_refused) {
  rig bench = {0};
  setenv("FAKE_GPU_COUNT", "2", 1);
  ASSERT_REFUSED(rig_open(&bench, 4, &err), "found 2 GPUs, and this machine needs 4");
  setenv("CUDA_VISIBLE_DEVICES", "1", 1);
  ASSERT_REFUSED(rig_open(&bench, 2, &err), "found 1 GPU under CUDA_VISIBLE_DEVICES=1, and");
  setenv("FAKE_GPU_COUNT", "0", 1);
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "found 0 GPUs");
  ck_assert_int_eq(rig_open(&bench, 1, &err), AP_UNAVAILABLE);
}

START_TEST(an_old_driver_is_refused) {
  rig bench = {0};
  setenv("FAKE_GPU_DRIVER_VERSION", "11040", 1);
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "driver for CUDA 11.4; this build needs CUDA 1");
}

START_TEST(too_little_memory_is_refused) {
  setenv("FAKE_GPU_MEMORY_MIB", "100", 1);
  rig bench = {0};
  ap_device *device = rig_start(&bench);
  static const char words[] = "needs 200.0 MiB of GPU memory, and found 96.0 MiB free of 100.0 MiB";
  char *memory;
  ASSERT_OK(device->table->check_room(device, 90 << 20, &err));
  ASSERT_REFUSED(device->table->check_room(device, 200 << 20, &err), words);
  ASSERT_REFUSED(device->table->allocate(device, 200 << 20, &err, &memory), words);
  rig_stop(&bench, device);
}

START_TEST(wrong_kernels_are_refused) {
  ap_kernel kernel = {KERNEL("int", "x[0] = undeclared_name;"), .blocks = 1, .threads = 1};
  rig bench = {.plan = {.num_kernels = 1, .kernels = &kernel}};
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "undeclared_name");
  kernel.blocks = (INT64_C(1) << 32) + 1;
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "which no GPU can launch");
}

START_TEST(wrong_architectures_are_refused) {
  ap_plan plan = {.target = AP_TARGET_CPU};
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_80", &err), "needs --target cuda");
  plan.target = AP_TARGET_CUDA;
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, " , ", &err), "needs a list");
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_80,compute_90", &err), "'compute_90' is not");
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_80,sm_12", &err), "for sm_12; it knows sm_75");
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_90b", &err), "'sm_90b' is not");
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_80a", &err), "the suffix a starts at sm_90a");
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_90f", &err), "the suffix f starts at sm_100f");
  ck_assert_int_eq(plan.num_images, 0);
  ap_arena_release(&plan.arena);
}

static int run_first_kernel(rig *bench) {
  ap_device *device = rig_start(bench);
  int value;
  ASSERT_OK(rig_launch(device, AP_STREAM_COMPUTE, 0, 0, &err));
  rig_read(device, 0, &value, sizeof value);
  rig_stop(bench, device);
  return value;
}

/* The source changes after the images are built, so the answer tells which was used. */
START_TEST(an_embedded_image_is_used_where_it_fits) {
  rig bench = {.plan = {.target = AP_TARGET_CUDA, .num_kernels = 1, .kernels = &write_seven}};
  ASSERT_OK(ap_cuda_embed_images(&bench.plan, "sm_86, sm_90,sm_86", &err));
  ck_assert_int_eq(bench.plan.num_images, 2);
  write_seven.source = KERNEL("int", "x[0] = 8;");
  const char *capabilities[] = {"80", "86", "89", "90", "100"};
  const int expected[] = {8, 7, 7, 7, 8};
  for (int i = 0; i < AP_COUNT(expected); i++) {
    setenv("FAKE_GPU_CAPABILITY", capabilities[i], 1);
    ck_assert_int_eq(run_first_kernel(&bench), expected[i]);
  }
  ap_arena_release(&bench.plan.arena);
}

START_TEST(a_suffix_narrows_where_an_image_fits) {
  static const struct {
    const char *archs, *capability;
    int expected;
  } cases[] = {{"sm_90a", "90", 7},   {"sm_90a", "100", 8},  {"sm_100a", "103", 8},
               {"sm_100f", "103", 7}, {"sm_103f", "100", 8}, {"sm_100a,sm_100", "103", 7}};
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ap_kernel kernel = {KERNEL("int", "x[0] = 7;"), .blocks = 1, .threads = 1};
    rig bench = {.plan = {.target = AP_TARGET_CUDA, .num_kernels = 1, .kernels = &kernel}};
    ASSERT_OK(ap_cuda_embed_images(&bench.plan, cases[i].archs, &err));
    kernel.source = KERNEL("int", "x[0] = 8;");
    setenv("FAKE_GPU_CAPABILITY", cases[i].capability, 1);
    ck_assert_int_eq(run_first_kernel(&bench), cases[i].expected);
    ap_arena_release(&bench.plan.arena);
  }
}

/* Without a PATH the stand-in finds no compiler. */
START_TEST(built_kernels_come_from_the_cache) {
  char folder[] = "/tmp/autopar-test-XXXXXX";
  ck_assert(mkdtemp(folder));
  setenv("AUTOPAR_CACHE_DIR", folder, 1);
  rig bench = {.plan = {.num_kernels = 1, .kernels = &write_seven}};
  ck_assert_int_eq(run_first_kernel(&bench), 7);
  setenv("PATH", folder, 1);
  ck_assert_int_eq(run_first_kernel(&bench), 7);
  setenv("FAKE_GPU_CAPABILITY", "90", 1);
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "could not build");
  ap_kernel_cache_remove_workspace(folder);
}

START_TEST(a_real_cubin_is_not_run_by_the_stand_in) {
  static const char elf[64] = "\177ELF";
  ap_image image = {"sm_80", elf, sizeof elf};
  rig bench = {.plan = {.num_images = 1, .images = &image}};
  ASSERT_OK(rig_open(&bench, 1, &err));
  ap_device *device;
  ap_module *module;
  ASSERT_OK(bench.backend->table->open_device(bench.backend, 0, &err, &device));
  ASSERT_REFUSED(device->table->load(device, bench.binary, 0, &err, &module),
                 "loading the kernels built for sm_80");
  device->table->close(device);
  bench.backend->table->discard(bench.backend, bench.binary);
  bench.backend->table->close(bench.backend);
}

START_TEST(copies_use_the_widest_aligned_units) {
  _Alignas(16) static char memory[32];
  ap_copy copy = {.dtype = AP_BF16,
                  .rank = 3,
                  .extents = {INT64_C(1) << 33, 1, 24},
                  .source_strides = {24, 7, 1},
                  .target_strides = {24, 5, 1},
                  .source = memory,
                  .target = memory + 16};
  ap_copy_units units = ap_copy_units_of(&copy);
  ck_assert(units.rank == 1 && units.width == 16 && units.count == INT64_C(3) << 33);
  copy.target_strides[0] = 28;
  units = ap_copy_units_of(&copy);
  ck_assert(units.rank == 2 && units.width == 8 && units.count == INT64_C(6) << 33);
  copy.source = memory + 2;
  ck_assert_int_eq(ap_copy_units_of(&copy).width, 2);
}

static int64_t draw(int64_t bound) {
  static uint64_t counter;
  counter++;
  return (int64_t)(ap_hash(&counter, sizeof counter) % (uint64_t)bound);
}

static void fill(ap_dtype dtype, void *data, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    if (dtype == AP_I1)
      ((uint8_t *)data)[i] = (uint8_t)draw(2);
    else if (dtype == AP_I64)
      ((int64_t *)data)[i] = draw(INT64_C(1) << 40) - (INT64_C(1) << 39);
    else
      ap_element_set(dtype, data, i,
                     draw(16) ? (double)(draw(2000) - 1000) / 7 : __builtin_nan(""));
  }
}

START_TEST(copies_agree_with_the_host) {
  enum { ELEMENTS = 4096 };
  static int64_t source[ELEMENTS], target[ELEMENTS], result[ELEMENTS];
  rig bench = {0};
  ap_device *device = rig_start(&bench);
  int64_t widths = 0;
  for (int trial = 0; trial < 400; trial++) {
    ap_copy copy = {.dtype = (ap_dtype)draw(4), .reduces = draw(4) > 0, .rank = (int)draw(4)};
    copy.reduction = (ap_reduction)draw(3);
    int64_t unit = INT64_C(1) << draw(5), source_step = 1, target_step = 1;
    for (int d = copy.rank - 1; d >= 0; d--, unit = 1) {
      copy.extents[d] = (1 + draw(4)) * unit;
      copy.source_strides[d] = source_step;
      copy.target_strides[d] = target_step;
      source_step *= copy.extents[d] + draw(2) * unit;
      target_step *= copy.extents[d] + draw(2) * unit;
    }
    int64_t skipped = draw(2) * draw(9) * ap_dtype_bytes(copy.dtype);
    fill(copy.dtype, source, ELEMENTS);
    fill(copy.dtype, target, ELEMENTS);
    rig_write(device, 0, source, sizeof source);
    rig_write(device, 1, target, sizeof target);
    copy.source = rig_slot(device, 0);
    copy.target = rig_slot(device, 1) + skipped;
    widths |= ap_copy_units_of(&copy).width;
    ASSERT_OK(device->table->copy(device, AP_STREAM_COMPUTE, &copy, &err));
    rig_read(device, 1, result, sizeof result);
    copy.source = source;
    copy.target = (char *)target + skipped;
    ap_host_copy(&copy);
    ck_assert_msg(memcmp(result, target, sizeof result) == 0, "trial %d differs", trial);
  }
  ck_assert_int_eq(widths, 31);
  rig_stop(&bench, device);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("cuda back end");
  TCase *tests = rig_case(suite);
  tcase_add_test(tests, too_few_gpus_are_refused);
  tcase_add_test(tests, an_old_driver_is_refused);
  tcase_add_test(tests, too_little_memory_is_refused);
  tcase_add_test(tests, wrong_kernels_are_refused);
  tcase_add_test(tests, wrong_architectures_are_refused);
  tcase_add_test(tests, an_embedded_image_is_used_where_it_fits);
  tcase_add_test(tests, a_suffix_narrows_where_an_image_fits);
  tcase_add_test(tests, built_kernels_come_from_the_cache);
  tcase_add_test(tests, a_real_cubin_is_not_run_by_the_stand_in);
  tcase_add_test(tests, copies_use_the_widest_aligned_units);
  tcase_add_test(tests, copies_agree_with_the_host);
  return suite;
}
