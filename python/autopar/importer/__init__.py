"""From a PyTorch model to an autopar program."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..errors import Error, UnsupportedOpsError
from ..watching import inner
from . import carried_state, views
from .capture import PREFIX, Capture, Dims, capture, tensors_of
from .eager_check import can_run, hold_to_eager, is_affordable, short_examples
from .formulas import Formula, Formulas
from .gradients import check_outside_tensors, is_hooked, with_zero_gradients
from .graph import HELD_AS, Value, binary, broadcast, cast, constant, plain_torch, stamp
from .inputs import Inputs
from .lowering import lower_graph
from .observers import Observer, muting
from .outputs import LOSS, Output, Wanted
from .program import Kind, Program, Source
from .side_effects import SideEffects, find_side_effects
from .sizes import Conditions, Sizes
from .state import assign

__all__ = ["Inputs", "Wanted", "identity_of", "tensors_of", "trace_model"]


def identity_of(tensor: Tensor) -> Hashable:
    """Equal for tied weights, also where loading has made two objects of them."""
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    tensor = inner(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _source(name: str, kind: Kind, tensor: Tensor) -> Source:
    if tensor.dtype not in HELD_AS:
        raise Error(f"'{name}' is {tensor.dtype}, but floats must be float32 or bfloat16")
    value = Value("argument", tuple(tensor.shape), HELD_AS[tensor.dtype])
    is_trained = kind is Kind.PARAMETER and tensor.requires_grad
    return Source([name], kind, tensor, is_trained, parts={name: value})


def _input_sources(inputs: Inputs) -> list[Source]:
    batched = inputs.batched
    return [
        _source(k, Kind.BATCH if k in batched else Kind.INPUT, x) for k, x in inputs.tensors.items()
    ]


def _model_sources(model: nn.Module, written: set[str]) -> dict[str, Source]:
    """By each of their names."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    changing = {identity_of(buffers[name]) for name in written}
    tensors = [(Kind.PARAMETER, n, x) for n, x in model.named_parameters(remove_duplicate=False)]
    tensors += [
        (Kind.BUFFER, n, x) for n, x in buffers.items() if x.is_meta or identity_of(x) in changing
    ]
    by_identity: dict[Hashable, Source] = {}
    by_address: dict[int, str] = {}
    for kind, name, tensor in tensors:
        if is_hooked(tensor):
            raise Error(f"'{name}' has a hook on its gradient, which a compiled step cannot call")
        if tied := by_identity.get(identity_of(tensor)):
            tied.names.append(name)
            continue
        if tensor.data_ptr() and (other := by_address.setdefault(tensor.data_ptr(), name)) != name:
            raise Error(
                f"'{other}' and '{name}' are different views of one tensor; use one of them"
            )
        by_identity[identity_of(tensor)] = _source(name, kind, tensor)
    return {name: source for source in by_identity.values() for name in source.names}


def _outputs(captured: Capture, model: nn.Module) -> tuple[dict[str, fx.Node], dict[str, fx.Node]]:
    """The results, and the next value of each buffer that the model writes."""
    buffers, exported = dict(model.named_buffers(remove_duplicate=False)), captured.program
    nodes, count = exported.graph.output_node().args[0], len(captured.results)
    changes = zip(exported.graph_signature.output_specs, nodes[:-count], strict=False)
    written = {}
    for spec, node in changes:
        if spec.kind is not OutputKind.USER_INPUT_MUTATION:
            name = str(spec.target).removeprefix(PREFIX)
            if name not in buffers:
                raise Error(f"the model's forward writes to '{name}', which is no buffer")
            written[name] = node
    return dict(zip(captured.results, nodes[-count:], strict=True)), written


def _placeholders(
    model: nn.Module, exported: ExportedProgram, given: list[Source], held: dict[str, Source]
) -> dict[fx.Node, Any]:
    values, inputs, own = {}, iter(given), tensors_of(model)
    nodes = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
        name = str(spec.target).removeprefix(PREFIX)
        if source := next(inputs) if spec.kind is InputKind.USER_INPUT else held.get(name):
            values[node] = source.parts[source.name]
            continue
        data = own.get(name, exported.constants.get(spec.target))
        if not isinstance(data, Tensor) or (data.is_meta and data.numel()):
            raise Error(f"the value of '{name}' is unknown; make it a buffer")
        values[node] = constant(
            data.new_empty(data.shape, device="cpu") if data.is_meta else data.detach().cpu()
        )
    return values


def _stored_in(buffer: Source, value: Value) -> Value:
    """The export leaves out the last copy into a buffer, which may convert and broadcast."""
    stored = broadcast(cast(value, buffer.tensor.dtype), buffer.tensor.shape)
    stamp(stored, value.origin)
    return stored


def _side_effects(
    captured: Capture, given: list[Source], values: dict[fx.Node, Any], sizes: Sizes
) -> SideEffects:
    formulas = Formulas({x.parts[x.name]: x.name for x in given})

    def formula_of(node: fx.Node) -> Formula | None:
        try:
            (value,) = lower_graph(captured.program.graph, dict(values), [node], sizes)
        except UnsupportedOpsError:
            return None
        return formulas.of(value)

    return find_side_effects(captured.program, [x.name for x in given], formula_of)


def _output(captured: Capture, results: dict[str, Value], given: list[Source]) -> Output:
    rows = {x.tensor.shape[:1] for x in given if x.kind is Kind.BATCH}
    types = {name: (results[name].shape, x[1]) for name, x in captured.output.types.items()}
    batched = (name for name, (shape, _) in types.items() if shape[:1] in rows and name != LOSS)
    return replace(captured.output, types=types, batched=frozenset(batched))


