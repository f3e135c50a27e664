"""The losses that PyTorch's decompositions would make slower, or less stable."""

import torch
from torch import Tensor

from .. import views
from ..graph import Value, binary, cast, compare, reduce, reduce_all, select, stop_gradient, unary
from .elementwise import log1p
from .indexing import checked, pick
from .reductions import log_softmax
from .table import aten, lowers

NO_REDUCTION, MEAN, SUM = range(3)
IGNORED_LABEL = -100


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NO_REDUCTION:
        return losses
    return reduce_all("mean" if reduction == MEAN else "sum", losses)


@lowers(aten.cross_entropy_loss.default)
def cross_entropy(
    out: Tensor,
    logits: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = IGNORED_LABEL,
    label_smoothing: float = 0.0,
) -> Value:
    class_dim = min(1, logits.rank - 1)
    logits = views.move_dim(logits, class_dim, -1)
    weight = None if weight is None else cast(weight, torch.float32)
    if target.is_float:
        shares = cast(views.move_dim(target, class_dim, -1), torch.float32)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
        shares = shares if weight is None else shares * weight
        losses = -reduce("sum", log_softmax(logits, -1) * shares, [-1])
        return cast(_reduced(losses, reduction), out.dtype)

    rows = views.unflatten_rows(logits)
    labels = rows.follow(cast(target, torch.int64))
    if reduction == MEAN and weight is None and not label_smoothing:
        if ignore_index != IGNORED_LABEL:
            labels = select(compare("eq", labels, ignore_index), IGNORED_LABEL, labels)
        return Value("cross_entropy", (), logits.dtype, (rows.value, labels))

    losses, counts = _label_losses(rows.value, labels, weight, ignore_index, label_smoothing)
    if reduction == NO_REDUCTION:
        losses = views.reshape(rows.undo(views.unsqueeze(losses, losses.rank)), out.shape)
    elif reduction == MEAN:
        # Dividing each row keeps the loss linear in the sum over rows, as micro-batches need.
        losses = reduce_all("sum", losses / reduce_all("sum", counts))
    return cast(reduce_all("sum", losses) if reduction == SUM else losses, out.dtype)


def _label_losses(
    logits: Value, labels: Value, weight: Value | None, ignored: int, smoothing: float
) -> tuple[Value, Value]:
    """Each row's loss, and how much the row counts."""
    classes, last = logits.shape[-1], labels.rank
    is_counted = compare("ne", labels, ignored)
    index = views.unsqueeze(checked(select(is_counted, labels, 0), classes), last)
    terms = log_softmax(logits, last) if weight is None else log_softmax(logits, last) * weight
    losses = -pick(terms, last, index)
    if smoothing:
        losses = losses * (1 - smoothing) - reduce("sum", terms, [last]) * (smoothing / classes)
    count = 1.0 if weight is None else pick(views.with_rank(weight, last + 1), last, index)
    return select(is_counted, losses, 0), select(is_counted, count, 0.0)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    out: Tensor, p: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    """PyTorch bounds the logarithms and the slope apart, so that both are finite at 0 and 1."""
    p, target = cast(p, torch.float32), cast(target, torch.float32)
    held = stop_gradient(p)
    of_yes, of_no = (binary("max", log, -100) for log in (unary("log", held), log1p(-held)))
    slope = (held - stop_gradient(target)) / binary("max", held * (1 - held), 1e-12)
    losses = (p - held) * slope - target * of_yes - (1 - target) * of_no
    losses = losses if weight is None else losses * cast(weight, torch.float32)
    return cast(_reduced(losses, reduction), out.dtype)
