// Backward ops take the role, scope and mask of their forward op, and end in the param-grad list.
// RUN: autopar-opt %s --ap-autodiff | autopar-opt --ap-autodiff | FileCheck %s

!t = tensor<4x4xf32>

// CHECK-LABEL: @chain
// CHECK: %[[Y:.*]] = ap.matmul %arg0, %arg1 {ap.role = "forward", ap.scope = "linear"}
// CHECK: ap.dropout %[[Y]] {ap.role = "forward", id = [[ID:[0-9]+]]
// CHECK: %[[DY:.*]] = ap.dropout %{{.*}} {ap.role = "backward", id = [[ID]]
// No gradient is made for the input.
// CHECK-NEXT: %[[DW:.*]] = ap.contract %[[DY]], %arg0 {ap.role = "backward", ap.scope = "linear", spec = "mn,mk->kn"}
// CHECK-NEXT: ap.param_grad %arg1, %[[DW]]
// CHECK-NEXT: ap.param_grad %arg2 {ap.role = "backward"} : tensor<4x4xf32>{{$}}
// CHECK-NEXT: return
func.func @chain(%x: !t, %w: !t {ap.param}, %unused: !t {ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %w {ap.scope = "linear"} : (!t, !t) -> !t
  %1 = ap.dropout %0 {p = 0.5} : (!t) -> !t
  %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!t) -> tensor<f32>
  return %2 : tensor<f32>
}

// CHECK-LABEL: @two_uses
// CHECK-DAG: %[[A:.*]] = ap.silu_grad %{{.*}}, %arg0
// CHECK-DAG: %[[B:.*]] = ap.gelu_grad %{{.*}}, %arg0
// CHECK: %[[SUM:.*]] = ap.add %[[B]], %[[A]]
// CHECK-NEXT: ap.param_grad %arg0, %[[SUM]]
func.func @two_uses(%w: tensor<f32> {ap.param}) -> tensor<f32> {
  %0 = ap.silu %w : (tensor<f32>) -> tensor<f32>
  %1 = ap.gelu %w : (tensor<f32>) -> tensor<f32>
  %2 = ap.add %0, %1 : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %2 : tensor<f32>
}

// CHECK-LABEL: @stopped
// CHECK: ap.param_grad %arg0 {{.*}}: tensor<f32>{{$}}
// CHECK: ap.param_grad %arg1, %
func.func @stopped(%a: tensor<f32> {ap.param}, %b: tensor<f32> {ap.param}) -> tensor<f32> {
  %0 = ap.stop_gradient %a : (tensor<f32>) -> tensor<f32>
  %1 = ap.mul %0, %b : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}
