// Two kernels need the f32 sum of two bf16 tensors. Each adds them again, which moves no more than
// reading the sum. The sum of two f32 tensors is stored.
// RUN: autopar-opt %s --ap-lower-to-plan | FileCheck %s --check-prefixes=CHECK,AGAIN
// RUN: sed 's/^!narrow = .*/!narrow = tensor<8x8xf32>/' %s | autopar-opt --ap-lower-to-plan \
// RUN:   | FileCheck %s --check-prefixes=CHECK,STORED

// CHECK: %[[A:.*]] = plan.buffer {{.*}} binds 0
// CHECK: %[[B:.*]] = plan.buffer {{.*}} binds 1
// AGAIN: plan.launch {{.*}} reads(%[[A]], %[[B]]) writes(%{{[0-9]+}}) on
// STORED: plan.launch {{.*}} reads(%[[A]], %[[B]]) writes(%[[SUM:[0-9]+]], %{{[0-9]+}}) on
// CHECK-NEXT: plan.blas.gemm {{.*}} writes(%[[PRODUCT:.*]]) on
// AGAIN-NEXT: plan.launch {{.*}} reads(%[[A]], %[[B]], %[[PRODUCT]])
// STORED-NEXT: plan.launch {{.*}} reads(%[[SUM]], %[[PRODUCT]])

!narrow = tensor<8x8xbf16>
!wide = tensor<8x8xf32>
func.func @main(%a: !narrow, %b: !narrow) -> !wide {
  %0 = ap.cast %a : (!narrow) -> !wide
  %1 = ap.cast %b : (!narrow) -> !wide
  %sum = ap.add %0, %1 : (!wide, !wide) -> !wide
  %2 = ap.tanh %sum : (!wide) -> !wide
  %3 = ap.matmul %2, %2 : (!wide, !wide) -> !wide
  %4 = ap.mul %sum, %3 : (!wide, !wide) -> !wide
  return %4 : !wide
}
