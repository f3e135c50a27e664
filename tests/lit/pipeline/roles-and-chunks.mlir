// With every strategy on, the ops that each pass makes are in the role and the chunk of their cause.
// RUN: autopar-opt %llama -o %t \
// RUN:   --ap-annotate='mesh=pp=2,dp=2,tp=2 shard=input_ids=dp,_ shard=labels=dp,_ \
// RUN:     shard=*_proj.weight=tp,_ shard=*o_proj.weight=_,tp shard=*down_proj.weight=_,tp' \
// RUN:   --ap-cut-stages=pipeline-axis=pp --ap-amp --ap-sequence-parallel=sequence-parallel=tp \
// RUN:   --ap-autodiff --ap-recompute='recompute=model.layers.*' \
// RUN:   --ap-zero='zero=3 zero-axis=dp micro-batches=2' --ap-optimizer='optimizer=adamw amp=bf16' \
// RUN:   --ap-micro-batch=micro-batches=2 %reshard-passes

// No op lacks either.
// RUN: grep -E '^    (%|ap)' %t | not grep -v 'ap.chunk = .*ap.role = '

// No op of one stage is in the other's chunk, unless it moves data between them.
// RUN: grep -E 'ap.role = "(forward|backward)"' %t | grep -v ap.exchange > %t.local
// RUN: not grep -E 'ap.chunk = 0 .*#stage1|ap.chunk = 1 .*#stage0' %t.local

// RUN: FileCheck %s --input-file %t
// Accumulation.
// CHECK-DAG: ap.micro_slice {{.*}} {ap.chunk = 0 {{.*}}ap.role = "forward"
// CHECK-DAG: ap.micro_slice {{.*}} {ap.chunk = 1 {{.*}}ap.role = "forward"
// CHECK-DAG: ap.accumulate {{.*}} {ap.chunk = 0 {{.*}}ap.role = "optimizer"{{.*}}#stage0
// CHECK-DAG: ap.accumulate {{.*}} {ap.chunk = 1 {{.*}}ap.role = "optimizer"{{.*}}#stage1
// Recomputation.
// CHECK-DAG: ap.attention_forward {{.*}} {ap.chunk = 0 {{.*}}ap.role = "backward", ap.scope = "model.layers.0"
// CHECK-DAG: ap.matmul {{.*}} {ap.chunk = 1 {{.*}}ap.role = "backward", ap.scope = "model.layers.1"
// Sequence parallelism.
// CHECK-DAG: ap.reduce_scatter {{.*}} {ap.chunk = 0 {{.*}}ap.role = "forward"{{.*}}#stage0_dp_tp_all>
// CHECK-DAG: ap.all_gather {{.*}} {ap.chunk = 1 {{.*}}ap.role = "backward"{{.*}}#stage1_dp_tp_all>
// ZeRO.
// CHECK-DAG: ap.all_gather {{.*}} {ap.chunk = 0 {{.*}}ap.role = "forward"{{.*}} -> tensor<64x64xbf16, #stage0_tp_all>
// CHECK-DAG: ap.all_gather {{.*}} {ap.chunk = 0 {{.*}}ap.role = "backward"{{.*}} -> tensor<64x64xbf16, #stage0_tp_all>
// CHECK-DAG: ap.reduce_scatter {{.*}} {ap.chunk = 1 {{.*}}ap.role = "backward"{{.*}}_sum_dp>
// Resharding between the stages.
// CHECK-DAG: ap.exchange {{.*}} {ap.chunk = 1 {{.*}}ap.role = "forward"{{.*}}#stage0{{.*}} -> {{.*}}#stage1
// CHECK-DAG: ap.exchange {{.*}} {ap.chunk = 0 {{.*}}ap.role = "backward"{{.*}}#stage1{{.*}} -> {{.*}}#stage0
