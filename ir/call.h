/* What an op asks of a vendor's library. runtime/plan/calls.h describes each call. */
#ifndef AP_IR_CALL_H
#define AP_IR_CALL_H

#include "runtime/plan/calls.h"

typedef struct ap_call_request {
  bool on_cuda, deterministic; /* given; the row's hook fills in the rest, which starts as zeros */

  const char *name;    /* NULL if the op's own kernel is to run */
  const char *refusal; /* then why, for `explain`; NULL where the target has no such library */
  char letters[AP_MAX_CALL_TENSORS][AP_MAX_DIMS + 1]; /* by the op's tensor and dim */
  int64_t numbers[AP_MAX_CALL_NUMBERS];
  int num_numbers;
  int64_t workspace_bytes; /* for the largest blocks */
} ap_call_request;

#endif
