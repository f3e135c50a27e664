/* An attention call as cuDNN sees it, and its graph. Nothing here needs a device. */
#ifndef AP_RUNTIME_CUDA_CALLS_ATTENTION_GRAPH_H
#define AP_RUNTIME_CUDA_CALLS_ATTENTION_GRAPH_H

#include "runtime/cuda/calls/cudnn_graph.h"
#include "runtime/plan/calls.h"

/* In a ragged batch, these tensors and their gradients each have a table of offsets. */
enum { AP_Q_OFFSETS, AP_K_OFFSETS, AP_V_OFFSETS, AP_OUT_OFFSETS, AP_LSE_OFFSETS, AP_NUM_OFFSETS };
/* From one table to the next. Each has an entry for the end, and is aligned. */
static inline int64_t ap_offsets_stride(int64_t documents) { return ap_round_up(documents + 1, 2); }

typedef enum ap_attention_slot {
  /* The call's tensors, in its order, but for the ids. */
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
  /* The call's own, where a piece has its lse, dk and dv in the workspace. */
  AP_SLOT_WHOLE_LSE,
  AP_SLOT_WHOLE_DK,
  AP_SLOT_WHOLE_DV,
  /* With documents: the call's ids, and then parts of its workspace. */
  AP_SLOT_QUERY_IDS,
  AP_SLOT_KEY_IDS,
  AP_SLOT_SPANS, /* the keys of each token's document; then whether each row is out of order */
  AP_SLOT_LENGTHS,
  AP_SLOT_OFFSETS,
  AP_SLOT_PACKED = AP_SLOT_OFFSETS + AP_NUM_OFFSETS, /* a copy of each tensor up to dv */
  AP_SLOT_HEAD_DK = AP_SLOT_PACKED + AP_SLOT_DV + 1, /* before the sum over a group of heads */
  AP_SLOT_HEAD_DV,
  /* More of the workspace. */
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

/* cuDNN knows one diagonal. So the two halves of a block in zigzag order are two pieces, each with
 * the keys that it sees, of which it may have none. Any other call is one piece.
 *
 * `kv_heads` counts only those that the rank's query heads read, and the places of k, v and their
 * gradients start at the first of them. */
enum { AP_MAX_ATTENTION_PIECES = 2 };
typedef struct ap_attention_call {
  bool backward, causal, has_mask, has_documents, deterministic, is_partial;
  int64_t batch, heads, kv_heads, queries, keys, depth, value_depth;
  int64_t first_query, window; /* query i stands where key first_query + i does */
  float scale, softcap;
  int64_t cleared_bytes[2]; /* all of the call's dk and dv, if the pieces do not write them all */
  int64_t mask_dims[AP_CUDNN_RANK]; /* of the safe mask */
  int64_t engine_bytes;             /* what is left of the workspace */
  ap_attention_place places[AP_NUM_SLOTS];
} ap_attention_call;

/* These three are for the call's tensors. */
static inline bool ap_slot_is_of_keys(int slot) {
  return slot == AP_SLOT_K || slot == AP_SLOT_V || slot == AP_SLOT_DK || slot == AP_SLOT_DV;
}
static inline bool ap_slot_has_value_depth(int slot) {
  return slot != AP_SLOT_Q && slot != AP_SLOT_K && slot != AP_SLOT_DQ && slot != AP_SLOT_DK;
}
static inline int64_t ap_slot_depth(const ap_attention_call *a, int slot) {
  return slot == AP_SLOT_LSE ? 1 : ap_slot_has_value_depth(slot) ? a->value_depth : a->depth;
}

typedef struct ap_attention_pieces {
  int count;
  ap_attention_call at[AP_MAX_ATTENTION_PIECES];
} ap_attention_pieces;

/* AP_INVALID for tensors that are not an attention's, and AP_UNAVAILABLE for an attention that
 * cuDNN cannot do. */
AP_NODISCARD ap_status ap_attention_read(const ap_library_call *call, bool backward, ap_error *err,
                                         ap_attention_pieces *out_pieces);

/* Of a piece that has keys. `graph` starts with only its target, and the caller releases it
 * whatever the outcome. */
AP_NODISCARD ap_status ap_attention_compile(const ap_attention_call *attention,
                                            ap_cudnn_graph *graph, ap_error *err);

#endif
