/* A matmul's spec, read as a nest of loops over its three blocks. */
#ifndef AP_RUNTIME_PLAN_SPEC_H
#define AP_RUNTIME_PLAN_SPEC_H

#include "runtime/plan/calls.h"

enum { AP_MATMUL_RESULT = 2, AP_MATMUL_TENSORS };

typedef struct ap_letter {
  int64_t extent;
  int64_t strides[AP_MATMUL_TENSORS]; /* in elements; 0 in a tensor that lacks the letter */
} ap_letter;

typedef struct ap_letters {
  int count;
  ap_letter items[AP_MATMUL_TENSORS * AP_MAX_DIMS];
} ap_letters;

/* The letters of `rank`'s blocks, in order of first appearance. Fails if the spec does not fit
 * those blocks. */
AP_NODISCARD ap_status ap_spec_read(const char *spec, const ap_type *const types[AP_MATMUL_TENSORS],
                                    int64_t rank, ap_error *err, ap_letters *out_letters);

/* Twice the product of those letters' extents; INT64_MAX if that overflows. */
AP_NODISCARD ap_status ap_spec_flops(const char *spec,
                                     const ap_type *const types[AP_MATMUL_TENSORS], int64_t rank,
                                     ap_error *err, int64_t *out_flops);

#endif
