"""Scaled dot-product attention.

A mask that is made of ops is left for the compiler to read. One that the model holds as a table is
too large to write into a program, so here its causal part becomes a flag.
"""

import math
from functools import reduce as fold

import torch
from torch import Tensor

from .. import views
from ..graph import (
    Value,
    binary,
    broadcast,
    cast,
    compact,
    compare,
    constant,
    positions,
    reduce,
    saturating_cast,
    select,
    stop_gradient,
    unary,
    unbroadcast,
)
from .products import product
from .random import dropout
from .table import aten, lowers


def _terms(mask: Value) -> list[Value]:
    """Masks that hide together what this one hides."""
    mask = unbroadcast(mask)
    if mask.op in (("and", "min") if mask.dtype == torch.bool else ("add",)):
        return [term for operand in mask.operands for term in _terms(operand)]
    return [mask]


def _without_future(data: Tensor, queries: int, keys: int) -> Tensor | None:
    """What else a constant mask does, if it hides every later key from every query."""
    if data.shape[-2:] != (queries, keys):
        return None
    is_future = torch.ones(queries, keys, dtype=torch.bool).triu(1)
    is_seen = data if data.dtype == torch.bool else data != -math.inf
    if (is_seen & is_future).any():
        return None
    return compact(data.masked_fill(is_future, 1 if data.dtype == torch.bool else 0))


def _additive_mask(mask: Value, q: Value, keys: int) -> tuple[Value | None, bool]:
    """What remains to be added to the scores, and whether the mask is causal."""
    is_bool, causal = mask.dtype == torch.bool, False
    terms = []
    for term in _terms(mask):
        if term.is_constant:
            rest = _without_future(term.data, q.shape[-2], keys)
            causal |= rest is not None
            term = term if rest is None else constant(rest)
            if bool(term.data.all() if is_bool else not term.data.any()):
                continue
        terms.append(term)
    if not terms:
        return None, causal
    mask = fold(lambda x, y: binary("min" if is_bool else "add", x, y), terms)
    if is_bool:
        return cast(select(mask, 0.0, -math.inf), q.dtype), causal
    return saturating_cast(mask, q.dtype), causal


def _unfused(q: Value, k: Value, v: Value, mask: Value | None, causal: bool, p: float) -> Value:
    """With the scores in memory. As in PyTorch, a query that sees no key gives zeros."""
    if k.rank > 2 and k.shape[-3] not in (1, q.shape[-3]):
        k, v = (_repeat_heads(x, q.shape[-3]) for x in (k, v))
    scores = product(q, k, transpose_b=True)
    is_past = compare("le", positions(scores.shape[-2:], 1), positions(scores.shape[-2:], 0))
    if mask is None:
        scores = select(is_past, scores, -math.inf) if causal else scores
        return product(dropout(unary("softmax", scores, dim=scores.rank - 1), p), v)
    mask = select(is_past, mask, -math.inf) if causal else mask
    sees_any = compare("ne", reduce("max", stop_gradient(mask), [-1], keep_dims=True), -math.inf)
    weights = unary("softmax", scores + select(sees_any, mask, 0), dim=scores.rank - 1)
    return select(sees_any, product(dropout(weights, p), v), 0)


def _repeat_heads(x: Value, heads: int) -> Value:
    dim = x.rank - 3
    copies = views.replace_dim(x.shape, dim, x.shape[dim], heads // x.shape[dim])
    x = broadcast(views.unsqueeze(x, dim + 1), copies)
    return views.reshape(x, (*copies[:dim], heads, *copies[-2:]))


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    out: Tensor,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    mask, causal = (None, False) if attn_mask is None else _additive_mask(attn_mask, q, k.shape[-2])
    causal |= is_causal
    usual_scale = 1 / math.sqrt(q.shape[-1])
    scale = usual_scale if scale is None else scale
    is_regular = q.rank == k.rank <= 4 and k.shape[:-1] == v.shape[:-1]
    is_regular &= q.shape[:-1] == tuple(out.shape[:-1])
    if not is_regular or (q.rank == 4 and q.shape[0] != k.shape[0]):
        return _unfused(q * scale, k, v, mask, causal, dropout_p)

    q, k, v = (views.with_rank(x, 4) for x in (q, k, v))
    if not math.isclose(scale, usual_scale, rel_tol=1e-9):
        q *= scale / usual_scale
    operands = [q, k, v] if mask is None else [q, k, v, mask]
    attrs = {"causal": causal, "p": float(dropout_p) or False}
    result = Value("attention", (*q.shape[:-1], v.shape[-1]), q.dtype, tuple(operands), attrs)
    return views.reshape(result, out.shape)
