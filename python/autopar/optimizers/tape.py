"""What one step of an optimizer does to one parameter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

WEIGHT, GRADIENT, FIRST_STATE = range(3)


class Ref(NamedTuple):
    """A tensor: one of the above, a further state, or then the result of a call."""

    tensor: int


@dataclass(frozen=True)
class Number:
    """A number that may change from step to step."""

    column: int


class Span(NamedTuple):
    """A slice that has a hash."""

    start: int | None
    stop: int | None
    step: int | None


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class State(NamedTuple):
    key: str
    shape: tuple[int, ...] | None  # None for that of the parameter
    dtype: torch.dtype


States: TypeAlias = tuple[State, ...]


class Tape(NamedTuple):
    states: States
    calls: tuple[Call, ...]
    next: tuple[int, ...]  # the tensor that each state is afterwards
    num_numbers: int
    shape: tuple[int, ...] | None  # of the parameter; None if each element is updated alone

    @property
    def is_elementwise(self) -> bool:
        return self.shape is None


@dataclass(frozen=True, eq=False)
class Update:
    tape: Tape
    numbers: tuple[float, ...] = ()
    # The optimizer's state afterwards. Where that is a tensor of the ranks, it has a State.
    after: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def keeping(states: States, shape: tuple[int, ...]) -> "Update":
        """One that changes nothing."""
        next = tuple(range(FIRST_STATE, FIRST_STATE + len(states)))
        is_elementwise = all(x.shape is None for x in states)
        return Update(Tape(states, (), next, 0, None if is_elementwise else shape))
