// Programs whose function or marks are wrong.
// RUN: autopar-opt %s --ap-annotate --split-input-file --verify-diagnostics

// expected-error @+1 {{two arguments are named 'w'}}
func.func @main(%a: tensor<f32> {ap.name = "w"}, %b: tensor<f32> {ap.name = "w"}) { return }

// -----

// expected-error @+1 {{two arguments are named 'arg1'}}
func.func @main(%a: tensor<f32> {ap.name = "arg1"}, %b: tensor<f32>) { return }

// -----

// expected-error @+1 {{two results are named 'out0'}}
func.func @main(%a: tensor<f32>) -> (tensor<f32>, tensor<f32> {ap.name = "out0"}) {
  return %a, %a : tensor<f32>, tensor<f32>
}

// -----

// expected-error @+1 {{ap.name must be text, and not empty}}
func.func @main(%a: tensor<f32> {ap.name = 3}) { return }

// -----

// expected-error @+1 {{not ap.parameter}}
func.func @main(%a: tensor<f32> {ap.parameter}) { return }

// -----

// expected-error @+1 {{ap.param takes no value}}
func.func @main(%a: tensor<f32> {ap.param = "yes"}) { return }

// -----

// expected-error @+1 {{an ap.param must be f32 or bf16}}
func.func @main(%a: tensor<i64> {ap.param}) { return }

// -----

// expected-error @+1 {{an ap.batch needs a dim 0}}
func.func @main(%a: tensor<f32> {ap.batch}) { return }

// -----

// expected-error @+1 {{cannot be an ap.param}}
func.func @main(%a: tensor<4xf32> {ap.batch, ap.param}) { return }

// -----

// expected-error @+1 {{dynamic shapes are not supported}}
func.func @main(%a: tensor<?xf32>) { return }

// -----

// expected-error @+1 {{no ap.mesh declares @m}}
func.func @main(%a: tensor<f32, #ap.dist<@m, []>>) { return }

// -----

func.func @other() { return }
// expected-error @+1 {{this is a second public func.func}}
func.func @main() { return }

// -----

// expected-error @+1 {{the program has no public func.func}}
module {
  func.func private @main() { return }
}
