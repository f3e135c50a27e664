// RUN: autopar-opt %s --split-input-file --verify-diagnostics

!q = tensor<1x2x8x4xf32>
func.func @window(%q: !q) -> !q {
  // expected-error @+1 {{needs a window from 1 to 2^48, not 0}}
  %0 = ap.attention %q, %q, %q {window = 0} : (!q, !q, !q) -> !q
  return %0 : !q
}

// -----

!q = tensor<1x2x8x4xf32>
func.func @softcap(%q: !q) -> !q {
  // expected-error @+1 {{needs a softcap that is finite and above 0}}
  %0 = ap.attention %q, %q, %q {softcap = -1.0} : (!q, !q, !q) -> !q
  return %0 : !q
}

// -----

!q = tensor<1x2x8x4xf32>
func.func @one_tensor_of_ids(%q: !q, %ids: tensor<1x8xi64>) -> !q {
  // expected-error @+1 {{two tensors of ids if it has documents}}
  %0 = ap.attention %q, %q, %q, %ids {documents} : (!q, !q, !q, tensor<1x8xi64>) -> !q
  return %0 : !q
}

// -----

!q = tensor<1x2x8x4xf32>
func.func @sinks(%q: !q, %sinks: tensor<3xf32>) -> !q {
  // expected-error @+1 {{needs 2xf32 for operand 3, a sink for each head}}
  %0 = ap.attention %q, %q, %q, %sinks {sinks} : (!q, !q, !q, tensor<3xf32>) -> !q
  return %0 : !q
}

// -----

!q = tensor<1x2x8x4xf32>
func.func @method(%q: !q) -> !q {
  // expected-error @+1 {{needs its queries split into the blocks that zigzag counts}}
  %0 = ap.attention %q, %q, %q {method = "ring"} : (!q, !q, !q) -> !q
  return %0 : !q
}
