"""Runs `torch.export` on what is wanted of a model's output."""

import gc
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import Error, UnsupportedOp
from .custom_gradients import tracing_both_directions
from .decompositions import decomposition_table, only_from_the_table
from .draws import ADVICE, watched_draws
from .experts import tracing_experts
from .inputs import Inputs
from .known_values import remembered_sizes
from .observers import Observer, finding_observers
from .outputs import LOSS, Output, Wanted, results_of
from .outputs import loss_of as loss_of
from .places import model_line
from .precision import note_types, seeing_regions
from .renaming import rename_ops
from .state import Change, State, is_like
from .watcher import PLACE, Watcher

Dims = Collection[tuple[str, int]]  # of the inputs
PREFIX = "model."  # of the names in the exported program


@dataclass
class Capture:
    program: torch.export.ExportedProgram
    undecomposed: torch.export.ExportedProgram | None  # if it differs, until it is checked
    checkpointed: list[str]  # the modules that run under torch.utils.checkpoint
    unsupported: list[UnsupportedOp]  # beside those in the graph
    outside: list[Tensor]  # that the model reads, and that are neither parameters nor buffers
    differentiated: set[str]  # the parameters that autograd reaches from the loss
    changes: list[Change]  # that the call makes to Python's objects
    remembered: list[Change]  # those with real values, which a step must make too
    replaced: dict[str, Any]  # by a second call, which has not read them; each with its key
    observers: list[Observer]
    wanted: Wanted
    symbolic: Dims
    results: list[str]  # the names of the graph's last outputs; a loss is the very last
    output: Output  # with no shapes yet


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def example_for(model: nn.Module, inputs: Inputs) -> tuple[Tensor, ...]:
    """Copies, since one tensor under two names would become one placeholder."""
    device = next((weight.device for weight in model.parameters()), "cpu")
    return tuple(x.detach().to(device, copy=True) for x in inputs.tensors.values())


def _untraceable(error: Exception, cause: str) -> Error:
    file, line = model_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    place = f"{file}:{line}: " if file else ""
    return Error(f"{place}torch.export cannot trace the model: {cause}")


def _set_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._buffers[attribute] = buffer


def _write_assigned_buffers(model: nn.Module, before: Mapping[str, Tensor]) -> None:
    """The export notices a buffer that is written in place, but not one that is assigned."""
    assigned = {}
    for name, new in model.named_buffers(remove_duplicate=False):
        if (old := before.get(name, new)) is not new:
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise Error(
                    f"the model's forward changes the shape or dtype of the buffer '{name}'"
                )
            assigned[name] = new.detach().clone()
    _set_buffers(model, {name: before[name].copy_(new) for name, new in assigned.items()})


def _saved_tensors(model: nn.Module) -> dict[str, int]:
    """What a state dict has. A buffer may be replaced, since the graph can write it."""
    saved = {name: id(x) for name, x in model.named_parameters(remove_duplicate=False)}
    for name, _ in model.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            saved[name] = 0
    return saved


class _Tracer:
    """Calls the model inside the export, which has given it fake parameters and buffers."""

    def __init__(
        self, model: nn.Module, inputs: Inputs, wanted: Wanted, written: Collection[str] | None
    ) -> None:
        self.model, self.inputs, self.wanted, self.written = model, inputs, wanted, written
        self.names: list[str] = []
        self.output = Output()
        self.real, self.watcher = tensors_of(model), Watcher()
        self.changes: list[Change] = []
        self.remembered: list[Change] = []
        self.replaced: dict[str, Any] = {}
        self.differentiated: set[str] = set()

    def _call(self, tensors: Collection[Tensor]) -> dict[str, Tensor]:
        saved = _saved_tensors(self.model)
        try:
            with watched_draws(), tracing_both_directions(), tracing_experts(), self.watcher:
                with torch.set_grad_enabled(self.wanted.has_gradients):
                    output = self.inputs.call(self.model, list(tensors), self.wanted.fields)
                results, builder, read = results_of(output, self.wanted)
                self.output = Output(builder, {name: ((), results[name].dtype) for name in read})
                # Copies, so that each is a node of its own, even if it is a constant or an input.
                results |= {name: x.clone() for name, x in results.items() if name != LOSS}
        except GuardOnDataDependentSymNode as error:
            # Left to the export, it would print the whole graph so far.
            raise _untraceable(error, "it branches on a tensor's values") from error
        self.watcher.check_nothing_stays_frozen()
        for name, _ in sorted(saved.items() ^ _saved_tensors(self.model).items()):
            raise Error(
                f"the model's forward creates, replaces or removes '{name}'. If only its first "
                "call does, call the model once beforehand"
            )
        return {name: self.watcher.current(x) for name, x in results.items()}

    def _call_earlier(self, tensors: Collection[Tensor], fakes: Mapping[str, Tensor]) -> None:
        """On copies of all that differs from step to step, which leaves the buffers unwritten."""
        self.watcher.is_earlier = True
        with self.watcher:
            copies = [x.clone() for x in tensors]
            buffers = {name: fakes[name].clone() for name in self.written or ()}
        _set_buffers(self.model, buffers)
        self.watcher.begin(self.real, {**fakes, **buffers})
        self._call(copies)
        _set_buffers(self.model, {name: fakes[name] for name in buffers})
        self.watcher.is_earlier = False
        self.watcher.read.clear()

    def _is_kept(self, change: Change, may_replace: bool) -> bool:
        """A second call may replace a tensor or an opaque object that it has not read."""

        def are_alike(old: Any, new: Any) -> bool:
            is_same = self.watcher.traced(old) is self.watcher.traced(new)
            return is_same or (may_replace and id(old) not in self.watcher.read)

        return is_like(change.before, change.after, are_alike)

    def results(self, tensors: Collection[Tensor]) -> tuple[Tensor, ...]:
        fakes = tensors_of(self.model)
        start = state = State(self.model, self.inputs.others)
        try:
            if self.written is not None:
                self._call_earlier(tensors, fakes)
                state = State(self.model, self.inputs.others)
            self.watcher.begin(self.real, fakes)
            buffers = dict(self.model.named_buffers(remove_duplicate=False))
            results = self._call(tensors)
            self.names = list(results)
            if self.wanted.has_gradients:
                self.watcher.find_own_gradients(results[LOSS])
            leaves = set(map(id, self.watcher.leaves))
            self.differentiated = {name for name, x in fakes.items() if id(x) in leaves}
            _write_assigned_buffers(self.model, {k: x for k, x in buffers.items() if k in fakes})
            for change in (x for x in state.changes() if not self._is_kept(x, False)):
                if self._is_kept(change, self.written is not None):
                    self.replaced[change.name] = change.key
                else:
                    self.changes.append(change)
            for name in (x.name for x in self.changes if x.is_draw):
                raise Error(f"the model's forward draws a number from {name}, {ADVICE}")
            self.remembered = remembered_sizes(self.changes)
            return tuple(results.values())
        finally:
            start.restore()


