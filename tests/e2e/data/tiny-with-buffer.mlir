// The program of checkpoint-2.
!X = tensor<2x3xf32>
!V = tensor<3xf32>
func.func @main(%x: !X {ap.name = "x", ap.batch}, %scale: !V {ap.name = "scale"},
                %w: !V {ap.name = "w", ap.param}, %total: !V {ap.name = "total", ap.buffer})
    -> tensor<f32> {
  %scaled = ap.mul %x, %scale : (!X, !V) -> !X
  %y = ap.sub %scaled, %w : (!X, !V) -> !X
  %squares = ap.mul %y, %y : (!X, !X) -> !X
  %loss = ap.reduce %squares {kind = "mean", dims = [0, 1]} : (!X) -> tensor<f32>
  %next = ap.add %total, %w : (!V, !V) -> !V
  ap.update %total, %next : !V, !V
  return %loss : tensor<f32>
}
