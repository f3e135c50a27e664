// Decompose leaves single steps, makes only the layouts that are used, and each from the cheapest
// one at hand.
// RUN: autopar-opt %s --ap-decompose-reshard | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["y"]]>>
!across = tensor<8x8xf32, #ap.dist<@m, [[], ["x"]]>>
!sum = tensor<8x8xf32, #ap.dist<@m, [["y"], []], sum = ["x"]>>
!summed = tensor<8x8xf32, #ap.dist<@m, [["y"], []]>>
!tiles = tensor<8x8xf32, #ap.dist<@m, [["y"], ["x"]]>>

// CHECK-LABEL: @two_steps
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 {ap.chunk = 3 : i64, ap.role = "backward", ap.scope = "s"} : {{.*}} -> {{.*}}#m_x_y>
// CHECK-NEXT: %[[B:.*]] = ap.reshard %[[A]] {ap.chunk = 3 : i64, ap.role = "backward", ap.scope = "s"} : {{.*}} -> {{.*}}#m_all_y>
// CHECK-NEXT: return %[[B]]
func.func @two_steps(%x: !rows) -> !columns {
  %0 = ap.reshard %x {ap.role = "backward", ap.chunk = 3, ap.scope = "s"} : !rows -> !columns
  return %0 : !columns
}

// Nothing computes in the whole tensor, so it is never made.
// CHECK-LABEL: @detour
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 : {{.*}} -> {{.*}}#m_all_x>
// CHECK-NEXT: return %[[A]]
func.func @detour(%x: !rows) -> !across {
  %0 = ap.reshard %x : !rows -> !whole
  %1 = ap.reshard %0 : !whole -> !across
  return %1 : !across
}

// CHECK-LABEL: @cheaper_source
// CHECK-NEXT: %[[WHOLE:.*]] = ap.reshard %arg0 : {{.*}} -> {{.*}}#m_all_all>
// CHECK-NEXT: %[[PART:.*]] = ap.reshard %[[WHOLE]] : {{.*}} -> {{.*}}#m_all_x>
// CHECK-NEXT: return %[[WHOLE]], %[[PART]]
func.func @cheaper_source(%x: !rows) -> (!whole, !across) {
  %0 = ap.reshard %x : !rows -> !whole
  %1 = ap.reshard %x : !rows -> !across
  return %0, %1 : !whole, !across
}

// The whole tensor is needed later anyway, so it comes first and the part is free.
// CHECK-LABEL: @larger_first
// CHECK-NEXT: %[[WHOLE:.*]] = ap.reshard %arg0 : {{.*}} -> {{.*}}#m_all_all>
// CHECK-NEXT: %[[PART:.*]] = ap.reshard %[[WHOLE]] : {{.*}} -> {{.*}}#m_all_x>
// CHECK-NEXT: return %[[PART]], %[[WHOLE]]
func.func @larger_first(%x: !rows) -> (!across, !whole) {
  %0 = ap.reshard %x : !rows -> !across
  %1 = ap.reshard %x : !rows -> !whole
  return %0, %1 : !across, !whole
}

// An all-reduce and a slice are a reduce-scatter.
// CHECK-LABEL: @reduce_then_slice
// CHECK-NEXT: %[[A:.*]] = ap.reshard %arg0 : {{.*}} -> {{.*}}#m_y_x>
// CHECK-NEXT: return %[[A]]
func.func @reduce_then_slice(%x: !sum) -> !tiles {
  %0 = ap.reshard %x : !sum -> !summed
  %1 = ap.reshard %0 : !summed -> !tiles
  return %1 : !tiles
}
