/* What a stand-in cubin and the stand-in driver agree on and, when read as C++, the part of CUDA C
 * that kernels may use. The NVRTC stand-in puts this very file before each source.
 *
 * Every context loads its own copy of a cubin and runs one block at a time, so plain statics serve
 * as shared memory and as threadIdx. */
#ifndef AP_TESTS_GPU_STAND_INS_KERNEL_ABI_H
#define AP_TESTS_GPU_STAND_INS_KERNEL_ABI_H

#define FAKE_CUBIN_MAGIC "stand-in cubin\n"

/* A shared object of `size` bytes follows. */
typedef struct fake_cubin_header {
  char magic[16];
  long long capability, size;
} fake_cubin_header;

typedef struct fake_index {
  unsigned x, y, z;
} fake_index;

typedef enum fake_warp_op { FAKE_SYNC, FAKE_SHUFFLE, FAKE_BALLOT } fake_warp_op;

/* Exported as `fake_machine_state`. */
typedef struct fake_machine {
  char *shared_begin, *shared_end; /* of all the cubin's __shared__ variables */
  fake_index thread, block, block_size, grid_size;
  struct fake_runner *runner;
  void (*barrier)(struct fake_runner *runner, int site);
  unsigned long long (*warp)(struct fake_runner *runner, fake_warp_op op, unsigned mask,
                             unsigned long long value, int source_lane);
  void (*misaligned)(struct fake_runner *runner);
} fake_machine;

/* Exported as `fake_kernel_NAME`. */
typedef struct fake_kernel {
  void (*call)(void **parameters);
  int max_threads;
  int num_parameters;
  const int *parameter_bytes; /* 0 for a pointer */
} fake_kernel;

#ifdef __cplusplus

#define FAKE_EXPORT __attribute__((visibility("default")))

extern "C" {
extern char __bss_start[] __attribute__((visibility("hidden")));
extern char _end[] __attribute__((visibility("hidden")));
FAKE_EXPORT fake_machine fake_machine_state = {__bss_start, _end};

/* Called by the compiler's own check of each access. */
void __ubsan_handle_type_mismatch_v1_abort(void *, void *) {
  fake_machine_state.misaligned(fake_machine_state.runner);
  __builtin_trap();
}

float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), copysignf(float, float);
float sqrtf(float), fabsf(float), rintf(float), floorf(float), expf(float), exp2f(float);
float logf(float), log2f(float), tanhf(float), erff(float);
}

#define __global__ __attribute__((noinline))
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
/* Here other threads run inside calls, which a host compiler may assume to spare such memory. */
#define __restrict__

#define threadIdx (fake_machine_state.thread)
#define blockIdx (fake_machine_state.block)
#define blockDim (fake_machine_state.block_size)
#define gridDim (fake_machine_state.grid_size)

struct __align__(16) float4 {
  float x, y, z, w;
};
struct __align__(16) uint4 {
  unsigned x, y, z, w;
};
struct __align__(8) uint2 {
  unsigned x, y;
};
struct __align__(16) longlong2 {
  long long x, y;
};

#define __syncthreads() fake_machine_state.barrier(fake_machine_state.runner, __COUNTER__)

inline void __syncwarp(unsigned mask = ~0u) {
  fake_machine_state.warp(fake_machine_state.runner, FAKE_SYNC, mask, 0, 0);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return fake_machine_state.warp(fake_machine_state.runner, FAKE_BALLOT, mask, vote != 0, 0);
}

/* `width` cuts the warp into segments, and `lane` counts within the caller's. */
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  union {
    unsigned long long bits;
    T value;
  } word = {0};
  word.value = value;
  int source = (threadIdx.x & 31 & -width) | (lane & (width - 1));
  word.bits =
      fake_machine_state.warp(fake_machine_state.runner, FAKE_SHUFFLE, mask, word.bits, source);
  return word.value;
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int lane = threadIdx.x & (width - 1);
  return __shfl_sync(mask, value, lane + (int)delta < width ? lane + delta : lane, width);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  int lane = threadIdx.x & 31, source = (lane ^ flipped) & 31;
  return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source);
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

/* Threads switch only at barriers and warp operations. */
#define FAKE_ATOMICS(T)                                                                            \
  inline T atomicCAS(T *at, T expected, T value) {                                                 \
    T old = *at;                                                                                   \
    *at = old == expected ? value : old;                                                           \
    return old;                                                                                    \
  }                                                                                                \
  inline T atomicExch(T *at, T value) { return atomicCAS(at, *at, value); }
FAKE_ATOMICS(int)
FAKE_ATOMICS(unsigned)
FAKE_ATOMICS(unsigned long long)

#endif
#endif
