// No pass relies on anything but the IR: through text, one process a pass, a Llama gets the plan
// that the pipeline gives it.

// DEFINE: %{layouts} = mesh=dp=2,tp=2 shard=input_ids=dp,_ shard=*_proj.weight=tp,_ \
// DEFINE:   shard=*o_proj.weight=_,tp shard=*down_proj.weight=_,tp shard=lm_head.weight=tp,_
// DEFINE: %{training} = optimizer=adamw clip-norm=1

// RUN: autopar-opt %llama --ap-pipeline='%{layouts} %{training}' -o %t.together
// RUN: autopar-opt %llama --ap-annotate='%{layouts}' \
// RUN:   | autopar-opt --ap-propagate \
// RUN:   | autopar-opt --ap-autodiff \
// RUN:   | autopar-opt --ap-optimizer='%{training}' \
// RUN:   | autopar-opt --ap-partition \
// RUN:   | autopar-opt --ap-decompose-reshard \
// RUN:   | autopar-opt --ap-fold-reshard \
// RUN:   | autopar-opt --ap-reshard-op \
// RUN:   | autopar-opt --ap-lower-to-plan -o %t.apart
// RUN: diff %t.together %t.apart
// RUN: autopar-opt %t.apart --emit-bytecode | autopar-opt | diff - %t.apart
// RUN: FileCheck %s --input-file %t.apart

// CHECK: plan.binding "param" "model.layers.1.self_attn.k_proj.weight" {{.*}}32x64xf32, #m_tp_all>
// CHECK: plan.host.all_reduce over ["tp"]
// CHECK: plan.host.all_reduce over ["dp"]
