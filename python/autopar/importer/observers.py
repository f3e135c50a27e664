"""Finds the forward hooks that give nothing back, as those do that log."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn

TABLES = ("_forward_pre_hooks", "_forward_hooks")
# Their hooks are a part of how their models work.
FRAMEWORKS = ("torch", "transformers", "peft", "accelerate")


class Observer(NamedTuple):
    code: Hashable  # which the hooks on many modules may share
    owner: str


def _code_of(hook: Any) -> Hashable:
    while isinstance(hook, functools.partial):
        hook = hook.func
    if str(getattr(hook, "__module__", "")).partition(".")[0] in FRAMEWORKS:
        return None
    code: Hashable = getattr(hook, "__code__", None) or hook.__class__
    return code


def _noting(hook: Callable[..., Any], note: Callable[[], object]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (result := hook(*args, **kwargs)) is None:
            note()
        return result

    vars(call)["__wrapped__"] = hook  # for the walk of its state
    return call


@contextmanager
def _replacing(model: nn.Module, replace: Callable[[Any, Observer], Any]) -> Iterator[None]:
    tables = [("all modules", getattr(nn.modules.module, f"_global{x}")) for x in TABLES]
    for name, module in model.named_modules():
        tables += [(f"'{name}'" if name else "the model", getattr(module, x)) for x in TABLES]
    with ExitStack() as stack:
        for owner, table in tables:
            for key, hook in list(table.items()):
                if code := _code_of(hook):
                    stack.callback(operator.setitem, table, key, hook)
                    table[key] = replace(hook, Observer(code, owner))
        yield


@contextmanager
def finding_observers(model: nn.Module) -> Iterator[list[Observer]]:
    """Gives them as they are called."""
    found: list[Observer] = []
    with _replacing(model, lambda hook, x: _noting(hook, functools.partial(found.append, x))):
        yield found


@contextmanager
def muting(model: nn.Module, code: Hashable) -> Iterator[None]:
    with _replacing(model, lambda hook, x: (lambda *_, **__: None) if x.code is code else hook):
        yield
