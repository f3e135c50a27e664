// RUN: autopar-opt %s --ap-lint --verify-diagnostics | autopar-opt -o %t

ap.mesh @m axes = ["dp", "tp"] shape = [2, 4]

!any = tensor<8x8xf32>
!batch = tensor<8x8xf32, #ap.dist<@m, [["dp"], []]>>
!columns = tensor<8x8xf32, #ap.dist<@m, [[], ["tp"]]>>
!whole = tensor<8x8xf32, #ap.dist<@m, [[], []]>>

func.func @quiet(%x: !batch, %w: !columns) -> !any {
  %0 = ap.matmul %x, %w : (!batch, !columns) -> !any
  return %0 : !any
}

func.func @idle_axis(%x: !batch, %w: !whole) -> !any {
  // expected-warning @+1 {{the 4 ranks along tp repeat each other's work in a matrix product: no operand is split there (2 places)}}
  %0 = ap.matmul %x, %w : (!batch, !whole) -> !any
  %1 = ap.matmul %0, %w : (!any, !whole) -> !any
  return %1 : !any
}

!line = tensor<64xf32, #ap.dist<@m, [["tp"]]>>

func.func @gather_nobody_asked_for(%x: !line) -> tensor<60xf32> {
  // expected-warning @+1 {{a whole 64xf32 tensor is gathered from [tp] for operand 0 of ap.slice}}
  %0 = ap.slice %x {starts = [1], ends = [61]} : (!line) -> tensor<60xf32>
  return %0 : tensor<60xf32>
}

func.func @gather_that_was_written(%x: !columns) -> !whole {
  %0 = ap.reshard %x : !columns -> !whole
  return %0 : !whole
}
