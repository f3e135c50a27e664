/* A build without the CUDA toolkit says so at every entry point. */
#include "runtime/transport/transport.h"
#include "tests/unit/unit.h"

START_TEST(the_cuda_target_is_refused) {
  ap_error err;
  ap_plan plan = {.target = AP_TARGET_CUDA};
  ap_backend *backend;
  ap_fabric *fabric;
  ck_assert_int_eq(ap_cuda_backend_open(1, &err, &backend), AP_UNAVAILABLE);
  ASSERT_REFUSED(ap_cuda_embed_images(&plan, "sm_90", &err), "without the CUDA back end");
  ASSERT_REFUSED(ap_nccl_fabric_open(&(ap_fabric_config){0}, &err, &fabric), "-Dcuda=enabled");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("no toolkit");
  TCase *tests = tcase_create("refusals");
  tcase_add_test(tests, the_cuda_target_is_refused);
  suite_add_tcase(suite, tests);
  return suite;
}
