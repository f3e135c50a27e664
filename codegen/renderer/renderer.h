/* Turns the kernels of ir/kernel.h into source text, for each target. Free of MLIR.
 *
 * Equal kernels give equal text, so that identical layers share one. */
#ifndef AP_CODEGEN_RENDERER_RENDERER_H
#define AP_CODEGEN_RENDERER_RENDERER_H

#include "ir/kernel.h"
#include "runtime/plan/plan.h"

enum { AP_MAX_LAUNCHES = 4 };

/* Launched in order, each with the same buffers and cuts. Scratch space, if any, is one more
 * buffer after the others. */
typedef struct ap_launches {
  int count;
  ap_kernel kernels[AP_MAX_LAUNCHES];
  int64_t scratch_bytes;
} ap_launches;

/* Text is allocated in `arena`. */
typedef struct ap_renderer {
  const char *(*prelude)(ap_arena *arena); /* NULL if memory ran out */
  ap_status (*loops)(const ap_loops *loops, ap_arena *arena, ap_error *err, ap_launches *out);
  ap_status (*attention)(const ap_attention *attention, ap_arena *arena, ap_error *err,
                         ap_launches *out);
  ap_status (*scatter)(const ap_scatter *scatter, ap_arena *arena, ap_error *err, ap_launches *out);
  ap_status (*slices)(const ap_slices *slices, ap_arena *arena, ap_error *err, ap_launches *out);
} ap_renderer;

const ap_renderer *ap_renderer_of(ap_target target);

#endif
