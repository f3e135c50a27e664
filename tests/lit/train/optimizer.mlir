// State is laid out like its gradient. A parameter with no gradient gets no state and no update.
// DEFINE: %{check} = FileCheck %s --implicit-check-not=ap.update --implicit-check-not=ap.state

// RUN: autopar-opt %s --ap-optimizer=optimizer=none | autopar-opt | %{check} --check-prefix=NONE
// NONE-COUNT-3: ap.param_grad

// RUN: autopar-opt %s --ap-optimizer=optimizer=sgd | autopar-opt | %{check} --check-prefix=SGD
// SGD: %[[RATE:.*]] = ap.learning_rate {ap.role = "optimizer"}
// SGD: %[[STEP:.*]] = ap.mul %{{.*}}, %[[RATE]]
// SGD: %[[NEXT:.*]] = ap.sub %arg0, %[[STEP]]
// SGD: ap.update %arg0, %[[NEXT]] {ap.role = "optimizer"}
// SGD: ap.update %arg1,

// RUN: autopar-opt %s --ap-optimizer='optimizer=sgd momentum=0.9' | %{check} --check-prefix=MOMENTUM
// MOMENTUM: %arg3: tensor<8xf32, #m_x> {ap.name = "split.momentum_buffer", ap.state}
// MOMENTUM-SAME: {ap.name = "copied.momentum_buffer", ap.state}
// MOMENTUM: ap.update %arg3, %{{.*}}, %arg0,
// MOMENTUM: ap.update %arg4, %{{.*}}, %arg1,

// RUN: autopar-opt %s --ap-optimizer=optimizer=adamw | autopar-opt | %{check} --check-prefix=ADAMW
// ADAMW: #m_x> {ap.name = "split.exp_avg", ap.state}
// ADAMW-SAME: #m_x> {ap.name = "split.exp_avg_sq", ap.state}
// ADAMW-SAME: #m_all> {ap.name = "copied.exp_avg", ap.state}
// ADAMW-SAME: #m_all> {ap.name = "copied.exp_avg_sq", ap.state}
// ADAMW: ap.update %arg3, %{{.*}}, %arg4, %{{.*}}, %arg0,
// ADAMW: ap.update %arg5, %{{.*}}, %arg6, %{{.*}}, %arg1,

// The norm sums the squares of split gradients over the ranks, and counts copies once.
// RUN: autopar-opt %s --ap-optimizer='optimizer=sgd clip-norm=1' --ap-partition %reshard-passes \
// RUN:   | FileCheck %s %no-other-collective --check-prefix=CLIP
// CLIP: %[[PART:.*]] = ap.reduce {{.*}}"optimizer"{{.*}} : (tensor<8xf32, #m_x>) -> tensor<f32, #m_sum_x>
// CLIP: %[[COPY:.*]] = ap.reduce {{.*}} : (tensor<8xf32, #m_all>) -> tensor<f32, #m>
// CLIP: %[[ONCE:.*]] = ap.local_pad %[[COPY]]
// CLIP: %[[BOTH:.*]] = ap.add %[[ONCE]], %[[PART]]
// CLIP: ap.all_reduce %[[BOTH]]

// Under bf16 a step may be skipped: every value then keeps its old self.
// RUN: autopar-opt %s --ap-optimizer='optimizer=sgd amp=bf16' | FileCheck %s --check-prefix=AMP
// AMP: ap.skipped
// AMP: %[[KEPT:[0-9]+]] = ap.select {{.*}}%arg0
// AMP: ap.update {{.*}}%arg0, %[[KEPT]]

// RUN: not autopar-opt %s --ap-optimizer 2>&1 | FileCheck %s --check-prefix=UNNAMED
// UNNAMED: name an optimizer: none, sgd, adamw or own
// RUN: not autopar-opt %s --ap-optimizer='optimizer=adamw momentum=0.9' 2>&1 \
// RUN:   | FileCheck %s --check-prefix=FOREIGN
// FOREIGN: --momentum would have no effect: it belongs to --optimizer sgd
// RUN: not autopar-opt %s --ap-optimizer=optimizer=sgd --ap-optimizer=optimizer=sgd 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TWICE
// TWICE: the function already has an optimizer

ap.mesh @m axes = ["x"] shape = [2]
!split = tensor<8xf32, #ap.dist<@m, [["x"]]>>
!whole = tensor<8xf32, #ap.dist<@m, [[]]>>
!scalar = tensor<f32, #ap.dist<@m, []>>

func.func @main(%a: !split {ap.name = "split", ap.param}, %b: !whole {ap.name = "copied", ap.param},
                %c: !split {ap.name = "unused", ap.param}) -> tensor<f32> {
  %0 = ap.reduce %a {kind = "sum", dims = [0]} : (!split) -> tensor<f32>
  %1 = ap.reduce %b {kind = "sum", dims = [0]} : (!whole) -> !scalar
  %2 = ap.add %0, %1 : (tensor<f32>, !scalar) -> tensor<f32>
  return %2 : tensor<f32>
}
