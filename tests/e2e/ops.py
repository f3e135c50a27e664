"""Every op in float64 numpy, written from PyTorch's definitions and sharing nothing with autopar.

An op takes its operands and attributes, and returns its result and a function from the result's
gradient to the operands' (None if it has none). Those gradients may still need summing over the
dims that were broadcast.
"""

import math
from statistics import NormalDist

import numpy as np
from indexed_ops import INDEXED_OPS

IGNORED_LABEL = -100
erf, erfc = (np.vectorize(x, otypes=[float]) for x in (math.erf, math.erfc))
lgamma = np.vectorize(lambda x: math.lgamma(x) if x > 0 else math.nan, otypes=[float])
erfinv = np.vectorize(
    lambda y: NormalDist().inv_cdf((y + 1) / 2) / math.sqrt(2) if abs(y) < 1 else math.nan,
    otypes=[float],
)


def constant(*, value):
    return value, None


def identity(x):
    return x, lambda g: [g]


def add(x, y):
    return x + y, lambda g: [g, g]


def sub(x, y):
    return x - y, lambda g: [g, -g]


def mul(x, y):
    return x * y, lambda g: [g * y, g * x]


def div(x, y):
    return x / y, lambda g: [g / y, -g * x / y**2]


def maximum(x, y):
    share = (x > y) + 0.5 * (x == y)
    return np.maximum(x, y), lambda g: [g * share, g * (1 - share)]


def minimum(x, y):
    share = (x < y) + 0.5 * (x == y)
    return np.minimum(x, y), lambda g: [g * share, g * (1 - share)]


def unary(function, slope):
    return lambda x: (function(x), lambda g: [g * slope(x)])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normal_cdf(x):
    return (1 + erf(x / math.sqrt(2))) / 2


