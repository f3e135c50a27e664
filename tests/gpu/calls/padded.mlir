// Causal attention with grouped heads and a mask for padding, on tensors that are stored as a model
// makes them: [batch, rows, heads, depth].
!q = tensor<3x21x4x16xf32>
!kv = tensor<3x21x2x16xf32>
!q_heads = tensor<3x4x21x16xf32>
!kv_heads = tensor<3x2x21x16xf32>
!mask = tensor<3x1x1x21xf32>

func.func @main(%q: !q {ap.name = "q", ap.param}, %k: !kv {ap.name = "k", ap.param},
                %v: !kv {ap.name = "v", ap.param}, %mask: !mask {ap.name = "mask"},
                %weights: !q {ap.name = "weights"})
    -> (tensor<f32> {ap.name = "loss"}, !q {ap.name = "out"}) {
  %0 = ap.transpose %q {perm = [0, 2, 1, 3]} : (!q) -> !q_heads
  %1 = ap.transpose %k {perm = [0, 2, 1, 3]} : (!kv) -> !kv_heads
  %2 = ap.transpose %v {perm = [0, 2, 1, 3]} : (!kv) -> !kv_heads
  %3 = ap.attention %0, %1, %2, %mask {causal} : (!q_heads, !kv_heads, !kv_heads, !mask) -> !q_heads
  %out = ap.transpose %3 {perm = [0, 2, 1, 3]} : (!q_heads) -> !q
  %4 = ap.mul %out, %weights : (!q, !q) -> !q
  %loss = ap.reduce %4 {kind = "sum", dims = [0, 1, 2, 3]} : (!q) -> tensor<f32>
  return %loss, %out : tensor<f32>, !q
}
