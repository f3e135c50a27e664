// With a p, attention draws a mask: two are never merged, and each shares its id with its gradient.
// RUN: split-file %s %t
// RUN: autopar-opt %t/good.mlir --cse --ap-autodiff | autopar-opt | FileCheck %s
// CHECK: ap.attention_forward %arg0, %arg0, %arg0, %[[FIRST:.*]] {{{.*}}id = 0 : i64, p = 2.5
// CHECK: ap.attention_forward %arg0, %arg0, %arg0, %[[SECOND:.*]] {{{.*}}id = 1 : i64, p = 2.5
// CHECK: ap.attention_forward %arg0, %arg0, %arg0 {ap.role = "forward"}
// CHECK: ap.dropout {{.*}}id = 2
// CHECK: ap.attention_backward %arg0, %arg0, %arg0, %[[SECOND]], {{.*}}id = 1
// CHECK: ap.attention_backward %arg0, %arg0, %arg0, %[[FIRST]], {{.*}}id = 0

// RUN: autopar-opt %t/bad.mlir --split-input-file --verify-diagnostics

//--- good.mlir
!q = tensor<2x2x3x4xf32>
func.func @main(%q: !q {ap.param}) -> tensor<f32> {
  %0 = ap.attention %q, %q, %q {p = 0.25} : (!q, !q, !q) -> !q
  %1 = ap.attention %q, %q, %q {p = 0.25} : (!q, !q, !q) -> !q
  %2 = ap.attention %q, %q, %q : (!q, !q, !q) -> !q
  %3 = ap.dropout %2 {p = 0.25} : (!q) -> !q
  %4 = ap.concat %0, %1, %3 {dim = 0} : (!q, !q, !q) -> tensor<6x2x3x4xf32>
  %5 = ap.reduce %4 {kind = "sum", dims = [0, 1, 2, 3]} : (tensor<6x2x3x4xf32>) -> tensor<f32>
  return %5 : tensor<f32>
}

//--- bad.mlir
!q = tensor<2x2x3x4xf32>
func.func @main(%q: !q) {
  // expected-error @+1 {{needs a p from 0 to 1}}
  %0 = ap.attention %q, %q, %q {p = 1.5} : (!q, !q, !q) -> !q
  return
}
// -----
!q = tensor<2x2x3x4xf32>
func.func @main(%q: !q) {
  // expected-error @+1 {{and then row numbers if it has a p}}
  %0:2 = ap.attention_forward %q, %q, %q {p = 0.5} : (!q, !q, !q) -> (!q, tensor<2x2x3xf32>)
  return
}
// -----
!q = tensor<2x2x3x4xf32>
func.func @main(%q: !q, %rows: tensor<2x2xi64>) {
  // expected-error @+1 {{a row number for each query}}
  %0:2 = ap.attention_forward %q, %q, %q, %rows {p = 0.5}
      : (!q, !q, !q, tensor<2x2xi64>) -> (!q, tensor<2x2x3xf32>)
  return
}
