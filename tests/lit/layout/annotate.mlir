// --mesh and --shard become part of the program.
// RUN: autopar-opt %s --ap-annotate='mesh=dp=2,tp=3 shard=x=dp+tp,_ shard=*.weight=tp,_ shard=b.*=_,tp' \
// RUN:   -o %t
// RUN: autopar-opt %t | FileCheck %s

// CHECK: ap.mesh @m axes = ["dp", "tp"] shape = [2, 3]
// CHECK: %arg0: tensor<6x6xf32, #m_dptp_all>
// CHECK-SAME: %arg1: tensor<6x6xf32, #m_tp_all>
// The last match wins, and an argument with no match stays undecided.
// CHECK-SAME: %arg2: tensor<6x6xf32, #m_all_tp>
// CHECK-SAME: %arg3: tensor<6xf32> {

// A flag also wins over the file.
// RUN: autopar-opt %t --ap-annotate=shard=x=_,dp | FileCheck %s --check-prefix=AGAIN
// AGAIN: %arg0: tensor<6x6xf32, #m_all_dp>

// DEFINE: %{refused} = not autopar-opt %t 2>&1 --ap-annotate
// RUN: %{refused}=mesh=x=2 | FileCheck %s --check-prefix=MESH
// MESH: --mesh is for a program that declares none, but this one declares @m
// RUN: %{refused}=shard=a.wieght=tp,_ | FileCheck %s --check-prefix=GLOB
// GLOB: matches no argument; did you mean 'a.weight'?
// RUN: %{refused}='shard=b*=tp,_' | FileCheck %s --check-prefix=DIMS
// DIMS: lists 2 dims, but it matches 'bias', which has 1
// RUN: %{refused}=shard=x=pp,_ | FileCheck %s --check-prefix=AXIS
// AXIS: --shard 'x=pp,_': mesh @m has no axis 'pp'
// RUN: %{refused}=shard=x=tp,tp | FileCheck %s --check-prefix=TWICE
// TWICE: uses axis 'tp' twice
// RUN: not autopar-opt %s --ap-annotate=shard=x=dp,_ 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: name one with --mesh
// RUN: not autopar-opt %t --ap-propagate --ap-annotate=shard=x=dp,_ 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LATE
// LATE: --shard comes too late

!t = tensor<6x6xf32>
func.func @main(%x: !t {ap.name = "x"}, %a: !t {ap.name = "a.weight"},
                %b: !t {ap.name = "b.weight"}, %bias: tensor<6xf32> {ap.name = "bias"}) -> !t {
  %0 = ap.matmul %x, %a : (!t, !t) -> !t
  return %0 : !t
}
