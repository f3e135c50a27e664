// A slice that is one aligned run of bytes is those bytes, and products write into their concat.
// RUN: autopar-opt %s --split-input-file --ap-lower-to-plan \
// RUN:   | FileCheck %s --implicit-check-not=plan.launch

// CHECK-LABEL: plan.program
// CHECK-DAG: plan.buffer at [[#JOINED:]] bytes 512 binds 2
// CHECK: %[[WHOLE:.*]] = plan.buffer at [[#AT:]] bytes 512 :
// CHECK-NEXT: %[[LOWER:.*]] = plan.buffer at [[#AT+256]] bytes 256
// CHECK-NEXT: %[[FIRST:.*]] = plan.buffer at [[#JOINED]] bytes 256
// CHECK-NEXT: %[[UPPER:.*]] = plan.buffer at [[#AT]] bytes 256
// CHECK-NEXT: %[[SECOND:.*]] = plan.buffer at [[#JOINED+256]] bytes 256
// CHECK: plan.blas.gemm {{.*}} writes(%[[WHOLE]])
// CHECK-NEXT: plan.blas.gemm {{.*}} reads(%[[LOWER]], {{.*}} writes(%[[FIRST]])
// CHECK-NEXT: plan.blas.gemm {{.*}} reads(%[[UPPER]], {{.*}} writes(%[[SECOND]])
!x = tensor<16x8xf32>
!half = tensor<8x8xf32>
func.func @main(%x: !x, %w: !half) -> !x {
  %0 = ap.matmul %x, %w : (!x, !half) -> !x
  %1 = ap.slice %0 {starts = [8, 0], ends = [16, 8]} : (!x) -> !half
  %2 = ap.slice %0 {starts = [0, 0], ends = [8, 8]} : (!x) -> !half
  %3 = ap.matmul %1, %w : (!half, !half) -> !half
  %4 = ap.matmul %2, %w : (!half, !half) -> !half
  %5 = ap.concat %3, %4 {dim = 0} : (!half, !half) -> !x
  return %5 : !x
}

// -----

// A slice off the alignment is copied, and so is a concat of columns.
// CHECK-LABEL: plan.program
// CHECK: plan.blas.gemm
// CHECK-NEXT: plan.launch
// CHECK-NEXT: plan.blas.gemm
// CHECK-NEXT: plan.blas.gemm
// CHECK-NEXT: plan.launch
!x = tensor<16x8xf32>
!half = tensor<8x8xf32>
func.func @main(%x: !x, %w: !half) -> tensor<8x16xf32> {
  %0 = ap.matmul %x, %w : (!x, !half) -> !x
  %1 = ap.slice %0 {starts = [1, 0], ends = [9, 8]} : (!x) -> !half
  %2 = ap.matmul %1, %w : (!half, !half) -> !half
  %3 = ap.matmul %w, %1 : (!half, !half) -> !half
  %4 = ap.concat %2, %3 {dim = 1} : (!half, !half) -> tensor<8x16xf32>
  return %4 : tensor<8x16xf32>
}
