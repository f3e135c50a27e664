"""From the keywords of one call, in one process, to the batch of all processes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .errors import Error
from .importer.inputs import Call, Inputs

Shape = tuple[int, ...]
# A length is rounded up to a multiple of this, or of about a sixteenth of itself.
LEAST_ROUNDING = 8


def _kind(dtype: torch.dtype) -> str:
    return "floats" if dtype.is_floating_point else "bools" if dtype == torch.bool else "integers"


def like_example(keywords: Mapping[str, Any], example: Mapping[str, Any]) -> Inputs:
    """In the example's order, and with those of its plain keywords that are not given."""
    given = {k: x for k, x in example.items() if k in keywords or not _has_tensors(x)}
    how = (keywords.loss, keywords.chunks) if isinstance(keywords, Call) else ()
    return Inputs(Call(given | dict(keywords), *how))


def _has_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or bool(Inputs({"x": x}).tensors)


def check_padding(pad: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(pad, Mapping | None) or not all(
        isinstance(x, bool | int | float) for x in (pad or {}).values()
    ):
        raise TypeError("pad must map inputs to numbers, as in {'labels': -100, 'input_ids': 0}")
    return dict(pad or {})


def _rounded(length: int, known: Sequence[int]) -> int:
    """Never past a length of the example, which the model is known to take."""
    unit = max(LEAST_ROUNDING, 1 << max(length.bit_length() - 5, 0))
    return min([-(-length // unit) * unit, *(x for x in known if x >= length)])


class Batch(Mapping[str, Tensor]):
    """As a mapping, its whole tensors. The rows of other processes are copies of this one's."""

    def __init__(self, given: Inputs, example: Inputs, pad: Mapping[str, float]) -> None:
        self.given, self._example, self._pad = given, example, pad
        self.shapes: dict[str, Shape] = dict(zip(given.tensors, given.shapes, strict=True))
        self.local: list[str] = []  # the tensors of which this process has only some rows
        self.rows = range(0)  # and which
        self.is_rounded = False

    def join(self, session: native.Session) -> None:
        """With the rows that the other processes have, whose keywords are known to be alike."""
        known, batched = self._example.tensors.keys() - self._example.batched, self.given.batched
        own = [session.data_rank]
        for name, shape in self.shapes.items():
            own += [name in batched and name not in known, *shape]
        answers = session.all_gather(own)
        givers = {x[0]: x for x in reversed(answers)}
        start = 1
        for name, shape in self.shapes.items():
            is_batched, *sizes = zip(
                *(x[start : start + 1 + len(shape)] for x in answers), strict=True
            )
            whole = [max(each) for each in sizes]
            if all(is_batched):
                counts = [givers[rank][start + 1] for rank in range(session.data_ranks)]
                first, whole[0] = sum(counts[: session.data_rank]), sum(counts)
                self.local.append(name)
                self.rows = range(first, first + shape[0])
            for dim in (i for i, each in enumerate(sizes) if len(set(each)) > 1):
                if not (all(is_batched) if dim == 0 else name in self._pad):
                    raise Error(
                        f"dim {dim} of '{name}' has the sizes {sorted(set(sizes[dim]))} in the "
                        "processes. Only the rows of a batch may differ, and the lengths of the "
                        "inputs for which pad= has a value"
                    )
            self.shapes[name], start = tuple(whole), start + 1 + len(shape)

    def rounded(self) -> "Batch":
        """With each length rounded up that is not the example's, if all that have it may grow."""
        changed: dict[int, list[int]] = {}
        for name, shape in self.shapes.items():
            if (x := self._example.tensors.get(name)) is not None and x.dim() == len(shape):
                for size, known in zip(shape[1:], x.shape[1:], strict=True):
                    if size != known:
                        changed.setdefault(size, []).append(known)
        fixed = {
            n for name, shape in self.shapes.items() if name not in self._pad for n in shape[1:]
        }
        new = {n: _rounded(n, known) for n, known in changed.items() if n not in fixed}
        batch = Batch(self.given, self._example, self._pad)
        batch.local, batch.rows = self.local, self.rows
        for name, shape in self.shapes.items():
            x = self._example.tensors.get(name)
            known = x.shape if x is not None and x.dim() == len(shape) else [-1] * len(shape)
            lengths = (
                n if n == k else new.get(n, n) for n, k in zip(shape[1:], known[1:], strict=True)
            )
            batch.shapes[name] = (*shape[:1], *lengths)
        batch.is_rounded = batch.shapes != self.shapes
        return batch

    def _dtype(self, name: str) -> torch.dtype:
        dtype, known = self.given.tensors[name].dtype, self._example.tensors.get(name)
        return known.dtype if known is not None and _kind(known.dtype) == _kind(dtype) else dtype

    @functools.cached_property
    def outline(self) -> Inputs:
        """The whole batch, without its values."""
        return self.given.replaced(
            lambda name, _: torch.empty(self.shapes[name], dtype=self._dtype(name), device="meta")
        )

    def own(self, name: str) -> Tensor:
        """This process's rows, at the common length."""
        x = self.given.tensors[name]
        lacking = [n - size for n, size in zip(self.shapes[name][1:], x.shape[1:], strict=True)]
        if not any(lacking):
            return x
        return F.pad(x, [n for each in reversed(lacking) for n in (0, each)], value=self._pad[name])

    def __getitem__(self, name: str) -> Tensor:
        x = self.own(name)
        if name not in self.local or len(x) == self.shapes[name][0]:
            return x
        if not len(x):
            return x.new_zeros(self.shapes[name])
        return x[(torch.arange(self.shapes[name][0], device=x.device) - self.rows.start) % len(x)]

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def values_for(self, outline: Inputs) -> Inputs:
        """To trace on. The outline may be that of the first micro-batch."""
        return outline.replaced(
            lambda name, x: (
                self[name].detach()[: len(x)].to(x.dtype)
                if x.dim()
                else self[name].detach().to(x.dtype)
            )
        )

    def parts(self, outline: Inputs) -> Iterator[Mapping[str, Tensor]]:
        """One for each time that a program with these inputs runs."""
        batched = outline.batched
        rows, total = (
            (len(outline.tensors[batched[0]]), self.shapes[batched[0]][0]) if batched else (1, 1)
        )
        if rows == total:
            yield self
            return
        whole = dict(self)
        for start in range(0, total, rows):
            yield {
                name: x[start : start + rows] if name in batched else x for name, x in whole.items()
            }

    def part_of(self, name: str, whole: Tensor) -> Tensor:
        """Of a tensor like that input, the part that this process gave."""
        whole = whole[self.rows.start : self.rows.stop] if name in self.local else whole
        return whole[tuple(map(slice, self.given.tensors[name].shape))]

    def unpadded(self, result: Tensor) -> Tensor:
        """A result with rows has a length where the inputs do, or twice as attention weights."""
        for name, x in self.given.tensors.items():
            for dim, (size, padded) in enumerate(zip(x.shape, self.shapes[name], strict=True)):
                is_weights = result.dim() == 4 and result.shape[2:] == (padded, padded)
                for each in ((2, 3) if is_weights else (dim,)) if dim and size < padded else ():
                    if result.shape[each : each + 1] == (padded,):
                        result = result.narrow(each, 0, size)
        return result
