// A two-layer classifier, trained on four ranks with data and tensor parallelism.
//
//   autopar explain examples/mlp.mlir --optimizer adamw
//   autopar run     examples/mlp.mlir --optimizer adamw --lr 0.01 --steps 20 --check
//
// The function is the work of one device, and its shapes are global. Three layouts are all that it
// says about the ranks. The compiler decides the others, and adds the gradients and collectives.

ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]

// A layout lists, for each dim, the mesh axes that split it. The other axes hold copies.
#batch = #ap.dist<@m, [["dp"], []]>
#columns = #ap.dist<@m, [[], ["tp"]]>
#rows = #ap.dist<@m, [["tp"], []]>

func.func @main(
    %x: tensor<32x16xf32, #batch> {ap.name = "x", ap.batch},
    %labels: tensor<32xi64> {ap.name = "labels", ap.batch},
    %up: tensor<16x64xf32, #columns> {ap.name = "up", ap.param},
    %down: tensor<64x10xf32, #rows> {ap.name = "down", ap.param})
    -> (tensor<f32> {ap.name = "loss"}) {
  // Each rank multiplies 16 of the rows by 32 of the columns, with no communication.
  %wide = ap.matmul %x, %up
      : (tensor<32x16xf32, #batch>, tensor<16x64xf32, #columns>) -> tensor<32x64xf32>
  %hidden = ap.gelu %wide : (tensor<32x64xf32>) -> tensor<32x64xf32>

  // This product sums over a split dim, so each rank gets an addend of the logits.
  %logits = ap.matmul %hidden, %down
      : (tensor<32x64xf32>, tensor<64x10xf32, #rows>) -> tensor<32x10xf32>

  // The loss is not linear in the logits, so the addends are summed over tp before it.
  %loss = ap.cross_entropy %logits, %labels : (tensor<32x10xf32>, tensor<32xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
