/* A plan's kernels as one cubin for one architecture: embedded, cached, or built by NVRTC. */
#ifndef AP_RUNTIME_CUDA_IMAGE_H
#define AP_RUNTIME_CUDA_IMAGE_H

#include "runtime/plan/plan.h"

typedef struct ap_kernel_name {
  char text[32];
} ap_kernel_name;

/* What the plan's kernel number `kernel` is called in an image. */
ap_kernel_name ap_cuda_kernel_name(int64_t kernel);

/* For a GPU of this compute capability, such as 90. The bytes are in `arena`. */
AP_NODISCARD ap_status ap_cuda_image_for(const ap_plan *plan, int capability, ap_arena *arena,
                                         ap_error *err, ap_image *out_image);

#endif
