// After partition every op is local. Over a split dim, only statistics travel.
// RUN: autopar-opt %s --ap-partition | autopar-opt | FileCheck %s --implicit-check-not=ap.reshard

ap.mesh @m axes = ["x"] shape = [4]

!any = tensor<8x64xf32>
!rows = tensor<8x64xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<8x64xf32, #ap.dist<@m, [[], ["x"]]>>
!weight = tensor<64xf32>

// CHECK-LABEL: @operand
// CHECK-SAME: ap.progress = "partitioned"
// CHECK-NEXT: %[[B:.*]] = ap.reshard %arg1 {ap.scope = "block"} : {{.*}} -> {{.*}}#m_x_all>
// CHECK-NEXT: ap.add %arg0, %[[B]] {ap.scope = "block"} :
func.func @operand(%a: !rows, %b: !columns) -> !rows {
  %0 = ap.add %a, %b {ap.scope = "block"} : (!rows, !columns) -> !rows
  return %0 : !rows
}

// CHECK-LABEL: @softmax
// CHECK: ap.reshard {{.*}} : tensor<8x1xf32, #m_all_all_max_x>
// CHECK: ap.reshard {{.*}} : tensor<8x1xf32, #m_all_all_sum_x>
// CHECK: return {{.*}}#m_all_x>
func.func @softmax(%x: !columns) -> !any {
  %0 = ap.softmax %x {dim = 1} : (!columns) -> !any
  return %0 : !any
}

// CHECK-LABEL: @softmax_of_whole_rows
// CHECK: ap.exp
func.func @softmax_of_whole_rows(%x: !rows) -> !any {
  %0 = ap.softmax %x {dim = 1} : (!rows) -> !any
  return %0 : !any
}

// CHECK-LABEL: @layer_norm
// CHECK-COUNT-2: ap.reshard {{.*}} : tensor<8x1xf32, #m_all_all_sum_x>
func.func @layer_norm(%x: !columns, %w: !weight, %b: !weight) -> !any {
  %0 = ap.layer_norm %x, %w, %b : (!columns, !weight, !weight) -> !any
  return %0 : !any
}

// CHECK-LABEL: @argmax
// CHECK: ap.reshard {{.*}} : tensor<8x1xf32, #m_all_all_max_x>
// CHECK: ap.reshard {{.*}} : tensor<8xi64, #m_all_min_x>
func.func @argmax(%x: !columns) -> tensor<8xi64> {
  %0 = ap.argmax %x {dim = 1} : (!columns) -> tensor<8xi64>
  return %0 : tensor<8xi64>
}

// Blocks of 2, 2, 1 and 0 are divided by the global 5.
// CHECK-LABEL: @uneven_mean
// CHECK-NEXT: %[[SUM:.*]] = ap.reduce %arg0 {dims = [0], kind = "sum"}
// CHECK-NEXT: ap.scale %[[SUM]] {factor = 2.000000e-01 : f64} : {{.*}} -> tensor<f32, #m_sum_x>
func.func @uneven_mean(%x: tensor<5xf32, #ap.dist<@m, [["x"]]>>) -> tensor<f32> {
  %0 = ap.reduce %x {kind = "mean", dims = [0]} : (tensor<5xf32, #ap.dist<@m, [["x"]]>>) -> tensor<f32>
  return %0 : tensor<f32>
}

!heads = tensor<1x4x8x8xf32, #ap.dist<@m, [[], ["x"], [], []]>>
!sequence = tensor<1x4x8x8xf32, #ap.dist<@m, [[], [], ["x"], []]>>

// CHECK-LABEL: @two_kv_heads_on_four_ranks
// CHECK-SAME: %arg1: tensor<1x2x8x8xf32, #m_all_all_all_all>
// CHECK-NEXT: ap.attention_forward %arg0, %arg1, %arg1
func.func @two_kv_heads_on_four_ranks(%q: !heads, %kv: tensor<1x2x8x8xf32>) -> !heads {
  %0 = ap.attention %q, %kv, %kv : (!heads, tensor<1x2x8x8xf32>, tensor<1x2x8x8xf32>) -> !heads
  return %0 : !heads
}

// CHECK-LABEL: @split_queries
// CHECK-SAME: %arg1: tensor<1x4x8x8xf32, #m_all_all_all_all>
// CHECK-NEXT: ap.attention_forward %arg0, %arg1, %arg1 {causal}
func.func @split_queries(%q: !sequence, %kv: tensor<1x4x8x8xf32>) -> !sequence {
  %0 = ap.attention %q, %kv, %kv {causal} : (!sequence, tensor<1x4x8x8xf32>, tensor<1x4x8x8xf32>) -> !sequence
  return %0 : !sequence
}
