// The passes rewrite inside regions, and reuse a reshard only where it dominates.
// DEFINE: %{opt} = autopar-opt --allow-unregistered-dialect
// RUN: %{opt} %s --ap-decompose-reshard | %{opt} | FileCheck %s -DGATHER=reshard
// RUN: %{opt} %s --ap-fold-reshard | %{opt} | FileCheck %s -DGATHER=reshard
// RUN: %{opt} %s %reshard-passes | %{opt} | FileCheck %s -DGATHER=all_gather

ap.mesh @m axes = ["x", "y"] shape = [2, 2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>

// CHECK-LABEL: @before_the_branches
// CHECK-NEXT: %[[OUTER:.*]] = ap.[[GATHER]] %arg1
// CHECK-NEXT: scf.if
// CHECK-NEXT:   scf.yield %[[OUTER]], %arg1
// CHECK-NEXT: else
// CHECK-NEXT:   scf.yield %[[OUTER]], %arg1
func.func @before_the_branches(%c: i1, %x: !rows) -> (!whole, !rows) {
  %outer = ap.reshard %x : !rows -> !whole
  %0:2 = scf.if %c -> (!whole, !rows) {
    %twin = ap.reshard %x : !rows -> !whole
    scf.yield %twin, %x : !whole, !rows
  } else {
    %back = ap.reshard %outer : !whole -> !rows
    scf.yield %outer, %back : !whole, !rows
  }
  return %0#0, %0#1 : !whole, !rows
}

// CHECK-LABEL: @in_each_branch_and_after
// CHECK-NEXT: scf.if
// CHECK-NEXT:   %[[THEN:.*]] = ap.[[GATHER]] %arg1
// CHECK-NEXT:   scf.yield %[[THEN]]
// CHECK-NEXT: else
// CHECK-NEXT:   %[[ELSE:.*]] = ap.[[GATHER]] %arg1
// CHECK-NEXT:   scf.yield %[[ELSE]]
// CHECK-NEXT: }
// CHECK-NEXT: %[[AFTER:.*]] = ap.[[GATHER]] %arg1
// CHECK-NEXT: return %{{.*}}, %[[AFTER]]
func.func @in_each_branch_and_after(%c: i1, %x: !rows) -> (!whole, !whole) {
  %0 = scf.if %c -> !whole {
    %then = ap.reshard %x : !rows -> !whole
    scf.yield %then : !whole
  } else {
    %else = ap.reshard %x : !rows -> !whole
    scf.yield %else : !whole
  }
  %after = ap.reshard %x : !rows -> !whole
  return %0, %after : !whole, !whole
}

// CHECK-LABEL: @foreign_region
// CHECK-NEXT: "framework.loop"
// CHECK-NEXT: ^bb0(%[[ITEM:.*]]: tensor
// CHECK-NEXT:   %[[ALL:.*]] = ap.[[GATHER]] %[[ITEM]]
// CHECK-NEXT:   "framework.yield"(%[[ALL]], %[[ALL]], %[[ITEM]])
func.func @foreign_region(%x: !rows) {
  "framework.loop"(%x) ({
  ^bb0(%item: !rows):
    %0 = ap.reshard %item : !rows -> !whole
    %1 = ap.reshard %item : !rows -> !whole
    %2 = ap.reshard %1 : !whole -> !rows
    "framework.yield"(%0, %1, %2) : (!whole, !whole, !rows) -> ()
  }) : (!rows) -> ()
  return
}
