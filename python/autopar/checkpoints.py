"""Saving and loading. What the ranks do not hold goes in a note, as JSON, so it holds no code."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from . import idle_states, native
from .compiling import Step
from .errors import Error
from .importer import tensors_of
from .optimizers import Optimizers, State, States
from .peers import together
from .ranks import Fit, Ranks
from .recipe import HYPERPARAMETERS, Recipe

Folder: TypeAlias = str | os.PathLike[str]
INDEX = "autopar-index.json"
NOTE, NOTE_VERSION = "python.state", 3


class Scheduler(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def _encoded(x: Any, owner: str) -> Any:
    """Each JSON object names the type that it stands for."""
    if isinstance(x, np.generic):
        x = x.item()
    if isinstance(x, bool | int | float | str | None):
        return x
    if isinstance(x, list):
        return [_encoded(item, owner) for item in x]
    if isinstance(x, State):
        return {"state": [x.key, x.shape, str(x.dtype).removeprefix("torch.")]}
    if isinstance(x, tuple):
        return {"tuple": _encoded(list(x), owner)}
    if isinstance(x, Mapping):
        items = _encoded([list(item) for item in x.items()], owner)
        return {"counter" if isinstance(x, Counter) else "dict": items}
    if isinstance(x, Tensor):
        return {"tensor": [x.tolist(), str(x.dtype).removeprefix("torch.")]}
    if isinstance(x, np.ndarray):
        return {"array": [_encoded(x.tolist(), owner), x.dtype.name]}
    raise Error(f"{owner} has a {type(x).__name__}, but a checkpoint holds only plain data")


def _decoded(x: Any) -> Any:
    if isinstance(x, list):
        return list(map(_decoded, x))
    if not isinstance(x, dict):
        return x
    ((kind, parts),) = x.items()
    parts = _decoded(parts)
    if kind == "tensor":
        return torch.tensor(parts[0], dtype=getattr(torch, parts[1]), device="cpu")
    if kind == "state":
        return State(
            parts[0], None if parts[1] is None else tuple(parts[1]), getattr(torch, parts[2])
        )
    if kind == "array":
        return np.array(*parts)
    return (
        tuple(parts) if kind == "tuple" else {"dict": dict, "counter": Counter}[kind](dict(parts))
    )


def _frozen(model: nn.Module, step: Step) -> list[str]:
    """What the step reads of the model's state dict, and the checkpoint does not hold."""
    names = [name for name, held in step.held.items() if not held.slot.is_state]
    for name in step.trace.folded.keys() & dict(model.named_buffers()).keys():
        owner, _, own = name.rpartition(".")
        if own not in model.get_submodule(owner)._non_persistent_buffers_set:
            names.append(name)
    return sorted(names)


def _command_notes(recipe: Recipe) -> dict[str, str | None]:
    """`autopar run --resume` takes the optimizer's numbers from these, and asks for the data."""
    groups: list[dict[str, Any]] = recipe.optimizer.groups if recipe.optimizer else []
    notes: dict[str, str | None] = {"run.input": "FILE"}
    for key in HYPERPARAMETERS:
        value = groups[0].get(key) if len(groups) == 1 else None
        numbers: Any = value if isinstance(value, tuple | list) else [value]
        text = None if None in numbers else ",".join(repr(float(x)) for x in numbers)
        notes[f"run.{key.replace('_', '-')}"] = recipe.hyperparameters.get(key, text)
    return notes


def _checksum(name: str, tensors: Mapping[str, Tensor], fed: Mapping[str, str]) -> str:
    return fed.get(name) or native.checksum(tensors[name])


def _note_for(
    recipe: Recipe, step: Step, scheduler: Scheduler | None, fed: Mapping[str, str]
) -> dict[str, Any]:
    model, optimizer = recipe.model, recipe.optimizer
    tensors = tensors_of(model)
    note: dict[str, Any] = {"version": NOTE_VERSION, "keywords": recipe.hyperparameters}
    note["frozen"] = {name: _checksum(name, tensors, fed) for name in _frozen(model, step)}
    if optimizer:
        note["optimizers"] = [type(x).__name__ for x in optimizer.torch]
        note["held"] = _encoded(step.rows.states, "the optimizer's state")
        note["states"] = _encoded(optimizer.states(), "the optimizer's state")
        note["attributes"] = _encoded(optimizer.attributes(), "the optimizer")
        note["members"] = optimizer.members
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in optimizer.groups
        ]
        note["groups"] = _encoded(groups, "a group of the optimizer")
    if scheduler is not None:
        note["scheduler_type"] = type(scheduler).__name__
        note["scheduler"] = _encoded(scheduler.state_dict(), "the scheduler's state")
    return note


