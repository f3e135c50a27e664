// A product writes its gradient in f32, adds it to the micro-batches' total, and adds a bias.
// RUN: autopar-opt %s --ap-pipeline='optimizer=none amp=bf16' \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: autopar-opt %s --ap-pipeline='optimizer=none amp=bf16 micro-batches=4 target=cuda' \
// RUN:   | autopar-opt | FileCheck %s --check-prefixes=CHECK,CUDA

// CHECK: %[[GRAD:.*]] = plan.buffer {{.*}} binds 4 : tensor<8x16xf32
// CHECK: %[[BIAS:.*]] = plan.buffer {{.*}} : tensor<16xbf16
// CHECK-NOT: writes({{.*}}%[[GRAD]]{{[,)]}}
// CPU: plan.blas.gemm "mk,kn,n->mn" reads(%{{.*}}, %{{.*}}, %[[BIAS]])
// CUDA: plan.cublas.gemm "mk,kn,n->mn" reads(%{{.*}}, %{{.*}}, %[[BIAS]])
// CHECK-NOT: writes({{.*}}%[[GRAD]]{{[,)]}}
// CPU: plan.blas.gemm {{.*}} writes(%[[GRAD]]) on "compute"{{$}}
// CUDA: plan.cublas.gemm {{.*}} writes(%[[GRAD]]) on "compute" {numbers = array<i64: 1>}
// CHECK-NOT: plan.launch

!x = tensor<64x8xf32>
!w = tensor<8x16xf32>
!b = tensor<16xf32>
!y = tensor<64x16xf32>
func.func @main(%x: !x {ap.name = "x", ap.batch}, %w: !w {ap.name = "w", ap.param},
                %b: !b {ap.name = "b", ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %w : (!x, !w) -> !y
  %1 = ap.add %0, %b : (!y, !b) -> !y
  %2 = ap.tanh %1 : (!y) -> !y
  %3 = ap.reduce %2 {kind = "sum", dims = [0, 1]} : (!y) -> tensor<f32>
  return %3 : tensor<f32>
}
