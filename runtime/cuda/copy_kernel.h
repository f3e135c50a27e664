/* The kernel behind ap_copy, which is part of every image, and its argument. */
#ifndef AP_RUNTIME_CUDA_COPY_KERNEL_H
#define AP_RUNTIME_CUDA_COPY_KERNEL_H

#include "runtime/device/device.h"

/* Plans embed the built kernel, so a change to its parameters must change this name. */
#define AP_COPY_KERNEL_NAME "ap_copy_kernel_1"

/* A box of units, each of `width` bytes that one thread moves at once. The innermost dim comes
 * first, and strides count bytes. The kernel's source declares the same struct. */
typedef struct ap_copy_units {
  int64_t count, width, rank;
  int64_t dtype, reduction; /* -1 for no reduction */
  int64_t extents[AP_MAX_DIMS + 1], source_strides[AP_MAX_DIMS + 1],
      target_strides[AP_MAX_DIMS + 1];
} ap_copy_units;

/* Defines AP_COPY_KERNEL_NAME(const char *source, char *target, ap_copy_units units), for any
 * one-dimensional grid. */
const char *ap_copy_kernel_source(void);

/* With the fewest dims, and the widest units that every address is aligned to. */
ap_copy_units ap_copy_units_of(const ap_copy *copy);

#endif
