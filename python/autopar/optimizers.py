"""A PyTorch optimizer as the description of a compiled one.

Its groups are read again before every step, so whatever a scheduler writes there takes effect.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import Error
from .importer import identity_of
from .importer.program import Kind, Program, Source

GROUP_TABLE = "optimizer.groups"
KINDS = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw", torch.optim.SGD: "sgd"}
STATES = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}
REFUSED_OPTIONS = ("amsgrad", "maximize", "dampening", "differentiable")


@dataclass(frozen=True)
class _Row:
    """The parameters that are updated alike."""

    group: int
    earlier_steps: int  # that PyTorch took, which Adam's bias correction counts


class Optimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, program: Program) -> None:
        """Marks the parameters that it trains, and freezes the others."""
        if type(optimizer) not in KINDS:
            raise Error(
                f"{type(optimizer).__module__}.{type(optimizer).__name__} is not supported: "
                "the optimizer must be torch.optim's AdamW, Adam or SGD"
            )
        self._optimizer = optimizer
        self._kind = KINDS[type(optimizer)]
        self._has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
        self._members = self._list_members()
        self._states: dict[Source, Mapping[str, Any]] = {}
        self._rows: list[_Row] = []
        self._assign_rows(program)
        self.table()

    def _list_members(self) -> list[list[tuple[int, bool]]]:
        groups = self._optimizer.param_groups
        return [[(id(x), x.requires_grad) for x in group["params"]] for group in groups]

    def _assign_rows(self, program: Program) -> None:
        sources = {identity_of(x.tensor): x for x in program.of_kind(Kind.PARAMETER)}
        for index, group in enumerate(self._optimizer.param_groups):
            for parameter in group["params"]:
                source = sources.get(identity_of(parameter))
                if source is None:
                    raise Error(
                        f"the optimizer has a tensor of shape {list(parameter.shape)} that is no "
                        "parameter of the model. Was it made for another copy of the model?"
                    )
                if not source.is_trained or source in self._states:
                    continue
                state = self._states[source] = self._optimizer.state.get(parameter, {})
                row = _Row(index, int(state.get("step", 0)))
                if row not in self._rows:
                    self._rows.append(row)
                source.group = self._rows.index(row)
        for source in sources.values():
            source.is_trained = source in self._states
        if not self._states:
            raise Error("there is nothing to train: all of the optimizer's parameters are frozen")

    def settings(self) -> list[tuple[str, str]]:
        """The table decides the numbers. A momentum here only asks for its buffers."""
        momenta = [float(group.get("momentum", 0)) for group in self._optimizer.param_groups]
        momentum = [("momentum", repr(max(momenta)))] if self._has_momentum else []
        return [("optimizer", self._kind), *momentum]

    def earlier_states(self) -> Iterator[tuple[str, Tensor]]:
        """What PyTorch's steps have left, by the names that the plan gives it."""
        for source, state in self._states.items():
            for key in STATES[self._kind]:
                if state.get(key) is not None:
                    for name, part in source.split(state[key]).items():
                        yield f"{name}.{key}", part

    def earlier_steps(self) -> dict[str, int]:
        """By parameter."""
        return {x.name: self._rows[x.group or 0].earlier_steps for x in self._states}

    def set_earlier_steps(self, steps: Mapping[str, int]) -> None:
        for index, row in enumerate(self._rows):
            counts = {steps.get(x.name, 0) for x in self._states if x.group == index}
            if len(counts) > 1:
                raise Error(
                    f"the parameters of group {row.group} had taken unequal steps in PyTorch when "
                    "the checkpoint's trainer was made; give this one that optimizer's state too"
                )
            self._rows[index] = _Row(row.group, counts.pop())

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def table(self) -> Tensor:
        """The hyperparameters as they are now, in the columns that docs/ops.md lists."""
        if self._list_members() != self._members:
            raise Error(
                "the optimizer's parameters, or their requires_grad, changed after parallelize(). "
                "Load trainer.state_dict() into the model, and parallelize it again"
            )
        return torch.tensor(
            [self._columns(row) for row in self._rows], device="cpu", dtype=torch.float32
        )

    def _columns(self, row: _Row) -> list[float]:
        group = self._optimizer.param_groups[row.group]
        for option in REFUSED_OPTIONS:
            if group.get(option):
                raise Error(f"the optimizer's {option}={group[option]} is not supported")
        if group.get("momentum") and not self._has_momentum:
            raise Error("the momentum was 0 when the step was compiled, so it must stay 0")
        is_decoupled = type(self._optimizer) is torch.optim.AdamW or group.get(
            "decoupled_weight_decay"
        )
        decays = (group["weight_decay"], 0) if is_decoupled else (0, group["weight_decay"])
        momentum = group.get("momentum", 0), group.get("nesterov", False)
        rests = [1 - float(beta) for beta in group.get("betas", (0, 0))]
        columns = [*map(float, (group["lr"], *decays, *momentum, *rests, group.get("eps", 0)))]
        if not all(0 <= number < math.inf for number in columns) or not all(
            0 < x <= 1 for x in rests
        ):
            settings = {key: value for key, value in group.items() if key != "params"}
            raise Error(
                f"group {row.group} of the optimizer has a setting out of range: {settings}"
            )
        return [*columns, row.earlier_steps]

    def count_step(self) -> None:
        """Or a scheduler would warn that it runs before the optimizer."""
        self._optimizer._opt_called = True
