// A plan takes the layouts in which a session holds the state, and reshards where it wants others.
// RUN: autopar-opt %s --ap-optimizer=optimizer=sgd --ap-keep-layouts='held=m:w=x' | FileCheck %s
// CHECK: %arg0: tensor<8xf32, #m_x> {ap.name = "w", ap.param}
// CHECK: ap.reshard %arg0 {{.*}} -> tensor<8xf32, #m_all>
// CHECK: %[[NEXT:.*]] = ap.reshard {{.*}} -> tensor<8xf32, #m_x>
// CHECK: ap.update %arg0, %[[NEXT]]

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<8xf32, #ap.dist<@m, [[]]>>

func.func @main(%w: !whole {ap.name = "w", ap.param}) -> tensor<f32> {
  %0 = ap.reduce %w {kind = "sum", dims = [0]} : (!whole) -> tensor<f32>
  return %0 : tensor<f32>
}
