// MLIR's own passes merge and drop ops, but never two that differ in mask, role or chunk.
// RUN: autopar-opt %s --cse | FileCheck %s --check-prefixes=CHECK,CSE
// RUN: autopar-opt %s --canonicalize | FileCheck %s

!x = tensor<4xf32>

// CHECK-LABEL: @twins
// CSE-NEXT: %[[Y:.*]] = ap.exp
// CSE-NEXT: return %[[Y]], %[[Y]]
func.func @twins(%x: !x) -> (!x, !x) {
  %0 = ap.exp %x : (!x) -> !x
  %1 = ap.exp %x : (!x) -> !x
  return %0, %1 : !x, !x
}

// CHECK-LABEL: @unused
// CHECK-NEXT: %[[GRAD:.*]] = ap.neg
// CHECK-NEXT: ap.param_grad %arg0, %[[GRAD]]
// CHECK-NEXT: return
func.func @unused(%x: !x) {
  %0 = ap.exp %x : (!x) -> !x
  %1 = ap.neg %x : (!x) -> !x
  ap.param_grad %x, %1 : !x, !x
  return
}

// CHECK-LABEL: @two_dropouts
// CHECK-NEXT: %[[A:.*]] = ap.dropout
// CHECK-NEXT: %[[B:.*]] = ap.dropout
// CHECK-NEXT: return %[[A]], %[[B]]
func.func @two_dropouts(%x: !x) -> (!x, !x) {
  %0 = ap.dropout %x {p = 0.5} : (!x) -> !x
  %1 = ap.dropout %x {p = 0.5} : (!x) -> !x
  return %0, %1 : !x, !x
}

// CHECK-LABEL: @numbered_dropouts
// CSE-NEXT: %[[A:.*]] = ap.dropout %arg0 {id = 0
// CSE-NEXT: %[[B:.*]] = ap.dropout %arg0 {id = 1
// CSE-NEXT: return %[[A]], %[[B]], %[[A]]
func.func @numbered_dropouts(%x: !x) -> (!x, !x, !x) {
  %0 = ap.dropout %x {p = 0.5, id = 0} : (!x) -> !x
  %1 = ap.dropout %x {p = 0.5, id = 1} : (!x) -> !x
  %2 = ap.dropout %x {p = 0.5, id = 0} : (!x) -> !x
  return %0, %1, %2 : !x, !x, !x
}

// CHECK-LABEL: @roles_and_chunks
// CHECK-COUNT-3: ap.exp
func.func @roles_and_chunks(%x: !x) -> (!x, !x, !x) {
  %0 = ap.exp %x {ap.role = "forward", ap.chunk = 0} : (!x) -> !x
  %1 = ap.exp %x {ap.role = "backward", ap.chunk = 0} : (!x) -> !x
  %2 = ap.exp %x {ap.role = "forward", ap.chunk = 1} : (!x) -> !x
  return %0, %1, %2 : !x, !x, !x
}
