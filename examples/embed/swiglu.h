/* The framework's own op: toy.swiglu(gate, up) = gate * sigmoid(gate) * up. */
#ifndef SWIGLU_H
#define SWIGLU_H

#include <autopar/op.h>

ap_status declare_swiglu(MlirContext context, ap_error *err);

#endif
