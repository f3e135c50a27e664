// Layouts spread in both directions, by each op's rule.
// RUN: autopar-opt %s --ap-propagate | autopar-opt | FileCheck %s --implicit-check-not='xf32>'

ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]
ap.mesh @next axes = ["tp"] shape = [2] ranks = [4, 5]

!any = tensor<8x8xf32>
!batch = tensor<8x8xf32, #ap.dist<@m, [["dp"], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["tp"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["tp"]]>>
!later = tensor<8x8xf32, #ap.dist<@next, [[], ["tp"]]>>

// CHECK-LABEL: @forward
// CHECK-SAME: ap.progress = "propagated"
// CHECK-NEXT: ap.matmul {{.*}} -> tensor<8x8xf32, #m_dp_tp>
// CHECK-NEXT: ap.transpose {{.*}} -> tensor<8x8xf32, #m_tp_dp>
func.func @forward(%x: !batch, %w: !columns) -> !any {
  %0 = ap.matmul %x, %w : (!batch, !columns) -> !any
  %1 = ap.transpose %0 {perm = [1, 0]} : (!any) -> !any
  return %1 : !any
}

// CHECK-LABEL: @backward
// CHECK-SAME: %arg0: tensor<8x8xf32, #m_all_dp>, %arg1: tensor<8xf32, #m_dp>
// CHECK-NEXT: ap.add {{.*}} -> tensor<8x8xf32, #m_all_dp>
func.func @backward(%x: !any, %bias: tensor<8xf32>) -> !batch {
  %0 = ap.add %x, %bias : (!any, tensor<8xf32>) -> !any
  %1 = ap.transpose %0 {perm = [1, 0]} : (!any) -> !batch
  return %1 : !batch
}

// One weight decides the next: a column split is followed by a row split.
// CHECK-LABEL: @sideways
// CHECK-SAME: %arg2: tensor<8x8xf32, #m_tp_all>
func.func @sideways(%x: !batch, %up: !columns, %down: !any) -> !any {
  %0 = ap.matmul %x, %up : (!batch, !columns) -> !any
  %1 = ap.matmul %0, %down : (!any, !any) -> !any
  return %1 : !any
}

// The major part of a dim keeps the split, both ways.
// CHECK-LABEL: @heads
// CHECK-NEXT: ap.reshape %arg0 : {{.*}} -> tensor<8x4x2xf32, #m_all_tp_all>
// CHECK-NEXT: ap.reshape %{{[0-9]+}} : {{.*}} -> tensor<8x8xf32, #m_all_tp>
func.func @heads(%x: !columns) -> !any {
  %0 = ap.reshape %x : (!columns) -> tensor<8x4x2xf32>
  %1 = ap.reshape %0 : (tensor<8x4x2xf32>) -> !any
  return %1 : !any
}

// In a conflict, the smaller operand moves.
// CHECK-LABEL: @conflict
// CHECK-NEXT: ap.add {{.*}} {ap.computes_in = [#m_tp_all, #m_all, #m_tp_all]}
func.func @conflict(%x: !rows, %bias: tensor<8xf32, #ap.dist<@m, [["tp"]]>>) -> !any {
  %0 = ap.add %x, %bias : (!rows, tensor<8xf32, #ap.dist<@m, [["tp"]]>>) -> !any
  return %0 : !any
}

// An op runs where its weight lies.
// CHECK-LABEL: @next_mesh
// CHECK-NEXT: ap.matmul {{.*}} -> tensor<8x8xf32, #m_dp_tp>
// CHECK-NEXT: ap.matmul {{.*}} -> tensor<8x8xf32, #next_all_tp>
func.func @next_mesh(%x: !batch, %v: !columns {ap.param}, %w: !later {ap.param}) -> !any {
  %0 = ap.matmul %x, %v : (!batch, !columns) -> !any
  %1 = ap.matmul %0, %w : (!any, !later) -> !any
  return %1 : !any
}