@dataclass
class Index:
    """A look at a checkpoint before it is loaded. The runtime checks all of it again."""

    folder: str
    checksum: str
    seed: int
    optimizer: str
    roles: dict[str, str]
    note: dict[str, Any]

    @staticmethod
    def read(folder: Folder) -> "Index | None":
        """None if it is missing or damaged, which the runtime explains."""
        path = Path(folder, INDEX)
        try:
            if not path.is_file():
                return None
            index = json.loads(path.read_bytes())
            roles = {tensor["name"]: tensor["role"] for tensor in index["tensors"]}
            note = dict(json.loads(index["notes"].get(NOTE, "{}")))
            roles |= dict.fromkeys(note.get("buffers", ()), "buffer")  # in version 1
            parts = index["checksum"], index["seed"], index["optimizer"]
            return Index(os.fspath(folder), *parts, roles, note)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    @property
    def buffers(self) -> set[str]:
        return {name for name, role in self.roles.items() if role == "buffer"}

    @property
    def idle_file(self) -> str | None:
        name = self.note.get("idle_states")
        return name if isinstance(name, str) else None

    @property
    def frozen(self) -> dict[str, str]:
        return dict(self.note.get("frozen", {}))

    def held(self, optimizer: Optimizers) -> dict[str, States] | None:
        """The state that the ranks held. None if it has no settings to go with that, so that the
        optimizer's own must fit."""
        kinds = [type(x).__name__ for x in optimizer.torch]
        is_other = optimizer.kind == "own" and self.note.get("optimizers") != kinds
        if "groups" not in self.note or self.optimizer != optimizer.kind or is_other:
            return None
        if "held" in self.note:
            return dict(_decoded(self.note["held"]))
        held: dict[str, set[State]] = {}
        for path in (name for name, role in self.roles.items() if role == "state"):
            name, _, key = path.rpartition(".")
            held.setdefault(re.sub(r":\d+$", "", name), set()).add(State(key, None, torch.float32))
        return {name: tuple(sorted(states)) for name, states in held.items()}

    def states(self, held: Mapping[str, States], updates: int) -> dict[str, dict[str, Any]]:
        """Each parameter's. The command, and notes before version 3, count all of Adam's as one."""
        if "states" in self.note:
            return dict(_decoded(self.note["states"]))
        earlier, states = self.note.get("earlier_steps", {}), {}
        for name, own in held.items():
            count = torch.tensor(float(updates + earlier.get(name, 0)), device="cpu")
            states[name] = ({"step": count} if self.optimizer == "adamw" else {}) | {
                x.key: x for x in own
            }
        return states

    def _refusal(self, cause: str) -> Error:
        return Error(f"{self.folder}: {cause}")

    def check(
        self, recipe: Recipe, step: Step, scheduler: Scheduler | None, fed: Mapping[str, str]
    ) -> None:
        optimizer = recipe.optimizer
        if self.note.get("version", NOTE_VERSION) not in range(1, NOTE_VERSION + 1):
            raise self._refusal("it was written by a newer version of the package")
        self._check_frozen(recipe.model, step, fed)
        if optimizer and optimizer.kind == self.optimizer:
            self._check_groups(optimizer)
        elif recipe.optimizer_kind == self.optimizer:
            for key, text in self.note.get("keywords", {}).items():
                if key not in recipe.hyperparameters:
                    raise self._refusal(f"its run had {key}={text}; give that keyword a value")
        saved = self.note.get("scheduler_type")
        if scheduler is not None and saved != type(scheduler).__name__:
            had = f"a {saved}" if saved else "no scheduler="
            raise self._refusal(f"it was saved with {had}, not a {type(scheduler).__name__}")
        if (
            scheduler is None
            and saved
            and optimizer
            and any("step" in vars(x) for x in optimizer.torch)
        ):
            raise self._refusal(f"it has the state of a {saved}; give yours as scheduler=")

    def _check_frozen(self, model: nn.Module, step: Step, fed: Mapping[str, str]) -> None:
        if "frozen" not in self.note:
            return
        tensors, saved = tensors_of(model), self.frozen
        for name in sorted(saved.keys() | _frozen(model, step)):
            if name in saved and name in tensors and _checksum(name, tensors, fed) != saved[name]:
                raise self._refusal(
                    f"it was trained with other values of '{name}'. A checkpoint holds no frozen "
                    "weights, so load those into the model first"
                )
            if name not in tensors:
                raise self._refusal(f"its model had '{name}', which this one lacks")
            if name not in saved and name not in self.roles and f"{name}:0" not in self.roles:
                raise self._refusal(f"its model had no '{name}'")

    def _check_groups(self, optimizer: Optimizers) -> None:
        kinds = [type(x).__name__ for x in optimizer.torch]
        if optimizer.kind == "own" and (names := self.note.get("optimizers")) != kinds:
            raise self._refusal(f"it was saved with the optimizers {names}, not {kinds}")
        saved, own = self.note.get("members", optimizer.members), optimizer.members
        if len(saved) != len(own):
            raise self._refusal(f"its optimizer had {len(saved)} groups, and this one {len(own)}")
        for index, (theirs, ours) in enumerate(zip(saved, own, strict=True)):
            if odd := (set(theirs) ^ set(ours)) & optimizer.trained:
                raise self._refusal(f"'{min(odd)}' is in group {index} of only one optimizer")

    def restore(self, optimizer: Optimizers | None, scheduler: Scheduler | None) -> None:
        if scheduler is not None:
            scheduler.load_state_dict(_decoded(self.note["scheduler"]))
        if optimizer and "groups" in self.note:
            saved = _decoded(self.note["groups"])
            for group, settings in zip(optimizer.groups, saved, strict=True):
                group.update(settings)
            for each, attributes in zip(
                optimizer.torch, _decoded(self.note.get("attributes", [])), strict=False
            ):
                vars(each).update(attributes)


