// Fold removes identities, twins and round trips, and merges steps only into a single step.
// RUN: autopar-opt %s --ap-fold-reshard | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!tiles = tensor<8x8xf32, #ap.dist<@m, [["x"], ["y"]]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["y"]]>>

// CHECK-LABEL: @identity
// CHECK-NEXT: return %arg0
func.func @identity(%x: !rows) -> !rows {
  %0 = ap.reshard %x : !rows -> !rows
  return %0 : !rows
}

// CHECK-LABEL: @twins
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0
// CHECK-NEXT: return %[[A]], %[[A]]
func.func @twins(%x: !rows) -> (!whole, !whole) {
  %0 = ap.reshard %x {ap.scope = "first"} : !rows -> !whole
  %1 = ap.reshard %x {ap.scope = "second"} : !rows -> !whole
  return %0, %1 : !whole, !whole
}

// CHECK-LABEL: @round_trip
// CHECK-NEXT: return %arg0
func.func @round_trip(%x: !tiles) -> !tiles {
  %0 = ap.reshard %x : !tiles -> !rows
  %1 = ap.reshard %0 : !rows -> !whole
  %2 = ap.reshard %1 : !whole -> !tiles
  return %2 : !tiles
}

// CHECK-LABEL: @two_gathers
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 : {{.*}}#m_x_y> -> {{.*}}#m_all_all>
// CHECK-NEXT: return %[[A]]
func.func @two_gathers(%x: !tiles) -> !whole {
  %0 = ap.reshard %x : !tiles -> !rows
  %1 = ap.reshard %0 : !rows -> !whole
  return %1 : !whole
}

// Merging would gather the middle layout twice.
// CHECK-LABEL: @middle_is_used
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0
// CHECK-NEXT: %[[B:.*]] = ap.reshard %[[A]]
// CHECK-NEXT: return %[[A]], %[[B]]
func.func @middle_is_used(%x: !tiles) -> (!rows, !whole) {
  %0 = ap.reshard %x : !tiles -> !rows
  %1 = ap.reshard %0 : !rows -> !whole
  return %0, %1 : !rows, !whole
}

// CHECK-LABEL: @slice_then_gather
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 : {{.*}} -> {{.*}}#m_x_y>
// CHECK-NEXT: ap.reshard %[[A]]
func.func @slice_then_gather(%x: !rows) -> !columns {
  %0 = ap.reshard %x : !rows -> !tiles
  %1 = ap.reshard %0 : !tiles -> !columns
  return %1 : !columns
}
