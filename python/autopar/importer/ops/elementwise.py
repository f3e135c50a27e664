"""Ops that compute each element from the same element of their operands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import (
    NARROW_INTEGERS,
    Number,
    Operand,
    Unsupported,
    Value,
    binary,
    broadcast,
    cast,
    compare,
    filled,
    select,
    stop_gradient,
    unary,
)
from .table import aten, lowers

MAX_MULTIPLIED_POWER = 64


def promoting(*ops: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """For a function whose first operand, and any other tensor, has the dtype of the result."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @lowers(*ops)
        def lowering(out: Tensor, first: Operand, *rest: Any, **options: Any) -> Value:
            if out.dtype in NARROW_INTEGERS:
                raise Unsupported(f"on {out.dtype}, which wraps around")
            others = (cast(x, out.dtype) if isinstance(x, Value) else x for x in rest)
            return broadcast(function(cast(first, out.dtype), *others, **options), out.shape)

        return function

    return register


def in_f32(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a formula of several ops, whose result PyTorch rounds to bf16 only once."""

    def widened(*operands: Any, **options: Any) -> Value:
        wide = (cast(x, torch.float32) if isinstance(x, Value) else x for x in operands)
        return cast(function(*wide, **options), operands[0].dtype)

    return widened


for _name in "neg exp log sqrt rsqrt tanh sigmoid silu sin cos erf".split():
    promoting(getattr(aten, _name).default)(partial(unary, _name))
promoting(aten.maximum.default, aten.max.other)(partial(binary, "max"))
promoting(aten.minimum.default, aten.min.other)(partial(binary, "min"))
promoting(aten.reciprocal.default)(lambda x: 1 / x)
promoting(aten.log2.default)(lambda x: unary("log", x) * (1 / math.log(2)))
promoting(aten.log10.default)(lambda x: unary("log", x) * (1 / math.log(10)))
promoting(aten.exp2.default)(lambda x: unary("exp", x * math.log(2)))
promoting(aten.tan.default)(lambda x: unary("sin", x) / unary("cos", x))
promoting(aten.sinh.default)(lambda x: (expm1(x) - expm1(-x)) * 0.5)
promoting(aten.cosh.default)(lambda x: (unary("exp", x) + unary("exp", -x)) * 0.5)
promoting(aten.ceil.default)(lambda x: -floor(-x))
promoting(aten.mul.Tensor, aten.mul.Scalar)(lambda x, y: x * y)


def _times(x: Operand, alpha: Number) -> Operand:
    return x if alpha == 1 else x * alpha


@promoting(aten.add.Tensor, aten.add.Scalar)
def add(x: Value, y: Operand, alpha: Number = 1) -> Value:
    return binary("max" if x.dtype == torch.bool else "add", x, _times(y, alpha))


@promoting(aten.sub.Tensor, aten.sub.Scalar)
def sub(x: Value, y: Operand, alpha: Number = 1) -> Value:
    return x - _times(y, alpha)


@promoting(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(x: Value, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unsupported("with rounding")
    return cast(cast(x, torch.float32) / y, x.dtype) if not isinstance(y, Value) else x / y


@promoting(aten.floor.default)
def floor(x: Value) -> Value:
    return unary("floor", x) if x.is_float else x


@promoting(aten.trunc.default)
def trunc(x: Value) -> Value:
    return select(compare("lt", x, 0), -floor(-x), floor(x))


@promoting(aten.round.default)
def round_to_even(x: Value) -> Value:
    if not x.is_float:
        return x
    below = floor(x)
    is_odd = compare("ne", floor(below * 0.5) * 2, below)
    goes_up = select(is_odd, compare("ge", x, below + 0.5), compare("gt", x, below + 0.5))
    return select(binary("min", goes_up, compare("ne", x, below)), below + 1, below)


@promoting(aten.sign.default)
def sign(x: Value) -> Value:
    steps = cast(compare("gt", x, 0), x.dtype) - cast(compare("lt", x, 0), x.dtype)
    # The floor has PyTorch's gradient of zeros, under which a weight still decays.
    return steps + select(filled((), False, torch.bool), floor(x), 0)


@promoting(aten.abs.default)
def absolute(x: Value) -> Value:
    return unary("abs", x) if x.is_float else binary("max", x, -x)


@promoting(aten.relu.default)
def relu(x: Value) -> Value:
    return unary("relu", x) if x.is_float else binary("max", x, 0)


@promoting(aten.gelu.default)
def gelu(x: Value, approximate: str = "none") -> Value:
    return unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@promoting(aten.leaky_relu.default)
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return select(compare("gt", x, 0), x, x * negative_slope)


@promoting(aten.elu.default)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    is_positive = compare("gt", x, 0)
    return select(is_positive, x, expm1(select(is_positive, 0, x) * input_scale) * alpha) * scale


@promoting(aten.celu.default)
@in_f32
def celu(x: Value, alpha: float = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@promoting(aten.hardsigmoid.default)
@in_f32
def hardsigmoid(x: Value) -> Value:
    return select(compare("le", x, -3), 0, select(compare("ge", x, 3), 1, (x + 3) * (1 / 6)))


@promoting(aten.hardswish.default)
@in_f32
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@promoting(aten.sinc.default)
@in_f32
def sinc(x: Value) -> Value:
    is_zero = compare("eq", x, 0)
    angle = select(is_zero, 1, x) * math.pi
    return select(is_zero, 1, unary("sin", angle) / angle)


@in_f32
def _times_log(x: Value, y: Operand, log: Callable[[Value], Value], pole: float) -> Value:
    """0 where x is, even at the logarithm's pole or beyond it."""
    y = cast(y, x.dtype)
    is_void = binary("min", compare("eq", x, 0), compare("le", y, pole))
    return x * log(select(is_void, pole + 1, y))


promoting(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)(
    partial(_times_log, log=partial(unary, "log"), pole=0)
)
promoting(
    aten.special_xlog1py.default,
    aten.special_xlog1py.self_scalar,
    aten.special_xlog1py.other_scalar,
)(partial(_times_log, log=lambda y: log1p(y), pole=-1))


@promoting(aten.special_entr.default)
@in_f32
def entropy(x: Value) -> Value:
    """At 0 the value is 0 and the slope infinite, as that of a root is."""
    is_zero = compare("eq", x, 0)
    inside = -x * unary("log", select(is_zero, 1, x))
    inside = select(is_zero, unary("sqrt", select(is_zero, x, 1)), inside)
    return select(compare("lt", x, 0), -math.inf, inside)


@promoting(aten.logit.default)
@in_f32
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None:
        x = select(compare("lt", x, eps), eps, select(compare("gt", x, 1 - eps), 1 - eps, x))
    return unary("log", x) - unary("log", 1 - x)


@promoting(aten.softplus.default)
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    is_linear = compare("gt", x * beta, threshold)
    return select(is_linear, x, log1p(unary("exp", select(is_linear, 0, x * beta))) / beta)


@promoting(aten.mish.default)
def mish(x: Value) -> Value:
    return x * unary("tanh", softplus(x))


@promoting(aten.log1p.default)
def log1p(x: Value) -> Value:
    """The second term is what the rounding of 1 + x took away."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return unary("log", rounded) + stop_gradient(select(compare("eq", lost, lost), lost, 0))


@promoting(aten.expm1.default)
def expm1(x: Value) -> Value:
    """Near 0, where exp(x) - 1 cancels, this product does not."""
    power = unary("exp", x)
    return select(compare("lt", absolute(x), 1), unary("tanh", x * 0.5) * (power + 1), power - 1)


def _multiplied_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _multiplied_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@promoting(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) and exponent.is_constant and math.prod(exponent.shape) == 1:
        exponent = exponent.data.item()
    if not isinstance(exponent, Value):
        if exponent == 0:
            return select(filled((), True, torch.bool), 1, x)
        if abs(exponent) == 0.5:
            return unary("sqrt" if exponent > 0 else "rsqrt", x)
        if abs(exponent) <= MAX_MULTIPLIED_POWER and exponent == int(exponent):
            product = _multiplied_power(x, abs(int(exponent)))
            return product if exponent > 0 else 1 / product
    if not x.is_float:
        raise Unsupported("on integers")
    return cast(_any_power(cast(x, torch.float32), cast(exponent, torch.float32)), x.dtype)


def _any_power(x: Value, y: Value) -> Value:
    is_zero = compare("eq", x, 0)
    size = unary("exp", y * unary("log", select(is_zero, 1, absolute(x))))
    whole = stop_gradient(y)
    if_even = select(compare("eq", floor(whole * 0.5) * 2, whole), 1, -1)
    if_negative = select(compare("eq", floor(whole), whole), if_even, math.nan)
    if_zero = select(compare("gt", y, 0), 0, select(compare("eq", y, 0), 1, math.inf))
    if_zero = select(compare("eq", y, 1), x, if_zero)
    return select(is_zero, if_zero, size * select(compare("lt", x, 0), if_negative, 1))


@promoting(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Unlike `max` and `min`, it gives all of the gradient to an element on a bound."""
    if min is not None:
        x = select(compare("lt", x, min), min, x)
    return x if max is None else select(compare("gt", x, max), max, x)


@promoting(aten.hardtanh.default)
def hardtanh(x: Value, min_val: Number = -1, max_val: Number = 1) -> Value:
    x = select(compare("le", x, min_val), min_val, x)
    return select(compare("ge", x, max_val), max_val, x)


def _comparison(kind: str, out: Tensor, x: Value, y: Operand) -> Value:
    fakes = (
        torch.empty(z.shape, dtype=z.dtype, device="meta") if isinstance(z, Value) else z
        for z in (x, y)
    )
    dtype = torch.result_type(*fakes)
    return compare(kind, cast(x, dtype), cast(y, dtype))


for _name in "eq ne lt le gt ge".split():
    lowers(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(partial(_comparison, _name))
lowers(aten.isnan.default)(lambda out, x: compare("ne", x, x))
lowers(aten.isinf.default)(lambda out, x: compare("eq", absolute(cast(x, torch.float32)), math.inf))


def _logical(function: Callable[..., Value], out: Tensor, *operands: Operand) -> Value:
    if out.dtype != torch.bool:
        raise Unsupported("on integers")
    return function(*(cast(x, torch.bool) for x in operands))


_LOGIC: dict[str, Callable[..., Value]] = {
    "and": partial(binary, "min"),
    "or": partial(binary, "max"),
    "xor": partial(compare, "ne"),
    "not": lambda x: compare("eq", x, False),
}
for _name, _function in _LOGIC.items():
    _bitwise = getattr(aten, f"bitwise_{_name}")
    _overloads = [_bitwise.default] if _name == "not" else [_bitwise.Tensor, _bitwise.Scalar]
    lowers(getattr(aten, f"logical_{_name}").default, *_overloads)(partial(_logical, _function))


@lowers(aten.where.self)
def where(out: Tensor, condition: Value, then: Value, otherwise: Value) -> Value:
    return select(cast(condition, torch.bool), cast(then, out.dtype), cast(otherwise, out.dtype))


@lowers(aten._to_copy.default)
def convert(out: Tensor, x: Value, **options: Any) -> Value:
    if out.dtype in NARROW_INTEGERS and x.dtype != torch.bool:
        raise Unsupported(f"to {out.dtype}, which wraps around")
    return cast(x, out.dtype)


@lowers(aten.copy.default)
def copy(out: Tensor, old: Value, new: Value, non_blocking: bool = False) -> Value:
    return broadcast(convert(out, new), out.shape)


@lowers(aten.detach.default)
def detach(out: Tensor, x: Value) -> Value:
    return stop_gradient(x)


def dropout(x: Value, p: float) -> Value:
    return unary("dropout", x, p=float(p)) if p else x


@lowers(aten.native_dropout.default)
def native_dropout(out: Any, x: Value, p: float, train: bool | None) -> tuple[Value, None]:
    return dropout(x, 0 if train is False else p), None


@lowers(aten.bernoulli.p)
def bernoulli(out: Tensor, like: Value, p: float = 0.5, generator: Any = None) -> Value:
    return cast(compare("ne", dropout(filled(out.shape, 1, torch.float32), 1 - p), 0), out.dtype)
