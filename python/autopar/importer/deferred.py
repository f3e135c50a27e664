"""Constants that are not computed at import: the masks that follow from two lines of positions.

As a table, such a mask has the square of the sequence's length. As ops, the compiler can read it.
An op that is no part of a mask gets the table after all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .graph import HELD_AS, Value, binary, broadcast, compact, filled, leaves_of, positions
from .ops import LOWERINGS
from .ops.table import aten

Step = Callable[[Any, Any], Any]  # does an op on its args and kwargs


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


STARTS = _packets("le lt ge gt eq ne sub")
GOES_ON = STARTS | _packets(
    """abs add alias bitwise_and bitwise_not bitwise_or clone expand logical_and logical_not
    logical_or scaled_dot_product_attention slice _to_copy unsqueeze view where"""
)


@dataclass(eq=False, repr=False)
class Deferred(Value):
    fold: Callable[[], Value] = NotImplemented


def _folded(tree: Any) -> Any:
    return pytree.tree_map_only(Deferred, lambda x: x.fold(), tree)


def _as_ops(x: Value) -> Value:
    """A line of positions that starts anywhere, as a line from 0 and a number."""
    line = compact(x.data) if x.is_constant and x.dtype == torch.int64 else None
    if line is None or line.numel() < 2 or line.numel() not in line.shape:
        return x
    start = int(line.flatten()[0])
    if not start or not line.flatten().equal(torch.arange(line.numel()) + start):
        return x
    shape = tuple(line.shape)
    return broadcast(binary("add", positions(shape, shape.index(line.numel())), start), x.shape)


def _crosses_lines(op: Any, operands: list[Value]) -> bool:
    """Whether it has an element for each pair of two constants' elements."""
    if op.overloadpacket not in STARTS or any(x.dtype != torch.int64 for x in operands):
        return False
    lines = [compact(x.data) for x in operands]
    pairs = torch.Size(torch.broadcast_shapes(*(x.shape for x in lines))).numel()
    return all(1 < x.numel() < pairs for x in lines)


def _goes_on(op: Any, fake: Any, operands: list[Value]) -> bool:
    if op not in LOWERINGS or op.overloadpacket not in GOES_ON or not isinstance(fake, Tensor):
        return False
    return fake.numel() > 0 and {fake.dtype, *(x.dtype for x in operands)} <= HELD_AS.keys()


def lower_mask(op: Any, fake: Any, args: Any, kwargs: Any, lower: Step, fold: Step) -> Value | None:
    """None unless the op makes such a mask, or a further step of one."""
    operands = [x for x in leaves_of((args, kwargs)) if isinstance(x, Value)]
    if op is aten.full.default and not operands and fake.dtype in HELD_AS:
        return filled(fake.shape, args[1], fake.dtype)
    is_known = all(x.is_constant or isinstance(x, Deferred) for x in operands)
    if not is_known or not _goes_on(op, fake, operands):
        return None
    if all(x.is_constant for x in operands) and not _crosses_lines(op, operands):
        return None
    value: Value = lower(*pytree.tree_map_only(Value, _as_ops, (args, kwargs)))
    if value.is_constant or isinstance(value, Deferred):
        return value
    whole = cache(lambda: fold(*_folded((args, kwargs))))
    return Deferred(value.op, value.shape, value.dtype, value.operands, value.attrs, fold=whole)


def operands_for(op: Any, fake: Any, args: Any, kwargs: Any) -> Any:
    """The args and kwargs, with tables for the masks that the op cannot take as ops."""
    operands = [x for x in leaves_of((args, kwargs)) if isinstance(x, Value)]
    has_masks = any(isinstance(x, Deferred) for x in operands)
    return (
        (args, kwargs) if not has_masks or _goes_on(op, fake, operands) else _folded((args, kwargs))
    )