class Checkpoints:
    """A trainer's saves and loads."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._own: set[str] = set()  # the checksums of those that it wrote, or took all of

    def save(
        self, ranks: Ranks, folder: Folder, scheduler: Scheduler | None, overwrite: bool
    ) -> None:
        optimizer = self._recipe.optimizer
        ranks.follow("save", Fit.SAVE)
        session, old, idle_file = ranks.session, Index.read(folder), None
        fed = ranks.frozen_checksums()
        try:
            with together(session, "save") as ballot:
                note = _note_for(self._recipe, ranks.step, scheduler, fed)
                if optimizer and session.first_rank == 0 and (idle := optimizer.idle_states()):
                    idle_file = note["idle_states"] = idle_states.write(folder, idle)
                for name, text in ({NOTE: json.dumps(note)} | _command_notes(self._recipe)).items():
                    session.set_note(name, text)
                ballot.flags = not (overwrite or (old and old.checksum in self._own))
            session.save(folder, overwrite=not ballot.flags)
        finally:
            new = Index.read(folder)
            if session.first_rank == 0:
                files = {idle_file, old.idle_file if old else None}
                idle_states.remove(folder, files - {new.idle_file if new else None})
        if new:
            self._own.add(new.checksum)

    def load(self, ranks: Ranks, folder: Folder, scheduler: Scheduler | None) -> None:
        optimizer = self._recipe.optimizer
        with together(ranks.session, "load") as ballot:
            index = Index.read(folder)
            name = index.idle_file if index and optimizer else None
            idle: dict[str, Tensor] = idle_states.read(folder, name) if name else {}
            ballot.flags = index is None
        if index is None or ballot.flags:
            ranks.session.load(folder)  # which says what is wrong
            raise Error(f"{folder}: the checkpoint changed while it was read")
        with ranks.making_room(index.buffers, index.held(optimizer) if optimizer else None):
            ranks.follow("load", Fit.LOAD)
            if any(x.slot.is_state for name, x in ranks.step.held.items() if name in index.frozen):
                ranks.mirror.gather(only_model=True)
            fed = ranks.frozen_checksums()
            aliased = ranks.follow(
                "load", Fit.LOAD, lambda: index.check(self._recipe, ranks.step, scheduler, fed)
            )
            with ranks.mirror.changing(aliased, is_load=True):
                ranks.session.load(folder)
                ranks.seed, ranks.earlier_steps = index.seed, []
                if optimizer:
                    states = index.states(ranks.step.rows.states, ranks.updates_done())
                    for new in optimizer.restore(states, idle if "groups" in index.note else None):
                        ranks.mirror.add(*new, is_behind=True)
        index.restore(optimizer, scheduler)
        if index.optimizer == self._recipe.optimizer_kind:
            self._own.add(index.checksum)
