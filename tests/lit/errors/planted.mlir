// The mistakes that a faulty pass could make, each refused at its op.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics
// RUN: autopar-opt %s --split-input-file --verify-diagnostics %only-ap-verify

// The control: the same ops, with the right layouts.
ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<4x4xf32, #ap.dist<@m, [[], ["x"]]>>
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !columns, %b: !rows) attributes {ap.progress = "partitioned"} {
  %0 = ap.matmul %a, %b : (!columns, !rows) -> !sum
  %1 = ap.all_reduce %0 : !sum -> !whole
  %2 = ap.relu %1 : (!whole) -> !whole
  %3 = ap.add %b, %b : (!rows, !rows) -> !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<4x4xf32, #ap.dist<@m, [[], ["x"]]>>
func.func @main(%a: !rows, %b: !columns) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.add' breaks its sharding rule: operand 1 is [_, x] on @m, but the op needs [x, _]}}
  %0 = ap.add %a, %b : (!rows, !columns) -> !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{result 0 is [x, _] on @m, but the op gives [_, x]}}
  %0 = ap.transpose %a {perm = [1, 0]} : (!rows) -> !rows
  return
}

// -----

// A forgotten reduction, before and after the op that makes it pending.
ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<4x4xf32, #ap.dist<@m, [[], ["x"]]>>
func.func @main(%a: !columns, %b: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{result 0 is [_, _] on @m, but the op gives [_, _] sum(x)}}
  %0 = ap.matmul %a, %b : (!columns, !rows) -> !whole
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !sum) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{operand 0 is [_, _] sum(x) on @m, but the op needs [_, _]}}
  %0 = ap.relu %a : (!sum) -> !sum
  return
}

// -----

// Every rank would add its copy.
ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !sum, %b: !whole) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.add' breaks its sharding rule}}
  %0 = ap.add %a, %b : (!sum, !whole) -> !sum
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !sum) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.mul' breaks its sharding rule}}
  %0 = ap.mul %a, %a : (!sum, !sum) -> !sum
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!max = tensor<4x4xf32, #ap.dist<@m, [[], []], max = ["x"]>>
func.func @main(%a: !max) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.neg' breaks its sharding rule}}
  %0 = ap.neg %a : (!max) -> !max
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.all_reduce' cannot turn [x, _] on @m into [_, _] on @m}}
  %0 = ap.all_reduce %a : !rows -> !whole
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !sum) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.all_gather' cannot turn [_, _] sum(x)}}
  %0 = ap.all_gather %a : !sum -> !whole
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
func.func @main(%a: !sum) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.local_slice' cannot turn [_, _] sum(x) on @m into [x, _]}}
  %0 = ap.local_slice %a : !sum -> !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
!columns = tensor<4x4xf32, #ap.dist<@m, [[], ["x"]]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.relabel' cannot turn [x, _] on @m into [_, x]}}
  %0 = ap.relabel %a : !rows -> !columns
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!sum = tensor<4x4xf32, #ap.dist<@m, [[], []], sum = ["x"]>>
!max = tensor<4x4xf32, #ap.dist<@m, [[], []], max = ["x"]>>
func.func @main(%a: !max) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.exchange' cannot turn [_, _] max(x) on @m into [_, _] sum(x)}}
  %0 = ap.exchange %a : !max -> !sum
  return
}

// -----

// Blocks of 3 and 2 are not equal counts.
ap.mesh @m axes = ["x"] shape = [2]
!split = tensor<5xf32, #ap.dist<@m, [["x"]]>>
func.func @main(%a: !split) {
  // expected-error @+1 {{'ap.all_gather' cannot turn [x] on @m into [_]}}
  %0 = ap.all_gather %a : !split -> tensor<5xf32, #ap.dist<@m, [[]]>>
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) {
  // expected-error @+1 {{needs a layout on its operand and on its result}}
  %0 = ap.all_gather %a : !rows -> tensor<4x4xf32>
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "propagated"} {
  // expected-error @+1 {{has a tensor without a layout, after propagation}}
  %0 = ap.neg %a : (!rows) -> tensor<4x4xf32>
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "propagated"} {
  // expected-error @+1 {{must list a layout for each operand and result}}
  %0 = ap.neg %a {ap.computes_in = []} : (!rows) -> !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{'ap.softmax' is left over in a partitioned function}}
  %0 = ap.softmax %a {dim = 1} : (!rows) -> !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !whole, %b: !rows) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{stores a value in [x, _] to an argument in [_, _]}}
  ap.update %a, %b : !whole, !rows
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  %0 = ap.neg %a {ap.role = "backward"} : (!rows) -> !rows
  // expected-error @+1 {{differ in having an ap.role}}
  %1 = ap.all_gather %0 : !rows -> !whole
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4x4xf32, #ap.dist<@m, [[], []]>>
!rows = tensor<4x4xf32, #ap.dist<@m, [["x"], []]>>
func.func @main(%a: !rows) attributes {ap.progress = "partitioned"} {
  %0 = ap.neg %a {ap.chunk = 0} : (!rows) -> !rows
  // expected-error @+1 {{differ in having an ap.chunk}}
  %1 = ap.all_gather %0 : !rows -> !whole
  return
}
