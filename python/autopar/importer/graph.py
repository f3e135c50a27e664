"""A program while it is imported: values that point to their operands."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float

NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
# The dtype in which a program holds each of PyTorch's.
HELD_AS = {dtype: dtype for dtype in (torch.float32, torch.bfloat16, torch.bool)} | dict.fromkeys(
    (*NARROW_INTEGERS, torch.int32, torch.int64), torch.int64
)
NO_FIXED_SHAPE = "keep the shape, and mask the elements with torch.where"


class Unsupported(Exception):
    """This use of an op cannot be imported. The text completes the op's name."""

    def __init__(self, detail: str = "", advice: str = "") -> None:
        super().__init__(detail)
        self.advice = advice


@dataclass(frozen=True)
class Origin:
    scope: str = ""
    file: str = ""
    line: int = 0
    order: int = 0  # of the PyTorch op in the model
    keeps_f32: bool = False  # under amp


@dataclass(eq=False, repr=False)
class Value:
    """The result of the op `ap.<op>`, or else an "argument", a "constant" or a "view"."""

    op: str
    shape: Shape
    dtype: torch.dtype
    operands: tuple["Value", ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(self.dtype.is_floating_point)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_computed(self) -> bool:
        return self.op not in ("argument", "constant")

    @property
    def data(self) -> torch.Tensor:
        """Of a constant."""
        return self.attrs["data"]

    def become(self, other: "Value") -> None:
        """Makes all users of this value compute `other` instead."""
        self.op, self.operands, self.attrs = other.op, other.operands, other.attrs
        for operand in self.operands:
            stamp(operand, self.origin)

    def __add__(self, other: "Operand") -> "Value":
        return binary("add", self, other)

    def __radd__(self, other: Number) -> "Value":
        return binary("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return binary("sub", self, other)

    def __rsub__(self, other: Number) -> "Value":
        return binary("sub", operand_like(self, other), self)

    def __mul__(self, other: "Operand") -> "Value":
        if isinstance(other, Value) or not self.is_float:
            return binary("mul", self, other)
        # A factor stays f32 beside bf16, as in PyTorch.
        return self if other == 1 else unary("scale", self, factor=float(other))

    def __rmul__(self, other: Number) -> "Value":
        return self * other

    def __truediv__(self, other: "Operand") -> "Value":
        return binary("div", self, other)

    def __rtruediv__(self, other: Number) -> "Value":
        return binary("div", operand_like(self, other), self)

    def __neg__(self) -> "Value":
        return unary("neg", self)


Operand: TypeAlias = Value | Number


@contextmanager
def plain_torch() -> Iterator[None]:
    """Constants are computed on the CPU and in their own dtypes, whatever the caller has set."""
    has_modes = torch._C._len_torch_function_stack()  # as a default device is, which slows each op
    with torch.device("cpu") if has_modes else nullcontext(), torch.autocast("cpu", enabled=False):
        yield


def leaves_of(x: Any) -> list[Any]:
    """Of an op's arguments or results. Each new shape asks for every op, and pytree is slow."""
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(x, leaves.append)
    return leaves


def held_as(dtype: torch.dtype) -> torch.dtype:
    if dtype not in HELD_AS:
        raise Unsupported(f"on {dtype}", "compute in float32 or bfloat16")
    return HELD_AS[dtype]


def compact(data: torch.Tensor) -> torch.Tensor:
    """The least tensor of the same rank that broadcasts to `data`."""
    for is_free in (True, False):
        for dim, size in enumerate(data.shape):
            if size > 1 and (data.stride(dim) == 0 if is_free else _repeats(data, dim)):
                data = data.narrow(dim, 0, 1)
    return data


def _repeats(data: torch.Tensor, dim: int) -> bool:
    first = data.narrow(dim, 0, 1)
    return bool(first.equal(data.narrow(dim, 1, 1)) and first.expand_as(data).equal(data))


def constant(data: torch.Tensor) -> Value:
    """Its dtype may be any, until an op of the program reads it."""
    return Value("constant", tuple(data.shape), data.dtype, attrs={"data": data})


def filled(shape: Sequence[int], number: Number, dtype: torch.dtype) -> Value:
    scalar = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
    return constant(scalar.to(dtype).expand(tuple(shape)))


def positions(shape: Shape, dim: int) -> Value:
    """The indices along one dim, in a shape that broadcasts to `shape`."""
    sizes = [size if i == dim else 1 for i, size in enumerate(shape)]
    return constant(torch.arange(shape[dim]).reshape(sizes))


def operand_like(like: Value, x: Operand) -> Value:
    return x if isinstance(x, Value) else filled((), x, like.dtype)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    if x.shape == tuple(shape):
        return x
    if x.is_constant:
        return constant(x.data.expand(tuple(shape)))
    return Value("broadcast", tuple(shape), x.dtype, (unbroadcast(x),))


def unbroadcast(x: Value) -> Value:
    """A value that broadcasts to `x`."""
    if x.is_constant:
        return constant(compact(x.data))
    return x.operands[0] if x.op == "broadcast" else x


def unary(op: str, x: Value, **attrs: Any) -> Value:
    return Value(op, x.shape, x.dtype, (x,), attrs)


@functools.lru_cache(maxsize=1024)
def _broadcast_shape(*shapes: Shape) -> Shape:
    return tuple(torch.broadcast_shapes(*shapes))


def _elementwise(op: str, dtype: torch.dtype, *operands: Value, **attrs: Any) -> Value:
    shape = _broadcast_shape(*(x.shape for x in operands))
    operands = tuple(map(unbroadcast, operands))
    least = _broadcast_shape(*(x.shape for x in operands))
    return broadcast(Value(op, least, dtype, operands, attrs), shape)


def binary(op: str, x: Value, y: Operand) -> Value:
    return _elementwise(op, x.dtype, x, operand_like(x, y))


def compare(kind: str, x: Value, y: Operand) -> Value:
    return _elementwise("compare", torch.bool, x, operand_like(x, y), kind=kind)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """Where both choices are numbers, the result is f32."""
    dtype = next((x.dtype for x in (then, otherwise) if isinstance(x, Value)), torch.float32)
    choices = (x if isinstance(x, Value) else filled((), x, dtype) for x in (then, otherwise))
    return _elementwise("select", dtype, condition, *choices)


def cast(x: Operand, dtype: torch.dtype) -> Value:
    dtype = held_as(dtype)
    if not isinstance(x, Value):
        return filled((), x, dtype)
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return broadcast(constant(compact(x.data).to(dtype)), x.shape)
    if x.op in ("view", "broadcast"):
        return Value(x.op, x.shape, dtype, (cast(x.operands[0], dtype),), x.attrs)
    return Value("cast", x.shape, dtype, (x,))


def saturating_cast(x: Value, dtype: torch.dtype) -> Value:
    """What is finite stays so, such as the least f32 in a mask."""
    if (x.dtype, dtype) != (torch.float32, torch.bfloat16):
        return cast(x, dtype)
    limit, size = torch.finfo(dtype).max, unary("abs", x)
    is_beyond = binary("min", compare("gt", size, limit), compare("ne", size, torch.inf))
    return cast(select(is_beyond, select(compare("gt", x, 0), limit, -limit), x), dtype)


def stop_gradient(x: Value) -> Value:
    if x.is_constant or not x.is_float or x.op == "stop_gradient":
        return x
    return unary("stop_gradient", x)


def reduce(kind: str, x: Value, dims: Iterable[int], keep_dims: bool = False) -> Value:
    reduced = sorted({dim % x.rank for dim in dims}) if x.rank else []
    if not reduced:
        return x
    shape = tuple(
        1 if dim in reduced else size
        for dim, size in enumerate(x.shape)
        if keep_dims or dim not in reduced
    )
    attrs = {"kind": kind, "dims": reduced, "keep_dims": keep_dims}
    return Value("reduce", shape, x.dtype, (x,), attrs)


def reduce_all(kind: str, x: Value) -> Value:
    return reduce(kind, x, range(x.rank))


def stamp(value: Value, origin: Origin | None) -> None:
    """Gives an origin to the value, and to all that it is made of, where there is none yet."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value.origin is None:
            value.origin = origin
            pending += value.operands


def in_order(
    results: Iterable[Value], is_wanted: Callable[[Value], bool] = lambda _: True
) -> list[Value]:
    """The values that the results need, each after its operands and else in the model's order."""

    def walk(starts: Iterable[Value]) -> list[Value]:
        done: dict[Value, None] = {}
        for start in starts:
            path = [start]
            while path:
                waiting = [x for x in reversed(path[-1].operands) if x not in done and is_wanted(x)]
                if waiting:
                    path += waiting
                else:
                    done[path.pop()] = None
        return list(done)

    results = list(filter(is_wanted, results))
    computed = (value for value in walk(results) if value.is_computed)
    return walk([*sorted(computed, key=lambda value: (value.origin or Origin()).order), *results])
