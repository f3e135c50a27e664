"""The sizes of a symbolic trace, for one batch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Max, Min

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Sympy's own would first try to simplify.
INTEGER_RULES: dict[type, Any] = {sympy.Add: sum, sympy.Mul: math.prod, Min: min, Max: max}
GEOMETRY = "_autopar_geometry"


class _Unbound(Exception):
    """It depends on a tensor's values."""


def _given_sizes(exported: ExportedProgram) -> list[Any]:
    inputs = set(exported.graph_signature.user_inputs)
    nodes = (x for x in exported.graph.find_nodes(op="placeholder") if x.name in inputs)
    return [size for node in nodes for size in node.meta["val"].shape]


class Conditions:
    """What the model and PyTorch have assumed of the sizes while they were traced."""

    def __init__(self, exported: ExportedProgram) -> None:
        self._given = _given_sizes(exported)
        self._symbols = [x.node for x in self._given if isinstance(x, torch.SymInt)]
        self._guards: list[Any] = []
        self._ranges: Mapping[Any, Any] = {}
        for environment in {x.shape_env for x in self._symbols}:
            checks = (x for each in environment.deferred_runtime_asserts.values() for x in each)
            self._guards += [x.expr for x in (*environment.guards, *checks)]
            self._ranges = environment.var_to_range

    def bind(self, shapes: Sequence[Sequence[int]]) -> "Sizes | None":
        """None if the trace does not hold for inputs of these shapes."""
        pairs = list(zip(self._given, (size for shape in shapes for size in shape), strict=True))
        # The symbol that a size began as, before any guard made it equal to another.
        bound = {x.node._expr: n for x, n in pairs if isinstance(x, torch.SymInt)}
        bound = {x: sympy.Integer(n) for x, n in bound.items() if isinstance(x, sympy.Symbol)}
        sizes = Sizes(bound)
        try:
            holds = (
                all(n in self._ranges[x] for x, n in bound.items())
                and all(sizes.number(x) == n for x, n in pairs)
                and all(sizes.value(x) for x in self._guards if x.free_symbols <= bound.keys())
            )
        except (_Unbound, ZeroDivisionError):
            return None
        return sizes if holds else None


class Sizes:
    def __init__(self, bound: Mapping[Any, Any]) -> None:
        self._bound = bound
        self.value = functools.cache(functools.partial(_evaluate, bound))
        self._tensor = functools.cache(functools.partial(_shaped, self.value))

    def number(self, x: Any) -> Any:
        return x.node.pytype(self.value(x.node.expr)) if isinstance(x, SYMBOLS) else x

    def _fixed(self, x: Any) -> Any:
        try:
            if not isinstance(x, Tensor):
                return self.number(x)
            if not x._has_symbolic_sizes_strides:
                return x
            return self._tensor(*_geometry_of(x))
        except _Unbound:
            return x

    def result_of(self, node: fx.Node) -> Any:
        """The node's fake result, with numbers for its sizes."""
        fake = node.meta.get("val")
        if not self._bound:
            return fake
        return self._fixed(fake) if isinstance(fake, Tensor) else pytree.tree_map(self._fixed, fake)


def _geometry_of(x: Tensor) -> tuple[tuple[Any, ...], torch.dtype]:
    """Its sizes, its strides and its offset. Kept, since each new shape asks again."""
    if GEOMETRY not in vars(x):
        numbers = *x.shape, *x.stride(), x.storage_offset()
        expressions = tuple(n.node.expr if isinstance(n, torch.SymInt) else n for n in numbers)
        vars(x)[GEOMETRY] = expressions, x.dtype
    return vars(x)[GEOMETRY]  # type: ignore[no-any-return]


def _evaluate(bound: Mapping[Any, Any], expression: Any) -> Any:
    if combine := INTEGER_RULES.get(type(expression)):
        terms = [_evaluate(bound, x) for x in expression.args]
        if all(x.is_Integer for x in terms):
            return sympy.Integer(combine(map(int, terms)))
    value = expression.xreplace(bound)
    if value.free_symbols:
        raise _Unbound
    return value


def _shaped(value: Callable[[Any], Any], geometry: Sequence[Any], dtype: torch.dtype) -> Tensor:
    *numbers, offset = (x if isinstance(x, int) else int(value(x)) for x in geometry)
    shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return torch.empty(1 << 56, dtype=dtype, device="meta").as_strided(shape, strides, offset)


FIXED = Sizes({})
