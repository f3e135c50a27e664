/* Attention with document ids, as cuDNN's ragged batch: each document is a sequence of its own, so
 * no tile between two of them is computed.
 *
 * The graph has room for the most documents that the rows can hold, and kernels fill in their
 * lengths and offsets, so the host never waits. cuDNN gets the documents that are not short, from
 * rows whose ids are in order. The kernels of attention_masks.h compute the other tokens.
 *
 * cuDNN wants the tokens outermost, so tensors in another order pass through the workspace. */
#ifndef AP_RUNTIME_CUDA_CALLS_ATTENTION_DOCUMENTS_H
#define AP_RUNTIME_CUDA_CALLS_ATTENTION_DOCUMENTS_H

#include "runtime/cuda/calls/attention_masks.h"

/* AP_UNAVAILABLE for a call that is no ragged batch. */
AP_NODISCARD ap_status ap_documents_check(const ap_attention_call *a, ap_error *err);
/* Sets the sizes of the parts of the workspace that only documents need. */
void ap_documents_count_bytes(const ap_attention_call *a, int64_t bytes[AP_NUM_SLOTS]);
/* The sizes and strides that the graph states. */
ap_attention_call ap_documents_as_batch(const ap_attention_call *a);

AP_NODISCARD ap_status ap_documents_run(const ap_masked_run *run, ap_cudnn_graph *graph,
                                        ap_error *err);

#endif
