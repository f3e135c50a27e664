/* What the real cuBLASLt can show without a GPU. */
#include "runtime/cuda/calls/cublas.h"
#include "tests/unit/unit.h"

/* It checks the name, the size and the value of each attribute. Only the heuristics need a GPU. */
START_TEST(it_has_every_function_and_takes_our_descriptors) {
  ap_error err;
  ap_cuda_blas blas = {.workspace_bytes = 1 << 20};
  ASSERT_OK(ap_cublas_load(&err, &blas.cublas));
  ap_gemm gemm = {.dtype = AP_BF16, .result_dtype = AP_F32, .transpose_a = true, .bias = &blas};
  gemm.m = gemm.n = gemm.k = gemm.batch = 8;
  gemm.a_row_stride = gemm.b_row_stride = gemm.result_row_stride = 8;
  gemm.result_batch_stride = 64;
  ap_algorithm algorithm = {0};
  ASSERT_REFUSED(ap_algorithm_choose(&blas, &gemm, false, &algorithm, &err),
                 "cublasLtMatmulAlgoGetHeuristic failed");
  ap_algorithm_release(&blas, &algorithm);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("real_cublas");
  TCase *tests = tcase_create("real_cublas");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, it_has_every_function_and_takes_our_descriptors);
  suite_add_tcase(suite, tests);
  return suite;
}
