#include "swiglu.h"

static void swiglu_gradient(const ap_gradient *g) {
  MlirValue gate = g->operands[0], up = g->operands[1];
  g->grads[0] = ap_build_op(g->builder, "toy.swiglu_grad", 3, (MlirValue[]){gate, up, g->grad}, 0,
                            NULL, NULL);
  g->grads[1] =
      ap_build_op(g->builder, "toy.swiglu", 2, (MlirValue[]){gate, g->grad}, 0, NULL, NULL);
}

ap_status declare_swiglu(MlirContext context, ap_error *err) {
  static const ap_op_spec forward = {.name = "toy.swiglu",
                                     .rule = "...,...->...",
                                     .gradient = swiglu_gradient,
                                     .formula = "$0 / (1 + ap_exp(-$0)) * $1"};
  static const ap_op_spec backward = {
      .name = "toy.swiglu_grad",
      .rule = "...,...,...->...",
      .formula = "$2 * $1 * (1 + $0 / (1 + ap_exp($0))) / (1 + ap_exp(-$0))"};
  ap_status status = ap_declare_op(context, &forward, err);
  return status == AP_OK ? ap_declare_op(context, &backward, err) : status;
}
