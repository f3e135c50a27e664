/* Chooses a target's spelling. */
#include "codegen/spelling/targets.h"

const ap_spelling *ap_spelling_of(ap_target target) {
  return target == AP_TARGET_CUDA ? &ap_cuda_spelling : &ap_cpu_spelling;
}
