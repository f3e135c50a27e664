// RUN: autopar-opt %s --ap-cut-stages=pipeline-axis=pp | FileCheck %s --check-prefix=STAGES
// RUN: autopar-opt %s --ap-optimizer='optimizer=sgd amp=bf16' | FileCheck %s --check-prefix=SKIP
// RUN: autopar-opt %s --ap-optimizer=optimizer=sgd --ap-overlap | FileCheck %s --check-prefix=LAST

// Both stages read the buffer, so each has a copy, and one next value goes to both.
// STAGES: %arg3: tensor<4x4xf32> {ap.buffer, ap.name = "b"}
// STAGES-SAME: %arg4: tensor<4x4xf32> {ap.buffer, ap.copy, ap.name = "b"}
// STAGES: ap.update %arg3, [[NEXT:%[0-9]+]] {{.*}}ap.role = "optimizer", ap.runs_on = @stage0
// STAGES-NEXT: ap.update %arg4, [[NEXT]] {{.*}}ap.role = "optimizer", ap.runs_on = @stage1

// A skipped step keeps the old value.
// SKIP: [[KEPT:%[0-9]+]] = ap.select %{{[0-9]+}}, %{{[0-9]+}}, %arg3
// SKIP-NEXT: ap.update %arg3, [[KEPT]]

// The update is written early, and runs after every op that could read the buffer.
// LAST: ap.update %arg2
// LAST: ap.update %arg3, %{{[0-9]+}} {ap.role = "optimizer"}
// LAST-NEXT: return

ap.mesh @m axes = ["pp"] shape = [2]
!T = tensor<4x4xf32>
func.func @main(%x: !T {ap.batch}, %v: !T {ap.param}, %w: !T {ap.param},
                %b: !T {ap.buffer, ap.name = "b"}) -> tensor<f32> {
  %0 = ap.matmul %x, %v : (!T, !T) -> !T
  ap.update %b, %0 : !T, !T
  %1 = ap.add %0, %b : (!T, !T) -> !T
  %2 = ap.matmul %1, %w : (!T, !T) -> !T
  %3 = ap.mul %2, %b : (!T, !T) -> !T
  %4 = ap.reduce %3 {kind = "sum", dims = [0, 1]} : (!T) -> tensor<f32>
  return %4 : tensor<f32>
}
