/* A "matmul" call as gemms of one shape, which is what BLAS and cuBLASLt take. */
#ifndef AP_RUNTIME_DEVICE_PRODUCT_H
#define AP_RUNTIME_DEVICE_PRODUCT_H

#include "runtime/device/device.h"

/* result[m,n] (+)= a[m,k] b[k,n] (+ bias[n]), `batch` times. All is row-major; strides count
 * elements. m, n, k and batch are at least 1. Sums are kept in f32. */
typedef struct ap_gemm {
  ap_dtype dtype, result_dtype;  /* of a and b; and of the result and the bias */
  bool transpose_a, transpose_b; /* stored as [k,m], and as [n,k] */
  bool accumulate;
  int64_t m, n, k, batch;
  const void *a, *b, *bias; /* the last may be NULL */
  void *result;
  int64_t a_row_stride, b_row_stride, result_row_stride;
  int64_t a_batch_stride, b_batch_stride, result_batch_stride; /* the first two may be 0 */
} ap_gemm;

enum { AP_PRODUCT_RESULT = AP_MATMUL_BIAS + 1, AP_PRODUCT_TENSORS };

typedef struct ap_letter {
  int64_t extent;
  int64_t strides[AP_PRODUCT_TENSORS]; /* in elements; 0 in a tensor that lacks the letter */
} ap_letter;

typedef struct ap_product {
  ap_gemm gemm;    /* but for its addresses and `accumulate` */
  int left, right; /* the operands that are its a and b */
  bool has_bias, accumulates;
  int64_t zeroed_bytes; /* of a result that is a sum of nothing; there is no gemm then */
  int num_loops;
  ap_letter loops[AP_PRODUCT_TENSORS * AP_MAX_DIMS]; /* over gemms, the outermost first */
} ap_product;

AP_NODISCARD ap_status ap_product_of(const ap_library_call *call, ap_error *err,
                                     ap_product *out_product);

typedef ap_status ap_gemm_function(ap_device *device, ap_stream stream, void *context,
                                   const ap_gemm *gemm, ap_error *err);

/* The `run` of a device's row for "matmul", with a function that makes one gemm. */
AP_NODISCARD ap_status ap_run_product(ap_device *device, ap_stream stream,
                                      const ap_product *product, void *const *data,
                                      int64_t micro_batch, ap_gemm_function *function,
                                      void *context, ap_error *err);

#endif
