/* What every device must do. */
#include <stdlib.h>

#include "runtime/device/product.h"
#include "runtime/host/elements.h"
#include "tests/unit/runtime/rig.h"

static const double patience_seconds = 60;

static void check_memory(rig_rank *r) {
  ap_error err;
  bool drained = false;
  rig_expect(rig_read(r, rig_slot(r, 3), AP_F32, 5000), rig_doubles(5000), 5000);
  rig_fill(r, rig_slot(r, 0), AP_I1, 1000, 1);
  ASSERT_OK(
      r->device->table->zero(r->device, AP_STREAM_COMPUTE, (char *)rig_slot(r, 0) + 3, 500, &err));
  double *want = rig_doubles(1000);
  for (int64_t i = 0; i < 1000; i++)
    want[i] = i >= 3 && i < 503 ? 0 : rig_value(AP_I1, i, 1);
  rig_expect(rig_read(r, rig_slot(r, 0), AP_I1, 1000), want, 1000);
  ASSERT_OK(r->device->table->poll(r->device, &err, &drained));
  ck_assert(drained);
}

START_TEST(memory_starts_zeroed_and_keeps_what_is_written) {
  rig_run(1, patience_seconds, 0, check_memory);
}
END_TEST

static void check_copy(rig_rank *r, ap_copy copy, int64_t size) {
  ap_error err;
  int64_t item = ap_dtype_bytes(copy.dtype), count = 1;
  copy.source = (char *)rig_slot(r, 0) + item;
  copy.target = (char *)rig_slot(r, 1) + 3 * item;
  rig_fill(r, rig_slot(r, 0), copy.dtype, size, 1);
  rig_fill(r, rig_slot(r, 1), copy.dtype, size, 2);
  double *want = rig_read(r, rig_slot(r, 1), copy.dtype, size);
  for (int dim = 0; dim < copy.rank; dim++)
    count *= copy.extents[dim];
  for (int64_t i = 0; i < count; i++) {
    int64_t source = 1, target = 3, rest = i;
    for (int dim = 0; dim < copy.rank; rest /= copy.extents[dim++]) {
      source += rest % copy.extents[dim] * copy.source_strides[dim];
      target += rest % copy.extents[dim] * copy.target_strides[dim];
    }
    double value = rig_value(copy.dtype, source, 1);
    want[target] =
        copy.reduces ? rig_reduce(copy.dtype, copy.reduction, want[target], value) : value;
  }
  ASSERT_OK(r->device->table->copy(r->device, AP_STREAM_COMMUNICATION, &copy, &err));
  rig_expect(rig_read(r, rig_slot(r, 1), copy.dtype, size), want, size);
}

static void check_copies(rig_rank *r) {
  static const ap_copy boxes[] = {
      {.rank = 0},
      {.rank = 1, .extents = {1500}, .source_strides = {1}, .target_strides = {1}},
      {.rank = 2, .extents = {5, 7}, .source_strides = {1, 5}, .target_strides = {9, 1}},
      {.rank = 3,
       .extents = {2, 3, 8},
       .source_strides = {100, 16, 1},
       .target_strides = {8, 16, 1}},
  };
  for (int i = 0; i < AP_COUNT(boxes); i++)
    for (int mode = 0; mode <= AP_MIN + 1; mode++) {
      ap_copy copy = boxes[i];
      copy.dtype = (ap_dtype)r->variant;
      copy.reduces = mode > 0;
      copy.reduction = (ap_reduction)(mode > 0 ? mode - 1 : 0);
      if (!(copy.dtype == AP_I1 && copy.reduces && copy.reduction == AP_SUM))
        check_copy(r, copy, 1600);
    }
  check_copy(r,
             (ap_copy){.dtype = (ap_dtype)r->variant,
                       .rank = 2,
                       .extents = {301, 300},
                       .source_strides = {310, 1},
                       .target_strides = {300, 1}},
             100000);
}

