/* Arithmetic on sizes and counts. */
#ifndef AP_BASE_CHECKED_H
#define AP_BASE_CHECKED_H

#include <stdbool.h>
#include <stdint.h>

#include "autopar/status.h"

/* Each returns false on overflow. */
AP_NODISCARD static inline bool ap_checked_add(int64_t a, int64_t b, int64_t *out_sum) {
  return !__builtin_add_overflow(a, b, out_sum);
}

AP_NODISCARD static inline bool ap_checked_mul(int64_t a, int64_t b, int64_t *out_product) {
  return !__builtin_mul_overflow(a, b, out_product);
}

static inline int64_t ap_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t ap_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* For a >= 0 and b > 0. */
static inline int64_t ap_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static inline int64_t ap_round_up(int64_t a, int64_t b) { return ap_ceil_div(a, b) * b; }

static inline int64_t ap_gcd(int64_t a, int64_t b) {
  while (b != 0) {
    int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a < 0 ? -a : a;
}

#endif
