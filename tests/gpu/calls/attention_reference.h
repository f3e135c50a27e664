/* Attention and its gradients in double, by the definition in ir/kernel.h. */
#ifndef AP_TESTS_GPU_CALLS_ATTENTION_REFERENCE_H
#define AP_TESTS_GPU_CALLS_ATTENTION_REFERENCE_H

#include "runtime/plan/calls.h"

enum { Q, K, V, MASK, OUT, LSE, DOUT, DQ, DK, DV, NUM_ROLES };

/* The tensors of a backward call. Without a mask, its values are NULL. */
typedef struct attention_values {
  bool causal;
  ap_strided tensors[NUM_ROLES];
  double *values[NUM_ROLES];
  double *ids[2]; /* of the queries' and the keys' documents, dense; or NULL */
} attention_values;

/* From q, k, v, the mask and dout. The others start as zeros. */
void attention_reference(const attention_values *a);

#endif
