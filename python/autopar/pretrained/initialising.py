"""Runs a model's own initialisation for some of its tensors, and holds one module's at a time."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import watching
from ..errors import Error
from ..importer import tensors_of

LORA_INITIALISATIONS = (True, False, "gaussian")  # the others are made of the base weights


def is_adapter(model: nn.Module, name: str) -> bool:
    """Of peft. It lies in a layer of peft's, beside the module that this wraps."""
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    words = name.split(".")
    return any(
        isinstance(model.get_submodule(".".join(words[:i])), kind) and words[i] != "base_layer"
        for i in range(len(words))
    )


def _modules(module: nn.Module, name: str, owner: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Children first, each with the model of transformers that it is in."""
    owner = module if hasattr(type(module), "_init_weights") else owner
    for own, child in module.named_children():
        yield from _modules(child, f"{name}{own}.", owner)
    yield name, module, owner


def _initialisers(model: nn.Module, names: Collection[str]) -> Iterator[Callable[[], object]]:
    """In the order of a model's making: PyTorch's, transformers', and peft's."""
    starts = {name[: i + 1] for name in names for i, c in enumerate(name) if c == "."} | {""}
    modules = [x for x in _modules(model, "", None) if x[0] in starts]
    for _, module, _ in modules:
        if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
            yield reset
    for name, module, owner in modules:
        if owner and not is_adapter(model, f"{name}weight"):
            yield partial(owner._init_weights, module)
    for adapter, config in getattr(model, "peft_config", {}).items():
        for _, module, _ in modules:
            if reset := getattr(module, "reset_lora_parameters", None):
                yield partial(reset, adapter, config.init_lora_weights)


def _check_adapters(model: nn.Module, names: Collection[str]) -> None:
    configs = getattr(model, "peft_config", {}).values()
    is_plain = all(getattr(x, "init_lora_weights", None) in LORA_INITIALISATIONS for x in configs)
    for name in (x for x in names if is_adapter(model, x)):
        if not is_plain or "magnitude" in name:
            raise Error(f"'{name}' is on the meta device, where only plain LoRA can be initialised")


@dataclass
class _Scratch:
    """Lends a tensor other values, from its first use until the initialiser returns."""

    name: str
    values: Callable[[str, Tensor], Tensor]
    used: list[tuple["_Scratch", Tensor, Tensor]]

    def turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def on_use(self, tensor: Tensor, new_values: object) -> None:
        self.used.append((self, tensor, tensor.data))
        tensor.data = self.values(self.name, tensor)


def initialise(
    model: nn.Module,
    names: Collection[str],
    put: Callable[[str, Tensor], None],
    get: Callable[[str], Tensor],
) -> None:
    """Each of the `names` is `put`, perhaps several times. No other tensor changes."""
    _check_adapters(model, names)
    known: dict[str, bool] = {}  # whether all of its elements have been written

    def values(name: str, like: Tensor) -> Tensor:
        if name in known:
            return get(name).to(like.dtype)
        unknown = torch.nan if like.is_floating_point() else 0
        return torch.full(like.shape, unknown, dtype=like.dtype, device="cpu")

    def keep(name: str, tensor: Tensor) -> None:
        put(name, tensor)
        known[name] = not (tensor.numel() and tensor.is_floating_point() and tensor.max().isnan())

    tensors = tensors_of(model)
    own = {id(x): (name, x) for name, x in sorted(tensors.items(), key=lambda x: x[0] in names)}
    used: list[tuple[_Scratch, Tensor, Tensor]] = []
    try:
        for name, tensor in own.values():
            watching.watch(tensor, _Scratch(name, values, used))
        for initialiser in _initialisers(
            model, [k for k, x in tensors.items() if own[id(x)][0] in names]
        ):
            with torch.no_grad(), torch.device("cpu"):
                initialiser()
            while used:
                scratch, tensor, before = used.pop()
                new, tensor.data = tensor.data, before
                watching.watch(tensor, scratch)
                if scratch.name in names:
                    keep(scratch.name, new)
        for name, new in tensors_of(model).items():
            if name in names and new is not tensors[name] and not isinstance(new, nn.Parameter):
                keep(name, new)
    finally:
        for _, tensor, before in used:
            tensor.data = before
        for _, tensor in own.values():
            watching.forget(tensor)
        for name, tensor in tensors.items():
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            (module._parameters if isinstance(tensor, nn.Parameter) else module._buffers)[
                attribute
            ] = tensor
    for name in (x for x in names if not known.get(x)):
        raise Error(
            f"'{name}' is on the meta device, and neither weights= nor a reset_parameters() or "
            "_init_weights() of the model gives it values"
        )
