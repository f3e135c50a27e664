// A reshard from a value with no layout is left alone until it must become a collective.
// RUN: autopar-opt %s --ap-decompose-reshard --ap-fold-reshard | FileCheck %s
// RUN: autopar-opt %s --ap-reshard-op --verify-diagnostics

ap.mesh @m axes = ["x"] shape = [2]
!split = tensor<8xf32, #ap.dist<@m, [["x"]]>>

// CHECK: ap.reshard %arg0 : tensor<8xf32> -> tensor<8xf32, #m_x>
func.func @main(%x: tensor<8xf32>) -> !split {
  // expected-error @+1 {{this reshard lacks a layout on one side; run --ap-propagate first}}
  %0 = ap.reshard %x : tensor<8xf32> -> !split
  return %0 : !split
}
