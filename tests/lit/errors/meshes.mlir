// Meshes that are no grid of distinct ranks.
// RUN: autopar-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{the mesh has 2 axes, but its shape has 1 sizes}}
ap.mesh @m axes = ["x", "y"] shape = [2]

// -----

// expected-error @+1 {{names axis 'x' twice}}
ap.mesh @m axes = ["x", "x"] shape = [2, 2]

// -----

// expected-error @+1 {{a mesh axis has an empty name}}
ap.mesh @m axes = [""] shape = [2]

// -----

// expected-error @+1 {{a name cannot hold a zero byte}}
ap.mesh @m axes = ["a\00b"] shape = [2]

// -----

// expected-error @+1 {{axis 'x' has size 0, but needs at least 1}}
ap.mesh @m axes = ["x"] shape = [0]

// -----

// expected-error @+1 {{over the limit of 1048576 ranks}}
ap.mesh @m axes = ["x", "y"] shape = [9223372036854775807, 2]

// -----

// expected-error @+1 {{over the limit of 8 axes}}
ap.mesh @m axes = ["a", "b", "c", "d", "e", "f", "g", "h", "i"] shape = [1, 1, 1, 1, 1, 1, 1, 1, 1]

// -----

// expected-error @+1 {{has room for 2 ranks, but lists 3}}
ap.mesh @m axes = ["x"] shape = [2] ranks = [0, 1, 2]

// -----

// expected-error @+1 {{names rank 3 twice}}
ap.mesh @m axes = ["x"] shape = [2] ranks = [3, 3]

// -----

// expected-error @+1 {{rank -1 is outside the limits}}
ap.mesh @m axes = ["x"] shape = [2] ranks = [0, -1]

// -----

// expected-note @+1 {{see existing symbol definition here}}
ap.mesh @m axes = ["x"] shape = [2]
// expected-error @+1 {{redefinition of symbol named 'm'}}
ap.mesh @m axes = ["y"] shape = [2]

// -----

func.func @main() {
  // expected-error @+1 {{expects parent op 'builtin.module'}}
  ap.mesh @m axes = ["x"] shape = [2]
  return
}
