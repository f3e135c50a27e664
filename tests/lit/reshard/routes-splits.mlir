// From one split to another on one mesh: a named collective where it moves the least possible.
// RUN: autopar-opt %s --ap-reshard-op | autopar-opt | FileCheck %s
// RUN: autopar-opt %s %reshard-passes | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!x_all = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!x_y = tensor<8x8xf32, #ap.dist<@m, [["x"], ["y"]]>>
!xy_all = tensor<8x8xf32, #ap.dist<@m, [["x", "y"], []]>>
!all_all = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!all_x = tensor<8x8xf32, #ap.dist<@m, [[], ["x"]]>>
!all_y = tensor<8x8xf32, #ap.dist<@m, [[], ["y"]]>>
!y_x = tensor<8x8xf32, #ap.dist<@m, [["y"], ["x"]]>>
!yx_all = tensor<8x8xf32, #ap.dist<@m, [["y", "x"], []]>>
!y_all = tensor<8x8xf32, #ap.dist<@m, [["y"], []]>>
!x_all_7x8 = tensor<7x8xf32, #ap.dist<@m, [["x"], []]>>
!all_all_7x8 = tensor<7x8xf32, #ap.dist<@m, [[], []]>>
!x_all_10x8 = tensor<10x8xf32, #ap.dist<@m, [["x"], []]>>
!xy_all_10x8 = tensor<10x8xf32, #ap.dist<@m, [["x", "y"], []]>>
!xy_all_1x8 = tensor<1x8xf32, #ap.dist<@m, [["x", "y"], []]>>
!all_all_1x8 = tensor<1x8xf32, #ap.dist<@m, [[], []]>>

// CHECK-LABEL: @identity(
// CHECK-NEXT: return %arg0
func.func @identity(%x: !x_all) -> !x_all {
  %0 = ap.reshard %x : !x_all -> !x_all
  return %0 : !x_all
}

// CHECK-LABEL: @slice(
// CHECK-NEXT: %[[Y:.*]] = ap.local_slice %arg0 : {{.*}}#m_x_y>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @slice(%x: !x_all) -> !x_y {
  %0 = ap.reshard %x : !x_all -> !x_y
  return %0 : !x_y
}

// CHECK-LABEL: @gather(
// CHECK-NEXT: %[[Y:.*]] = ap.all_gather %arg0 : {{.*}}#m_x_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @gather(%x: !x_y) -> !x_all {
  %0 = ap.reshard %x : !x_y -> !x_all
  return %0 : !x_all
}

// CHECK-LABEL: @gather_two_axes(
// CHECK-NEXT: %[[Y:.*]] = ap.all_gather %arg0 : {{.*}}#m_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @gather_two_axes(%x: !xy_all) -> !all_all {
  %0 = ap.reshard %x : !xy_all -> !all_all
  return %0 : !all_all
}

// CHECK-LABEL: @all_to_all(
// CHECK-NEXT: %[[Y:.*]] = ap.all_to_all %arg0 : {{.*}}#m_all_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @all_to_all(%x: !x_all) -> !all_x {
  %0 = ap.reshard %x : !x_all -> !all_x
  return %0 : !all_x
}

// Slicing first halves what the gather moves.
// CHECK-LABEL: @slice_then_gather(
// CHECK-NEXT: %[[A:.*]] = ap.local_slice %arg0 : {{.*}}#m_x_y>{{$}}
// CHECK-NEXT: %[[Y:.*]] = ap.all_gather %[[A]] : {{.*}}#m_all_y>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @slice_then_gather(%x: !x_all) -> !all_y {
  %0 = ap.reshard %x : !x_all -> !all_y
  return %0 : !all_y
}

// Two ranks trade blocks and two keep theirs, which no named collective does.
// CHECK-LABEL: @swap_axes(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_y_x>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @swap_axes(%x: !x_y) -> !y_x {
  %0 = ap.reshard %x : !x_y -> !y_x
  return %0 : !y_x
}

// CHECK-LABEL: @reorder_axes(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_yx_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @reorder_axes(%x: !xy_all) -> !yx_all {
  %0 = ap.reshard %x : !xy_all -> !yx_all
  return %0 : !yx_all
}

// The block of a rank is not inside its new one.
// CHECK-LABEL: @drop_major_axis(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_y_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @drop_major_axis(%x: !xy_all) -> !y_all {
  %0 = ap.reshard %x : !xy_all -> !y_all
  return %0 : !y_all
}

// Blocks of 4 and 3 rows: an all-gather would send padding.
// CHECK-LABEL: @uneven_gather(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @uneven_gather(%x: !x_all_7x8) -> !all_all_7x8 {
  %0 = ap.reshard %x : !x_all_7x8 -> !all_all_7x8
  return %0 : !all_all_7x8
}

// CHECK-LABEL: @uneven_slice(
// CHECK-NEXT: %[[Y:.*]] = ap.local_slice %arg0 : {{.*}}#m_x_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @uneven_slice(%x: !all_all_7x8) -> !x_all_7x8 {
  %0 = ap.reshard %x : !all_all_7x8 -> !x_all_7x8
  return %0 : !x_all_7x8
}

// 3,3,3,1 does not nest in 5,5, so a finer split needs traffic.
// CHECK-LABEL: @cuts_do_not_nest(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_xy_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @cuts_do_not_nest(%x: !x_all_10x8) -> !xy_all_10x8 {
  %0 = ap.reshard %x : !x_all_10x8 -> !xy_all_10x8
  return %0 : !xy_all_10x8
}

// CHECK-LABEL: @empty_blocks(
// CHECK-NEXT: %[[Y:.*]] = ap.exchange %arg0 : {{.*}}#m_all_all>{{$}}
// CHECK-NEXT: return %[[Y]]
func.func @empty_blocks(%x: !xy_all_1x8) -> !all_all_1x8 {
  %0 = ap.reshard %x : !xy_all_1x8 -> !all_all_1x8
  return %0 : !all_all_1x8
}
