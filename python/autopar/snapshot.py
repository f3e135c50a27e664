"""The Python values that a trace may have depended on: modes, attributes, hooks, closures, globals.

The check before each step only compares identities, in loops that run in C. When an object has
been replaced, the model is walked again, and the values are compared.
"""

import argparse
import dis
import functools
import itertools
import numbers
import operator
import os
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import watching
from .importer import identity_of
from .importer.gradients import is_hooked
from .user_code import is_users

PLAIN = (numbers.Number, str, bytes, np.generic, type(None), torch.dtype, torch.device, range)
RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
OPAQUE = (types.ModuleType, torch.utils.data.DataLoader)  # no input of a forward pass
MEMBERS = ("_parameters", "_buffers", "_modules")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
ALWAYS_READ = frozenset({*MEMBERS, *CALL_HOOKS, "__call__", "__getattr__", "__getattribute__"})
EVERYTHING = "*"
ABSENT = object()


@contextmanager
def recording_reads() -> Iterator[set[str]]:
    """The names that are looked up on any module. Logs and counters that are kept on a model, but
    that its forward pass never reads, then cost no new trace."""
    names = set(ALWAYS_READ)

    def read(module: nn.Module, name: str) -> Any:
        if name != "__dict__":
            names.add(name)
        elif is_users(sys._getframe(1).f_code):
            names.add(EVERYTHING)
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = read
    try:
        yield names
    finally:
        del nn.Module.__getattribute__


