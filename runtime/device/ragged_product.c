#include "runtime/device/ragged_product.h"

enum { ROWS, OTHER, RESULT };

static int64_t width_of(const ap_strided *rows) { return rows->dims[rows->rank - 1].extent; }

ap_ragged_product ap_ragged_product_of(const ap_library_call *call) {
  const ap_strided *t = call->tensors;
  bool writes_stack = t[RESULT].letters[0] == 'e';
  bool is_swapped = !writes_stack && t[ROWS].letters[t[ROWS].rank - 1] == 'n';
  const ap_strided *stack = &t[writes_stack ? RESULT : OTHER];
  int64_t rows = t[ROWS].dims[0].extent, m = width_of(&t[ROWS]);
  int64_t n = width_of(&t[writes_stack ? OTHER : RESULT]);
  return (ap_ragged_product){.gemm = {.dtype = t[ROWS].dtype,
                                      .result_dtype = t[RESULT].dtype,
                                      .transpose_a = writes_stack,
                                      .transpose_b = is_swapped,
                                      .accumulate = call->numbers[AP_MATMUL_ACCUMULATES],
                                      .m = writes_stack ? m : rows,
                                      .n = n,
                                      .k = writes_stack ? rows : m,
                                      .batch = 1,
                                      .a_row_stride = m,
                                      .b_row_stride = is_swapped ? m : n,
                                      .result_row_stride = n},
                             .writes_stack = writes_stack,
                             .num_matrices = stack->dims[0].extent,
                             .matrix_bytes = m * n * ap_dtype_bytes(stack->dtype)};
}

ap_status ap_run_ragged_product(ap_device *device, ap_stream stream,
                                const ap_ragged_product *product, void *const *data,
                                const int64_t *rows, ap_gemm_function *function, void *context,
                                ap_error *err) {
  ap_gemm g = product->gemm;
  int64_t item = ap_dtype_bytes(g.dtype);
  for (int64_t i = 0, first = 0; i < product->num_matrices; first += rows[i++]) {
    int64_t matrix = i * product->matrix_bytes, row = first * g.n * item;
    *(product->writes_stack ? &g.k : &g.m) = rows[i];
    g.a = (const char *)data[ROWS] + first * g.a_row_stride * item;
    g.b = (const char *)data[OTHER] + (product->writes_stack ? row : matrix);
    g.result = (char *)data[RESULT] + (product->writes_stack ? matrix : row);
    if (g.m > 0 && g.k > 0)
      AP_TRY(function(device, stream, context, &g, err));
    else if (g.m > 0 && !g.accumulate)
      AP_TRY(device->table->zero(device, stream, g.result,
                                 g.m * g.n * ap_dtype_bytes(g.result_dtype), err));
  }
  return AP_OK;
}
