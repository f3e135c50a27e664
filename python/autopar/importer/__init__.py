"""From a PyTorch model to an autopar program."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..errors import Error, UnsupportedOpsError
from . import carried_state, views
from .capture import PREFIX, Capture, capture
from .eager_check import hold_to_eager
from .formulas import Formula, Formulas
from .gradients import check_outside_tensors, is_hooked, with_zero_gradients
from .graph import HELD_AS, Value, broadcast, cast, constant, plain_torch, stamp
from .inputs import Inputs
from .lowering import lower_graph
from .outputs import LOSS, Output, Wanted
from .patterns import recognise_patterns
from .program import Kind, Program, Source
from .side_effects import SideEffects, find_side_effects

__all__ = ["Wanted", "identity_of", "import_model"]


def identity_of(tensor: Tensor) -> Hashable:
    """Equal for tied weights, also where loading has made two objects of them."""
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _source(name: str, kind: Kind, tensor: Tensor) -> Source:
    if tensor.dtype not in HELD_AS:
        raise Error(f"'{name}' is {tensor.dtype}, but floats must be float32 or bfloat16")
    value = Value("argument", tuple(tensor.shape), HELD_AS[tensor.dtype])
    is_trained = kind is Kind.PARAMETER and tensor.requires_grad
    return Source([name], kind, tensor, is_trained, parts={name: value})


def _input_sources(inputs: Inputs) -> list[Source]:
    lengths = [x.shape[:1] for x in inputs.tensors.values() if x.dim()]
    batch = lengths[0] if lengths else None
    if batch == (1,):  # as in position ids, which all rows share
        batch = max(lengths, key=lengths.count)
    return [
        _source(name, Kind.BATCH if x.shape[:1] == batch else Kind.INPUT, x)
        for name, x in inputs.tensors.items()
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
    exported: ExportedProgram, given: list[Source], held: dict[str, Source]
) -> dict[fx.Node, Any]:
    values, inputs = {}, iter(given)
    nodes = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
        name = str(spec.target).removeprefix(PREFIX)
        if source := next(inputs) if spec.kind is InputKind.USER_INPUT else held.get(name):
            values[node] = source.parts[source.name]
            continue
        data = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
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
    captured: Capture, given: list[Source], values: dict[fx.Node, Any]
) -> SideEffects:
    formulas = Formulas({x.parts[x.name]: x.name for x in given})

    def formula_of(node: fx.Node) -> Formula | None:
        try:
            (value,) = lower_graph(captured, dict(values), [node])
        except UnsupportedOpsError:
            return None
        return formulas.of(value)

    return find_side_effects(captured.program, [x.name for x in given], formula_of)


def _output(captured: Capture, results: dict[str, Value], given: list[Source]) -> Output:
    rows = {x.tensor.shape[:1] for x in given if x.kind is Kind.BATCH}
    types = {name: (results[name].shape, x[1]) for name, x in captured.output.types.items()}
    batched = (name for name, (shape, _) in types.items() if shape[:1] in rows and name != LOSS)
    return replace(captured.output, types=types, batched=frozenset(batched))


def _lowered(model: nn.Module, inputs: Inputs, captured: Capture, kept: Collection[str]) -> Program:
    exported, given = captured.program, _input_sources(inputs)
    nodes, written = _outputs(captured, model)
    held = _model_sources(model, {*written, *kept})
    values = _placeholders(exported, given, held)
    sources = [*given, *dict.fromkeys(held.values())]
    with plain_torch():
        lowered = lower_graph(captured, values, [*nodes.values(), *written.values()])
        results = dict(zip(nodes, lowered, strict=False))
        output = _output(captured, results, given)
        if loss := results.pop(LOSS, None):
            reached = [x for x in sources if captured.differentiated.intersection(x.names)]
            results = {LOSS: with_zero_gradients(views.reshape(loss, ()), reached)} | results
            stamp(results[LOSS], loss.origin)
        for name, value in zip(written, lowered[len(nodes) :], strict=True):
            held[name].next = _stored_in(held[name], value)
        program = Program(inputs, sources, results, captured.checkpointed, captured.outside)
        program.output = output
        program.side_effects = _side_effects(captured, given, values)
        recognise_patterns(program.outputs)
    return program


def import_model(
    model: nn.Module,
    example: Mapping[str, Any],
    kept: Collection[str] = (),
    wanted: Wanted | None = None,
) -> Program:
    """`kept` names buffers that become arguments although the model does not write them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    inputs, wanted = Inputs(example), wanted or Wanted()
    captured = capture(model, inputs, wanted)
    program = _lowered(model, inputs, captured, kept)
    check_outside_tensors(captured.outside, program)
    program.unrun += captured.observers + program.side_effects.unchecked
    if captured.changes:
        written = [name for x in program.sources if x.next is not None for name in x.names]
        second = capture(model, inputs, wanted, written)
        carried_state.check_second_call(captured, second, program)
        carried_state.check_same(captured, program, _lowered(model, inputs, second, kept))
        program.unrun += carried_state.stored_notes(model, second)
    if wanted.has_gradients:
        hold_to_eager(model, captured, program)
    return program
