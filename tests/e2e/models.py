"""A small network with the parameters that optimizers trip over."""

import numpy as np
from graph import Graph
from layouts import Layout, Mesh


def network() -> Graph:
    """Uneven blocks on dp=2,tp=3, a scalar, a weight used twice, and a weight never used."""
    mesh = Mesh("m", {"dp": 2, "tp": 3}, list(range(6)))
    graph, random = Graph([mesh]), np.random.default_rng(0)

    def argument(mark, shape, *dims):
        layout = Layout(mesh, list(dims)) if dims else None
        return graph.argument(random.standard_normal(shape) / 2, mark, layout)

    x = argument("ap.batch", (7, 5), ["dp"], [])
    weight = argument("ap.param", (5, 8), [], ["tp"])
    bias = argument("ap.param", (5,), [])
    scale = argument("ap.param", ())
    argument("ap.param", (3,))
    hidden = graph.op("tanh", graph.op("matmul", x, weight))
    y = graph.op("add", graph.op("matmul", hidden, weight, transpose_b=True), bias)
    error = graph.op("sub", graph.op("mul", y, scale), x)
    graph.results = [graph.op("reduce", graph.op("mul", error, error), kind="mean", dims=[0, 1])]
    return graph


def tied_model(width: int = 6) -> Graph:
    """Three layers with dropout, between two uses of one table. It has no mesh, and its 5 words
    leave one of 4 ranks with none. a0 and a1 are the ids and the labels, and a2 is the table."""
    graph, random = Graph(), np.random.default_rng(0)
    ids, labels = (graph.argument(random.integers(5, size=8), "ap.batch") for _ in range(2))
    table = graph.argument(random.standard_normal((5, width)), "ap.param")
    weights = [
        graph.argument(random.standard_normal((width, width)) / np.sqrt(width), "ap.param")
        for _ in range(3)
    ]
    x = graph.op("embedding", table, ids)
    for weight in weights:
        x = graph.op("dropout", graph.op("tanh", graph.op("matmul", x, weight)), p=0.25)
    logits = graph.op("matmul", x, table, transpose_b=True)
    graph.results = [graph.op("cross_entropy", logits, labels)]
    return graph
