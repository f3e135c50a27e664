"""A PyTorch optimizer as the description of a compiled one.

Its groups are read again before every step, so whatever a scheduler writes there takes effect. Its
`state` has the tensors that PyTorch's own steps would leave there, and the mirror fills them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from . import native, watching
from .errors import Error
from .importer import identity_of
from .importer.program import Source
from .mirror import Bound, Slot, placeholder
from .snapshot import Identities

GROUP_TABLE, SKIPPED_STEPS = "optimizer.groups", "optimizer.skipped_steps"
KINDS = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw", torch.optim.SGD: "sgd"}
REFUSED_OPTIONS = ("amsgrad", "maximize", "dampening", "differentiable")
NUM_COLUMNS = 9


@dataclass
class Counts:
    """Adam's bias correction counts each parameter's own updates."""

    updates: int = 0  # the session's steps that were not skipped
    earlier: dict[str, int] = field(default_factory=dict)  # what each parameter adds to that

    def of(self, name: str) -> int:
        return self.updates + self.earlier.get(name, 0)


def _is_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """A scheduler wraps the method, only to see that it is called."""
    step = vars(optimizer).get("step")
    if step is None:
        return True
    is_schedulers = getattr(step, "_wrapped_by_lr_sched", False)
    return is_schedulers and getattr(step, "__wrapped__", None) is type(optimizer).step


class Optimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in KINDS:
            raise Error(
                f"{type(optimizer).__module__}.{type(optimizer).__name__} is not supported: "
                "the optimizer must be torch.optim's AdamW, Adam or SGD"
            )
        self.torch, self.kind = optimizer, KINDS[type(optimizer)]
        self.has_momentum = False  # whether the ranks keep buffers for it
        self.needs_momentum: bool | None = None  # decides that instead, during a load
        self.counts = Counts()
        self.trained: dict[str, int] = {}  # each name of a parameter, with its group
        self.members: list[list[str]] = []  # of each group, frozen ones too
        self._parameters: dict[str, Tensor] = {}
        self._counters: list[Tensor] = []
        self._updated: Mapping[str, Slot] = {}
        self._lacking: list[str] = []  # updated parameters that have no state yet
        self._identities = Identities([])

    def _remember(self) -> None:
        state, groups = self.torch.state, self.torch.param_groups
        collections = [state, *state.values(), groups, *(x["params"] for x in groups)]
        probes = [partial(getattr, self.torch, name) for name in ("state", "param_groups")]
        probes += [partial(group.get, "params") for group in groups]
        self._identities = Identities(collections, probes)

    def _wants_momentum(self) -> bool:
        return self.kind == "sgd" and any(x.get("momentum") for x in self.torch.param_groups)

    def is_untouched(self) -> bool:
        """Apart from its groups' numbers and its tensors' values."""
        return self._identities.hold() and (self.has_momentum or not self._wants_momentum())

    def read(self, model: nn.Module) -> None:
        """Takes in its parameters and their counts."""
        watching.release_all(self._counters)
        with watching.unwatched():
            self._read_members(model)
        states = {name: self.torch.state.get(x, {}) for name, x in self._parameters.items()}
        self.counts.earlier = {
            name: int(state.get("step", 0)) - self.counts.updates if self.kind == "adamw" else 0
            for name, state in states.items()
        }
        has_buffers = any(x.get("momentum_buffer") is not None for x in states.values())
        self.has_momentum |= has_buffers or self._wants_momentum()
        if self.needs_momentum is not None:
            self.has_momentum = self.needs_momentum

    def _read_members(self, model: nn.Module) -> None:
        names: dict[Any, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(identity_of(parameter), []).append(name)
        parameters: dict[str, Tensor] = {}
        self.trained, self.members = {}, [[] for _ in self.torch.param_groups]
        for index, group in enumerate(self.torch.param_groups):
            for parameter in group["params"]:
                own = names.get(identity_of(parameter))
                if own is None:
                    raise Error(
                        f"the optimizer has a tensor of shape {list(parameter.shape)} that is no "
                        "parameter of the model. Was it made for another copy of the model?"
                    )
                if parameters.get(own[0]) is parameter:
                    raise Error(f"the optimizer lists '{own[0]}' twice")
                if parameters.setdefault(own[0], parameter) is parameter:
                    self.members[index].append(own[0])
                    self.trained |= dict.fromkeys(own if parameter.requires_grad else (), index)
        self._parameters = parameters

    def _row_of(self, name: str) -> tuple[int, int]:
        return self.trained[name], self.counts.earlier.get(name, 0)

    def assign_rows(self, parameters: Iterable[Source]) -> None:
        """Parameters that are updated alike share a row of the table."""
        rows: dict[tuple[int, int], int] = {}
        for source in (x for x in parameters if x.is_trained):
            source.group = rows.setdefault(self._row_of(source.name), len(rows))
        if not rows:
            raise Error("there is nothing to train: all of the optimizer's parameters are frozen")
        self.columns()

    def fits(self, rows: list[list[str]]) -> bool:
        return all(len(set(map(self._row_of, row))) <= 1 for row in rows)

    def settings(self) -> list[tuple[str, str]]:
        """The table decides the numbers. A momentum here only asks for its buffers."""
        momenta = [float(group.get("momentum", 0)) for group in self.torch.param_groups]
        momentum = [("momentum", repr(max(momenta) or 0.9))] if self.has_momentum else []
        return [("optimizer", self.kind), *momentum]

    def _slots(self, name: str) -> dict[str, Slot]:
        """Of a parameter's state, by PyTorch's keys."""
        slots, stored = {}, self._updated[name]
        keys = ["momentum_buffer"] if self.has_momentum else []
        if self.kind == "adamw":
            slots["step"] = Slot(changes=True, count=partial(self.counts.of, name))
            keys = ["exp_avg", "exp_avg_sq"]
        for key in keys:
            parts = tuple((f"{part}.{key}", size) for part, size in stored.parts)
            slots[key] = replace(stored, role=native.STATE, parts=parts, is_models=False)
        return slots

    def bindings(self, updated: Mapping[str, Slot]) -> dict[str, Bound]:
        """The state that these parameters have."""
        self._updated, self._lacking, self._counters, bound = updated, [], [], {}
        for name in filter(self._parameters.__contains__, updated):
            parameter = self._parameters[name]
            state, slots = self.torch.state.get(parameter, {}), self._slots(name)
            if isinstance(state.get("step"), int | float):
                state["step"] = torch.tensor(float(state["step"]), device="cpu")
            for key in (key for key in slots if state.get(key) is not None):
                if key == "step":
                    self._counters.append(state[key])
                elif state[key].shape != parameter.shape:
                    raise Error(
                        f"the optimizer's {key} of '{name}' has the shape "
                        f"{list(state[key].shape)}, not {list(parameter.shape)}"
                    )
                bound[f"{name}.{key}"] = Bound(state[key], slots[key])
            if any(state.get(key) is None for key in slots):
                self._lacking.append(name)
        self._remember()
        return bound

    def _idle(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._parameters.items() if name not in self._updated}

    def idle_states(self) -> dict[str, Tensor]:
        """Those of parameters that were updated once, and may be again. The ranks lack them."""
        return {
            f"{name}.{key}": torch.as_tensor(value)
            for name, parameter in self._idle().items()
            for key, value in self.torch.state.get(parameter, {}).items()
            if isinstance(value, Tensor | int | float)
        }

    def set_idle_states(self, states: Mapping[str, Tensor]) -> None:
        idle = self._idle()
        for parameter in idle.values():
            self.torch.state.pop(parameter, None)
        for path, value in states.items():
            name, _, key = path.rpartition(".")
            if (parameter := idle.get(name)) is not None:
                self.torch.state[parameter][key] = (
                    value if key == "step" else value.to(parameter.device)
                )

    def new_states(self, is_load: bool = False) -> Iterator[tuple[str, Tensor, Slot]]:
        """Makes the tensors that PyTorch makes in a parameter's first update."""
        lacking, groups = [], self.torch.param_groups
        for name in self._lacking:
            if self.kind == "sgd" and not is_load and not groups[self.trained[name]]["momentum"]:
                lacking.append(name)
                continue
            parameter = self._parameters[name]
            state = self.torch.state[parameter]
            for key, slot in self._slots(name).items():
                if state.get(key) is None:
                    state[key] = self._new_counter(name) if slot.count else placeholder(parameter)
                    yield f"{name}.{key}", state[key], slot
        if lacking != self._lacking:
            self._lacking = lacking
            self._remember()

    def _new_counter(self, name: str) -> Tensor:
        group = self.torch.param_groups[self.trained.get(name, 0)]
        is_beside = group.get("fused") or group.get("capturable")
        device = self._parameters[name].device if is_beside else "cpu"
        with watching.plain():
            self._counters.append(torch.zeros((), dtype=torch.float32, device=device))
        return self._counters[-1]

    @property
    def learning_rate(self) -> float:
        return float(self.torch.param_groups[0]["lr"])

    def table(self, leaders: list[str | None]) -> Tensor:
        """The hyperparameters as they are now, in the columns that docs/ops.md lists. `leaders`
        has a parameter of each row."""
        groups, unused = self.columns(), [0.0] * NUM_COLUMNS
        rows = (None if name is None else self._row_of(name) for name in leaders)
        table = [[*groups[row[0]], row[1]] if row else unused for row in rows]
        return torch.tensor(table, device="cpu", dtype=torch.float32)

    def columns(self) -> list[list[float]]:
        optimizer = self.torch
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        hooks = hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        if hooks or not _is_own_step(optimizer):
            raise Error(
                "the optimizer's step() has a hook or has been replaced, and a compiled step "
                "cannot call it. Do its work before or after trainer.step(): edits of the weights "
                "reach the next step"
            )
        return [self._columns(index, group) for index, group in enumerate(optimizer.param_groups)]

    def _columns(self, index: int, group: Mapping[str, Any]) -> list[float]:
        for option in REFUSED_OPTIONS:
            if group.get(option):
                raise Error(f"the optimizer's {option}={group[option]} is not supported")
        is_adam = self.kind == "adamw"
        is_decoupled = is_adam and group.get("decoupled_weight_decay")
        decays = (group["weight_decay"], 0) if is_decoupled else (0, group["weight_decay"])
        momentum = (0, 0) if is_adam else (group["momentum"], bool(group["nesterov"]))
        rests = [1 - float(beta) for beta in (group["betas"] if is_adam else (0, 0))]
        eps = group["eps"] if is_adam else 0
        columns = [*map(float, (group["lr"], *decays, *momentum, *rests, eps))]
        if not all(0 <= x < math.inf for x in columns) or not all(0 < x <= 1 for x in rests):
            settings = {key: value for key, value in group.items() if key != "params"}
            raise Error(f"group {index} of the optimizer has a setting out of range: {settings}")
        return columns

    def count_step(self, is_skipped: bool) -> None:
        self.counts.updates += not is_skipped
        self.torch._opt_called = True  # or a scheduler would warn that it runs first
