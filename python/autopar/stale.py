"""What `forward` stores and never reads back, such as attention weights, a step does not compute.

The older value must not pass for the step's, so a marker takes its place, whose every use raises.
The markers are lifted during the trainer's own calls, which thus see the model as it was traced.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch.utils import _pytree as pytree

from .errors import Error
from .importer.state import Place

OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()
USES = (
    "bool float int index len iter getitem contains call neg abs lt le gt ge eq ne format".split()
)


class NotComputed:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which autopar's step does not compute>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            f"a compiled step does not compute '{self._name}', which the model's forward only "
            "stores. Copy it into a buffer, name it in outputs=, or call the model"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # which libraries probe for
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model has None."""
        return type(None), ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        next(x for x in leaves if isinstance(x, cls))._refuse()


for _use in (*USES, "array", *OPERATORS, *(f"r{x}" for x in OPERATORS)):
    setattr(NotComputed, f"__{_use}__", NotComputed._refuse)


class Stale:
    def __init__(self) -> None:
        self._older: dict[Place, Any] = {}  # of the places that have a marker
        self._wanted: list[Place] = []

    def add(self, places: Iterable[Place]) -> None:
        """Inside `lifted`."""
        self._wanted += places

    @contextmanager
    def lifted(self) -> Iterator[None]:
        for place, older in self._older.items():
            if isinstance(place.read(), NotComputed):  # or the model has been called since
                place.write(older)
                self._wanted.append(place)
        self._older = {}
        try:
            yield
        finally:
            for place in self._wanted:
                if not isinstance(older := place.read(), NotComputed):
                    self._older[place] = older
                    place.write(NotComputed(place.name))
            self._wanted = []
