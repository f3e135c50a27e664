// The backward pass of a matching scope first runs again what it needs, with the same mask.
// RUN: autopar-opt %s --ap-recompute='recompute=layers.*' | autopar-opt --cse | FileCheck %s
// RUN: not autopar-opt %s --ap-recompute='recompute=blocks.*' 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: --recompute 'blocks.*' matches no ap.scope

!t = tensor<8x8xf32>

// CHECK: ap.dropout {{.*}}"forward"{{.*}} id = [[MASK:[0-9]+]]
// CHECK: %[[KEPT:.*]] = ap.exp {{.*}}"forward"
// CHECK-NOT: ap.exp
// CHECK: ap.mul %{{.*}}, %[[KEPT]] {ap.role = "backward", ap.scope = "head"}
// CHECK: %[[A:.*]] = ap.matmul %arg0, %arg1 {ap.role = "backward", ap.scope = "layers.0.linear", ap.segment
// CHECK: %[[B:.*]] = ap.dropout %[[A]] {ap.role = "backward"{{.*}} id = [[MASK]]
// CHECK: ap.silu_grad %{{.*}}, %[[B]]
func.func @main(%x: !t, %w: !t {ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %w {ap.scope = "layers.0.linear"} : (!t, !t) -> !t
  %1 = ap.dropout %0 {p = 0.5, ap.scope = "layers.0.act"} : (!t) -> !t
  %2 = ap.silu %1 {ap.scope = "layers.0.act"} : (!t) -> !t
  %3 = ap.exp %2 {ap.scope = "head"} : (!t) -> !t
  %4 = ap.reduce %3 {kind = "sum", dims = [0, 1], ap.scope = "head"} : (!t) -> tensor<f32>
  return %4 : tensor<f32>
}
