// RUN: autopar-opt %s --ap-micro-batch=micro-batches=2 --ap-fold-reshard | FileCheck %s
// RUN: autopar-opt %s --ap-pipeline=micro-batches=2 -o /dev/null

// Both results take the same free reshard of one sum over the batch, so one total serves them.
// CHECK: [[TOTAL:%[0-9]+]] = ap.accumulate
// CHECK-NOT: ap.accumulate
// CHECK: return [[TOTAL]], [[TOTAL]]

ap.mesh @m axes = ["x"] shape = [2]
!X = tensor<4x6xf32, #ap.dist<@m, [[], []]>>
!V = tensor<6xf32, #ap.dist<@m, [[]]>>
!Split = tensor<6xf32, #ap.dist<@m, [["x"]]>>
func.func @main(%x: !X {ap.batch}, %w: !V) -> (!Split, !Split) {
  %0 = ap.mul %x, %w : (!X, !V) -> !X
  %1 = ap.reduce %0 {kind = "sum", dims = [0]} : (!X) -> !V
  %2 = ap.reshard %1 : !V -> !Split
  %3 = ap.reshard %1 : !V -> !Split
  return %2, %3 : !Split, !Split
}
