"""Notices the next use of a tensor, at no cost until then.

A watched tensor has a subclass of its own class, which PyTorch asks before every op. The first op
that needs its values calls the watcher, and gives the tensor its class back.

Constructors such as `torch.tensor` ask no subclass. So the C++ tensor is set aside too, for a proxy
that takes no memory, and whose ops the dispatcher sends to Python.
"""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

WATCHER, INNER = "_autopar_watcher", "_autopar_inner"
# These say nothing of the values, so zero_grad() or a count of parameters fetches nothing.
WITHOUT_VALUES = frozenset(
    "shape dtype device layout ndim itemsize nbytes size dim numel nelement element_size __len__ "
    "is_cpu is_cuda is_meta is_sparse is_floating_point is_complex is_leaf grad grad_fn "
    "requires_grad requires_grad_".split()
)
_borrowed = threading.local()


class Watcher(Protocol):
    def turn(self) -> AbstractContextManager[object]:
        """Held until the tensor has its class back."""

    def on_use(self, tensor: Tensor, new_values: Callable[[], object] | None) -> None:
        """The tensor is `opened`. `new_values` overwrites all of it, so that the old values are
        not needed."""


def unwatched() -> AbstractContextManager[None]:
    """Inside, the shapes and flags of watched tensors are quicker to read."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


@contextmanager
def plain() -> Iterator[None]:
    """Also leaves any trace or device context of the caller's, and autograd."""
    has_modes = torch._C._len_torch_dispatch_stack() or is_in_torch_dispatch_mode()
    with torch._C.DisableTorchFunction(), _disable_current_modes() if has_modes else nullcontext():
        with torch.inference_mode(False), torch.no_grad(), _outside_torchscript():
            yield


@contextmanager
def _outside_torchscript() -> Iterator[None]:
    trace = torch._C._get_tracing_state()
    if trace is None or torch._C._dispatch_tls_is_dispatch_key_excluded("Tracer"):
        yield
        return
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)


def inner(tensor: Tensor) -> Tensor:
    """With the memory and the gradient of a watched tensor. Its values may be out of date."""
    return vars(tensor).get(INNER, tensor)


def is_weakly_held(tensor: Tensor) -> bool:
    """By C++, as by autocast's cache or `torch.jit.trace`. PyTorch then refuses to swap it."""
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return True
    return False


def _set_aside(tensor: Tensor) -> None:
    if is_weakly_held(tensor):
        return
    _watch_assignments()
    with plain(), torch.enable_grad():
        proxy = _AsProxy.apply(tensor)
    torch._C._swap_tensor_impl(tensor, proxy)
    proxy.__class__ = Tensor
    vars(tensor)[INNER] = proxy


def _put_back(tensor: Tensor) -> Tensor | None:
    """Gives the proxy, with which C++ may go on."""
    if INNER not in vars(tensor) or is_weakly_held(tensor):
        return None
    proxy = vars(tensor).pop(INNER)
    torch._C._swap_tensor_impl(tensor, proxy)
    proxy.__class__, vars(proxy)[INNER] = _Proxy, tensor
    return proxy


def _lend_memory(proxy: Tensor, tensor: Tensor) -> None:
    with plain(), torch._C._DisableTorchDispatch():
        proxy.data = tensor.data


def _fill_proxy(tensor: Tensor) -> None:
    """A use that leaves the proxy in place, since C++ knows the tensor by it."""
    watcher = vars(tensor)[WATCHER]
    with watcher.turn(), plain():
        watcher.on_use(inner(tensor), None)
        _lend_memory(tensor, inner(tensor))


@contextmanager
def opened(tensor: Tensor) -> Iterator[None]:
    """As `plain`, and the tensor can be changed without a call of its watcher."""
    proxy = _put_back(tensor)
    try:
        with plain():
            yield
    finally:
        if proxy is not None and proxy._use_count() > 1:  # as in a scripted module
            _lend_memory(proxy, tensor)
        if proxy is not None and WATCHER in vars(tensor):
            _set_aside(tensor)


def watch(tensor: Tensor, watcher: Watcher) -> None:
    release(tensor)
    _set_aside(tensor)
    vars(tensor)[WATCHER] = watcher
    kind: type = type(tensor)
    tensor.__class__ = _watched_class(kind)


def release(tensor: Tensor, new_values: Callable[[], object] | None = None) -> None:
    """Counts as a use. If the watcher raises, the tensor stays watched."""
    if (watcher := vars(tensor).get(WATCHER)) is None:
        return
    with watcher.turn():
        if INNER in vars(tensor) and is_weakly_held(tensor):
            _fill_proxy(tensor)
        elif WATCHER in vars(tensor):
            with opened(tensor):
                vars(tensor)[WATCHER].on_use(tensor, new_values)
                forget(tensor)


