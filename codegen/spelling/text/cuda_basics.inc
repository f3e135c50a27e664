/* What the shared text and the generated loops need from CUDA, without any header. */
typedef long long ap_i64;

/* Warnings about unused names would bury any error. */
#ifdef __CUDACC__
#pragma nv_diag_suppress 177, 550
#endif

#define AP_INLINE static __device__ __forceinline__
#define AP_UNROLL _Pragma("unroll")
#define AP_WARP 0xffffffffu
#define ap_sqrt sqrtf
#define ap_fma fmaf
#define ap_bits __float_as_uint
#define ap_from_bits __uint_as_float
#define ap_high_product __umulhi
#define ap_exchange(place, value) atomicExch((unsigned long long *)(place), value##ull)

AP_INLINE float ap_select(int condition, float yes, float no) { return condition ? yes : no; }

/* Each team of consecutive threads takes every so many items. */
#define AP_FOR_ITEMS(type, item, count, team)                                                      \
  for (type item = blockIdx.x * (blockDim.x / (team)) + threadIdx.x / (team),                      \
            item##_end = (type)(count);                                                            \
       item < item##_end; item += gridDim.x * (blockDim.x / (team)))

#define AP_FOR_LANES(lane, lanes, count)                                                           \
  AP_UNROLL for (int lane = 0; lane < (lanes); lane++) if (lane < (count))

/* A thread's consecutive elements, which move 16 bytes at a time if there are that many. */
template <typename T, int LANES>
struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) ap_pack {
  T lanes[LANES];
};

template <int LANES, typename T> AP_INLINE ap_pack<T, LANES> ap_load(const T *from, ap_i64 count) {
  ap_pack<T, LANES> pack = {};
  if (count == LANES)
    pack = *(const ap_pack<T, LANES> *)from;
  else
    AP_FOR_LANES(lane, LANES, count) pack.lanes[lane] = from[lane];
  return pack;
}

template <int LANES, typename T>
AP_INLINE void ap_store(T *to, const ap_pack<T, LANES> &pack, ap_i64 count) {
  if (count == LANES)
    *(ap_pack<T, LANES> *)to = pack;
  else
    AP_FOR_LANES(lane, LANES, count) to[lane] = pack.lanes[lane];
}

/* The reduction over a team, for each of its threads. A team wider than a warp is the block. */
template <typename T, int TEAM, T COMBINE(T, T)> AP_INLINE T ap_fold(T value) {
  AP_UNROLL for (int distance = (TEAM < 32 ? TEAM : 32) / 2; distance > 0; distance /= 2) {
    value = COMBINE(value, __shfl_xor_sync(AP_WARP, value, distance));
  }
  if (TEAM > 32) {
    __shared__ T of_warp[(TEAM + 31) / 32];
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

