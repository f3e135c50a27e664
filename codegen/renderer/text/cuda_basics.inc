/* What the shared text and the generated loops need from CUDA, without any header. */
typedef long long ap_i64;

/* Warnings about unused names would bury any error. */
#ifdef __CUDACC__
#pragma nv_diag_suppress 177, 550
#endif

#define AP_INLINE static __device__ __forceinline__
#define AP_SHARED_CODE static __device__ inline
#define AP_UNROLL _Pragma("unroll")
#define AP_WARP 0xffffffffu
#define ap_sqrt sqrtf
#define ap_fma fmaf
#define ap_bits __float_as_uint
#define ap_from_bits __uint_as_float
#define ap_exchange(place, value) atomicExch((unsigned long long *)(place), value##ull)

AP_INLINE float ap_select(int condition, float yes, float no) { return condition ? yes : no; }

/* One instruction gives both halves. From C, the compiler would use two. */
AP_INLINE unsigned long long ap_wide_product(unsigned a, unsigned b) {
  unsigned long long product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
AP_INLINE unsigned ap_low_product(unsigned a, unsigned b) { return ap_wide_product(a, b); }
AP_INLINE unsigned ap_high_product(unsigned a, unsigned b) { return ap_wide_product(a, b) >> 32; }

/* From sm_80 on, a GPU rounds to bf16 and multiplies matrices of it. */
#if __CUDA_ARCH__ >= 800
#define AP_HAS_BF16
AP_INLINE unsigned ap_convert_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

/* Each team of consecutive threads takes every so many items. */
#define AP_FOR_ITEMS(type, item, count, team)                                                      \
  for (type item = blockIdx.x * (blockDim.x / (team)) + threadIdx.x / (team),                      \
            item##_end = (type)(count);                                                            \
       item < item##_end; item += gridDim.x * (blockDim.x / (team)))

#define AP_FOR_LANES(lane, lanes, count)                                                           \
  AP_UNROLL for (int lane = 0; lane < (lanes); lane++) if (lane < (count))

template <typename T> AP_INLINE T ap_shuffle(T value, int distance) {
  return __shfl_xor_sync(AP_WARP, value, distance);
}

/* The reduction over a team, for each of its threads. A team wider than a warp is the block. */
template <typename T, int TEAM, T COMBINE(T, T)> AP_INLINE T ap_fold(T value) {
  AP_UNROLL for (int distance = (TEAM < 32 ? TEAM : 32) / 2; distance > 0; distance /= 2) {
    value = COMBINE(value, ap_shuffle(value, distance));
  }
  if (TEAM > 32) {
    __shared__ ap_i64 room[(TEAM + 31) / 32];
    T *const of_warp = (T *)room;
    if (threadIdx.x % 32 == 0)
      of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    AP_UNROLL for (int warp = 1; warp < TEAM / 32; warp++) value = COMBINE(value, of_warp[warp]);
    __syncthreads();
  }
  return value;
}

#define AP_FOLD(type, state, team, combine) state[0] = ap_fold<type, team, combine>(state[0])

