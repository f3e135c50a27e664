"""Keeps PyTorch's tensors and their copies on the ranks alike, and copies only on demand.

Between steps each tensor is watched. A use fetches its trained values and makes it loose. The next
step feeds the loose tensors that were edited, and watches them again. A tensor that shares its
memory with another could be read or written through that one, so it stays loose, and is fetched
after every step.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from . import native, watching
from .errors import Error

SLICE_BYTES = 8 << 20


@dataclass(frozen=True)
class Slot:
    """Where the ranks keep a tensor."""

    role: int | None = None  # None for one that is compiled into the step
    parts: tuple[tuple[str, int], ...] = ()  # their names, and their sizes along `dim`
    dim: int = 0
    changes: bool = False  # in a step
    is_models: bool = False  # a parameter or a buffer
    is_lazy: bool = False  # its values came to the ranks from files, so PyTorch may lack them

    @property
    def is_state(self) -> bool:
        """Whether a load changes it."""
        return self.changes or self.role not in (None, native.INPUT)

    def needs_others(self, session: native.Session) -> bool:
        role = self.role if self.is_state or self.is_lazy else None
        return role is not None and any(session.needs_others(role, x) for x, _ in self.parts)

    def feed(self, session: native.Session, whole: Tensor) -> None:
        if self.role is None:
            return
        sizes = [size for _, size in self.parts]
        pieces = [whole] if len(sizes) == 1 else whole.split(sizes, self.dim)
        for (name, _), piece in zip(self.parts, pieces, strict=True):
            session.feed(self.role, name, piece)

    def feed_zeros(self, session: native.Session, like: Tensor) -> None:
        if all((self.role, name) in session.plan.tensors for name, _ in self.parts):
            self.feed(session, torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape))

    def fetch(
        self, session: native.Session, device: torch.device | str, alone: bool = False
    ) -> Tensor:
        if self.role is None:
            raise Error("the ranks do not hold this tensor")
        pieces = [session.fetch(self.role, name, device, alone) for name, _ in self.parts]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)

    def fetch_slices(self, session: native.Session, like: Tensor) -> Iterator[Tensor]:
        """Runs of rows, in order. Only rank 0 is sure to get their values."""
        if self.role is None or like.nbytes <= SLICE_BYTES:
            yield self.fetch(session, "cpu")
            return
        rows = max(SLICE_BYTES * len(like) // like.nbytes, 1)
        if self.dim == 0 and len(self.parts) > 1:
            stacked = [([name], size) for name, size in self.parts]
        else:
            stacked = [([name for name, _ in self.parts], len(like))]
        for names, size in stacked:
            for at in range(0, size, rows):
                count = min(rows, size - at)
                pieces = [session.fetch_slice(self.role, x, at, count) for x in names]
                yield pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


class Bound(NamedTuple):
    tensor: Tensor
    slot: Slot


@dataclass
class _Ranks:
    """What the watchers share. It refers to no tensor, so the session ends with the last one."""

    session: native.Session
    turns: native.Turns
    version: int = 0  # counts steps and loads
    loaded: int = 0  # the version that the last load made
    loose: set[str] = field(default_factory=set)


@dataclass
class _Watcher:
    ranks: _Ranks
    key: str
    slot: Slot
    version: int  # that the tensor has
    checksum: str | None = None  # of what the ranks have, while the tensor is not behind
    is_empty: bool = False  # the tensor lacks the values, whatever its version

    @property
    def is_behind(self) -> bool:
        if self.is_empty:
            return True
        if self.slot.changes:
            return self.version < self.ranks.version
        return self.slot.is_state and self.version < self.ranks.loaded

    def turn(self) -> AbstractContextManager[object]:
        turns = self.ranks.turns
        return nullcontext() if turns.is_forked and not self.is_behind else turns

    def checksum_of(self, tensor: Tensor) -> str | None:
        """On a GPU, feeding a tensor again is cheaper than finding out whether it has changed."""
        is_fed_again = self.slot.changes and self.slot.role is not None
        if is_fed_again and self.ranks.session.stays_on(tensor.device):
            return None
        return native.checksum(tensor)

    def take(self, tensor: Tensor, values: Tensor) -> None:
        _write(tensor, values)
        self.is_empty = False
        self.version, self.checksum = self.ranks.version, self.checksum_of(tensor)

    def on_use(self, tensor: Tensor, new_values: Callable[[], object] | None) -> None:
        if self.is_behind and new_values:
            if watching.is_placeholder(tensor):
                tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            new_values()
            self.version, self.checksum, self.is_empty = self.ranks.version, None, False
        elif self.is_behind:
            self.take(tensor, self._fetch_alone(tensor.device))
        self.ranks.loose.add(self.key)

    def _fetch_alone(self, device: torch.device) -> Tensor:
        session = self.ranks.session
        try:
            return self.slot.fetch(session, device, alone=True)
        except Error as error:
            advice = (
                "Call trainer.gather() in every process first"
                if str(error).startswith("other processes")
                else "Make the model and the optimizer again, and load a checkpoint"
            )
            raise Error(
                f"the trained values of '{self.key}' cannot be had: {error}. {advice}"
            ) from None


def _write(tensor: Tensor, values: Tensor) -> None:
    if watching.is_placeholder(tensor):
        tensor.data = values.to(tensor.device, tensor.dtype)
        return
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)
    torch.autograd.graph.increment_version(tensor)


def _is_same(bound: Bound | None, tensor: Tensor, slot: Slot) -> bool:
    return bound is not None and bound.tensor is tensor and bound.slot == slot


def _storage_of(tensor: Tensor) -> int:
    return int(watching.inner(tensor).untyped_storage()._cdata)


class Mirror:
    """Under a launcher, all processes make the same calls with the same keys, save the queries."""

    def __init__(self, session: native.Session, turns: native.Turns) -> None:
        self._ranks = _Ranks(session, turns)
        self._entries: dict[str, tuple[Tensor, _Watcher]] = {}
        self._sharers: Counter[int] = Counter()  # the known tensors of each storage
        self._gathered = {False: -1, True: -1}  # the version that all have, by Slot.is_models

    def __getitem__(self, key: str) -> Bound:
        tensor, watcher = self._entries[key]
        return Bound(tensor, watcher.slot)

    @property
    def is_bound(self) -> bool:
        return bool(self._entries)

    def _is_fetched(self, watcher: _Watcher) -> bool:
        return watcher.slot.needs_others(self._ranks.session) or watcher.is_behind

    def read(self, key: str) -> Tensor:
        """Its present values, which PyTorch's tensor does not keep. All processes call this."""
        tensor, watcher = self._entries[key]
        with watching.plain():
            if self._is_fetched(watcher):
                return watcher.slot.fetch(self._ranks.session, "cpu").to(tensor.dtype)
            return watching.inner(tensor).detach()

    def read_slices(self, key: str) -> Iterator[Tensor]:
        """As `read`, for rank 0 to write."""
        tensor, watcher = self._entries[key]
        if not self._is_fetched(watcher):
            return iter([self.read(key)])
        return (x.to(tensor.dtype) for x in watcher.slot.fetch_slices(self._ranks.session, tensor))

    def checksum(self, key: str) -> str | None:
        return self._entries[key][1].checksum

    def would_drop(self, tensors: Mapping[str, Bound]) -> bool:
        """Whether a tensor that still lacks its trained values is not among these."""
        return any(
            watcher.is_behind and not _is_same(tensors.get(key), tensor, watcher.slot)
            for key, (tensor, watcher) in self._entries.items()
        )

    def bind(self, tensors: Mapping[str, Bound]) -> None:
        """Those that are new count as edited. Those that go must have been gathered."""
        ranks, entries = self._ranks, {}
        for key, (tensor, watcher) in self._entries.items():
            new = tensors.get(key)
            if _is_same(new, tensor, watcher.slot):
                entries[key] = tensor, watcher
                continue
            self._release(key)
            ranks.loose.discard(key)
            if not new and watcher.slot.role == native.STATE:
                watcher.slot.feed_zeros(ranks.session, tensor)
        self._entries = entries
        for key, (tensor, slot) in tensors.items():
            if key not in entries:
                self.add(key, tensor, slot, is_behind=False)
                if slot.role is None and (not slot.is_models or ranks.session.processes == 1):
                    self._entries[key][1].checksum = native.checksum(tensor)
        with watching.unwatched():
            inners = [watching.inner(x.tensor) for x in tensors.values()]
            known = {x._cdata: x for own in inners for x in (own, own._base) if x is not None}
            self._sharers = Counter(map(_storage_of, known.values()))

    def add(self, key: str, tensor: Tensor, slot: Slot, is_behind: bool) -> None:
        watcher = _Watcher(self._ranks, key, slot, self._ranks.version, is_empty=is_behind)
        self._entries[key] = tensor, watcher
        if is_behind:
            watching.watch(tensor, watcher)
        else:
            self._ranks.loose.add(key)

    def _release(self, key: str) -> None:
        if key not in self._ranks.loose:
            watching.release(self._entries[key][0])

    def release(self, fetches: bool = True) -> None:
        """Leaves plain tensors, apart from those whose values cannot be had."""
        watching.drop_proxies()
        for key, (_, watcher) in self._entries.items():
            with suppress(Error):
                if fetches or not watcher.is_behind:
                    self._release(key)

    def loose(self) -> list[Tensor]:
        return [self._entries[key][0] for key in self._ranks.loose]

    def edited(self) -> set[str]:
        keys = set()
        for key in self._ranks.loose:
            tensor, watcher = self._entries[key]
            watching.release(tensor)  # from another trainer
            if watcher.checksum is None or watcher.checksum != watcher.checksum_of(tensor):
                keys.add(key)
        return keys

    def _has_alias(self, tensor: Tensor) -> bool:
        """Or a user outside Python, such as a scripted module, a graph or another process."""
        storage = _storage_of(tensor)
        sharers = torch._C._storage_Use_Count(storage) - 1  # less Python's storage object
        if sharers > self._sharers.get(storage, 1) or tensor._use_count() > 1:
            return True
        return bool(tensor.is_cpu and tensor.is_shared()) or watching.is_weakly_held(tensor)

    def aliased(self) -> set[str]:
        watching.drop_proxies()
        return {key for key in self._ranks.loose if self._has_alias(self._entries[key][0])}

    def anywhere(self, keys: set[str]) -> list[str]:
        """The keys of any process, in one order."""
        session, known = self._ranks.session, sorted(self._entries)
        if session.processes == 1:
            return sorted(keys)
        masks = session.all_gather([key in keys for key in known])
        return [key for key, *bits in zip(known, *masks, strict=True) if any(bits)]

    def _fetch(self, keys: Iterable[str]) -> None:
        session = self._ranks.session
        with watching.plain():
            for tensor, watcher in map(self._entries.__getitem__, keys):
                is_shared = watcher.slot.needs_others(session)
                if is_shared or watcher.is_behind:
                    values = watcher.slot.fetch(session, tensor.device, alone=not is_shared)
                    if watcher.is_behind:
                        with watching.opened(tensor):
                            watcher.take(tensor, values)

    def _ungathered(self, only_model: bool) -> list[str]:
        kinds = [x for x in (True, False) if self._gathered[x] != self._ranks.version]
        kinds = [x for x in kinds if x or not only_model]
        return sorted(key for key in self._entries if self[key].slot.is_models in kinds)

    def needs_others(self, only_model: bool = False) -> bool:
        """Whether all processes must take part in a gather."""
        slots = (self[key].slot for key in self._ungathered(only_model))
        return any(slot.needs_others(self._ranks.session) for slot in slots)

    def gather(self, only_model: bool = False) -> None:
        """Afterwards no process needs another to read these tensors."""
        self._fetch(self._ungathered(only_model))
        self._gathered |= dict.fromkeys({True, only_model}, self._ranks.version)

    def feed(self, keys: list[str]) -> list[str]:
        """Gives the ranks, and the other processes' tensors, rank 0's values. Returns the keys of
        those that were compiled into the step with other values."""
        session, outdated = self._ranks.session, []
        self._fetch(keys)
        for key in keys:
            tensor, watcher = self._entries[key]
            self._release(key)
            with watching.plain():
                slot = watcher.slot
                if session.processes > 1 and (slot.is_models or slot.changes):
                    first = session.from_first(tensor)
                    if native.checksum(first) != native.checksum(tensor):
                        _write(tensor, first)
                slot.feed(session, tensor)
                watcher.checksum = watcher.checksum_of(tensor)
            if slot.role is None:
                outdated.append(key)
        return outdated

    def outdate(self, keys: list[str]) -> None:
        """The ranks have changed these, outside a step."""
        for _, watcher in map(self._entries.__getitem__, keys):
            watcher.is_empty = True
        self._fetch(keys)

    def settle(self, aliased: list[str]) -> None:
        """Watches the loose tensors again, once nothing is edited."""
        ranks = self._ranks
        for key in ranks.loose - set(aliased):
            watching.watch(*self._entries[key])
            ranks.loose.remove(key)

    @contextmanager
    def changing(self, aliased: list[str], is_load: bool = False) -> Iterator[None]:
        """Around a step or a load, once nothing is edited. A refusal changes nothing."""
        ranks = self._ranks
        for tensor, watcher in map(self._entries.__getitem__, ranks.loose):
            if watcher.slot.role == native.PARAM and watcher.slot.changes:
                tensor.grad = None  # as zero_grad() would
        self.settle(aliased)
        before = ranks.version, ranks.loaded
        ranks.version += 1
        ranks.loaded = ranks.version if is_load else ranks.loaded
        try:
            yield
        except Error:
            ranks.version, ranks.loaded = before
            raise
        finally:
            if ranks.version > before[0]:
                self._fetch(aliased)
