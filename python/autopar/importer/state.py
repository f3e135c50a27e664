"""The Python objects that a forward pass can reach and change, as they were at one moment.

The walk starts at the model. It enters containers, modules, and the objects, classes, closures and
globals of the user's own code. The insides of installed libraries are their own affair.
"""

import argparse
import dataclasses
import enum
import functools
import itertools
import numbers
import operator
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..user_code import is_users

PLAIN = (numbers.Number, str, bytes, np.generic, type(None), torch.dtype, torch.device)
RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace)
MEMBERS = ("_modules", "_parameters", "_buffers")  # of a module, which gives them as attributes
MAX_ENTERED = 10_000  # more items than this are a data set
MAX_ARRAY_BYTES = 1 << 20
MAX_COMPARED_DEPTH = 6
ABSENT = object()


@dataclass
class Change:
    name: str
    key: Any  # in what holds it
    before: Any
    after: Any
    is_draw: bool  # from a random generator


@dataclass
class _Holder:
    """Something that can change, as a table of its parts."""

    name_of: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object] | None
    is_generator: bool = False
    table: dict[Any, Any] | None = None  # the very one, if there is one

    def __post_init__(self) -> None:
        self.saved = self.read()


@dataclass(frozen=True, eq=False)
class Place:
    """An attribute, an item or a variable. Its value may be ABSENT."""

    name: str
    key: Any
    holder: _Holder

    def read(self) -> Any:
        table = self.holder.table
        return (self.holder.read() if table is None else table).get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        holder = self.holder
        table = holder.read() if holder.table is None else holder.table
        if value is ABSENT and holder.table is not None:
            table.pop(self.key, None)
        else:
            table[self.key] = value
        if holder.table is None and holder.write:
            holder.write(table)


def _is_record(x: Any) -> bool:
    if type(x).__module__.partition(".")[0] == __name__.partition(".")[0]:
        return False  # a trainer, which the model's hooks know
    return isinstance(x, RECORDS) or dataclasses.is_dataclass(x) or is_users(type(x))


def _slots_of(x: Any) -> list[types.MemberDescriptorType]:
    kinds = (kind for kind in type(x).__mro__ if "__slots__" in vars(kind))
    members = (member for kind in kinds for member in vars(kind).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _fields_of(x: Any) -> list[Any]:
    slots = (getattr(x, slot.__name__, ABSENT) for slot in _slots_of(x))
    return [dict(getattr(x, "__dict__", {})), *slots]


def is_like(x: Any, y: Any, are_alike: Callable[[Any, Any], bool], depth: int = 0) -> bool:
    """Whether two values hold the same. `are_alike` judges tensors and opaque objects."""
    if x is y or depth > MAX_COMPARED_DEPTH:
        return True
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return are_alike(x, y)
    if type(x) is not type(y) or ABSENT is x or ABSENT is y:
        return False
    if isinstance(x, (*PLAIN, set, frozenset, enum.Enum, type)):
        return bool(x == y or (x != x and y != y))
    if isinstance(x, np.ndarray):
        return bool(x.shape == y.shape and x.tobytes() == y.tobytes())
    if isinstance(x, weakref.ref):
        x, y = [x()], [y()]
    elif isinstance(x, dict):
        x, y = list(x.items()), list(y.items())
    elif isinstance(x, types.FunctionType):
        return x.__code__ is y.__code__ and are_alike(x, y)
    elif not isinstance(x, list | tuple | deque):
        if not _is_record(x):
            return are_alike(x, y)
        x, y = _fields_of(x), _fields_of(y)
    return len(x) == len(y) and all(
        is_like(a, b, are_alike, depth + 1) for a, b in zip(x, y, strict=True)
    )


def _whole(
    name: str,
    read: Callable[[], Any],
    write: Callable[[Any], object] | None = None,
    is_generator: bool = False,
) -> _Holder:
    def put(saved: dict[int, Any]) -> None:
        now = read()
        is_made_anew = is_generator or isinstance(now, (*PLAIN, frozenset))
        if write and not (is_made_anew and is_like(saved[0], now, operator.is_)):
            write(saved[0])

    return _Holder(lambda _: name, lambda: {0: read()}, put if write else None, is_generator)


def _generator(name: str, x: Any) -> _Holder | None:
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return _whole(name, x.getstate, x.setstate, True)
    if isinstance(x, np.random.RandomState):
        return _whole(name, lambda: x.get_state(legacy=False), x.set_state, True)
    if isinstance(x, np.random.Generator):
        bits = x.bit_generator
        return _whole(name, lambda: bits.state, functools.partial(setattr, bits, "state"), True)
    if isinstance(x, torch.Generator):
        # As bytes, and past the trace, which would take the state for a tensor of the model.
        def read() -> bytes:
            with torch.utils._python_dispatch._disable_current_modes():
                return bytes(x.get_state().numpy())

        def write(state: bytes) -> None:
            with torch.utils._python_dispatch._disable_current_modes():
                x.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

        return _whole(name, read, write, True)
    return None


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _named(owner: Any, keys: list[str], prefix: str) -> _Holder:
    """Some globals, or the attributes of a class."""
    table = owner if isinstance(owner, dict) else vars(owner)
    put = operator.setitem if isinstance(owner, dict) else setattr
    remove = operator.delitem if isinstance(owner, dict) else delattr

    def write(saved: dict[str, Any]) -> None:
        for key in keys:
            if (value := saved.get(key, ABSENT)) is not table.get(key, ABSENT):
                remove(owner, key) if value is ABSENT else put(owner, key, value)

    return _Holder(prefix.__add__, lambda: {k: table[k] for k in keys if k in table}, write)


def _cell(name: str, cell: Any) -> _Holder:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # not assigned yet
            return ABSENT

    def write(value: Any) -> None:
        if value is ABSENT:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return _whole(name, read, write)


def _slot(name: str, x: Any, slot: types.MemberDescriptorType) -> _Holder:
    def write(value: Any) -> None:
        if value is ABSENT:
            slot.__delete__(x)
        else:
            slot.__set__(x, value)

    return _whole(name, lambda: getattr(x, slot.__name__, ABSENT), write)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names_in, inner))]


