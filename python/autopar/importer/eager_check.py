"""Holds a traced step to one eager step on the example, for what no other check knows of.

Both run in PyTorch, with the same dropout masks. The loss, the gradients and the written buffers
must agree. The model, its gradients and the random generators are left as they were.

A model of any size can be checked: its example is cut short, and no gradient is kept whole.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import Error
from .capture import PREFIX, Capture, as_in_a_step, example_for, loss_of, tensors_of
from .custom_gradients import Differentiating
from .graph import in_order
from .inputs import Inputs
from .ops.table import aten
from .program import Kind, Program
from .state import State

# A model is often compiled because one device cannot run it. The limits are fixed, so that all
# processes of a job decide alike.
MAX_BYTES = 2 << 30
MAX_MULTIPLICATIONS = 5 * 10**10
SHORT_ROWS, SHORT_LENGTH = 2, 8
MAX_USES = 2 * SHORT_ROWS * SHORT_LENGTH  # of each weight, where that allows more
SKETCH_SIZE = 4093
# Of a tensor's own norm, and of the norm of all gradients, beside which some are only rounding.
TOLERANCES = {torch.float32: (5e-3, 1e-4), torch.bfloat16: (0.2, 0.02)}
LEAST_ERROR = 1e-6

LOSS = "the loss"
Outcome: TypeAlias = dict[str, Tensor]  # by what a message calls each

# A graph's strides need not be those of its trace, and its copies have no derivative.
REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.copy.default: lambda old, new, *_: old.clone().copy_(new),
    aten.bernoulli.p: lambda like, p=0.5, **_: _mask(like, p).to(like.dtype),
}


def _mask(like: Tensor, p: float) -> Tensor:
    draws = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (draws < p).to(like.device)


class _SameMasks(TorchDispatchMode):
    """Makes a mask depend on its shape alone, and not on strides or on the draws before it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.bernoulli_.float:
            return args[0].copy_(_mask(args[0], args[1] if len(args) > 1 else 0.5))
        if op is aten.bernoulli.p:
            return REPLACEMENTS[op](*args)
        if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            mask = _mask(args[0], 1 - args[1])
            return args[0] * mask / (1 - args[1]), mask
        if torch.Tag.nondeterministic_seeded in op.tags:
            first = args[0] if args and isinstance(args[0], Tensor) else None
            device = (kwargs or {}).get("device", None if first is None else first.device)
            torch.default_generator.manual_seed(0)
            if device is not None and device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(0)
        return op(*args, **(kwargs or {}))


class _Runner(Differentiating):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(REPLACEMENTS.get(target, target), args, kwargs)


def short_examples(inputs: Inputs) -> Iterator[Inputs]:
    """With fewer rows: first with fewer tokens too, which the model may refuse. Those are taken
    from all over a text, since its labels may leave out its start or its end."""
    batched, shapes = inputs.batched, {inputs.shapes}
    texts = (x for k, x in inputs.tensors.items() if k in batched and not x.is_floating_point())

    def cut(lengths: Collection[int], name: str, x: Tensor) -> Tensor:
        x = x[:SHORT_ROWS] if name in batched else x
        for dim, size in enumerate(x.shape):
            if dim and size in lengths and size > SHORT_LENGTH:
                places = torch.arange(SHORT_LENGTH, device=x.device) * size // SHORT_LENGTH
                x = x.index_select(dim, places)
        return x

    for lengths in {x.shape[1] for x in texts if x.dim() == 2}, ():
        short = inputs.replaced(partial(cut, lengths))
        short.chunks = ()
        if short.shapes not in shapes:
            shapes.add(short.shapes)
            yield short


