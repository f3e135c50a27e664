/* The parts of an attention, for its rows and for the code that builds or rewrites one. */
#ifndef AP_IR_OPS_ATTENTION_H
#define AP_IR_OPS_ATTENTION_H

#include "ir/builder.h"

/* The dims of q, k, v and the result. */
enum { AP_BATCH, AP_HEADS, AP_TOKENS, AP_DEPTH, AP_ATTENTION_DIMS };

/* What a tensor of an attention op is. Its operands come in this order, without those it lacks. */
typedef enum ap_attention_role {
  AP_Q,
  AP_K,
  AP_V,
  AP_MASK,
  AP_QUERY_DOCUMENTS,
  AP_KEY_DOCUMENTS,
  AP_SINKS,
  AP_ROW_NUMBERS,
  AP_OUT,
  AP_LSE,
  AP_DOUT,
  AP_ATTENTION_ROLES,
} ap_attention_role;

/* How the queries meet the keys of other ranks. Without a method, each rank has all keys. */
typedef enum ap_key_method { AP_KEYS_AT_HAND, AP_KEYS_GATHERED, AP_KEYS_IN_A_RING } ap_key_method;

typedef struct ap_attention_parts {
  MlirValue tensors[AP_ATTENTION_ROLES]; /* null for those that it lacks */
  bool causal;
  int64_t window; /* 0 for none, as are the next two */
  double softcap;
  int64_t zigzag; /* the blocks of the order that the queries are in; with a method, the keys too */
  ap_key_method method;
  ap_attr p, id, micro_batches;
} ap_attention_parts;

/* A gradient has the role of what it is the gradient of. */
ap_attention_role ap_attention_role_of(const ap_op *op, int tensor);
/* The operand in that role, or -1. */
int ap_attention_operand(const ap_op *op, ap_attention_role role);
static inline bool ap_attention_is_backward(const ap_op *op) {
  return op->def->min_operands > AP_MASK;
}

/* Of an ap.attention. `operands` may be NULL for its own. */
ap_attention_parts ap_attention_parts_of(const ap_op *op, const MlirValue *operands);
/* An ap.attention. */
MlirValue ap_build_attention_of(ap_builder *builder, const ap_attention_parts *parts);

/* The hooks of the rows. */
void ap_attention_expand(ap_expansion *x);
void ap_attention_gradient(ap_backward *g);
void ap_attention_kernel(ap_element *element, const ap_op *op, ap_own_kernel *out_kernel);
void ap_attention_request(const ap_op *op, ap_call_request *request);

#endif
