"""Finds the user's forward hooks that give nothing back, as those do that log."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..user_code import is_users

TABLES = ("_forward_pre_hooks", "_forward_hooks")


def _is_users_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    code = getattr(hook, "__code__", None)
    return hook is print or is_users(code or type(hook))


def _noting(hook: Callable[..., Any], note: Callable[[], object]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (result := hook(*args, **kwargs)) is None:
            note()
        return result

    vars(call)["__wrapped__"] = hook  # for the walk of its state
    return call


@contextmanager
def finding_observers(model: nn.Module) -> Iterator[dict[str, None]]:
    """Gives their descriptions, as they are called."""
    found: dict[str, None] = {}
    tables = [("all modules", getattr(nn.modules.module, f"_global{x}")) for x in TABLES]
    for name, module in model.named_modules():
        tables += [(f"'{name}'" if name else "the model", getattr(module, x)) for x in TABLES]
    with ExitStack() as stack:
        for owner, table in tables:
            for key, hook in list(table.items()):
                if _is_users_hook(hook):
                    text = f"the logging of a forward hook on {owner}"
                    stack.callback(operator.setitem, table, key, hook)
                    table[key] = _noting(hook, functools.partial(found.setdefault, text))
        yield found
