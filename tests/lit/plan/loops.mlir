// Micro-batches are a loop over jobs that share their instructions. What a micro-batch keeps while
// others run lies in a ring, and a transfer records an event for its slot.
// DEFINE: %{flags} = optimizer=none mesh=pp=2 pipeline-axis=pp target=cuda
// RUN: autopar-opt %s --ap-pipeline='%{flags} micro-batches=16' | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --ap-pipeline='%{flags} micro-batches=64' | FileCheck %s --check-prefix=MANY

// CHECK-LABEL: plan.program [@stage0]
// CHECK: plan.ring at {{[0-9]+}} slots 2
// CHECK: %[[KEPT:.*]] = plan.buffer {{.*}} of_ring 0
// CHECK: plan.loop 2 step 1 {
// CHECK-NEXT: plan.job "F" micro_batch 0 chunk 0 {
// CHECK: plan.wait event [[SENT:[0-9]+]] slots 2 on "compute"
// CHECK-NEXT: plan.cublas.gemm {{.*}} writes(%[[KEPT]])
// CHECK: plan.nccl.exchange {{.*}} reads(%[[KEPT]])
// CHECK-NEXT: plan.record event [[SENT]] slots 2 on "communication"
// CHECK: plan.loop 7 step 2 {
// CHECK: plan.job "B" micro_batch 0 chunk 0 {
// CHECK: plan.launch {{.*}} reads({{.*}}%[[KEPT]])
// CHECK: plan.job "F" micro_batch 2 chunk 0 repeats 0 {
// CHECK-NEXT: }
// CHECK: plan.loop 2 step 1 {
// CHECK-NOT: plan.cublas.gemm
// CHECK: plan.job "B" micro_batch 14 chunk 0 repeats
// CHECK-LABEL: plan.program [@stage1]

// MANY: plan.ring at {{[0-9]+}} slots 2
// MANY: plan.loop 31 step 2 {
// MANY: plan.job "B" micro_batch 62 chunk 0 repeats

// With one micro-batch at a time, nothing needs a ring.
// RUN: autopar-opt %s --ap-pipeline='optimizer=sgd micro-batches=16' \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=plan.ring
// PLAIN: plan.loop 16 step 1 {
// PLAIN-NEXT: plan.job "F" micro_batch 0
// PLAIN: plan.job "B" micro_batch 0
// PLAIN: {{^    }}plan.job "O"

!x = tensor<64x8xf32>
!w = tensor<8x8xf32>
func.func @main(%x: !x {ap.name = "x", ap.batch}, %v: !w {ap.name = "v", ap.param},
                %w: !w {ap.name = "w", ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %v : (!x, !w) -> !x
  %1 = ap.tanh %0 : (!x) -> !x
  %2 = ap.matmul %1, %w : (!x, !w) -> !x
  %3 = ap.tanh %2 : (!x) -> !x
  %4 = ap.reduce %3 {kind = "sum", dims = [0, 1]} : (!x) -> tensor<f32>
  return %4 : tensor<f32>
}
