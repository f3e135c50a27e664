// The program of checkpoint-1/, which is from:
//   autopar run tiny.mlir --optimizer adamw --lr 0.1 --seed 5 --steps 3 --checkpoint checkpoint-1
ap.mesh @m axes = ["tp"] shape = [2]
#columns = #ap.dist<@m, [[], ["tp"]]>

func.func @main(%x: tensor<4x2xf32> {ap.name = "x", ap.batch},
                %w: tensor<2x3xf32, #columns> {ap.name = "w", ap.param})
    -> (tensor<f32> {ap.name = "loss"}) {
  %0 = ap.matmul %x, %w : (tensor<4x2xf32>, tensor<2x3xf32, #columns>) -> tensor<4x3xf32>
  %1 = ap.dropout %0 {p = 0.25} : (tensor<4x3xf32>) -> tensor<4x3xf32>
  %2 = ap.mul %1, %1 : (tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<4x3xf32>
  %3 = ap.reduce %2 {kind = "mean", dims = [0, 1]} : (tensor<4x3xf32>) -> tensor<f32>
  return %3 : tensor<f32>
}
