"""Notices the next use of a tensor, at no cost until then.

A watched tensor has a subclass of its own class, which PyTorch asks before every op. The first op
that needs its values calls the watcher, and gives the tensor its class back.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

WATCHER = "_autopar_watcher"
# These say nothing of the values, so zero_grad() or a count of parameters fetches nothing.
WITHOUT_VALUES = frozenset(
    "shape dtype device layout ndim itemsize nbytes size dim numel nelement element_size __len__ "
    "is_cpu is_cuda is_meta is_sparse is_floating_point is_complex is_leaf grad grad_fn "
    "requires_grad requires_grad_".split()
)


class Watcher(Protocol):
    def turn(self) -> AbstractContextManager[object]:
        """Held until the tensor has its class back."""

    def on_use(self, tensor: Tensor, new_values: Callable[[], object] | None) -> None:
        """`new_values` overwrites the whole tensor, so that the old ones are not needed."""


def unwatched() -> AbstractContextManager[None]:
    """Inside, ops on watched tensors call no watcher."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


@contextmanager
def plain() -> Iterator[None]:
    """Also leaves any trace or device context of the caller's, and autograd."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        with torch.inference_mode(False), torch.no_grad():
            yield


def watch(tensor: Tensor, watcher: Watcher) -> None:
    release(tensor)
    vars(tensor)[WATCHER] = watcher
    kind: type = type(tensor)
    tensor.__class__ = _watched_class(kind)


def release(tensor: Tensor, new_values: Callable[[], object] | None = None) -> None:
    """Counts as a use. If the watcher raises, the tensor stays watched."""
    if (watcher := vars(tensor).get(WATCHER)) is None:
        return
    with watcher.turn():
        if WATCHER in vars(tensor):
            vars(tensor)[WATCHER].on_use(tensor, new_values)
            forget(tensor)


def forget(tensor: Tensor) -> None:
    """Gives it its class back, whatever values it has."""
    if vars(tensor).pop(WATCHER, None) is not None:
        tensor.__class__ = type(tensor).__base__


def is_placeholder(tensor: Tensor) -> bool:
    """It takes no memory, and stands for values that the ranks have."""
    return tensor.numel() > 1 and not any(tensor.stride())


@contextmanager
def paused(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For work that needs no values. Inside they are plain, dense, and may be out of date."""

    def resume(tensor: Tensor, watcher: Watcher, kind: type, data: Tensor | None) -> None:
        if data is not None:
            tensor.data = data
        vars(tensor)[WATCHER], tensor.__class__ = watcher, kind

    with ExitStack() as stack:
        for tensor in tensors:
            if (watcher := vars(tensor).get(WATCHER)) is not None:
                kind = type(tensor)
                forget(tensor)
                data = tensor.data if is_placeholder(tensor) else None
                stack.callback(resume, tensor, watcher, kind, data)
                if data is not None:  # pages that are never touched take no memory
                    tensor.data = torch.empty(data.shape, dtype=data.dtype, device=data.device)
        yield


def release_all(arguments: Iterable[Any]) -> None:
    for x in arguments:
        if isinstance(x, Tensor):
            release(x)
        elif isinstance(x, list | tuple):
            release_all(x)
        elif isinstance(x, Mapping):
            release_all(x.values())
        elif isinstance(x, slice):
            release_all((x.start, x.stop, x.step))


def _torch_function(
    kind: type,
    function: Callable[..., Any],
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    name, kwargs = getattr(function, "__name__", ""), kwargs or {}
    if name in ("__get__", "__set__"):
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    if name in WITHOUT_VALUES:
        with unwatched():
            return function(*args, **kwargs)
    if name == "copy_" and len(args) == 2 and not torch.is_grad_enabled():
        # As in load_state_dict(), which must work also where the trained values cannot be had.
        release_all(args[1:])
        release(args[0], lambda: args[0].data.copy_(args[1]))
    release_all((args, kwargs))
    return function(*args, **kwargs)


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Any:
    release(tensor)
    return tensor.__deepcopy__(memo)


def _shallow_copy(tensor: Tensor) -> Any:
    release(tensor)
    return copy.copy(tensor)


def _reduce(tensor: Tensor, protocol: int) -> Any:
    release(tensor)
    return tensor.__reduce_ex__(protocol)


def _as_subclass(tensor: Tensor, kind: type) -> Any:
    release(tensor)
    return tensor.as_subclass(kind)


def _detach(tensor: Tensor) -> Any:
    """nn.Parameter() insists that a subclass's detached tensor has the same class."""
    if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
        release(tensor)
        return nn.Parameter(tensor) if type(tensor) is nn.Parameter else tensor.detach()
    return super(type(tensor), tensor).detach()


@functools.cache
def _watched_class(kind: type) -> Any:
    members = {
        # torch.compile would trace into the watcher.
        "__torch_function__": classmethod(torch.compiler.disable(_torch_function)),
        "__deepcopy__": _deep_copy,
        "__copy__": _shallow_copy,
        "__reduce_ex__": _reduce,
        "as_subclass": _as_subclass,
        "detach": _detach,
    }
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (kind,), members)
