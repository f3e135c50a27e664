/* A "matmul_ragged" call as one gemm for each matrix that has rows. */
#ifndef AP_RUNTIME_DEVICE_RAGGED_PRODUCT_H
#define AP_RUNTIME_DEVICE_RAGGED_PRODUCT_H

#include "runtime/device/product.h"

typedef struct ap_ragged_product {
  ap_gemm gemm; /* of all the rows that there is room for, but for its addresses */
  bool writes_stack;
  int64_t num_matrices, matrix_bytes;
} ap_ragged_product;

/* For a call of a checked plan. */
ap_ragged_product ap_ragged_product_of(const ap_library_call *call);

/* The `run_ragged` of a device's row, with a function that makes one gemm. */
AP_NODISCARD ap_status ap_run_ragged_product(ap_device *device, ap_stream stream,
                                             const ap_ragged_product *product, void *const *data,
                                             const int64_t *rows, ap_gemm_function *function,
                                             void *context, ap_error *err);

#endif
