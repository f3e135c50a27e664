"""A least-squares fit with a frozen first layer, small enough to follow in NumPy."""

import numpy as np

PROGRAM = """!X = tensor<6x3xf32>
!M = tensor<3x3xf32>
func.func @main(%x: !X {ap.name = "x", ap.batch}, %base: !M {ap.name = "base.weight"},
                %head: !M {ap.name = "head.weight", ap.param, ap.tied = ["twin.weight"]})
    -> (tensor<f32> {ap.name = "loss"}) {
  %h = ap.matmul %x, %base : (!X, !M) -> !X
  %y = ap.matmul %h, %head : (!X, !M) -> !X
  %squares = ap.mul %y, %y : (!X, !X) -> !X
  %loss = ap.reduce %squares {kind = "mean", dims = [0, 1]} : (!X) -> tensor<f32>
  return %loss : tensor<f32>
}
"""
_random = np.random.default_rng(3)
BATCH = {"x": _random.random((6, 3), np.float32)}
BASE = {"base.weight": _random.random((3, 3), np.float32)}
HEAD = {"head.weight": _random.random((3, 3), np.float32)}
TENSORS = BATCH | BASE | HEAD
LOSS = np.mean((BATCH["x"] @ BASE["base.weight"] @ HEAD["head.weight"]) ** 2)
