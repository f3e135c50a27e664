// A rank's 32 rows go as 11, 11 and 10, and each size has its own ops. Sums stay pending across the
// micro-batches, so each gradient is reduced once a step.
// RUN: autopar-opt %s --ap-autodiff --ap-micro-batch=micro-batches=3 | autopar-opt %reshard-passes \
// RUN:   | FileCheck %s %no-other-collective
// CHECK: ap.micro_batches = array<i64: 0, 0, 1>
// CHECK: ap.micro_slice %arg0 {ap.micro = 0 {{.*}} -> tensor<22x8xf32, #m_dp_all>
// CHECK: ap.micro_slice %arg0 {ap.micro = 1 {{.*}} -> tensor<20x8xf32, #m_dp_all>
// CHECK: ap.constant {{.*}}"prologue"
// CHECK: %[[LARGE:.*]] = ap.contract {{.*}} {ap.micro = 0 {{.*}}#m_all_all_sum_dp>{{$}}
// CHECK: %[[SMALL:.*]] = ap.contract {{.*}} {ap.micro = 1 {{.*}}#m_all_all_sum_dp>{{$}}
// CHECK: %[[SUM:.*]] = ap.accumulate %[[LARGE]], %[[SMALL]]
// CHECK: %[[W:.*]] = ap.all_reduce %[[SUM]] {ap.role = "optimizer"
// CHECK: %[[V:.*]] = ap.all_reduce %{{.*}} {ap.role = "optimizer"
// CHECK: ap.param_grad %arg1, %[[V]]
// CHECK: ap.param_grad %arg2, %[[W]]
// CHECK: ap.param_grad %arg3 {

// Under ZeRO-2 each micro-batch reduces its gradient, so that only a block is accumulated.
// RUN: autopar-opt %s --ap-autodiff --ap-zero='zero=2 micro-batches=2' \
// RUN:   --ap-micro-batch=micro-batches=2 %reshard-passes | FileCheck %s --check-prefix=ZERO
// ZERO: %[[BLOCK:.*]] = ap.reduce_scatter %{{.*}} {ap.micro = 0 : i64, ap.role = "backward"
// ZERO: ap.accumulate %[[BLOCK]] {{.*}} -> tensor<8x8xf32, #m_dp_all>

// RUN: not autopar-opt %s --ap-micro-batch=micro-batches=33 2>&1 | FileCheck %s --check-prefix=MANY
// MANY: --micro-batches 33 is more than the 32 rows that a rank has of this batch

ap.mesh @m axes = ["dp"] shape = [2]
!any = tensor<64x8xf32>
!batch = tensor<64x8xf32, #ap.dist<@m, [["dp"], []]>>
!weight = tensor<8x8xf32>

func.func @main(%x: !batch {ap.batch}, %v: !weight {ap.name = "v", ap.param},
                %w: !weight {ap.name = "w", ap.param},
                %unused: !weight {ap.name = "unused", ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %v {ap.scope = "layers.0"} : (!batch, !weight) -> !any
  %1 = ap.matmul %0, %w {ap.scope = "layers.1"} : (!any, !weight) -> !any
  %2 = ap.exp %1 {ap.scope = "loss"} : (!any) -> !any
  %3 = ap.reduce %2 {kind = "sum", dims = [0, 1], ap.scope = "loss"} : (!any) -> tensor<f32>
  return %3 : tensor<f32>
}
