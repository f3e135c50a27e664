// Each stage splits one thing more: the state, then the gradients as they appear, then the weights.
// DEFINE: %{flags} =
// DEFINE: %{zero} = autopar-opt %s --ap-autodiff --ap-zero='%{flags}' \
// DEFINE:   | autopar-opt --ap-optimizer=optimizer=adamw --ap-partition %reshard-passes \
// DEFINE:   | FileCheck %s %no-other-collective

// REDEFINE: %{flags} = zero=1
// RUN: %{zero} --check-prefixes=WHOLE,ONE,UPDATE
// REDEFINE: %{flags} = zero=2 zero-axis=dp
// RUN: %{zero} --check-prefixes=WHOLE,TWO,UPDATE
// WHOLE: #m_all_all> {ap.name = "v", ap.param}
// WHOLE-SAME: #m_dp_all> {ap.name = "v.exp_avg", ap.state}
// WHOLE-NOT: unused.exp_avg
// ONE-COUNT-3: ap.reduce_scatter {{.*}}"optimizer"
// TWO: ap.reduce_scatter {{.*}}"backward", ap.scope = "head"
// TWO: ap.reduce_scatter {{.*}}"backward", ap.scope = "layers.1"
// TWO: ap.contract {{.*}}"layers.0"
// TWO: ap.reduce_scatter {{.*}}"backward", ap.scope = "layers.0"
// UPDATE-COUNT-3: ap.all_gather {{.*}}"optimizer"

// Only w is gathered again: the head was used last and stays, and the input has no gradient.
// REDEFINE: %{flags} = zero=3
// RUN: %{zero} --check-prefixes=SPLIT,AGAIN,THREE
// REDEFINE: %{flags} = zero=3 keep-gathered=true
// RUN: %{zero} --check-prefixes=SPLIT,THREE
// SPLIT: #m_dp_all> {ap.name = "v", ap.param}
// SPLIT-SAME: #m_dp_all> {ap.name = "unused", ap.param}
// SPLIT: ap.all_gather %arg1 {ap.role = "forward"
// SPLIT: ap.all_gather %arg2 {ap.role = "forward"
// SPLIT: ap.all_gather %arg4 {ap.role = "forward"
// SPLIT: ap.reduce_scatter {{.*}}"backward", ap.scope = "head"
// AGAIN: ap.all_gather %arg2 {ap.role = "backward"
// THREE-COUNT-2: ap.reduce_scatter {{.*}}"backward"

// With amp every stage stores the weights split. Each is cast once, and gathered in bf16.
// RUN: autopar-opt %s --ap-amp --ap-autodiff --ap-zero='zero=1 amp=bf16' --ap-optimizer=optimizer=sgd \
// RUN:   --ap-partition %reshard-passes | FileCheck %s --check-prefix=AMP --implicit-check-not=all_gather
// AMP: xf32, #m_dp_all> {ap.name = "v", ap.param}
// AMP-COUNT-3: ap.all_gather {{.*}}"forward"{{.*}} -> tensor<8x8xbf16, #m_all_all>

// Micro-batches and passes share the cast of a block.
// RUN: autopar-opt %s --ap-amp --ap-autodiff --ap-zero='zero=3 amp=bf16 micro-batches=2' \
// RUN:   --ap-micro-batch=micro-batches=2 %reshard-passes \
// RUN:   | FileCheck %s --check-prefix=ONCE --implicit-check-not='ap.cast %arg2'
// ONCE: %[[W:.*]] = ap.cast %arg2 {ap.role = "prologue"
// ONCE: ap.all_gather %[[W]] {{.*}}"forward"
// ONCE: ap.all_gather %[[W]] {{.*}}"backward"

// RUN: not autopar-opt %s --ap-zero='zero=1 zero-axis=tp' 2>&1 | FileCheck %s --check-prefix=AXIS
// AXIS: 'tp'
// RUN: not autopar-opt %s --ap-optimizer=optimizer=sgd --ap-zero=zero=1 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LATE
// LATE: --zero comes too late

ap.mesh @m axes = ["dp"] shape = [2]
!any = tensor<64x8xf32>
!batch = tensor<64x8xf32, #ap.dist<@m, [["dp"], []]>>
!weight = tensor<8x8xf32>

func.func @main(%x: !batch {ap.batch}, %v: !weight {ap.name = "v", ap.param},
                %w: !weight {ap.name = "w", ap.param},
                %unused: !weight {ap.name = "unused", ap.param}, %head: !weight {ap.param})
    -> tensor<f32> {
  %0 = ap.matmul %x, %v {ap.scope = "layers.0"} : (!batch, !weight) -> !any
  %1 = ap.matmul %0, %w {ap.scope = "layers.1"} : (!any, !weight) -> !any
  %2 = ap.matmul %1, %head {ap.scope = "head"} : (!any, !weight) -> !any
  %3 = ap.reduce %2 {kind = "sum", dims = [0, 1], ap.scope = "loss"} : (!any) -> tensor<f32>
  return %3 : tensor<f32>
}
