// Steps that cannot run a part of the batch at a time.
// RUN: autopar-opt %s --ap-micro-batch=micro-batches=2 --split-input-file --verify-diagnostics

func.func @main(%x: tensor<8x4xf32> {ap.batch}, %w: tensor<4xf32> {ap.param}) -> tensor<8x8xf32> {
  %y = ap.mul %x, %w : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8x4xf32>
  // expected-error @+1 {{the step cannot be cut into micro-batches: this 'ap.matmul' mixes rows of the batch}}
  %0 = ap.matmul %y, %y {transpose_b} : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}

// -----

func.func @main(%x: tensor<8xf32> {ap.batch}, %w: tensor<f32> {ap.param}) -> tensor<8xf32> {
  %y = ap.mul %x, %w : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %mean = ap.reduce %y {kind = "mean", dims = [0]} : (tensor<8xf32>) -> tensor<f32>
  // expected-error @+1 {{this 'ap.sub' needs a sum over the whole batch for each row}}
  %0 = ap.sub %y, %mean : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// expected-error @+1 {{this one has 6 rows and the first 8}}
func.func @main(%x: tensor<8xf32> {ap.batch}, %y: tensor<6xf32> {ap.batch}) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

// expected-error @+1 {{--micro-batches needs an argument marked ap.batch}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}
