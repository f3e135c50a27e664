// Operands and results of the wrong kind, number or element type.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics
// RUN: autopar-opt %s --split-input-file --verify-diagnostics %only-ap-verify

func.func @main(%a: tensor<?xf32>) {
  // expected-error @+1 {{dynamic shapes are not supported}}
  %0 = ap.neg %a : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @main(%a: tensor<*xf32>) {
  // expected-error @+1 {{dynamic shapes are not supported}}
  %0 = ap.neg %a : (tensor<*xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @+1 {{expected a tensor; a scalar is written tensor<f32>}}
  %0 = ap.neg %a : (f32) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xf16>) {
  // expected-error @+1 {{the element type must be f32, bf16, i64 or i1}}
  %0 = ap.neg %a : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @main(%a: tensor<1x1x1x1x1x1x1x1x1x1x1x1x1xf32>) {
  // expected-error @+1 {{a tensor of 13 dims is over the limit of 12}}
  %0 = ap.neg %a : (tensor<1x1x1x1x1x1x1x1x1x1x1x1x1xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4294967296x4294967296xf32>) {
  // expected-error @+1 {{over the limit of 2^48 elements}}
  %0 = ap.neg %a : (tensor<4294967296x4294967296xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{'ap.add' takes 2 operands, not 1}}
  %0 = ap.add %a : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{takes from 1 to a limit of 56 operands, not 0}}
  %0 = ap.concat {dim = 0} : () -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot have 2 results}}
  %0:2 = ap.neg %a : (tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>)
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot have 0 results}}
  ap.neg %a : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{gives 4xf32, but its result is declared as 4xbf16}}
  %0 = ap.neg %a : (tensor<4xf32>) -> tensor<4xbf16>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xbf16>) {
  // expected-error @+1 {{mixes f32 and bf16; convert one with ap.cast}}
  %0 = ap.add %a, %b : (tensor<4xf32>, tensor<4xbf16>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xi1>, %b: tensor<4xi1>) {
  // expected-error @+1 {{does not take i1}}
  %0 = ap.add %a, %b : (tensor<4xi1>, tensor<4xi1>) -> tensor<4xi1>
  return
}

// -----

func.func @main(%a: tensor<4xi64>, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs f32 or bf16 for its operands, not i64}}
  %0 = ap.div %a, %b : (tensor<4xi64>, tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{needs f32 or bf16 for its operand, not i64}}
  %0 = ap.exp %a : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xf32>) {
  // expected-error @+1 {{needs i1 for its condition, not f32}}
  %0 = ap.select %a, %b, %c : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{gives 4xi1, but its result is declared as 4xf32}}
  %0 = ap.compare %a, %b {kind = "eq"} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xi64>, %b: tensor<4x4xi64>) {
  // expected-error @+1 {{needs f32 or bf16 for its operands}}
  %0 = ap.matmul %a, %b : (tensor<4x4xi64>, tensor<4x4xi64>) -> tensor<4x4xi64>
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{needs f32 or bf16 for a mean}}
  %0 = ap.reduce %a {kind = "mean", dims = [0]} : (tensor<4xi64>) -> tensor<i64>
  return
}

// -----

func.func @main(%a: tensor<4xi1>) {
  // expected-error @+1 {{cannot sum i1}}
  %0 = ap.reduce %a {kind = "sum", dims = [0]} : (tensor<4xi1>) -> tensor<i1>
  return
}

// -----

func.func @main(%a: tensor<9x4xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{needs i64 for its ids}}
  %0 = ap.embedding %a, %b : (tensor<9x4xf32>, tensor<2xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x9xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{needs i64 for its labels}}
  %0 = ap.cross_entropy %a, %b : (tensor<2x9xf32>, tensor<2xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs f32 or bf16 for its weight}}
  %0 = ap.rms_norm %a, %b : (tensor<2x4xf32>, tensor<4xi64>) -> tensor<2x4xf32>
  return
}
