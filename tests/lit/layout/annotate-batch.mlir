// An axis dp that no layout names splits the batch.
// RUN: autopar-opt %s --ap-annotate=mesh=dp=2,tp=3 | FileCheck %s
// CHECK: %arg0: tensor<6x6xf32, #m_dp_all>
// CHECK-SAME: %arg1: tensor<6x6xf32> {

// RUN: autopar-opt %s --ap-annotate='mesh=dp=2 shard=w=dp,_' | FileCheck %s --check-prefix=TAKEN
// RUN: autopar-opt %s --ap-annotate='mesh=dp=2 pipeline-axis=dp' | FileCheck %s --check-prefix=TAKEN
// TAKEN: %arg0: tensor<6x6xf32> {

// RUN: autopar-opt %s --ap-annotate='mesh=dp=2 shard=x=_,_' | FileCheck %s --check-prefix=GIVEN
// GIVEN: %arg0: tensor<6x6xf32, #m_all_all>

// RUN: sed 's/\["head"\]/"head"/' %s | not autopar-opt --ap-annotate 2>&1 | FileCheck %s --check-prefix=TIED
// TIED: ap.tied must be a list of names

!T = tensor<6x6xf32>
func.func @main(%x: !T {ap.name = "x", ap.batch}, %w: !T {ap.name = "w", ap.tied = ["head"]}) -> !T {
  %y = ap.matmul %x, %w : (!T, !T) -> !T
  return %y : !T
}
