/* docs/reference/clusters.md links the sources, which are named here by a word each.
 *
 *   datasheet     NVIDIA's figures for the SXM parts, without sparsity
 *   Bekman        measured all-reduces, from "Machine Learning Engineering"
 *   Calculon      efficiency by size, and the share of a GPU that NCCL takes
 *   FlashAttention  the shares of the peak that attention reaches, which bound the rates here
 *   NCCL          the latency of a network hop in its tuner
 *   AutoParallel  the share of the peak that products reach, and the least time of a kernel */
#include "timing/cluster.h"

/* Large work reaches the rate, and smaller work falls off by Calculon's efficiencies. */
#define BY_SIZE(rate)                                                                              \
  {                                                                                                \
    3, {                                                                                           \
      {1e9, 0.6 / 0.95 * (rate)}, {16e9, 0.9 / 0.95 * (rate)}, { 128e9, (rate) }                   \
    }                                                                                              \
  }
/* AutoParallel's share of the peak. The best product of a search over shapes gets 0.8 or more, but
 * a model's own do not. */
#define PRODUCTS(peak) BY_SIZE(0.7 * (peak))
/* Calculon's efficiencies, of the datasheet's bandwidth. */
#define KERNELS(peak)                                                                              \
  {                                                                                                \
    3, {                                                                                           \
      {1e6, 0.6 * (peak)}, {10e6, 0.75 * (peak)}, { 100e6, 0.9 * (peak) }                          \
    }                                                                                              \
  }
/* Bekman's bus GB/s for all-reduces of 32 KiB, 1 MiB, 16 MiB, 128 MiB, 1 GiB and 8 GiB on eight
 * GPUs. A step of the ring moves an eighth of that. */
#define LINK(a, b, c, d, e, f)                                                                     \
  {                                                                                                \
    6, {                                                                                           \
      {0x1p12, (a) * 1e9}, {0x1p17, (b) * 1e9}, {0x1p21, (c) * 1e9}, {0x1p24, (d) * 1e9},          \
          {0x1p27, (e) * 1e9}, {0x1p30, (f) * 1e9}                                                 \
    }                                                                                              \
  }

/* The peaks are the datasheet's. Attention in f32 has no tensor cores, and is taken to reach the
 * same share of that peak as in bf16. */
#define GPU(gigabytes, f32, tf32, bf16, attends, bandwidth, network_gigabits)                      \
  .ranks_per_node = 8, .memory_bytes = (gigabytes) * 1e9,                                          \
  .reserved_bytes = 2e9, /* an allowance for the CUDA context, NCCL and cuBLAS */                  \
      .peak_flops = {(f32), (tf32), (bf16)},                                                       \
  .products = {PRODUCTS(f32), PRODUCTS(tf32), PRODUCTS(bf16)},                                     \
  .attention = {BY_SIZE((f32) * (attends) / (bf16)), BY_SIZE((f32) * (attends) / (bf16)),          \
                BY_SIZE(attends)},                                                                 \
  .kernels = KERNELS(bandwidth),                                                                   \
  .network_bytes_per_second = 0.9 * (network_gigabits) * 1e9 / 8, /* Calculon's efficiency */      \
      .network_seconds = 14e-6,                                   /* NCCL */                       \
      .launch_seconds = 7e-6,                                     /* AutoParallel */               \
      .contention = 0.15                                          /* Calculon */

/* Bekman's H200 curve uses NVLS, which only all-reduces have, so it stops at his rate for a ring.
 */
#define HOPPER_LINK LINK(1.44, 39.9, 219.9, 367.2, 367.2, 367.2)

static const ap_cluster presets[] = {
    /* Rounded from `autopar probe` on a server core with AVX2 kernels. */
    {.name = "cpu",
     .ranks_per_node = 64,
     .memory_bytes = 64e9,
     .peak_flops = {80e9, 80e9, 80e9},
     .products = {{2, {{1e6, 75e9}, {5e8, 80e9}}},
                  {2, {{1e6, 75e9}, {5e8, 80e9}}},
                  {2, {{1e6, 40e9}, {5e8, 75e9}}}},
     .attention = {{1, {{3e6, 100e9}}}, {1, {{3e6, 100e9}}}, {1, {{3e6, 100e9}}}},
     .kernels = {1, {{1e5, 25e9}}},
     .link = {2, {{2e3, 2e9}, {1e5, 15e9}}},
     .network_bytes_per_second = 1e9,
     .network_seconds = 50e-6},
    /* FlashAttention-2 gets 50% to 73%. A DGX has a port of 200 Gb/s for each GPU, and later 400.
     */
    {.name = "a100",
     GPU(80, 19.5e12, 156e12, 312e12, 180e12, 2.0e12, 200),
     .link = LINK(1.31, 18.0, 106.2, 176.9, 229.0, 234.6)},
    /* FlashAttention-2 gets 35%, and FlashAttention-3 up to 75%. */
    {.name = "h100", GPU(80, 67e12, 494.5e12, 989e12, 480e12, 3.35e12, 400), .link = HOPPER_LINK},
    {.name = "h200", GPU(141, 67e12, 494.5e12, 989e12, 480e12, 4.8e12, 400), .link = HOPPER_LINK},
    /* Attention is taken to reach the H100's share of the peak. */
    {.name = "b200",
     GPU(180, 80e12, 1125e12, 2250e12, 1090e12, 8.0e12, 400),
     .link = LINK(1.20, 36.1, 255.0, 568.4, 682.2, 682.2)},
};

const ap_cluster *ap_preset_cluster(int index) {
  return index < AP_COUNT(presets) ? &presets[index] : NULL;
}

const ap_cluster *ap_default_cluster(ap_target target) {
  enum { CPU, H100 = 2 };
  return &presets[target == AP_TARGET_CUDA ? H100 : CPU];
}
