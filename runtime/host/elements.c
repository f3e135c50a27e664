#include "runtime/host/elements.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "base/checked.h"

/* Small enough that a tile stays in the first-level cache. */
enum { TILE = 1024 };

void ap_floats_load(ap_dtype dtype, const void *source, float *floats, int64_t count) {
  if (dtype == AP_F32) {
    memcpy(floats, source, (size_t)count * sizeof *floats);
    return;
  }
  const uint16_t *halves = source;
#pragma omp simd
  for (int64_t i = 0; i < count; i++)
    floats[i] = ap_bf16_to_float(halves[i]);
}

void ap_floats_store(ap_dtype dtype, const float *floats, void *target, int64_t count) {
  if (dtype == AP_F32) {
    memcpy(target, floats, (size_t)count * sizeof *floats);
    return;
  }
  uint16_t *halves = target;
#pragma omp simd
  for (int64_t i = 0; i < count; i++)
    halves[i] = ap_float_to_bf16(floats[i]);
}

double ap_element_get(ap_dtype dtype, const void *data, int64_t index) {
  switch (dtype) {
  case AP_F32:
    return ((const float *)data)[index];
  case AP_BF16:
    return ap_bf16_to_float(((const uint16_t *)data)[index]);
  case AP_I64:
    return (double)((const int64_t *)data)[index];
  default:
    return ((const uint8_t *)data)[index];
  }
}

void ap_element_set(ap_dtype dtype, void *data, int64_t index, double value) {
  if (dtype == AP_F32)
    ((float *)data)[index] = (float)value;
  else
    ((uint16_t *)data)[index] = ap_float_to_bf16((float)value);
}

/* `out` may be `left` or `right`. */
typedef void combiner(const void *left, const void *right, void *out, int64_t count);

#define COMBINER(name, type, expression)                                                           \
  static void name(const void *left, const void *right, void *out, int64_t count) {                \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                      \
      type a = ((const type *)left)[i];                                                            \
      type b = ((const type *)right)[i];                                                           \
      ((type *)out)[i] = (expression);                                                             \
    }                                                                                              \
  }

COMBINER(float_sum, float, a + b)
COMBINER(float_max, float, ((a > b) | (a != a)) ? a : b)
COMBINER(float_min, float, ((a < b) | (a != a)) ? a : b)
COMBINER(integer_sum, uint64_t, a + b)
COMBINER(integer_max, int64_t, a > b ? a : b)
COMBINER(integer_min, int64_t, a < b ? a : b)
COMBINER(either, uint8_t, (a | b))
COMBINER(both, uint8_t, (a & b))

/* By dtype and reduction. bf16 has been widened by then. */
static combiner *const combiners[][AP_MIN + 1] = {
    [AP_F32] = {float_sum, float_max, float_min},
    [AP_BF16] = {float_sum, float_max, float_min},
    [AP_I64] = {integer_sum, integer_max, integer_min},
    [AP_I1] = {either, either, both}};

static void *target_at(const ap_run_reduction *job, int64_t target, int64_t element) {
  return (char *)job->targets[target] + (job->target_offset + element) * ap_dtype_bytes(job->dtype);
}

void ap_reduce_runs(const ap_run_reduction *job) {
  int64_t item = ap_dtype_bytes(job->dtype);
  bool widens = job->dtype == AP_BF16;
  union {
    float floats[TILE];
    int64_t integers[TILE];
  } totals;
  float widened[TILE];
  for (int64_t done = 0; done < job->count; done += TILE) {
    int64_t count = ap_min(TILE, job->count - done);
    const void *so_far = &totals;
    for (int64_t i = 0; i < job->num_sources; i++) {
      const void *next = (const char *)job->sources[i] + (job->source_offset + done) * item;
      if (widens) {
        float *floats = i == 0 ? totals.floats : widened;
        ap_floats_load(AP_BF16, next, floats, count);
        next = floats;
      }
      /* Once the last source is being read, the first target is free to take the result. */
      void *out = i == job->num_sources - 1 && !widens ? target_at(job, 0, done) : &totals;
      if (i > 0)
        combiners[job->dtype][job->reduction](so_far, next, out, count);
      so_far = i > 0 ? out : next;
    }
    for (int64_t i = 0; i < job->num_targets; i++) {
      void *target = target_at(job, i, done);
      if (widens)
        ap_floats_store(AP_BF16, so_far, target, count);
      else if (target != so_far)
        memmove(target, so_far, (size_t)(count * item));
    }
  }
}

/* An ordinary store first reads its line, and memcpy() avoids that only for far larger copies. */
void ap_copy_past_cache(void *target, const void *source, int64_t bytes) {
  int64_t done = 0;
#if defined(__SSE2__)
  enum { LINE = 64 };
  done = ap_min(bytes, (int64_t)(-(uintptr_t)target % LINE));
  memcpy(target, source, (size_t)done);
  for (; done + LINE <= bytes; done += LINE) {
    __m128i *to = (__m128i *)((char *)target + done);
    const __m128i_u *from = (const __m128i_u *)((const char *)source + done);
    for (int i = 0; i < LINE / (int)sizeof *to; i++)
      _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  _mm_sfence();
#endif
  memcpy((char *)target + done, (const char *)source + done, (size_t)(bytes - done));
}

/* The prefetcher follows each lane by itself, so more lines are on their way at once. */
void ap_copy_from_afar(void *target, const void *source, int64_t bytes) {
  enum { LINE = 64, LANES = 4, LEAST_BYTES = 64 << 10 };
  int64_t lane = bytes < LEAST_BYTES ? 0 : bytes / LANES / LINE * LINE, done = LANES * lane;
  for (int64_t at = 0; at < lane; at += LINE)
    for (int i = 0; i < LANES; i++)
      memcpy((char *)target + i * lane + at, (const char *)source + i * lane + at, LINE);
  memcpy((char *)target + done, (const char *)source + done, (size_t)(bytes - done));
}

static void copy_run(const ap_copy *copy, const char *source, char *target, int64_t count) {
  if (!copy->reduces) {
    memcpy(target, source, (size_t)(count * ap_dtype_bytes(copy->dtype)));
    return;
  }
  ap_reduce_runs(&(ap_run_reduction){.dtype = copy->dtype,
                                     .reduction = copy->reduction,
                                     .count = count,
                                     .num_sources = 2,
                                     .sources = (const void *[]){target, source},
                                     .num_targets = 1,
                                     .targets = (void *[]){target}});
}

/* Loops over the dims from `dim` to `outer`; those after them are one dense run. */
static void copy_runs(const ap_copy *copy, int dim, int outer, int64_t run, const char *source,
                      char *target) {
  if (dim == outer) {
    copy_run(copy, source, target, run);
    return;
  }
  int64_t item = ap_dtype_bytes(copy->dtype);
  for (int64_t i = 0; i < copy->extents[dim]; i++)
    copy_runs(copy, dim + 1, outer, run, source + i * copy->source_strides[dim] * item,
              target + i * copy->target_strides[dim] * item);
}

void ap_host_copy(const ap_copy *copy) {
  int64_t run = 1;
  int outer = copy->rank;
  while (outer > 0 && copy->source_strides[outer - 1] == run &&
         copy->target_strides[outer - 1] == run)
    run *= copy->extents[--outer];
  copy_runs(copy, 0, outer, run, copy->source, copy->target);
}
