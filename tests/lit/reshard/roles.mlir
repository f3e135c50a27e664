// A gather for the forward pass is not kept alive for the backward pass, or for another chunk.
// RUN: autopar-opt %s --ap-decompose-reshard | FileCheck %s
// RUN: autopar-opt %s --ap-fold-reshard | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>

// CHECK-LABEL: @twins_in_two_roles
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 {ap.role = "forward"}
// CHECK-NEXT: %[[B:.*]] = ap.reshard %arg0 {ap.role = "backward"}
// CHECK-NEXT: return %[[A]], %[[B]], %[[B]]
func.func @twins_in_two_roles(%w: !rows) -> (!whole, !whole, !whole) {
  %0 = ap.reshard %w {ap.role = "forward"} : !rows -> !whole
  %1 = ap.reshard %w {ap.role = "backward"} : !rows -> !whole
  %2 = ap.reshard %w {ap.role = "backward"} : !rows -> !whole
  return %0, %1, %2 : !whole, !whole, !whole
}

// CHECK-LABEL: @twins_in_two_chunks
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 {ap.chunk = 0
// CHECK-NEXT: %[[B:.*]] = ap.reshard %arg0 {ap.chunk = 1
// CHECK-NEXT: return %[[A]], %[[B]]
func.func @twins_in_two_chunks(%w: !rows) -> (!whole, !whole) {
  %0 = ap.reshard %w {ap.chunk = 0} : !rows -> !whole
  %1 = ap.reshard %w {ap.chunk = 1} : !rows -> !whole
  return %0, %1 : !whole, !whole
}

// CHECK-LABEL: @round_trip_across_roles
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 {ap.role = "forward"}
// CHECK-NEXT: %[[B:.*]] = ap.reshard %[[A]] {ap.role = "backward"}
// CHECK-NEXT: return %[[B]]
func.func @round_trip_across_roles(%x: !whole) -> !whole {
  %0 = ap.reshard %x {ap.role = "forward"} : !whole -> !rows
  %1 = ap.reshard %0 {ap.role = "backward"} : !rows -> !whole
  return %1 : !whole
}