def normal_density(x):
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def gelu_tanh(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    inner_slope = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    gate = (1 + np.tanh(inner)) / 2
    return x * gate, lambda g: [g * (gate + x * inner_slope / np.cosh(inner) ** 2 / 2)]


def polygamma(x, *, order):
    def of_order(n):
        """Euler and Maclaurin's sum, after a hundred terms."""
        head, far = sum((x + k) ** (-n - 1.0) for k in range(100)), x + 100.0
        tail = (far**-n / n if n else -np.log(far)) + (0.5 + (n + 1) / (12 * far)) * far ** (-n - 1)
        return (-1) ** (n + 1) * math.factorial(n) * (head + tail)

    return of_order(order), lambda g: [g * of_order(order + 1)]


def power(x, y):
    return x**y, lambda g: [g * y * x ** (y - 1), g * x**y * np.log(x)]


def atan2(y, x):
    return np.arctan2(y, x), lambda g: [g * x / (x * x + y * y), -g * y / (x * x + y * y)]


def copysign(x, y):
    return np.copysign(x, y), lambda g: [g * np.sign(x) * np.copysign(1, y), 0 * g]


def division(rounded, gives_remainder):
    def function(x, y):
        if x.dtype.kind != "f" and np.any(y == 0):
            raise IndexError
        quotient = rounded(x / y).astype(x.dtype)
        if gives_remainder:
            return x - quotient * y, lambda g: [g, -g * quotient]
        return quotient, lambda g: [0 * g, 0 * g]

    return function


def bits(function):
    return lambda x, y: (function(x, y), None)


def compare(x, y, *, kind):
    return getattr(np.asarray(x), f"__{kind}__")(y), None


def select(condition, x, y):
    return np.where(condition, x, y), lambda g: [None, g * condition, g * ~condition]


def cast(x, *, dtype):
    return x.astype({"i64": np.int64, "i1": bool}.get(dtype, float)), lambda g: [g]


def flip(x, wanted=True):
    return np.swapaxes(x, -1, -2) if wanted else x


def matmul(x, y, *, transpose_a=False, transpose_b=False):
    a, b = flip(x, transpose_a), flip(y, transpose_b)
    return a @ b, lambda g: [flip(g @ flip(b), transpose_a), flip(flip(a) @ g, transpose_b)]


def reduce(x, *, kind, dims, keep_dims=False):
    dims = tuple(dims)
    kept = getattr(np, kind)(x, axis=dims, keepdims=True)

    def backward(g):
        share = x == kept if kind in ("max", "min") else np.ones(x.shape)
        if kind != "sum":
            share = share / share.sum(dims, keepdims=True)
        return [g.reshape(kept.shape) * share]

    return kept if keep_dims else kept.squeeze(dims), backward


def argmax(x, *, dim):
    return np.argmax(x, dim), None


def reshape(x, *, shape):
    return x.reshape(shape), lambda g: [g.reshape(x.shape)]


def broadcast(x, *, shape):
    return np.broadcast_to(x, shape), lambda g: [g]


def transpose(x, *, perm):
    return x.transpose(perm), lambda g: [g.transpose(np.argsort(perm).tolist())]


def slice_of(x, *, starts, ends):
    box = tuple(map(slice, starts, ends))

    def backward(g):
        whole = np.zeros(x.shape)
        whole[box] = g
        return [whole]

    return x[box], backward


def concat(*parts, dim):
    cuts = np.cumsum([part.shape[dim] for part in parts])[:-1]
    return np.concatenate(parts, dim), lambda g: np.split(g, cuts, dim)


def softmax(x, *, dim):
    y = np.exp(x - x.max(dim, keepdims=True))
    y /= y.sum(dim, keepdims=True)
    return y, lambda g: [y * (g - (g * y).sum(dim, keepdims=True))]


def row_mean(x):
    return x.mean(-1, keepdims=True)


def rms_norm(x, weight, *, eps):
    scale = 1 / np.sqrt(row_mean(x * x) + eps)
    unit = x * scale
    return unit * weight, lambda g: [
        scale * (g * weight - unit * row_mean(g * weight * unit)),
        g * unit,
    ]


def layer_norm(x, weight, bias, *, eps):
    y, scaled_backward = rms_norm(x - row_mean(x), weight, eps=eps)

    def backward(g):
        centered, of_weight = scaled_backward(g)
        return [centered - row_mean(centered), of_weight, g]

    return y + bias, backward


def embedding(table, ids):
    def backward(g):
        total = np.zeros(table.shape)
        np.add.at(total, ids, g)
        return [total, None]

    return table[ids], backward


def attention(
    q, k, v, *rest, causal=False, window=False, softcap=False, documents=False, sinks=False, **drop
):
    batch, groups, keys, depth = k.shape
    repeats = q.shape[1] // groups
    k, v = np.repeat(k, repeats, 1), np.repeat(v, repeats, 1)
    mask = rest[: len(rest) - 2 * documents - sinks]
    scores = q @ flip(k) / math.sqrt(depth)
    slopes = 1 - np.tanh(scores / softcap) ** 2 if softcap else 1
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + sum(mask)
    behind = np.arange(q.shape[2])[:, None] - np.arange(keys)
    is_seen = (behind >= 0 if causal else True) & (abs(behind) < window if window else True)
    if documents:
        is_seen = is_seen & (
            rest[len(mask)][:, None, :, None] == rest[len(mask) + 1][:, None, None]
        )
    scores = np.where(is_seen, scores, -np.inf)
    # One more score for each row: its sink, or else one that only a row without keys weighs.
    is_blind = np.all(scores == -np.inf, -1, keepdims=True)
    last = rest[-1][:, None, None] if sinks else np.where(is_blind, 0, -np.inf)
    scores = np.concatenate([scores, np.broadcast_to(last, is_blind.shape)], -1)
    weights, weights_backward = softmax(scores, dim=-1)
    factors = dropout(np.ones(weights[..., :-1].shape), **drop)[0] if drop else 1
    weights = weights[..., :-1] * factors

    def regroup(g):
        return g.reshape(batch, groups, repeats, keys, -1).sum(2) if g.size else g[:, ::repeats]

    def backward(g):
        (of_all,) = weights_backward(np.concatenate([g @ flip(v) * factors, 0 * is_blind], -1))
        scaled = of_all[..., :-1] * slopes / math.sqrt(depth)
        of_k, of_v = regroup(flip(scaled) @ q), regroup(flip(weights) @ g)
        others = [of_all[..., :-1]] * len(mask) + [None] * 2 * documents
        return [scaled @ k, of_k, of_v, *others, *[of_all[..., -1].sum((0, 2))] * sinks]

    return weights @ v, backward


def cross_entropy(logits, labels):
    chances, _ = softmax(logits, dim=-1)
    counted = (labels != IGNORED_LABEL)[..., None]
    hit = labels[..., None] == np.arange(logits.shape[-1])
    count = counted.sum()
    return -np.log(chances[hit]).sum() / count, lambda g: [
        g * counted * (chances - hit) / count,
        None,
    ]


def philox(counter, key):
    """The first word of Philox4x32-10, on 32-bit words held in uint64."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    low, width = np.uint64(0xFFFFFFFF), np.uint64(32)
    for turn in range(10):
        key0 = np.uint64(key[0] + turn * 0x9E3779B9) & low
        key1 = np.uint64(key[1] + turn * 0xBB67AE85) & low
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = second >> width ^ b ^ key0, second & low
        c, d = first >> width ^ d ^ key1, first & low
    return a


def uniform(*, shape, number, seed, step):
    """`number` counts the program's ops that draw."""
    words = philox((np.arange(math.prod(shape)), 0, number, step), (seed, 0))
    return (words >> np.uint64(8)).reshape(shape) / 2**24, None


def normal(*, shape, **run):
    pairs = uniform(shape=(*shape, 2), **run)[0]
    return np.sqrt(-2 * np.log(1 - pairs[..., 0])) * np.cos(2 * np.pi * pairs[..., 1]), None


def dropout(x, *, p, **run):
    scale = (uniform(shape=x.shape, **run)[0] >= float(np.float32(p))) * (
        1 / (1 - p) if p < 1 else 0.0
    )
    return x * scale, lambda g: [g * scale]


OPS = {
    "constant": constant,
    "reshard": identity,
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "max": maximum,
    "min": minimum,
    "neg": unary(np.negative, lambda x: -1),
    "exp": unary(np.exp, np.exp),
    "log": unary(np.log, lambda x: 1 / x),
    "sqrt": unary(np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "tanh": unary(np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "relu": unary(lambda x: np.maximum(x, 0), lambda x: x > 0),
    "silu": unary(lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": unary(lambda x: x * normal_cdf(x), lambda x: normal_cdf(x) + x * normal_density(x)),
    "gelu_tanh": gelu_tanh,
    "sigmoid": unary(sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "rsqrt": unary(lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
    "sin": unary(np.sin, np.cos),
    "cos": unary(np.cos, lambda x: -np.sin(x)),
    "erf": unary(erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "abs": unary(np.abs, np.sign),
    "floor": unary(np.floor, np.zeros_like),
    "compare": compare,
    "select": select,
    "cast": cast,
    "matmul": matmul,
    "reduce": reduce,
    "argmax": argmax,
    "reshape": reshape,
    "broadcast": broadcast,
    "transpose": transpose,
    "slice": slice_of,
    "concat": concat,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "embedding": embedding,
    "attention": attention,
    "cross_entropy": cross_entropy,
    "dropout": dropout,
    "uniform": uniform,
    "normal": normal,
    "cond": select,
    "tan": unary(np.tan, lambda x: 1 / np.cos(x) ** 2),
    "asin": unary(np.arcsin, lambda x: (1 - x * x) ** -0.5),
    "acos": unary(np.arccos, lambda x: -((1 - x * x) ** -0.5)),
    "atan": unary(np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": unary(np.sinh, np.cosh),
    "cosh": unary(np.cosh, np.sinh),
    "asinh": unary(np.arcsinh, lambda x: (x * x + 1) ** -0.5),
    "acosh": unary(np.arccosh, lambda x: (x * x - 1) ** -0.5),
    "atanh": unary(np.arctanh, lambda x: 1 / (1 - x * x)),
    "log1p": unary(np.log1p, lambda x: 1 / (1 + x)),
    "expm1": unary(np.expm1, np.exp),
    "erfc": unary(erfc, lambda x: -2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "erfinv": unary(erfinv, lambda y: math.sqrt(math.pi) / 2 * np.exp(erfinv(y) ** 2)),
    "lgamma": unary(lgamma, lambda x: polygamma(x, order=0)[0]),
    "polygamma": polygamma,
    "ceil": unary(np.ceil, np.zeros_like),
    "trunc": unary(np.trunc, np.zeros_like),
    "round": unary(np.round, np.zeros_like),
    "pow": power,
    "atan2": atan2,
    "copysign": copysign,
    "floor_div": division(np.floor, False),
    "trunc_div": division(np.trunc, False),
    "floor_mod": division(np.floor, True),
    "trunc_mod": division(np.trunc, True),
    "and": bits(np.bitwise_and),
    "or": bits(np.bitwise_or),
    "xor": bits(np.bitwise_xor),
    "shift_left": bits(np.left_shift),
    "shift_right": bits(np.right_shift),
    **INDEXED_OPS,
}
