// A rank keeps its own ops, arguments, results and param-grad entries, with or without a gradient,
// and its ends of the transfers.
// DEFINE: %{select} = autopar-opt %s --ap-cut-stages --ap-autodiff --ap-reshard-op --ap-select-rank
// DEFINE: %{check} = FileCheck %s --implicit-check-not=ap.name --implicit-check-not=ap.param_grad \
// DEFINE:   --implicit-check-not=ap.matmul

// RUN: %{select}=rank=0 | autopar-opt | %{check} --check-prefix=FIRST
// FIRST: ap.name = "x"
// FIRST-SAME: ap.name = "v"
// FIRST-SAME: ap.name = "idle_v"
// FIRST-NEXT: %[[Y:.*]] = ap.matmul %arg0, %arg1
// FIRST-NEXT: %[[GONE:.*]] = ap.exchange %[[Y]]
// FIRST-NEXT: ap.sent %[[GONE]]
// FIRST-NEXT: %[[FAR:.*]] = ap.elsewhere
// FIRST-NEXT: %[[DY:.*]] = ap.exchange %[[FAR]]
// FIRST-NEXT: %[[DV:.*]] = ap.contract %[[DY]], %arg0
// FIRST-NEXT: ap.param_grad %arg1, %[[DV]]
// FIRST-NEXT: ap.param_grad %arg2 {
// FIRST-NEXT: return{{$}}

// RUN: %{select}=rank=1 | autopar-opt | %{check} --check-prefix=SECOND
// SECOND: ap.name = "w"
// SECOND-SAME: ap.name = "idle_w"
// SECOND-SAME: ap.name = "loss"
// SECOND-NEXT: %[[FAR:.*]] = ap.elsewhere
// SECOND-NEXT: %[[Y:.*]] = ap.exchange %[[FAR]]
// SECOND-NEXT: ap.matmul %[[Y]], %arg0
// SECOND: ap.sent
// SECOND-NEXT: ap.param_grad %arg0, %
// SECOND-NEXT: ap.param_grad %arg1 {

// RUN: not %{select}=rank=2 2>&1 | FileCheck %s --check-prefix=OUTSIDE
// OUTSIDE: name a rank from 0 to 1

ap.mesh @first axes = ["x"] shape = [1]
ap.mesh @second axes = ["x"] shape = [1] ranks = [1]
!any = tensor<8x8xf32>
!early = tensor<8x8xf32, #ap.dist<@first, [[], []]>>
!late = tensor<8x8xf32, #ap.dist<@second, [[], []]>>

func.func @main(%x: !early {ap.name = "x", ap.batch},
                %v: !early {ap.name = "v", ap.param}, %idle_v: !early {ap.name = "idle_v", ap.param},
                %w: !late {ap.name = "w", ap.param}, %idle_w: !late {ap.name = "idle_w", ap.param})
    -> (tensor<f32> {ap.name = "loss"}) {
  %0 = ap.matmul %x, %v : (!early, !early) -> !any
  %1 = ap.matmul %0, %w : (!any, !late) -> !any
  %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!any) -> tensor<f32>
  return %2 : tensor<f32>
}
