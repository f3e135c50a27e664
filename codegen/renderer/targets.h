/* The renderers that ap_renderer_of() chooses from. */
#ifndef AP_CODEGEN_RENDERER_TARGETS_H
#define AP_CODEGEN_RENDERER_TARGETS_H

#include "codegen/renderer/renderer.h"

extern const ap_renderer ap_cpu_renderer, ap_cuda_renderer;

#endif
