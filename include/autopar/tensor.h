/* The vocabulary that programs, plans and tensor files share. */
#ifndef AUTOPAR_TENSOR_H
#define AUTOPAR_TENSOR_H

enum { AP_MAX_DIMS = 12 };

/* Plans store these numbers. An AP_I1 element takes one byte, 0 or 1. */
typedef enum ap_dtype { AP_F32 = 0, AP_BF16 = 1, AP_I64 = 2, AP_I1 = 3 } ap_dtype;

#endif
