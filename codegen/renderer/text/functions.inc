
/* The functions of ir/ops/functions.c and integers.c that the C library lacks, or has only in a form
 * that does not vectorize. */

/* The second term is what the rounding of 1 + x took away. */
AP_INLINE float ap_log1p(float x) {
  float rounded = 1.0f + x, lost = (x - (rounded - 1.0f)) / rounded;
  return ap_log(rounded) + ap_select(lost == lost, lost, 0.0f);
}

/* Near 0, where exp(x) - 1 cancels, this product does not. */
AP_INLINE float ap_expm1(float x) {
  float power = ap_exp(x);
  return ap_select(ap_abs(x) < 1.0f, ap_tanh(0.5f * x) * (power + 1.0f), power - 1.0f);
}

AP_INLINE float ap_log_add_exp(float a, float b) {
  float top = ap_max(a, b);
  return ap_select(ap_abs(top) == AP_INFINITY, top, top + ap_log1p(ap_exp(-ap_abs(a - b))));
}

/* Winitzki's estimate, and then Halley's method. */
AP_SHARED_CODE float ap_erfinv(float y) {
  float size = ap_abs(y), l = ap_log1p(-size) + ap_log1p(size), t = 4.33074675f + 0.5f * l;
  if (!(size < 1.0f))
    return size == 1.0f ? y * AP_INFINITY : AP_NAN;
  float x = size < 0.1f ? 0.886226925f * size : ap_sqrt(ap_sqrt(t * t - l / 0.147f) - t);
  for (int turn = 0; turn < 2; turn++) {
    float miss = size < 0.5f ? ap_erf(x) - size : (1.0f - size) - erfcf(x);
    x -= miss / (1.12837917f * ap_exp(-x * x) + x * miss);
  }
  return ap_with_sign(x, y);
}

/* The derivative of the logarithm of the gamma function, of order n + 1. The recurrence carries x to
 * where the asymptotic series holds. Far below 0, its terms repeat with period 1, and that series
 * gives the sum of those that are passed over. */
AP_INLINE double ap_polygamma_series(int n, double x) {
  const double bernoulli[] = {1.0 / 12, -1.0 / 720, 1.0 / 30240, -1.0 / 1209600, 1.0 / 47900160};
  double power = ap_power(1.0 / x, n + 1), term = power * (n + 1) / x;
  double sum = (n > 0 ? power * x / n : -log(x)) + 0.5 * power;
  for (int k = 0; k < 5; k++) {
    sum += bernoulli[k] * term;
    term *= (n + 2 * k + 2) * (n + 2 * k + 3) / (x * x);
  }
  return sum;
}

AP_SHARED_CODE float ap_polygamma(int n, float at) {
  double x = at, sum = 0.0, scale = -1.0;
  if (n == 0 && at < 0.0f && at == ap_floor(at))
    return AP_NAN;
  if (x < -64.0) {
    double near = x - ap_floor(at) - 64.0;
    sum = (n % 2 ? 1 : -1) * (ap_polygamma_series(n, 1 - near) - ap_polygamma_series(n, 1 - x));
    x = near;
  }
  for (; x < 16.0 + n; x += 1.0)
    sum += ap_power(1.0 / x, n + 1);
  for (int k = 1; k <= n; k++)
    scale *= -k;
  return (float)(scale * (sum + (n > 0 && at == AP_INFINITY ? 0.0 : ap_polygamma_series(n, x))));
}

AP_INLINE ap_i64 ap_integer_power(ap_i64 base, ap_i64 exponent) {
  unsigned long long result = exponent >= 0 || base == 1 || base == -1, factor = base;
  for (exponent = exponent < 0 ? exponent & 1 : exponent; exponent > 0; exponent >>= 1) {
    result *= exponent & 1 ? factor : 1;
    factor *= factor;
  }
  return (ap_i64)result;
}

AP_INLINE float ap_floor_mod(float a, float b) {
  float rest = fmodf(a, b);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

/* From the exact remainder, since a / b may round up to a whole number. */
AP_INLINE float ap_floor_div(float a, float b) {
  float rest = fmodf(a, b);
  return b == 0.0f ? a / b : rintf((a - rest) / b) - (rest != 0.0f && (rest < 0.0f) != (b < 0.0f));
}

/* In the order that sorts NaN last. */
#define AP_IS_BELOW(a, b) ((a) < (b) || ((a) == (a) && (b) != (b)))

/* Box and Muller's, from two draws. */
AP_INLINE float ap_normal(const ap_control *control, ap_i64 id, ap_i64 index) {
  float radius = ap_sqrt(-2.0f * ap_log(1.0f - ap_uniform(control, id, 2 * index)));
  return radius * ap_cos(6.28318531f * ap_uniform(control, id, 2 * index + 1));
}
