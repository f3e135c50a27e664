"""Runs `torch.export` on a model's loss."""

import traceback
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import Error, UnsupportedOp
from .inputs import Inputs
from .ops import LOWERINGS
from .precision import note_types, seeing_regions
from .watcher import PLACE, Watcher, model_line

PREFIX = "model."  # of the names in the exported program


@dataclass
class Capture:
    program: torch.export.ExportedProgram
    checkpointed: list[str]  # the modules that run under torch.utils.checkpoint
    unsupported: list[UnsupportedOp]  # beside those in the graph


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


def _untraceable(error: Exception, cause: str) -> Error:
    file, line = model_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    place = f"{file}:{line}: " if file else ""
    return Error(f"{place}torch.export cannot trace the model: {cause}")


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

    def __init__(self, model: nn.Module, inputs: Inputs, watcher: Watcher) -> None:
        super().__init__()
        self.model = model
        self.keywords = inputs.keywords
        self.watcher = watcher

    def forward(self, *tensors: Tensor) -> Tensor:
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        try:
            with self.watcher:
                loss = _loss_of(self.model(**self.keywords(tensors)))
        except GuardOnDataDependentSymNode as error:
            # Left to the export, it would print the whole graph so far.
            raise _untraceable(error, "it branches on a tensor's values") from error
        self.watcher.find_own_gradients(loss)
        _write_assigned_buffers(self.model, buffers)
        return loss


def _place_regions(root: fx.GraphModule) -> None:
    """The ops under an autocast take the place of their region, which has none: use the first's."""
    for body in root.graph.find_nodes(op="get_attr"):
        inner = getattr(root, str(body.target), None)
        nodes = inner.graph.nodes if isinstance(inner, fx.GraphModule) else ()
        calls = [x.meta.get("custom", {}) for x in nodes if x.op == "call_function"]
        if places := [notes[PLACE] for notes in calls if PLACE in notes]:
            for region in body.users:
                region.meta["custom"] = region.meta.get("custom", {}) | {PLACE: places[0]}


def capture(model: nn.Module, inputs: Inputs) -> Capture:
    device = next((weight.device for weight in model.parameters()), "cpu")
    # One tensor under two names would become one placeholder.
    tensors = tuple(x.detach().to(device, copy=True) for x in inputs.tensors.values())
    decompositions = torch.export.default_decompositions()
    for op in LOWERINGS:
        decompositions.pop(op, None)
    watcher = Watcher()
    with ExitStack() as stack:
        for name, module in list(model.named_modules())[1:]:
            hook = partial(watcher.enter_module, name)
            stack.enter_context(module.register_forward_pre_hook(hook))
            stack.enter_context(module.register_forward_hook(watcher.leave_module))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeing_regions())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(fx_traceback.preserve_node_meta())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # of PyTorch to itself
        try:
            program = torch.export.export(_Loss(model, inputs, watcher), tensors, strict=False)
            _place_regions(program.graph_module)
            note_types(program.graph_module)
            program = program.run_decompositions(decompositions)
            return Capture(program, watcher.checkpointed, watcher.unsupported)
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            raise _untraceable(error, cause) from error
