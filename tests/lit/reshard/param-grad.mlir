// The param-grad list names the right value after each of the three passes.
// RUN: autopar-opt %s --ap-decompose-reshard | FileCheck %s -DGATHER=reshard -DREDUCE=reshard
// RUN: autopar-opt %s --ap-fold-reshard | FileCheck %s -DGATHER=reshard -DREDUCE=reshard
// RUN: autopar-opt %s %reshard-passes | FileCheck %s -DGATHER=all_gather -DREDUCE=reduce_scatter

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!sum = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x"]>>

// CHECK-LABEL: @identity
// CHECK-NEXT: ap.param_grad %arg0, %arg1 :
func.func @identity(%w: !rows {ap.param}, %g: !rows) {
  %0 = ap.reshard %g : !rows -> !rows
  ap.param_grad %w, %0 : !rows, !rows
  return
}

// CHECK-LABEL: @twin
// CHECK-NEXT: %[[G:.*]] = ap.[[GATHER]] %arg2
// CHECK-NEXT: ap.param_grad %arg0, %[[G]] :
// CHECK-NEXT: ap.param_grad %arg1, %[[G]] :
func.func @twin(%v: !whole {ap.param}, %w: !whole {ap.param}, %g: !rows) {
  %0 = ap.reshard %g : !rows -> !whole
  %1 = ap.reshard %g : !rows -> !whole
  ap.param_grad %v, %0 : !whole, !whole
  ap.param_grad %w, %1 : !whole, !whole
  return
}

// CHECK-LABEL: @round_trip
// CHECK-NEXT: ap.param_grad %arg0, %arg1 :
func.func @round_trip(%w: !rows {ap.param}, %g: !rows) {
  %0 = ap.reshard %g : !rows -> !whole
  %1 = ap.reshard %0 : !whole -> !rows
  ap.param_grad %w, %1 : !rows, !rows
  return
}

// CHECK-LABEL: @collective
// CHECK-NEXT: %[[G:.*]] = ap.[[REDUCE]] %arg1
// CHECK-NEXT: ap.param_grad %arg0, %[[G]] :
func.func @collective(%w: !rows {ap.param}, %g: !sum) {
  %0 = ap.reshard %g : !sum -> !rows
  ap.param_grad %w, %0 : !rows, !rows
  return
}

// CHECK-LABEL: @no_gradient
// CHECK-NEXT: ap.param_grad %arg0 :
// CHECK-NEXT: ap.param_grad %arg1, %arg2 :
func.func @no_gradient(%unused: !rows {ap.param}, %w: !rows {ap.param}, %g: !rows) {
  %0 = ap.reshard %g : !rows -> !rows
  ap.param_grad %unused : !rows
  ap.param_grad %w, %0 : !rows, !rows
  return
}
