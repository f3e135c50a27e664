"""Ops that pick elements by the values of another tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import views
from ..graph import (
    Number,
    Shape,
    Unsupported,
    Value,
    broadcast,
    cast,
    compare,
    constant,
    positions,
    reduce,
    select,
    stop_gradient,
    unary,
)
from .table import aten, lowers


def scalars_as_vectors(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """An op that takes a dim sees a scalar as one element along dim 0, as in PyTorch.
    Its results get the shapes of `out`."""

    def lower(out: Any, *args: Any, **kwargs: Any) -> Any:
        vectors = (
            views.with_rank(x, 1) if isinstance(x, Value) and not x.rank else x for x in args
        )
        result = lowering(out, *vectors, **kwargs)
        if isinstance(result, list):
            return [views.reshape(x, like.shape) for x, like in zip(result, out, strict=True)]
        return views.reshape(result, out.shape)

    return lower


def checked(index: Value, bound: int) -> Value:
    """The same indices, which fail the run if they are out of range."""
    index = cast(index, torch.int64)
    if index.is_constant and bool(((index.data >= 0) & (index.data < bound)).all()):
        return index
    return unary("check_index", index, bound=bound)


def _from_either_end(index: Value, size: int) -> Value:
    index = cast(index, torch.int64)
    if index.is_constant:
        return checked(constant(index.data.where(index.data >= 0, index.data + size)), size)
    return checked(select(compare("lt", index, 0), index + size, index), size)


def pick(x: Value, dim: int, index: Value) -> Value:
    """One element along `dim`, for indices of the same rank that have size 1 there.

    A sum over a comparison with every position can be split along any dim, as can its gradient.
    """
    chosen = select(compare("eq", positions(x.shape, dim), index), x, 0)
    return reduce("max" if x.dtype == torch.bool else "sum", chosen, [dim])


def look_up(table: Value, ids: Value) -> Value:
    ids = cast(ids, torch.int64)
    return Value("embedding", (*ids.shape, table.shape[1]), table.dtype, (table, ids))


@lowers(aten.embedding.default)
def embedding(
    out: Tensor,
    table: Value,
    ids: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if scale_grad_by_freq or sparse:
        raise Unsupported("with scale_grad_by_freq or sparse gradients")
    rows = look_up(table, ids)
    if padding_idx < 0:
        return rows
    is_padding = compare("eq", views.unsqueeze(rows.operands[1], ids.rank), padding_idx)
    return select(is_padding, stop_gradient(rows), rows)


@lowers(aten.one_hot.default)
def one_hot(out: Tensor, index: Value, num_classes: int) -> Value:
    index = views.unsqueeze(checked(index, num_classes), index.rank)
    return cast(compare("eq", positions(tuple(out.shape), index.rank - 1), index), out.dtype)


@lowers(aten.gather.default)
@scalars_as_vectors
def gather(out: Any, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim %= x.rank
    for other in range(x.rank):
        x = x if other == dim else views.narrow(x, other, 0, index.shape[other])
    index = checked(index, x.shape[dim])
    if index.shape[dim] == 1:
        return views.unsqueeze(pick(x, dim, index), dim)
    return pick(views.unsqueeze(x, dim), dim + 1, views.unsqueeze(index, dim + 1))


def _hits(x: Value, dim: int, index: Value) -> Value:
    """Whether each index names each position of `x`, which are in a new dim after `dim`."""
    if index.shape != views.replace_dim(x.shape, dim, index.shape[dim]):
        raise Unsupported("with indices for only a part of the tensor")
    index = views.unsqueeze(checked(index, x.shape[dim]), dim + 1)
    return compare("eq", views.unsqueeze(positions(x.shape, dim), dim), index)


@lowers(aten.scatter.value)
@scalars_as_vectors
def scatter_number(out: Tensor, x: Value, dim: int, index: Value, number: Number) -> Value:
    return select(reduce("max", _hits(x, dim % x.rank, index), [dim % x.rank]), number, x)


@lowers(aten.scatter_add.default)
@scalars_as_vectors
def scatter_add(out: Tensor, x: Value, dim: int, index: Value, source: Value) -> Value:
    dim %= x.rank
    for other, size in enumerate(index.shape):
        source = views.narrow(source, other, 0, size)
    terms = select(_hits(x, dim, index), views.unsqueeze(source, dim + 1), 0)
    return x + reduce("sum", terms, [dim])


@lowers(aten.index_put.default)
def put_under_mask(
    out: Tensor, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False
) -> Value:
    mask = indices[-1]
    if mask is None or mask.dtype != torch.bool or any(indices[:-1]) or math.prod(new.shape) != 1:
        raise Unsupported("other than of one number under one mask")
    mask = views.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank - len(indices) + 1))
    new = cast(views.reshape(new, ()), x.dtype)
    return select(mask, x + new if accumulate else new, x)


def _counted_dim(index: Value, size: int) -> int | None:
    """The dim along which the indices only count 0, 1, 2, ..., if there is one."""
    count = math.prod(index.shape)
    if not index.is_constant or not 1 < count <= size or count not in index.shape:
        return None
    is_count = index.data.flatten().equal(torch.arange(count, dtype=index.dtype))
    return index.shape.index(count) if is_count else None


def _index_leading_dims(x: Value, indices: Sequence[Value], shape: Shape) -> Value:
    """Indices that only count, such as those of the batch, leave their dim and its splits alone."""
    indices = [views.with_rank(index, len(shape)) for index in indices]
    rest = x.shape[len(indices) :]
    counted: dict[int, int] = {}  # the dim of x that a dim of the result takes
    looked_up = []
    for dim, index in enumerate(indices):
        along = _counted_dim(index, x.shape[dim])
        if along is not None and along not in counted:
            counted[along] = dim
            x = views.narrow(x, dim, 0, shape[along])
        else:
            looked_up.append(dim)

    flat, rows = None, 1
    for dim in looked_up:
        if x.shape[dim] == 1 and indices[dim].is_constant:
            continue
        index = _from_either_end(indices[dim], x.shape[dim])
        flat, rows = index if flat is None else flat * x.shape[dim] + index, rows * x.shape[dim]
    kept = [counted[along] for along in sorted(counted)]
    x = views.transpose(x, [*kept, *looked_up, *range(len(indices), x.rank)])
    leading = tuple(size if along in counted else 1 for along, size in enumerate(shape))
    if flat is None:
        x = views.reshape(x, leading + rest)
    elif counted:
        index = views.reshape(flat, flat.shape + (1,) * (1 + len(rest)))
        x = pick(views.reshape(x, (*leading, rows, *rest)), len(shape), index)
    else:
        x = look_up(views.reshape(x, (rows, math.prod(rest))), flat)
        x = views.reshape(x, flat.shape + rest)
    return broadcast(x, shape + rest)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def take(out: Any, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Unsupported("with a mask")
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    x = views.transpose(x, [*given, *(dim for dim in range(x.rank) if dim not in given)])
    x = _index_leading_dims(x, list(given.values()), shape)
    if max(given) - min(given) >= len(given):
        return x
    # Adjacent indexed dims stay where they were.
    first, end = len(shape), len(shape) + min(given)
    return views.transpose(x, [*range(first, end), *range(first), *range(end, x.rank)])


@lowers(aten.index_select.default)
@scalars_as_vectors
def index_select(out: Tensor, x: Value, dim: int, index: Value) -> Value:
    index = checked(index, x.shape[dim])
    return take(out, x, [*[None] * (dim % x.rank), index])


@lowers(aten.flip.default)
@scalars_as_vectors
def flip(out: Tensor, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = index_select(out, x, dim, constant(torch.arange(x.shape[dim]).flip(0)))
    return x
