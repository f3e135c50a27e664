/* What formulas may use, the same on every target. The functions have no branches, so that loops
 * over them vectorize. Their polynomials are minimax fits. */
typedef unsigned short ap_bf16;
typedef unsigned char ap_i1;

typedef struct ap_control {
  ap_i64 step, seed;
  double learning_rate;
  ap_i64 faulted, fault_value, fault_bound;
} ap_control;

#define AP_INFINITY ap_from_bits(0x7f800000u)
#define AP_NAN ap_from_bits(0x7fc00000u)
#define AP_I64_MAX 0x7fffffffffffffffLL

AP_INLINE float ap_max(float a, float b) { return ap_select((a > b) | (a != a), a, b); }
AP_INLINE float ap_min(float a, float b) { return ap_select((a < b) | (a != a), a, b); }
AP_INLINE ap_i64 ap_max_i64(ap_i64 a, ap_i64 b) { return a > b ? a : b; }
AP_INLINE ap_i64 ap_min_i64(ap_i64 a, ap_i64 b) { return a < b ? a : b; }
AP_INLINE ap_i64 ap_add_i64(ap_i64 a, ap_i64 b) {
  return (ap_i64)((unsigned long long)a + (unsigned long long)b);
}

/* To nearest, ties to even. */
AP_INLINE float ap_round_bf16(float x) {
#ifdef AP_HAS_BF16
  return ap_from_bits(ap_convert_pair(0.0f, x));
#else
  unsigned bits = ap_bits(x);
  return ap_select(x != x, AP_NAN, ap_from_bits((bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u));
#endif
}
AP_INLINE float ap_widen(ap_bf16 x) { return ap_from_bits((unsigned)x << 16); }
/* For a value that is already rounded. */
AP_INLINE ap_bf16 ap_narrow(float x) { return (ap_bf16)(ap_bits(x) >> 16); }

AP_INLINE float ap_abs(float x) { return ap_from_bits(ap_bits(x) & 0x7fffffffu); }
AP_INLINE float ap_with_sign(float size, float of) {
  return ap_from_bits(ap_bits(size) | (ap_bits(of) & 0x80000000u));
}
AP_INLINE float ap_two_to(int n) { return ap_from_bits((unsigned)(n + 127) << 23); }

/* Adding it rounds a small float to an integer, which is then in the low bits. */
#define AP_ROUNDER 12582912.0f
#define AP_LN2_HIGH 0.693145752f
#define AP_LN2_LOW 1.42860677e-06f

AP_INLINE float ap_exp_rounded(float x) { return ap_fma(x, 1.44269502f, AP_ROUNDER); }
AP_INLINE int ap_exp_exponent(float x) {
  return (int)(ap_bits(ap_exp_rounded(x)) - ap_bits(AP_ROUNDER));
}

/* exp(x) / 2^ap_exp_exponent(x) */
AP_INLINE float ap_exp_fraction(float x) {
  float n = ap_exp_rounded(x) - AP_ROUNDER;
  float r = ap_fma(n, -AP_LN2_LOW, ap_fma(n, -AP_LN2_HIGH, x));
  float p = ap_fma(0.00138207432f, r, 0.0083686756f);
  p = ap_fma(p, r, 0.0416682661f);
  p = ap_fma(p, r, 0.166665211f);
  p = ap_fma(p, r, 0.49999994f);
  return ap_fma(ap_fma(p, r, 1.0f), r, 1.0f);
}

/* For NaN, or x within +-87, where the result is a normal number. */
AP_INLINE float ap_exp_normal(float x) {
  return ap_exp_fraction(x) * ap_two_to(ap_exp_exponent(x));
}

/* Two factors reach denormals and infinity. A zero is not left to underflow, which is slow. */
AP_INLINE float ap_exp(float x) {
  int is_zero = x < -104.0f;
  float held = ap_select(is_zero, 0.0f, ap_select(x > 89.0f, 89.0f, x));
  int n = ap_exp_exponent(held), half = n >> 1;
  return ap_select(is_zero, 0.0f, ap_exp_fraction(held) * ap_two_to(half) * ap_two_to(n - half));
}

/* x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2. */
AP_INLINE float ap_log(float x) {
  int is_denormal = x < 1.17549435e-38f;
  unsigned bits = ap_bits(x * ap_select(is_denormal, 8388608.0f, 1.0f)) - 0x3f3504f3u;
  float n = (float)((int)bits >> 23) - ap_select(is_denormal, 23.0f, 0.0f);
  float f = ap_from_bits((bits & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
  float p = ap_fma(-0.0762456283f, f, 0.129109621f);
  p = ap_fma(p, f, -0.13245289f);
  p = ap_fma(p, f, 0.141809359f);
  p = ap_fma(p, f, -0.166086674f);
  p = ap_fma(p, f, 0.200020075f);
  p = ap_fma(p, f, -0.250016034f);
  p = ap_fma(p, f, 0.333333254f);
  p = ap_fma(p, f, -0.499999881f);
  float y = ap_fma(n, AP_LN2_HIGH, f + ap_fma(p, f * f, n * AP_LN2_LOW));
  y = ap_select(x == 0.0f, -AP_INFINITY, ap_select(x < 0.0f, AP_NAN, y));
  return ap_select(x < AP_INFINITY, y, x);
}

AP_INLINE float ap_tanh(float x) {
  float size = ap_select(ap_abs(x) > 10.0f, 10.0f, ap_abs(x)), z = size * size;
  float p = ap_fma(-0.00571620278f, z, 0.0206497088f);
  p = ap_fma(p, z, -0.0537431724f);
  p = ap_fma(p, z, 0.133314863f);
  p = ap_fma(p, z, -0.333332837f);
  float far = 1.0f - 2.0f / (ap_exp_normal(size + size) + 1.0f);
  return ap_with_sign(ap_select(size < 0.625f, ap_fma(p * z, size, size), far), x);
}

/* Beyond 1, q is the logarithm of 1 - erf. */
AP_INLINE float ap_erf(float x) {
  float size = ap_select(ap_abs(x) > 4.0f, 4.0f, ap_abs(x)), z = size * size, t = size - 1.0f;
  float p = ap_fma(7.92036808e-05f, z, -0.000803076138f);
  p = ap_fma(p, z, 0.00519073382f);
  p = ap_fma(p, z, -0.026855126f);
  p = ap_fma(p, z, 0.112836182f);
  p = ap_fma(p, z, -0.376126289f);
  p = ap_fma(p, z, 0.128379166f);
  float q = ap_fma(9.6969874e-05f, t, -0.00150612753f);
  q = ap_fma(q, t, 0.0094845295f);
  q = ap_fma(q, t, -0.0412792936f);
  q = ap_fma(q, t, -0.843168676f);
  q = ap_fma(q, t, -2.63896298f);
  q = ap_fma(q, t, -1.84960556f);
  return ap_with_sign(ap_select(size < 1.0f, ap_fma(p, size, size), 1.0f - ap_exp_normal(q)), x);
}

/* From 2^23 on, every float is whole. */
AP_INLINE float ap_floor(float x) {
  int is_small = ap_abs(x) < 8388608.0f;
  float cut = (float)(int)ap_select(is_small, x, 0.0f);
  return ap_select(is_small, ap_with_sign(cut - ap_select(cut > x, 1.0f, 0.0f), x), x);
}

/* The sine of x plus some quarter turns, or NaN from 2^29 on. Each target has its own. */
AP_INLINE float ap_turned_sin(float x, int quarters);
AP_INLINE float ap_sin(float x) { return ap_turned_sin(x, 0); }
AP_INLINE float ap_cos(float x) { return ap_turned_sin(x, 1); }

AP_INLINE double ap_power(double base, ap_i64 exponent) {
  double result = 1.0;
  for (; exponent > 0; exponent >>= 1, base *= base)
    if (exponent & 1)
      result *= base;
  return result;
}

/* The top 24 bits of the first word of Philox4x32-10, with the counter (index, id, step) and the
 * seed as key. The high halves of id and step, which the counter has no room for, alter the key. */
AP_INLINE float ap_uniform(const ap_control *control, ap_i64 id, ap_i64 index) {
  unsigned a = (unsigned)index, b = (unsigned)(index >> 32);
  unsigned c = (unsigned)id, d = (unsigned)control->step;
  unsigned key0 = (unsigned)(control->seed ^ id >> 32);
  unsigned key1 = (unsigned)((control->seed ^ control->step) >> 32);
  AP_UNROLL for (int turn = 0; turn < 10; turn++) {
    unsigned next_a = ap_high_product(0xcd9e8d57u, c) ^ b ^ key0;
    unsigned next_c = ap_high_product(0xd2511f53u, a) ^ d ^ key1;
    b = ap_low_product(0xcd9e8d57u, c);
    d = ap_low_product(0xd2511f53u, a);
    a = next_a;
    c = next_c;
    key0 += 0x9e3779b9u;
    key1 += 0xbb67ae85u;
  }
  return (float)(int)(a >> 8) * (1.0f / 16777216.0f);
}

/* Only the first to fail reports, so the value and the bound belong together. */
AP_INLINE ap_i64 ap_check_index(ap_control *control, ap_i64 value, ap_i64 bound) {
  if (value >= 0 && value < bound)
    return value;
  if (!ap_exchange(&control->faulted, 1)) {
    control->fault_value = value;
    control->fault_bound = bound;
  }
  return 0;
}

/* For tensors whose dtype is an argument: f32, or else bf16. */
AP_INLINE float ap_get(int is_bf16, const void *tensor, ap_i64 at) {
  return is_bf16 ? ap_widen(((const ap_bf16 *)tensor)[at]) : ((const float *)tensor)[at];
}

AP_INLINE void ap_put(int is_bf16, void *tensor, ap_i64 at, float value) {
  if (is_bf16)
    ((ap_bf16 *)tensor)[at] = ap_narrow(ap_round_bf16(value));
  else
    ((float *)tensor)[at] = value;
}

typedef struct ap_scatter {
  int is_bf16;
  ap_i64 num_ids, first_row, num_rows, width;
  void *rows, *ids, *table;
} ap_scatter;

/* The local row that an id names, or -1. */
AP_INLINE ap_i64 ap_scatter_row(const ap_scatter *s, ap_i64 position) {
  ap_i64 id = ((const ap_i64 *)s->ids)[position];
  return id >= s->first_row && id - s->first_row < s->num_rows ? id - s->first_row : -1;
}