class Identities:
    """Whether some collections still hold the very objects that they held."""

    def __init__(
        self, collections: Iterable[Any], probes: Iterable[Callable[[], object]] = ()
    ) -> None:
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        for each in collections:
            view = each.values() if isinstance(each, Mapping) else each
            self._filled.append(view) if each else self._empty.append(each)
        self._probes = list(probes)
        self._objects = self._now()

    def _now(self) -> list[object]:
        return [*itertools.chain.from_iterable(self._filled), *[x() for x in self._probes]]

    def hold(self) -> bool:
        now = self._now()
        is_alike = len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))
        return is_alike and not any(self._empty)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it reads, and all of its names."""
    read = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for inner in (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        read, names = read + inner[0], names + inner[1]
    return read, names


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT


def _is_record(x: Any) -> bool:
    package = type(x).__module__.partition(".")[0]
    if isinstance(x, OPAQUE) or package == __package__:
        return False
    return isinstance(x, RECORDS) or package not in sys.stdlib_module_names - {"__main__"}


class _Walk:
    def __init__(self, model: nn.Module, keywords: Mapping[str, Any], reads: set[str]) -> None:
        self.values: dict[str, Any] = {}  # by path; equal for objects that trace alike
        self.collections: list[Any] = []
        self.probes: list[Callable[[], object]] = []
        self.arrays: list[Any] = []
        self.parameters = list(model.parameters())
        self._reads = reads
        self._registered: dict[int, str] = {}
        ties: dict[Any, str] = {}
        for name, x in itertools.chain(model.named_parameters(), model.named_buffers()):
            self._registered[id(x)] = ties.setdefault(identity_of(x), name)
        self._seen: dict[int, tuple[str, Any]] = {}
        self._pending: deque[tuple[str, Any]] = deque([("model", model), *keywords.items()])
        for name in CALL_HOOKS:
            self._pending.append((f"_global{name}", getattr(nn.modules.module, f"_global{name}")))
        while self._pending:
            path, x = self._pending.popleft()
            while path in self.values:
                path += "'"
            self.values[path] = self._visit(path, x)

    def _visit(self, path: str, x: Any) -> Any:
        if isinstance(x, PLAIN):
            return type(x), x if x == x else "NaN"
        if isinstance(x, Tensor):
            return self._tensor(path, x)
        if isinstance(x, tuple | frozenset):
            self._pending += ((f"{path}[{i}]", item) for i, item in enumerate(x))
            return type(x), len(x)
        if id(x) in self._seen:
            return self._seen[id(x)][0]
        self._seen[id(x)] = path, x
        if isinstance(x, np.ndarray):
            self.arrays.append(x)
            return x.dtype, x.shape, hash(x.tobytes())
        if isinstance(x, nn.Module):
            return self._module(path, x)
        if isinstance(x, dict | list | deque | set):
            return self._collection(path, x)
        return self._other(path, x)

    def _tensor(self, path: str, x: Tensor) -> Any:
        if name := self._registered.get(id(x)):
            return name, x.shape, x.dtype, x.requires_grad, is_hooked(x)
        if watching.inner(x).grad_fn:  # as the weight that a hook computes before each call
            return Tensor
        self._seen.setdefault(id(x), (path, x))
        return id(x)

    def path_of(self, x: object) -> str | None:
        return self._seen.get(id(x), (None,))[0]

    def _collection(self, path: str, x: Any) -> Any:
        self.collections.append(x)
        if not isinstance(x, dict):
            self._pending += ((f"{path}[{i}]", item) for i, item in enumerate(x))
            return type(x), len(x)
        self._pending += ((f"{path}[{key!r}]", item) for key, item in x.items())
        return type(x), [key if isinstance(key, PLAIN) else id(key) for key in x]

    def _is_read(self, name: str) -> bool:
        return name in self._reads or EVERYTHING in self._reads

    def _module(self, path: str, x: nn.Module) -> Any:
        self.collections.append(vars(x))
        order = []
        for name, value in vars(x).items():
            if name in MEMBERS:
                self.collections.append(value)
                self._pending += ((f"{path}.{key}", member) for key, member in value.items())
                order += list(value)
            elif name in CALL_HOOKS:  # whose keys differ from one registration to the next
                self.collections.append(value)
                self._pending += ((f"{path}.{name}[{i}]", y) for i, y in enumerate(value.values()))
            elif self._is_read(name):
                self._pending.append((f"{path}.{name}", value))
        self._class(type(x), self._is_read)
        return type(x), order

    def _class(self, x: type, is_read: Callable[[str], bool]) -> None:
        for kind in x.__mro__:
            if id(kind) not in self._seen and kind not in (nn.Module, object):
                self._seen[id(kind)] = kind.__qualname__, kind
                self.collections.append(vars(kind))
                members = ((key, y) for key, y in vars(kind).items() if is_read(key))
                self._pending += ((f"{kind.__qualname__}.{key}", y) for key, y in members)

    def _probe(self, path: str, read: Callable[..., Any], *arguments: Any) -> None:
        self.probes.append(functools.partial(read, *arguments))
        self._pending.append((path, read(*arguments)))

    def _probe_environment(self, code: types.CodeType) -> None:
        """Any string in the code may name a variable. Interned, equal values are one object."""
        for name in (x for x in code.co_consts if isinstance(x, str) and x.isidentifier()):
            self._probe(f"${name}", lambda x: x in os.environ and sys.intern(os.environ[x]), name)

    def _function(self, x: types.FunctionType) -> None:
        if not is_users(x.__code__):
            self._pending.append((f"{x.__qualname__}.__wrapped__", vars(x).get("__wrapped__")))
            return
        self._pending.append((f"{x.__qualname__}'s defaults", (x.__defaults__, x.__kwdefaults__)))
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            self._probe(name, _contents, cell)
        read, names = _names_in(x.__code__)
        if {"environ", "getenv"} & set(names):
            self._probe_environment(x.__code__)
        for name in dict.fromkeys(read):
            self._probe(name, x.__globals__.get, name)
            module = x.__globals__.get(name)
            if isinstance(module, types.ModuleType) and is_users(module):
                for inner in filter(vars(module).__contains__, names):
                    self._probe(f"{name}.{inner}", vars(module).get, inner)

    def _other(self, path: str, x: Any) -> Any:
        if isinstance(x, types.FunctionType):
            self._function(x)
            return x.__code__ if is_users(x.__code__) else id(x)
        if isinstance(x, types.MethodType):
            self._pending.append((path, (x.__self__, x.__func__)))
        elif isinstance(x, functools.partial):
            self._pending.append((path, (x.func, x.args, x.keywords)))
        elif isinstance(x, property | staticmethod | classmethod):
            self._pending.append((path, x.fget if isinstance(x, property) else x.__func__))
        elif isinstance(x, type):
            if is_users(x):
                del self._seen[id(x)]
                is_module = issubclass(x, nn.Module)
                self._class(x, self._is_read if is_module else _is_used_by_instances)
                self._seen[id(x)] = path, x
            return id(x)
        elif isinstance(x, torch.optim.Optimizer):
            self.collections += (vars(x), x.param_groups, *x.param_groups)
            groups = [{k: y for k, y in group.items() if k != "params"} for group in x.param_groups]
            self._pending.append((f"{path}.param_groups", groups))
        else:
            if _is_record(x):
                self._record(path, x)
            return id(x)
        return type(x)

    def _record(self, path: str, x: Any) -> None:
        if isinstance(attributes := getattr(x, "__dict__", None), dict):
            self.collections.append(attributes)
            self._pending += ((f"{path}.{name}", y) for name, y in attributes.items())
        if is_users(type(x)):
            self._class(type(x), _is_used_by_instances)
            for name, member in (y for kind in type(x).__mro__ for y in vars(kind).items()):
                if isinstance(member, types.MemberDescriptorType):
                    self._probe(f"{path}.{name}", getattr, x, name, None)


def _is_used_by_instances(name: str) -> bool:
    return not name.startswith("__") or name in ("__call__", "__getitem__", "__getattr__")


class Snapshot:
    def __init__(self, model: nn.Module, keywords: Mapping[str, Any], reads: set[str]) -> None:
        """`keywords` are the model's arguments that are no tensors."""
        self._model, self._keywords, self._reads = model, keywords, reads
        self._first = self._walk = self._walk_again()
        self._remember()
        self.path_of = self._first.path_of

    def _walk_again(self) -> _Walk:
        with watching.unwatched():
            return _Walk(self._model, self._keywords, self._reads)

    def _marks(self) -> list[Any]:
        with watching.unwatched():
            is_trained = list(map(operator.attrgetter("requires_grad"), self._walk.parameters))
        return [is_trained, *(hash(x.tobytes()) for x in self._walk.arrays)]

    def _remember(self) -> None:
        self._identities = Identities(self._walk.collections, self._walk.probes)
        self._last_marks = self._marks()

    def is_untouched(self) -> bool:
        """Quick. It misses edits of tensors, which the mirror sees."""
        return self._identities.hold() and self._marks() == self._last_marks

    def difference(self) -> str | None:
        """The path of something that has another value now."""
        walk = self._walk_again()
        old, new = self._first.values, walk.values
        if old != new:
            return next(x for x in new | old if old.get(x, ABSENT) != new.get(x, ABSENT))
        self._walk = walk
        self._remember()
        return None
