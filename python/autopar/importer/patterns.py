"""Finds the ops that models spell out by hand. As one op, each keeps less for its gradient."""

import math
from collections.abc import Iterable, Iterator

from .graph import Value, in_order, unary
from .ops.norms import row_norm


def _pairs(x: Value, op: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative op, in both orders."""
    if x.op == op:
        yield x.operands[0], x.operands[1]
        yield x.operands[1], x.operands[0]


def _number(x: Value) -> float | None:
    return float(x.data.item()) if x.is_constant and math.prod(x.shape) == 1 else None


def _before_scaling(x: Value, factor: float) -> Value | None:
    is_scaled = x.op == "scale" and math.isclose(x.attrs["factor"], factor, rel_tol=1e-7)
    return x.operands[0] if is_scaled else None


def _is_square(square: Value, x: Value) -> bool:
    return square.op == "mul" and square.operands == (x, x)


def _rms_norm(y: Value) -> Value | None:
    """x * rsqrt(mean(x * x) + eps), or x / sqrt(...)."""
    candidates = [(x, root) for x, root in _pairs(y, "mul") if root.op == "rsqrt"]
    if y.op == "div" and y.operands[1].op == "sqrt":
        candidates.append((y.operands[0], y.operands[1]))
    for x, root in candidates:
        along_rows = {"kind": "mean", "dims": [x.rank - 1], "keep_dims": True}
        for mean, addend in _pairs(root.operands[0], "add"):
            eps = _number(addend)
            is_mean = mean.attrs == along_rows and _is_square(mean.operands[0], x)
            if is_mean and eps is not None and 0 <= eps < math.inf and y.shape == x.shape:
                return row_norm("rms_norm", x, 1, [None], eps)
    return None


def _weighted_rms_norm(y: Value) -> Value | None:
    for norm, weight in _pairs(y, "mul"):
        if norm.op == "rms_norm" and weight.shape == norm.shape[-1:]:
            x, ones = norm.operands
            if ones.is_constant and bool((ones.data == 1).all()):
                return row_norm("rms_norm", x, 1, [weight], norm.attrs["eps"])
    return None


def _is_gelu_cubic(inner: Value, x: Value) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x^3)"""
    total = _before_scaling(inner, math.sqrt(2 / math.pi))
    for first, second in _pairs(total, "add") if total else ():
        cube = _before_scaling(second, 0.044715)
        if first is x and cube:
            return any(last is x and _is_square(square, x) for square, last in _pairs(cube, "mul"))
    return False


def _gelu_tanh(y: Value) -> Value | None:
    """0.5 * x * (1 + tanh(...))"""
    for half, gate in _pairs(y, "mul"):
        x = _before_scaling(half, 0.5)
        for tanh, one in _pairs(gate, "add"):
            is_gate = tanh.op == "tanh" and _number(one) == 1
            if x and is_gate and y.shape == x.shape and _is_gelu_cubic(tanh.operands[0], x):
                return unary("gelu_tanh", x)
    return None


def recognise_patterns(results: Iterable[Value]) -> None:
    for value in in_order(results):
        if better := _rms_norm(value) or _weighted_rms_norm(value) or _gelu_tanh(value):
            value.become(better)
