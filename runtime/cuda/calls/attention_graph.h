/* An attention call as cuDNN sees it, and its graph. Nothing here needs a device. */
#ifndef AP_RUNTIME_CUDA_CALLS_ATTENTION_GRAPH_H
#define AP_RUNTIME_CUDA_CALLS_ATTENTION_GRAPH_H

#include "runtime/cuda/calls/cudnn_graph.h"
#include "runtime/plan/calls.h"

typedef enum ap_attention_slot {
  /* The call's tensors, in its order. */
  AP_SLOT_Q,
  AP_SLOT_K,
  AP_SLOT_V,
  AP_SLOT_MASK,
  AP_SLOT_OUT,
  AP_SLOT_LSE,
  AP_SLOT_DOUT,
  AP_SLOT_DQ,
  AP_SLOT_DK,
  AP_SLOT_DV,
  /* Parts of its workspace. attention_masks.h explains the first three. */
  AP_SLOT_SAFE_MASK,
  AP_SLOT_SAFE_LSE,
  AP_SLOT_ROW_FACTS,
  AP_SLOT_ROW_SUMS,
  AP_SLOT_DQ_SUMS,
  AP_SLOT_ENGINE,
  AP_NUM_SLOTS,
} ap_attention_slot;

typedef struct ap_attention_place {
  int buffer;     /* which of the call's pointers it is in; -1 if the call has no such slot */
  int64_t offset; /* in bytes */
  /* For the call's tensors: by batch, head, row and column; 0 along a dim that the mask lacks. */
  int64_t strides[AP_CUDNN_RANK];
} ap_attention_place;

/* `kv_heads` counts only those that the rank's query heads read, and the places of k, v and their
 * gradients start at the first of them. */
typedef struct ap_attention_call {
  bool backward, causal, has_mask, deterministic;
  int64_t batch, heads, kv_heads, queries, keys, depth;
  int64_t first_query;
  float scale;
  int64_t unread_kv_bytes; /* if the rank holds other key/value heads too: the size of all of dk */
  int64_t mask_dims[AP_CUDNN_RANK]; /* of the safe mask */
  int64_t engine_bytes;             /* what is left of the workspace */
  ap_attention_place places[AP_NUM_SLOTS];
} ap_attention_call;

/* AP_INVALID for tensors that are not an attention's, and AP_UNAVAILABLE for an attention that
 * cuDNN cannot do. */
AP_NODISCARD ap_status ap_attention_read(const ap_library_call *call, bool backward, ap_error *err,
                                         ap_attention_call *out_attention);

/* `graph` starts with only its target, and the caller releases it whatever the outcome. */
AP_NODISCARD ap_status ap_attention_compile(const ap_attention_call *attention,
                                            ap_cudnn_graph *graph, ap_error *err);

#endif
