"""Watches a model while it is traced, for what `torch.export` would lose in silence."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.utils import _pytree as pytree

from ..errors import Error, UnsupportedOp

PLACE = "autopar.place"  # the key of a node's file and line
IN_PLACE = re.compile(r"(?!requires_grad|detach).*[^_]_|__setitem__|__i(add|sub|mul|truediv|pow)__")
IS_MASK_CAUSAL = torch.nn.modules.transformer._detect_is_causal_mask.__code__
NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def model_line(places: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first outside PyTorch. The export's own traces only have `forward` methods."""
    lines = ((frame.f_code.co_filename, line) for frame, line in places)
    return next((line for line in lines if not line[0].startswith(NOT_THE_MODEL)), ("", 0))


def _calling_line() -> tuple[str, int]:
    return model_line(traceback.walk_stack(inspect.currentframe()))


def _refusal(cause: str) -> Error:
    file, line = _calling_line()
    return Error(f"{file}:{line}: {cause}")


def _backward_functions(loss: Tensor) -> Iterator[Any]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
            yield function


class Watcher(torch.overrides.TorchFunctionMode):
    """It notes where each op is called, and turns no_grad and `.data` into `detach`."""

    def __init__(self) -> None:
        super().__init__()
        self.checkpointed: list[str] = []  # the modules that run under torch.utils.checkpoint
        self.unsupported: list[UnsupportedOp] = []
        self._modules = [""]  # that are running
        self._applications: dict[type, tuple[str, str, int]] = {}  # of each autograd.Function
        self._detached: dict[int, Tensor] = {}  # each shares the memory of one with a gradient
        self._uniform: Tensor | None = None  # the last scalar from torch.rand

    def enter_module(self, name: str, *call: Any) -> None:
        self._modules.append(name)
        is_inside = any(x.f_code.co_filename == torch.utils.checkpoint.__file__ for x in _callers())
        if is_inside and not any(f"{name}.".startswith(f"{x}.") for x in self.checkpointed):
            self.checkpointed.append(name)

    def leave_module(self, *call: Any) -> None:
        self._modules.pop()

    def find_own_gradients(self, loss: Tensor) -> None:
        """The export keeps only an autograd.Function's forward, which has other gradients."""
        for function in _backward_functions(loss):
            kind = getattr(function, "_forward_cls", None)
            if kind is torch.utils.checkpoint.CheckpointFunction:
                raise Error("gradient checkpointing needs use_reentrant=False")
            # An op of torch.library stays in the graph, and is reported as itself.
            if kind and not kind.__name__.startswith("GeneratedBackwardFor"):
                code = kind.forward.__code__
                place = self._applications.get(kind, ("", code.co_filename, code.co_firstlineno))
                detail = "(an autograd.Function, whose backward torch.export drops)"
                self.unsupported.append(UnsupportedOp(kind.__name__, detail, *place))

    def _note_application(self) -> None:
        for frame in _callers():
            if frame.f_code is torch.autograd.Function.apply.__code__:
                place = self._modules[-1], *model_line(traceback.walk_stack(frame))
                self._applications.setdefault(frame.f_locals["cls"], place)

    def _check_write(self, name: str, target: Tensor) -> None:
        """PyTorch lets the gradient pass such a write unchanged, and the export would not."""
        is_detached = any(id(x) in self._detached for x in (target, target._base))
        if is_detached or (target.requires_grad and not torch.is_grad_enabled()):
            raise _refusal(
                f"{name} changes a tensor that has a gradient, under no_grad or detached"
            )

    def _detach(self, x: Tensor) -> Tensor:
        detached = x.detach()
        if x.requires_grad:
            self._detached[id(detached)] = detached
        return detached

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_data = getattr(function, "__self__", None) is Tensor.data
        if is_data and name == "__set__":
            raise _refusal("torch.export drops an assignment to .data")
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise _refusal(f"{name} is not supported: a step has no control flow")
        if function is Tensor.register_hook:
            raise _refusal("torch.export drops a gradient's hook")
        if function is torch._C._set_grad_enabled:
            # Unseen by the export, whose record of it would cost the ops inside their places.
            with torch._C.DisableTorchFunction():
                return function(*args)
        if (is_data or name == "detach") and args:
            return self._detach(args[0])
        # Some models ask `if torch.rand([]) < layerdrop`, even where the answer is always no.
        if name == "lt" and args[0] is self._uniform:
            if isinstance(args[1], int | float) and args[1] <= 0:
                return False
        # nn.Transformer asks if its mask is the causal one, for a hint. The import sees for itself.
        if name == "__bool__" and any(x.f_code is IS_MASK_CAUSAL for x in _callers()):
            return False
        is_in_place = IN_PLACE.fullmatch(name) or kwargs.get("inplace")
        if is_in_place and args and isinstance(args[0], Tensor):
            self._check_write(name, args[0])
        if not torch.is_grad_enabled() and name != "__get__":
            self._note_application()
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: self._detach(x) if x.requires_grad else x, (args, kwargs)
            )
        with fx_traceback.annotate({PLACE: _calling_line()}):
            result = function(*args, **kwargs)
        if function is torch.rand and not result.dim():
            self._uniform = result
        return result