def forget(tensor: Tensor) -> None:
    """Makes it plain again, whatever values it has."""
    if vars(tensor).pop(WATCHER, None) is not None:
        _put_back(tensor)
        tensor.__class__ = type(tensor).__base__


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Takes no memory until its values are fetched."""
    with plain():
        unknown = torch.nan if dtype.is_floating_point else 0
        return torch.full((), unknown, dtype=dtype, device=device).expand(tuple(shape)).data


def is_placeholder(tensor: Tensor) -> bool:
    """It takes no memory, and stands for values that the ranks have."""
    return tensor.numel() > 1 and not any(tensor.stride())


@contextmanager
def paused(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For work that needs no values. Inside they are plain, dense, and may be out of date."""

    def resume(tensor: Tensor, watcher: Watcher, data: Tensor | None) -> None:
        if data is not None:
            tensor.data = data
        watch(tensor, watcher)

    with ExitStack() as stack:
        for tensor in tensors:
            if (watcher := vars(tensor).get(WATCHER)) is not None:
                forget(tensor)
                data = tensor.data if is_placeholder(tensor) else None
                stack.callback(resume, tensor, watcher, data)
                if data is not None:  # pages that are never touched take no memory
                    tensor.data = torch.empty(data.shape, dtype=data.dtype, device=data.device)
        yield


def _tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for x in arguments:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, list | tuple):
            yield from _tensors_in(x)
        elif isinstance(x, Mapping):
            yield from _tensors_in(x.values())
        elif isinstance(x, slice):
            yield from _tensors_in((x.start, x.stop, x.step))


def release_all(arguments: Iterable[Any]) -> None:
    for x in _tensors_in(arguments):
        release(x)


def _torch_function(
    kind: type,
    function: Callable[..., Any],
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    name, kwargs = getattr(function, "__name__", ""), kwargs or {}
    is_write = name in ("__set__", "requires_grad_")
    if name in ("__get__", "__set__"):
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    if name in WITHOUT_VALUES and args:
        release_all(args[1:])
        if is_write and name != "grad":
            with opened(args[0]):
                return function(*args, **kwargs)
        with unwatched():
            return function(inner(args[0]), *args[1:], **kwargs)
    if name == "copy_" and len(args) == 2 and not torch.is_grad_enabled():
        # As in load_state_dict(), which must work also where the trained values cannot be had.
        release_all(args[1:])
        release(args[0], lambda: args[0].data.copy_(args[1]))
    release_all((args, kwargs))
    is_still_watched = any(WATCHER in vars(x) for x in _tensors_in((args, kwargs)))
    with unwatched() if is_still_watched else nullcontext():
        return function(*args, **kwargs)


def _release_under_cpp(arguments: Iterable[Any]) -> list[tuple[Tensor, Tensor]]:
    """Gives the watched ones, each with its proxy. The caller has only borrowed that."""
    pairs = [
        (x, inner(x)) for x in _tensors_in(arguments) if INNER in vars(x) and WATCHER in vars(x)
    ]
    vars(_borrowed).setdefault("proxies", []).extend(proxy for _, proxy in pairs)
    release_all(x for x, _ in pairs)
    return pairs


def drop_proxies() -> None:
    """Of this thread's finished ops. Until then they count as users of their tensors."""
    vars(_borrowed).clear()


def _torch_dispatch(
    kind: type, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    if op is torch.ops.prim.layout.default:
        if WATCHER in vars(args[0]):
            _fill_proxy(args[0])
        return torch.strided
    _release_under_cpp((args, kwargs))
    args, kwargs = pytree.tree_map_only(Tensor, inner, (args, kwargs or {}))
    return op(*args, **kwargs)


class _Proxy(Tensor):  # type: ignore[misc]
    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__: Any = classmethod(_torch_dispatch)


class _AsProxy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        data = placeholder(x.shape, x.dtype, x.device)
        # torch.jit.save reads the memory without an op, but first asks for the layout.
        proxy = Tensor._make_subclass(_Proxy, data, dispatch_layout=True)
        torch._C._set_throw_on_mutable_data_ptr(proxy)
        return proxy

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


@functools.cache
def _watch_assignments() -> torch.library.Library:
    """`x.data = tensor` calls only this op, which ends before the dispatcher would ask a proxy.
    The kernel is for a key that no plain tensor has."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(*tensors: Tensor) -> Any:
        for tensor, proxy in _release_under_cpp(tensors):
            if proxy is not inner(tensor):
                _lend_memory(proxy, tensor)
        return op.decompose(*tensors)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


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
        "__torch_dispatch__": classmethod(torch.compiler.disable(_torch_dispatch)),
        "__deepcopy__": _deep_copy,
        "__copy__": _shallow_copy,
        "__reduce_ex__": _reduce,
        "as_subclass": _as_subclass,
        "detach": _detach,
    }
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (kind,), members)
