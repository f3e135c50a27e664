/* Products through cuBLASLt against sums in double, and what its stand-in refuses. */
#include <math.h>
#include <stdlib.h>

#include "runtime/cuda/calls/cublas.h"
#include "runtime/host/elements.h"
#include "tests/gpu/calls/caller.h"

enum { NUM_LETTERS = 6, LONG = 70001 };
static const char letters[] = "bhsmkn";

static ap_error err;
static caller gpu;

typedef struct product {
  const char *tensors[4]; /* the letters of a, b, any bias and the result */
  int64_t sizes[NUM_LETTERS];
} product;

static int index_of(char letter) { return (int)(strchr(letters, letter) - letters); }

static ap_library_call call_of(const product *p, ap_dtype operands, ap_dtype result) {
  ap_library_call call = {.num_tensors = p->tensors[3] ? 4 : 3};
  call.num_read = call.num_tensors - 1;
  call.numbers[AP_MATMUL_ACCUMULATES] = true;
  for (int i = 0; i < call.num_tensors; i++) {
    ap_strided *tensor = &call.tensors[i];
    *tensor = (ap_strided){.dtype = i < 2 ? operands : result, .rank = (int)strlen(p->tensors[i])};
    int64_t stride = 1;
    for (int dim = tensor->rank - 1; dim >= 0; stride *= tensor->dims[dim--].extent) {
      int64_t size = p->sizes[index_of(tensor->letters[dim] = p->tensors[i][dim])];
      tensor->dims[dim] = (ap_strided_dim){size, stride, 0, size};
    }
  }
  return call;
}

/* The element of `tensor` for combination `number` of all the letters. */
static int64_t place_of(const product *p, const ap_strided *tensor, int64_t number) {
  int64_t place = 0;
  for (int i = 0; i < NUM_LETTERS; number /= p->sizes[i++])
    place += number % p->sizes[i] * ap_dim_named(tensor, letters[i]).stride;
  return place;
}

static double *multiply_naively(const product *p, const ap_library_call *call,
                                double *const *values) {
  const ap_strided *result = &call->tensors[call->num_read];
  double *sums = caller_values(&gpu, result);
  int64_t count = 1;
  for (int i = 0; i < NUM_LETTERS; i++)
    count *= p->sizes[i];
  for (int64_t i = 0; call->num_read > 2 && i < count; i++)
    sums[place_of(p, result, i)] = values[2][place_of(p, &call->tensors[2], i)];
  for (int64_t i = 0; i < count; i++)
    sums[place_of(p, result, i)] +=
        values[0][place_of(p, &call->tensors[0], i)] * values[1][place_of(p, &call->tensors[1], i)];
  return sums;
}

/* The elements are -1, 0 and 1, so every sum is exact. The result starts as NaN. */
static void check_product(const product *p, ap_dtype operands, ap_dtype result) {
  caller_open(&gpu);
  ap_library_call call = call_of(p, operands, result);
  double *values[4] = {0};
  void *data[5] = {0};
  uint64_t state = 1;
  for (int i = 0; i < call.num_tensors; i++) {
    values[i] = i < call.num_read ? caller_values(&gpu, &call.tensors[i]) : NULL;
    for (int64_t at = 0; values[i] && at < ap_strided_elements(&call.tensors[i]); at++)
      values[i][at] = round(caller_random(&state));
    data[i] = caller_upload(&gpu, &call.tensors[i], values[i]);
  }
  const double *wanted = multiply_naively(p, &call, values);
  const ap_strided *written = &call.tensors[call.num_read];
  prepared_call prepared;
  ASSERT_OK(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared));
  for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
    ASSERT_OK(caller_run(&gpu, prepared, data, micro_batch, &err));
    const double *found = caller_download(&gpu, written, data[call.num_read]);
    int64_t wrong = 0;
    for (int64_t i = 0; i < ap_strided_elements(written); i++)
      wrong += found[i] != (micro_batch + 1) * wanted[i];
    ck_assert_msg(wrong == 0, "%s,%s: %d are wrong", p->tensors[0], p->tensors[1], (int)wrong);
  }
  caller_close(&gpu);
}

static void check_all_types(const product *p) {
  check_product(p, AP_F32, AP_F32);
  check_product(p, AP_BF16, AP_BF16);
  check_product(p, AP_BF16, AP_F32);
}

