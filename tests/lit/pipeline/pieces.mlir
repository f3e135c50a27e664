// On CUDA, a collective and the product beside it are cut into pieces where the estimate gains.
// RUN: autopar-opt %s --ap-overlap=target=cuda | autopar-opt | FileCheck %s
// RUN: autopar-opt %s --ap-overlap='target=cuda overlap-pieces=3' | FileCheck %s --check-prefix=ASKED
// RUN: autopar-opt %s --ap-overlap='target=cuda overlap-pieces=1' | FileCheck %s --check-prefix=WHOLE
// RUN: autopar-opt %s --ap-overlap=overlap-pieces=2 | FileCheck %s --check-prefix=WHOLE
// WHOLE-NOT: ap.slice

ap.mesh @m axes = ["dp", "tp"] shape = [2, 8]
!rows = tensor<4x4096x8192xbf16, #ap.dist<@m, [["dp"], ["tp"], []]>>
!stream = tensor<4x4096x8192xbf16, #ap.dist<@m, [["dp"], [], []]>>
!hidden = tensor<4x4096x32768xbf16, #ap.dist<@m, [["dp"], [], ["tp"]]>>
!up = tensor<8192x32768xbf16, #ap.dist<@m, [[], ["tp"]]>>
!down = tensor<32768x8192xbf16, #ap.dist<@m, [["tp"], []]>>

// Each of a rank's two rows is reduced while the next is multiplied.
// CHECK-LABEL: @reduces
// CHECK: ap.reshape {{.*}} -> tensor<2x2x4096x32768xbf16
// CHECK: %[[FIRST:.*]] = ap.contract {{.*}}"zamk,kn->zamn"{{.*}} -> tensor<2x1x4096x8192xbf16
// CHECK-NEXT: %[[A:.*]] = ap.all_reduce %[[FIRST]]
// CHECK: %[[SECOND:.*]] = ap.contract
// CHECK-NEXT: %[[B:.*]] = ap.all_reduce %[[SECOND]]
// CHECK-NEXT: ap.concat %[[A]], %[[B]]
// CHECK-NEXT: ap.reshape
// CHECK-NEXT: return
func.func @reduces(%x: !hidden, %w: !down) -> !stream {
  %0 = ap.matmul %x, %w : (!hidden, !down) -> !stream
  return %0 : !stream
}

// Both products of a piece come before the next piece is needed.
// CHECK-LABEL: @gathers
// CHECK: %[[A:.*]] = ap.all_gather
// CHECK: %[[B:.*]] = ap.all_gather
// CHECK-NEXT: ap.contract %[[A]], %arg1
// CHECK-NEXT: ap.contract %[[A]], %arg2
// CHECK-NEXT: ap.contract %[[B]], %arg1
// CHECK-NEXT: ap.contract %[[B]], %arg2
// CHECK-NOT: ap.matmul
func.func @gathers(%x: !rows, %v: !up, %w: !up) -> (!hidden, !hidden) {
  %0 = ap.reshard %x : !rows -> !stream
  %1 = ap.matmul %0, %v : (!stream, !up) -> !hidden
  %2 = ap.matmul %0, %w : (!stream, !up) -> !hidden
  return %1, %2 : !hidden, !hidden
}

// A product that does not need the all-reduce hides it already.
// CHECK-LABEL: @hidden
// CHECK-NOT: ap.slice
func.func @hidden(%x: !hidden, %w: !down, %y: !stream, %v: !up) -> (!stream, !hidden, !hidden) {
  %0 = ap.matmul %x, %w : (!hidden, !down) -> !stream
  %1 = ap.matmul %y, %v : (!stream, !up) -> !hidden
  %2 = ap.matmul %y, %v : (!stream, !up) -> !hidden
  return %0, %1, %2 : !stream, !hidden, !hidden
}

!a = tensor<16x64xf32, #ap.dist<@m, [["dp"], ["tp"]]>>
!b = tensor<64x64xf32, #ap.dist<@m, [["tp"], []]>>
!c = tensor<16x64xf32, #ap.dist<@m, [["dp"], []]>>

// More calls would cost more than they hide. Asked for 3 pieces, a rank's 8 rows give 2.
// CHECK-LABEL: @small
// CHECK-NOT: ap.slice
// ASKED-LABEL: @small
// ASKED-COUNT-2: ap.all_reduce {{.*}} -> tensor<2x4x64xf32
// ASKED-NEXT: ap.concat
func.func @small(%x: !a, %w: !b) -> !c {
  %0 = ap.matmul %x, %w : (!a, !b) -> !c
  return %0 : !c
}
