// Products and activations become bf16. Weights, their gradients and the loss stay f32.
// RUN: autopar-opt %s --ap-amp | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --ap-amp --ap-autodiff | FileCheck %s --check-prefix=GRADIENT
// RUN: not autopar-opt %s --ap-propagate --ap-amp 2>&1 | FileCheck %s --check-prefix=LATE

// GRADIENT: ap.contract {{.*}} : (tensor<8x8xbf16{{.*}}, tensor<8x8xbf16
// GRADIENT: ap.param_grad %arg1, {{.*}} : tensor<8x8xf32{{.*}}, tensor<8x8xf32
// LATE: --amp comes too late

ap.mesh @m axes = ["dp"] shape = [2]
!t = tensor<8x8xf32>

// CHECK: %arg1: tensor<8x8xf32> {ap.param}
func.func @main(%x: !t {ap.batch}, %w: !t {ap.param}, %labels: tensor<8xi64> {ap.batch})
    -> tensor<f32> {
  // CHECK-DAG: %[[X:.*]] = ap.cast %arg0 {ap.scope = "linear"} : {{.*}} -> tensor<8x8xbf16>
  // CHECK-DAG: %[[W:.*]] = ap.cast %arg1 {ap.scope = "linear"} : {{.*}} -> tensor<8x8xbf16>
  // CHECK: %[[Y:.*]] = ap.matmul %[[X]], %[[W]] {{.*}} -> tensor<8x8xbf16>
  %0 = ap.matmul %x, %w {ap.scope = "linear"} : (!t, !t) -> !t
  // CHECK-NEXT: %[[Z:.*]] = ap.silu %[[Y]] : (tensor<8x8xbf16>) -> tensor<8x8xbf16>
  %1 = ap.silu %0 : (!t) -> !t
  // CHECK-NEXT: ap.cross_entropy %[[Z]], %arg2 : {{.*}} -> tensor<f32>
  %2 = ap.cross_entropy %1, %labels : (!t, tensor<8xi64>) -> tensor<f32>
  return %2 : tensor<f32>
}
