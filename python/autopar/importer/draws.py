"""Python's and NumPy's random numbers while a model is traced. A step could not draw them again.

Many models ask `if random.random() < layerdrop` even where the answer is always no, so a uniform
draw may be compared with a number outside its range. `state.py` notices all other draws.
"""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

from ..user_code import LIBRARIES, is_users
from .places import calling_line, refusal

ADVICE = "which a compiled step would never draw again. Draw it outside, and give it as an input"


class _Uniform:
    """Some number from `low` up to, but without, `high`."""

    def __init__(self, name: str, low: float = 0.0, high: float = 1.0) -> None:
        self._name, self._low, self._high = name, low, high

    def _refuse(self, *operands: Any, **options: Any) -> NoReturn:
        raise refusal(f"the model uses a number from {self._name}(), {ADVICE}")

    def __lt__(self, other: Any) -> bool:
        if not isinstance(other, int | float) or self._low < other < self._high:
            self._refuse()
        return other > self._low

    def __gt__(self, other: Any) -> bool:
        return not self < other

    __le__, __ge__ = __lt__, __gt__
    __torch_function__ = classmethod(lambda *_, **__: _Uniform("a random generator")._refuse())


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(_Uniform, f"__{_name}__", _Uniform._refuse)
    setattr(_Uniform, f"__r{_name}__", _Uniform._refuse)
for _name in "eq ne neg abs bool float int index round array".split():
    setattr(_Uniform, f"__{_name}__", _Uniform._refuse)


@contextmanager
def _replaced(module: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """For this thread alone. The stand-in gives None to leave a call to the original."""
    original = getattr(module, name)
    thread: int | None = threading.get_ident()

    def function(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            if (result := stand_in(f"{module.__name__}.{name}", *args, **kwargs)) is not None:
                return result
        return original(*args, **kwargs)

    setattr(module, name, function)
    try:
        yield
    finally:
        thread = None  # a module that was imported meanwhile may keep the function
        setattr(module, name, original)


def _unit(name: str, *args: Any, **kwargs: Any) -> _Uniform | None:
    return None if args or kwargs else _Uniform(name)


def _ranged(name: str, *args: Any, **kwargs: Any) -> _Uniform | None:
    is_plain = len(args) in (0, 2) and all(isinstance(x, int | float) for x in args)
    return _Uniform(name, *sorted(args)) if is_plain and not kwargs else None


def _unseeded(name: str, seed: Any = None) -> None:
    """A library may make a generator when the trace first imports it."""
    if seed is None and not calling_line()[0].startswith(LIBRARIES):
        raise refusal(f"the model draws a number from {name}(), {ADVICE}")


def _from_the_system(name: str, size: int) -> None:
    """Libraries also name things with it."""
    if is_users(sys._getframe(2).f_code):
        _unseeded(name)


def _seeding(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise refusal(f"the model calls {name}(), which has no effect on a compiled step's dropout")


@contextmanager
def watched_draws() -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, stand_in in [
            (random, "random", _unit),
            (random, "uniform", _ranged),
            (np.random, "random", _unit),
            (np.random, "rand", _unit),
            (np.random, "uniform", _ranged),
            (np.random, "default_rng", _unseeded),
            (random.Random, "seed", lambda name, _, a=None, *rest, **__: _unseeded(name, a)),
            (random.SystemRandom, "random", lambda name, *_: _unseeded(name)),
            (random.SystemRandom, "getrandbits", lambda name, *_: _unseeded(name)),
            (os, "urandom", _from_the_system),
            (torch, "manual_seed", _seeding),
            (torch, "set_rng_state", _seeding),
        ]:
            stack.enter_context(_replaced(module, name, stand_in))
        yield
