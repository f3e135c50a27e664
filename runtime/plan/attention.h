/* Which keys the queries of one rank see, and what that costs. */
#ifndef AP_RUNTIME_PLAN_ATTENTION_H
#define AP_RUNTIME_PLAN_ATTENTION_H

#include "runtime/plan/plan.h"

/* The numbers of an attention call. ap_attention in ir/kernel.h says what they mean. */
enum {
  AP_ATTENTION_CAUSAL,
  AP_ATTENTION_WINDOW,
  AP_ATTENTION_ZIGZAG,
  AP_ATTENTION_RING_STEP,
  AP_ATTENTION_SOFTCAP, /* the bits of a float */
  AP_ATTENTION_PARTIAL,
  AP_ATTENTION_NUMBERS,
};

/* An instruction's `tiles` are those, and then these. A cut counts among the instruction's, and is
 * -1 for a dim that is whole. */
enum {
  AP_TILES_BATCH = AP_ATTENTION_NUMBERS,
  AP_TILES_BATCH_CUT,
  AP_TILES_HEADS,
  AP_TILES_HEAD_CUT,
  AP_TILES_QUERIES,
  AP_TILES_QUERY_CUT,
  AP_TILES_KEYS,
  AP_TILES_HEIGHT,      /* the queries of one tile */
  AP_TILES_SCORE_FLOPS, /* of all the products, for one score */
  AP_TILES_NUMBERS,
};

/* A rank's queries or keys. Token i stands at `first` + i in the sequence, and `gap` later from
 * token `split` on. */
typedef struct ap_tokens {
  int64_t count, first, split, gap;
} ap_tokens;

/* One of the `blocks` blocks of a sequence that is in zigzag order. */
ap_tokens ap_zigzag_block(int64_t length, int64_t blocks, int64_t block);

static inline int64_t ap_token_position(const ap_tokens *tokens, int64_t index) {
  return tokens->first + index + (index >= tokens->split ? tokens->gap : 0);
}

/* The keys that some query from position `first` to `last` sees. `numbers` are a call's. */
ap_range ap_visible_keys(const int64_t *numbers, const ap_tokens *keys, int64_t first,
                         int64_t last);

/* cuDNN gets only documents of this many tokens or more, which bounds their number. */
enum { AP_SHORTEST_DOCUMENT = 64 };
static inline int64_t ap_most_documents(int64_t rows, int64_t tokens) {
  return rows * (tokens / AP_SHORTEST_DOCUMENT);
}

/* At other depths, its backward pass needs room for all tokens in each document. */
static inline bool ap_cudnn_takes_documents(int64_t rows, int64_t tokens, int64_t depth,
                                            int64_t value_depth) {
  return tokens >= AP_SHORTEST_DOCUMENT && ap_most_documents(rows, tokens) <= UINT16_MAX &&
         depth % 16 == 0 && value_depth % 16 == 0;
}

AP_NODISCARD ap_status ap_check_tiles(const ap_instruction *instruction, ap_error *err);

/* Of the tiles that the causal mask and the window leave. What documents and padding hide depends
 * on the batch, and is counted too. INT64_MAX if that overflows. */
int64_t ap_attention_flops(const ap_plan *plan, const ap_instruction *instruction, int64_t rank);

#endif