def _of_function(name: str, x: types.FunctionType) -> Iterator[_Holder]:
    yield _whole(name, lambda: vars(x).get("__wrapped__"))
    if not is_users(x):
        return
    for variable, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
        yield _cell(variable, cell)
    yield _whole(f"a default argument of {x.__name__}", lambda: (x.__defaults__, x.__kwdefaults__))
    yield _attributes(x.__name__, x)
    names = list(dict.fromkeys(_names_in(x.__code__)))
    yield _named(x.__globals__, names, "")
    for module in map(x.__globals__.get, names):
        if isinstance(module, types.ModuleType) and is_users(module):
            yield _named(vars(module), names, f"{module.__name__}.")


def _attributes(name: str, x: Any) -> _Holder:
    def name_of(key: str) -> str:
        return name if key in MEMBERS and isinstance(x, nn.Module) else f"{name}.{key}"

    return _Holder(
        name_of, lambda: dict(vars(x)), lambda saved: _refill(vars(x), saved), table=vars(x)
    )


def _contents(name: str, x: Any) -> _Holder | None:
    if isinstance(x, dict):

        def name_of(key: Any) -> str:
            return f"{name}.{key}" if isinstance(key, str) else f"{name}[{key!r}]"

        def write(saved: dict[Any, Any]) -> None:
            x.clear()
            for key, value in saved.items():
                x[key] = value

        return _Holder(name_of, lambda: dict(x.items()), write, table=x)
    if isinstance(x, list | deque | tuple):
        refill = None if isinstance(x, tuple) else lambda saved: _refill(x, saved.values())
        return _Holder(lambda i: f"{name}[{i}]", lambda: dict(enumerate(x)), refill)
    if isinstance(x, set):
        return _whole(name, lambda: frozenset(x), functools.partial(_refill, x))
    if isinstance(x, np.ndarray) and x.nbytes <= MAX_ARRAY_BYTES and x.flags.writeable:
        copy = x.copy()
        return _whole(name, x.tobytes, lambda _: np.copyto(x, copy))
    if isinstance(x, Tensor) and not x.is_inference():
        return _whole(name, lambda: x._version)
    return _position(name, x)


def _position(name: str, x: Any) -> _Holder | None:
    """Of an iterator, which cannot be wound back."""
    if isinstance(x, itertools.count):
        return _whole(name, lambda: repr(x))
    if isinstance(x, types.GeneratorType):
        frame = x.gi_frame
        return _whole(name, lambda: frame and (frame.f_lasti, dict(frame.f_locals)))
    if isinstance(x, itertools.cycle) and sys.version_info < (3, 14):  # which hides its position

        def position() -> tuple[int, int]:
            _, (items,), (saved, _) = cast(Any, x.__reduce__())
            return operator.length_hint(items), len(saved)

        return _whole(name, position)
    return _whole(name, lambda: operator.length_hint(x)) if isinstance(x, Iterator) else None


