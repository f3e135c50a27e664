"""Dropout's laws, judged from its outputs alone."""

import numpy as np
import pytest
from graph import Graph
from harness import assert_close, assert_same_bits
from layouts import Layout, Mesh
from reference import Training, evaluate

P = 0.25
SHAPE = (101, 203)
# Five standard deviations of a share of the elements.
SLACK = 5 * 0.5 / np.sqrt(np.prod(SHAPE))


def two_dropouts(autopar, *flags, dims=((), ())):
    """The loss sums the first, so its gradient is that mask."""
    mesh = Mesh("m", {"x": 2, "y": 3}, list(range(6)))
    graph = Graph([mesh])
    ones = graph.argument(np.ones(SHAPE), "ap.param", Layout(mesh, list(dims)))
    first, second = (graph.op("dropout", ones, p=P) for _ in range(2))
    graph.results = [graph.op("reduce", first, kind="sum", dims=[0, 1]), first, second]
    flags = ("--optimizer=none", "--grads", *flags)
    tensors = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs).tensors
    return {"first": tensors["out1"], "second": tensors["out2"], "grad": tensors["a0.grad"]}


def assert_independent(one, other):
    assert np.mean((one == 0) & (other == 0)) == pytest.approx(P * P, abs=SLACK)


def test_it_drops_a_share_p_and_scales_the_rest(autopar):
    masks = two_dropouts(autopar)
    first = masks["first"]
    assert np.unique(first) == pytest.approx([0, 1 / (1 - P)])
    assert np.mean(first == 0) == pytest.approx(P, abs=SLACK)
    assert np.array_equal(masks["grad"], first)
    assert_independent(first, masks["second"])
    assert_independent(first[1:], first[:-1])
    assert_independent(first[:, 1:], first[:, :-1])


@pytest.mark.parametrize("flag", ["--seed=1", "--steps=2"])
def test_each_seed_and_step_has_its_own_mask(autopar, flag):
    assert_independent(two_dropouts(autopar)["first"], two_dropouts(autopar, flag)["first"])


@pytest.mark.parametrize("dims", [(("x",), ("y",)), ((), ("y", "x"))])
def test_every_layout_has_the_same_mask(autopar, dims):
    assert_same_bits(two_dropouts(autopar, dims=dims), two_dropouts(autopar))


@pytest.mark.parametrize(
    ("dims", "flags"),
    [([("x",), (), (), ()], ["--micro-batches=2"]), ([(), ("y",), ("x",), ()], ["--recompute=*"])],
)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_drops_the_same_weights_however_it_is_cut(autopar, dims, flags, causal):
    """There are more queries and keys than a tile has."""
    mesh, random = Mesh("m", {"x": 2, "y": 2}, list(range(4))), np.random.default_rng(0)
    graph = Graph([mesh])
    x = graph.argument(random.standard_normal((3, 2, 70, 4)), "ap.batch", Layout(mesh, dims))
    q, k, v = (
        graph.op("mul", x, graph.argument(random.standard_normal((70, 4)), "ap.param"))
        for _ in range(3)
    )
    attended = graph.op("attention", q, k, v, causal=causal, p=P)
    attended.scope = "attention"
    graph.results = [
        graph.op("reduce", graph.op("mul", attended, x), kind="sum", dims=[0, 1, 2, 3])
    ]
    flags = ["--optimizer=none", "--grads", *flags]
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, Training()), tolerance=1e-5)
