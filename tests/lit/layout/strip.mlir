// What is left is the program of one device.
// RUN: autopar-opt %s --ap-strip-layouts | autopar-opt \
// RUN:   | FileCheck %s --implicit-check-not=ap.mesh --implicit-check-not=ap.dist

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<8xf32, #ap.dist<@m, [[]]>>
!split = tensor<8xf32, #ap.dist<@m, [["x"]]>>

// CHECK: @main(%arg0: tensor<8xf32> {ap.name = "w", ap.param}) -> tensor<8xf32>
// CHECK-NEXT: %[[Y:.*]] = ap.exp %arg0 : (tensor<8xf32>) -> tensor<8xf32>
// CHECK-NEXT: return %[[Y]]
func.func @main(%w: !split {ap.name = "w", ap.param}) -> !split {
  %0 = ap.all_gather %w : !split -> !whole
  %1 = ap.exp %0 : (!whole) -> !whole
  %2 = ap.reshard %1 : !whole -> !split
  return %2 : !split
}
