// RUN: autopar-opt %s --split-input-file --ap-simplify | FileCheck %s

// Positions become a causal window and ids documents. Padding stays, with one element for each key.
// CHECK-LABEL: func.func @packed
// CHECK-NOT: 8x8x
// CHECK: %[[MASK:.*]] = ap.select %arg2, {{.*}} -> tensor<2x1x1x8xf32>
// CHECK-NEXT: ap.attention %arg0, %arg0, %arg0, %[[MASK]], %arg1, %arg1 {causal, documents, window = 3 : i64}
!q = tensor<2x2x8x4xf32>
!all = tensor<2x1x8x8xi1>
func.func @packed(%q: !q, %ids: tensor<2x8xi64>, %kept: tensor<2x1x1x8xi1>) -> !q {
  %i = ap.iota {dim = 0} : () -> tensor<8x1xi64>
  %j = ap.iota {dim = 0} : () -> tensor<8xi64>
  %three = ap.constant {value = dense<3> : tensor<i64>} : () -> tensor<i64>
  %behind = ap.sub %i, %j : (tensor<8x1xi64>, tensor<8xi64>) -> tensor<8x8xi64>
  %near = ap.compare %behind, %three {kind = "lt"} : (tensor<8x8xi64>, tensor<i64>) -> tensor<8x8xi1>
  %past = ap.compare %j, %i {kind = "le"} : (tensor<8xi64>, tensor<8x1xi64>) -> tensor<8x8xi1>
  %of_q = ap.reshape %ids : (tensor<2x8xi64>) -> tensor<2x1x8x1xi64>
  %of_k = ap.reshape %ids : (tensor<2x8xi64>) -> tensor<2x1x1x8xi64>
  %same = ap.compare %of_k, %of_q {kind = "eq"} : (tensor<2x1x1x8xi64>, tensor<2x1x8x1xi64>) -> !all
  %0 = ap.and %same, %near : (!all, tensor<8x8xi1>) -> !all
  %1 = ap.and %0, %past : (!all, tensor<8x8xi1>) -> !all
  %2 = ap.and %1, %kept : (!all, tensor<2x1x1x8xi1>) -> !all
  %zero = ap.constant {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %hidden = ap.constant {value = dense<0xFF800000> : tensor<f32>} : () -> tensor<f32>
  %mask = ap.select %2, %zero, %hidden : (!all, tensor<f32>, tensor<f32>) -> tensor<2x1x8x8xf32>
  %out = ap.attention %q, %q, %q, %mask : (!q, !q, !q, tensor<2x1x8x8xf32>) -> !q
  return %out : !q
}

// -----

// A query that may not see itself is under no causal mask.
// CHECK-LABEL: func.func @strictly_before
// CHECK: ap.attention %arg0, %arg0, %arg0, %{{[0-9]+}} : ({{.*}}tensor<8x8xf32>)
!q = tensor<2x2x8x4xf32>
func.func @strictly_before(%q: !q) -> !q {
  %i = ap.iota {dim = 0} : () -> tensor<8x1xi64>
  %j = ap.iota {dim = 0} : () -> tensor<8xi64>
  %past = ap.compare %j, %i {kind = "lt"} : (tensor<8xi64>, tensor<8x1xi64>) -> tensor<8x8xi1>
  %zero = ap.constant {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %hidden = ap.constant {value = dense<0xFF800000> : tensor<f32>} : () -> tensor<f32>
  %mask = ap.select %past, %zero, %hidden : (tensor<8x8xi1>, tensor<f32>, tensor<f32>) -> tensor<8x8xf32>
  %out = ap.attention %q, %q, %q, %mask : (!q, !q, !q, tensor<8x8xf32>) -> !q
  return %out : !q
}
