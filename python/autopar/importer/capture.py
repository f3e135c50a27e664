"""Runs `torch.export`, and keeps what it would lose in silence."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx import traceback as fx_traceback
from torch.utils import _pytree as pytree

from ..errors import Error
from .inputs import Inputs
from .ops import LOWERINGS

PREFIX = "model."  # of the names in the exported program
PLACE = "autopar.place"  # the key of a node's file and line
IN_PLACE = re.compile(r"(?!requires_grad|detach).*[^_]_|__setitem__|__i(add|sub|mul|truediv|pow)__")
NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


@dataclass
class Capture:
    program: torch.export.ExportedProgram
    checkpointed: list[str]  # the modules that run under torch.utils.checkpoint


def _loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list) and loss:
        loss = loss[0]
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    found = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
    raise Error(
        f"the model's output, or its .loss, must be one float, but it gave {found}. "
        "Does the example lack the labels?"
    )


def _backward_functions(loss: Tensor) -> Iterator[Any]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
            yield function


def _refuse_own_gradients(loss: Tensor) -> None:
    """The exported graph has only their forward pass, which would give other gradients."""
    names = {
        type(function).__name__.removesuffix("Backward")
        for function in _backward_functions(loss)
        if isinstance(function, torch.autograd.function.BackwardCFunction)
    }
    if "CheckpointFunction" in names:
        raise Error("gradient checkpointing needs use_reentrant=False")
    if names:
        raise Error(
            "torch.export drops backward hooks and the backward of an autograd.Function, and the "
            f"model uses {', '.join(sorted(names))}. Write the gradient with .detach() instead"
        )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _refusal(cause: str) -> Error:
    file, line = _calling_line()
    return Error(f"{file}:{line}: {cause}")


def _calling_line() -> tuple[str, int]:
    """The innermost one outside PyTorch. The export's own traces only have `forward` methods."""
    places = ((frame.f_code.co_filename, frame.f_lineno) for frame in _callers())
    return next(place for place in places if not place[0].startswith(NOT_THE_MODEL))


class _Watcher(torch.overrides.TorchFunctionMode):
    """Notes where each op is called.

    It also turns no_grad, inference_mode and `.data` into `detach`, which survives the export.
    """

    def __init__(self) -> None:
        super().__init__()
        self.detached: dict[
            int, Tensor
        ] = {}  # by id; each shares the memory of one with a gradient

    def check_write(self, name: str, target: Tensor) -> None:
        """PyTorch lets the gradient pass such a write unchanged, and the export would not."""
        is_detached = any(id(x) in self.detached for x in (target, target._base))
        if is_detached or (target.requires_grad and not torch.is_grad_enabled()):
            raise _refusal(
                f"{name} changes a tensor that has a gradient, under no_grad or detached"
            )

    def detach(self, x: Tensor) -> Tensor:
        detached = x.detach()
        if x.requires_grad:
            self.detached[id(detached)] = detached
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
        if function is Tensor.register_hook:
            raise _refusal("torch.export drops a gradient's hook")
        if is_data or name == "detach":
            return self.detach(args[0])
        if (
            args
            and isinstance(args[0], Tensor)
            and (IN_PLACE.fullmatch(name) or kwargs.get("inplace"))
        ):
            self.check_write(name, args[0])
        if not torch.is_grad_enabled() and name != "__get__":
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: self.detach(x) if x.requires_grad else x, (args, kwargs)
            )
        with fx_traceback.annotate({PLACE: _calling_line()}):
            return function(*args, **kwargs)


def _write_assigned_buffers(model: nn.Module, before: Mapping[str, Tensor]) -> None:
    """The export notices a buffer that is written in place, but not one that is assigned."""
    assigned = {}
    for name, new in model.named_buffers(remove_duplicate=False):
        if (old := before.get(name, new)) is not new:
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise Error(
                    f"the model's forward changes the shape or dtype of the buffer '{name}'"
                )
            assigned[name] = new.detach().clone()
    for name, new in assigned.items():
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._buffers[attribute] = before[name].copy_(new)


class _Loss(nn.Module):
    """Takes flat tensors and gives only the loss, since an output may hold a cache."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model = model
        self.keywords = inputs.keywords

    def forward(self, *tensors: Tensor) -> Tensor:
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        with _Watcher():
            loss = _loss_of(self.model(**self.keywords(tensors)))
        _refuse_own_gradients(loss)
        _write_assigned_buffers(self.model, buffers)
        return loss


def _note_checkpoint(names: list[str], name: str, *call: Any) -> None:
    is_inside = any(x.f_code.co_filename == torch.utils.checkpoint.__file__ for x in _callers())
    if is_inside and not any(f"{name}.".startswith(f"{outer}.") for outer in names):
        names.append(name)


def capture(model: nn.Module, inputs: Inputs) -> Capture:
    device = next((weight.device for weight in model.parameters()), "cpu")
    # One tensor under two names would become one placeholder.
    tensors = tuple(x.detach().to(device, copy=True) for x in inputs.tensors.values())
    decompositions = torch.export.default_decompositions()
    for op in LOWERINGS:
        decompositions.pop(op, None)
    checkpointed: list[str] = []
    with ExitStack() as stack:
        for name, module in list(model.named_modules())[1:]:
            hook = partial(_note_checkpoint, checkpointed, name)
            stack.enter_context(module.register_forward_pre_hook(hook))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(fx_traceback.preserve_node_meta())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # of PyTorch to itself
        try:
            program = torch.export.export(_Loss(model, inputs), tensors, strict=False)
            return Capture(program.run_decompositions(decompositions), checkpointed)
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            raise Error(f"torch.export cannot trace the model on this example: {cause}") from error
