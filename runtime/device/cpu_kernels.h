/* A plan's kernels as functions of this process. */
#ifndef AP_RUNTIME_DEVICE_CPU_KERNELS_H
#define AP_RUNTIME_DEVICE_CPU_KERNELS_H

#include "runtime/device/kernel_outline.h"

typedef void ap_cpu_kernel(void *const *buffers, const int64_t *cuts, ap_control *control,
                           void *workspace, int64_t worker, int64_t workers);

/* The libraries that a back end's plans share. Starts as {0}, and is that again once all of them
 * have released their kernels. */
typedef struct ap_kernel_shelf {
  struct ap_kernel_library *first;
} ap_kernel_shelf;

typedef struct ap_loaded_kernel {
  const struct ap_built_kernel *built;
  AP_VEC(int64_t) arguments;
} ap_loaded_kernel;

/* Starts as {0}. */
typedef struct ap_cpu_kernels {
  ap_arena arena;
  ap_kernel_shelf *shelf;
  ap_loaded_kernel *loaded; /* by kernel */
  AP_VEC(struct ap_kernel_library *) libraries;
} ap_cpu_kernels;

/* Builds what the shelf and the cache lack, with up to `cores` compilers at once. Whether or not it
 * fails, the caller ends with ap_cpu_kernels_release(). */
AP_NODISCARD ap_status ap_cpu_kernels_load(ap_cpu_kernels *kernels, ap_kernel_shelf *shelf,
                                           const ap_plan *plan, int64_t cores, ap_error *err);
void ap_cpu_kernels_release(ap_cpu_kernels *kernels);

/* The function, and in `*cuts` what it takes as those: the launch's, or a copy in `room`. */
ap_cpu_kernel *ap_cpu_kernel_for(const ap_loaded_kernel *kernel, int num_cuts, const int64_t **cuts,
                                 int64_t room[AP_FIRST_ARGUMENT + AP_MAX_KERNEL_ARGUMENTS]);

#endif
