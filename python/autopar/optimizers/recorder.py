"""Records the ops of an optimizer's step, and runs none of those on parameters or their state.

A tensor with one element that depends on no parameter, such as a count of steps, is a real one.
"""

import builtins
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from .tape import FIRST_STATE, Call, Number, Ref, Span, State, Tape, Update

# Their numbers are fed. Any other, such as an exponent or a dim, is a part of the function.
ARITHMETIC = frozenset(
    """
    add sub subtract mul multiply div divide true_divide rsub rdiv rtruediv addmm lerp addcmul
    addcdiv clamp clip clamp_min clamp_max fill full_like gt ge lt le eq ne where masked_fill
    """.split()
)
COPIES = frozenset(
    "clone copy to float double bfloat16 type_as contiguous zero zeros_like ones_like empty_like "
    "square rpow".split()
)
ZEROS = ("zeros", "zeros_like", "new_zeros")
FACTORIES = (torch.zeros, torch.ones, torch.empty, torch.full, torch.eye)
SAME = ("detach", "data", "item", "cpu", "cuda")
QUESTIONS = ("__bool__", "__float__", "__int__", "__index__", "tolist", "numpy", "__array__")
IGNORED = ("device", "memory_format", "layout", "pin_memory", "non_blocking", "requires_grad")
# The plain op of each _foreach_ one whose name differs.
PLAIN_OPS = {
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
}


class Untraceable(Exception):
    """The text completes "its step"."""


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__) if name in ("__get__", "__set__") else name


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name else None
    tags = (getattr(packet, x).tags for x in packet.overloads()) if packet else ()
    is_listed = name != "addmm" and (name in ARITHMETIC or name in COPIES)
    return is_listed or any(torch.Tag.pointwise in x for x in tags)


@dataclass(eq=False)
class _Node:
    shape: tuple[int, ...]
    dtype: torch.dtype
    family: "_Node | None" = None  # leads to the node that stands for all that it has met
    is_unwritten_zeros: bool = False
    is_state: bool = False  # it is an argument, whatever call made it

    def root(self) -> "_Node":
        node = self
        while node.family:
            node = node.family
        return node


@dataclass
class _Fed:
    value: float


def mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    if type(x) in (tuple, list, torch.Size):
        return tuple(mapped(each, change) for each in x)
    return change(x)


