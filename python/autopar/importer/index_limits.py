"""Finds the inputs that are ids or labels, so that a wrong one is refused before its step.

A kernel would notice it too, but only after the step has changed the weights.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Error
from . import views
from .graph import Value, in_order, plain_torch
from .ops.losses import IGNORED_LABEL
from .program import Kind, Program


@dataclass
class IndexLimit:
    name: str
    is_read: Tensor  # for each element of the input
    bound: int
    is_label: bool

    def check(self, given: Tensor) -> None:
        given = given.to("cpu", torch.int64)
        is_wrong = self.is_read & ((given < 0) | (given >= self.bound))
        if self.is_label:
            is_wrong &= given != IGNORED_LABEL
        if is_wrong.any():
            place = is_wrong.nonzero()[0].tolist()
            value = given[tuple(place)].item()
            raise Error(f"{self.name}{place} is {value}, outside the range 0 to {self.bound - 1}")


def _places(x: Value, argument: Value) -> Tensor | None:
    """Which element of the argument each element is a copy of, or -1; None if none is."""
    if x is argument:
        return torch.arange(math.prod(x.shape)).reshape(x.shape)
    if x.op not in ("view", "slice", "concat", "broadcast"):
        return None
    found = [_places(operand, argument) for operand in x.operands]
    if all(places is None for places in found):
        return None
    parts = [
        torch.full(operand.shape, -1) if places is None else places
        for operand, places in zip(x.operands, found, strict=True)
    ]
    if x.op == "view":
        return views.apply_view(x, parts[0])
    if x.op == "slice":
        return parts[0].narrow(x.attrs["dim"], x.attrs["start"], x.shape[x.attrs["dim"]])
    return torch.cat(parts, x.attrs["dim"]) if x.op == "concat" else parts[0].expand(x.shape)


def _bound_of(value: Value) -> int | None:
    if value.op in ("embedding", "cross_entropy"):
        return value.operands[0].shape[0 if value.op == "embedding" else -1]
    return value.attrs["bound"] if value.op == "check_index" else None


@plain_torch()
def find_index_limits(program: Program) -> list[IndexLimit]:
    limits = []
    for value in in_order(program.outputs):
        if (bound := _bound_of(value)) is None:
            continue
        index, is_label = value.operands[-1], value.op == "cross_entropy"
        for source in program.of_kind(Kind.BATCH, Kind.INPUT):
            argument = source.parts[source.name]
            if (places := _places(index, argument)) is not None:
                is_read = torch.zeros(argument.shape, dtype=torch.bool)
                is_read.view(-1)[places[places >= 0]] = True
                limits.append(IndexLimit(source.name, is_read, bound, is_label))
    return limits
