/* A thread's consecutive elements, which move 16 bytes at a time if there are that many. They go
 * through whole words, since the compiler splits the copy of an array of narrower elements. */
template <typename T> struct ap_held {
  typedef T type;
};
template <> struct ap_held<ap_bf16> {
  typedef float type;
};

/* bf16 is widened as it is loaded, and rounded as it is stored. */
template <typename T, int LANES> struct ap_pack {
  typename ap_held<T>::type lanes[LANES];
};

template <typename T> AP_INLINE T ap_read(const T *from) { return *from; }
AP_INLINE float ap_read(const ap_bf16 *from) { return ap_widen(*from); }
template <typename T> AP_INLINE void ap_write(T *to, typename ap_held<T>::type x) { *to = x; }
AP_INLINE void ap_write(ap_bf16 *to, float x) { *to = ap_narrow(ap_round_bf16(x)); }

AP_INLINE float ap_half_of(unsigned pair, int half) {
  return ap_from_bits(half ? pair & 0xffff0000u : pair << 16);
}

AP_INLINE unsigned ap_round_pair(float low, float high) {
#ifdef AP_HAS_BF16
  return ap_convert_pair(low, high);
#else
  return ap_bits(ap_round_bf16(low)) >> 16 | ap_bits(ap_round_bf16(high));
#endif
}

/* Element i of some words, and word i of some elements. The first argument only names the type. */
AP_INLINE float ap_element(const float *, const unsigned *w, int i) { return ap_from_bits(w[i]); }
AP_INLINE float ap_element(const ap_bf16 *, const unsigned *w, int i) {
  return ap_half_of(w[i / 2], i % 2);
}
AP_INLINE ap_i1 ap_element(const ap_i1 *, const unsigned *w, int i) {
  return w[i / 4] >> i % 4 * 8;
}
AP_INLINE ap_i64 ap_element(const ap_i64 *, const unsigned *w, int i) {
  return (unsigned long long)w[2 * i + 1] << 32 | w[2 * i];
}
AP_INLINE unsigned ap_word(float *, const float *x, int i) { return ap_bits(x[i]); }
AP_INLINE unsigned ap_word(ap_bf16 *, const float *x, int i) {
  return ap_round_pair(x[2 * i], x[2 * i + 1]);
}
AP_INLINE unsigned ap_word(ap_i1 *, const ap_i1 *x, int i) {
  return x[4 * i] | x[4 * i + 1] << 8 | x[4 * i + 2] << 16 | (unsigned)x[4 * i + 3] << 24;
}
AP_INLINE unsigned ap_word(ap_i64 *, const ap_i64 *x, int i) { return x[i / 2] >> i % 2 * 32; }
AP_INLINE unsigned ap_word(ap_sum *, const ap_sum *x, int i) {
  return ap_bits(i % 2 ? x[i / 2].low : x[i / 2].high);
}

template <int WORDS> AP_INLINE void ap_load_words(unsigned *w, const void *from) {
  if constexpr (WORDS == 1) {
    w[0] = *(const unsigned *)from;
  } else if constexpr (WORDS == 2) {
    const uint2 two = *(const uint2 *)from;
    w[0] = two.x, w[1] = two.y;
  } else {
    AP_UNROLL for (int i = 0; i < WORDS; i += 4) {
      const uint4 four = ((const uint4 *)from)[i / 4];
      w[i] = four.x, w[i + 1] = four.y, w[i + 2] = four.z, w[i + 3] = four.w;
    }
  }
}

/* To global memory. The compiler often splits a store of a uint4 in four, but not this. */
template <int WORDS> AP_INLINE void ap_store_words(void *to, const unsigned *w) {
  if constexpr (WORDS == 1) {
    *(unsigned *)to = w[0];
  } else if constexpr (WORDS == 2) {
    *(uint2 *)to = uint2{w[0], w[1]};
  } else {
    AP_UNROLL for (int i = 0; i < WORDS; i += 4) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"((uint4 *)to + i / 4), "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]),
                     "r"(w[i + 3])
                   : "memory");
    }
  }
}

template <int LANES, typename T> AP_INLINE ap_pack<T, LANES> ap_load(const T *from, ap_i64 count) {
  constexpr int WORDS = sizeof(T) * LANES / 4;
  ap_pack<T, LANES> pack = {};
  if constexpr (WORDS > 0) {
    if (count == LANES) {
      unsigned words[WORDS];
      ap_load_words<WORDS>(words, from);
      AP_FOR_LANES(lane, LANES, LANES) pack.lanes[lane] = ap_element(from, words, lane);
      return pack;
    }
  }
  AP_FOR_LANES(lane, LANES, count) pack.lanes[lane] = ap_read(from + lane);
  return pack;
}

template <int LANES, typename T>
AP_INLINE void ap_store(T *to, const ap_pack<T, LANES> &pack, ap_i64 count) {
  constexpr int WORDS = sizeof(T) * LANES / 4;
  if constexpr (WORDS > 0) {
    if (count == LANES) {
      unsigned words[WORDS];
      AP_FOR_LANES(i, WORDS, WORDS) words[i] = ap_word(to, pack.lanes, i);
      ap_store_words<WORDS>(to, words);
      return;
    }
  }
  AP_FOR_LANES(lane, LANES, count) ap_write(to + lane, pack.lanes[lane]);
}

