// RUN: autopar-opt %s --ap-context-parallel='context-parallel=cp context-method=gather' \
// RUN:   --ap-autodiff --ap-reshard-op | FileCheck %s --check-prefixes=CHECK,GATHER
// RUN: autopar-opt %s --ap-context-parallel='context-parallel=cp context-method=heads' \
// RUN:   --ap-reshard-op | FileCheck %s --check-prefix=HEADS --implicit-check-not=zigzag \
// RUN:   --implicit-check-not=ap.all_gather
// RUN: autopar-opt %s --ap-context-parallel='context-parallel=cp context-method=ring' \
// RUN:   --ap-lower-rotations | autopar-opt | FileCheck %s --check-prefixes=CHECK,RING \
// RUN:   --implicit-check-not=ap.all_gather

// RING: ap.mesh @m_next axes = ["cp"] shape = [2] ranks = [1, 0]
// CHECK: ap.zigzag %arg0 {{.*}}blocks = 2 : i64, dim = 2
// GATHER: ap.all_gather
// GATHER-NEXT: ap.zigzag {{.*}}inverse
// GATHER: ap.attention_forward {{.*}}zigzag = 2
// HEADS: ap.all_to_all
// HEADS: ap.attention
// HEADS: ap.all_to_all
// The keys leave before the step that reads them.
// RING: ap.exchange {{.*}}#m_next
// RING: ap.attention_forward {{.*}}ring_step = 1
// RING: ap.attention_forward {{.*}}ring_step = 2

// The labels are shifted whole, and then take the order of the logits.
// CHECK: %[[SHIFTED:.*]] = ap.slice
// CHECK-NEXT: ap.zigzag %[[SHIFTED]]

// The backward pass gathers the keys again, and scatters their gradients.
// GATHER: ap.all_gather {{.*}}ap.role = "backward"
// GATHER: ap.attention_backward
// GATHER: ap.reduce_scatter
ap.mesh @m axes = ["cp"] shape = [2]
!x = tensor<1x2x8x4xf32>
func.func @main(%x: !x {ap.batch}, %w: tensor<4xf32> {ap.param}, %labels: tensor<1x2x9xi64> {ap.batch})
    -> tensor<f32> {
  %q = ap.mul %x, %w : (!x, tensor<4xf32>) -> !x
  %out = ap.attention %q, %q, %q {causal} : (!x, !x, !x) -> !x
  %next = ap.slice %labels {starts = [0, 0, 1], ends = [1, 2, 9]} : (tensor<1x2x9xi64>) -> tensor<1x2x8xi64>
  %loss = ap.cross_entropy %out, %next : (!x, tensor<1x2x8xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
