"""A model's keyword arguments, as named tensors and the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..errors import Error


def _leaves(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """By names such as "input_ids", or "images.0" inside a list."""
    return {
        ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path): leaf
        for path, leaf in pytree.tree_flatten_with_path(dict(keywords))[0]
    }


def _kind(dtype: torch.dtype) -> str:
    return "floats" if dtype.is_floating_point else "bools" if dtype == torch.bool else "integers"


class Inputs:
    """The example fixes the tensors' shapes, and the values of all else."""

    def __init__(self, example: Mapping[str, Any]) -> None:
        if not isinstance(example, Mapping):
            raise TypeError("the example must be the model's keyword arguments, as in {'x': x}")
        self._structure = pytree.tree_structure(dict(example))
        self._leaves = _leaves(example)
        for name, x in self._leaves.items():
            if not isinstance(x, Tensor) and hasattr(x, "ndim") and x.ndim:
                raise Error(f"'{name}' is a {type(x).__name__}; give it as a tensor")
        self.tensors = {name: x for name, x in self._leaves.items() if isinstance(x, Tensor)}
        self.others = {name: x for name, x in self._leaves.items() if name not in self.tensors}

    def keywords(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """The example, with other tensors."""
        leaves = self._leaves | dict(zip(self.tensors, tensors, strict=True))
        return dict(pytree.tree_unflatten(leaves.values(), self._structure))

    def match(self, keywords: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors of a batch, which must be like the example."""
        leaves = _leaves(keywords)
        for name, given in leaves.items():
            if name not in self._leaves:
                raise Error(f"'{name}' was not in the example, which has {list(self._leaves)}")
            wanted = self._leaves[name]
            if name not in self.tensors and (isinstance(given, Tensor) or given != wanted):
                raise Error(f"'{name}' is no tensor in the example, so it stays {wanted!r}")
        for name, wanted in self.tensors.items():
            given = leaves.get(name)
            if not isinstance(given, Tensor):
                raise Error(f"the batch lacks the tensor '{name}'")
            if given.shape != wanted.shape:
                raise Error(
                    f"'{name}' has the shape {list(given.shape)}, but the step was compiled for "
                    f"{list(wanted.shape)}. Pad the batch, or drop it if it is a short last one"
                )
            if _kind(given.dtype) != _kind(wanted.dtype):
                raise Error(f"'{name}' is {given.dtype}, but the example's is {wanted.dtype}")
        return {name: leaves[name] for name in self.tensors}
