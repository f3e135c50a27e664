/* What the CPU does in double. Many GPUs run that at 1/64 of their speed, so here it is floats. */

/* A compensated sum: `low` collects what rounding took from `high`, which makes about 48 bits. Once
 * `high` is not finite, `low` is NaN and is ignored. */
struct alignas(8) ap_sum {
  float high, low;
  ap_sum() = default;
  __device__ ap_sum(float high, float low = 0.0f) : high(high), low(low) {}
  __device__ operator float() const { return fabsf(low) > 0.0f ? high + low : high; }
};

/* Knuth's two-sum. Over a long run `low` would grow and lose digits itself, so some additions must
 * also move what they can of it into `high`. */
AP_INLINE ap_sum ap_add(ap_sum a, float b, bool normalizes = true) {
  const float high = a.high + b, taken = high - a.high;
  const ap_sum sum(high, a.low + ((a.high - (high - taken)) + (b - taken)));
  if (!normalizes)
    return sum;
  const float total = sum;
  return ap_sum(total, sum.low - (total - high));
}

AP_INLINE ap_sum ap_add(ap_sum a, ap_sum b) {
  return ap_add(ap_sum(a.high, a.low + b.low), b.high);
}

AP_INLINE ap_sum ap_shuffle(ap_sum value, int distance) {
  return ap_sum(ap_shuffle(value.high, distance), ap_shuffle(value.low, distance));
}

/* size / (pi/2) modulo 4, with 62 bits after the point, for a size from 1/2 to 2^29. */
AP_INLINE unsigned long long ap_quarter_turns(float size) {
  const unsigned bits = ap_bits(size);
  const unsigned long long fixed = ((bits & 0x7fffffu) | 0x800000ull) << ((bits >> 23) - 126 & 31);
  return fixed * 0x28be60db93ull + __umul64hi(fixed, 0x91054a7f09d5f47dull);
}

/* In radians, what lies beyond the nearest whole quarter turn. */
AP_INLINE ap_sum ap_rest_of_turns(unsigned long long turns) {
  const ap_i64 rest = (ap_i64)(turns << 2);
  const float first = (float)(int)(rest >> 40) * 0x1p-24f;
  const float second = (float)((int)(rest >> 16) & 0xffffff) * 0x1p-48f, high = first + second;
  const float low = ap_fma((float)((int)rest & 0xffff), 0x1p-64f, second - (high - first));
  const float r = high * 1.57079637f;
  return ap_sum(r, ap_fma(low, 1.57079637f,
                          ap_fma(high, -4.37113883e-08f, ap_fma(high, 1.57079637f, -r))));
}

/* Whole quarter turns are taken off in integers, and the rest goes through Taylor's series. */
AP_INLINE float ap_turned_sin(float x, int quarters) {
  const float size = ap_abs(x);
  const unsigned long long turns = size < 0.5f ? 0 : ap_quarter_turns(size);
  const ap_sum r = size < 0.5f ? ap_sum(size) : ap_rest_of_turns(turns);
  const float z = r.high * r.high;
  float p = ap_fma(1.0f / 362880, z, -1.0f / 5040);
  p = ap_fma(ap_fma(p, z, 1.0f / 120), z, -1.0f / 6);
  const float odd = r.high + ap_fma(r.high * z, p, ap_fma(-0.5f * z, r.low, r.low));
  float q = ap_fma(-1.0f / 3628800, z, 1.0f / 40320);
  q = ap_fma(ap_fma(ap_fma(q, z, -1.0f / 720), z, 1.0f / 24), z, -0.5f);
  const float even = 1.0f + ap_fma(z, q, -odd * r.low);
  const int n = (int)((turns + (1ull << 61)) >> 62) + quarters;
  const float y = n & 1 ? even : odd;
  const bool is_negated = ((n & 2) != 0) != (quarters == 0 && ap_bits(x) >> 31);
  return size < 536870912.0f ? (is_negated ? -y : y) : AP_NAN;
}

