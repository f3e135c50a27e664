// What --amp leaves in f32.
// RUN: autopar-opt %s --split-input-file --ap-amp | FileCheck %s
// RUN: autopar-opt %s --split-input-file --ap-amp --ap-autodiff | FileCheck %s --check-prefix=GRADIENT

!t = tensor<8x8xf32>

// CHECK-LABEL: @mixed
func.func @mixed(%x: !t, %w: !t {ap.param}, %b: tensor<8xf32> {ap.param}, %keep: tensor<8x8xi1>)
    -> tensor<f32> {
  %half = ap.constant {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %least = ap.constant {value = dense<0xFF7FFFFF> : tensor<f32>} : () -> tensor<f32>
  %0 = ap.matmul %x, %w : (!t, !t) -> !t
  // A bias and a number keep the product's type.
  // CHECK: ap.add
  // CHECK-NEXT: ap.cast {{.*}} -> tensor<8x8xbf16>
  %1 = ap.add %0, %b : (!t, tensor<8xf32>) -> !t
  // CHECK: ap.mul
  // CHECK-NEXT: ap.cast {{.*}} -> tensor<8x8xbf16>
  %2 = ap.mul %1, %half : (!t, tensor<f32>) -> !t
  // CHECK: ap.select {{.*}} -> tensor<8x8xf32>
  // CHECK-NEXT: ap.scale {{.*}} -> tensor<8x8xf32>
  // CHECK-NEXT: ap.tanh {{.*}} -> tensor<8x8xf32>
  // CHECK-NEXT: ap.sub {{.*}} -> tensor<8x8xf32>
  // CHECK-NEXT: ap.matmul {{.*}} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  // CHECK-NOT: bf16
  %3 = ap.select %keep, %2, %least : (tensor<8x8xi1>, !t, tensor<f32>) -> !t
  %4 = ap.scale %2 {factor = -3.4e38} : (!t) -> !t
  %5 = ap.tanh %2 {ap.keep_f32} : (!t) -> !t
  %6 = ap.sub %x, %2 : (!t, !t) -> !t
  %7 = ap.matmul %2, %w {ap.keep_f32} : (!t, !t) -> !t
  %8 = ap.concat %3, %4, %5, %6, %7 {dim = 0} : (!t, !t, !t, !t, !t) -> tensor<40x8xf32>
  %9 = ap.reduce %8 {kind = "sum", dims = [0, 1]} : (tensor<40x8xf32>) -> tensor<f32>
  // CHECK: return
  return %9 : tensor<f32>
}

// -----

// The gradient of %w sums over dims 0 and 2, which takes a loop of products.
// GRADIENT-LABEL: @looped
// GRADIENT: ap.contract {{.*}} : (tensor<3x2x5x4xbf16>, tensor<3x2x5x4xbf16>) -> tensor<2x4x4xf32>
func.func @looped(%x: tensor<3x2x5x4xf32>, %w: tensor<2x4x4xf32> {ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %w : (tensor<3x2x5x4xf32>, tensor<2x4x4xf32>) -> tensor<3x2x5x4xf32>
  %1 = ap.reduce %0 {kind = "sum", dims = [0, 1, 2, 3]} : (tensor<3x2x5x4xf32>) -> tensor<f32>
  return %1 : tensor<f32>
}
