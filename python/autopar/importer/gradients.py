"""Gives a gradient to just those parameters that PyTorch gives one."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import Error
from ..watching import inner
from .graph import Value, cast, filled, reduce_all, select
from .program import Program, Source
from .watcher import backward_functions, has_hooks


def is_hooked(x: Tensor) -> bool:
    if x._backward_hooks or x._post_accumulate_grad_hooks:
        return True
    if not x.requires_grad or x.is_inference():
        return False
    with torch.inference_mode(False):
        return has_hooks(torch.autograd.graph.get_gradient_edge(inner(x)).node)


def differentiated(loss: Value) -> set[Value]:
    """The values that the loss has a gradient for."""
    reached, pending = set(), [loss]
    while pending:
        value = pending.pop()
        if value.is_float and value not in reached:
            reached.add(value)
            pending += () if value.op == "stop_gradient" else value.operands
    return reached


def with_zero_gradients(loss: Value, parameters: Iterable[Source]) -> Value:
    """PyTorch gives zeros to a parameter whose use is overwritten or empty, so it still decays."""
    reached = differentiated(loss)
    for weight in (x.parts[x.name] for x in parameters if x.is_trained and x.tensor.numel()):
        if weight not in reached:
            nothing = select(filled((), False, torch.bool), weight, 0)
            loss = loss + cast(reduce_all("sum", nothing), loss.dtype)
    return loss


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def check_outside_tensors(outside: Iterable[Tensor], program: Program) -> None:
    """They become constants, so none may follow a tensor that training changes."""
    changing = [x for x in program.sources if x.is_trained or x.next is not None]
    by_memory = {_memory_of(x.tensor): x.name for x in changing}
    for tensor in outside:
        leaves = [x.variable for x in backward_functions(tensor) if hasattr(x, "variable")]
        for memory in map(_memory_of, [tensor, *leaves]):
            if name := by_memory.get(memory):
                raise Error(
                    f"the model reads a tensor of shape {list(tensor.shape)} that was made from "
                    f"'{name}' before the step, and would not follow it; make it in forward"
                )
