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
    allowed: range
    ignored: float | None  # a label that may be outside

    def check(self, given: Tensor) -> None:
        given = given.detach().to("cpu", None if given.is_floating_point() else torch.int64)
        is_wrong = self.is_read & ((given < self.allowed.start) | (given > self.allowed.stop - 1))
        if self.ignored is not None:
            is_wrong &= given != self.ignored
        if is_wrong.any():
            place = is_wrong.nonzero()[0].tolist()
            value = given[tuple(place)].item()
            allowed = f"{self.allowed.start} to {self.allowed.stop - 1}"
            raise Error(f"{self.name}{place} is {value}, outside the range {allowed}")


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


def _probabilities(index: Value, bound: int) -> Value | None:
    """x, if the index is a cast of `select(x < 0 or x > 1, ..., 0)`, as in a binary loss."""
    if bound != 2 or index.op != "cast" or index.operands[0].op != "select":
        return None
    either = index.operands[0].operands[0]
    if either.op != "max" or [x.attrs.get("kind") for x in either.operands] != ["lt", "gt"]:
        return None
    (x, low), (y, high) = (test.operands for test in either.operands)
    return x if x is y and (_number(low), _number(high)) == (0, 1) else None


def _number(x: Value) -> float | None:
    return x.data.item() if x.is_constant and x.data.numel() == 1 else None


def _as_given(value: Value, bound: int) -> tuple[Value, range, float | None]:
    """The indices before ignored ones become 0 or negative ones count from the end."""
    index = value.operands[-1]
    while index.op == "view":
        index = index.operands[0]
    if (probabilities := _probabilities(index, bound)) is not None:
        return probabilities, range(bound), None
    if index.op == "select" and (test := index.operands[0]).op == "compare":
        (given, limit), (_, then, otherwise) = test.operands, index.operands
        number = _number(limit)
        if number is not None and test.attrs["kind"] == "ne" and then is given:
            if value.op != "cross_entropy":  # which would ignore -100 too
                return given, range(bound), number
        is_wrapped = then.op == "add" and then.operands[0] is given and then.operands[1].is_constant
        if number == 0 and test.attrs["kind"] == "lt" and otherwise is given and is_wrapped:
            if bool((then.operands[1].data == bound).all()):
                return given, range(-bound, bound), None
    return index, range(bound), IGNORED_LABEL if value.op == "cross_entropy" else None


@plain_torch()
def find_index_limits(program: Program) -> list[IndexLimit]:
    limits = []
    for value in in_order(program.outputs):
        if (bound := _bound_of(value)) is None:
            continue
        index, allowed, ignored = _as_given(value, bound)
        for source in program.of_kind(Kind.BATCH, Kind.INPUT):
            argument = source.parts[source.name]
            if (places := _places(index, argument)) is not None:
                is_read = torch.zeros(argument.shape, dtype=torch.bool)
                is_read.view(-1)[places[places >= 0]] = True
                limits.append(IndexLimit(source.name, is_read, allowed, ignored))
    return limits
