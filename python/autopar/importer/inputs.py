"""A model's keyword arguments, as named tensors and the rest."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..errors import Error
from .outputs import LOSS, loss_of

Loss: TypeAlias = Callable[[Any, Mapping[str, Any]], Tensor]


@functools.lru_cache(maxsize=64)
def _flat_structure(names: tuple[str, ...]) -> Any:
    return pytree.tree_structure(dict.fromkeys(names, 0))


def _flatten(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The leaves by names such as "input_ids", or "images.0" inside a list, and their structure."""
    if all(type(name) is str and type(x) is Tensor for name, x in keywords.items()):
        return dict(keywords), _flat_structure(tuple(keywords))  # as most often, and at each step
    leaves, structure = pytree.tree_flatten_with_path(dict(keywords))
    return {
        ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path): leaf
        for path, leaf in leaves
    }, structure


def _named(x: Any) -> Hashable:
    """Any other object is itself in this process, and only of its type beside another's."""
    if isinstance(x, Tensor):
        return f"{x.dtype} with {x.dim()} dims"
    return repr(x) if isinstance(x, bool | int | float | str | None) else type(x).__name__


class Call(dict[str, Any]):
    """Keywords for a model, with how it is called."""

    def __init__(
        self, keywords: Mapping[str, Any], loss: Loss | None = None, chunks: tuple[int, ...] = ()
    ) -> None:
        super().__init__(keywords)
        self.loss = loss  # which calls the model in its place
        self.chunks = chunks  # the rows of each independent micro-batch


class Inputs:
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        if not isinstance(keywords, Mapping):
            raise TypeError("the example must be the model's keyword arguments, as in {'x': x}")
        self._leaves, self._structure = _flatten(keywords)
        for name, x in self._leaves.items():
            if not isinstance(x, Tensor) and hasattr(x, "ndim") and x.ndim:
                raise Error(f"'{name}' is a {type(x).__name__}; give it as a tensor")
        self.tensors = {name: x for name, x in self._leaves.items() if isinstance(x, Tensor)}
        self.others = {name: x for name, x in self._leaves.items() if name not in self.tensors}
        self.loss: Loss | None = keywords.loss if isinstance(keywords, Call) else None
        self.chunks = keywords.chunks if isinstance(keywords, Call) else ()

    @property
    def form(self) -> str:
        """All that a trace depends on, but for sizes and for objects."""
        return str([(name, _named(x)) for name, x in self._leaves.items()])

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(x.shape) for x in self.tensors.values())

    @property
    def batched(self) -> list[str]:
        """The tensors whose dim 0 is the batch."""
        lengths = [x.shape[:1] for x in self.tensors.values() if x.dim()]
        rows = lengths[0] if lengths else None
        if rows == (1,):  # as in position ids, which all rows share
            rows = max(lengths, key=lengths.count)
        return [name for name, x in self.tensors.items() if x.shape[:1] == rows]

    def is_like(self, other: "Inputs") -> bool:
        """Apart from its tensors' sizes and values."""
        pairs = zip(self.others.values(), other.others.values(), strict=True)
        is_alike = (self.form, self.loss, self.chunks) == (other.form, other.loss, other.chunks)
        return is_alike and all(x is y or bool(x == y) for x, y in pairs)

    def keywords(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """The same, with other tensors."""
        leaves = self._leaves | dict(zip(self.tensors, tensors, strict=True))
        return dict(pytree.tree_unflatten(leaves.values(), self._structure))

    def replaced(self, change: Callable[[str, Tensor], Tensor]) -> "Inputs":
        keywords = self.keywords([change(name, x) for name, x in self.tensors.items()])
        return Inputs(Call(keywords, self.loss, self.chunks))

    def call(
        self, model: Callable[..., Any], tensors: Sequence[Tensor], fields: Sequence[str] = ()
    ) -> Any:
        """The model's output. Over chunks, the mean of its losses and these fields joined."""

        def output_for(own: Sequence[Tensor]) -> Any:
            return (
                self.loss(model, self.keywords(own)) if self.loss else model(**self.keywords(own))
            )

        if not self.chunks:
            return output_for(tensors)
        batched, count = self.batched, len(self.chunks)
        pairs = zip(self.tensors, tensors, strict=True)
        parts = [x.split(self.chunks) if name in batched else [x] * count for name, x in pairs]
        outputs = [output_for(each) for each in zip(*parts, strict=True)]
        joined = {LOSS: torch.stack([loss_of(x).reshape(()) for x in outputs]).mean()}
        for name in fields:
            each = [x[name] if isinstance(x, Mapping) else getattr(x, name) for x in outputs]
            joined[name] = pytree.tree_map(_joined, *each)
        return joined


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts) if parts[0].dim() else torch.stack(parts).mean()
