// The verifier checks ops that repeat only once. Here a right op is followed by a wrong one that
// differs from it in one thing.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics
// RUN: autopar-opt %s --split-input-file --verify-diagnostics %only-ap-verify

!t = tensor<4x4xf32>
func.func @an_attribute(%a: !t) {
  %0 = ap.softmax %a {dim = 1} : (!t) -> !t
  // expected-error @+1 {{names dim 2}}
  %1 = ap.softmax %a {dim = 2} : (!t) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @the_row_of_an_attribute(%a: !t) {
  %0 = ap.softmax %a {dim = 1} : (!t) -> !t
  // expected-error @+1 {{has no attribute 'dim'}}
  %1 = ap.exp %a {dim = 1} : (!t) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @the_number_of_operands(%a: !t) {
  %0 = ap.add %a, %a : (!t, !t) -> !t
  // expected-error @+1 {{takes 2 operands, not 1}}
  %1:2 = ap.add %a : (!t) -> (!t, !t)
  return
}

// -----

!t = tensor<4x4xf32>
func.func @the_source_of_an_operand(%a: !t) {
  %0 = ap.exp %a : (!t) -> !t
  ap.param_grad %a, %0 : !t, !t
  // expected-error @+1 {{needs an argument for operand 0}}
  ap.param_grad %0, %0 : !t, !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @the_order(%a: !t) {
  %0 = ap.exp %a : (!t) -> !t
  // expected-error @+1 {{does not dominate this use}}
  %1 = ap.exp %2 : (!t) -> !t
  // expected-note @+1 {{operand defined here}}
  %2 = ap.exp %a : (!t) -> !t
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
#whole = #ap.dist<@m, [[]]>
#split = #ap.dist<@m, [["x"]]>
!t = tensor<4xf32, #whole>
func.func @the_recorded_placement(%a: !t) attributes {ap.progress = "propagated"} {
  %0 = ap.exp %a {ap.computes_in = [#split, #split]} : (!t) -> !t
  // expected-error @+1 {{breaks its sharding rule}}
  %1 = ap.exp %a {ap.computes_in = [#split, #whole]} : (!t) -> !t
  return
}

// -----

ap.mesh @m axes = ["x"] shape = [2]
!whole = tensor<4xf32, #ap.dist<@m, [[]]>>
!split = tensor<4xf32, #ap.dist<@m, [["x"]]>>
func.func private @written(%a: !split) {
  %0 = ap.exp %a : (!split) -> !whole
  return
}
func.func @the_progress(%a: !split) attributes {ap.progress = "partitioned"} {
  // expected-error @+1 {{breaks its sharding rule}}
  %0 = ap.exp %a : (!split) -> !whole
  return
}

// -----

func.func @the_type_of_a_result(%a: tensor<4xf32>) -> tensor<2xf32> {
  // expected-error @+1 {{doesn't match function result type}}
  return %a : tensor<4xf32>
}
