/* The vocabulary that programs, plans and tensor files share. */
#ifndef AUTOPAR_TENSOR_H
#define AUTOPAR_TENSOR_H

enum { AP_MAX_DIMS = 12 };

/* Plans store these numbers. An AP_I1 element takes one byte, 0 or 1. */
typedef enum ap_dtype { AP_F32 = 0, AP_BF16 = 1, AP_I64 = 2, AP_I1 = 3 } ap_dtype;

/* What a plan does with a tensor that the outside sees. Plans store these numbers. */
typedef enum ap_binding_role {
  AP_BINDING_INPUT = 0,    /* fed, and never written */
  AP_BINDING_PARAM = 1,    /* fed once, and updated in place when the plan trains */
  AP_BINDING_STATE = 2,    /* of the optimizer; starts as zeros */
  AP_BINDING_RESULT = 3,   /* when the plan trains, the first is the loss */
  AP_BINDING_GRADIENT = 4, /* named after its parameter; as it is before clipping */
  AP_BINDING_SKIPPED = 5, /* a scalar, not 0 if the step left out its update; not a listed tensor */
  AP_BINDING_BUFFER = 6, /* fed once, and written by the model itself, as batch norm's statistics */
} ap_binding_role;

#endif
