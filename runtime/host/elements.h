/* Converting, copying and reducing tensor elements in the host's memory. */
#ifndef AP_RUNTIME_HOST_ELEMENTS_H
#define AP_RUNTIME_HOST_ELEMENTS_H

#include <string.h>

#include "runtime/device/device.h"

static inline float ap_bf16_to_float(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* To the nearest, ties to even. */
static inline uint16_t ap_float_to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (uint16_t)((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* For f32 and bf16. */
void ap_floats_load(ap_dtype dtype, const void *source, float *floats, int64_t count);
void ap_floats_store(ap_dtype dtype, const float *floats, void *target, int64_t count);

/* One element, for code that is not in a hurry. ap_element_set() takes f32 and bf16. */
double ap_element_get(ap_dtype dtype, const void *data, int64_t index);
void ap_element_set(ap_dtype dtype, void *data, int64_t index, double value);

/* Reduces the same run of each source, in order, and stores the result in each target, which may be
 * a source too. bf16 is summed in f32, integers wrap, max and min propagate NaN, and a sum of i1 is
 * their max. */
typedef struct ap_run_reduction {
  ap_dtype dtype;
  ap_reduction reduction;
  int64_t count;
  int64_t num_sources, source_offset; /* offsets count elements */
  const void *const *sources;
  int64_t num_targets, target_offset;
  void *const *targets;
} ap_run_reduction;

void ap_reduce_runs(const ap_run_reduction *job);

/* As memcpy(), but faster where the target would not stay in the cache anyway, and where the source
 * is in another core's cache. */
void ap_copy_past_cache(void *target, const void *source, int64_t bytes);
void ap_copy_from_afar(void *target, const void *source, int64_t bytes);

/* Unless it reduces, the data need not be aligned. */
void ap_host_copy(const ap_copy *copy);

#endif