class _Flat(nn.Module):
    """Takes and gives flat tensors, since an output may hold a cache."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.model = tracer.model
        self.results = tracer.results

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.results(tensors)


def _place_regions(root: fx.GraphModule) -> None:
    """The ops under an autocast take the place of their region, which has none: use the first's."""
    for body in root.graph.find_nodes(op="get_attr"):
        inner = getattr(root, str(body.target), None)
        nodes = inner.graph.nodes if isinstance(inner, fx.GraphModule) else ()
        calls = [x.meta.get("custom", {}) for x in nodes if x.op == "call_function"]
        if places := [notes[PLACE] for notes in calls if PLACE in notes]:
            for region in body.users:
                region.meta["custom"] = region.meta.get("custom", {}) | {PLACE: places[0]}


@contextmanager
def as_in_a_step() -> Iterator[None]:
    """With gradients and without torch.compile, whatever the caller has set."""
    with torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        with only_from_the_table(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # of PyTorch to itself
            warnings.filterwarnings("ignore", "You are calling torch.compile inside")
            yield


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace makes so many objects that Python would walk its whole heap several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    model: nn.Module,
    inputs: Inputs,
    wanted: Wanted,
    symbolic: Dims,
    written: Collection[str] | None = None,
) -> Capture:
    """Leaves the model as it was. Given the buffers that it writes, traces its second call."""
    tracer = _Tracer(model, inputs, wanted, written)
    watcher = tracer.watcher
    with ExitStack() as stack:
        stack.enter_context(_without_collections())
        stack.callback(State(model, inputs.others).restore)
        observers = stack.enter_context(finding_observers(model))
        for name, module in list(model.named_modules())[1:]:
            hook = partial(watcher.enter_module, name)
            stack.enter_context(module.register_forward_pre_hook(hook))
            stack.enter_context(module.register_forward_hook(watcher.leave_module))
        stack.enter_context(as_in_a_step())
        stack.enter_context(seeing_regions())
        stack.enter_context(fx_traceback.preserve_node_meta())
        try:
            example = example_for(model, inputs)
            sizes = tuple(
                {
                    i: torch.export.Dim.AUTO
                    for i, n in enumerate(x.shape)
                    if n > 1 and (name, i) in symbolic
                }
                for name, x in inputs.tensors.items()
            )
            program = torch.export.export(
                _Flat(tracer), example, dynamic_shapes=(sizes,) if symbolic else None, strict=False
            )
            for node in program.graph.find_nodes(op="placeholder"):
                node.meta.pop("custom", None)  # a process's first torch.cond leaves a clash there
            _place_regions(program.graph_module)
            note_types(program.graph_module)
            is_renamed = rename_ops(program.graph)
            decomposed = (
                program if is_renamed else program.run_decompositions(decomposition_table())
            )
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            raise _untraceable(error, cause) from error
    outside = [x for x in watcher.read.values() if not isinstance(watcher.traced(x), FakeTensor)]
    return Capture(
        decomposed,
        None if is_renamed else program,
        watcher.checkpointed,
        watcher.unsupported,
        outside,
        tracer.differentiated,
        tracer.changes,
        tracer.remembered,
        tracer.replaced,
        list(observers),
        wanted,
        symbolic,
        tracer.names,
        tracer.output,
    )