def is_affordable(program: Program) -> bool:
    values = in_order(program.outputs)
    free = ("argument", "view", "slice", "broadcast")
    elements = sum(math.prod(x.shape) for x in values if x.op not in free)
    weights = sum(x.tensor.numel() for x in program.of_kind(Kind.PARAMETER))
    multiplications = 0
    for value in values:
        if value.op == "matmul":
            depth = value.operands[0].shape[-2 if value.attrs["transpose_a"] else -1]
            multiplications += math.prod(value.shape) * depth
        elif value.op == "grouped_matmul":
            multiplications += math.prod(value.shape) * value.operands[0].shape[-1]
        elif value.op.endswith("convolution"):
            y = value if value.op == "convolution" else value.operands[0]
            multiplications += math.prod(y.shape) * math.prod(value.operands[1].shape[1:])
        elif value.op == "attention":
            scores = math.prod(value.shape[:-1]) * value.operands[1].shape[-2]
            elements += 3 * scores
            multiplications += 2 * scores * value.shape[-1]
    is_quick = multiplications <= max(MAX_MULTIPLICATIONS, MAX_USES * weights)
    return is_quick and 4 * elements <= MAX_BYTES


@contextmanager
def _undone(model: nn.Module, program: Program) -> Iterator[None]:
    buffers, parameters = tuple(model.buffers()), list(model.parameters())
    copies, gradients = [x.detach().clone() for x in buffers], [x.grad for x in parameters]
    flags = [x.requires_grad for x in parameters]
    gpus = {x.device.index for x in parameters if x.is_cuda}
    with ExitStack() as stack:
        stack.callback(State(model, program.inputs.others).restore)
        stack.enter_context(torch.random.fork_rng(gpus))
        counted = tuple(x for x in buffers if not x.is_inference())
        stack.enter_context(torch.autograd._unsafe_preserve_version_counter(counted))
        try:
            for parameter in parameters:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient, flag in zip(parameters, gradients, flags, strict=True):
                parameter.requires_grad_(flag).grad = gradient
            for buffer, copy in zip(buffers, copies, strict=True):
                if not buffer.equal(copy):
                    buffer.data.copy_(copy)


def _sketch(x: Tensor) -> Tensor:
    """Sums of elements with random signs. It is linear, and about keeps a norm."""
    flat = (x.to_dense() if x.is_sparse else x).detach().flatten().float()
    rows = len(flat) // SKETCH_SIZE
    if rows < 2:
        return flat.clone()
    signs = 2.0 * _mask(flat[:rows], 0.5) - 1
    whole, rest = flat.split([rows * SKETCH_SIZE, len(flat) % SKETCH_SIZE])
    sums = torch.mv(whole.view(rows, -1).T, signs.to(flat.dtype))
    sums[: len(rest)] += rest
    return sums


def _gradients(loss: Tensor, leaves: Iterable[tuple[str, Tensor]]) -> Outcome:
    """Tied weights have one name."""
    outcome: Outcome = {}

    def take(name: str, leaf: Tensor) -> None:
        sketch, leaf.grad = _sketch(leaf.grad), None
        outcome[name] = outcome[name] + sketch if name in outcome else sketch

    trained = {id(x): (f"the gradient of '{k}'", x) for k, x in leaves if x.requires_grad}.values()
    if loss.requires_grad and trained:
        with ExitStack() as stack:
            for name, leaf in trained:
                stack.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, name)))
            loss.backward(inputs=[leaf for _, leaf in trained])
    return {name: outcome[name] for name, _ in trained if name in outcome}


def _eager_step(model: nn.Module, program: Program) -> Outcome:
    with _undone(model, program):
        loss = loss_of(program.inputs.call(model, example_for(model, program.inputs)))
        tensors, weights = tensors_of(model), program.of_kind(Kind.PARAMETER)
        outcome = {LOSS: loss.detach().clone()}
        outcome |= _gradients(loss, ((x.name, tensors[k]) for x in weights for k in x.names))
        for name in (x.name for x in program.of_kind(Kind.BUFFER) if x.next is not None):
            outcome[f"the buffer '{name}'"] = tensors[name].detach().clone()
        return outcome