def _holders(name: str, x: Any) -> Iterator[_Holder]:
    if isinstance(x, types.FunctionType):
        yield from _of_function(name, x)
    elif isinstance(x, types.MethodType):
        yield _whole(name, lambda: x.__self__)
        yield _whole(name, lambda: x.__func__)
    elif isinstance(x, types.BuiltinMethodType):
        yield _whole(name, lambda: x.__self__)
    elif isinstance(x, functools.partial):
        yield _whole(name, lambda: (x.func, x.args, x.keywords))
    elif isinstance(x, property | staticmethod | classmethod):
        yield _whole(name, lambda: x.fget if isinstance(x, property) else x.__func__)
    elif isinstance(x, functools._lru_cache_wrapper):
        yield _whole(name, lambda: x.cache_info().misses, lambda _: x.cache_clear())
        yield _whole(name, lambda: x.__wrapped__)
    elif isinstance(x, type):
        for kind in filter(is_users, x.__mro__):
            yield _named(kind, list(vars(kind)), f"{kind.__name__}.")
    elif holder := _generator(name, x) or _contents(name, x):
        yield holder
    if not isinstance(x, type | Tensor | types.FunctionType | types.ModuleType) and _is_record(x):
        if isinstance(getattr(x, "__dict__", None), dict):
            yield _attributes(name, x)
        yield from (_slot(f"{name}.{slot.__name__}", x, slot) for slot in _slots_of(x))
        yield _whole(name, lambda: type(x))


class State:
    def __init__(self, model: nn.Module, keywords: Mapping[str, Any] | None = None) -> None:
        self._holders: list[_Holder] = []
        pending: deque[tuple[str, Any]] = deque([("model", model), *(keywords or {}).items()])
        pending.append(("Python's generator", random.getstate.__self__))  # type: ignore[attr-defined]
        pending.append(("NumPy's generator", np.random.mtrand._rand))
        pending.append(("PyTorch's generator", torch.default_generator))
        # Writes to these are in the traced graph.
        seen = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
        while pending:
            name, x = pending.popleft()
            if id(x) in seen:
                continue
            seen[id(x)] = x
            for holder in _holders(name, x):
                self._holders.append(holder)
                if not holder.is_generator and len(holder.saved) <= MAX_ENTERED:
                    parts = holder.saved.items()
                    pending += (
                        (holder.name_of(k), y) for k, y in parts if not isinstance(y, PLAIN)
                    )

    def changes(self) -> list[Change]:
        found = []
        for holder in self._holders:
            saved, now = holder.saved, holder.read()
            for key in saved | now:
                before, after = saved.get(key, ABSENT), now.get(key, ABSENT)
                if not is_like(before, after, operator.is_):
                    found.append(
                        Change(holder.name_of(key), key, before, after, holder.is_generator)
                    )
        return found

    def place(self, name: str, key: Any) -> Place | None:
        holders = (x for x in self._holders if x.write and not x.is_generator)
        return next((Place(name, key, x) for x in holders if x.name_of(key) == name), None)

    def restore(self) -> None:
        """Puts the very objects back, since the export leaves copies of a module's containers."""
        for holder in self._holders:
            if holder.write is None:
                continue
            saved, now = holder.saved, holder.read()
            if list(saved) != list(now) or any(map(operator.is_not, saved.values(), now.values())):
                holder.write(saved)


def assign(model: nn.Module, changes: list[Change]) -> None:
    """Makes the changes that a call of the model would make, once."""
    if changes:
        state = State(model)
        while changes:
            change = changes.pop()
            if place := state.place(change.name, change.key):
                place.write(change.after)


def find_places(
    model: nn.Module, keywords: Mapping[str, Any], keys: Mapping[str, Any]
) -> list[Place]:
    """`keys` are by name. What only a call of the model creates has no place yet."""
    if not keys:
        return []
    state = State(model, keywords)
    places = filter(None, itertools.starmap(state.place, keys.items()))
    buffers = {id(x._buffers) for x in model.modules()}  # which may hold only tensors
    return [x for x in places if id(x.holder.table) not in buffers]
