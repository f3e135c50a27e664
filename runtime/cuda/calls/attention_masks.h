/* The kernels that run around cuDNN when attention has a mask or documents, or is cut into pieces.
 *
 * cuDNN promises nothing for a row whose keys are all hidden, as left padding makes them. Under
 * -infinity it may give NaN. Under a large finite value the row's log-sum-exp is too coarse to
 * normalize it, so its gradient is wrong. cuDNN therefore never sees either:
 *
 * - It gets the safe mask, a copy that is clamped to +-2^20. That changes only the *extreme* rows,
 *   those whose log-sum-exp is far from 0, and they stay extreme.
 * - After the forward pass, the extreme rows are computed again from the true mask.
 * - The backward pass gets the safe lse, which is huge in those rows, so that their weights are 0.
 *   Their gradients are added afterwards.
 *
 * Results and lse are then those of the generated kernels, so either pass can follow the other's.
 */
#ifndef AP_RUNTIME_CUDA_CALLS_ATTENTION_MASKS_H
#define AP_RUNTIME_CUDA_CALLS_ATTENTION_MASKS_H

#include "runtime/cuda/calls/attention_graph.h"
#include "runtime/cuda/device.h"

enum { AP_NUM_MASK_KERNELS = 10 };

/* Starts as {0}. */
typedef struct ap_mask_kernels {
  CUmodule module;
  CUfunction functions[AP_NUM_MASK_KERNELS];
} ap_mask_kernels;

/* Builds them with NVRTC, which cuDNN needs too, or finds them in the cache. */
AP_NODISCARD ap_status ap_mask_kernels_build(int capability, ap_arena *arena, ap_error *err,
                                             ap_image *out_image);
/* Does nothing if they are loaded. */
AP_NODISCARD ap_status ap_mask_kernels_load(ap_cuda_device *device, ap_mask_kernels *kernels,
                                            ap_error *err);
void ap_mask_kernels_unload(ap_cuda_device *device, ap_mask_kernels *kernels);

typedef struct ap_masked_run {
  ap_cuda_device *device;
  ap_stream stream;
  const ap_mask_kernels *kernels;
  const ap_attention_call *attention;
  void *const *slots;
} ap_masked_run;

/* One of these comes before cuDNN's graph. */
AP_NODISCARD ap_status ap_make_mask_safe(const ap_masked_run *run, ap_error *err);
AP_NODISCARD ap_status ap_list_documents(const ap_masked_run *run, ap_error *err);
/* After it: the extreme rows, or the tokens of the documents that were not listed. */
AP_NODISCARD ap_status ap_redo_rows(const ap_masked_run *run, ap_error *err);

/* For a piece of a block: its lse, before the backward pass; and afterwards what it has for the
 * block, which for a piece without keys is zeros and an lse of -infinity. */
AP_NODISCARD ap_status ap_enter_piece(const ap_masked_run *run, ap_error *err);
AP_NODISCARD ap_status ap_leave_piece(const ap_masked_run *run, ap_error *err);

#endif
