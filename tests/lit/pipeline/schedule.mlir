// Ops are sorted into jobs. A transfer belongs to the chunk that receives it, and under zb the
// weights' gradients are jobs of their own.
// RUN: autopar-opt %s --ap-cut-stages --ap-autodiff --ap-schedule=schedule=zb | autopar-opt \
// RUN:   | FileCheck %s
// CHECK: ap.schedule = "zb"
// CHECK: ap.matmul {{.*}} {ap.chunk = 0 : i64, ap.role = "forward"
// CHECK: ap.exchange {{.*}} {ap.chunk = 1 : i64, ap.inbound, ap.role = "forward"
// CHECK: ap.matmul {{.*}} {ap.chunk = 1 : i64, ap.role = "forward"
// CHECK: ap.contract {{.*}}, %arg2 {ap.chunk = 1 : i64, ap.role = "backward"
// CHECK: ap.exchange {{.*}} {ap.chunk = 0 : i64, ap.inbound, ap.role = "backward"
// CHECK: ap.contract {{.*}} {ap.chunk = 1 : i64, ap.role = "weight_grad"
// CHECK: ap.contract {{.*}} {ap.chunk = 0 : i64, ap.role = "weight_grad"

// Each rank's forward and backward jobs, in the plan's order.
// DEFINE: %{schedule} =
// DEFINE: %{jobs} = autopar-opt %s --ap-pipeline='optimizer=sgd micro-batches=4 schedule=%{schedule}' \
// DEFINE:   | autopar-opt | awk -f %S/list_jobs.awk | xargs | FileCheck %s --match-full-lines

// REDEFINE: %{schedule} = fthenb
// RUN: %{jobs} --check-prefix=FTHENB
// FTHENB: rank F0 F1 F2 F3 B0 B1 B2 B3 rank F0 F1 F2 F3 B0 B1 B2 B3
// REDEFINE: %{schedule} = 1f1b
// RUN: %{jobs} --check-prefix=ALTERNATE
// REDEFINE: %{schedule} = zb
// RUN: %{jobs} --check-prefix=ALTERNATE
// ALTERNATE: rank F0 F1 B0 F2 B1 F3 B2 B3 rank F0 B0 F1 B1 F2 B2 F3 B3

ap.mesh @first axes = ["x"] shape = [1]
ap.mesh @second axes = ["x"] shape = [1] ranks = [1]
!any = tensor<8x8xf32>
!early = tensor<8x8xf32, #ap.dist<@first, [[], []]>>
!late = tensor<8x8xf32, #ap.dist<@second, [[], []]>>

func.func @main(%x: !early {ap.name = "x", ap.batch},
                %v: !early {ap.name = "v", ap.param},
                %w: !late {ap.name = "w", ap.param})
    -> (tensor<f32> {ap.name = "loss"}) {
  %0 = ap.matmul %x, %v : (!early, !early) -> !any
  %1 = ap.matmul %0, %w : (!any, !late) -> !any
  %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!any) -> tensor<f32>
  return %2 : tensor<f32>
}
