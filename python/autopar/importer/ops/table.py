"""The table of the ATen ops that are imported as they are. PyTorch decomposes the others."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

aten: Any = torch.ops.aten

# Takes a fake tensor like the result, and then the op's own arguments, with values for tensors.
# Gives a value, or a sequence for an op with several results, where None is one that it lacks.
Lowering: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}


def lowers(*ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register