/* Odd sizes, so that the gemms of a loop start at addresses of every alignment. */
static const product forms[] = {
    {{"mk", "kn", "mn"}, {1, 1, 1, 3, 5, 7}},
    {{"km", "nk", "nm"}, {1, 1, 1, 3, 5, 7}},
    {{"bsn", "bsk", "nk"}, {2, 1, 3, 1, 5, 7}},
    {{"bhmk", "hkn", "bhmn"}, {5, 9, 1, 3, 5, 7}},
    {{"bmk", "bkn", "mn"}, {3, 1, 1, 3, 5, 7}},
    {{"mk", "kn", "mn"}, {1, 1, 1, 1, 1, 1}},
    {{"bsk", "nk", "n", "bsn"}, {2, 1, 3, 1, 5, 7}},
    {{"bhmk", "hkn", "n", "bhmn"}, {2, 3, 1, 3, 5, 7}},
    {{"bmk", "bkn", "n", "mn"}, {3, 1, 1, 3, 5, 7}},
    {{"hmk", "hkn", "hn", "hmn"}, {1, 3, 1, 3, 5, 7}},
};
enum { FIRST_WITH_BIAS = 6 };

START_TEST(each_form_is_right_and_accumulates) { check_all_types(&forms[_i]); }

START_TEST(a_bias_without_an_epilogue_is_copied_first) {
  setenv("FAKE_CUBLAS_LACKS_BIAS", "1", 1);
  check_all_types(&forms[_i]);
}

static const product long_forms[] = {
    {{"mk", "kn", "n", "mn"}, {1, 1, 1, LONG, 2, 3}}, {{"km", "nk", "mn"}, {1, 1, 1, LONG, 2, 3}},
    {{"mk", "kn", "n", "mn"}, {1, 1, 1, 2, 3, LONG}}, {{"mk", "nk", "mn"}, {1, 1, 1, 2, 3, LONG}},
    {{"mk", "kn", "n", "mn"}, {1, 1, 1, 2, LONG, 3}}, {{"km", "nk", "mn"}, {1, 1, 1, 2, LONG, 3}},
    {{"bmk", "bkn", "bmn"}, {LONG, 1, 1, 2, 2, 2}},
};

START_TEST(a_dim_that_is_too_long_for_any_algorithm_is_halved) {
  setenv("FAKE_CUBLAS_LONGEST", "65535", 1);
  check_product(&long_forms[_i], AP_BF16, AP_F32);
}

START_TEST(dims_beyond_32_bits_are_accepted) {
  caller_open(&gpu);
  for (const char *letter = "bmkn"; *letter; letter++) {
    product p = {{"bmk", "bkn", "bmn"}, {2, 1, 1, 2, 2, 2}};
    p.sizes[index_of(*letter)] = (INT64_C(1) << 32) + 5;
    ap_library_call call = call_of(&p, AP_BF16, AP_F32);
    prepared_call prepared;
    ASSERT_OK(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared));
  }
  caller_close(&gpu);
}

/* The allocation is the driver's own, whose pages cost nothing until they are touched. */
START_TEST(rows_that_are_beyond_32_bits_apart_are_right) {
  const int64_t stride = (INT64_C(1) << 31) + 8;
  const uint16_t rows[2][2] = {{ap_float_to_bf16(1), ap_float_to_bf16(2)},
                               {ap_float_to_bf16(3), ap_float_to_bf16(4)}};
  caller_open(&gpu);
  const ap_driver *driver = ((ap_cuda_device *)gpu.device)->driver;
  CUdeviceptr far;
  ASSERT_OK(AP_DRIVER_CALL(driver, &err, cuMemAlloc, &far, 2 * (size_t)stride + sizeof rows[0]));
  char *a = (char *)(uintptr_t)far; /* NOLINT(performance-no-int-to-ptr) */
  for (int i = 0; i < 2; i++)
    ASSERT_OK(gpu.device->table->write(gpu.device, a + 2 * stride * i, rows[i], 4, &err));
  ap_library_call call =
      call_of(&(product){{"mk", "kn", "mn"}, {1, 1, 1, 2, 2, 2}}, AP_BF16, AP_F32);
  call.tensors[0].dims[0].stride = call.tensors[1].dims[0].stride = stride;
  void *data[] = {a, a, caller_upload(&gpu, &call.tensors[2], NULL), NULL};
  prepared_call prepared;
  ASSERT_OK(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared));
  ASSERT_OK(caller_run(&gpu, prepared, data, 0, &err));
  const double *found = caller_download(&gpu, &call.tensors[2], data[2]);
  ck_assert(found[0] == 7 && found[1] == 10 && found[2] == 15 && found[3] == 22);
  driver->cuMemFree(far);
  caller_close(&gpu);
}

