// Meshes in the program are its stages. One that is visited twice holds two chunks, and a value that
// skips a stage goes straight to its user.
// RUN: autopar-opt %s --ap-cut-stages --ap-partition %reshard-passes \
// RUN:   | FileCheck %s %no-other-collective

ap.mesh @a axes = ["x"] shape = [1]
ap.mesh @b axes = ["x"] shape = [1] ranks = [1]
ap.mesh @c axes = ["x"] shape = [1] ranks = [2]
!a = tensor<8x8xf32, #ap.dist<@a, [[], []]>>
!b = tensor<8x8xf32, #ap.dist<@b, [[], []]>>
!c = tensor<8x8xf32, #ap.dist<@c, [[], []]>>

// CHECK: ap.chunks = [@a, @b, @c, @a]
func.func @main(%x: !a {ap.batch}, %wa: !a {ap.param}, %wb: !b {ap.param}, %wc: !c {ap.param})
    -> !a {
  // CHECK: %[[FIRST:.*]] = ap.matmul %arg0, %arg1 {ap.chunk = 0
  %0 = ap.matmul %x, %wa : (!a, !a) -> !a
  // CHECK: ap.exchange %[[FIRST]] {ap.chunk = 1
  // CHECK: %[[SECOND:.*]] = ap.matmul {{.*}} {ap.chunk = 1
  %1 = ap.matmul %0, %wb : (!a, !b) -> !b
  // CHECK: ap.exchange %[[SECOND]] {ap.chunk = 2
  %third = ap.matmul %1, %wc : (!b, !c) -> !c
  // CHECK: ap.exchange %[[FIRST]] {ap.chunk = 2 {{.*}} -> tensor<8x8xf32, #c_all_all>
  %2 = ap.add %0, %third : (!a, !c) -> !c
  // CHECK: ap.exchange {{.*}} {ap.chunk = 3
  // CHECK: ap.matmul %{{.*}}, %arg1 {ap.chunk = 3
  %3 = ap.matmul %2, %wa : (!c, !a) -> !a
  return %3 : !a
}
