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
