"""Walks an exported graph, and gives each node its value."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from ..errors import Error, UnsupportedOp, UnsupportedOpsError
from .capture import PREFIX
from .deferred import lower_mask, operands_for
from .graph import (
    NO_FIXED_SHAPE,
    Origin,
    Unsupported,
    Value,
    cast,
    compact,
    constant,
    filled,
    held_as,
    leaves_of,
    reduce_all,
    stamp,
)
from .ops import LOWERINGS
from .ops.table import aten
from .precision import keeps_f32
from .sizes import FIXED, SYMBOLS, Sizes
from .watcher import PLACE

# What they give is not defined, so zeros will do.
UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)


class _Rejected(Exception):
    """PyTorch does not accept an op's constant operands."""


class _Unknown:
    """Stands for a result that has no fixed shape."""


def _origin_of(node: fx.Node, order: int) -> Origin:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    scope = f"{modules[-1][0]}.".removeprefix(PREFIX).strip(".") if modules else ""
    file, line = node.meta.get("custom", {}).get(PLACE, ("", 0))
    return Origin(scope, file, line, order, keeps_f32(node))


def _is_fixed(fake: Any) -> bool:
    return isinstance(fake, Tensor) and all(isinstance(size, int) for size in fake.shape)


def _placeholder(fake: Any) -> Any:
    """Lets the walk go on after an unsupported op, to find the others."""
    if isinstance(fake, tuple | list):
        return [_placeholder(each) for each in fake]
    return Value("unsupported", tuple(fake.shape), fake.dtype) if _is_fixed(fake) else _Unknown()


def _fold(op: Any, fake: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op now. An elementwise one skips the dims along which its operands repeat."""
    if op in UNINITIALIZED:
        return filled(fake.shape, 0, fake.dtype)
    is_elementwise = op is aten._to_copy.default or torch.Tag.pointwise in op.tags
    args, kwargs = pytree.tree_map_only(
        Value, lambda x: compact(x.data) if is_elementwise else x.data, (args, kwargs)
    )
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    if op in (aten.view.default, aten._unsafe_view.default):
        op = aten.reshape.default
    try:
        result = op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise _Rejected(str(error).partition("\n")[0]) from error
    if is_elementwise and isinstance(result, Tensor):
        result = result.expand(fake.shape)
    return pytree.tree_map_only(Tensor, constant, result)


def _is_foldable(op: Any, operands: list[Value]) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    # The strides of a constant are not those that the model saw.
    is_plain = op is not aten.as_strided.default and op.namespace != "autopar"
    return is_plain and not is_random and all(x.is_constant for x in operands)


def _conform(value: Any, fake: Any) -> Any:
    if isinstance(fake, tuple | list):
        return [_conform(*pair) for pair in zip(value, fake, strict=True)]
    if value is None:
        return None
    assert value.shape == tuple(fake.shape), (value.shape, fake.shape)
    return value if value.is_constant else cast(value, fake.dtype)


def _placement(fake: Tensor) -> Any:
    """Equal for two views of one storage that have the same elements."""
    strides = [stride for size, stride in zip(fake.shape, fake.stride(), strict=True) if size > 1]
    return fake.shape, strides, fake.storage_offset()


def _lower(node: fx.Node, args: Any, kwargs: Any, sizes: Sizes) -> Any:
    op, fake = node.target, sizes.result_of(node)
    if op is operator.getitem:
        if not isinstance(args[0], _Unknown) and args[0][args[1]] is None:
            raise Unsupported(f"for its result {args[1]}")
        return _placeholder(fake) if isinstance(args[0], _Unknown) else args[0][args[1]]
    leaves = leaves_of((args, kwargs))
    has_unknowns = any(isinstance(x, _Unknown) for x in leaves)
    if not isinstance(op, torch._ops.OpOverload):
        if has_unknowns:
            return _placeholder(fake)  # arithmetic on a size, whose cause is reported
        raise Unsupported
    if has_unknowns and isinstance(fake, SYMBOLS):
        return _Unknown()
    operands = [x for x in leaves if isinstance(x, Value)]
    if op.overloadpacket is aten._assert_async and not has_unknowns:
        return reduce_all(
            "sum", Value("assert", args[0].shape, torch.float32, (cast(args[0], torch.bool),))
        )
    if not all(map(_is_fixed, leaves_of(fake))) and not (has_unknowns and op in LOWERINGS):
        raise Unsupported("whose result is no tensor of a fixed shape", NO_FIXED_SHAPE)
    if op is aten.as_strided.default:  # as pooling to one element does, to keep channels last
        if _placement(fake) == _placement(sizes.result_of(node.all_input_nodes[0])):
            return args[0]

    def translate(args: Any, kwargs: Any) -> Any:
        return _conform(LOWERINGS[op](fake, *args, **kwargs), fake)

    if not has_unknowns:
        if mask := lower_mask(op, fake, args, kwargs, translate, partial(_fold, op, fake)):
            return mask
        args, kwargs = operands_for(op, fake, args, kwargs)
        operands = [x for x in leaves_of((args, kwargs)) if isinstance(x, Value)]
        if _is_foldable(op, operands):
            return _fold(op, fake, args, kwargs)
    if op not in LOWERINGS:
        raise Unsupported(advice="write it with other ops, or compute it outside the step")
    if has_unknowns:
        return _placeholder(fake)
    if isinstance(fake, Tensor) and fake.numel() == 0:
        return filled(fake.shape, 0, fake.dtype)
    for each in leaves_of(fake)[:1]:
        held_as(each.dtype)
    return translate(args, kwargs)


def _name_of(node: fx.Node) -> str:
    """The op as the model called it, before PyTorch decomposed it."""
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    name = str(getattr(node.target, "overloadpacket", node.target))
    called = node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2].strip("_")
    return name if called in name else f"{name} (from {called})"


def _is_size(node: fx.Node) -> bool:
    """It follows from the batch's shape alone."""
    fake = node.meta.get("val")
    return isinstance(fake, SYMBOLS) and not free_unbacked_symbols(fake)


def needed_nodes(outputs: list[fx.Node]) -> set[fx.Node]:
    needed, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += () if _is_size(node) else node.all_input_nodes
    return needed


def lower_graph(
    graph: fx.Graph,
    values: dict[fx.Node, Any],
    outputs: list[fx.Node],
    sizes: Sizes = FIXED,
    refused: Sequence[UnsupportedOp] = (),
) -> list[Value]:
    """`values` starts with the placeholders. `refused` are reported with the graph's own."""
    needed = needed_nodes(outputs)
    unsupported = dict.fromkeys(refused)
    for order, node in enumerate(graph.nodes):
        if node not in needed or node in values:
            continue
        if _is_size(node):
            values[node] = sizes.result_of(node)
            continue
        origin = _origin_of(node, order)
        if node.op == "get_attr":
            values[node] = None  # a branch or a body, whose user is reported
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            values[node] = _lower(node, list(args), dict(kwargs), sizes)
        except Unsupported as refusal:
            place = origin.scope, origin.file, origin.line
            unsupported[UnsupportedOp(_name_of(node), str(refusal), *place, refusal.advice)] = None
            values[node] = _placeholder(sizes.result_of(node))
        except _Rejected as error:
            raise Error(f"{origin.file}:{origin.line}: {_name_of(node)}: {error}") from error
        for value in leaves_of(values[node]):
            if isinstance(value, Value):
                stamp(value, origin)
    if unsupported:
        raise UnsupportedOpsError(list(unsupported))
    return [values[node] for node in outputs]
