"""Spares most graphs PyTorch's decomposition, which traces them twice more.

In a graph that writes nothing, it only has to turn a few everyday ops into their imported twins.
Those have the same results, so the graph's own fake tensors still serve.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .ops import LOWERINGS
from .ops.table import aten
from .sizes import SYMBOLS

REGION = torch.ops.higher_order.wrap_with_autocast
FOLDED = (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.full.default)
CHECK = aten._assert_tensor_metadata.default  # of the trace's own types


class _Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None


def _fake(node: fx.Node) -> Any:
    return node.meta.get("val")


def _like(out: Tensor) -> dict[str, Any]:
    return {"dtype": out.dtype, "device": out.device}


def _same(out: Tensor, x: fx.Node, *how: Any, **options: Any) -> _Call:
    return _Call(aten.clone.default, (x,))


def _converted(out: Tensor, x: fx.Node, *how: Any, **options: Any) -> _Call:
    if _like(out) == _like(_fake(x)):
        return _Call(aten.alias.default, (x,))
    return _Call(aten._to_copy.default, (x,), _like(out))


def _transposed(out: Tensor, x: fx.Node, dim0: Any, dim1: Any) -> _Call:
    dims = list(range(out.dim()))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _Call(aten.permute.default, (x, dims))


def _padded(
    out: Tensor, x: fx.Node, counts: Any, mode: str = "constant", value: Any = None
) -> _Call | None:
    return (
        _Call(aten.constant_pad_nd.default, (x, counts, value or 0)) if mode == "constant" else None
    )


def _dropped(out: Tensor, x: fx.Node, p: float, train: bool) -> _Call:
    return _Call(aten.native_dropout.default, (x, p, True)) if train and p else _same(out, x)


def _split(out: Sequence[Tensor], x: fx.Node, size: Any, dim: int = 0) -> _Call | None:
    sizes = [part.shape[dim] for part in out]
    is_fixed = all(isinstance(n, int) for n in sizes)
    return _Call(aten.split_with_sizes.default, (x, sizes, dim)) if is_fixed else None


def _detached(out: Tensor, x: fx.Node) -> _Call | None:
    """As `torch.tensor` does to the constant that it makes."""
    return _same(out, x) if x.target is aten.lift_fresh_copy.default else None


def _as(op: Any) -> Callable[..., _Call]:
    return lambda out, *args: _Call(op, args)


def _filled(number: int) -> Callable[..., _Call]:
    return lambda out, x, shape, **options: _Call(aten.full.default, (shape, number), _like(out))


# Each takes the fake result and the op's arguments. None leaves this use to PyTorch.
TWINS: dict[Any, Callable[..., _Call | None]] = {
    **dict.fromkeys((aten.contiguous.default, aten.lift_fresh_copy.default), _same),
    **dict.fromkeys(
        (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default), _converted
    ),
    aten.reshape.default: _as(aten.view.default),
    aten.__and__.Tensor: _as(aten.bitwise_and.Tensor),
    aten.__or__.Tensor: _as(aten.bitwise_or.Tensor),
    aten.new_ones.default: _filled(1),
    aten.new_zeros.default: _filled(0),
    aten.transpose.int: _transposed,
    aten.pad.default: _padded,
    aten.dropout.default: _dropped,
    aten.split.Tensor: _split,
    aten.detach_.default: _detached,
}


def _body_of(region: fx.Node) -> fx.Graph:
    return getattr(region.graph.owning_module, region.args[4].target).graph


def _calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """A region that turns autocast off changes no op, so its body stands for it."""
    for node in graph.nodes:
        if node.target is REGION and not node.args[2]:
            yield from _calls(_body_of(node))
        elif node.op == "call_function":
            yield node


def _stays(node: fx.Node) -> bool:
    op, fake = node.target, _fake(node)
    if free_unbacked_symbols(fake):
        return False
    if op in (operator.getitem, CHECK, *FOLDED) or isinstance(fake, SYMBOLS):
        return True
    # The last reads strides, which are not those of the twins.
    return op in LOWERINGS and not op._schema.is_mutable and op is not aten.as_strided.default


def _twin_of(node: fx.Node) -> _Call | None:
    twin = TWINS.get(node.target)
    return twin(_fake(node), *node.args, **node.kwargs) if twin else None


def _inline(region: fx.Node) -> None:
    graph, body, name = region.graph, _body_of(region), region.args[4]
    given = dict(zip(body.find_nodes(op="placeholder"), region.args[5:], strict=True))
    with graph.inserting_before(region):
        results = graph.graph_copy(body, given)
    for user in list(region.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(region)
    graph.erase_node(name)


def _replace(node: fx.Node, twin: _Call) -> None:
    graph = node.graph
    with graph.inserting_before(node):
        new = graph.call_function(*twin)
        if twin.op is aten.native_dropout.default:
            new.meta = node.meta | {"val": (_fake(node),) * 2}
            new = graph.call_function(operator.getitem, (new, 0))
    new.meta = node.meta
    node.replace_all_uses_with(new)
    graph.erase_node(node)


def rename_ops(graph: fx.Graph) -> bool:
    """Leaves the graph as it is, and returns False, unless all of it can then be lowered."""
    calls = list(_calls(graph))
    is_nested = any(x.graph is not graph and x.graph.find_nodes(op="get_attr") for x in calls)
    if is_nested or not all(_stays(x) or _twin_of(x) for x in calls):
        return False
    for region in graph.find_nodes(op="call_function", target=REGION):
        _inline(region)
    for check in graph.find_nodes(op="call_function", target=CHECK):
        graph.erase_node(check)
    for node in reversed(list(graph.nodes)):  # so that each still has its own operands
        if twin := _twin_of(node):
            _replace(node, twin)
    graph.eliminate_dead_code()
    return True
