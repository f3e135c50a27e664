"""From a model as it is now to a trace, and from a trace to the plan for one shape of batch."""

import hashlib
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from . import native, watching
from .errors import LayoutWarning
from .importer import Inputs, Wanted, tensors_of, trace_model
from .importer.capture import Dims
from .importer.fused_weights import Parts, part_fused_weights
from .importer.gradients import differentiated
from .importer.index_limits import find_index_limits
from .importer.precision import as_under_autocast
from .importer.program import Kind, Program, Source
from .importer.state import find_places
from .importer.text import write_program
from .mirror import Bound, Slot
from .optimizers import Rows, Update, rows_of, write_functions
from .recipe import Recipe
from .snapshot import Snapshot, recording_reads

STATE_ROLES = (native.PARAM, native.BUFFER, native.STATE)
TRACING = threading.RLock()  # torch.export patches PyTorch for the whole process
# What a plan takes in this process and on the ranks, for each byte of its program's text.
BYTES_PER_TEXT = 24


@dataclass(frozen=True)
class Held:
    """A parameter or a buffer that is an argument of the step."""

    names: list[str]
    slot: Slot
    shape: torch.Size
    dtype: torch.dtype
    has_gradient: bool

    @property
    def gradient(self) -> Slot:
        return replace(self.slot, role=native.GRADIENT)


@contextmanager
def _outside_callers_contexts(model: nn.Module) -> Iterator[None]:
    with TRACING, torch.inference_mode(False), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(watching.paused(tensors_of(model).values()))
        yield