@functools.lru_cache(maxsize=4096)
def _result_of(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Its shape and dtype, or else None and what it gives."""

    def meta(x: Any) -> Any:
        if isinstance(x, State):
            return torch.empty(x.shape or (), dtype=x.dtype, device="meta")
        return slice(*x) if isinstance(x, Span) else x

    with torch.device("meta"):
        result = function(*mapped(args, meta), **{key: mapped(x, meta) for key, x in kwargs})
    if isinstance(result, tuple | list) and any(isinstance(x, Tensor) for x in result):
        raise Untraceable(f"calls {name_of(function)}, which gives several tensors")
    return (tuple(result.shape), result.dtype) if isinstance(result, Tensor) else (None, result)


class StateOfOne(dict[str, Any]):
    """New state is zeros on the ranks too, so a first step needs no plan of its own."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder
        self.arguments: dict[str, _Node] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        node = self.recorder.nodes.get(id(value))
        if key not in self and node and node.is_unwritten_zeros and not node.is_state:
            node.is_state = True
            self.arguments[key] = node
        super().__setitem__(key, value)


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[int, _Node] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._gradients: dict[int, Tensor | None] = {}
        self._calls: list[tuple[Any, Any, Any, _Node]] = []
        self._weights: dict[int, tuple[_Node, _Node]] = {}

    def _stand_in(self, node: _Node, tensor: Tensor | None = None) -> Tensor:
        tensor = (
            torch.empty(node.shape, dtype=node.dtype, device="meta") if tensor is None else tensor
        )
        self.nodes[id(tensor)] = node
        self._alive.append(tensor)
        return tensor

    def add_parameter(self, parameter: Tensor, is_updated: bool) -> None:
        """The ranks update in f32."""
        weight = _Node(tuple(parameter.shape), torch.float32)
        gradient = _Node(weight.shape, torch.float32, weight)
        self._stand_in(weight, parameter)
        self._gradients[id(parameter)] = self._stand_in(gradient) if is_updated else None
        self._weights[id(parameter)] = weight, gradient

    def state_of(
        self, parameter: Tensor, state: Mapping[str, Any], on_ranks: Mapping[str, State]
    ) -> StateOfOne:
        own, weight = StateOfOne(self), self.nodes[id(parameter)]
        for key, value in state.items():
            if key in on_ranks:
                node = _Node(tuple(value.shape), on_ranks[key].dtype, weight, is_state=True)
                own.arguments[key], value = node, self._stand_in(node)
            dict.__setitem__(
                own,
                key,
                value.clone() if key not in on_ranks and isinstance(value, Tensor) else value,
            )
        return own

    def is_stand_in(self, x: Any) -> bool:
        return id(x) in self.nodes

    def _has_stand_in(self, x: Any) -> bool:
        return any(map(self._has_stand_in, x)) if type(x) in (tuple, list) else id(x) in self.nodes

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not self._has_stand_in(args) and not self._has_stand_in(list(kwargs.values())):
            if function not in FACTORIES:
                return function(*args, **kwargs)
            if function(*args, **{**kwargs, "device": "meta"}).numel() == 1:
                return function(*args, **{**kwargs, "device": "cpu"})
        name = name_of(function)
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if function.__name__ == "__set__":
            return self._assign(name, *args)
        if name == "grad":
            return self._gradients.get(id(args[0]))
        if name == "device":
            return torch.device("cpu")
        if name in ("requires_grad", "is_cpu"):
            return name == "is_cpu" or id(args[0]) in self._weights
        if name in SAME or (
            function in (torch.as_tensor, torch.tensor) and self.is_stand_in(args[0])
        ):
            return args[0]
        if name in QUESTIONS:
            raise Untraceable("asks for the value of a tensor, which only the ranks will know")
        return self._record(function, name, args, kwargs)

    def _assign(self, name: str, target: Tensor, value: Any) -> None:
        if name == "grad":
            self._gradients[id(target)] = value
        elif name == "data":
            self._record(Tensor.copy_, "copy_", (target, value), {})
        else:
            raise Untraceable(f"sets a tensor's {name}")

    def _for_each(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = getattr(Tensor, PLAIN_OPS.get(name, name))
        if name.startswith("addc") and len(args) == 4:
            *args, scalars = args
            kwargs = {**kwargs, "value": scalars}
        count, results = len(args[0]), []
        for i in range(count):
            own = [x[i] if isinstance(x, list | tuple) else x for x in (*args, *kwargs.values())]
            named = dict(zip(kwargs, own[len(args) :], strict=True))
            results.append(self.__torch_function__(function, (), own[: len(args)], named))
        return results

    def _record(
        self, function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        args = [
            x
            for x in args
            if not isinstance(x, torch.device) and not (isinstance(x, str) and x == "cpu")
        ]
        kwargs = {key: x for key, x in kwargs.items() if key not in IGNORED}
        if (out := kwargs.pop("out", None)) is not None:
            return self._record(
                Tensor.copy_, "copy_", (out, self._record(function, name, args, kwargs)), {}
            )
        if name == "to" and len(args) == 1 and not kwargs:
            return args[0]
        if name == "__setitem__" and self.is_stand_in(args[1]) and not self.is_stand_in(args[2]):
            function, name = Tensor.masked_fill_, "masked_fill_"
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and not self.is_stand_in(
            args[0]
        ):  # a scalar that the ranks now have to keep
            first = self._record(torch.clone, "clone", (args[0],), {})
            self._stand_in(self.nodes[id(first)], args[0])
        first = next((self.nodes[id(x)] for x in args if id(x) in self.nodes), None)
        is_fed = name.strip("_") in ARITHMETIC and (first is None or first.dtype == torch.float32)
        operands: list[_Node] = []

        def noted(x: Any) -> Any:
            if node := self.nodes.get(id(x)):
                operands.append(node)
                return node
            if isinstance(x, Tensor) and x.numel() != 1:
                raise Untraceable("reads a tensor that is no parameter, gradient or state")
            if isinstance(x, slice):
                return Span(x.start, x.stop, x.step)
            is_number = is_fed and isinstance(x, int | float) and not isinstance(x, bool)
            return _Fed(float(x)) if is_number or isinstance(x, Tensor) else x

        def typed(x: Any) -> Any:
            if isinstance(x, _Fed):
                return State("", (), torch.float32)
            return State("", x.shape, x.dtype) if isinstance(x, _Node) else x

        own_args = mapped(args, noted)
        own_kwargs = tuple((key, mapped(x, noted)) for key, x in kwargs.items())
        function = with_tensors_for_numbers(function, name)
        shape, result = _result_of(function, mapped(own_args, typed), mapped(own_kwargs, typed))
        if shape is None and not is_in_place:
            return result
        node = (
            operands[0] if is_in_place else _Node(shape, result, is_unwritten_zeros=name in ZEROS)
        )
        for operand in operands:
            operand.is_unwritten_zeros = False
            if operand.root() is not node.root():
                node.root().family = operand.root()
        self._calls.append((function, own_args, own_kwargs, node))
        return args[0] if is_in_place else self._stand_in(node)

    def updates(self, states: Mapping[Tensor, Any], parameters: Sequence[Tensor]) -> list[Update]:
        calls = defaultdict(list)
        for call in self._calls:
            calls[call[-1].root()].append(call)
        roots = [x.root() for x, _ in self._weights.values()]
        if len(set(roots)) < len(roots):
            raise Untraceable("updates one parameter from another's values")
        return [self._update(x, states.get(x, {}), calls) for x in parameters]

    def _update(
        self, parameter: Tensor, state: Mapping[str, Any], calls: Mapping[_Node, Any]
    ) -> Update:
        weight, gradient = self._weights[id(parameter)]
        nodes = {key: self.nodes[id(x)] for key, x in sorted(state.items()) if id(x) in self.nodes}
        if any(self._has_stand_in(x) for key, x in state.items() if key not in nodes):
            raise Untraceable("keeps a list of tensors as one state")
        states = {
            k: State(k, None if x.shape == weight.shape else x.shape, x.dtype)
            for k, x in nodes.items()
        }
        numbers: list[float] = []
        indices = {weight: 0, gradient: 1}
        arguments = getattr(state, "arguments", {})
        indices |= {
            arguments[key]: i for i, key in enumerate(nodes, FIRST_STATE) if key in arguments
        }

        def numbered(x: Any) -> Any:
            if isinstance(x, _Fed):
                numbers.append(x.value)
                return Number(len(numbers) - 1)
            if isinstance(x, _Node) and x not in indices:
                raise Untraceable("reads a state that it then deletes")
            return Ref(indices[x]) if isinstance(x, _Node) else x

        own, is_elementwise = [], all(x.shape is None for x in states.values())
        roots = dict.fromkeys(x.root() for x in (weight, *nodes.values()))
        for function, args, kwargs, node in (
            call for root in roots for call in calls.get(root, ())
        ):
            if node.is_state and name_of(function) in ZEROS and node in indices:
                continue
            own.append(Call(function, mapped(args, numbered), mapped(kwargs, numbered)))
            indices.setdefault(node, FIRST_STATE + len(nodes) + len(own) - 1)
            shapes = {x.shape for x in (*args, *(x for _, x in kwargs)) if isinstance(x, _Node)}
            is_same = node.shape == weight.shape if weight.shape in shapes else not node.shape
            is_elementwise &= is_same and _is_pointwise(name_of(function).strip("_"))
        if not all(map(math.isfinite, numbers)):
            raise Error(
                "a number of the optimizer's update is not finite; see its groups' settings"
            )
        next = tuple(indices[x] for x in nodes.values())
        shape = None if is_elementwise else weight.shape
        tape = Tape(tuple(states.values()), tuple(own), next, len(numbers), shape)
        return Update(tape, tuple(numbers), {key: states.get(key, x) for key, x in state.items()})

    @contextmanager
    def choosing_among_tensors(self, names: dict[str, Any]) -> Iterator[None]:
        """max() and min() among a module's `names`, as of a norm's item() and a number."""

        def chooser(plain: Callable[..., Any], bound: str) -> Callable[..., Any]:
            def choose(*args: Any, **kwargs: Any) -> Any:
                if len(args) != 2 or not self._has_stand_in(args):
                    return plain(*args, **kwargs)
                x, y = args if self.is_stand_in(args[0]) else args[::-1]
                return x.clamp(**{bound: y})

            return choose

        added = {"max": chooser(builtins.max, "min"), "min": chooser(builtins.min, "max")}
        added = {name: x for name, x in added.items() if name not in names}
        names.update(added)
        try:
            yield
        finally:
            for name in added:
                names.pop(name, None)


def _add(x: Tensor, other: Any, *, alpha: Any = None) -> Any:
    return x + (other if alpha is None else alpha * other)


def _sub(x: Tensor, other: Any, *, alpha: Any = None) -> Any:
    return x - (other if alpha is None else alpha * other)


def _addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """In bf16, the sum is rounded once, as in PyTorch."""
    return (beta * x.float() + alpha * (mat1 @ mat2).float()).to(x.dtype)


# These ops take some operands only as Python's numbers, which a plan does not have.
FORMS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": _sub,
    "subtract": _sub,
    "addmm": _addmm,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * (tensor1 / tensor2),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "fill": lambda x, value: torch.zeros_like(x) + value,
    "full_like": lambda x, fill_value, dtype=None: torch.zeros_like(x, dtype=dtype) + fill_value,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
}


@functools.cache
def with_tensors_for_numbers(function: Any, name: str) -> Any:
    """It also spells out ops in place, some of which PyTorch cannot make functional."""
    plain = name.removesuffix("_")
    form = FORMS.get(plain) or (getattr(Tensor, plain, None) if plain != name else None)
    if form is None:
        return function

    def own(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = form(x, *args, **kwargs)
        return x.copy_(result) if name.endswith("_") else result

    own.__name__ = name
    return own
