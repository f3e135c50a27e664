"""Slices, concats and transposes that share their bytes give numpy's numbers, whoever else reads
them."""

from random import Random

import numpy as np
import pytest
from graph import Graph
from harness import assert_close
from layouts import Layout, Mesh
from reference import Training, evaluate

SGD = Training("sgd", lr=0.1)
ROWS = 8  # of 8 floats, which is the alignment of a buffer


def finish(graph, values, returned):
    """The loss depends on each element of each value in its own way."""
    loss = None
    for value in values:
        wave = graph.op("sin", graph.op("add", value, graph.op("mul", value, value)))
        mean = graph.op("reduce", wave, kind="mean", dims=list(range(len(value.shape))))
        loss = graph.op("add", loss, mean) if loss else mean
    graph.results = [loss, *returned]
    return graph


def check(autopar, graph, training, *flags):
    flags += (*training.flags, "--grads", "--steps=2") if training else ()
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, training, steps=2))


def cut_and_joined(seed, batch=1, has_mesh=False):
    """Products, their slices and concats, and kernels that could overwrite them in place. With a
    mesh, all-reduces make the values."""
    random, numbers = Random(seed), np.random.default_rng(seed)
    mesh = Mesh("m", {"tp": 2}, [0, 1]) if has_mesh else None
    graph = Graph([mesh] if mesh else [])
    rows, whole = (Layout(mesh, dims) if mesh else None for dims in ([["tp"], []], [[], [], []]))
    x = graph.argument(numbers.standard_normal((batch, 2 * ROWS, 8)), "ap.batch", whole)

    def product(value):
        weight = graph.argument(numbers.standard_normal((8, 8)) / 3, "ap.param", rows)
        return graph.op("matmul", value, weight, layout=whole)

    values = [product(x)]
    for _ in range(8):
        value, kind = random.choice(values[-3:]), random.randrange(5)
        if kind < 2 and value.shape[1] > ROWS:
            start = ROWS * random.randrange(value.shape[1] // ROWS)
            ends = [batch, start + ROWS, 8]
            values.append(graph.op("slice", value, starts=[0, start, 0], ends=ends))
            values += [product(values[-1])] if kind else []
        elif kind < 4:
            values += [product(value), product(random.choice(values))]
            parts = [values[-1], random.choice(values[-4:])]
            values.append(graph.op("concat", *random.sample(parts, 2), dim=1))
        else:
            values.append(product(graph.op("tanh", value)))
    return finish(graph, [values[-1], *random.sample(values, 3)], random.sample(values, 2))


@pytest.mark.parametrize("seed", range(8))
def test_slices_and_concats(autopar, seed):
    check(autopar, cut_and_joined(seed, has_mesh=seed % 2), SGD if seed % 4 < 2 else None)


@pytest.mark.parametrize("seed", range(4))
def test_slices_and_concats_in_the_rings_of_a_pipeline(autopar, seed):
    """A micro-batch has one row, so a cut in the next dim is one run of bytes."""
    flags = ["--mesh=pp=2", "--pipeline-axis=pp", "--micro-batches=4"]
    flags += [f"--schedule={'zb' if seed % 2 else 'vpp'}", f"--chunks={1 + seed // 2 % 2}"]
    check(autopar, cut_and_joined(seed, batch=4), SGD, *flags)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("view", ["slice", "concat"])
def test_a_gradient_that_is_a_view_adds_up(autopar, view, micro_batches):
    """The gradients of a concat are slices of a product, and those of slices are joined."""
    graph, numbers = Graph(), np.random.default_rng(0)
    x = graph.argument(numbers.standard_normal((7, 2 * ROWS)), "ap.batch")
    shape = (ROWS if view == "concat" else 3 * ROWS, 8)
    a, b = (graph.argument(numbers.standard_normal(shape) / 4, "ap.param") for _ in range(2))
    if view == "concat":
        weight = graph.op("concat", a, b, dim=0)
    else:
        weight = graph.op("slice", graph.op("add", a, b), starts=[ROWS, 0], ends=[3 * ROWS, 8])
    finish(graph, [graph.op("matmul", x, weight)], [])
    check(autopar, graph, SGD, f"--micro-batches={micro_batches}")


@pytest.mark.parametrize("training", [None, SGD])
@pytest.mark.parametrize(
    "reader", ["none", "kernel", "product", "result", "transpose", "attention"]
)
def test_attention_between_transposes(autopar, reader, training):
    """`reader` also takes attention's q and its result, as they are."""
    graph, numbers = Graph(), np.random.default_rng(0)
    q, k, v = (
        graph.op(
            "transpose",
            graph.argument(numbers.standard_normal((3, 5, heads, 8)) / 2, "ap.param"),
            perm=[0, 2, 1, 3],
        )
        for heads in (4, 2, 2)
    )
    out = graph.op("attention", q, k, v, causal=True)
    others = {
        "kernel": lambda x: graph.op("tanh", x),
        "product": lambda x: graph.op("matmul", x, x, transpose_b=True),
        "transpose": lambda x: graph.op("transpose", x, perm=[2, 0, 1, 3]),
        "attention": lambda x: graph.op("attention", x, k, v),
    }
    returned = [graph.op("transpose", out, perm=[0, 2, 1, 3])]
    returned += [others[reader](x) for x in (q, out) if reader in others]
    returned += [q, out] if reader == "result" else []
    check(autopar, finish(graph, returned, returned), training)
