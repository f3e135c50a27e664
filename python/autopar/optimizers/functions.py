"""From the tapes of a step to the functions of a program, and to the table of their numbers."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from .. import watching
from ..errors import Error, UnsupportedOp, UnsupportedOpsError
from ..importer.decompositions import decomposition_table
from ..importer.graph import HELD_AS, Value, broadcast, cast, constant, plain_torch
from ..importer.lowering import lower_graph
from ..importer.ops import LOWERINGS
from ..importer.program import Source
from ..importer.text import write_update_function
from .recorder import mapped
from .tape import FIRST_STATE, WEIGHT, Number, Ref, Span, States, Tape, Update

Row = tuple[Tape, list[str]]  # parameters that have one function, and the same numbers


def rows_of(updates: Mapping[str, Update]) -> list[Row]:
    rows: dict[Any, Row] = {}
    known: dict[Update, Row] = {}
    for name, x in updates.items():
        if x not in known:
            known[x] = rows.setdefault((x.tape, x.numbers), (x.tape, []))
        known[x][1].append(name)
    return list(rows.values())


class Rows:
    """Those of a plan, with the parameters that it updates."""

    def __init__(self, rows: Sequence[Row], updated: Collection[str]) -> None:
        self._rows = [(tape, [x for x in names if x in updated]) for tape, names in rows]
        self.states: dict[str, States] = {
            x: tape.states for tape, names in self._rows for x in names
        }

    def fit(self, updates: Mapping[str, Update]) -> bool:
        for tape, names in self._rows:
            own = set(map(updates.get, names))
            if not all(x and x.tape == tape for x in own) or len({x.numbers for x in own if x}) > 1:
                return False
        return True

    def table(self, updates: Mapping[str, Update]) -> Tensor:
        width = max(tape.num_numbers for tape, names in self._rows if names)
        numbers = (updates[names[0]].numbers if names else () for _, names in self._rows)
        table = [[*x, *[0.0] * (width - len(x))] for x in numbers]
        return torch.tensor(table, device="cpu", dtype=torch.float32)


def _replay(tape: Tape, *arguments: Tensor) -> list[Tensor]:
    count = FIRST_STATE + len(tape.states)
    tensors, numbers = [x.clone() for x in arguments[:count]], arguments[count:]

    def operand(x: Any) -> Any:
        if isinstance(x, Number):
            return numbers[x.column]
        if isinstance(x, Span):
            return slice(*x)
        return tensors[x.tensor] if isinstance(x, Ref) else x

    for function, args, kwargs in tape.calls:
        tensors.append(
            function(*mapped(args, operand), **{k: mapped(x, operand) for k, x in kwargs})
        )
    return [tensors[i].clone() for i in (WEIGHT, *tape.next)]


@functools.lru_cache(maxsize=256)
def _function_of(tape: Tape) -> str:
    """Its text, from the parenthesis on."""
    shape = tape.shape or ()
    types = [(shape, torch.float32)] * FIRST_STATE
    types += [(shape if x.shape is None else x.shape, x.dtype) for x in tape.states]
    types += [((), torch.float32)] * tape.num_numbers
    replay = torch.func.functionalize(lambda *arguments: _replay(tape, *arguments))
    with watching.plain(), plain_torch():
        examples = [torch.empty(sizes, dtype=dtype) for sizes, dtype in types]
        module = make_fx(replay, tracing_mode="fake")(*examples)
        if any(x.op == "call_function" and x.target not in LOWERINGS for x in module.graph.nodes):
            module = make_fx(module, decomposition_table(), tracing_mode="fake")(*examples)
        graph = module.graph
        for op in (x.target for x in graph.nodes):
            if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
                raise UnsupportedOpsError([UnsupportedOp(str(op), "(a random draw)", "", "", 0)])
        arguments = [Value("argument", sizes, HELD_AS[dtype]) for sizes, dtype in types]
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        values |= {x: constant(getattr(module, x.target)) for x in graph.find_nodes(op="get_attr")}
        results = lower_graph(graph, values, list(graph.output_node().args[0]))
        stored = [arguments[WEIGHT], *arguments[FIRST_STATE:]]
        results = [
            broadcast(cast(x, y.dtype), y.shape) for x, y in zip(results, stored, strict=False)
        ]
    return write_update_function(arguments, [x.key for x in tape.states], results)


def write_functions(rows: Sequence[Row], sources: Sequence[Source]) -> list[str]:
    """Also gives each source its function and its row."""
    by_name = {x.name: x for x in sources}
    names: dict[Tape, str] = {}
    for group, (tape, members) in enumerate(rows):
        name = names.setdefault(tape, f"update{len(names)}")
        for member in members:
            by_name[member].update, by_name[member].group = name, group
    try:
        return [f"func.func private @{name}{_function_of(tape)}" for tape, name in names.items()]
    except UnsupportedOpsError as error:
        raise Error(f"the optimizer's step cannot be compiled. {error}") from error
