// With the vocabulary split, neither the table nor the logits move, forward or backward.
// RUN: autopar-opt %s --ap-autodiff --ap-partition %reshard-passes \
// RUN:   | FileCheck %s %no-other-collective

ap.mesh @m axes = ["tp"] shape = [4]

!table = tensor<1000x16xf32, #ap.dist<@m, [["tp"], []]>>
!ids = tensor<8xi64>

func.func @main(%ids: !ids, %labels: !ids, %table: !table {ap.param}, %head: !table {ap.param})
    -> tensor<f32> {
  // CHECK: %[[ROWS:.*]] = ap.embedding %arg2, %arg0 {{.*}} -> tensor<8x16xf32, #m_all_all_sum_tp>
  // CHECK: ap.all_reduce %[[ROWS]]
  %0 = ap.embedding %table, %ids : (!table, !ids) -> tensor<8x16xf32>
  // CHECK: ap.matmul {{.*}} -> tensor<8x1000xf32, #m_all_tp>
  %1 = ap.matmul %0, %head {transpose_b} : (tensor<8x16xf32>, !table) -> tensor<8x1000xf32>
  // CHECK: ap.all_reduce {{.*}} : tensor<8x1xf32, #m_all_all_max_tp>
  // CHECK-COUNT-2: ap.all_reduce {{.*}} : tensor<8x1xf32, #m_all_all_sum_tp>
  %2 = ap.cross_entropy %1, %labels : (tensor<8x1000xf32>, !ids) -> tensor<f32>
  // CHECK: ap.all_reduce {{.*}} {ap.role = "backward"} : tensor<8x16xf32, #m_all_all_sum_tp>
  // CHECK: %[[G:.*]] = ap.embedding_grad {{.*}} -> tensor<1000x16xf32, #m_tp_all>
  // CHECK: ap.param_grad %arg2, %[[G]]
  return %2 : tensor<f32>
}
