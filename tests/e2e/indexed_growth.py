"""How random_graphs.py grows the ops of indexed_ops.py."""

import math

import numpy as np
from conditioning import Fragile
from indexed_ops import resized, taps

LONGEST_SCAN = 24  # the reference's gradient is quadratic
BETWEEN_PRODUCTS = ("unary", "arithmetic", "arithmetic", "slice", "concat", "norm", "reshard")


class IndexedGrowth:
    def index_for(self, shape, dim, bound):
        shape = (1 if i != dim and self.chance(0.3) else size for i, size in enumerate(shape))
        return self.indices(tuple(shape), bound)

    def grow_gather(self):
        x = self.pick_any(least_rank=1)
        dim = self.filled_dim(x)
        index = self.index_for(resized(x.shape, dim, self.size()), dim, x.shape[dim])
        self.op("gather", x, index, dim=dim)

    def project(self, x, ids, count):
        flips = self.chance(0.5)
        stack = self.partner(
            (count, *(x.shape[-1], self.size())[:: -1 if flips else 1]), x.dtype, 0.5
        )
        return self.op("grouped_matmul", x, stack, ids, transpose_b=flips)

    def grow_grouped_matmul(self):
        """Often two with the same ids, and between them ops that may run on the experts' side."""
        x, count = self.pick(least_rank=1), self.random.randint(1, 5)
        has_strays = self.chance(0.3)
        ids = self.indices(x.shape[:-1], count + has_strays)
        x = self.project(x, ids, count)
        if not has_strays and self.chance(0.3):
            table = self.partner((count, x.shape[-1]), x.dtype)
            x = self.op("add", x, self.op("embedding", table, ids))
        for growth in self.random.choices(BETWEEN_PRODUCTS, k=self.random.randint(0, 3)):
            self.attempt(growth)
        later = [v for v in self.usable() if v.is_float and v.shape and v.shape[:-1] == ids.shape]
        if later and self.chance(0.7):
            self.project(later[-1], ids, count)

    def grow_scatter(self):
        x = self.pick(("f32", "bf16", "i64"), least_rank=1)
        dim, kind = self.filled_dim(x), self.random.choice("sum sum max min prod last".split())
        size = self.random.randint(1, x.shape[dim] + 2 * (kind not in ("max", "min")))
        if kind in ("max", "min"):
            ids = self.numbers.permutation(x.shape[dim]) % size
            index = self.source(ids.reshape(resized((1,) * len(x.shape), dim, -1)), "i64")
            if len(np.unique(index.data)) < size:
                raise Fragile  # a place would hold an infinity
        else:
            index = self.index_for(x.shape, dim, size)
        if kind == "prod" and x.data.size > 500:
            raise Fragile
        self.op("scatter", x, index, dim=dim, kind=kind, shape=resized(x.shape, dim, size))

    def grow_scan(self):
        kind = self.random.choice("sum sum prod max min logsumexp".split())
        x = self.pick(("f32", "bf16") + ("i64",) * (kind != "logsumexp"), least_rank=1)
        dim = self.random.randrange(len(x.shape))
        if x.shape[dim] > LONGEST_SCAN:
            raise Fragile
        self.op("scan", x, dim=dim, kind=kind, reverse=self.chance(0.3))

    def grow_sort(self):
        x = self.pick_any(least_rank=1)
        dim = self.filled_dim(x)
        count = self.random.choice((x.shape[dim], self.random.randint(1, x.shape[dim])))
        attrs = {"dim": dim, "shape": resized(x.shape, dim, count), "descending": self.chance(0.5)}
        self.op(self.random.choice(("sort", "argsort")), x, **attrs)

    def grow_search_sorted(self):
        wanted = self.pick(("f32", "i64"), least_rank=1)
        shape = (*(1 if self.chance(0.5) else n for n in wanted.shape[:-1]), self.size())
        rows = self.admit(self.graph.argument(np.sort(self.data(shape, wanted.dtype, 1))), 0.8)
        if rows.layout and rows.layout.pending and rows.is_float:
            raise Fragile  # its addends would be rounded
        self.op("search_sorted", rows, wanted, right=self.chance(0.5))

    def window(self, length):
        """Mostly one that lets the dim be split."""
        size, dilation = self.random.choice((1, 2, 3, 3, 4, 19)), self.random.choice((1, 1, 2))
        stride, span = self.random.choice((1, 1, 2, 3)), (size - 1) * dilation + 1
        padding = self.random.choice((span // 2, self.random.randint(0, span // 2)))
        count = (length + 2 * padding - span) // stride + 1
        count = max(length // stride, 1) if self.chance(0.6) else count
        window = {"size": size, "stride": stride, "padding": padding, "dilation": dilation}
        at = taps(max(count, 0), **window)
        if count < 1 or not ((at >= 0) & (at < length)).any(1).all():
            raise Fragile
        return count, window

    def grow_windows(self):
        x = self.pick(least_rank=1)
        dim = self.filled_dim(x)
        count, window = self.window(x.shape[dim])
        shape = resized(x.shape, dim, count, window["size"])
        if math.prod(shape) > self.most_elements:
            raise Fragile
        if self.chance(0.3):
            self.op("fold", self.partner(shape, x.dtype), dim=dim, shape=x.shape, **window)
        elif self.chance(0.3):
            self.op("windows", x, dim=dim, shape=shape, **window)
        else:
            kind, shape = self.random.choice(("sum", "max")), resized(x.shape, dim, count)
            self.op("pool", x, dim=dim, kind=kind, shape=shape, **window)

    def grow_convolution(self):
        x = self.pick(least_rank=2)
        x = x if 3 <= len(x.shape) <= 5 else self.reshaped(x, self.random.randint(3, 5))
        channels = x.shape[self.filled_dim(x, -1)]
        counts, windows = zip(*(self.window(n) for n in x.shape[1:-1]), strict=True)
        sizes, strides, before, dilations = (
            list(y) for y in zip(*map(dict.values, windows), strict=True)
        )
        after = [
            max(
                (count - 1) * w["stride"] + (w["size"] - 1) * w["dilation"] + 1 - n - w["padding"],
                0,
            )
            for count, w, n in zip(counts, windows, x.shape[1:], strict=False)
        ]
        groups = self.random.choice([1, *(n for n in range(1, channels + 1) if channels % n == 0)])
        shape = (groups * self.random.randint(1, 4), channels // groups, *sizes)
        if math.prod(sizes) > 40:
            raise Fragile
        w = self.partner(shape, x.dtype, scale=1 / math.sqrt(math.prod(shape[1:])))
        attrs = {
            "strides": strides,
            "padding": before + after,
            "dilations": dilations,
            "groups": groups,
        }
        y = self.op("convolution", x, w, **attrs)
        if self.chance(0.4):
            self.op("transposed_convolution", y, w, shape=x.shape, **attrs)
