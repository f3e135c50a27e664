"""Forms with fixed shapes, for the functions that `torch.export` would give sizes from data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_library = torch.library.Library("autopar", "FRAGMENT")


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op that stays in the graph. `function` serves the check against eager."""
    name = _library.define(schema)
    _library.impl(name, fake, "Meta")
    op = getattr(torch.ops.autopar, name).default
    torch.library.register_autograd(op, _no_backward, lib=_library)
    EAGER[op] = function
    return op


def _no_backward(context: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("the program has this op's gradient")


def _ctc_losses(
    scores: Tensor, frames: Tensor, lengths: Tensor, labels: Tensor, blank: int
) -> Tensor:
    losses = torch.ctc_loss(scores.transpose(0, 1), labels, frames, lengths, blank, 0, True)
    with torch.no_grad():
        whole = torch.ctc_loss(scores.transpose(0, 1), labels, frames, lengths, blank, 0)
    return losses.where(whole.isfinite(), whole)


EAGER: dict[Any, Callable[..., Any]] = {}
NARROW = define(
    "narrow(Tensor x, int dim, Tensor start, SymInt length) -> Tensor",
    lambda x, dim, start, length: x.narrow(dim, int(start), length),
    lambda x, dim, start, length: x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :])),
)
CTC_LOSS = define(
    "ctc_loss(Tensor scores, Tensor frames, Tensor lengths, Tensor labels, int blank) -> Tensor",
    _ctc_losses,
    lambda scores, *_: scores.new_empty(scores.shape[:1]),
)
COND = define(
    "cond(Tensor test, Tensor then, Tensor otherwise) -> Tensor",
    torch.where,
    lambda test, then, otherwise: torch.empty_like(then),
)


def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Any:
    if not isinstance(start, Tensor):
        return input.narrow(dim, start, length)
    return NARROW(input, dim % input.dim(), start, length)


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """A value from `minlength` on would change the result's shape, so it fails the step."""
    if minlength == 0:
        return torch.bincount(input, weights)
    terms = torch.ones_like(input, dtype=torch.long) if weights is None else weights
    return terms.new_zeros(minlength).scatter_add(0, input.long(), terms)


def _tensor(data: Any, **options: Any) -> Tensor:
    """A literal that is made on the meta device would lose its value, as in an eager mask."""
    is_meta = torch.device(options.get("device") or "cpu").type == "meta"
    if not is_meta or isinstance(data, Tensor) or options.get("requires_grad"):
        return torch.tensor(data, **options)
    return torch.tensor(data, **options | {"device": "cpu"}).to("meta")


class StandIns:
    def __init__(self) -> None:
        self._selections: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # each with its operands

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is functional.ctc_loss:
            return self._ctc_loss(*args, **kwargs)
        if function is torch.tensor:
            return _tensor(*args, **kwargs)
        if function in (torch.narrow, Tensor.narrow):
            return _narrow(*args, **kwargs)
        if function in (torch.bincount, Tensor.bincount):
            return _bincount(*args, **kwargs)
        result = function(*args, **kwargs)
        if function in (torch.masked_select, Tensor.masked_select) and len(args) == 2:
            self._selections[id(result)] = result, *args
        return result

    def _rows_of(self, targets: Tensor, lengths: Tensor, frames: int) -> Tensor:
        """Transcripts that are joined, as transformers selects them from padded labels."""
        if id(targets) in self._selections:
            padded, mask = torch.broadcast_tensors(*self._selections[id(targets)][1:])
            targets = padded.flatten()[mask.flatten().argsort(descending=True, stable=True)]
        # No longer transcript has an alignment, so one more label stands for them all.
        width = torch.sym_min(frames + 1, targets.shape[0])
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(width, device=targets.device)
        return targets[places.clamp(max=targets.shape[0] - 1)]

    def _ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Any,
        target_lengths: Any,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        scores = log_probs.transpose(0, 1) if log_probs.dim() == 3 else log_probs[None]
        frames, lengths = (
            torch.as_tensor(x, device=scores.device).reshape(-1).long()
            for x in (input_lengths, target_lengths)
        )
        counted = lengths
        if targets.dim() == 1:
            targets = self._rows_of(targets, lengths, scores.shape[1])
            counted = lengths.clamp(max=scores.shape[1] + 1)
        losses = CTC_LOSS(scores.float(), frames, counted, targets.long(), blank)
        if zero_infinity:
            losses = losses.masked_fill(losses == torch.inf, 0)
        if reduction == "mean":
            return (losses / lengths.clamp(min=1)).mean()
        return losses.sum() if reduction == "sum" or log_probs.dim() == 2 else losses
