// RUN: autopar-opt %s --ap-annotate=mesh=ep=4 --ap-autodiff --ap-expert-rounds \
// RUN:   | autopar-opt | FileCheck %s --check-prefix=ROUNDS
// RUN: autopar-opt %s --ap-annotate=mesh=ep=2 --ap-autodiff --ap-expert-rounds=target=cuda \
// RUN:   | FileCheck %s --check-prefix=BESIDE
// RUN: autopar-opt %s --ap-pipeline='mesh=ep=4 optimizer=sgd target=cuda' | autopar-opt \
// RUN:   | FileCheck %s --check-prefix=PLAN --implicit-check-not=reads_counts
// RUN: not autopar-opt %s --ap-route-experts=expert-capacity=0.5 2>&1 | FileCheck %s --check-prefix=SMALL

// The activation stays with the experts. A second round holds the worst routing.
// ROUNDS:      ap.dispatch {{.*}}round = 0{{.*}} -> tensor<32x8xf32
// ROUNDS-NEXT: ap.ragged_matmul
// ROUNDS-NEXT: ap.silu {{.*}} -> tensor<32x6xf32
// ROUNDS-NEXT: ap.ragged_matmul
// ROUNDS-NEXT: %[[FIRST:.*]] = ap.combine
// ROUNDS-NEXT: ap.dispatch {{.*}}round = 1
// ROUNDS:      ap.combine %{{.*}}, %{{.*}}, %[[FIRST]] {{.*}}round = 1
// ROUNDS-NOT:  round = 2

// The shared expert's products run while rows travel, in both passes.
// BESIDE:      ap.dispatch {{.*}}"forward"
// BESIDE-NEXT: ap.matmul
// BESIDE:      ap.ragged_matmul
// BESIDE:      ap.dispatch {{.*}}"backward"
// BESIDE:      ap.contract
// BESIDE:      ap.ragged_matmul
// BESIDE:      ap.combine {{.*}}"backward"
// BESIDE-NOT:  ap.add
// BESIDE:      ap.ragged_outer

// The host waits for the counts once, for both passes and both rounds.
// PLAN: plan.round [-1, 4, 16] {{.*}}reads_counts
// PLAN: plan.nccl.dispatch over ["ep"] {{.*}} on "communication"
// PLAN: plan.call "matmul_ragged" "rm,emn->rn"
// PLAN: plan.nccl.combine over ["ep"]

// SMALL: expected a number of 1 or more

!x = tensor<16x8xf32>
!inner = tensor<16x6xf32>
func.func @main(%x: !x {ap.batch}, %ids: tensor<16xi64> {ap.batch}, %scale: tensor<8xf32> {ap.param},
                %up: tensor<4x8x6xf32> {ap.param}, %down: tensor<4x6x8xf32> {ap.param},
                %shared: tensor<8x8xf32> {ap.param}) -> tensor<f32> {
  %0 = ap.mul %x, %scale : (!x, tensor<8xf32>) -> !x
  %1 = ap.grouped_matmul %0, %up, %ids : (!x, tensor<4x8x6xf32>, tensor<16xi64>) -> !inner
  %2 = ap.silu %1 : (!inner) -> !inner
  %3 = ap.grouped_matmul %2, %down, %ids : (!inner, tensor<4x6x8xf32>, tensor<16xi64>) -> !x
  %4 = ap.matmul %0, %shared : (!x, tensor<8x8xf32>) -> !x
  %5 = ap.add %3, %4 : (!x, !x) -> !x
  %6 = ap.tanh %5 : (!x) -> !x
  %7 = ap.reduce %6 {kind = "sum", dims = [0, 1]} : (!x) -> tensor<f32>
  return %7 : tensor<f32>
}
