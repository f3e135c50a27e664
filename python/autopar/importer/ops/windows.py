"""Convolution, pooling and resampling, as products and reductions over copies of each window."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import views
from ..graph import Number, Unsupported, Value, constant, reduce
from .indexing import pick
from .products import affine, product
from .reductions import first_extreme
from .table import aten, lowers


def _each(numbers: int | Sequence[int], count: int) -> Sequence[int]:
    numbers = [numbers] if isinstance(numbers, int) else numbers
    return list(numbers) * (count // len(numbers))


def _windows(
    x: Value,
    counts: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    fill: Number = 0,
) -> Value:
    """Turns the last dims into [*counts, *sizes]: the windows, and the elements of each."""
    first = x.rank - len(counts)
    settings = (_each(each, len(counts)) for each in (sizes, strides, paddings, dilations))
    for i, (count, size, stride, padding, dilation) in enumerate(
        zip(counts, *settings, strict=True)
    ):
        dim, span = first + 2 * i, (count - 1) * stride + (size - 1) * dilation + 1
        x = views.pad(x, dim, padding, span - padding - x.shape[dim], fill)
        if dilation == 1 and (stride == size or count == 1):
            x = views.reshape(x, views.replace_dim(x.shape, dim, count, size))
        else:
            taps = (views.every_nth(x, dim, tap * dilation, count, stride) for tap in range(size))
            x = views.concat([views.unsqueeze(tap, dim + 1) for tap in taps], dim + 1)
    return views.transpose(
        x, [*range(first), *range(first, x.rank, 2), *range(first + 1, x.rank, 2)]
    )


@lowers(aten.convolution.default)
def convolution(
    out: Tensor,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    if transposed:
        raise Unsupported("that is transposed")
    batch, channels, *counts = out.shape
    depth = math.prod(weight.shape[1:])
    x = _windows(x, counts, weight.shape[2:], stride, padding, dilation)
    if groups == 1:
        rows = views.reshape(views.move_dim(x, 1, 1 + len(counts)), (batch, *counts, depth))
        return views.move_dim(
            affine(rows, views.reshape(weight, (channels, depth)), bias, True), -1, 1
        )
    x = views.reshape(
        x, (batch, groups, weight.shape[1], math.prod(counts), depth // weight.shape[1])
    )
    rows = views.reshape(views.move_dim(x, 2, 3), (batch, groups, math.prod(counts), depth))
    filters = views.reshape(weight, (groups, channels // groups, depth))
    y = views.reshape(product(filters, rows, transpose_b=True), out.shape)
    return y if bias is None else y + views.reshape(bias, (channels, *[1] * len(counts)))


@lowers(aten.max_pool2d_with_indices.default)
def max_pool(
    out: Any,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Value, None]:
    shape = out[0].shape
    x = _windows(x, shape[-2:], size, stride or size, padding, dilation, -math.inf)
    x = views.reshape(x, (*shape, math.prod(x.shape[-2:])))
    return pick(x, len(shape), first_extreme("max", x, len(shape))), None


@lowers(aten.avg_pool2d.default)
def average_pool(
    out: Tensor, x: Value, size: Sequence[int], stride: Sequence[int] = (), *options: Any
) -> Value:
    padding = options[0] if options else [0]

    def sums(y: Value) -> Value:
        return _windows(y, out.shape[-2:], size, stride or size, padding, [1])

    # Pooling ones tells what each window's sum is divided by, whatever the options.
    ones = torch.ones(1, *x.shape[-2:], dtype=torch.float32)
    means = aten.avg_pool2d(ones, size, stride, *options)[0]
    shares = means / aten.avg_pool2d(ones, size, stride, padding, any(options[1:2]), True, 1)[0]
    return reduce("sum", sums(x), [-2, -1]) * constant(shares.to(x.dtype))


def _resample(op: Any, out: Tensor, x: Value, counts: Sequence[int] | None, *options: Any) -> Value:
    """Along each of the last two dims, it is a product with what the op makes of the identity."""
    for i in (1, 0):
        identity = torch.eye(x.shape[-1], dtype=torch.float32)[:, None, None, :]
        if counts is None:
            shares = op(identity, None, *options[:-1], [1.0, options[-1][i]])
        else:
            shares = op(identity, [1, counts[i]], *options)
        x = views.move_dim(product(x, constant(shares[:, 0, 0].to(x.dtype))), -1, -2)
    return x


for _op in (
    aten._adaptive_avg_pool2d.default,
    aten.upsample_nearest2d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.vec,
):
    lowers(_op)(partial(_resample, _op))
