/* A plan's kernels as functions of this process. */
#ifndef AP_RUNTIME_DEVICE_CPU_KERNELS_H
#define AP_RUNTIME_DEVICE_CPU_KERNELS_H

#include "runtime/plan/plan.h"

typedef void ap_cpu_kernel(void *const *buffers, const int64_t *cuts, ap_control *control,
                           void *workspace, int64_t worker, int64_t workers);

/* Starts as {0}. */
typedef struct ap_cpu_kernels {
  ap_arena arena;
  ap_cpu_kernel **functions; /* by kernel */
  AP_VEC(struct ap_kernel_library *) libraries;
} ap_cpu_kernels;

/* Builds what the cache lacks, with up to `cores` compilers at once. Whether or not it fails, the
 * caller ends with ap_cpu_kernels_release(). */
AP_NODISCARD ap_status ap_cpu_kernels_load(ap_cpu_kernels *kernels, const ap_plan *plan,
                                           int64_t cores, ap_error *err);
void ap_cpu_kernels_release(ap_cpu_kernels *kernels);

#endif
