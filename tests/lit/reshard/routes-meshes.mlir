// From one mesh to another.
// RUN: autopar-opt %s --ap-reshard-op | autopar-opt | FileCheck %s
// RUN: autopar-opt %s %reshard-passes | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]
ap.mesh @renamed axes = ["a", "b"] shape = [2, 2]
ap.mesh @apart axes = ["z"] shape = [4] ranks = [4, 5, 6, 7]
ap.mesh @unsorted axes = ["x", "y"] shape = [2, 2] ranks = [3, 1, 2, 0]
ap.mesh @overlapping axes = ["z"] shape = [2] ranks = [3, 4]
ap.mesh @inside axes = ["y"] shape = [2] ranks = [2, 3]
ap.mesh @single axes = ["z"] shape = [1]

!x_y = tensor<8x8xf32, #ap.dist<@m, [["x"], ["y"]]>>
!renamed_a_b = tensor<8x8xf32, #ap.dist<@renamed, [["a"], ["b"]]>>
!renamed_a_all = tensor<8x8xf32, #ap.dist<@renamed, [["a"], []]>>
!apart_z_all = tensor<8x8xf32, #ap.dist<@apart, [["z"], []]>>
!unsorted_x_y = tensor<8x8xf32, #ap.dist<@unsorted, [["x"], ["y"]]>>
!overlapping_z_all = tensor<8x8xf32, #ap.dist<@overlapping, [["z"], []]>>
!inside_y_all = tensor<8x8xf32, #ap.dist<@inside, [["y"], []]>>
!y_all = tensor<8x8xf32, #ap.dist<@m, [["y"], []]>>
!single_all_all = tensor<8x8xf32, #ap.dist<@single, [[], []]>>
!all_all = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!all_all_sum_xy = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x", "y"]>>
!apart_all_all = tensor<8x8xf32, #ap.dist<@apart, [[], []]>>
!single_all_all_256x256 = tensor<256x256xf32, #ap.dist<@single, [[], []]>>
!apart_all_all_256x256 = tensor<256x256xf32, #ap.dist<@apart, [[], []]>>

// CHECK-LABEL: @same_grid(
// CHECK-NEXT: %[[Y:.*]] = ap.relabel %arg0 : {{.*}}#renamed_a_b>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @same_grid(%x: !x_y) -> !renamed_a_b {
  %0 = ap.reshard %x : !x_y -> !renamed_a_b
  return %0 : !renamed_a_b
}

// CHECK-LABEL: @same_grid_gather(
// CHECK-NEXT: %[[A:.*]] = ap.all_gather %arg0 : {{.*}}#m_x_all>{{$}}
// CHECK-NEXT: %[[Y:.*]] = ap.relabel %[[A]] : {{.*}}#renamed_a_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @same_grid_gather(%x: !x_y) -> !renamed_a_all {
  %0 = ap.reshard %x : !x_y -> !renamed_a_all
  return %0 : !renamed_a_all
}

// CHECK-LABEL: @disjoint(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#apart_z_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @disjoint(%x: !x_y) -> !apart_z_all {
  %0 = ap.reshard %x : !x_y -> !apart_z_all
  return %0 : !apart_z_all
}

// CHECK-LABEL: @unsorted_ranks(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#unsorted_x_y>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @unsorted_ranks(%x: !x_y) -> !unsorted_x_y {
  %0 = ap.reshard %x : !x_y -> !unsorted_x_y
  return %0 : !unsorted_x_y
}

// CHECK-LABEL: @shared_rank(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#overlapping_z_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @shared_rank(%x: !x_y) -> !overlapping_z_all {
  %0 = ap.reshard %x : !x_y -> !overlapping_z_all
  return %0 : !overlapping_z_all
}

// The source is the row x = 1 of the target.
// CHECK-LABEL: @from_a_slice(
// CHECK-NEXT: %[[Y:.*]] = ap.broadcast_from %arg0 : {{.*}}#m_y_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @from_a_slice(%x: !inside_y_all) -> !y_all {
  %0 = ap.reshard %x : !inside_y_all -> !y_all
  return %0 : !y_all
}

// CHECK-LABEL: @from_one_rank(
// CHECK-NEXT: %[[Y:.*]] = ap.broadcast_from %arg0 : {{.*}}#m_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @from_one_rank(%x: !single_all_all) -> !all_all {
  %0 = ap.reshard %x : !single_all_all -> !all_all
  return %0 : !all_all
}

// Sending all four addends would move four times the bytes.
// CHECK-LABEL: @pending_crosses_reduced(
// CHECK-NEXT: %[[A:.*]] = ap.reduce_scatter %arg0
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %[[A]] : {{.*}}#apart_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @pending_crosses_reduced(%x: !all_all_sum_xy) -> !apart_all_all {
  %0 = ap.reshard %x : !all_all_sum_xy -> !apart_all_all
  return %0 : !apart_all_all
}

// CHECK-LABEL: @small_fan_out(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#apart_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @small_fan_out(%x: !single_all_all) -> !apart_all_all {
  %0 = ap.reshard %x : !single_all_all -> !apart_all_all
  return %0 : !apart_all_all
}

// A large block crosses once, in parts, and is gathered on the other side.
// CHECK-LABEL: @large_fan_out(
// CHECK-NEXT: %[[A:.*]] = ap.exchange %arg0 : {{.*}}#apart_z_all>{{$}}
// CHECK-NEXT: %[[Y:.*]] = ap.all_gather %[[A]] : {{.*}}#apart_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @large_fan_out(%x: !single_all_all_256x256) -> !apart_all_all_256x256 {
  %0 = ap.reshard %x : !single_all_all_256x256 -> !apart_all_all_256x256
  return %0 : !apart_all_all_256x256
}
