// Attention over packed documents. k and v are stored with the tokens outermost, and q is not.
!q = tensor<2x4x200x16xf32>
!kv = tensor<2x200x2x16xf32>
!kv_heads = tensor<2x2x200x16xf32>
!ids = tensor<2x200xi64>

func.func @main(%q: !q {ap.name = "q", ap.param}, %k: !kv {ap.name = "k", ap.param},
                %v: !kv {ap.name = "v", ap.param}, %sinks: tensor<4xf32> {ap.name = "sinks", ap.param},
                %ids: !ids {ap.name = "ids"}, %weights: !q {ap.name = "weights"})
    -> (tensor<f32> {ap.name = "loss"}, !q {ap.name = "out"}) {
  %0 = ap.transpose %k {perm = [0, 2, 1, 3]} : (!kv) -> !kv_heads
  %1 = ap.transpose %v {perm = [0, 2, 1, 3]} : (!kv) -> !kv_heads
  %out = ap.attention %q, %0, %1, %ids, %ids, %sinks {causal, window = 90, documents, sinks}
      : (!q, !kv_heads, !kv_heads, !ids, !ids, tensor<4xf32>) -> !q
  %2 = ap.mul %out, %weights : (!q, !q) -> !q
  %loss = ap.reduce %2 {kind = "sum", dims = [0, 1, 2, 3]} : (!q) -> tensor<f32>
  return %loss, %out : tensor<f32>, !q
}
