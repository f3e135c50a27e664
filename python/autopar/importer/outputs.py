"""What a program gives of the model's output, and how its results become that output again."""

import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import Error
from .graph import HELD_AS

LOSS, OUTPUT = "loss", "output"  # the name of a result, and how those of the others begin
OPAQUE = (type, enum.Enum, nn.Module, types.FunctionType, types.MethodType, types.ModuleType)
PLAIN = (bool, int, float, str, bytes, range, type(None), torch.dtype, torch.device, *OPAQUE)
CACHES = ("past_key_values", "cache_params")  # the names that transformers gives them
MAX_DEPTH = 16

Builder: TypeAlias = Callable[[Mapping[str, Tensor]], Any]


@dataclass(frozen=True)
class Wanted:
    trains: bool = True  # or else the model is called under no_grad
    fields: tuple[str, ...] = ()  # of the model's output, as further results after the loss
    whole: bool = False  # the output or its `fields`, under no_grad; there may be no loss

    @property
    def has_gradients(self) -> bool:
        return self.trains and not self.whole


@dataclass(frozen=True)
class Output:
    """It holds no tensor and no value of a graph."""

    builder: Builder = lambda results: {}
    types: Mapping[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)
    batched: frozenset[str] = frozenset()  # the results whose dim 0 is the batch

    def build(self, results: Mapping[str, Tensor]) -> Any:
        """From the results in `types`. Those in `batched` may have fewer rows than there."""
        tensors = {}
        for name, (shape, dtype) in self.types.items():
            x = results[name].to(dtype)
            tensors[name] = x if name in self.batched else x.reshape(shape)
        return self.builder(tensors)


def _loss_in(output: Any) -> Any:
    loss = output.get(LOSS) if isinstance(output, Mapping) else getattr(output, LOSS, output)
    return loss[0] if isinstance(loss, tuple | list) and loss else loss


def loss_of(output: Any) -> Tensor:
    loss = _loss_in(output)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    found = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
    raise Error(
        f"the model's output, or its .loss, must be one float, but it gave {found}. "
        "Does the example lack the labels?"
    )


def _attributes_of(x: Any) -> dict[str, Any]:
    declared = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    slots = {each.name: getattr(x, each.name) for each in declared if hasattr(x, each.name)}
    return slots | getattr(x, "__dict__", {})


def _is_cache(name: str, x: Any) -> bool:
    kinds = (kind for kind in type(x).__mro__ if kind.__module__.startswith("transformers."))
    return name.endswith(CACHES) or any(kind.__name__.endswith("Cache") for kind in kinds)


def _fields(output: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if isinstance(output, Mapping):
        there = dict(output)
    else:
        there = output._asdict() if hasattr(output, "_asdict") else _attributes_of(output)
    there = {str(k): x for k, x in there.items() if x is not None and not _is_cache(str(k), x)}
    for name in (name for name in names if name not in there):
        kind = "tensor" if isinstance(output, Tensor) else type(output).__name__
        has = f"it has {list(there)}" if there and kind != "tensor" else f"it is a {kind}"
        raise Error(f"the model's output has no field '{name}'; {has}")
    return {name: there[name] for name in names}


class _Parts:
    """Takes an output apart. The builders that it gives must not refer to it."""

    def __init__(self, loss: Tensor | None) -> None:
        self._loss = loss
        self.tensors: dict[str, Tensor] = {}

    def _tensor(self, name: str, x: Tensor) -> Builder:
        if x.dtype not in HELD_AS:
            raise Error(f"'{name}' is {x.dtype}, but floats must be float32 or bfloat16")
        name = LOSS if x is self._loss else name
        while self.tensors.setdefault(name, x) is not x:
            name += "'"
        return lambda results: results[name]

    def _object(self, name: str, x: Any, depth: int) -> Builder:
        kind: Any = type(x)
        pairs = x.items() if isinstance(x, dict) else ()
        items, attributes = (
            {key: self.builder(f"{name}.{key}", y, depth + 1) for key, y in each}
            for each in (pairs, _attributes_of(x).items())
        )

        def build(results: Mapping[str, Tensor]) -> Any:
            new = kind.__new__(kind)
            for key, part in attributes.items():
                object.__setattr__(new, key, part(results))
            for key, part in items.items():
                # A ModelOutput has no key for a field that is None, as its cache now is.
                if (item := part(results)) is not None or key not in attributes:
                    new[key] = item
            return new

        return build

    def builder(self, name: str, x: Any, depth: int = 0) -> Builder:
        if isinstance(x, Tensor):
            return self._tensor(name, x)
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            x = x.node.pytype(x)  # which holds the trace to this size
        if isinstance(x, PLAIN):
            return lambda results: x
        if _is_cache(name, x):
            return lambda results: None
        if depth < MAX_DEPTH and isinstance(x, tuple | list):
            make = getattr(type(x), "_make", type(x))
            parts = [self.builder(f"{name}.{i}", y, depth + 1) for i, y in enumerate(x)]
            return lambda results: make([part(results) for part in parts])
        if depth < MAX_DEPTH and (isinstance(x, dict) or _attributes_of(x)):
            return self._object(name, x, depth)
        raise Error(f"the model's '{name}' is a {type(x).__name__}, which a step cannot give")


def results_of(output: Any, wanted: Wanted) -> tuple[dict[str, Tensor], Builder, list[str]]:
    """The tensors by name, with the loss last; the builder; and the names that it reads."""
    if wanted.whole:
        loss = _loss_in(output)
        is_loss = isinstance(loss, Tensor) and not loss.dim() and loss.is_floating_point()
        output = _fields(output, wanted.fields) if wanted.fields else output
        loss = loss if is_loss else None
    else:
        loss, output = loss_of(output), _fields(output, wanted.fields) if wanted.fields else {}
    parts = _Parts(loss)
    builder = parts.builder(OUTPUT, output)
    tensors = {name: x for name, x in parts.tensors.items() if name != LOSS}
    if loss is None and not tensors:
        raise Error("the model's output has no tensor")
    return tensors | ({} if loss is None else {LOSS: loss}), builder, list(parts.tensors)
