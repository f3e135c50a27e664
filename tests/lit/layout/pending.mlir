// Linear ops keep a sum pending, and nothing else does.
// RUN: autopar-opt %s --ap-partition %reshard-passes | FileCheck %s %no-other-collective

ap.mesh @m axes = ["x"] shape = [2]

!any = tensor<8x8xf32>
!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>
!sum = tensor<8x8xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!max = tensor<8x8xf32, #ap.dist<@m, [[], []], max = ["x"]>>
!scalar = tensor<f32, #ap.dist<@m, []>>

// Only the scalar at the end is reduced.
// CHECK-LABEL: @linear
// CHECK: ap.all_reduce {{.*}} : tensor<f32, #m_sum_x>
func.func @linear(%a: !sum, %b: !sum, %c: !whole) -> !scalar {
  %0 = ap.add %a, %b : (!sum, !sum) -> !any
  %1 = ap.sub %0, %b : (!any, !sum) -> !any
  %2 = ap.mul %c, %1 : (!whole, !any) -> !any
  %3 = ap.div %2, %c : (!any, !whole) -> !any
  %4 = ap.neg %3 : (!any) -> !any
  %5 = ap.dropout %4 {p = 0.5} : (!any) -> !any
  %6 = ap.transpose %5 {perm = [1, 0]} : (!any) -> !any
  %7 = ap.concat %6, %a {dim = 0} : (!any, !sum) -> tensor<16x8xf32>
  %8 = ap.slice %7 {starts = [4, 0], ends = [12, 8]} : (tensor<16x8xf32>) -> !any
  %9 = ap.reshape %8 : (!any) -> tensor<64xf32>
  %10 = ap.reduce %9 {kind = "mean", dims = [0]} : (tensor<64xf32>) -> !scalar
  return %10 : !scalar
}

// CHECK-LABEL: @max_of_max
// CHECK-NEXT: ap.reduce %arg0
// CHECK: ap.all_reduce {{.*}} : tensor<f32, #m_max_x>
func.func @max_of_max(%a: !max) -> !scalar {
  %0 = ap.reduce %a {kind = "max", dims = [0, 1]} : (!max) -> !scalar
  return %0 : !scalar
}

// The rest want a pending result, which would cost nothing if it were right.

// CHECK-LABEL: @relu
// CHECK-NEXT: %[[A:.*]] = ap.{{all_reduce|reduce_scatter}} %arg0
// CHECK-NEXT: ap.relu %[[A]]
func.func @relu(%a: !sum) -> !sum {
  %0 = ap.relu %a : (!sum) -> !sum
  return %0 : !sum
}

// CHECK-LABEL: @divisor
// CHECK: %[[A:.*]] = ap.{{all_reduce|reduce_scatter}} %arg0
// CHECK: ap.div %{{.*}}, %[[A]]
func.func @divisor(%a: !sum, %c: !whole) -> !sum {
  %0 = ap.div %c, %a : (!whole, !sum) -> !sum
  return %0 : !sum
}

// CHECK-LABEL: @product_of_sums
// CHECK: ap.{{all_reduce|reduce_scatter}} %arg0
// CHECK: ap.mul
func.func @product_of_sums(%a: !sum) -> !sum {
  %0 = ap.mul %a, %a : (!sum, !sum) -> !sum
  return %0 : !sum
}

// CHECK-LABEL: @cast
// CHECK-NEXT: %[[A:.*]] = ap.{{all_reduce|reduce_scatter}} %arg0
// CHECK-NEXT: ap.cast %[[A]]
func.func @cast(%a: !sum) -> tensor<8x8xbf16, #ap.dist<@m, [[], []], sum = ["x"]>> {
  %0 = ap.cast %a : (!sum) -> tensor<8x8xbf16, #ap.dist<@m, [[], []], sum = ["x"]>>
  return %0 : tensor<8x8xbf16, #ap.dist<@m, [[], []], sum = ["x"]>>
}

// CHECK-LABEL: @max_of_sum
// CHECK-NEXT: %[[A:.*]] = ap.{{all_reduce|reduce_scatter}} %arg0
// CHECK-NEXT: ap.reduce %[[A]]
func.func @max_of_sum(%a: !sum) -> tensor<8xf32, #ap.dist<@m, [[]], sum = ["x"]>> {
  %0 = ap.reduce %a {kind = "max", dims = [1]} : (!sum) -> tensor<8xf32, #ap.dist<@m, [[]], sum = ["x"]>>
  return %0 : tensor<8xf32, #ap.dist<@m, [[]], sum = ["x"]>>
}

// Only one rank may add its copy, and that needs no traffic.
// CHECK-LABEL: @sum_plus_copies
// CHECK-NEXT: %[[C:.*]] = ap.local_pad %arg1
// CHECK-NEXT: ap.add %arg0, %[[C]]
func.func @sum_plus_copies(%a: !sum, %c: !whole) -> !sum {
  %0 = ap.add %a, %c : (!sum, !whole) -> !sum
  return %0 : !sum
}