def _traced_step(model: nn.Module, exported: ExportedProgram, program: Program) -> Outcome:
    sources = {PREFIX + k: x for x in program.of_kind(Kind.PARAMETER, Kind.BUFFER) for k in x.names}
    leaves = {x: x.tensor.detach().requires_grad_() for x in sources.values() if x.is_trained}
    example, tensors = iter(example_for(model, program.inputs)), tensors_of(model)
    operands = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            operands.append(next(example))
        elif (source := sources.get(str(spec.target))) in leaves:
            operands.append(leaves[source])
        else:
            name = str(spec.target).removeprefix(PREFIX)
            tensor = tensors[name] if name in tensors else exported.constants[spec.target]
            operands.append(tensor.detach())
    # The graph already has the casts of an autocast.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        *changes, loss = _Runner(exported.graph_module).run(*operands, enable_io_processing=False)
    outcome = {LOSS: loss.detach()}
    for spec, value in zip(exported.graph_signature.output_specs, changes, strict=False):
        if spec.kind is OutputKind.BUFFER_MUTATION:
            source = sources[str(spec.target)]
            outcome[f"the buffer '{source.name}'"] = value.detach().to(source.tensor.dtype)
    return outcome | _gradients(loss, ((x.name, leaf) for x, leaf in leaves.items()))


def _finite_norm(x: Tensor) -> float:
    return float(x.float().nan_to_num(0, 0, 0).norm(dtype=torch.float64))


def _difference(
    traced: Mapping[str, Tensor], eager: Mapping[str, Tensor], tolerances: Sequence[float]
) -> str | None:
    """Elements that are not finite in PyTorch are left out: an example may be all zeros."""
    whole = math.hypot(*(_finite_norm(x) for name, x in eager.items() if "gradient" in name))
    for name in {**eager, **traced}:
        got = traced[name] if name in traced else torch.zeros_like(eager[name])
        wanted = eager[name] if name in eager else torch.zeros_like(got)
        errors = (got.float() - wanted.float()).where(wanted.isfinite(), 0)
        error, size = float(errors.norm(dtype=torch.float64)), _finite_norm(wanted)
        floor = LEAST_ERROR + (tolerances[1] * whole if "gradient" in name else 0)
        if not error <= tolerances[0] * size + floor:
            if name == LOSS:
                return f"{name} is {float(got):.6g} instead of {float(wanted):.6g}"
            return f"{name} is off by {error:.3g}, at a norm of {size:.3g}"
    return None


def _tolerances(exported: ExportedProgram) -> Sequence[float]:
    fakes = pytree.tree_leaves([node.meta.get("val") for node in exported.graph.nodes])
    is_rounded = any(getattr(x, "dtype", None) == torch.bfloat16 for x in fakes)
    return TOLERANCES[torch.bfloat16 if is_rounded else torch.float32]


def can_run(model: nn.Module, inputs: Inputs) -> bool:
    return not any(x.is_meta for x in (*tensors_of(model).values(), *inputs.tensors.values()))


def hold_to_eager(model: nn.Module, captured: Capture, program: Program) -> bool:
    """Returns whether the program's example has served."""
    tolerances = _tolerances(captured.program)

    def difference(exported: ExportedProgram) -> str | None:
        with _undone(model, program), _SameMasks():
            return _difference(_traced_step(model, exported, program), eager, tolerances)

    with as_in_a_step():
        warnings.simplefilter("ignore")  # the trace has given the model's own
        try:
            with _SameMasks():
                eager = _eager_step(model, program)
        except Exception:  # the example may have only its shapes right
            return False
        if not eager[LOSS].isfinite():
            return False
        # Decompositions round in their own way, which may tip a comparison. Without them, the
        # graph runs the very kernels of the eager step.
        exported = captured.program
        if captured.undecomposed:
            with suppress(RuntimeError):  # some have ops with no derivative
                if not difference(exported):
                    return True
            exported = captured.undecomposed.run_decompositions({})
        if cause := difference(exported):
            raise Error(
                f"the traced model differs from PyTorch on the example: {cause}. Its forward does "
                "something that torch.export cannot see, such as reading a clock, asking whether "
                "it is traced, or changing what autograd saves"
            )
    return True
