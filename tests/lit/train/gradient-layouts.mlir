// Gradients keep the splits of their forward op, and end in their value's with nothing pending.
// RUN: autopar-opt %s --ap-autodiff | autopar-opt --ap-partition %reshard-passes \
// RUN:   | FileCheck %s %no-other-collective

ap.mesh @m axes = ["x"] shape = [2]

!any = tensor<8x8xf32>
!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["x"]]>>
!sum = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!loss = tensor<f32>

// CHECK-LABEL: @reshard
// CHECK: ap.all_to_all %arg0 {ap.role = "forward"}
// CHECK: %[[G:.*]] = ap.all_to_all %{{.*}} {ap.role = "backward"} : {{.*}} -> {{.*}}#m_x_all>
// CHECK-NEXT: ap.param_grad %arg0, %[[G]]
func.func @reshard(%w: !rows {ap.param}, %x: !columns) -> !loss {
  %0 = ap.reshard %w : !rows -> !columns
  %1 = ap.mul %0, %x : (!columns, !columns) -> !columns
  %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!columns) -> !loss
  return %2 : !loss
}

// Each addend gets the whole gradient.
// CHECK-LABEL: @reshard_of_a_sum
// CHECK: ap.reduce_scatter %arg0 {ap.role = "forward"}
// CHECK: %[[G:.*]] = ap.all_gather %{{.*}} {ap.role = "backward"} : {{.*}} -> {{.*}}#m_all_all>
// CHECK-NEXT: ap.param_grad %arg0, %[[G]]
func.func @reshard_of_a_sum(%w: !sum {ap.param}) -> !loss {
  %0 = ap.reshard %w : !sum -> !rows
  %1 = ap.exp %0 : (!rows) -> !rows
  %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!rows) -> !loss
  return %2 : !loss
}

// CHECK-LABEL: @data_parallel
// CHECK: %[[PART:.*]] = ap.contract %{{.*}}, %arg0 {{.*}} -> {{.*}}#m_all_all_sum_x>
// CHECK-NEXT: %[[G:.*]] = ap.all_reduce %[[PART]]
// CHECK-NEXT: ap.param_grad %arg1, %[[G]]
func.func @data_parallel(%x: !rows, %w: !whole {ap.param}) -> !loss {
  %0 = ap.matmul %x, %w : (!rows, !whole) -> !any
  %1 = ap.reduce %0 {kind = "sum", dims = [0, 1]} : (!any) -> !loss
  return %1 : !loss
}

// The weight is stored split over the batch's axis. Its gradient is still made from split rows.
!batch = tensor<64x8xf32, #ap.dist<@m, [["x"], []]>>
// CHECK-LABEL: @weight_stored_differently
// CHECK: ap.all_gather %arg1 {ap.role = "forward"}
// CHECK: %[[PART:.*]] = ap.contract %{{.*}}, %arg0 {{.*}} -> {{.*}}#m_all_all_sum_x>
// CHECK-NEXT: %[[G:.*]] = ap.reduce_scatter %[[PART]]
// CHECK-NEXT: ap.param_grad %arg1, %[[G]]
func.func @weight_stored_differently(%x: !batch, %w: !rows {ap.param}) -> !loss {
  %0 = ap.matmul %x, %w : (!batch, !rows) -> tensor<64x8xf32>
  %1 = ap.reduce %0 {kind = "sum", dims = [0, 1]} : (tensor<64x8xf32>) -> !loss
  return %1 : !loss
}

// CHECK-LABEL: @reshape
// CHECK: %[[G:.*]] = ap.reshape %{{.*}} {ap.role = "backward"} : (tensor<8x4x2xf32, #m_all_x_all>) -> tensor<8x8xf32, #m_all_x>
// CHECK-NEXT: ap.param_grad %arg0, %[[G]]
func.func @reshape(%w: !columns {ap.param}) -> !loss {
  %0 = ap.reshape %w : (!columns) -> tensor<8x4x2xf32>
  %1 = ap.reduce %0 {kind = "sum", dims = [0, 1, 2]} : (tensor<8x4x2xf32>) -> !loss
  return %1 : !loss
}

// Two products of one input, like those of q and k, share one all-reduce.
// CHECK-LABEL: @shared_input
// CHECK: %[[PARTS:.*]] = ap.add %{{.*}} {ap.role = "backward"} : {{.*}} -> {{.*}}#m_all_all_sum_x>
// CHECK-NEXT: ap.all_reduce %[[PARTS]]
func.func @shared_input(%x: !whole {ap.param}, %q: !columns, %k: !columns) -> !loss {
  %0 = ap.matmul %x, %q : (!whole, !columns) -> !any
  %1 = ap.matmul %x, %k : (!whole, !columns) -> !any
  %2 = ap.mul %0, %1 : (!any, !any) -> !any
  %3 = ap.reduce %2 {kind = "sum", dims = [0, 1]} : (!any) -> !loss
  return %3 : !loss
}
