// A training step is three jobs. Gradients are reduced during the backward pass, and the optimizer
// waits for them and then writes the parameters in place.
// RUN: autopar-opt %mlp --ap-pipeline='optimizer=adamw target=cuda' | autopar-opt | FileCheck %s

// CHECK: plan.binding "input" "labels" {batch, index_bound = 10 : i64}
// CHECK: plan.binding "param" "up"
// CHECK: plan.binding "state" "up.exp_avg"
// CHECK: plan.binding "result" "loss"
// CHECK: plan.binding "gradient" "up"
// CHECK: %[[UP:.*]] = plan.buffer {{.*}} bytes 2048 binds 2 of_tensor 2 :
// CHECK: plan.job "F"
// CHECK: plan.cublas.gemm {{.*}} reads(%{{.*}}, %[[UP]])
// CHECK: plan.nccl.all_reduce over ["tp"]
// CHECK: plan.job "B"
// CHECK: plan.nccl.all_reduce over ["dp"]
// CHECK: plan.record event {{.*}} on "communication"
// CHECK: plan.job "O"
// CHECK: plan.wait event {{.*}} on "compute"
// CHECK: plan.launch {{.*}} writes({{.*}}%[[UP]]{{[,)]}}
