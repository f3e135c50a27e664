"""Matrix products."""

import torch
from torch import Tensor

from .. import views
from ..graph import Number, Unsupported, Value, broadcast
from .table import aten, lowers


def _upright(x: Value) -> tuple[Value, bool]:
    """The value that `x` is with its last two dims swapped, if that is simpler, and whether so."""
    swapped = views.move_dim(x, -1, -2)
    is_simpler = x.op == "view" and swapped is x.operands[0]
    return (swapped, True) if is_simpler else (x, False)


def product(a: Value, b: Value, transpose_b: bool = False) -> Value:
    """Of operands with 2 dims or more."""
    if not a.is_float:
        raise Unsupported("on integers")
    rows = views.unflatten_rows(a) if b.rank == 2 else None
    a = rows.value if rows else a
    columns = b.shape[-2 if transpose_b else -1]
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)
    (a, swapped_a), (b, swapped_b) = _upright(a), _upright(b)
    attrs = {"transpose_a": swapped_a, "transpose_b": swapped_b != transpose_b}
    result = Value("matmul", shape, a.dtype, (a, b), attrs)
    return rows.undo(result) if rows else result


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(out: Tensor, a: Value, b: Value) -> Value:
    # An outer product, such as RoPE's angles, which --amp must not round to bf16.
    if min(a.rank, b.rank) >= 2 and a.shape[-1] == 1:
        return a * b
    b = views.unsqueeze(b, 1) if b.rank == 1 else b
    return views.reshape(product(views.with_rank(a, max(a.rank, 2)), b), out.shape)


def affine(x: Value, weight: Value, bias: Value | None, transposed: bool) -> Value:
    rows = views.unflatten_rows(x)
    result = product(rows.value, weight, transposed)
    if bias is not None and bias.rank <= 1:
        return rows.undo(result + bias)
    return rows.undo(result) if bias is None else rows.undo(result) + bias


@lowers(aten.linear.default)
def linear(out: Tensor, x: Value, weight: Value, bias: Value | None = None) -> Value:
    result = affine(views.with_rank(x, max(x.rank, 2)), views.with_rank(weight, 2), bias, True)
    return views.reshape(result, out.shape)


@lowers(aten.addmm.default, aten.baddbmm.default)
def add_product(
    out: Tensor, bias: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    if alpha == beta == 1 and b.rank == 2:
        return affine(a, b, bias, False)
    result = product(a, b) * alpha
    return broadcast(result + bias * beta if beta else result, out.shape)
