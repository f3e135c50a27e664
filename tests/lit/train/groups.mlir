// A parameter with an ap.group takes its hyperparameters from that row of an input.
// RUN: split-file %s %t
// RUN: autopar-opt %t/good.mlir --ap-optimizer='optimizer=adamw betas=0.5,0.75' | autopar-opt \
// RUN:   | FileCheck %s
// CHECK: %[[TABLE:arg[0-9]+]]: tensor<3x9xf32> {ap.name = "optimizer.groups"}
// CHECK: ap.slice %[[TABLE]] {{.*}}starts = [2, 0]
// CHECK: ap.bias_correction %{{.*}}, %{{.*}} : (tensor<i64>, tensor<f32>)
// CHECK: ap.update {{.*}}%arg0,
// CHECK: ap.learning_rate
// CHECK: ap.bias_correction {{.*}}beta = 5.0
// CHECK: ap.update {{.*}}%arg1,

// RUN: autopar-opt %t/bad.mlir --ap-annotate --split-input-file --verify-diagnostics

//--- good.mlir
func.func @main(%a: tensor<f32> {ap.param, ap.group = 2}, %b: tensor<f32> {ap.param}) -> tensor<f32> {
  %0 = ap.mul %a, %b : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}

//--- bad.mlir
// expected-error @+1 {{ap.group belongs on an ap.param, and is from 0 to 65535}}
func.func @main(%a: tensor<f32> {ap.param, ap.group = -1}) { return }
// -----
// expected-error @+1 {{ap.group belongs on an ap.param}}
func.func @main(%a: tensor<f32> {ap.param, ap.group = "decay"}) { return }
// -----
// expected-error @+1 {{ap.group belongs on an ap.param}}
func.func @main(%a: tensor<f32> {ap.group = 0}) { return }
// -----
func.func @main(%steps: tensor<i64>) {
  // expected-error @+1 {{needs either a beta, or 1 - beta as a second, f32 scalar}}
  %0 = ap.bias_correction %steps : (tensor<i64>) -> tensor<f32>
  return
}
