// The axis leaves the mesh, and the four products are shared out. A constant is rebuilt where it is
// used, and a weight that two stages use gets a copy.
// RUN: autopar-opt %s --ap-cut-stages=pipeline-axis=pp | autopar-opt | FileCheck %s
// CHECK-NOT: ap.mesh @m
// CHECK: ap.mesh @stage0 axes = ["dp"] shape = [2] ranks = [0, 1]
// CHECK: ap.mesh @stage1 axes = ["dp"] shape = [2] ranks = [2, 3]
// CHECK: %arg0: tensor<8x8xf32, #stage0_dp_all>
// CHECK-SAME: %arg4: tensor<8x8xf32> {ap.copy, ap.name = "a", ap.param}
// CHECK-SAME: ap.chunks = [@stage0, @stage1]
// CHECK: ap.matmul %arg0, %arg1 {ap.chunk = 0
// CHECK: ap.constant {ap.chunk = 0
// CHECK: ap.matmul %{{.*}}, %arg2 {ap.chunk = 0
// CHECK: ap.matmul %{{.*}}, %arg3 {ap.chunk = 1
// CHECK: ap.matmul %{{.*}}, %arg4 {ap.chunk = 1
// CHECK: ap.constant {ap.chunk = 1

// RUN: autopar-opt %s --ap-cut-stages='pipeline-axis=pp chunks=2' --ap-propagate \
// RUN:   | FileCheck %s --check-prefix=VIRTUAL
// VIRTUAL: ap.chunks = [@stage0, @stage1, @stage0, @stage1]
// VIRTUAL: ap.matmul {{.*}} {ap.chunk = 0 {{.*}} -> tensor<8x8xf32, #stage0_dp_all>
// VIRTUAL: ap.matmul {{.*}} {ap.chunk = 1 {{.*}} -> tensor<8x8xf32, #stage1_dp_all>
// VIRTUAL: ap.matmul {{.*}} {ap.chunk = 2 {{.*}} -> tensor<8x8xf32, #stage0_dp_all>
// VIRTUAL: ap.matmul {{.*}} {ap.chunk = 3 {{.*}} -> tensor<8x8xf32, #stage1_dp_all>

// Both copies get the same sum of their gradients.
// RUN: autopar-opt %s --ap-cut-stages=pipeline-axis=pp --ap-optimizer=optimizer=sgd \
// RUN:   | FileCheck %s --check-prefix=SHARED
// SHARED: %[[SUM:[0-9]+]] = ap.add {{.*}} -> tensor<8x8xf32, #stage0_
// SHARED: ap.param_grad %arg1, %[[SUM]]
// SHARED: %[[SENT:[0-9]+]] = ap.reshard %[[SUM]] {{.*}} -> tensor<8x8xf32, #stage1_
// SHARED: ap.param_grad %arg4, %[[SENT]]

// DEFINE: %{refused} = not autopar-opt %s 2>&1 --ap-cut-stages
// RUN: %{refused}=pipeline-axis=dp | FileCheck %s --check-prefix=USED
// USED: this layout uses 'dp', which --pipeline-axis takes out of the mesh
// RUN: %{refused}='pipeline-axis=pp chunks=9' | FileCheck %s --check-prefix=MANY
// MANY: the pipeline has 18 chunks, but the program only

ap.mesh @m axes = ["pp", "dp"] shape = [2, 2]
!any = tensor<8x8xf32>
!batch = tensor<8x8xf32, #ap.dist<@m, [["dp"], []]>>

func.func @main(%x: !batch {ap.name = "x", ap.batch}, %a: !any {ap.name = "a", ap.param},
                %b: !any {ap.name = "b", ap.param}, %c: !any {ap.name = "c", ap.param})
    -> tensor<f32> {
  %two = ap.constant {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %0 = ap.matmul %x, %a : (!batch, !any) -> !any
  %1 = ap.mul %0, %two : (!any, tensor<f32>) -> !any
  %2 = ap.matmul %1, %b : (!any, !any) -> !any
  %3 = ap.matmul %2, %c : (!any, !any) -> !any
  %4 = ap.matmul %3, %a : (!any, !any) -> !any
  %5 = ap.mul %4, %two : (!any, tensor<f32>) -> !any
  %6 = ap.reduce %5 {kind = "sum", dims = [0, 1]} : (!any) -> tensor<f32>
  return %6 : tensor<f32>
}
