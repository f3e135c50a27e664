// Every op that passes write survives text, the generic form and bytecode.
// RUN: autopar-opt %s | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --mlir-print-op-generic | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --emit-bytecode | autopar-opt | FileCheck %s

ap.mesh @m axes = ["x"] shape = [2]
ap.mesh @first axes = ["x"] shape = [1]
ap.mesh @twin axes = ["y"] shape = [2]

!x = tensor<4x6xf32>
!ids = tensor<4xi64>
!q = tensor<2x4x5x8xf32>
!lse = tensor<2x4x5xf32>

// CHECK-LABEL: @compute
func.func @compute(%x: !x, %ids: !ids, %q: !q) {
  // CHECK-NEXT: ap.iota {dim = 0 : i64} : () -> tensor<4xi64>
  %0 = ap.iota {dim = 0} : () -> !ids
  // CHECK-NEXT: ap.pad %arg0 {starts = [1, 0]} : {{.*}} -> tensor<6x6xf32>
  %1 = ap.pad %x {starts = [1, 0]} : (!x) -> tensor<6x6xf32>
  // CHECK-NEXT: ap.scale %arg0 {factor = 5.000000e-01 : f64}
  %2 = ap.scale %x {factor = 0.5} : (!x) -> !x
  // CHECK-NEXT: ap.contract %arg2, %arg2 {spec = "abmn,abmk->nk"} : {{.*}} -> tensor<8x8xf32>
  %3 = ap.contract %q, %q {spec = "abmn,abmk->nk"} : (!q, !q) -> tensor<8x8xf32>
  // CHECK-NEXT: ap.silu_grad %arg0, %arg0
  %4 = ap.silu_grad %x, %x : (!x, !x) -> !x
  // CHECK-NEXT: ap.gelu_grad %arg0, %arg0
  %5 = ap.gelu_grad %x, %x : (!x, !x) -> !x
  // CHECK-NEXT: ap.gelu_tanh_grad %arg0, %arg0
  %gelu_tanh = ap.gelu_tanh_grad %x, %x : (!x, !x) -> !x
  // CHECK-NEXT: ap.check_index %arg1 {bound = 9 : i64}
  %6 = ap.check_index %ids {bound = 9} : (!ids) -> !ids
  // CHECK-NEXT: ap.embedding_grad %arg0, %arg1 : {{.*}} -> tensor<9x6xf32>
  %7 = ap.embedding_grad %x, %ids : (!x, !ids) -> tensor<9x6xf32>
  // CHECK-NEXT: %[[OUT:.*]]:2 = ap.attention_forward %arg2, %arg2, %arg2 {causal}
  %8:2 = ap.attention_forward %q, %q, %q {causal} : (!q, !q, !q) -> (!q, !lse)
  // CHECK-NEXT: :3 = ap.attention_backward %arg2, %arg2, %arg2, %[[OUT]]#0, %[[OUT]]#1, %arg2
  %9:3 = ap.attention_backward %q, %q, %q, %8#0, %8#1, %q : (!q, !q, !q, !q, !lse, !q) -> (!q, !q, !q)
  // CHECK-NEXT: ap.learning_rate : () -> tensor<f32>
  %10 = ap.learning_rate : () -> tensor<f32>
  // CHECK-NEXT: ap.bias_correction {beta = 9.000000e-01 : f64}
  %11 = ap.bias_correction {beta = 0.9} : () -> tensor<f32>
  // CHECK-NEXT: ap.micro_slice %arg0 {batch = [4, 4, 2, 2], dim = 0 : i64} : {{.*}} -> tensor<2x6xf32>
  %12 = ap.micro_slice %x {batch = [4, 4, 2, 2], dim = 0} : (!x) -> tensor<2x6xf32>
  // CHECK-NEXT: ap.micro_pad {{.*}} -> tensor<4x6xf32>
  %13 = ap.micro_pad %12 {batch = [4, 4, 2, 2], dim = 0} : (tensor<2x6xf32>) -> !x
  // CHECK-NEXT: ap.accumulate %arg0, %arg0 {kind = "max"}
  %14 = ap.accumulate %x, %x {kind = "max"} : (!x, !x) -> !x
  // CHECK-NEXT: ap.elsewhere : () -> tensor<4x6xf32>
  %15 = ap.elsewhere : () -> !x
  // CHECK-NEXT: ap.sent %arg0 : tensor<4x6xf32>
  ap.sent %x : !x
  // CHECK-NEXT: ap.update %arg0, %{{.*}} : tensor<4x6xf32>, tensor<4x6xf32>
  ap.update %x, %2 : !x, !x
  return
}

!whole = tensor<4x6xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x6xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<4x6xf32, #ap.dist<@m, [[], ["x"]]>>
!sum = tensor<4x6xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!on_first = tensor<4x6xf32, #ap.dist<@first, [[], []]>>
!on_twin = tensor<4x6xf32, #ap.dist<@twin, [["y"], []]>>

// CHECK-LABEL: @steps
func.func @steps(%sum: !sum, %rows: !rows, %first: !on_first) {
  // CHECK-NEXT: ap.reshard %arg0 : tensor<4x6xf32, #m_all_all_sum_x> -> tensor<4x6xf32, #m_x_all>
  %0 = ap.reshard %sum : !sum -> !rows
  // CHECK-NEXT: ap.all_reduce %arg0 : {{.*}}#m_all_all_sum_x> -> {{.*}}#m_all_all>
  %1 = ap.all_reduce %sum : !sum -> !whole
  // CHECK-NEXT: ap.reduce_scatter %arg0 : {{.*}} -> {{.*}}#m_x_all>
  %2 = ap.reduce_scatter %sum : !sum -> !rows
  // CHECK-NEXT: ap.all_gather %arg1 : {{.*}} -> {{.*}}#m_all_all>
  %3 = ap.all_gather %rows : !rows -> !whole
  // CHECK-NEXT: ap.all_to_all %arg1 : {{.*}} -> {{.*}}#m_all_x>
  %4 = ap.all_to_all %rows : !rows -> !columns
  // CHECK-NEXT: ap.broadcast_from %arg2 : {{.*}}#first_all_all> -> {{.*}}#m_all_all>
  %5 = ap.broadcast_from %first : !on_first -> !whole
  // CHECK-NEXT: ap.exchange %arg1 : {{.*}} -> {{.*}}#first_all_all>
  %6 = ap.exchange %rows : !rows -> !on_first
  // CHECK-NEXT: ap.local_slice {{.*}} -> {{.*}}#m_x_all>
  %7 = ap.local_slice %1 : !whole -> !rows
  // CHECK-NEXT: ap.local_pad %arg1 : {{.*}} -> {{.*}}#m_all_all_sum_x>
  %8 = ap.local_pad %rows : !rows -> !sum
  // CHECK-NEXT: ap.relabel %arg1 : {{.*}} -> {{.*}}#twin_y_all>
  %9 = ap.relabel %rows : !rows -> !on_twin
  return
}
