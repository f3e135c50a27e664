// Collectives are bucketed by layer, and moved to where compute can hide them.
// RUN: autopar-opt %s --ap-autodiff --ap-overlap | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --ap-autodiff --ap-zero='zero=3 zero-axis=dp' --ap-overlap=target=cuda \
// RUN:   | FileCheck %s --check-prefix=ZERO
// RUN: autopar-opt %s --ap-autodiff --ap-zero='zero=3 zero-axis=dp' --ap-overlap \
// RUN:   | FileCheck %s --check-prefix=CPU
// RUN: autopar-opt %s --ap-autodiff --ap-zero='zero=1 zero-axis=dp' --ap-overlap=target=cuda \
// RUN:   | FileCheck %s --check-prefix=EARLY

// The input gradient's all-reduce starts before the weight gradient's product.
// CHECK: %[[DX:.*]] = ap.contract %{{.*}}, %arg3 {{.*}}_sum_tp>{{$}}
// CHECK-NEXT: ap.all_reduce %[[DX]]
// CHECK-NEXT: ap.contract {{.*}}"layers.1"
// A layer's two gradients go together, before the next layer's work.
// CHECK-NOT: layers.0
// CHECK: ap.all_reduce {{.*}} {ap.bucket = [[LAST:[0-9]+]] {{.*}}"layers.1"
// CHECK-NEXT: ap.all_reduce {{.*}} {ap.bucket = [[LAST]] {{.*}}"layers.1"
// CHECK: ap.contract {{.*}}"layers.0"
// CHECK-NOT: ap.bucket = [[LAST]]
// CHECK-COUNT-2: ap.all_reduce {{.*}} {ap.bucket = {{.*}}"layers.0"

// The next layer's weights are on their way before this layer computes.
// ZERO-COUNT-2: ap.all_gather {{.*}} {ap.bucket = 0 {{.*}}"layers.0"
// ZERO-COUNT-2: ap.all_gather {{.*}} {ap.bucket = 1 {{.*}}"layers.1"
// ZERO: ap.matmul {{.*}}"layers.0"

// On the CPU nothing would hide them, so they take no memory before their layer.
// CPU-COUNT-2: ap.all_gather {{.*}} {ap.bucket = 0 {{.*}}"layers.0"
// CPU-COUNT-2: ap.matmul {{.*}}"layers.0"
// CPU-COUNT-2: ap.all_gather {{.*}} {ap.bucket = 1 {{.*}}"layers.1"

// Without micro-batches, even ZeRO-1 reduces a layer's gradients during the next layer's work.
// EARLY-COUNT-2: ap.reduce_scatter {{.*}}"backward", ap.scope = "layers.1"
// EARLY: ap.contract {{.*}}"layers.0"

ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]
!any = tensor<64x8xf32>
!batch = tensor<64x8xf32, #ap.dist<@m, [["dp"], []]>>
!up = tensor<8x8xf32, #ap.dist<@m, [[], ["tp"]]>>
!down = tensor<8x8xf32, #ap.dist<@m, [["tp"], []]>>

func.func @main(%x: !batch {ap.batch}, %a: !up {ap.param}, %b: !down {ap.param},
                %c: !up {ap.param}, %d: !down {ap.param}) -> tensor<f32> {
  %0 = ap.matmul %x, %a {ap.scope = "layers.0"} : (!batch, !up) -> !any
  %1 = ap.matmul %0, %b {ap.scope = "layers.0"} : (!any, !down) -> !batch
  %in = ap.relu %1 {ap.scope = "layers.1"} : (!batch) -> !batch
  %2 = ap.matmul %in, %c {ap.scope = "layers.1"} : (!batch, !up) -> !any
  %3 = ap.matmul %2, %d {ap.scope = "layers.1"} : (!any, !down) -> !any
  %4 = ap.reduce %3 {kind = "sum", dims = [0, 1]} : (!any) -> tensor<f32>
  return %4 : tensor<f32>
}
