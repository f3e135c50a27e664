/* What NVIDIA's real libraries can show without a GPU. */
#include <dlfcn.h>
#include <elf.h>

#include "runtime/cuda/copy_kernel.h"
#include "tests/gpu/rig.h"

static ap_error err;

START_TEST(nvrtc_builds_cubins_without_a_driver) {
  ap_kernel kernel = {KERNEL("int", "x[0] = SEVEN;"), .blocks = 1, .threads = 1};
  ap_plan plan = {
      .target = AP_TARGET_CUDA, .prelude = "#define SEVEN 7", .num_kernels = 1, .kernels = &kernel};
  ASSERT_OK(ap_cuda_embed_images(&plan, "sm_80,sm_90", &err));
  ck_assert_int_eq(plan.num_images, 2);
  for (int i = 0; i < 2; i++) {
    const ap_image *image = &plan.images[i];
    ck_assert_str_eq(image->arch, i ? "sm_90" : "sm_80");
    ck_assert_mem_eq(image->bytes, ELFMAG, SELFMAG);
    ck_assert_int_eq(((const Elf64_Ehdr *)image->bytes)->e_machine, EM_CUDA);
    const char *names[] = {"ap_kernel_0", AP_COPY_KERNEL_NAME};
    for (int j = 0; j < AP_COUNT(names); j++)
      ck_assert(memmem(image->bytes, (size_t)image->size, names[j], strlen(names[j])));
  }
  plan.prelude = "";
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_90", &err), "\"SEVEN\" is undefined");
  ap_arena_release(&plan.arena);
}

START_TEST(nccl_has_every_listed_function) {
  ap_nccl nccl;
  ASSERT_OK(ap_nccl_load(&err, &nccl));
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 3)
  _Static_assert(
      __builtin_types_compatible_p(__typeof__(*nccl.ncclAlltoAll), __typeof__(ncclAlltoAll)),
      "the one function that is typed by hand");
#endif
}

START_TEST(a_missing_driver_is_refused) {
  rig bench = {0};
  ASSERT_REFUSED(rig_open(&bench, 1, &err), "found no NVIDIA driver (libcuda.so.1");
  ck_assert_int_eq(rig_open(&bench, 1, &err), AP_UNAVAILABLE);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("toolkit");
  TCase *tests = rig_case(suite);
  tcase_add_test(tests, nvrtc_builds_cubins_without_a_driver);
  tcase_add_test(tests, nccl_has_every_listed_function);
  if (!dlopen("libcuda.so.1", RTLD_LAZY))
    tcase_add_test(tests, a_missing_driver_is_refused);
  return suite;
}
