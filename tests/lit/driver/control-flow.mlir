// `run` refuses what is not straight-line code, at its place.
// RUN: split-file --leading-lines %s %t
// RUN: not autopar run %t/region.mlir 2>&1 | FileCheck %s --check-prefix=REGION
// RUN: not autopar run %t/call.mlir 2>&1 | FileCheck %s --check-prefix=CALL
// RUN: not autopar run %t/blocks.mlir 2>&1 | FileCheck %s --check-prefix=BLOCKS

//--- region.mlir
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // REGION: region.mlir:[[@LINE+1]]:8: {{.*}}'scf.execute_region' is control flow, which autopar cannot run
  %0 = scf.execute_region -> tensor<4xf32> {
    scf.yield %x : tensor<4xf32>
  }
  return %0 : tensor<4xf32>
}

//--- call.mlir
func.func private @other(%x: tensor<4xf32>) -> tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // CALL: call.mlir:[[@LINE+1]]:8: {{.*}}'func.call' is not an op that autopar can compile
  %0 = call @other(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

//--- blocks.mlir
// BLOCKS: blocks.mlir:[[@LINE+1]]:1: {{.*}}the function has control flow, which autopar cannot run
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
^second:
  return %x : tensor<4xf32>
}
