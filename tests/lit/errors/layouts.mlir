// Layouts that do not fit their tensor or their mesh.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics
// RUN: autopar-opt %s --split-input-file --verify-diagnostics %only-ap-verify

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{no ap.mesh declares @mush; did you mean 'mesh'?}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mush, [[]]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{mesh @mesh has no axis 'dq'; did you mean 'dp'?}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mesh, [["dq"]]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{has no axis 'other'}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mesh, [[]], sum = ["other"]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{the tensor has 2 dims, but its layout lists 1}}
func.func @main(%a: tensor<4x4xf32, #ap.dist<@mesh, [["dp"]]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{uses axis 'dp' twice}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mesh, [["dp", "dp"]]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{uses axis 'tp' twice}}
func.func @main(%a: tensor<4x4xf32, #ap.dist<@mesh, [["tp"], ["tp"]]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{uses axis 'tp' twice}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mesh, [["tp"]], sum = ["tp"]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{an i1 tensor cannot be a pending sum}}
func.func @main(%a: tensor<4xi1, #ap.dist<@mesh, [[]], sum = ["tp"]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{at most one of sum, max and min}}
func.func @main(%a: tensor<f32, #ap.dist<@mesh, [], sum = ["dp"], max = ["tp"]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{at most one of sum, max and min}}
func.func @main(%a: tensor<f32, #ap.dist<@mesh, [], mean = ["dp"]>>) { return }

// -----

ap.mesh @mesh axes = ["dp", "tp"] shape = [2, 2]
// expected-error @+1 {{expected '['}}
func.func @main(%a: tensor<4xf32, #ap.dist<@mesh, ["dp"]>>) { return }

// -----

func.func @main(%a: tensor<f32>) {
  // expected-error @+1 {{has a layout on @mesh, which no ap.mesh declares}}
  %0 = ap.reshard %a : tensor<f32> -> tensor<f32, #ap.dist<@mesh, []>>
  return
}

// -----

func.func @main(%a: tensor<f32>) {
  // expected-error @+1 {{has a tensor whose encoding is no #ap.dist layout}}
  %0 = ap.neg %a : (tensor<f32>) -> tensor<f32, "dp">
  return
}