START_TEST(copies_and_reduces_strided_boxes) { rig_run(1, patience_seconds, _i, check_copies); }
END_TEST

/* `letters` has the batch's first. Without a stride for that, the tensor lacks it. */
static ap_strided matrices(ap_dtype dtype, const char *letters, const ap_gemm *g,
                           int64_t batch_stride, int64_t row_stride) {
  const int64_t extents[] = {['b'] = g->batch, ['k'] = g->k, ['m'] = g->m, ['n'] = g->n};
  const int64_t strides[] = {batch_stride, row_stride, 1};
  ap_strided tensor = {.dtype = dtype};
  for (int dim = batch_stride == 0; dim < AP_COUNT(strides); dim++) {
    tensor.letters[tensor.rank] = letters[dim];
    tensor.dims[tensor.rank++] =
        (ap_strided_dim){.extent = extents[(int)letters[dim]], .stride = strides[dim]};
  }
  return tensor;
}

static void multiply(rig_rank *r, const ap_gemm *g) {
  ap_library_call call = {.num_tensors = 3,
                          .num_read = 2,
                          .tensors = {matrices(g->dtype, g->transpose_a ? "bkm" : "bmk", g,
                                               g->a_batch_stride, g->a_row_stride),
                                      matrices(g->dtype, g->transpose_b ? "bnk" : "bkn", g,
                                               g->b_batch_stride, g->b_row_stride),
                                      matrices(g->result_dtype, "bmn", g, g->result_batch_stride,
                                               g->result_row_stride)},
                          .numbers[AP_MATMUL_ACCUMULATES] = true};
  const ap_library *library = ap_find_library(r->device, AP_MATMUL);
  ap_error err;
  ap_arena arena = {0};
  void *prepared, *data[] = {(void *)g->a, (void *)g->b, g->result, NULL};
  ASSERT_OK(library->prepare(r->device, &call, &arena, &err, &prepared));
  ASSERT_OK(library->run(r->device, AP_STREAM_COMPUTE, prepared, data, g->accumulate, &err));
  ASSERT_OK(r->endpoint->table->drain(r->endpoint, &err));
  if (library->release)
    library->release(r->device, prepared);
  ap_arena_release(&arena);
}

static void check_gemm(rig_rank *r, ap_gemm g, bool shares_b) {
  g.a_row_stride = (g.transpose_a ? g.m : g.k) + 1;
  g.b_row_stride = (g.transpose_b ? g.k : g.n) + 2;
  g.result_row_stride = g.n + 3;
  g.a_batch_stride = (g.transpose_a ? g.k : g.m) * g.a_row_stride;
  int64_t b_size = (g.transpose_b ? g.n : g.k) * g.b_row_stride;
  g.b_batch_stride = shares_b ? 0 : b_size;
  g.result_batch_stride = g.m * g.result_row_stride;
  int64_t size = g.batch * g.result_batch_stride;
  g.a = rig_slot(r, 0);
  g.b = rig_slot(r, 1);
  g.result = rig_slot(r, 2);
  rig_fill(r, rig_slot(r, 0), g.dtype, g.batch * g.a_batch_stride, 1);
  rig_fill(r, rig_slot(r, 1), g.dtype, g.batch * b_size, 2);
  rig_fill(r, g.result, g.result_dtype, size, 3);
  double *a = rig_read(r, g.a, g.dtype, g.batch * g.a_batch_stride);
  double *b = rig_read(r, g.b, g.dtype, g.batch * b_size);
  double *want = rig_read(r, g.result, g.result_dtype, size);
  for (int64_t i = 0; i < g.batch * g.m * g.n; i++) {
    int64_t member = i / (g.m * g.n), m = i / g.n % g.m, n = i % g.n;
    double *cell = &want[member * g.result_batch_stride + m * g.result_row_stride + n];
    double sum = g.accumulate ? *cell : 0;
    for (int64_t k = 0; k < g.k; k++)
      sum += a[member * g.a_batch_stride +
               (g.transpose_a ? k * g.a_row_stride + m : m * g.a_row_stride + k)] *
             b[member * g.b_batch_stride +
               (g.transpose_b ? n * g.b_row_stride + k : k * g.b_row_stride + n)];
    *cell = g.result_dtype == AP_BF16 ? ap_bf16_to_float(ap_float_to_bf16((float)sum)) : sum;
  }
  free(a);
  free(b);
  multiply(r, &g);
  rig_expect(rig_read(r, g.result, g.result_dtype, size), want, size);
}

