"""The traces and plans that a trainer keeps. It makes those that it lacks, and forgets old ones."""

import warnings
from collections.abc import Callable, Mapping

from .batches import Batch
from .compiling import Request, Step, Trace
from .errors import Error
from .importer import Wanted
from .optimizers import Update
from .recipe import Recipe

MAX_TRACES = 12
LEAST_STEPS, MAX_STEPS, MAX_BYTES = 4, 64, 128 << 20
MANY_TRACES = 8
PADDING_MASK = "attention_mask"
# A symbolic trace takes about as long as three others. After this many in vain, there are no more.
MAX_UNUSED = 3


def request_for(recipe: Recipe, batch: Batch, wanted: Wanted) -> Request:
    outline = batch.outline
    if wanted.whole or not (recipe.is_independent or outline.chunks) or not outline.batched:
        return Request(outline, wanted)
    rows = len(outline.tensors[outline.batched[0]])
    size = max(-(-rows // recipe.micro_batches), 1)  # as torch.chunk() cuts
    chunks = outline.chunks or tuple(min(size, rows - start) for start in range(0, rows, size))
    batched = outline.batched
    if len(set(chunks)) == 1:
        first = outline.replaced(lambda name, x: x[: chunks[0]] if name in batched else x)
        first.chunks = ()
        if first.batched == batched:
            return Request(first, wanted, len(chunks))
    outline = outline.replaced(lambda _, x: x)
    outline.chunks = chunks
    return Request(outline, wanted, 1)


class Library:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.traces: list[Trace] = []  # both lists have the last one used first
        self.steps: list[Step] = []
        self._retraces = self._unused = 0
        # Dims of the inputs. A padding mask is there because texts differ in length.
        self._varied = {(name, 1) for name in (*recipe.pad, PADDING_MASK)}

    def find_trace(self, request: Request, fits: Callable[[Trace], bool]) -> Trace | None:
        return next(
            (x for x in self.traces if x.serves(request.inputs, request.wanted) and fits(x)), None
        )

    def _symbolic_dims(self, request: Request) -> set[tuple[str, int]]:
        """The rows, and the dims that have varied. None for the first shape, nor for one last batch
        with fewer rows."""
        inputs = request.inputs
        alike = [x for x in self.traces if x.is_for(inputs, request.wanted)]
        shapes = {x.shapes for x in alike} | {inputs.shapes}
        for name, *own in zip(inputs.tensors, *shapes, strict=True):
            sizes = enumerate(zip(*own, strict=True))
            self._varied |= {(name, dim) for dim, each in sizes if len(set(each)) > 1}
        has_lengths = any(dim and name in inputs.tensors for name, dim in self._varied)
        if self._unused >= MAX_UNUSED or inputs.chunks or not (has_lengths or len(shapes) > 2):
            return set()
        lengths = {
            x.shape[dim]
            for name, x in inputs.tensors.items()
            for dim in range(x.dim())
            if (name, dim) in self._varied
        }
        return {
            (name, dim)
            for name, x in inputs.tensors.items()
            for dim, size in enumerate(x.shape)
            if size in lengths or (dim == 0 and name in inputs.batched)
        }

    def _note_retrace(self, request: Request) -> None:
        model = self._recipe.model
        last = next((x for x in self.traces if x.wanted == request.wanted), None)
        causes = [last.snapshot.difference(), *last.refolded(model)] if last else []
        if (
            last
            and last.shapes == request.inputs.shapes
            and not last.is_for(request.inputs, last.wanted)
        ):
            causes.append("a keyword that is no tensor")
        cause = next(filter(None, causes), None)
        self._retraces += cause is not None
        if cause and self._retraces == MANY_TRACES - 1:
            warnings.warn(
                f"the step has been compiled {MANY_TRACES} times, lately because {cause} changed. "
                "A number that changes often is faster in a buffer, or as a tensor of the batch",
                RuntimeWarning,
                stacklevel=7,
            )

    def trace(
        self, request: Request, batch: Batch, kept: set[str], wished: set[str], is_checked: bool
    ) -> Trace:
        """The `wished` are kept too, unless the model can be traced only with them as constants."""
        self._note_retrace(request)
        inputs = batch.values_for(request.inputs)
        dims = self._symbolic_dims(request)
        tries = [(kept | wished, dims)] if dims else []
        tries += [(kept | wished, set()), *([(kept, set())] if wished - kept else [])]
        for number, (names, symbolic) in enumerate(tries, 1):
            try:
                trace = Trace(self._recipe, inputs, request.wanted, names, symbolic, is_checked)
                break
            except Error:
                if number == len(tries):
                    raise
        self._unused += bool(dims) * (1 if trace.is_symbolic else MAX_UNUSED)
        trace.holds |= wished
        self.traces = [trace, *self.traces][:MAX_TRACES]
        return trace

    def compile(
        self, trace: Trace, request: Request, updates: Mapping[str, Update], sibling: Step | None
    ) -> Step:
        if trace.is_symbolic and trace.uses:
            self._unused = 0
        try:
            return Step(self._recipe, trace, request, updates, sibling)
        except Error as error:
            if request.wanted.whole and "cannot be cut into micro-batches" in str(error):
                return Step(self._recipe, trace, request, updates, sibling, calls=1)
            if request.wanted.whole or "that the session holds" not in str(error):
                raise
        return Step(self._recipe, trace, request, updates)

    def use(self, step: Step, needed: Step) -> list[Step]:
        """Returns the steps to drop. All processes come to the same answer."""
        self.traces = [step.trace, *(x for x in self.traces if x is not step.trace)][:MAX_TRACES]
        steps, size = dict.fromkeys([step, needed, *self.steps]), 0
        kept: list[Step] = []
        for each in steps:
            size += each.bytes
            if len(kept) < LEAST_STEPS or (len(kept) < MAX_STEPS and size <= MAX_BYTES):
                kept.append(each)
        self.steps = kept
        return [x for x in steps if x not in kept]