def _lowered(
    model: nn.Module, inputs: Inputs, captured: Capture, kept: Collection[str], sizes: Sizes
) -> Program:
    exported, given = captured.program, _input_sources(inputs)
    nodes, written = _outputs(captured, model)
    held = _model_sources(model, {*written, *kept})
    values = _placeholders(model, exported, given, held)
    sources = [*given, *dict.fromkeys(held.values())]
    with plain_torch():
        lowered = lower_graph(
            exported.graph,
            values,
            [*nodes.values(), *written.values()],
            sizes,
            captured.unsupported,
        )
        results = dict(zip(nodes, lowered, strict=False))
        output = _output(captured, results, given)
        if loss := results.pop(LOSS, None):
            reached = [x for x in sources if captured.differentiated.intersection(x.names)]
            results = {LOSS: with_zero_gradients(views.reshape(loss, ()), reached)} | results
            stamp(results[LOSS], loss.origin)
        for name, value in zip(written, lowered[len(nodes) :], strict=True):
            held[name].next = _stored_in(held[name], value)
        effects = _side_effects(captured, given, values, sizes)
        effects.remember = partial(assign, model, captured.remembered)
        for zero in lower_graph(exported.graph, values, effects.in_step, sizes):
            name, result = next(iter(results.items()))
            results[name] = binary(
                "or" if result.dtype == torch.bool else "add", result, cast(zero, result.dtype)
            )
            stamp(results[name], zero.origin)
        program = Program(inputs, sources, results, captured.checkpointed, captured.outside)
        program.output = output
        program.side_effects = effects
    return program


def _effects_of(program: Program) -> Hashable:
    return len(program.side_effects.assertions), *program.side_effects.writes


class Traced:
    """A graph of the model, for all the sizes at which it is the same."""

    def __init__(self, captured: Capture, inputs: Inputs, kept: Collection[str]) -> None:
        self.inputs = inputs.replaced(lambda _, x: x.to("meta"))
        self.stored: dict[str, Any] = {}  # what forward assigns and never reads: names and keys
        self._captured, self._kept = captured, kept
        self._conditions = Conditions(captured.program)
        self.observers = set(captured.observers)

    def serves(self, inputs: Inputs) -> bool:
        if inputs.batched != self.inputs.batched:
            return False
        return self._conditions.bind(inputs.shapes) is not None

    def program(self, model: nn.Module, inputs: Inputs) -> Program:
        sizes = self._conditions.bind(inputs.shapes)
        if sizes is None:
            raise Error(f"the model's trace does not hold for the shapes {inputs.shapes}")
        return _lowered(model, inputs, self._captured, self._kept, sizes)

    def _shortened(self, model: nn.Module, inputs: Inputs) -> Iterator[tuple[Capture, Program]]:
        for short in filter(self.serves, short_examples(inputs)):
            with suppress(Error):
                yield self._captured, self.program(model, short)

    def _retraced(self, model: nn.Module, inputs: Inputs) -> Iterator[tuple[Capture, Program]]:
        for short in (x for x in short_examples(inputs) if not self.serves(x)):
            with suppress(Error):
                captured = capture(model, short, self._captured.wanted, ())
                yield captured, Traced(captured, short, self._kept).program(model, short)

    def check_against_eager(self, model: nn.Module, program: Program) -> None:
        """On a short example, if this very graph serves one. Otherwise on its own, and if that
        is too large, another trace on a short example stands for it."""
        tries = itertools.chain(
            self._shortened(model, program.inputs),
            [(self._captured, program)]
            if is_affordable(program)
            else self._retraced(model, program.inputs),
        )
        for captured, each in tries:
            if is_affordable(each) and hold_to_eager(model, captured, each):
                return

    def check_observers(self, model: nn.Module, program: Program, known: Set[Observer]) -> None:
        """A hook that the step is the same without is there for something that a step cannot do.
        The `known` ones have a part in another trace."""
        captured, inputs = self._captured, program.inputs
        for code, owner in dict(x for x in reversed(captured.observers) if x not in known).items():
            try:
                with muting(model, code):
                    muted = capture(model, inputs, captured.wanted, captured.symbolic)
                other = Traced(muted, inputs, self._kept).program(model, inputs)
            except Error:
                continue
            if _effects_of(other) == _effects_of(program) and carried_state.are_same(
                program, other
            ):
                raise Error(
                    f"a forward hook on {owner} changes nothing that the model computes, and a "
                    "compiled step cannot call it. Remove it; to log a value, copy it into a "
                    "buffer or name it in outputs="
                )


def trace_model(
    model: nn.Module,
    inputs: Inputs,
    kept: Collection[str] = (),
    wanted: Wanted = Wanted(),  # noqa: B008
    symbolic: Dims = (),
    is_checked: bool = True,
) -> tuple[Traced, Program]:
    """`kept` names buffers that become arguments although the model does not write them.
    `is_checked` needs the model's present values."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    captured = capture(model, inputs, wanted, symbolic)
    traced = Traced(captured, inputs, kept)
    program = traced.program(model, inputs)
    check_outside_tensors(captured.outside, program)
    if captured.changes:
        written = [name for x in program.sources if x.next is not None for name in x.names]
        second = capture(model, inputs, wanted, symbolic, written)
        carried_state.check_second_call(captured, second, program)
        # What the model remembers, it has before the next call, which is then traced anew.
        if len(captured.remembered) < len(captured.changes):
            later = Traced(second, inputs, kept).program(model, inputs)
            carried_state.check_same(captured, program, later)
        traced.stored = carried_state.only_stored(model, second)
    if wanted.has_gradients and is_checked and can_run(model, inputs):
        traced.check_against_eager(model, program)
    captured.undecomposed, captured.changes = None, []
    return traced, program
