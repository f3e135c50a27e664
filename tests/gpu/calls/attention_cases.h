/* The attentions that the tests run on the stand-ins and that the real cuDNN compiles. */
#ifndef AP_TESTS_GPU_CALLS_ATTENTION_CASES_H
#define AP_TESTS_GPU_CALLS_ATTENTION_CASES_H

#include "ir/call.h"

typedef struct attention_case {
  const char *name;
  int64_t batch, heads, kv_heads, queries, keys, depth;
  bool causal;
  const char *mask;    /* the letters of the dims that it has; NULL for no mask */
  const char *swapped; /* a 1 for each of q, k, v, out, dout, dq, dk and dv that is stored with its
                          rows before its heads */
  const char *split;   /* the letters of the dims that are cut into `parts` */
  int64_t parts, part;
  bool has_documents, is_f32, has_dropout, wants_dmask, deterministic;
} attention_case;

extern const attention_case attention_cases[];
extern const int num_attention_cases;

static inline bool has_engine(const attention_case *c, bool backward, int capability) {
  if (c->has_documents && capability / 10 != 9 && capability / 10 != 10)
    return false;
  return !backward || c->depth <= 128 || capability / 10 == 9;
}

/* What the op's row asks for. */
ap_call_request attention_request(const attention_case *c, bool backward, bool on_cuda);
/* That request, for the blocks of the rank `part`. */
ap_library_call attention_call(const attention_case *c, bool backward);

#endif
