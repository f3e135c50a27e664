// No pass relies on anything but the IR: through text, one process a pass, a Llama gets the plan
// that the pipeline gives it.

// DEFINE: %{layouts} = mesh=pp=2,dp=2,tp=2 shard=input_ids=dp,_ shard=*_proj.weight=tp,_ \
// DEFINE:   shard=*o_proj.weight=_,tp shard=*down_proj.weight=_,tp shard=lm_head.weight=tp,_
// DEFINE: %{training} = optimizer=adamw clip-norm=1 amp=bf16
// DEFINE: %{stages} = pipeline-axis=pp chunks=2
// DEFINE: %{zero} = zero=3 zero-axis=dp micro-batches=2

// RUN: autopar-opt %llama -o %t.together --ap-pipeline='%{layouts} %{training} %{stages} \
// RUN:   %{zero} sequence-parallel=tp recompute=model.layers.* schedule=vpp'
// RUN: autopar-opt %llama --ap-annotate='%{layouts}' \
// RUN:   | autopar-opt --ap-simplify \
// RUN:   | autopar-opt --ap-count-flops=optimizer=adamw \
// RUN:   | autopar-opt --ap-cut-stages='%{stages} amp=bf16' \
// RUN:   | autopar-opt --ap-amp \
// RUN:   | autopar-opt --ap-propagate \
// RUN:   | autopar-opt --ap-sequence-parallel=sequence-parallel=tp \
// RUN:   | autopar-opt --ap-autodiff \
// RUN:   | autopar-opt --ap-recompute='recompute=model.layers.*' \
// RUN:   | autopar-opt --ap-zero='%{zero} amp=bf16' \
// RUN:   | autopar-opt --ap-optimizer='%{training}' \
// RUN:   | autopar-opt --ap-partition \
// RUN:   | autopar-opt --ap-micro-batch=micro-batches=2 \
// RUN:   | autopar-opt --ap-decompose-reshard \
// RUN:   | autopar-opt --ap-fold-reshard \
// RUN:   | autopar-opt --ap-reshard-op \
// RUN:   | autopar-opt --ap-schedule=schedule=vpp \
// RUN:   | autopar-opt --ap-overlap \
// RUN:   | autopar-opt --ap-lower-to-plan -o %t.apart
// The places that faults would name are those of each pass's own input.
// RUN: sed -i 's/checks = "[^"]*"/checks = ""/' %t.together %t.apart
// RUN: cmp %t.together %t.apart
// RUN: autopar-opt %t.apart --emit-bytecode | autopar-opt | cmp - %t.apart
// RUN: FileCheck %s --input-file %t.apart

// CHECK: plan.binding "param" "model.layers.1.self_attn.k_proj.weight" {{.*}}32x64xf32, #stage
// CHECK-DAG: plan.host.reduce_scatter over ["tp"]
// CHECK-DAG: plan.host.all_gather over ["dp"]
// CHECK-DAG: plan.host.exchange
