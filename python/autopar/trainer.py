"""A model, compiled for a mesh, with its weights on the ranks."""

import difflib
import glob
import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import native
from .errors import Error, LayoutWarning
from .importer import import_model
from .importer.fused_weights import part_fused_weights
from .importer.graph import in_order
from .importer.index_limits import find_index_limits
from .importer.program import Kind, Program, Source
from .importer.text import write_program
from .layouts import TENSOR_AXIS, Layout, shard_rules
from .optimizers import GROUP_TABLE, Optimizer

HYPERPARAMETERS = ("lr", "betas", "eps", "momentum", "weight_decay")
NOTE, NOTE_VERSION = "python.state", 1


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


def _role_of(source: Source) -> int:
    if source.next is not None:
        return native.BUFFER
    return native.PARAM if source.is_trained else native.INPUT


class _StateReader(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> Any:
        return self.model.state_dict(keep_vars=True)


class Trainer:
    """Made by `parallelize`. Under a launcher, every process makes the same calls in order."""

    def __init__(
        self,
        model: nn.Module,
        program: Program,
        optimizer: Optimizer | None,
        settings: list[tuple[str, str]],
        seed: int,
        timeout: float,
    ) -> None:
        self._model, self._program, self._optimizer = model, program, optimizer
        self._held = program.of_kind(Kind.PARAMETER, Kind.BUFFER)
        self._limits = find_index_limits(program)
        text = write_program(program, inline_limit=0)
        start = time.perf_counter()
        self._plan = native.Plan(text.mlir, type(model).__name__, settings)
        self._compile_seconds = time.perf_counter() - start
        for warning in self._plan.warnings():
            warnings.warn(warning, LayoutWarning, stacklevel=3)

        self._open_session: native.Session | None = None
        self._why_closed = "the model is on the meta device, so only explain() and report() work"
        if any(source.tensor.is_meta for source in self._held):
            return
        session = self._open_session = native.Session(self._plan, seed, timeout)
        for source in self._held:
            self._feed(source, source.tensor)
        for name, tensor in text.constants.items():
            session.feed(native.INPUT, name, tensor)
        for name, tensor in optimizer.earlier_states() if optimizer else ():
            if (native.STATE, name) in self._plan.tensors:
                session.feed(native.STATE, name, tensor)

    @property
    def _session(self) -> native.Session:
        if self._open_session is None:
            raise Error(self._why_closed)
        return self._open_session

    def _feed(self, source: Source, tensor: Tensor) -> None:
        for name, part in source.split(tensor).items():
            self._session.feed(_role_of(source), name, part)

    def _fetch(self, source: Source, role: int | None = None) -> Tensor:
        role = _role_of(source) if role is None else role
        parts = [self._session.fetch(role, name) for name in source.parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, source.dim)
        return whole.to(source.tensor.dtype)

    @property
    def rank(self) -> int:
        """The rank of this process under mpirun or srun, and otherwise 0."""
        return self._session.first_rank

    def step(self, /, **batch: Any) -> float:
        """Trains on a whole batch like the example, and gives its loss before the update."""
        session, optimizer = self._session, self._optimizer
        tensors = self._program.inputs.match(batch)
        for limit in self._limits:
            limit.check(tensors[limit.name])
        if optimizer and (native.INPUT, GROUP_TABLE) in self._plan.tensors:
            tensors[GROUP_TABLE] = optimizer.table()
        for name, tensor in tensors.items():
            session.feed(native.INPUT, name, tensor)
        loss = session.step(optimizer.learning_rate if optimizer else self._plan.learning_rate)
        if optimizer:
            optimizer.count_step()
        for warning in session.new_warnings():
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """The model's `state_dict()` as training has left it, in whole tensors on the CPU."""
        trained: dict[str, Tensor] = {}
        for source in self._held:
            trained |= dict.fromkeys((f"model.{x}" for x in source.names), self._fetch(source))
        # The model's own method runs on the trained tensors, since its hooks may rename them.
        state: dict[str, Tensor] = torch.func.functional_call(
            _StateReader(self._model), trained, tie_weights=False
        )
        fetched = set(map(id, trained.values()))
        for name, value in state.items():
            if isinstance(value, Tensor) and id(value) not in fetched:
                state[name] = value.detach().to("cpu", copy=True)
        return state

    def gradients(self) -> dict[str, Tensor]:
        """Those of the last step, before clipping, for each parameter that has one."""
        return {
            source.name: self._fetch(source, native.GRADIENT)
            for source in self._held
            if all((native.GRADIENT, name) in self._plan.tensors for name in source.parts)
        }

    def explain(self, rank: int | None = None) -> str:
        """What a step does and costs: the text of `autopar explain`."""
        return self._plan.explain(native.ALL_RANKS if rank is None else rank)

    def report(self, rank: int | None = None) -> dict[str, Any]:
        """What `autopar run --report` writes. Before the first step its figures are predicted."""
        which = native.ALL_RANKS if rank is None else rank
        report = self._session.report(which, self._compile_seconds) if self._open_session else {}
        if not report.get("steps"):
            report = self._plan.report(which, self._compile_seconds) | {"steps": []}
        wholes = {name: source.name for source in self._held for name in source.parts}
        for figures in report["ranks"]:
            figures["params"] = list(dict.fromkeys(wholes[name] for name in figures["params"]))
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint folder, which a trainer with any other strategy can load."""
        note = {
            "version": NOTE_VERSION,
            "earlier_steps": self._optimizer.earlier_steps() if self._optimizer else {},
        }
        self._session.set_note(NOTE, json.dumps(note))
        self._session.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint. The optimizer's settings and any scheduler are not in it."""
        self._session.load(path)
        note = json.loads(self._session.note(NOTE) or "{}")
        if note.get("version", NOTE_VERSION) != NOTE_VERSION:
            self.close()
            raise Error(f"{path} was written by a newer version of the package")
        if self._optimizer:
            self._optimizer.set_earlier_steps(note.get("earlier_steps", {}))

    def close(self) -> None:
        """Frees the ranks' memory and threads now, rather than when the trainer is collected."""
        if self._open_session:
            self._open_session.close()
            self._open_session, self._why_closed = None, "the trainer is closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def parallelize(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    optimizer: torch.optim.Optimizer | str | None = None,
    mesh: Mapping[str, int] | None = None,
    shard: Mapping[str, Layout] | None = None,
    tp_axis: str = TENSOR_AXIS,
    seed: int = 0,
    timeout: float | None = None,
    **strategy: Any,
) -> Trainer:
    """Compiles the model's training step for a mesh, and copies its weights to the ranks.

    The model is left as it is. Its output, or the output's `.loss`, is the loss.

    Args:
        example: keyword arguments of the model, which fix the shapes.
        optimizer: torch's AdamW, Adam or SGD, whose groups are read before every step; or a value
            of `--optimizer`, with `lr` and the like as keywords; or None to only compute the loss.
        mesh: the size of each axis, such as `{"dp": 2, "tp": 2}`.
        shard: layouts by glob, such as `{"*q_proj.weight": ("tp", None)}`, or a `tp_plan`.
        tp_axis: the axis that a `tp_plan` splits over.
        seed: of dropout.
        timeout: the most seconds that a rank waits for another.
        strategy: any strategy flag of the `autopar` command, such as `zero=3` or `amp="bf16"`.
    """
    settings = list(_settings_of(strategy))
    if not isinstance(mesh, Mapping | None):
        raise TypeError("the mesh must map axes to sizes, as in {'dp': 2, 'tp': 2}")
    if mesh:
        settings.append(("mesh", ",".join(f"{axis}={size}" for axis, size in mesh.items())))
    for keyword in HYPERPARAMETERS:
        if strategy.get(keyword) is not None and not isinstance(optimizer, str):
            raise TypeError(f"set {keyword} on the torch optimizer, or name one: optimizer='adamw'")

    program = import_model(model, example)
    part_fused_weights(program)
    followed = None
    if isinstance(optimizer, str):
        settings.append(("optimizer", optimizer))
    elif optimizer is not None:
        followed = Optimizer(optimizer, program)
        settings += followed.settings()
    if optimizer is not None and strategy.get("recompute") is None:
        settings += [("recompute", scope) for scope in _checkpointed_scopes(program)]
    axes = [axis for axis in mesh or () if axis != strategy.get("pipeline_axis")]
    settings += [
        ("shard", rule) for rule in shard_rules(model, program, shard or {}, axes, tp_axis)
    ]
    return Trainer(model, program, followed, settings, seed, timeout or 0)
