// A norm that every tp rank would repeat takes its share of the sequence, so the all-reduce before
// it becomes a reduce-scatter and an all-gather.
// RUN: autopar-opt %s --ap-sequence-parallel=sequence-parallel=tp \
// RUN:   | autopar-opt --ap-partition %reshard-passes | FileCheck %s %no-other-collective
// RUN: autopar-opt %s --ap-partition %reshard-passes | FileCheck %s --check-prefix=WITHOUT
// The backward pass reads what was gathered, unless that is too large to keep.
// RUN: autopar-opt %s --ap-sequence-parallel=sequence-parallel=tp | not grep ap.transient
// RUN: sed s/2x8x/2x80000000x/g %s | autopar-opt --ap-sequence-parallel=sequence-parallel=tp \
// RUN:   | grep ap.transient
// RUN: sed s/2x8x/2x80000000x/g %s \
// RUN:   | autopar-opt --ap-sequence-parallel='sequence-parallel=tp keep-gathered=true' \
// RUN:   | not grep ap.transient
// RUN: not autopar-opt %s --ap-sequence-parallel=sequence-parallel=sp 2>&1 \
// RUN:   | FileCheck %s --check-prefix=AXIS

// WITHOUT-NOT: #m_all_tp_all
// AXIS: 'sp'

ap.mesh @m axes = ["tp"] shape = [2]
!any = tensor<2x8x16xf32>
!rows = tensor<16x16xf32, #ap.dist<@m, [["tp"], []]>>
!columns = tensor<16x16xf32, #ap.dist<@m, [[], ["tp"]]>>
!out = tensor<2x8x16xf32, #ap.dist<@m, [[], [], ["tp"]]>>

// CHECK: ap.matmul {{.*}} -> tensor<2x8x16xf32, #m_all_all_all_sum_tp>
// CHECK: ap.reduce_scatter {{.*}} -> tensor<2x8x16xf32, #m_all_tp_all>
// CHECK: ap.sqrt {{.*}} -> tensor<2x8x1xf32, #m_all_tp_all>
// CHECK: %[[ALL:.*]] = ap.all_gather {{.*}} : tensor<2x8x16xf32, #m_all_tp_all>
// CHECK: ap.matmul %[[ALL]]
func.func @main(%x: !any {ap.batch}, %up: !columns {ap.param}, %down: !rows {ap.param},
                %scale: tensor<16xf32> {ap.param}, %next: !columns {ap.param}) -> !out {
  %0 = ap.matmul %x, %up : (!any, !columns) -> !any
  %1 = ap.matmul %0, %down : (!any, !rows) -> !any
  %2 = ap.rms_norm %1, %scale : (!any, tensor<16xf32>) -> !any
  %3 = ap.matmul %2, %next : (!any, !columns) -> !out
  return %3 : !out
}
