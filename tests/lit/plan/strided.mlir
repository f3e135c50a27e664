// Attention reads and writes through the transposes around it, so none is copied.
// RUN: autopar-opt %s --ap-pipeline='target=cuda' | autopar-opt \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CUDA --implicit-check-not=plan.launch
// RUN: autopar-opt %s --ap-pipeline \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU --implicit-check-not=plan.launch

// CHECK: %[[Q:.*]] = plan.buffer {{.*}} binds 0
// CHECK: %[[KV:.*]] = plan.buffer {{.*}} binds 1
// CHECK: %[[OUT:.*]] = plan.buffer {{.*}} binds 2 : tensor<2x16x4x8xbf16
// CUDA: plan.call "attention" "bqhd,bkgd,bkgd->bqhd,bhq" else [@kernel.0]
// CPU: plan.launch
// CHECK-SAME: reads(%[[Q]], %[[KV]], %[[KV]]) writes(%[[OUT]],

!q = tensor<2x16x4x8xbf16>
!kv = tensor<2x16x2x8xbf16>
!heads = tensor<2x4x16x8xbf16>
!groups = tensor<2x2x16x8xbf16>
func.func @main(%q: !q, %kv: !kv) -> !q {
  %0 = ap.transpose %q {perm = [0, 2, 1, 3]} : (!q) -> !heads
  %1 = ap.transpose %kv {perm = [0, 2, 1, 3]} : (!kv) -> !groups
  %2 = ap.attention %0, %1, %1 {causal} : (!heads, !groups, !groups) -> !heads
  %3 = ap.transpose %2 {perm = [0, 2, 1, 3]} : (!heads) -> !q
  return %3 : !q
}
