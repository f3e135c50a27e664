"""Tells a cache or a note from state that a model carries outside its buffers.

A step runs no Python, so it is right only if every call of the model does what the first does.
Where the first changes Python's objects, the second is traced too. It must change nothing more,
read nothing that the first made of its batch or its weights, and compute the same.
"""

import hashlib
from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from ..errors import Error
from .capture import PREFIX, Capture
from .graph import Value, compact, in_order, plain_torch
from .lowering import needed_nodes
from .program import Program
from .watcher import EARLIER

MAX_NAMED = 3


def _refuse(captured: Capture, how: str) -> NoReturn:
    names = list(dict.fromkeys(f"'{change.name}'" for change in captured.changes))
    listed = ", ".join(names[:MAX_NAMED]) + (" and more" if len(names) > MAX_NAMED else "")
    raise Error(
        f"the model's forward changes {listed} {how}, but a compiled step runs no Python. Keep "
        "what changes in a buffer that has a value from the start, or give it as an input"
    )


def check_second_call(first: Capture, second: Capture, program: Program) -> None:
    if second.changes:
        _refuse(second, "at every call")
    exported = second.program
    names = {PREFIX + name for x in program.sources if x.is_trained or x.next for name in x.names}
    placeholders = exported.graph.find_nodes(op="placeholder")
    varying = {
        node
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True)
        if spec.kind is InputKind.USER_INPUT or spec.target in names
    }

    def is_stale(node: fx.Node) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_earlier = node.op == "call_function" and node.meta.get("custom", {}).get(EARLIER)
        return bool(is_earlier and (is_random or varying.intersection(node.all_input_nodes)))

    if any(map(is_stale, needed_nodes([exported.graph.output_node()]))):
        _refuse(first, "and reads it in its next call")


def only_stored(model: nn.Module, second: Capture) -> dict[str, Any]:
    """Less the weights that a hook makes of parameters such as `weight_g` or `weight_orig`."""
    made = {PREFIX + name.rpartition("_")[0] for name, _ in model.named_parameters()}
    return {name: key for name, key in second.replaced.items() if name not in made}


def _contents(value: Value) -> Hashable:
    if not value.is_constant:
        return repr(sorted(value.attrs.items()))
    data = compact(value.data).clone(memory_format=torch.contiguous_format)
    return data.shape, hashlib.sha256(data.view(-1).view(torch.uint8).numpy()).digest()


def _numbered(program: Program, numbers: dict[Hashable, int]) -> list[Any]:
    """Values that are computed alike get one number."""
    known: dict[Value, Hashable] = {x.parts[x.name]: x.name for x in program.sources}
    for value in in_order(program.outputs):
        if value not in known:
            operands = tuple(known[x] for x in value.operands)
            key = value.op, value.shape, value.dtype, operands, _contents(value)
            known[value] = numbers.setdefault(key, len(numbers))
    return [known[value] for value in program.outputs]


@plain_torch()
def are_same(first: Program, second: Program) -> bool:
    numbers: dict[Hashable, int] = {}
    return _numbered(first, numbers) == _numbered(second, numbers)


def check_same(captured: Capture, first: Program, second: Program) -> None:
    if not are_same(first, second):
        _refuse(captured, "so that its next call computes something else")
