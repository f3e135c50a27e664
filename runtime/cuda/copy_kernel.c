/* One kernel copies or reduces any strided box. It is bound by memory, so choosing the width, the
 * dtype and the reduction at run time, alike in all threads, costs little and builds fast. */
#include "runtime/cuda/copy_kernel.h"

_Static_assert(AP_MAX_DIMS == 12 && AP_F32 == 0 && AP_BF16 == 1 && AP_I64 == 2 && AP_SUM == 0 &&
                   AP_MAX == 1 && AP_MIN == 2,
               "the kernel's source spells these numbers");

/* A NaN in bf16 is 0x7fc0, as on the CPU; the hardware's rounding gives 0x7fff. */
const char *ap_copy_kernel_source(void) {
  return "struct ap_copy_units {\n"
         "  long long count, width, rank, dtype, reduction;\n"
         "  long long extents[13], source_strides[13], target_strides[13];\n"
         "};\n"
         "static __device__ uint4 ap_copy_load(const char *at, int width) {\n"
         "  if (width == 16) return *(const uint4 *)at;\n"
         "  uint4 unit = {0, 0, 0, 0};\n"
         "  if (width == 8) { uint2 two = *(const uint2 *)at; unit.x = two.x; unit.y = two.y; }\n"
         "  else if (width == 4) unit.x = *(const unsigned *)at;\n"
         "  else if (width == 2) unit.x = *(const unsigned short *)at;\n"
         "  else unit.x = *(const unsigned char *)at;\n"
         "  return unit;\n"
         "}\n"
         "static __device__ unsigned ap_copy_f32(unsigned old, unsigned given, int reduction) {\n"
         "  float a = __uint_as_float(old), b = __uint_as_float(given);\n"
         "  if (reduction == 0) return __float_as_uint(a + b);\n"
         "  return a != a || (reduction == 1 ? a >= b : a <= b) ? old : given;\n"
         "}\n"
         "static __device__ unsigned ap_copy_bf16(unsigned old, unsigned given, int reduction) {\n"
         "  unsigned bits = ap_copy_f32(old << 16, given << 16, reduction);\n"
         "  if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fc0u;\n"
         "  return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;\n"
         "}\n"
         "static __device__ unsigned ap_copy_word(unsigned a, unsigned b, int dtype, int how) {\n"
         "  if (dtype == 0) return ap_copy_f32(a, b, how);\n"
         "  if (dtype != 1) return how == 2 ? a & b : a | b;\n"
         "#if __CUDA_ARCH__ >= 800\n"
         "  float low = __uint_as_float(ap_copy_f32(a << 16, b << 16, how));\n"
         "  float high = __uint_as_float(ap_copy_f32(a & 0xffff0000u, b & 0xffff0000u, how));\n"
         "  asm(\"cvt.rn.bf16x2.f32 %0, %1, %2;\" : \"=r\"(a) : \"f\"(high), \"f\"(low));\n"
         "  return a & ~((low != low ? 0x3fu : 0) | (high != high ? 0x3f0000u : 0));\n"
         "#else\n"
         "  return ap_copy_bf16(a, b, how) | ap_copy_bf16(a >> 16, b >> 16, how) << 16;\n"
         "#endif\n"
         "}\n"
         "static __device__ void ap_copy_reduce(unsigned old_low, unsigned old_high,\n"
         "    unsigned &low, unsigned &high, int dtype, int reduction) {\n"
         "  if (dtype != 2) {\n"
         "    low = ap_copy_word(old_low, low, dtype, reduction);\n"
         "    high = ap_copy_word(old_high, high, dtype, reduction);\n"
         "    return;\n"
         "  }\n"
         "  unsigned long long a = (unsigned long long)old_high << 32 | old_low;\n"
         "  unsigned long long b = (unsigned long long)high << 32 | low;\n"
         "  if (reduction == 0) b += a;\n"
         "  else if (((long long)a > (long long)b) == (reduction == 1)) b = a;\n"
         "  low = (unsigned)b;\n"
         "  high = (unsigned)(b >> 32);\n"
         "}\n"
         "extern \"C\" __global__ void " AP_COPY_KERNEL_NAME
         "(const char *source, char *target, ap_copy_units units) {\n"
         "  int width = (int)units.width, outermost = (int)units.rank - 1;\n"
         "  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < units.count;\n"
         "       i += (long long)gridDim.x * blockDim.x) {\n"
         "    const char *from = source;\n"
         "    char *to = target;\n"
         "    long long rest = i;\n"
         "    for (int d = 0; d <= outermost; d++) {\n"
         "      long long outer = d == outermost ? 0 : rest / units.extents[d];\n"
         "      long long index = rest - outer * units.extents[d];\n"
         "      from += index * units.source_strides[d];\n"
         "      to += index * units.target_strides[d];\n"
         "      rest = outer;\n"
         "    }\n"
         "    uint4 unit = ap_copy_load(from, width);\n"
         "    if (units.reduction >= 0) {\n"
         "      uint4 old = ap_copy_load(to, width);\n"
         "      int dtype = (int)units.dtype, reduction = (int)units.reduction;\n"
         "      ap_copy_reduce(old.x, old.y, unit.x, unit.y, dtype, reduction);\n"
         "      ap_copy_reduce(old.z, old.w, unit.z, unit.w, dtype, reduction);\n"
         "    }\n"
         "    if (width == 16) *(uint4 *)to = unit;\n"
         "    else if (width == 8) { uint2 two = {unit.x, unit.y}; *(uint2 *)to = two; }\n"
         "    else if (width == 4) *(unsigned *)to = unit.x;\n"
         "    else if (width == 2) *(unsigned short *)to = (unsigned short)unit.x;\n"
         "    else *(unsigned char *)to = (unsigned char)unit.x;\n"
         "  }\n"
         "}\n";
}

ap_copy_units ap_copy_units_of(const ap_copy *copy) {
  /* The first dim starts as the bytes of one element. A dim that continues the last joins it. */
  int64_t element = ap_dtype_bytes(copy->dtype);
  ap_copy_units units = {.rank = 1,
                         .dtype = copy->dtype,
                         .reduction = copy->reduces ? (int64_t)copy->reduction : -1,
                         .extents = {element},
                         .source_strides = {1},
                         .target_strides = {1}};
  uint64_t addresses = (uintptr_t)copy->source | (uintptr_t)copy->target;
  for (int d = copy->rank - 1; d >= 0; d--) {
    int64_t last = units.rank - 1;
    int64_t from = copy->source_strides[d] * element, to = copy->target_strides[d] * element;
    if (from == units.source_strides[last] * units.extents[last] &&
        to == units.target_strides[last] * units.extents[last]) {
      units.extents[last] *= copy->extents[d];
    } else if (copy->extents[d] > 1) {
      units.extents[units.rank] = copy->extents[d];
      units.source_strides[units.rank] = from;
      units.target_strides[units.rank++] = to;
      addresses |= (uint64_t)from | (uint64_t)to;
    }
  }

  units.width = INT64_C(1) << __builtin_ctzll(addresses | (uint64_t)units.extents[0] | 16);
  units.extents[0] /= units.width;
  units.source_strides[0] = units.target_strides[0] = units.width;
  units.count = 1;
  for (int d = 0; d < units.rank; d++)
    units.count *= units.extents[d];
  return units;
}
