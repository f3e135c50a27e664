/* The kernel of an op that an embedder declared, for either target. */
#ifndef AP_CODEGEN_RENDERER_SLICES_H
#define AP_CODEGEN_RENDERER_SLICES_H

#include "codegen/renderer/writer.h"

AP_NODISCARD ap_status ap_render_slices(const ap_idiom *idiom, const ap_slices *slices,
                                        ap_arena *arena, ap_error *err, ap_launches *out);

#endif
