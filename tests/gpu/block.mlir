// One transformer block with sizes that divide badly, to reach every kind of kernel.
func.func @main(%ids: tensor<6x37xi64> {ap.name = "ids", ap.batch},
                %labels: tensor<6x37xi64> {ap.name = "labels", ap.batch},
                %table: tensor<101x64xf32> {ap.name = "table", ap.param},
                %gain: tensor<64xf32> {ap.name = "gain", ap.param},
                %query: tensor<64x64xf32> {ap.name = "query", ap.param},
                %key: tensor<64x64xf32> {ap.name = "key", ap.param},
                %up: tensor<64x90xf32> {ap.name = "up", ap.param},
                %down: tensor<90x64xf32> {ap.name = "down", ap.param})
    -> (tensor<f32> {ap.name = "loss"}, tensor<6x37x64xf32> {ap.name = "hidden"}) {
  %x = ap.embedding %table, %ids : (tensor<101x64xf32>, tensor<6x37xi64>) -> tensor<6x37x64xf32>
  %normed = ap.rms_norm %x, %gain {eps = 1.0e-05} : (tensor<6x37x64xf32>, tensor<64xf32>) -> tensor<6x37x64xf32>

  %q0 = ap.matmul %normed, %query : (tensor<6x37x64xf32>, tensor<64x64xf32>) -> tensor<6x37x64xf32>
  %q1 = ap.reshape %q0 : (tensor<6x37x64xf32>) -> tensor<6x37x4x16xf32>
  %q = ap.transpose %q1 {perm = [0, 2, 1, 3]} : (tensor<6x37x4x16xf32>) -> tensor<6x4x37x16xf32>
  %k0 = ap.matmul %normed, %key : (tensor<6x37x64xf32>, tensor<64x64xf32>) -> tensor<6x37x64xf32>
  %k1 = ap.reshape %k0 : (tensor<6x37x64xf32>) -> tensor<6x37x4x16xf32>
  %k = ap.transpose %k1 {perm = [0, 2, 1, 3]} : (tensor<6x37x4x16xf32>) -> tensor<6x4x37x16xf32>
  %v = ap.tanh %k : (tensor<6x4x37x16xf32>) -> tensor<6x4x37x16xf32>
  %a0 = ap.attention %q, %k, %v {causal} : (tensor<6x4x37x16xf32>, tensor<6x4x37x16xf32>, tensor<6x4x37x16xf32>) -> tensor<6x4x37x16xf32>
  %a1 = ap.transpose %a0 {perm = [0, 2, 1, 3]} : (tensor<6x4x37x16xf32>) -> tensor<6x37x4x16xf32>
  %mixed = ap.reshape %a1 : (tensor<6x37x4x16xf32>) -> tensor<6x37x64xf32>

  %wide = ap.matmul %mixed, %up : (tensor<6x37x64xf32>, tensor<64x90xf32>) -> tensor<6x37x90xf32>
  %active = ap.gelu %wide : (tensor<6x37x90xf32>) -> tensor<6x37x90xf32>
  %dropped = ap.dropout %active {p = 0.1} : (tensor<6x37x90xf32>) -> tensor<6x37x90xf32>
  %narrow = ap.matmul %dropped, %down : (tensor<6x37x90xf32>, tensor<90x64xf32>) -> tensor<6x37x64xf32>
  %hidden = ap.add %x, %narrow : (tensor<6x37x64xf32>, tensor<6x37x64xf32>) -> tensor<6x37x64xf32>

  %logits = ap.matmul %hidden, %table {transpose_b} : (tensor<6x37x64xf32>, tensor<101x64xf32>) -> tensor<6x37x101xf32>
  %loss = ap.cross_entropy %logits, %labels : (tensor<6x37x101xf32>, tensor<6x37xi64>) -> tensor<f32>
  return %loss, %hidden : tensor<f32>, tensor<6x37x64xf32>
}
