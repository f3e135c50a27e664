// A printed layout has an alias that says what it is, whatever the source called it.
// RUN: autopar-opt %s | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --emit-bytecode | autopar-opt | FileCheck %s

// CHECK-DAG{LITERAL}: #m_dp_all = #ap.dist<@m, [["dp"], []]>
// CHECK-DAG{LITERAL}: #m_tpdp = #ap.dist<@m, [["tp", "dp"]]>
// CHECK-DAG{LITERAL}: #m_sum_dptp = #ap.dist<@m, [], sum = ["dp", "tp"]>
// CHECK-DAG{LITERAL}: #m_dp_max_tp = #ap.dist<@m, [["dp"]], max = ["tp"]>
// CHECK-DAG{LITERAL}: #next_all_min_tp = #ap.dist<@next, [[]], min = ["tp"]>
// CHECK-DAG{LITERAL}: #layout = #ap.dist<@odd, [["two words"]]>

// CHECK: ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]{{$}}
ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]
// CHECK: ap.mesh @next axes = ["tp"] shape = [2] ranks = [5, 4]
ap.mesh @next axes = ["tp"] shape = [2] ranks = [5, 4]
ap.mesh @odd axes = ["two words"] shape = [2]

#batch = #ap.dist<@m, [["dp"], []]>

// CHECK: %arg0: tensor<8x4xf32, #m_dp_all> {ap.batch, ap.name = "x"}
// CHECK-SAME: %arg1: tensor<8xbf16, #m_tpdp> {ap.param}
// CHECK-SAME: %arg2: tensor<8xi1, #m_dp_max_tp>
// CHECK-SAME: %arg3: tensor<8xi64, #next_all_min_tp>
// CHECK-SAME: %arg4: tensor<8xf32, #layout>
func.func @aliases(%x: tensor<8x4xf32, #batch> {ap.name = "x", ap.batch},
                   %a: tensor<8xbf16, #ap.dist<@m, [["tp", "dp"]]>> {ap.param},
                   %b: tensor<8xi1, #ap.dist<@m, [["dp"]], max = ["tp"]>>,
                   %c: tensor<8xi64, #ap.dist<@next, [[]], min = ["tp"]>>,
                   %d: tensor<8xf32, #ap.dist<@odd, [["two words"]]>>) {
  return
}

// Pending axes are a set, so both orders are one type.
// CHECK: return %arg0 : tensor<f32, #m_sum_dptp>
func.func @pending_axes(%x: tensor<f32, #ap.dist<@m, [], sum = ["tp", "dp"]>>)
    -> tensor<f32, #ap.dist<@m, [], sum = ["dp", "tp"]>> {
  return %x : tensor<f32, #ap.dist<@m, [], sum = ["dp", "tp"]>>
}
