// Into and out of a pending sum, max or min.
// RUN: autopar-opt %s --ap-reshard-op | autopar-opt | FileCheck %s
// RUN: autopar-opt %s %reshard-passes | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!all_all_sum_xy = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x", "y"]>>
!all_all = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!y_all_max_x = tensor<8x8xf32, #ap.dist<@m, [["y"], []], max = ["x"]>>
!y_all = tensor<8x8xf32, #ap.dist<@m, [["y"], []]>>
!y_all_min_x = tensor<8x8xf32, #ap.dist<@m, [["y"], []], min = ["x"]>>
!y_all_sum_x = tensor<8x8xf32, #ap.dist<@m, [["y"], []], sum = ["x"]>>
!y_x = tensor<8x8xf32, #ap.dist<@m, [["y"], ["x"]]>>
!x_all_sum_y = tensor<8x8xf32, #ap.dist<@m, [["x"], []], sum = ["y"]>>
!all_all_sum_x = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!x_all = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!y_all_sum_x_7x7 = tensor<7x7xf32, #ap.dist<@m, [["y"], []], sum = ["x"]>>
!y_x_7x7 = tensor<7x7xf32, #ap.dist<@m, [["y"], ["x"]]>>

// CHECK-LABEL: @sum_to_whole(
// CHECK-NEXT: %[[Y:.*]] = ap.all_reduce %arg0 : {{.*}}#m_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @sum_to_whole(%x: !all_all_sum_xy) -> !all_all {
  %0 = ap.reshard %x : !all_all_sum_xy -> !all_all
  return %0 : !all_all
}

// CHECK-LABEL: @max_to_whole(
// CHECK-NEXT: %[[Y:.*]] = ap.all_reduce %arg0 : {{.*}}#m_y_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @max_to_whole(%x: !y_all_max_x) -> !y_all {
  %0 = ap.reshard %x : !y_all_max_x -> !y_all
  return %0 : !y_all
}

// CHECK-LABEL: @min_to_whole(
// CHECK-NEXT: %[[Y:.*]] = ap.all_reduce %arg0 : {{.*}}#m_y_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @min_to_whole(%x: !y_all_min_x) -> !y_all {
  %0 = ap.reshard %x : !y_all_min_x -> !y_all
  return %0 : !y_all
}

// CHECK-LABEL: @sum_to_split(
// CHECK-NEXT: %[[Y:.*]] = ap.reduce_scatter %arg0 : {{.*}}#m_y_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @sum_to_split(%x: !y_all_sum_x) -> !y_x {
  %0 = ap.reshard %x : !y_all_sum_x -> !y_x
  return %0 : !y_x
}

// CHECK-LABEL: @max_to_split(
// CHECK-NEXT: %[[Y:.*]] = ap.reduce_scatter %arg0 : {{.*}}#m_y_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @max_to_split(%x: !y_all_max_x) -> !y_x {
  %0 = ap.reshard %x : !y_all_max_x -> !y_x
  return %0 : !y_x
}

// CHECK-LABEL: @min_to_split(
// CHECK-NEXT: %[[Y:.*]] = ap.reduce_scatter %arg0 : {{.*}}#m_y_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @min_to_split(%x: !y_all_min_x) -> !y_x {
  %0 = ap.reshard %x : !y_all_min_x -> !y_x
  return %0 : !y_x
}

// CHECK-LABEL: @one_axis_stays_pending(
// CHECK-NEXT: %[[Y:.*]] = ap.reduce_scatter %arg0 : {{.*}}#m_x_all_sum_y>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @one_axis_stays_pending(%x: !all_all_sum_xy) -> !x_all_sum_y {
  %0 = ap.reshard %x : !all_all_sum_xy -> !x_all_sum_y
  return %0 : !x_all_sum_y
}

// A reduction runs on as little data as it can.
// CHECK-LABEL: @slice_then_reduce(
// CHECK-NEXT: %[[A:.*]] = ap.local_slice %arg0 : {{.*}}#m_y_all_sum_x>{{$}}
// CHECK-NEXT: %[[Y:.*]] = ap.all_reduce %[[A]] : {{.*}}#m_y_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @slice_then_reduce(%x: !all_all_sum_x) -> !y_all {
  %0 = ap.reshard %x : !all_all_sum_x -> !y_all
  return %0 : !y_all
}

// CHECK-LABEL: @scatter_then_reduce(
// CHECK-NEXT: %[[A:.*]] = ap.reduce_scatter %arg0 : {{.*}}#m_x_all_sum_y>{{$}}
// CHECK-NEXT: %[[Y:.*]] = ap.all_reduce %[[A]] : {{.*}}#m_x_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @scatter_then_reduce(%x: !all_all_sum_xy) -> !x_all {
  %0 = ap.reshard %x : !all_all_sum_xy -> !x_all
  return %0 : !x_all
}

// CHECK-LABEL: @gather_while_pending(
// CHECK-NEXT: %[[Y:.*]] = ap.all_gather %arg0 : {{.*}}#m_all_all_sum_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @gather_while_pending(%x: !y_all_sum_x) -> !all_all_sum_x {
  %0 = ap.reshard %x : !y_all_sum_x -> !all_all_sum_x
  return %0 : !all_all_sum_x
}

// CHECK-LABEL: @uneven_scatter(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_y_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @uneven_scatter(%x: !y_all_sum_x_7x7) -> !y_x_7x7 {
  %0 = ap.reshard %x : !y_all_sum_x_7x7 -> !y_x_7x7
  return %0 : !y_x_7x7
}

// Making an axis pending is local: ranks fill in the identity.
// CHECK-LABEL: @whole_to_sum(
// CHECK-NEXT: %[[Y:.*]] = ap.local_pad %arg0 : {{.*}}#m_all_all_sum_xy>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @whole_to_sum(%x: !all_all) -> !all_all_sum_xy {
  %0 = ap.reshard %x : !all_all -> !all_all_sum_xy
  return %0 : !all_all_sum_xy
}

// CHECK-LABEL: @split_to_sum(
// CHECK-NEXT: %[[Y:.*]] = ap.local_pad %arg0 : {{.*}}#m_y_all_sum_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @split_to_sum(%x: !y_x) -> !y_all_sum_x {
  %0 = ap.reshard %x : !y_x -> !y_all_sum_x
  return %0 : !y_all_sum_x
}

// CHECK-LABEL: @whole_to_max(
// CHECK-NEXT: %[[Y:.*]] = ap.local_pad %arg0 : {{.*}}#m_y_all_max_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @whole_to_max(%x: !y_all) -> !y_all_max_x {
  %0 = ap.reshard %x : !y_all -> !y_all_max_x
  return %0 : !y_all_max_x
}

// CHECK-LABEL: @split_to_min(
// CHECK-NEXT: %[[Y:.*]] = ap.local_pad %arg0 : {{.*}}#m_y_all_min_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @split_to_min(%x: !y_x) -> !y_all_min_x {
  %0 = ap.reshard %x : !y_x -> !y_all_min_x
  return %0 : !y_all_min_x
}

// Each rank needs only half of the sum to be a maximum's operand.
// CHECK-LABEL: @sum_to_max(
// CHECK-NEXT: %[[A:.*]] = ap.reduce_scatter %arg0
// CHECK-NEXT: %[[Y:.*]] = ap.local_pad %[[A]] : {{.*}}#m_y_all_max_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @sum_to_max(%x: !y_all_sum_x) -> !y_all_max_x {
  %0 = ap.reshard %x : !y_all_sum_x -> !y_all_max_x
  return %0 : !y_all_max_x
}
