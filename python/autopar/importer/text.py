"""Writes a program as MLIR."""

import functools
import hashlib
import math
import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import views
from .graph import HELD_AS, Origin, Shape, Value, compact, in_order, plain_torch
from .precision import marked_values
from .program import Kind, Program, Source

ELEMENT_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.int64: "i64", torch.bool: "i1"}


def _type(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{ELEMENT_TYPES[HELD_AS[dtype]]}>"


@functools.lru_cache(maxsize=4096)
def _quoted(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    return (
        '"'
        + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
        + '"'
    )


def _literal(number: Any, dtype: torch.dtype = torch.float64) -> str:
    if isinstance(number, list):
        return f"[{', '.join(_literal(each, dtype) for each in number)}]"
    if not isinstance(number, float):
        return str(number).lower()
    if math.isfinite(number):
        digits, e, exponent = (
            repr(number) if dtype == torch.float64 else f"{number:.9g}"
        ).partition("e")
        return (digits if "." in digits else f"{digits}.0") + e + exponent
    if dtype == torch.float64:
        return f"0x{struct.pack('>d', number).hex()} : f64"
    return f"0x{struct.pack('>f', number)[: dtype.itemsize].hex()}"


def _attribute(name: str, value: Any) -> str:
    if value is True:
        return name
    return f"{name} = {_quoted(value) if isinstance(value, str) else _literal(value)}"


@dataclass(frozen=True)
class Function:
    """An attribute that names a function of the module."""

    text: str  # from the parenthesis on


@dataclass(frozen=True)
class _Written:
    name: str
    type: str


@dataclass
class Text:
    mlir: str
    constants: dict[str, Tensor]  # arguments beyond the program's sources, and what to feed them


@dataclass
class _Writer:
    inline_limit: int
    is_placed: bool = True  # without places, equal layers share their functions
    arguments: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    written: dict[Value, _Written] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    tables: dict[tuple[Any, ...], _Written] = field(default_factory=dict)
    origin: Origin = Origin()
    keep_f32: set[Value] = field(default_factory=set)
    functions: dict[Function, str] = field(default_factory=dict)  # their names

    def argument(self, name: str, type: str, marks: Sequence[str] = ()) -> _Written:
        written = _Written(f"%arg{len(self.arguments)}", type)
        attributes = ", ".join([_attribute("ap.name", name), *marks])
        self.arguments.append(f"{written.name}: {type} {{{attributes}}}")
        return written

    def op(self, op: str, operands: Sequence[_Written], type: str, *attributes: str) -> _Written:
        result, origin = _Written(f"%{len(self.lines)}", type), self.origin
        attributes += (_attribute("ap.scope", origin.scope),) if origin.scope else ()
        words = [
            f"  {result.name} = ap.{op}",
            ", ".join(operand.name for operand in operands),
            f"{{{', '.join(attributes)}}}" if attributes else "",
            f": ({', '.join(operand.type for operand in operands)}) -> {type}",
            f"loc({_quoted(origin.file)}:{origin.line}:1)" if origin.file else "",
        ]
        self.lines.append(" ".join(filter(None, words)))
        return result

    def constant(self, value: Value) -> _Written:
        dtype = HELD_AS[value.dtype]
        data, type = compact(value.data).to(dtype), _type(value.shape, dtype)
        if data.numel() <= 1:
            number = _literal(
                data.sum().to(dtype).item() if not data.numel() else data.item(), dtype
            )
            return self.op("constant", [], type, f"value = dense<{number}> : {_type((), dtype)}")
        if dtype == torch.int64 and data.numel() in data.shape:
            if data.flatten().equal(torch.arange(data.numel())):
                return self.op("iota", [], type, _attribute("dim", data.shape.index(data.numel())))
        table = self.table(data.clone(memory_format=torch.contiguous_format))
        return table if table.type == type else self.op("broadcast", [table], type)

    def table(self, data: Tensor) -> _Written:
        type = _type(data.shape, data.dtype)
        key = type, hashlib.sha256(data.view(-1).view(torch.uint8).numpy()).digest()
        if key in self.tables:
            return self.tables[key]
        if data.numel() <= self.inline_limit:
            attribute = f"value = dense<{_literal(data.tolist(), data.dtype)}> : {type}"
            self.tables[key] = self.op("constant", [], type, attribute)
        else:
            name = f"constant.{len(self.constants)}"
            self.constants[name] = data
            self.tables[key] = self.argument(name, type)
        return self.tables[key]

    def reshape(self, x: _Written, shape: Shape, dtype: torch.dtype) -> _Written:
        type = _type(shape, dtype)
        return x if x.type == type else self.op("reshape", [x], type)

    def view(self, value: Value, x: _Written) -> _Written:
        shape, perm = views.view_steps(value)
        if perm != sorted(perm):
            type = _type([shape[dim] for dim in perm], value.dtype)
            x = self.op(
                "transpose", [self.reshape(x, shape, value.dtype)], type, _attribute("perm", perm)
            )
        return self.reshape(x, value.shape, value.dtype)

    def read(self, value: Value) -> _Written:
        """A constant is written where it is first used, as a part of that op."""
        if value not in self.written:
            self.written[value] = self.constant(value)
        return self.written[value]

    def update(self, buffer: Value, next: Value) -> None:
        old, new = self.read(buffer), self.read(next)
        self.lines.append(f"  ap.update {old.name}, {new.name} : {old.type}, {new.type}")

    def compute(self, value: Value) -> _Written:
        self.origin = value.origin if value.origin and self.is_placed else Origin()
        operands, attrs = list(map(self.read, value.operands)), value.attrs
        if value.op == "view":
            return self.view(value, operands[0])
        if value.op == "slice":
            starts = [attrs["start"] if dim == attrs["dim"] else 0 for dim in range(value.rank)]
            ends = [start + size for start, size in zip(starts, value.shape, strict=True)]
            attrs = {"starts": starts, "ends": ends}
        attrs = attrs | {"ap.keep_f32": value in self.keep_f32}
        attributes = (self.attribute(*attr) for attr in attrs.items() if attr[1] is not False)
        return self.op(value.op, operands, _type(value.shape, value.dtype), *attributes)

    def attribute(self, name: str, value: Any) -> str:
        if not isinstance(value, Function):
            return _attribute(name, value)
        return f"{name} = @{self.functions.setdefault(value, f'{name}{len(self.functions)}')}"

    def function(self, values: Iterable[Value], results: Sequence[Value], mark: str) -> str:
        """From the parenthesis on, once the arguments are written."""
        for value in values:
            if value.is_computed:
                self.written[value] = self.compute(value)
        written = [self.read(x) for x in results]
        head = f"({', '.join(self.arguments)}) -> ({', '.join(x.type for x in written)})"
        return "\n".join([f"{head} attributes {{{mark}}} {{", *self.lines, _return(written), "}"])


def _marks(source: Source) -> list[str]:
    if source.next is not None:
        return ["ap.buffer"]
    if not source.is_trained:
        return {Kind.BATCH: ["ap.batch"], Kind.PARAMETER: ["ap.frozen"]}.get(source.kind, [])
    if source.update is None:
        return ["ap.param"]
    return ["ap.param", f"ap.optimizer = @{source.update}", _attribute("ap.group", source.group)]


def _ties(source: Source) -> list[str]:
    others = source.names[1:] if len(source.parts) == 1 else []
    return [f"ap.tied = [{', '.join(map(_quoted, others))}]"] if others else []


def _return(results: Collection[_Written]) -> str:
    return f"  return {', '.join(x.name for x in results)} : {', '.join(x.type for x in results)}"


@plain_torch()
def write_update_function(
    arguments: Sequence[Value], states: Sequence[str], results: Sequence[Value]
) -> str:
    """From the parenthesis on. `states` name the arguments after the weight and its gradient."""
    writer = _Writer(inline_limit=1 << 62)
    names = ["weight", "gradient", *states]
    for i, x in enumerate(arguments):
        marks = ["ap.state"] if 2 <= i < len(names) else []
        name = names[i] if i < len(names) else f"number {i - len(names)}"
        writer.written[x] = writer.argument(name, _type(x.shape, x.dtype), marks)
    return writer.function(in_order(results), results, "ap.optimizer")


def write_gradient_function(
    arguments: Sequence[Value], values: Sequence[Value], results: Sequence[Value]
) -> Function:
    """`values` are those of its body, in order."""
    writer = _Writer(inline_limit=1 << 62, is_placed=False)
    for i, x in enumerate(arguments):
        writer.written[x] = writer.argument(f"arg{i}", _type(x.shape, x.dtype))
    return Function(writer.function(values, results, "ap.gradient"))


@plain_torch()
def write_program(program: Program, inline_limit: int, functions: Sequence[str] = ()) -> Text:
    """A table of constants with more elements than the limit becomes an argument."""
    values = in_order(program.outputs)
    writer = _Writer(inline_limit, keep_f32=marked_values(values))
    for source in program.sources:
        for name, part in source.parts.items():
            writer.written[part] = writer.argument(
                name, _type(part.shape, part.dtype), _marks(source) + _ties(source)
            )
    for value in values:
        if value.is_computed:
            writer.written[value] = writer.compute(value)
    for source in program.sources:
        if source.next is not None:
            writer.update(source.parts[source.name], source.next)
    results = {name: writer.read(value) for name, value in program.results.items()}
    declared = (f"{x.type} {{{_attribute('ap.name', name)}}}" for name, x in results.items())
    lines = [
        "func.func @main(" + ",".join(f"\n    {argument}" for argument in writer.arguments) + ")",
        f"    -> ({', '.join(declared)}) {{",
        *writer.lines,
        _return(results.values()),
        "}",
        *(f"func.func private @{name}{x.text}" for x, name in writer.functions.items()),
        *functions,
        "",
    ]
    return Text("\n".join(lines), writer.constants)
