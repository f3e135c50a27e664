"""The limit: the rate of oneDNN's sgemm on the products of a step, on all its cores at once."""

import ctypes
import json
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llama
import numpy as np
from commands import output_of, pinned_to

REPEATS = 3


class Product(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    m: int
    n: int
    k: int


def products_of_rank(size: llama.Size, strategy: str, ranks: int) -> Counter[Product]:
    """Each linear layer's output, input gradient and weight gradient."""
    tp = ranks if strategy in ("tp", "sequence") else 1
    tokens = size.batch * size.seq * tp // ranks
    products: Counter[Product] = Counter()
    for name, shape in size.weights().items():
        if len(shape) == 1 or "embed_tokens" in name:
            continue
        n, k = (
            (shape[0], shape[1] // tp) if llama.splits_inputs(name) else (shape[0] // tp, shape[1])
        )
        products[Product(False, True, tokens, n, k)] += 1
        products[Product(False, False, tokens, k, n)] += 1
        products[Product(True, False, n, k, tokens)] += 1
    return products


def flops_of(products: Counter[Product]) -> int:
    return sum(2 * p.m * p.n * p.k * count for p, count in products.items())


def time_product(onednn: ctypes.CDLL, p: Product) -> float:
    """The median, after one call that brings the matrices into cache."""
    random = np.random.default_rng(0)
    matrices = [random.random(count, np.float32) for count in (p.m * p.k, p.k * p.n, p.m * p.n)]
    a, b, result = (ctypes.c_void_p(matrix.ctypes.data) for matrix in matrices)
    size = ctypes.c_int64
    arguments = (
        *(ord("T" if transposed else "N") for transposed in (p.transpose_a, p.transpose_b)),
        *(size(p.m), size(p.n), size(p.k), ctypes.c_float(1)),
        *(a, size(p.m if p.transpose_a else p.k), b, size(p.k if p.transpose_b else p.n)),
        *(ctypes.c_float(0), result, size(p.n)),
    )
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        onednn.dnnl_sgemm(*arguments)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def rate_of_core(products: Counter[Product], cores: list[int]) -> float:
    """FLOP/s of the mean core."""
    listing = json.dumps(list(products.items()))

    def seconds_on(core: int) -> float:
        words = [*pinned_to([core]), sys.executable, "-B", __file__, listing]
        return float(output_of(*words, OMP_NUM_THREADS="1"))

    with ThreadPoolExecutor(len(cores)) as pool:
        seconds = statistics.mean(pool.map(seconds_on, cores))
    return flops_of(products) / seconds


if __name__ == "__main__":
    onednn = ctypes.CDLL("libdnnl.so.2")
    print(sum(time_product(onednn, Product(*p)) * n for p, n in json.loads(sys.argv[1])))
