"""Gives a model on the meta device its values. Its buffers become real. Its parameters go straight
to the ranks, and the model fetches one only when something reads it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .. import native
from ..compiling import Held
from ..errors import Error
from ..mirror import Mirror
from ..peers import together
from ..watching import placeholder
from .files import Stored, check_fit, list_tensors, match, transformers_model
from .initialising import initialise, is_adapter

MAX_NAMED = 4


def _become(tensor: Tensor, new: Tensor) -> None:
    """It stays the same object, which an optimizer may hold. `new` gets its old contents."""
    new.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, new)


def _is_saved(model: nn.Module, name: str) -> bool:
    owner, _, own = name.rpartition(".")
    return own not in model.get_submodule(owner)._non_persistent_buffers_set


class Filling:
    def __init__(self, model: nn.Module, weights: str | os.PathLike[str] | None) -> None:
        self._model, self._weights = model, weights
        self._tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        self._found = {} if weights is None else match(model, list_tensors(weights))
        self._meta = {name for name, x in self._tensors.items() if x.is_meta}
        self._missing = [name for name in self._tensors if name in self._meta - self._found.keys()]
        if weights is not None:
            self._check_missing()

    def _head_of(self, name: str) -> str:
        """The start of the names of the part that it is in, such as a classifier or a pooler."""
        prefix, inner = transformers_model(self._model)
        prefix = prefix if name.startswith(prefix) else ""
        base = f"{prefix}{getattr(inner, 'base_model_prefix', '')}."
        is_pooler = name.startswith(f"{base}pooler.")
        start = base if is_pooler else prefix
        return f"{start}{name.removeprefix(start).partition('.')[0]}."

    def _check_missing(self) -> None:
        """Only a whole part may be new. A gap in one that the files have is a mistake."""
        model, (prefix, inner) = self._model, transformers_model(self._model)
        new = [x for x in self._missing if _is_saved(model, x) and not is_adapter(model, x)]
        is_base = inner is not None and inner.base_model is inner
        for name in new:
            head = self._head_of(name)
            is_old = any(x.startswith(head) for x in self._found) or not self._found
            if is_old or (is_base and name.startswith(prefix) and not head.endswith("pooler.")):
                raise Error(f"{self._weights} has no tensor for '{name}'")
        if new:
            more = f" and {len(new) - MAX_NAMED} more" if len(new) > MAX_NAMED else ""
            listed = ", ".join(new[:MAX_NAMED]) + more
            note = f"{self._weights} lacks {listed}, which the model initialises"
            warnings.warn(note, UserWarning, stacklevel=6)

    def _read(self, name: str) -> Tensor:
        values = self._found[name].read()
        check_fit(name, self._tensors[name], tuple(values.shape), self._weights)
        return values

    def _is_lazy(self, name: str) -> bool:
        return name in self._meta and isinstance(self._tensors[name], nn.Parameter)

    @contextmanager
    def off_meta(self, optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
        """If the work inside fails, the model is on the meta device again."""
        swapped = []

        def swap(tensor: Tensor, new: Tensor) -> None:
            _become(tensor, new)
            swapped.append((tensor, new))

        try:
            for name, x in self._tensors.items():
                if name in self._meta:
                    swap(x, placeholder(x.shape, x.dtype, "cpu"))
                if name in self._found and not self._is_lazy(name):
                    x.data = self._read(name).to(x.device, x.dtype)
            buffers: dict[str, Tensor] = {}
            if names := [x for x in self._missing if not self._is_lazy(x)]:
                initialise(self._model, names, buffers.__setitem__, buffers.__getitem__)
            for name, values in buffers.items():
                self._tensors[name].data = values
            for optimizer in optimizers:
                for tensor, start in _state_on_meta(optimizer):
                    swap(
                        tensor, torch.full((), start, dtype=tensor.dtype).expand(tensor.shape).data
                    )
            yield
        except BaseException:
            for tensor, old in swapped:
                _become(tensor, old)
            raise

    def feed(self, session: native.Session, mirror: Mirror, held: Mapping[str, Held]) -> None:
        lazy = [x for x in self._tensors if self._is_lazy(x)]
        for name in filter(self._found.__contains__, lazy):
            found, slot = self._found[name], held[name].slot
            if not isinstance(found, Stored):
                with together(session, "parallelize"):
                    values = self._read(name)
                slot.feed(session, values)
                del values
                continue
            start = [0] * len(found.shape)
            for part, size in slot.parts:
                session.feed_stored(slot.role, part, found.path, found.key, start)
                start = [x + size * (dim == slot.dim) for dim, x in enumerate(start)]
        if names := [x for x in self._missing if self._is_lazy(x)]:
            initialise(
                self._model,
                names,
                lambda name, values: held[name].slot.feed(session, values),
                lambda name: held[name].slot.fetch(session, "cpu"),
            )
        for name in lazy:
            mirror.add(name, self._tensors[name], held[name].slot, is_behind=True)


def _state_on_meta(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Tensor, float]]:
    """Adagrad makes its state at once."""
    for state in optimizer.state.values():
        for key, x in state.items() if isinstance(state, dict) else ():
            if isinstance(x, Tensor) and x.is_meta:
                if not isinstance(optimizer, torch.optim.Adagrad):
                    raise Error(
                        f"the optimizer's '{key}' is on the meta device, so it has no values"
                    )
                yield x, optimizer.defaults["initial_accumulator_value"] * (key == "sum")
