"""The arguments of `parallelize`, from which any step can be compiled."""

import difflib
import glob
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from . import native
from .batches import check_padding
from .importer.graph import in_order
from .importer.inputs import Inputs
from .importer.observers import Observer
from .importer.outputs import Wanted
from .importer.program import Kind, Program
from .layouts import Layout, example_row_axes, row_axes, shard_rules
from .optimizers import Optimizers
from .search import AUTO, Choice, Search

HYPERPARAMETERS = ("lr", "betas", "eps", "momentum", "weight_decay")
AnyOptimizer: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | str | None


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


def _search_for(
    mesh: object, shard: object, ranks: int | None, memory: int | str | None, local_batches: bool
) -> Search | None:
    if AUTO not in (mesh, shard):
        if ranks is not None or memory is not None:
            raise TypeError("ranks and memory are for mesh='auto' or shard='auto'")
        return None
    has_mesh = isinstance(mesh, Mapping) and bool(mesh)
    if local_batches and not has_mesh:
        raise TypeError(
            "under local_batches the mesh decides the batch, so give it, with shard='auto'"
        )
    return Search(has_mesh, ranks, memory)


class Recipe:
    choice: Choice | None  # once a search has run

    def __init__(
        self,
        model: nn.Module,
        example: Mapping[str, Any],
        optimizer: AnyOptimizer,
        mesh: Mapping[str, int] | str | None,
        shard: Mapping[str, Layout] | str | None,
        tp_axis: str,
        outputs: Sequence[str],
        local_batches: bool,
        pad: Mapping[str, float] | None,
        ranks: int | None,
        memory: int | str | None,
        strategy: Mapping[str, Any],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
        if isinstance(outputs, str) or not all(isinstance(x, str) for x in outputs):
            raise TypeError("outputs must list fields of the model's output, as in ['logits']")
        self.model, self.trains = model, optimizer is not None
        self.example, self.keywords = Inputs(example), dict(example)
        self.outputs, self.pad = tuple(outputs), check_padding(pad)
        self.wanted = Wanted(fields=self.outputs)
        self.local_batches = local_batches
        self.is_lazy = False  # the model came from the meta device, and its weights are the ranks'
        self.observers: set[Observer] = set()  # that have had a part in a trace
        self._search, self.choice = _search_for(mesh, shard, ranks, memory, local_batches), None
        mesh, shard = (None if mesh == AUTO else mesh), (None if shard == AUTO else shard)
        if not isinstance(shard, Mapping | None):
            raise TypeError(
                "shard must be 'auto', or map globs to layouts, "
                "as in {'*q_proj.weight': ('tp', None)}"
            )
        self._shard = dict(shard or {})
        self._settings, self._tp_axis = list(_settings_of(strategy)), tp_axis
        if not isinstance(mesh, Mapping | None):
            raise TypeError(
                "the mesh must be 'auto', or map axes to sizes, as in {'dp': 2, 'tp': 2}"
            )
        if mesh:
            self._settings.append(("mesh", ",".join(f"{axis}={n}" for axis, n in mesh.items())))
        native.check_settings(self._settings)
        self._follows_checkpointing = self.trains and strategy.get("recompute") is None
        self._reports_norm = self.trains and strategy.get("grad_norm") is not False
        for keyword in HYPERPARAMETERS:
            if strategy.get(keyword) is not None and not isinstance(optimizer, str):
                raise TypeError(
                    f"set {keyword} on the torch optimizer, or name one: optimizer='adamw'"
                )
        self.optimizer = None
        if isinstance(optimizer, str):
            self._settings.append(("optimizer", optimizer))
        elif optimizer is not None:
            self.optimizer = Optimizers(optimizer)

    def setting(self, name: str) -> str | None:
        return dict(self._settings).get(name)

    @property
    def _mesh(self) -> dict[str, int]:
        """Of a pipeline stage."""
        axes = (x.split("=") for x in (self.setting("mesh") or "").split(",") if x)
        return {axis: int(n) for axis, n in axes if axis != self.setting("pipeline-axis")}

    def choose(self, program: Program, source: str, calls: int | None) -> None:
        """Searches, if that was asked for, on the first program. Later ones follow its choice."""
        if self._search is None or self.choice:
            return
        batches = {x.name: x.tensor.dim() for x in program.of_kind(Kind.BATCH)}
        if self.local_batches and not self.row_axes:
            self._shard = {glob.escape(x): [None] * n for x, n in batches.items()} | self._shard
        arguments = [name for x in program.sources for name in x.parts]
        given = self.settings(program, True, calls)
        self.choice = self._search.run(source, type(self.model).__name__, given, arguments)
        self._settings += self.choice.settings
        rows = {glob.escape(x): dims for x, dims in self.choice.layouts.items() if x in batches}
        self._shard = rows | self._shard

    @property
    def hyperparameters(self) -> dict[str, str]:
        """Those that came as keywords, for an optimizer that is only named."""
        given = {key: self.setting(key.replace("_", "-")) for key in HYPERPARAMETERS}
        return {key: text for key, text in given.items() if text is not None}

    @property
    def optimizer_kind(self) -> str:
        return self.optimizer.kind if self.optimizer else self.setting("optimizer") or "none"

    @property
    def micro_batches(self) -> int:
        return int(self.setting("micro-batches") or 1)

    @property
    def is_independent(self) -> bool:
        return self.setting("independent-micro-batches") == "true"

    @property
    def row_axes(self) -> tuple[str, ...]:
        """Those that split the example's rows."""
        return example_row_axes(self.example, self._shard, list(self._mesh))

    def trained(self) -> set[str]:
        """The parameters to train, by each of their names."""
        if self.optimizer:
            return set(self.optimizer.trained)
        named = self.model.named_parameters(remove_duplicate=False)
        return {name for name, x in named if x.requires_grad}

    def settings(self, program: Program, is_step: bool, calls: int | None) -> list[tuple[str, str]]:
        """`calls` counts independent micro-batches. Others are as many as a rank has rows for."""
        of_steps = ("optimizer", "recompute", "clip-norm", "grad-norm", "independent-micro-batches")
        left_out = ["micro-batches", *(() if is_step else of_steps)]
        settings = [x for x in self._settings if x[0] not in left_out]
        if is_step and self.optimizer:
            settings.append(("optimizer", self.optimizer.kind))
        if is_step and self._reports_norm:
            settings.append(("grad-norm", "true"))
        if is_step and self._follows_checkpointing:
            settings += [("recompute", scope) for scope in _checkpointed_scopes(program)]
        is_open = self._search and not self.choice and not self.setting("mesh")
        axes = None if is_open else list(self._mesh)
        layouts = shard_rules(
            self.model, program, self._shard, axes, self._tp_axis, self.example, not self._search
        )
        if self.choice:
            found = self.choice.layouts
            layouts |= {x: found[x] for each in program.sources for x in each.parts if x in found}
        if calls is not None:
            settings += [("independent-micro-batches", "true"), ("micro-batches", str(calls))]
        elif self.micro_batches > 1:
            count, batched = self.micro_batches, program.inputs.batched
            for rows in (len(program.inputs.tensors[name]) for name in batched[:1]):
                parts = math.prod(self._mesh.get(axis, 1) for axis in row_axes(layouts, batched))
                count = min(count, -(-rows // parts))
            settings.append(("micro-batches", str(max(count, 1))))
        return settings + [
            ("shard", f"{glob.escape(name)}={text}") for name, text in layouts.items()
        ]
