// Programs that cannot be trained.
// RUN: autopar-opt %s --ap-autodiff --split-input-file --verify-diagnostics

func.func @main(%w: tensor<4xf32> {ap.param}) -> tensor<4xf32> {
  // expected-error @+1 {{the first result is the loss, so it must be a float scalar, not 4xf32}}
  return %w : tensor<4xf32>
}

// -----

func.func @main(%w: tensor<4xf32> {ap.param}) {
  // expected-error @+1 {{training needs a first result, the scalar loss}}
  return
}

// -----

// expected-error @+1 {{there is nothing to train: no float argument is marked ap.param}}
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

func.func @main(%w: tensor<f32> {ap.param}) -> tensor<f32> {
  // expected-error @+1 {{'ap.silu_grad' has no gradient}}
  %0 = ap.silu_grad %w, %w : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
