// Each kind of step becomes its NCCL call, in the program of every rank that takes part.
// RUN: autopar-opt %s --ap-lower-to-plan=target=cuda | autopar-opt \
// RUN:   | FileCheck %s --implicit-check-not=plan.nccl

ap.mesh @m axes = ["x"] shape = [2]
ap.mesh @first axes = ["x"] shape = [1]
ap.mesh @apart axes = ["x"] shape = [1] ranks = [2]

!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["x"]]>>
!sum = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!on_first = tensor<8x8xf32, #ap.dist<@first, [[], []]>>
!apart = tensor<8x8xf32, #ap.dist<@apart, [[], []]>>

// CHECK-LABEL: plan.program [@m, @first]
// CHECK: plan.nccl.all_reduce over ["x"] {{.*}} on "communication"
// CHECK: plan.nccl.reduce_scatter over ["x"]
// CHECK: plan.nccl.all_gather over ["x"]
// CHECK: plan.nccl.all_to_all over ["x"]
// CHECK: plan.nccl.broadcast over ["x"]
// CHECK: plan.nccl.exchange
// CHECK-LABEL: plan.program [@m]
// CHECK-COUNT-6: plan.nccl
// CHECK-LABEL: plan.program [@apart]
// CHECK: plan.nccl.exchange
func.func @main(%sum: !sum, %rows: !rows, %first: !on_first)
    -> (!whole, !rows, !whole, !columns, !whole, !apart) {
  %0 = ap.reshard %sum : !sum -> !whole
  %1 = ap.reshard %sum : !sum -> !rows
  %2 = ap.reshard %rows : !rows -> !whole
  %3 = ap.reshard %rows : !rows -> !columns
  %4 = ap.reshard %first : !on_first -> !whole
  %5 = ap.reshard %rows : !rows -> !apart
  return %0, %1, %2, %3, %4, %5 : !whole, !rows, !whole, !columns, !whole, !apart
}
