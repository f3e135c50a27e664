// Every kind of buffer. The ops after an ap.update still read the old value.
!X = tensor<8x6xf32>
!W = tensor<6x6xf32>
!V = tensor<6xf32>
!S = tensor<f32>
!N = tensor<i64>
!B = tensor<6xi1>
func.func @main(
    %x: !X {ap.name = "x", ap.batch},
    %w0: !W {ap.name = "w0", ap.param},
    %w1: !W {ap.name = "w1", ap.param},
    %w2: !W {ap.name = "w2", ap.param},
    %w3: !W {ap.name = "w3", ap.param},
    %mean: !V {ap.name = "mean", ap.buffer},        // a running mean, read by the first and last layer
    %count: !N {ap.name = "count", ap.buffer},
    %a: !V {ap.name = "a", ap.buffer},              // these two swap
    %b: !V {ap.name = "b", ap.buffer},
    %average: !W {ap.name = "average", ap.buffer},  // of a weight
    %last: !W {ap.name = "last", ap.buffer},        // a weight itself, and never read
    %hidden: !X {ap.name = "hidden", ap.buffer},    // has rows, and goes back to an earlier layer
    %peak: !V {ap.name = "peak", ap.buffer},        // straight from a reduction over the batch
    %seen: !B {ap.name = "seen", ap.buffer},
    %fixed: !V {ap.name = "fixed", ap.buffer})      // never written
    -> (!S {ap.name = "loss"}, !V {ap.name = "old_a"}) {
  %one = ap.constant {value = dense<1> : !N} : () -> !N
  %next_count = ap.add %count, %one : (!N, !N) -> !N
  ap.update %count, %next_count : !N, !N
  ap.update %a, %b : !V, !V
  ap.update %b, %a : !V, !V
  ap.update %last, %w2 : !W, !W

  %0 = ap.add %x, %hidden {ap.scope = "layers.0"} : (!X, !X) -> !X
  %1 = ap.matmul %0, %w0 {ap.scope = "layers.0"} : (!X, !W) -> !X
  %2 = ap.reduce %1 {kind = "mean", dims = [0], ap.scope = "layers.0"} : (!X) -> !V
  %3 = ap.scale %2 {factor = 0.1, ap.scope = "layers.0"} : (!V) -> !V
  %4 = ap.scale %mean {factor = 0.9, ap.scope = "layers.0"} : (!V) -> !V
  %next_mean = ap.add %4, %3 {ap.scope = "layers.0"} : (!V, !V) -> !V
  ap.update %mean, %next_mean {ap.scope = "layers.0"} : !V, !V
  %next_peak = ap.reduce %1 {kind = "max", dims = [0], ap.scope = "layers.0"} : (!X) -> !V
  ap.update %peak, %next_peak : !V, !V
  %5 = ap.sub %1, %mean {ap.scope = "layers.0"} : (!X, !V) -> !X
  %h0 = ap.tanh %5 {ap.scope = "layers.0"} : (!X) -> !X

  %6 = ap.matmul %h0, %w1 {ap.scope = "layers.1"} : (!X, !W) -> !X
  %7 = ap.mul %6, %a {ap.scope = "layers.1"} : (!X, !V) -> !X
  %h1 = ap.tanh %7 {ap.scope = "layers.1"} : (!X) -> !X
  %8 = ap.add %average, %w1 {ap.scope = "layers.1"} : (!W, !W) -> !W
  %9 = ap.add %8, %2 {ap.scope = "layers.1"} : (!W, !V) -> !W
  %next_average = ap.scale %9 {factor = 0.5, ap.scope = "layers.1"} : (!W) -> !W
  ap.update %average, %next_average : !W, !W

  %10 = ap.matmul %h1, %w2 {ap.scope = "layers.2"} : (!X, !W) -> !X
  %11 = ap.add %10, %peak {ap.scope = "layers.2"} : (!X, !V) -> !X
  %h2 = ap.tanh %11 {ap.scope = "layers.2"} : (!X) -> !X
  %12 = ap.compare %a, %b {kind = "lt", ap.scope = "layers.2"} : (!V, !V) -> !B
  %next_seen = ap.compare %seen, %12 {kind = "ne", ap.scope = "layers.2"} : (!B, !B) -> !B
  ap.update %hidden, %h2, %seen, %next_seen : !X, !X, !B, !B

  %13 = ap.matmul %h2, %w3 {ap.scope = "layers.3"} : (!X, !W) -> !X
  %14 = ap.mul %13, %mean {ap.scope = "layers.3"} : (!X, !V) -> !X
  %15 = ap.sub %14, %fixed {ap.scope = "layers.3"} : (!X, !V) -> !X
  %16 = ap.mul %15, %15 {ap.scope = "layers.3"} : (!X, !X) -> !X
  %loss = ap.reduce %16 {kind = "mean", dims = [0, 1], ap.scope = "layers.3"} : (!X) -> !S
  return %loss, %a : !S, !V
}
