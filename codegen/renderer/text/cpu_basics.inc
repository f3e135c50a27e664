/* What the shared text and the generated loops need from a C compiler. Without GNU C it is all
 * plain C11, and gives the same numbers. */
typedef long long ap_i64;

#ifdef __GNUC__
#define AP_INLINE static inline __attribute__((always_inline, unused))
/* Built once, and only if a kernel uses it. A copy for each caller would make builds slow. */
#ifdef __clang__
#define AP_SHARED_CODE static inline __attribute__((noinline, unused))
#else
#pragma GCC diagnostic ignored "-Wattributes"
#define AP_SHARED_CODE static inline __attribute__((noinline, noclone, unused))
#endif
#define AP_SIMD _Pragma("omp simd")
#define AP_UNROLL _Pragma("GCC unroll 16")
/* Keeps gcc from merging two turns of an outer loop, after which it gathers adjacent elements. */
#define AP_KEEP_TURNS_APART __asm__ volatile("")
#define ap_sqrt __builtin_sqrtf
#define ap_prefetch(place) __builtin_prefetch(place, 0, 2)
#define ap_exchange(place, value) __atomic_exchange_n(place, value, __ATOMIC_RELAXED)
#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
#define ap_fma __builtin_fmaf
#else
#define ap_fma(a, b, c) ((a) * (b) + (c))
#endif
#else
#define AP_INLINE static inline
#define AP_SHARED_CODE static inline
#define AP_SIMD
#define AP_UNROLL
#define AP_KEEP_TURNS_APART
float sqrtf(float), fmaf(float, float, float);
#define ap_sqrt sqrtf
#define ap_prefetch(place) (void)(place)
#define ap_fma fmaf
AP_INLINE ap_i64 ap_exchange(ap_i64 *place, ap_i64 value) {
  ap_i64 old = *place;
  *place = value;
  return old;
}
#endif

float tanf(float), asinf(float), acosf(float), atanf(float), sinhf(float), coshf(float);
float asinhf(float), acoshf(float), atanhf(float), erfcf(float), lgammaf(float), truncf(float);
float rintf(float), powf(float, float), atan2f(float, float), fmodf(float, float);
double log(double);

typedef union ap_word {
  float value;
  unsigned bits;
} ap_word;

AP_INLINE unsigned ap_bits(float value) {
  ap_word word;
  word.value = value;
  return word.bits;
}

AP_INLINE float ap_from_bits(unsigned bits) {
  ap_word word;
  word.bits = bits;
  return word.value;
}

/* Masks rather than ?:, which the compiler may turn into branches that it cannot vectorize. */
AP_INLINE float ap_select(int condition, float yes, float no) {
  unsigned mask = -(unsigned)condition;
  return ap_from_bits((ap_bits(yes) & mask) | (ap_bits(no) & ~mask));
}

AP_INLINE unsigned ap_low_product(unsigned a, unsigned b) { return a * b; }
AP_INLINE unsigned ap_high_product(unsigned a, unsigned b) {
  return (unsigned)((unsigned long long)a * b >> 32);
}

/* Each worker takes one run of the items. */
#define AP_FOR_ITEMS(item, count)                                                                  \
  for (ap_i64 item = (count) * worker / workers, item##_end = (count) * (worker + 1) / workers;    \
       item < item##_end; item++)

#define AP_FOR_LANES(lane, lanes, count) AP_SIMD for (ap_i64 lane = 0; lane < (count); lane++)

/* Leaves in state[0] the reduction of `lanes` entries, a power of two. */
#define AP_FOLD(type, state, lanes, combine)                                                       \
  AP_UNROLL for (int half = (lanes) / 2; half > 0; half /= 2)                                      \
      AP_SIMD for (int low = 0; low < half; low++) state[low] =                                    \
          combine(state[low], state[low + half])

