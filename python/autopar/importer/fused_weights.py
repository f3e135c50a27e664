"""Parts a fused projection, such as GPT-2's query, key and value, into a weight for each part.

Splitting the fused weight in two would give one rank all queries and half of the keys. Splitting
each part gives every rank whole heads.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from . import views
from .gradients import differentiated, with_zero_gradients
from .graph import Value, in_order, stamp
from .outputs import LOSS
from .program import Kind, Program, Source

MAX_PARTS = 12  # a product that is cut finer is no fusion of projections

# For each weight that is stored in parts, the dim and their sizes.
Parts: TypeAlias = Mapping[str, tuple[int, tuple[int, ...]]]


def _users_of(program: Program) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = defaultdict(list)
    returned = Value("return", (), torch.float32, tuple(program.outputs))
    for value in [*in_order(returned.operands), returned]:
        for operand in value.operands:
            users[operand].append(value)
    return users


def _span(part: Value) -> tuple[int, int]:
    return part.attrs["start"], part.attrs["start"] + part.shape[part.attrs["dim"]]


def _tiled_dim(whole: Value, users: list[Value]) -> int | None:
    """The dim that the users cut into parts, if they are all slices and leave no gap or overlap."""
    dims = {user.attrs["dim"] if user.op == "slice" else None for user in users}
    if len(dims) != 1 or (dim := dims.pop()) is None:
        return None
    spans = [(0, 0), *sorted(set(map(_span, users))), (whole.shape[dim], 0)]
    is_tiled = all(a[1] == b[0] for a, b in itertools.pairwise(spans))
    return int(dim) if is_tiled and len(spans) - 2 <= MAX_PARTS else None


def _is_stored(x: Value, rank: int, weights: set[Value]) -> bool:
    return x.rank == rank and (x.operands[0] if x.op == "slice" else x) in weights


def _project_apart(y: Value, users: dict[Value, list[Value]], weights: set[Value]) -> None:
    """Makes each slice of x @ weight + bias a product with a slice of the weight."""
    matmul, bias = (y.operands[0], y.operands[1]) if y.op == "add" else (y, None)
    if matmul.op != "matmul" or _tiled_dim(y, users[y]) != y.rank - 1:
        return
    x, weight = matmul.operands
    if not _is_stored(weight, 2, weights) or matmul.attrs["transpose_a"]:
        return
    if bias and not (
        _is_stored(bias, 1, weights) and bias.shape == matmul.shape[-1:] == y.shape[-1:]
    ):
        return
    is_transposed = matmul.attrs["transpose_b"]
    for part in users[y]:
        columns = views.narrow(weight, 0 if is_transposed else 1, *_span(part))
        result = Value("matmul", part.shape, y.dtype, (x, columns), matmul.attrs)
        part.origin = y.origin
        part.become(result + views.narrow(bias, 0, *_span(part)) if bias else result)


def _cut_of(
    source: Source, users: dict[Value, list[Value]], reached: set[Value]
) -> tuple[int, tuple[int, ...]] | None:
    whole = source.parts[source.name]
    dim = _tiled_dim(whole, users[whole])
    readers = [reader for part in users[whole] for reader in users[part]]
    if dim is None or any(reader.op not in ("matmul", "add") for reader in readers):
        return None
    # A part without a gradient would not decay, where PyTorch gives it zeros.
    spans = sorted(set(map(_span, users[whole])))
    with_gradient = {_span(part) for part in users[whole] if part in reached}
    if source.is_trained and with_gradient and with_gradient != set(spans):
        return None
    return dim, tuple(end - start for start, end in spans)


def _store_apart(
    source: Source, dim: int, sizes: tuple[int, ...], users: dict[Value, list[Value]]
) -> None:
    """Whatever reads more or less than a part reads them joined."""
    whole, by_span = source.parts.pop(source.name), {}
    source.dim = dim
    for i, span in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        shape = views.replace_dim(whole.shape, dim, sizes[i])
        by_span[span] = source.parts[f"{source.name}:{i}"] = Value("argument", shape, whole.dtype)
    for part in users[whole]:
        if part.op == "slice" and part.attrs["dim"] == dim and (new := by_span.get(_span(part))):
            for reader in users[part]:
                reader.operands = tuple(new if x is part else x for x in reader.operands)
    whole.become(views.concat(list(by_span.values()), dim))


def part_fused_weights(program: Program, parts: Parts | None, whole: Collection[str]) -> Parts:
    """Programs over one state must agree, so give later ones the `parts` that the first gave."""
    parameters = program.of_kind(Kind.PARAMETER)
    weights = {source.parts[source.name] for source in parameters}
    users = _users_of(program)
    for value in list(users):
        _project_apart(value, users, weights)
    users, loss = _users_of(program), program.loss
    reached = differentiated(loss) if loss else set()
    if parts is None:
        parts = {x.name: cut for x in parameters if (cut := _cut_of(x, users, reached))}
    sizes = {x.name: x.tensor.shape for x in parameters if x.name not in whole}
    parts = {
        k: (dim, x) for k, (dim, x) in parts.items() if sizes.get(k, ())[dim : dim + 1] == (sum(x),)
    }
    parted = [x for x in parameters if x.name in parts and x.next is None]
    for source in parted:
        _store_apart(source, *parts[source.name], users)
    if loss and parted:
        program.results[LOSS] = _with_all_parts(loss, parted)
    return parts


def _with_all_parts(loss: Value, parted: list[Source]) -> Value:
    """PyTorch gives a gradient to all of a weight or to none of it."""
    reached, origin = differentiated(loss), loss.origin
    used = [x for x in parted if x.is_trained and not reached.isdisjoint(x.parts.values())]
    unused = [
        replace(source, names=[name], parts={name: part})
        for source in used
        for name, part in source.parts.items()
        if part not in reached
    ]
    loss = with_zero_gradients(loss, unused)
    stamp(loss, origin)
    return loss