/* The long sums pass 256, above which bf16 could not keep a running total exact. */
static void check_gemms(rig_rank *r) {
  static const int64_t sizes[][4] = {{1, 1, 1, 1},     {3, 5, 7, 3},     {530, 9, 520, 1},
                                     {7, 600, 560, 1}, {40, 30, 50, 37}, {14, 48, 515, 1},
                                     {1, 16, 3, 2},    {131, 17, 256, 1}};
  for (int i = 0; i < AP_COUNT(sizes); i++)
    for (int form = 0; form < 4; form++)
      check_gemm(r,
                 (ap_gemm){.dtype = r->variant ? AP_BF16 : AP_F32,
                           .result_dtype = r->variant == 1 ? AP_BF16 : AP_F32,
                           .transpose_a = form & 1,
                           .transpose_b = form & 2,
                           .accumulate = (form + i) % 3 == 0,
                           .m = sizes[i][0],
                           .n = sizes[i][1],
                           .k = sizes[i][2],
                           .batch = sizes[i][3]},
                 form == 1);
}

START_TEST(multiplies_in_every_form) { rig_run(1, patience_seconds, _i, check_gemms); }
END_TEST

/* Each call depends on the one before it, on the other stream. */
static void check_launches(rig_rank *r) {
  const ap_device_table *table = r->device->table;
  int64_t count = r->variant == RIG_SMALL_KERNEL ? 5 : 100003;
  ap_error err;
  ap_control control = {.step = 1, .seed = 20, .learning_rate = 0.5};
  ASSERT_OK(table->write(r->device, r->device->control, &control, sizeof control, &err));
  rig_fill(r, rig_slot(r, 0), AP_F32, count + 1, 1);
  for (int i = 0; i < RIG_SLOTS - 1; i++) {
    ap_stream stream = (ap_stream)(i % AP_NUM_STREAMS);
    if (i > 0)
      ASSERT_OK(table->wait(r->device, stream, 1, &err));
    ASSERT_OK(table->launch(r->device, stream, r->module, r->variant, 2,
                            (void *[]){rig_slot(r, i), rig_slot(r, i + 1)}, 1,
                            (int64_t[]){300, count}, &err));
    ASSERT_OK(table->record(r->device, stream, 1, &err));
  }
  double *want = rig_doubles(count + 1);
  for (int64_t i = 0; i < count; i++)
    want[i] = rig_value(AP_F32, i, 1) + (RIG_SLOTS - 1) * 321.5;
  rig_expect(rig_read(r, rig_slot(r, RIG_SLOTS - 1), AP_F32, count + 1), want, count + 1);
}

START_TEST(kernels_get_their_arguments_and_follow_events) {
  rig_run(1, patience_seconds, _i, check_launches);
}
END_TEST

void add_device_tests(Suite *suite) {
  TCase *tests = tcase_create("device");
  tcase_set_timeout(tests, 2 * patience_seconds);
  tcase_add_test(tests, memory_starts_zeroed_and_keeps_what_is_written);
  tcase_add_loop_test(tests, copies_and_reduces_strided_boxes, AP_F32, AP_I1 + 1);
  tcase_add_loop_test(tests, multiplies_in_every_form, 0, 3);
  tcase_add_loop_test(tests, kernels_get_their_arguments_and_follow_events, RIG_SMALL_KERNEL,
                      RIG_LARGE_KERNEL + 1);
  suite_add_tcase(suite, tests);
}
