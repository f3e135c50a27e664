// A reader sees each cuBLAS and NCCL call, its stream and its events. The all-reduce starts once
// its product is done, and overlaps the next product, which does not need it.
// RUN: autopar-opt %s --ap-lower-to-plan=target=cuda | autopar-opt | FileCheck %s --check-prefix=CUDA
// RUN: autopar-opt %s --ap-lower-to-plan | autopar-opt | FileCheck %s --check-prefix=CPU

// CUDA: plan.header "cuda"
// CUDA: plan.kernel @[[KERNEL:[^ ]*]] {{.*}}__global__
// CUDA: plan.program [@m] arena
// CUDA-DAG: %[[X:.*]] = plan.buffer {{.*}} binds 0 of_tensor 0 :
// CUDA-DAG: %[[V:.*]] = plan.buffer {{.*}} binds 1 of_tensor 1 :
// CUDA-DAG: %[[W:.*]] = plan.buffer {{.*}} binds 2 of_tensor 2 :
// CUDA: plan.job "F"
// CUDA-NEXT: plan.cublas.gemm "mk,kn->mn" reads(%[[X]], %[[V]]) writes(%[[PART:.*]]) on "compute"
// CUDA-NEXT: plan.record event [[READY:[0-9]+]] on "compute"
// CUDA-NEXT: plan.wait event [[READY]] on "communication"
// CUDA-NEXT: plan.nccl.all_reduce over ["tp"] reads(%[[PART]]) writes(%[[SUM:.*]]) on "communication"
// CUDA-NEXT: plan.record event [[DONE:[0-9]+]] on "communication"
// CUDA-NEXT: plan.cublas.gemm "mk,nk->mn" reads(%[[W]], %[[W]]) writes(%[[OTHER:.*]]) on "compute"
// CUDA-NEXT: plan.wait event [[DONE]] on "compute"
// CUDA-NEXT: plan.launch @[[KERNEL]] reads(%[[SUM]], %[[OTHER]]) {{.*}} on "compute"
// CUDA-NOT: plan.launch

// CPU: plan.header "cpu"
// CPU-NOT: __global__
// CPU: plan.blas.gemm "mk,kn->mn"
// CPU: plan.host.all_reduce over ["tp"]
// CPU: plan.blas.gemm "mk,nk->mn"
// CPU: plan.launch

// RUN: autopar-opt %s --ap-lower-to-plan='target=cuda tf32=true' | FileCheck %s --check-prefix=TF32
// TF32: plan.header "cuda" {tf32}

ap.mesh @m axes = ["tp"] shape = [2]
!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<8x8xf32, #ap.dist<@m, [["tp"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["tp"]]>>

func.func @main(%x: !columns, %v: !rows, %w: !whole) -> !whole {
  %0 = ap.matmul %x, %v : (!columns, !rows) -> !whole
  %1 = ap.matmul %w, %w {transpose_b} : (!whole, !whole) -> !whole
  %2 = ap.max %0, %1 : (!whole, !whole) -> !whole
  %3 = ap.tanh %2 : (!whole) -> !whole
  return %3 : !whole
}