class Trace:
    """The model's graph, and what it assumes.

    `kept` names frozen parameters and unwritten buffers that the ranks hold as state all the same,
    because their values are this run's own, and belong in its checkpoints.
    """

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        wanted: Wanted,
        kept: set[str],
        symbolic: Dims = (),
        is_checked: bool = True,
    ) -> None:
        model, self.wanted, self.is_symbolic = recipe.model, wanted, bool(symbolic)
        self.trained, self.kept = recipe.trained(), set(kept)
        self.uses = 0
        buffers = dict(model.named_buffers(remove_duplicate=False))
        watching.release_all(x for x in tensors_of(model).values() if is_checked)
        watching.release_all(x for name, x in buffers.items() if name not in kept)
        with _outside_callers_contexts(model), ExitStack() as stack:
            if recipe.setting("amp"):
                stack.enter_context(as_under_autocast())
            reads = stack.enter_context(recording_reads())
            self._traced, program = trace_model(
                model, inputs, kept & buffers.keys(), wanted, symbolic, is_checked
            )
            self._traced.check_observers(
                model, program, recipe.observers if wanted.whole else set()
            )
        recipe.observers |= self._traced.observers
        self.stored = find_places(model, inputs.others, self._traced.stored)
        self._first: Program | None = program
        self._arguments = {name for x in program.of_kind(Kind.BUFFER) for name in x.names}
        written = {name for x in program.sources if x.next is not None for name in x.names}
        self.holds = self.kept | self.trained | written  # as state, or else as constants for good
        self.snapshot = Snapshot(model, inputs.others | {"the loss": inputs.loss}, reads)
        own = set(map(id, tensors_of(model).values()))
        self._outside = {
            f"the tensor {self.snapshot.path_of(x) or index}": x
            for index, x in enumerate(program.outside)
            if id(x) not in own and x.layout is torch.strided and not x.is_meta
        }
        self.folded = {key: native.checksum(x) for key, x in self.constants(model).items()}

    def is_for(self, inputs: Inputs, wanted: Wanted) -> bool:
        """Whatever their sizes."""
        return wanted == self.wanted and inputs.is_like(self._traced.inputs)

    def serves(self, inputs: Inputs, wanted: Wanted) -> bool:
        return self.is_for(inputs, wanted) and self._traced.serves(inputs)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self._traced.inputs.shapes

    def program(self, model: nn.Module, inputs: Inputs) -> Program:
        program, self._first = self._first, None
        self.uses += 1
        if program is None or inputs.shapes != self.shapes:
            with _outside_callers_contexts(model):
                program = self._traced.program(model, inputs)
        for source in program.of_kind(Kind.PARAMETER, Kind.BUFFER):
            source.is_trained = source.name in self.trained
            if source.next is None and not source.is_trained and self.kept & set(source.names):
                source.next = source.parts[source.name]
        return program

    def constants(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors that are compiled into its steps."""
        buffers = {k: x for k, x in model.named_buffers() if k not in self._arguments}
        return {name: x for name, x in buffers.items() if x.layout is torch.strided} | self._outside

    def refolded(self, model: nn.Module) -> list[str]:
        """The constants that have other values now."""
        now = self.constants(model)
        return [
            key
            for key, checksum in self.folded.items()
            if key not in now or native.checksum(now[key]) != checksum
        ]


@dataclass(frozen=True)
class Request:
    """What a call wants run."""

    inputs: Inputs  # without values; of one micro-batch, if those are independent
    wanted: Wanted
    calls: int | None = None  # of the model, one for each independent micro-batch

    def is_same(self, other: "Request") -> bool:
        own, others = ((x.wanted, x.calls, x.inputs.shapes) for x in (self, other))
        return own == others and self.inputs.is_like(other.inputs)


class Step:
    """A plan. It keeps no part of the program, whose constants share the model's memory."""

    def __init__(
        self,
        recipe: Recipe,
        trace: Trace,
        request: Request,
        updates: Mapping[str, Update],
        sibling: "Step | None" = None,
        calls: int | None = None,
    ) -> None:
        """It holds its state as `sibling` does."""
        self.trace, self.request, is_step = trace, request, not request.wanted.whole
        program = trace.program(recipe.model, request.inputs)
        self.limits, self.side_effects = find_index_limits(program), program.side_effects
        self.output = program.output
        reached = differentiated(program.loss) if program.loss else set()
        given = program.of_kind(Kind.BATCH, Kind.INPUT)
        self.differentiated = [x.name for x in given if x.parts[x.name] in reached]
        # An update that is not elementwise needs all of its weight.
        whole = {name for name, x in updates.items() if not x.tape.is_elementwise}
        self.parts: Parts = part_fused_weights(program, sibling.parts if sibling else None, whole)
        sources = program.of_kind(Kind.PARAMETER, Kind.BUFFER)
        rows = rows_of({x.name: updates[x.name] for x in sources if x.name in updates})
        functions = write_functions(rows, sources)
        text = write_program(program, inline_limit=0, functions=functions)
        start = time.perf_counter()
        recipe.choose(program, text.mlir, calls or request.calls)
        settings = recipe.settings(program, is_step, calls or request.calls)
        name = type(recipe.model).__name__
        self.plan: native.Plan = native.Plan(
            text.mlir, name, settings, sibling.plan if sibling else None
        )
        self.compile_seconds = time.perf_counter() - start
        # A search has weighed what these warn of.
        is_news = trace.uses == 1 and not sibling and not recipe.choice
        for warning in self.plan.warnings() if is_news else ():
            warnings.warn(warning, LayoutWarning, stacklevel=5)

        self.constants = text.constants
        self.terms = hashlib.sha256(f"{text.mlir}{settings}".encode()).hexdigest()
        self.state = {key for key in self.plan.tensors if key[0] in STATE_ROLES}
        self.held = {source.name: self._held(recipe, source) for source in sources}
        self.rows = Rows(rows, self.updated.keys())
        tensors = (*self.constants.values(), *request.inputs.tensors.values())
        self.bytes = BYTES_PER_TEXT * len(text.mlir) + 2 * sum(x.nbytes for x in tensors)

    def _held(self, recipe: Recipe, source: Source) -> Held:
        has_gradient = all((native.GRADIENT, name) in self.plan.tensors for name in source.parts)
        if source.next is not None:
            role, changes = native.BUFFER, source.next is not source.parts[source.name]
        else:
            role, changes = native.PARAM if source.is_trained else native.INPUT, has_gradient
            changes = changes and recipe.optimizer_kind != "none"
        sizes = (x.shape[source.dim] if x.shape else 1 for x in source.parts.values())
        parts = tuple(zip(source.parts, sizes, strict=True))
        is_lazy = recipe.is_lazy and source.kind is Kind.PARAMETER
        slot = Slot(role, parts, source.dim, changes, is_models=True, is_lazy=is_lazy)
        return Held(source.names, slot, source.tensor.shape, source.tensor.dtype, has_gradient)

    @property
    def buffers(self) -> set[str]:
        """What the ranks hold as buffers, by each name."""
        held = (x for x in self.held.values() if x.slot.role == native.BUFFER)
        return {name for x in held for name in x.names}

    def holds(self, model: nn.Module, kept: set[str]) -> bool:
        """Whether its state is that of this model."""
        tensors = tensors_of(model)
        return kept <= self.trace.holds and all(
            name in tensors and (tensors[name].shape, tensors[name].dtype) == (x.shape, x.dtype)
            for name, x in self.held.items()
        )

    def bindings(self, model: nn.Module) -> dict[str, Bound]:
        tensors = tensors_of(model)
        bound = {name: Bound(tensors[name], held.slot) for name, held in self.held.items()}
        for key, tensor in self.trace.constants(model).items():
            bound[key] = Bound(tensor, Slot(is_models=key in tensors))
        return bound

    @property
    def updated(self) -> dict[str, Slot]:
        """The parameters that the optimizer changes."""
        return {name: x.slot for name, x in self.held.items() if x.has_gradient and x.slot.changes}
