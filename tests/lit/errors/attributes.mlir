// Attributes that are missing, misspelt, of the wrong kind or out of range.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics
// RUN: autopar-opt %s --split-input-file --verify-diagnostics %only-ap-verify

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs the attribute 'dim', an integer}}
  %0 = ap.softmax %a : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has a wrong value for 'dim', an integer}}
  %0 = ap.softmax %a {dim = "last"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has a wrong value for 'dim', an integer}}
  %0 = ap.softmax %a {dim = 18446744073709551616 : i128} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{names dim 2, which 4x6xf32 does not have}}
  %0 = ap.softmax %a {dim = 2} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{(dims are not negative)}}
  %0 = ap.softmax %a {dim = -1} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>, %b: tensor<4x6xf32>) {
  // expected-error @+1 {{has no attribute 'tranpose_b'; did you mean 'transpose_b'?}}
  %0 = ap.matmul %a, %b {tranpose_b} : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>, %b: tensor<4x6xf32>) {
  // expected-error @+1 {{has a wrong value for 'transpose_b', a flag}}
  %0 = ap.matmul %a, %b {transpose_b = 1} : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{'kind', one of "sum" "max" "min" "mean"}}
  %0 = ap.reduce %a {kind = "prod", dims = [0]} : (tensor<4x6xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{'dims', a short list of integers}}
  %0 = ap.reduce %a {kind = "sum", dims = 0} : (tensor<4x6xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{names a dim twice}}
  %0 = ap.reduce %a {kind = "sum", dims = [0, 0]} : (tensor<4x6xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{names dim 64}}
  %0 = ap.reduce %a {kind = "sum", dims = [64]} : (tensor<4x6xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a perm that lists each of the 2 dims once}}
  %0 = ap.transpose %a {perm = [0, 0]} : (tensor<4x6xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{'perm', a short list of integers}}
  %0 = ap.transpose %a {perm = [0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0]} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a start and an end for each of the 2 dims}}
  %0 = ap.slice %a {starts = [0], ends = [2]} : (tensor<4x6xf32>) -> tensor<2x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{takes 2..7 of dim 1, which has size 6}}
  %0 = ap.slice %a {starts = [0, 2], ends = [4, 7]} : (tensor<4x6xf32>) -> tensor<4x5xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{takes 3..1 of dim 0}}
  %0 = ap.slice %a {starts = [3, 0], ends = [1, 6]} : (tensor<4x6xf32>) -> tensor<2x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a p from 0 to 1}}
  %0 = ap.dropout %a {p = 1.5} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has a wrong value for 'p', a number}}
  %0 = ap.dropout %a {p = "half"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs an id from 0}}
  %0 = ap.dropout %a {p = 0.5, id = -1} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>, %b: tensor<6xf32>) {
  // expected-error @+1 {{needs a finite eps, 0 or more}}
  %0 = ap.rms_norm %a, %b {eps = -1.0} : (tensor<4x6xf32>, tensor<6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs a value such as dense<1.5> : tensor<f32>}}
  %0 = ap.constant {value = 1.5} : () -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>, %b: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a spec such as "bmn,bmk->nk"}}
  %0 = ap.contract %a, %b {spec = "mk,kn->mn"} : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{needs a bound of at least 1}}
  %0 = ap.check_index %a {bound = 0} : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs a beta from 0 to below 1}}
  %0 = ap.bias_correction {beta = 1.0} : () -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs an ap.role of}}
  %0 = ap.neg %a {ap.role = "sideways"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs an i64, 0 or more, for ap.chunk}}
  %0 = ap.neg %a {ap.chunk = -1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs text for ap.scope}}
  %0 = ap.neg %a {ap.scope = 3} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs batch = [rows, block, micro-batches, part] to fit its tensors}}
  %0 = ap.micro_slice %a {batch = [0, 4, 2, 2], dim = 0} : (tensor<4xf32>) -> tensor<2xf32>
  return
}