START_TEST(tf32_is_used_only_on_request) {
  const double fine = 1 + 0x1p-20, one = 1;
  caller_open(&gpu);
  ap_library_call call =
      call_of(&(product){{"mk", "kn", "mn"}, {1, 1, 1, 1, 1, 1}}, AP_F32, AP_F32);
  call.switches.tf32 = _i;
  void *data[] = {caller_upload(&gpu, call.tensors, &fine), caller_upload(&gpu, call.tensors, &one),
                  caller_upload(&gpu, call.tensors, NULL), NULL};
  prepared_call prepared;
  ASSERT_OK(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared));
  ASSERT_OK(caller_run(&gpu, prepared, data, 0, &err));
  ck_assert_double_eq(*caller_download(&gpu, call.tensors, data[2]), _i ? one : fine);
  caller_close(&gpu);
}

START_TEST(no_algorithm_is_a_clear_error) {
  setenv("FAKE_CUBLAS_LONGEST", "2", 1);
  caller_open(&gpu);
  ap_library_call call = call_of(&forms[FIRST_WITH_BIAS], AP_BF16, AP_BF16);
  prepared_call prepared;
  ASSERT_REFUSED(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared),
                 "no algorithm for a bf16 product of 6x5 by 5x7");
  caller_close(&gpu);
}

START_TEST(the_stand_in_refuses_what_breaks_a_promise) {
  caller_open(&gpu);
  ap_library_call call = call_of(&forms[0], AP_F32, AP_F32);
  prepared_call prepared;
  ASSERT_OK(caller_prepare(&gpu, AP_MATMUL, &call, &err, &prepared));
  const ap_cuda_device *device = (ap_cuda_device *)gpu.device;
  const ap_cuda_blas *blas = device->handles.blas;
  char *memory = caller_allocate(&gpu, 1024);
  ap_gemm good = {.m = 2, .n = 3, .k = 4, .batch = 1, .a = memory, .b = memory, .bias = memory};
  good.result = memory + 512;
  good.a_row_stride = 4;
  good.b_row_stride = good.result_row_stride = 3;
  ap_gemm bad[] = {good, good, good, good, good, good, good, good};
  bad[0].a_row_stride--;
  bad[1].b_row_stride--;
  bad[2].result_row_stride--;
  bad[3].a = bad[4].b = bad[5].bias = memory + 4;
  bad[6].result = memory + 516;
  bad[7].result = memory + 1024;
  ap_algorithm algorithm = {0};
  for (int i = 0; i < 3; i++, ap_algorithm_release(blas, &algorithm))
    ASSERT_REFUSED(ap_algorithm_choose(blas, &bad[i], false, &algorithm, &err), "invalid value");
  ASSERT_OK(ap_algorithm_choose(blas, &good, false, &algorithm, &err));
  CUstream stream = device->streams[AP_STREAM_COMPUTE].handle;
#define RUN(gemm, workspace) ap_algorithm_run(blas, &algorithm, gemm, workspace, stream, &err)
  ASSERT_OK(RUN(&good, blas->workspaces));
  ASSERT_REFUSED(RUN(&good, memory), "invalid value");
  for (int i = 3; i < AP_COUNT(bad); i++)
    ASSERT_REFUSED(RUN(&bad[i], blas->workspaces), "invalid value");

  const ap_cublas *cublas = &blas->cublas;
  cublasLtMatmulPreference_t any_reduction;
  int count;
  ASSERT_OK(AP_CUBLAS_CALL(cublas, &err, cublasLtMatmulPreferenceCreate, &any_reduction));
  ASSERT_REFUSED(AP_CUBLAS_CALL(cublas, &err, cublasLtMatmulAlgoGetHeuristic, blas->handle,
                                algorithm.operation, algorithm.b, algorithm.a, algorithm.result,
                                algorithm.result, any_reduction, 1, &algorithm.choice, &count),
                 "invalid value");
  cublas->cublasLtMatmulPreferenceDestroy(any_reduction);
  ap_algorithm_release(blas, &algorithm);
  caller_close(&gpu);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("products");
  TCase *tests = caller_case(suite);
  tcase_add_loop_test(tests, each_form_is_right_and_accumulates, 0, AP_COUNT(forms));
  tcase_add_loop_test(tests, a_dim_that_is_too_long_for_any_algorithm_is_halved, 0,
                      AP_COUNT(long_forms));
  tcase_add_test(tests, dims_beyond_32_bits_are_accepted);
  tcase_add_test(tests, rows_that_are_beyond_32_bits_apart_are_right);
  /* A GPU need not use TF32 when it may. */
  tcase_add_loop_test(tests, tf32_is_used_only_on_request, 0, is_on_stand_ins() ? 2 : 1);
  if (is_on_stand_ins()) {
    tcase_add_loop_test(tests, a_bias_without_an_epilogue_is_copied_first, FIRST_WITH_BIAS,
                        AP_COUNT(forms));
    tcase_add_test(tests, no_algorithm_is_a_clear_error);
    tcase_add_test(tests, the_stand_in_refuses_what_breaks_a_promise);
  }
  return suite;
}
