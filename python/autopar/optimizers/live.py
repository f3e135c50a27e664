"""The user's optimizers. Their `state` has what PyTorch's own steps would leave there: the mirror
fills its large tensors, and counts and other scalars are kept here."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import native, watching
from ..errors import Error
from ..importer import identity_of
from ..importer.graph import HELD_AS
from ..mirror import Bound, Slot
from ..snapshot import Identities
from ..watching import placeholder
from .functions import Rows
from .rehearsal import Rehearsal, is_pytorchs
from .tape import State, States, Update

GROUP_TABLE, SKIPPED_STEPS = "optimizer.groups", "optimizer.skipped_steps"
# The command can go on from the checkpoints of these.
KINDS = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw", torch.optim.SGD: "sgd"}


class _Member(NamedTuple):
    optimizer: Optimizer
    group: int  # of that optimizer's
    parameter: Tensor

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.parameter, {})  # type: ignore[no-any-return]


def _form(x: Any) -> Any:
    return (x.dtype, x.shape) if isinstance(x, Tensor) else x


class Optimizers:
    def __init__(self, given: Optimizer | Sequence[Optimizer]) -> None:
        self.torch: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not self.torch or not all(isinstance(x, Optimizer) for x in self.torch):
            raise TypeError("optimizer must be a torch.optim.Optimizer, a list of them, or a name")
        kinds = {KINDS.get(type(x), "own") for x in self.torch}
        self.kind = kinds.pop() if len(kinds) == 1 else "own"
        self.trained: set[str] = set()  # each name of a parameter
        self.members: list[list[str]] = []  # of each group, frozen ones too
        self._members: dict[str, _Member] = {}
        self._updated: Mapping[str, Slot] = {}
        self._rows = Rows([], ())
        self._bound: set[str] = set()  # the keys of its tensors in the mirror
        self._ranks_keys: set[tuple[type, str]] = set()  # of state that is known to be the ranks'
        self._shaped: set[int] = set()  # the optimizers whose updates depend on shapes
        self._classes: list[list[str]] | None = None  # of the parameters that are updated alike
        self._counts: dict[str, tuple[Any, dict[str, list[Tensor]]]] = {}  # by a class's first name
        self._is_remembered = False
        self._rehearsals: list[Rehearsal] = []
        self._updates: dict[str, Update] | None = None
        self._written: dict[int, set[str]] = {id(x): set() for x in self.torch}
        self._scalars: list[Tensor] = []
        self._last_scalars: list[float] = []
        self._identities = Identities([])

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for x in self.torch for group in x.param_groups]

    @property
    def learning_rate(self) -> float:
        return float(self.groups[0].get("lr") or 0)

    def _remember(self) -> None:
        collections: list[Any] = [x["params"] for x in self.groups]
        probes = [partial(group.get, "params") for group in self.groups]
        for x in self.torch:
            collections += [
                x.state,
                *(y for y in x.state.values() if isinstance(y, dict)),
                x.param_groups,
            ]
            probes += [partial(getattr, x, name) for name in ("state", "param_groups")]
        self._identities = Identities(collections, probes)
        values = (x for name in self._members for x in self.host_state(name).values())
        self._scalars = [x for x in values if isinstance(x, Tensor)]
        self._last_scalars = [x.item() for x in self._scalars]

    def is_untouched(self) -> bool:
        """Apart from its groups' numbers and its large tensors' values."""
        return self._identities.hold() and self._last_scalars == [x.item() for x in self._scalars]

    def read(self, model: nn.Module) -> None:
        """Takes in its parameters."""
        names: dict[Any, list[str]] = {}
        members: dict[str, _Member] = {}
        trained, groups = set(), []
        with watching.unwatched():
            for name, parameter in model.named_parameters(remove_duplicate=False):
                names.setdefault(identity_of(parameter), []).append(name)
            for optimizer in self.torch:
                for index in range(len(optimizer.param_groups)):
                    groups.append(self._read_group(optimizer, index, names, members))
            for own in names.values():
                if own[0] in members and members[own[0]].parameter.requires_grad:
                    trained.update(own)
        self._members, self.trained, self.members = members, trained, groups
        self._classes = self._updates = None

    @staticmethod
    def _read_group(
        optimizer: Optimizer,
        index: int,
        names: Mapping[Any, list[str]],
        members: dict[str, _Member],
    ) -> list[str]:
        listed = []
        for parameter in optimizer.param_groups[index]["params"]:
            own = names.get(identity_of(parameter))
            if own is None:
                raise Error(
                    f"the optimizer has a tensor of shape {list(parameter.shape)} that is no "
                    "parameter of the model. Was it made for another copy of the model?"
                )
            if own[0] not in members:
                members[own[0]] = _Member(optimizer, index, parameter)
                listed.append(own[0])
            elif members[own[0]].parameter is parameter:
                raise Error(f"the optimizer lists '{own[0]}' twice")
        return listed

    def _on_ranks(self, optimizer: Optimizer, parameter: Tensor) -> dict[str, State]:
        states = {}
        for key, x in optimizer.state.get(parameter, {}).items():
            if not isinstance(x, Tensor):
                continue
            is_like = x.shape == parameter.shape and key != "step"
            if (
                x.numel() != 1
                or (type(optimizer), key) in self._ranks_keys
                or (is_like and x.dim())
            ):
                dtype = (
                    torch.float32 if x.dtype == parameter.dtype else HELD_AS.get(x.dtype, x.dtype)
                )
                states[key] = State(
                    key, None if x.shape == parameter.shape else tuple(x.shape), dtype
                )
        return states

    def ranks_state(self, name: str) -> States:
        member = self._members[name]
        return tuple(
            x for _, x in sorted(self._on_ranks(member.optimizer, member.parameter).items())
        )

    def host_state(self, name: str) -> dict[str, Any]:
        member = self._members[name]
        on_ranks = self._on_ranks(member.optimizer, member.parameter)
        return {key: x for key, x in member.state.items() if key not in on_ranks}

    def _class_of(self, name: str) -> Hashable:
        member = self._members[name]
        if not is_pytorchs(member.optimizer):
            return name
        scalars = [
            (k, x.item() if isinstance(x, Tensor) else x) for k, x in self.host_state(name).items()
        ]
        shape = member.parameter.shape
        shaped = shape if id(member.optimizer) in self._shaped or shape.numel() < 2 else None
        is_updated = name in self._updated
        return (
            id(member.optimizer),
            member.group,
            repr(scalars),
            self.ranks_state(name),
            shaped,
            is_updated,
        )

    def forget_rehearsal(self) -> None:
        self._updates = None

    def rehearse(self) -> Mapping[str, Update]:
        """What the next step would do to each parameter, with the settings as they are now."""
        while self._updates is None:
            if self._classes is None:
                classes: dict[Hashable, list[str]] = {}
                for name in filter(self.trained.__contains__, self._members):
                    classes.setdefault(self._class_of(name), []).append(name)
                self._classes, self._counts = list(classes.values()), {}
            if not self._classes:
                raise Error(
                    "there is nothing to train: all of the optimizer's parameters are frozen"
                )
            self._updates = self._rehearse_classes(self._classes)
        return self._updates

    def _rehearse_classes(self, classes: list[list[str]]) -> dict[str, Update] | None:
        """None if the classes turn out to be too coarse."""
        updates: dict[str, Update] = {}
        self._rehearsals = []
        for optimizer in self.torch:
            own = [x for x in classes if self._members[x[0]].optimizer is optimizer]
            own.sort(key=lambda x: self._members[x[0]].group)
            chosen: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
            for member in (self._members[x[0]] for x in own):
                chosen[member.group].append(member.parameter)
            rehearsal = Rehearsal(optimizer, chosen, partial(self._on_ranks, optimizer))
            is_shaped = not all(x.tape.is_elementwise for x in rehearsal.updates)
            if is_shaped and id(optimizer) not in self._shaped:
                self._shaped.add(id(optimizer))
                self._classes = None
                return None
            self._rehearsals.append(rehearsal)
            for names, update in zip(own, rehearsal.updates, strict=True):
                self._ranks_keys.update((type(optimizer), x.key) for x in update.tape.states)
                updates |= dict.fromkeys(names, update)
        return updates

    def keeping(self, expected: Mapping[str, States] | None) -> Mapping[str, Update]:
        """Updates for a plan that only has to hold the state: the next step's, or `expected`."""
        if expected is None:
            return self.rehearse()
        names = filter(self.trained.__contains__, self._members)
        return {
            x: Update.keeping(expected.get(x, ()), tuple(self._members[x].parameter.shape))
            for x in names
        }

    def has_room_in(self, rows: Rows) -> bool:
        names = filter(self._members.__contains__, rows.states)
        return all(set(self.ranks_state(name)) <= set(rows.states[name]) for name in names)

    def _slot(self, name: str, state: State) -> Slot:
        stored = self._updated[name]
        parts = tuple((f"{part}.{state.key}", size) for part, size in stored.parts)
        return replace(stored, role=native.STATE, parts=parts, is_models=False, is_lazy=False)

    def bindings(self, updated: Mapping[str, Slot], rows: Rows) -> dict[str, Bound]:
        """The state that these parameters have, and that the ranks hold."""
        if updated.keys() != self._updated.keys():
            self._classes = self._updates = None
        self._counts = {}
        self._updated, self._rows, bound = updated, rows, {}
        for name in filter(self._members.__contains__, updated):
            member = self._members[name]
            for state in rows.states[name]:
                if isinstance(x := member.state.get(state.key), Tensor):
                    shape = member.parameter.shape if state.shape is None else state.shape
                    if x.shape != shape:
                        raise Error(
                            f"the optimizer's {state.key} of '{name}' has the shape "
                            f"{list(x.shape)}, not {list(shape)}"
                        )
                    bound[f"{name}.{state.key}"] = Bound(x, self._slot(name, state))
        self._remember()
        self._bound = set(bound)
        return bound

    def _new_tensor(self, name: str, state: State) -> tuple[str, Tensor, Slot]:
        member = self._members[name]
        parameter = member.parameter
        dtype = parameter.dtype if state.dtype == torch.float32 else state.dtype
        x = placeholder(
            parameter.shape if state.shape is None else state.shape, dtype, parameter.device
        )
        member.optimizer.state[parameter][state.key] = x
        self._ranks_keys.add((type(member.optimizer), state.key))
        self._bound.add(f"{name}.{state.key}")
        return f"{name}.{state.key}", x, self._slot(name, state)

    def _beside(self, member: _Member, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        group = member.optimizer.param_groups[member.group]
        is_beside = group.get("fused") or group.get("capturable")
        return x.to(member.parameter.device if is_beside else x.device, copy=True)

    def _write_state(
        self, name: str, after: Mapping[str, Any]
    ) -> Iterator[tuple[str, Tensor, Slot]]:
        member = self._members[name]
        state = member.optimizer.state[member.parameter] if after else member.state
        for key in state.keys() - after.keys():
            del state[key]
        for key, new in after.items():
            old = state.get(key)
            if isinstance(new, State):
                if f"{name}.{key}" not in self._bound or not isinstance(old, Tensor):
                    yield self._new_tensor(name, new)
            elif isinstance(old, Tensor) and _form(old) == _form(new):
                old.copy_(new)
            elif old is not new:
                state[key] = self._beside(member, new)

    def _write_class(
        self, names: list[str], after: Mapping[str, Any]
    ) -> Iterator[tuple[str, Tensor, Slot]]:
        """Most often only some counts change, and their tensors are known from the last step."""
        forms = {key: _form(x) for key, x in after.items()}
        known, counts = self._counts.get(names[0], (None, {}))
        if known == forms:
            for key, tensors in counts.items():
                torch._foreach_copy_(tensors, [after[key]] * len(tensors))
            return
        self._is_remembered = False
        for name in names:
            yield from self._write_state(name, after)
        if all(isinstance(x, State | Tensor) for x in after.values()):
            keys = (key for key, x in after.items() if isinstance(x, Tensor))
            counts = {key: [self._members[name].state[key] for name in names] for key in keys}
            self._counts[names[0]] = forms, counts

    def commit(self) -> Iterator[tuple[str, Tensor, Slot]]:
        """After a step that updated. Yields the tensors of state that are new."""
        updates, self._is_remembered = self.rehearse(), True
        with watching.plain():
            for names in (x for x in self._classes or () if x[0] in self._updated):
                yield from self._write_class(names, updates[names[0]].after)
        for optimizer, rehearsal in zip(self.torch, self._rehearsals, strict=True):
            for owner, key, value in rehearsal.changes:
                owner[key] = value
                if owner is vars(optimizer):
                    self._written[id(optimizer)].add(key)
        self._updates = None
        if self._is_remembered and not any(x.changes for x in self._rehearsals):
            self._last_scalars = [x.item() for x in self._scalars]
        else:
            self._remember()

    def note_step(self) -> None:
        for optimizer in self.torch:
            optimizer._opt_called = True  # or a scheduler would warn that it runs first

    def states(self) -> dict[str, dict[str, Any]]:
        """Each parameter's, with a State for each tensor that the ranks hold."""
        states = {name: self.host_state(name) for name in self._members}
        for name in self._updated:
            states[name] |= {x.key: x for x in self.ranks_state(name)}
        return {name: x for name, x in states.items() if x}

    def attributes(self) -> list[dict[str, Any]]:
        """Those that its steps have written."""
        return [{key: vars(x)[key] for key in sorted(self._written[id(x)])} for x in self.torch]

    def idle_states(self) -> dict[str, Tensor]:
        """Those of parameters that were updated once, and may be again. The ranks lack them."""
        return {
            f"{name}.{x.key}": member.state[x.key]
            for name, member in self._members.items()
            if name not in self._updated
            for x in self.ranks_state(name)
        }

    def restore(
        self, states: Mapping[str, Mapping[str, Any]], idle: Mapping[str, Tensor] | None
    ) -> Iterator[tuple[str, Tensor, Slot]]:
        """After a load. Yields the tensors of state that are new. Without `idle`, the
        parameters that are not updated keep theirs."""
        for name, member in self._members.items():
            if idle is None and name not in self._updated:
                continue
            old = member.optimizer.state.pop(member.parameter, {})
            for key, x in states.get(name, {}).items():
                own = member.optimizer.state[member.parameter]
                if not isinstance(x, State):
                    own[key] = self._beside(member, x)
                elif f"{name}.{key}" in self._bound and key in old:
                    own[key] = old[key]
                elif name in self._updated:
                    yield self._new_tensor(name, x)
        for path, x in (idle or {}).items():
            name, _, key = path.rpartition(".")
            if name not in self._updated and (found := self._members.get(name)):
                x = x if key == "step" else x.to(found.parameter.device)
                found.optimizer.state[found.parameter][key] = x
        self._classes = None
