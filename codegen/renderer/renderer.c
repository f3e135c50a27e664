/* Chooses a target's renderer. */
#include "codegen/renderer/targets.h"

const ap_renderer *ap_renderer_of(ap_target target) {
  return target == AP_TARGET_CUDA ? &ap_cuda_renderer : &ap_cpu_renderer;
}
