"""Runs an optimizer's step on a copy of it, so a failed or skipped step changes nothing."""

import copy
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import watching
from ..errors import Error
from ..importer.places import model_line
from .recorder import Recorder, StateOfOne, Untraceable
from .tape import State

# They choose among PyTorch's kernels for one arithmetic.
KERNEL_OPTIONS = {"foreach": False, "fused": False, "capturable": False}
OWN = ("state", "param_groups", "defaults", "step")
HOOK_CALLER = Optimizer.profile_hook_step(print).__code__


def is_pytorchs(optimizer: Optimizer) -> bool:
    """Those treat all parameters of a group alike, so one can stand for the rest."""
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_own_step(optimizer: Optimizer) -> bool:
    """A scheduler wraps the method, only to see that it is called."""
    step = vars(optimizer).get("step")
    if step is None:
        return True
    is_schedulers = getattr(step, "_wrapped_by_lr_sched", False)
    return is_schedulers and getattr(step, "__wrapped__", None) is type(optimizer).step


def _check(optimizer: Optimizer) -> None:
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if (
        hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or not _is_own_step(optimizer)
    ):
        raise Error(
            "the optimizer's step() has a hook or has been replaced, and a compiled step cannot "
            "call it. Do its work before or after trainer.step(): edits of the weights reach the "
            "next step"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Error("the optimizer's differentiable=True is not supported")
    for name, x in vars(optimizer).items():
        if isinstance(x, Optimizer):
            raise Error(
                f"{type(optimizer).__name__} wraps another optimizer, its '{name}'. Give that one"
            )


def _step_of(kind: type[Optimizer]) -> Any:
    """Without the wrapper that profiles it and calls its hooks, of which it has none."""
    step: Any = kind.step
    return step.__wrapped__ if getattr(step, "__code__", None) is HOOK_CALLER else step


def _starts_from_zeros(optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor) -> bool:
    """SGD's first step copies the gradient. Zeros give the same, and spare that step a plan."""
    is_plain = type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]
    return bool(is_plain) and optimizer.state.get(parameter, {}).get("momentum_buffer") is None


def _copied(x: Any) -> Any:
    """As deep as a step is likely to write."""
    if type(x) in (dict, defaultdict, list):
        new = copy.copy(x)
        for key in new if isinstance(new, dict) else range(len(new)):
            new[key] = _copied(new[key])
        return new
    return x.clone() if type(x) is Tensor and x.numel() == 1 else x


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return list(map(id, old)) == list(map(id, new)) and _is_same(
            [*old.values()], [*new.values()]
        )
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, Tensor | int | float | str) and bool(old == new)


def _leaves(x: Any) -> list[Any]:
    items = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else None
    return [x] if items is None else [leaf for each in items for leaf in _leaves(each)]


class Rehearsal:
    """`chosen` has the parameters of each group that get a gradient."""

    def __init__(
        self,
        optimizer: Optimizer,
        chosen: Sequence[Sequence[Tensor]],
        on_ranks: Callable[[Tensor], Mapping[str, State]],
    ) -> None:
        _check(optimizer)
        self._optimizer, self._recorder = optimizer, Recorder()
        parameters = [x for group in chosen for x in group]
        with watching.plain():
            twin = self._copy(chosen, on_ranks)
        try:
            with ExitStack() as stack:
                stack.enter_context(watching.unwatched())
                module = sys.modules.get(type(optimizer).step.__module__)
                stack.enter_context(
                    self._recorder.choosing_among_tensors(vars(module) if module else {})
                )
                stack.enter_context(self._recorder)
                _step_of(type(twin))(twin)
            self.updates = self._recorder.updates(twin.state, parameters)
            self.changes = self._find_changes(twin)
        except Error:
            raise
        except Exception as error:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            folder = os.path.dirname(__file__)
            file, line = model_line(
                x for x in frames if not x[0].f_code.co_filename.startswith(folder)
            )
            cause = str(error) if isinstance(error, Untraceable) else f"fails: {error}"
            raise Error(
                f"{f'{file}:{line}: ' if file else ''}{type(optimizer).__name__} cannot be traced: "
                f"its step {cause}"
            ) from error

    def _copy(
        self, chosen: Sequence[Sequence[Tensor]], on_ranks: Callable[[Tensor], Mapping[str, State]]
    ) -> Optimizer:
        optimizer, recorder = self._optimizer, self._recorder
        twin = object.__new__(type(optimizer))
        vars(twin).update({k: _copied(x) for k, x in vars(optimizer).items() if k not in OWN})
        twin.defaults, twin.param_groups = optimizer.defaults, []
        twin.state = defaultdict(lambda: StateOfOne(recorder))
        for group, own in zip(optimizer.param_groups, chosen, strict=True):
            members = own if is_pytorchs(optimizer) else group["params"]
            settings = {
                k: KERNEL_OPTIONS.get(k, _copied(x)) for k, x in group.items() if k != "params"
            }
            twin.param_groups.append(settings | {"params": list(members)})
            updated = set(map(id, own))
            for x in members:
                recorder.add_parameter(x, id(x) in updated)
                if _starts_from_zeros(optimizer, group, x):
                    zeros = {"momentum_buffer": State("momentum_buffer", None, torch.float32)}
                    twin.state[x] = recorder.state_of(x, dict.fromkeys(zeros, x), zeros)
                elif x in optimizer.state:
                    twin.state[x] = recorder.state_of(x, optimizer.state[x], on_ranks(x))
        twin.state.update(
            {k: _copied(x) for k, x in optimizer.state.items() if not isinstance(k, Tensor)}
        )
        return twin

    def _find_changes(self, twin: Optimizer) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Beside each parameter's state: to the optimizer's attributes and to its groups."""
        optimizer = self._optimizer
        if is_pytorchs(optimizer):
            return []
        shared = {k: x for k, x in twin.state.items() if not isinstance(k, Tensor)}
        pairs = [(vars(optimizer), vars(twin)), (optimizer.state, shared)]
        pairs += zip(optimizer.param_groups, twin.param_groups, strict=True)
        changes = []
        for old, new in pairs:
            for key, x in new.items():
                if key in (*OWN, "params", *KERNEL_OPTIONS) or (key in old and old[key] is x):
                    continue
                kept = set(map(id, _leaves(old.get(key))))
                if any(self._recorder.is_stand_in(y) and id(y) not in kept for y in _leaves(x)):
                    raise Untraceable(f"keeps a tensor in '{key}', outside a parameter's state")
                if key not in old or not _is_same(old[key], x):
                    changes.append((old, key, x))
        return changes
