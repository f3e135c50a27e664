"""From a model as it is now to a compiled step."""

import difflib
import glob
import hashlib
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import native, watching
from .errors import Error, LayoutWarning
from .importer import import_model
from .importer.fused_weights import part_fused_weights
from .importer.gradients import differentiated
from .importer.graph import in_order
from .importer.index_limits import find_index_limits
from .importer.precision import as_under_autocast
from .importer.program import Kind, Program, Source
from .importer.text import write_program
from .layouts import Layout, shard_rules
from .mirror import Bound, Slot
from .optimizers import Optimizer
from .snapshot import Snapshot, recording_reads

HYPERPARAMETERS = ("lr", "betas", "eps", "momentum", "weight_decay")
STATE_ROLES = (native.PARAM, native.BUFFER, native.STATE)
TRACING = threading.RLock()  # torch.export patches PyTorch for the whole process


def _settings_of(keywords: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each keyword as the flag of the same name."""
    known = [name.replace("-", "_") for name in native.option_names()]
    for keyword, value in keywords.items():
        if keyword not in known:
            close = difflib.get_close_matches(keyword, known, n=1)
            hint = f"; did you mean '{close[0]}'?" if close else ""
            raise TypeError(f"parallelize() has no keyword '{keyword}'{hint}")
        if value is None or value is False:
            continue
        words = list(value) if isinstance(value, list | tuple) else [value]
        words = ["true" if x is True else "bf16" if x is torch.bfloat16 else str(x) for x in words]
        for text in words if keyword == "recompute" else [",".join(words)]:
            yield keyword.replace("_", "-"), text


def _checkpointed_scopes(program: Program) -> list[str]:
    """Globs for the checkpointed modules that the loss needs."""
    scopes = {x.origin.scope for x in in_order(program.outputs) if x.origin and x.operands}
    return [
        glob.escape(name)
        for name in program.checkpointed
        if any(f"{scope}.".startswith(f"{name}.") for scope in scopes)
    ]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, by each of their names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


class Recipe:
    """The arguments of `parallelize`, from which the step can be compiled again."""

    def __init__(
        self,
        model: nn.Module,
        example: Mapping[str, Any],
        optimizer: torch.optim.Optimizer | str | None,
        mesh: Mapping[str, int] | None,
        shard: Mapping[str, Layout] | None,
        tp_axis: str,
        strategy: Mapping[str, Any],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
        self.model, self.trains = model, optimizer is not None
        self.example = dict(example) if isinstance(example, Mapping) else example
        self._shard = dict(shard) if isinstance(shard, Mapping) else shard or {}
        self._settings, self._tp_axis = list(_settings_of(strategy)), tp_axis
        if not isinstance(mesh, Mapping | None):
            raise TypeError("the mesh must map axes to sizes, as in {'dp': 2, 'tp': 2}")
        if mesh:
            self._settings.append(("mesh", ",".join(f"{axis}={n}" for axis, n in mesh.items())))
        self._axes = [axis for axis in mesh or () if axis != strategy.get("pipeline_axis")]
        self._follows_checkpointing = self.trains and strategy.get("recompute") is None
        for keyword in HYPERPARAMETERS:
            if strategy.get(keyword) is not None and not isinstance(optimizer, str):
                raise TypeError(
                    f"set {keyword} on the torch optimizer, or name one: optimizer='adamw'"
                )
        self.optimizer = None
        if isinstance(optimizer, str):
            self._settings.append(("optimizer", optimizer))
        elif optimizer is not None:
            self.optimizer = Optimizer(optimizer)

    def setting(self, name: str) -> str | None:
        return dict(self._settings).get(name)

    @property
    def hyperparameters(self) -> dict[str, str]:
        """Those that came as keywords, for an optimizer that is only named."""
        given = {key: self.setting(key.replace("_", "-")) for key in HYPERPARAMETERS}
        return {key: text for key, text in given.items() if text is not None}

    @property
    def optimizer_kind(self) -> str:
        return self.optimizer.kind if self.optimizer else self.setting("optimizer") or "none"

    def trained(self) -> set[str]:
        """The parameters to train, by each of their names."""
        if self.optimizer:
            return set(self.optimizer.trained)
        named = self.model.named_parameters(remove_duplicate=False)
        return {name for name, x in named if x.requires_grad}

    def settings(self, program: Program) -> list[tuple[str, str]]:
        settings = self._settings + (self.optimizer.settings() if self.optimizer else [])
        if self._follows_checkpointing:
            settings += [("recompute", scope) for scope in _checkpointed_scopes(program)]
        rules = shard_rules(self.model, program, self._shard, self._axes, self._tp_axis)
        return settings + [("shard", rule) for rule in rules]


@dataclass(frozen=True)
class Held:
    """A parameter or a buffer that is an argument of the step."""

    names: list[str]
    slot: Slot
    shape: torch.Size
    dtype: torch.dtype
    row: int | None  # of the optimizer's table
    has_gradient: bool

    @property
    def gradient(self) -> Slot:
        return replace(self.slot, role=native.GRADIENT)


class Step:
    """A compiled step, and what it assumes. It keeps no part of the program, whose constants share
    the model's memory.

    `kept` names frozen parameters and unwritten buffers that the ranks hold as state all the same,
    because their values are this run's own, and belong in its checkpoints.
    """

    def __init__(self, recipe: Recipe, kept: set[str]) -> None:
        model = recipe.model
        self.trained, self.kept = recipe.trained(), set(kept)
        self.has_momentum = bool(recipe.optimizer and recipe.optimizer.has_momentum)
        program, reads = self._trace(recipe)
        self.inputs, self.limits = program.inputs, find_index_limits(program)
        self.side_effects = program.side_effects
        reached, given = differentiated(program.results["loss"]), (Kind.BATCH, Kind.INPUT)
        self.differentiated = [
            x.name for x in program.of_kind(*given) if x.parts[x.name] in reached
        ]
        self.unrun = program.unrun
        settings, text = recipe.settings(program), write_program(program, inline_limit=0)
        start = time.perf_counter()
        self.plan = native.Plan(text.mlir, type(model).__name__, settings)
        self.compile_seconds = time.perf_counter() - start
        for warning in self.plan.warnings():
            warnings.warn(warning, LayoutWarning, stacklevel=4)

        self.constants = text.constants
        self.terms = hashlib.sha256(f"{text.mlir}{settings}".encode()).hexdigest()
        self.state = {key for key in self.plan.tensors if key[0] in STATE_ROLES}
        updates = recipe.optimizer_kind != "none"
        sources = program.of_kind(Kind.PARAMETER, Kind.BUFFER)
        self.held = {source.name: self._held(source, updates) for source in sources}
        self.snapshot = Snapshot(model, program.inputs.others, reads)
        own = set(map(id, tensors_of(model).values()))
        self._outside = {
            f"the tensor {self.snapshot.path_of(x) or index}": x
            for index, x in enumerate(program.outside)
            if id(x) not in own and x.layout is torch.strided and not x.is_meta
        }
        self.folded = {key: native.checksum(x) for key, x in self._folded(model).items()}

    def _trace(self, recipe: Recipe) -> tuple[Program, set[str]]:
        model, buffers = recipe.model, dict(recipe.model.named_buffers(remove_duplicate=False))
        watching.release_all(tensors_of(model).values())
        with TRACING, torch.inference_mode(False), ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            if recipe.setting("amp"):
                stack.enter_context(as_under_autocast())
            with recording_reads() as reads:
                program = import_model(model, recipe.example, self.kept & buffers.keys())
        for source in program.of_kind(Kind.PARAMETER, Kind.BUFFER):
            source.is_trained = source.name in self.trained
            if source.next is None and not source.is_trained and self.kept & set(source.names):
                source.next = source.parts[source.name]
        part_fused_weights(program)
        if recipe.optimizer:
            recipe.optimizer.assign_rows(program.of_kind(Kind.PARAMETER))
        return program, reads

    def _held(self, source: Source, updates: bool) -> Held:
        has_gradient = all((native.GRADIENT, name) in self.plan.tensors for name in source.parts)
        if source.next is not None:
            role, changes = native.BUFFER, source.next is not source.parts[source.name]
        else:
            role, changes = native.PARAM if source.is_trained else native.INPUT, has_gradient
            changes = changes and updates
        sizes = (x.shape[source.dim] if x.shape else 1 for x in source.parts.values())
        slot = Slot(role, tuple(zip(source.parts, sizes, strict=True)), source.dim, changes, True)
        tensor = source.tensor
        return Held(source.names, slot, tensor.shape, tensor.dtype, source.group, has_gradient)

    def _folded(self, model: nn.Module) -> dict[str, Tensor]:
        names = {name for held in self.held.values() for name in held.names}
        buffers = {name: x for name, x in model.named_buffers() if name not in names}
        return {name: x for name, x in buffers.items() if x.layout is torch.strided} | self._outside

    def refolded(self, model: nn.Module) -> list[str]:
        """The constants that have other values now."""
        now = self._folded(model)
        return [
            key
            for key, checksum in self.folded.items()
            if key not in now or native.checksum(now[key]) != checksum
        ]

    def holds(self, model: nn.Module, kept: set[str]) -> bool:
        """Whether its state is that of this model."""
        tensors = tensors_of(model)
        state = {name for x in self.held.values() if x.slot.is_state for name in x.names}
        return kept <= self.kept | state and all(
            name in tensors and (tensors[name].shape, tensors[name].dtype) == (x.shape, x.dtype)
            for name, x in self.held.items()
        )

    def bindings(self, model: nn.Module) -> dict[str, Bound]:
        tensors = tensors_of(model)
        bound = {name: Bound(tensors[name], held.slot) for name, held in self.held.items()}
        for key, tensor in self._folded(model).items():
            bound[key] = Bound(tensor, Slot(is_models=key in tensors))
        return bound

    @property
    def updated(self) -> dict[str, Slot]:
        """The parameters that the optimizer changes."""
        return {name: x.slot for name, x in self.held.items() if x.has_gradient and x.slot.changes}

    @property
    def rows(self) -> list[list[str]]:
        """Those parameters, by their rows in the optimizer's table."""
        numbers = [held.row for held in self.held.values() if held.row is not None]
        rows: list[list[str]] = [[] for _ in range(max(numbers, default=-1) + 1)]
        for name in self.updated:
            if (row := self.held[name].row) is not None:
                rows[row].append(name)
        return rows


def compile_step(recipe: Recipe, kept: set[str], wished: set[str]) -> Step:
    """The `wished` are kept too, unless the model compiles only with them as constants."""
    try:
        return Step(recipe, kept | wished)
    except Error:
        if not wished - kept:
            raise
    step = Step(recipe, kept)
    step.kept |= wished
    return step
