"""Small programs of shapes that random ones reach only once in thousands of seeds."""

import numpy as np
from graph import Graph
from harness import assert_close
from layouts import Layout, Mesh
from reference import Training, evaluate


def random_argument(graph, shape, mark="", layout=None):
    data = np.random.default_rng(len(graph.values)).standard_normal(shape)
    return graph.argument(data, mark, layout)


def test_a_causal_mask_does_not_restart_in_each_micro_batch(autopar):
    """The batch's rows are the queries. A refusal is right too."""
    graph = Graph()
    rows = graph.op("reshape", random_argument(graph, (4, 3), "ap.batch"), shape=(1, 1, 4, 3))
    keys = random_argument(graph, (1, 1, 4, 3), "ap.param")
    graph.results = [graph.op("attention", rows, keys, keys, causal=True)]
    program = autopar.write(str(graph))
    status, _, message = autopar.call("explain", program, "--micro-batches=2")
    if status == 0:
        run = autopar.run(program, "--micro-batches=2", inputs=graph.inputs)
        assert_close(run.tensors, evaluate(graph))
    else:
        assert "cannot be cut into micro-batches" in message


def test_a_penalty_in_the_loss_reads_the_weights_before_their_update(autopar):
    mesh = Mesh("m", {"dp": 3}, [0, 1, 2])
    graph = Graph([mesh])
    x = random_argument(graph, (7, 4), "ap.batch", Layout(mesh, [["dp"], []]))
    weight = random_argument(graph, (4, 5), "ap.param")
    terms = (graph.op("tanh", graph.op("matmul", x, weight)), graph.op("mul", weight, weight))
    sums = [graph.op("reduce", term, kind="mean", dims=[0, 1]) for term in terms]
    graph.results = [graph.op("add", *sums)]
    training = Training("sgd", lr=0.1, momentum=0.5)
    flags = [*training.flags, "--steps=2", "--grads", "--zero=1", "--micro-batches=2"]
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, training, steps=2))


def test_a_rank_without_rows_does_not_check_the_ids_that_it_lacks(autopar):
    """One id over four ranks, computed into memory that has held floats."""
    mesh = Mesh("m", {"dp": 4}, [0, 1, 2, 3])
    graph = Graph([mesh])
    scores = random_argument(graph, (1, 33), "", Layout(mesh, [["dp"], []]))
    whole = graph.op("softmax", random_argument(graph, (64, 64)), dim=1)
    total = graph.op("reduce", graph.op("matmul", whole, whole), kind="mean", dims=[0, 1])
    ids = graph.op("argmax", graph.op("mul", scores, total), dim=1)
    rows = graph.op("embedding", random_argument(graph, (33, 4)), ids)
    graph.results = [graph.op("transpose", rows, perm=[1, 0]), graph.op("add", ids, ids)]
    run = autopar.run(autopar.write(str(graph)), "--steps=2", inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph))
