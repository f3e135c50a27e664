// One layer of six experts, of which each token chooses two.
//
//   autopar run examples/experts.mlir --mesh ep=4 --optimizer adamw --lr 0.01 --steps 20 --check
//
// It names no layout. The axis `ep` splits the tokens, and deals out the experts.

!tokens = tensor<32x16xf32>
!scores = tensor<32x6xf32>
!ids = tensor<32x2xi64>
!chosen = tensor<32x2xf32>
!rows = tensor<32x2x16xf32>
!inner = tensor<32x2x24xf32>

func.func @main(
    %x: !tokens {ap.name = "x", ap.batch},
    %labels: tensor<32xi64> {ap.name = "labels", ap.batch},
    %router: tensor<16x6xf32> {ap.name = "router", ap.param},
    %up: tensor<6x16x24xf32> {ap.name = "up", ap.param},
    %down: tensor<6x24x16xf32> {ap.name = "down", ap.param})
    -> (tensor<f32> {ap.name = "loss"}) {
  // Under --amp the router stays in f32, so that rounding changes no choice.
  %scores = ap.matmul %x, %router {ap.keep_f32} : (!tokens, tensor<16x6xf32>) -> !scores
  %ids = ap.argsort %scores {dim = 1, descending} : (!scores) -> !ids
  %best = ap.gather %scores, %ids {dim = 1} : (!scores, !ids) -> !chosen
  %shares = ap.softmax %best {dim = 1} : (!chosen) -> !chosen

  // A row for each token and choice.
  %0 = ap.reshape %x : (!tokens) -> tensor<32x1x16xf32>
  %rows = ap.broadcast %0 : (tensor<32x1x16xf32>) -> !rows
  %1 = ap.grouped_matmul %rows, %up, %ids : (!rows, tensor<6x16x24xf32>, !ids) -> !inner
  %2 = ap.silu %1 : (!inner) -> !inner
  %3 = ap.grouped_matmul %2, %down, %ids : (!inner, tensor<6x24x16xf32>, !ids) -> !rows

  %4 = ap.reshape %shares : (!chosen) -> tensor<32x2x1xf32>
  %5 = ap.mul %3, %4 : (!rows, tensor<32x2x1xf32>) -> !rows
  %y = ap.reduce %5 {kind = "sum", dims = [1]} : (!rows) -> !tokens
  %loss = ap.cross_entropy %y, %labels : (!tokens, tensor<32xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
