"""Collectives and products in pieces give the whole ones' numbers. Needs a GPU or the stand-ins."""

import numpy as np
import pytest
from graph import Graph
from harness import assert_close, each_rank
from layouts import Layout, Mesh
from llama import ADAMW, CONTEXT, DP, TP, Llama

SEQUENCE = [*TP, "--sequence-parallel=tp"]
# Pieces of these are multiples of 256 bytes, and so share their whole's memory.
ALIGNED = Llama(hidden=32, ffn=64, kv_heads=4, vocab=64, seq=16, batch=4)
ONE_ROW = Llama(hidden=32, ffn=64, kv_heads=4, vocab=64, seq=16, batch=1)
ODD = Llama(layers=1, hidden=24, ffn=22, heads=6, kv_heads=3, vocab=31, seq=6, batch=6)
SPLITS = {
    "all-reduce": (ALIGNED, 4, ["--mesh=tp=2", *TP]),
    "all-reduce of one row": (ONE_ROW, 2, ["--mesh=tp=2", *TP]),
    "a split batch": (ALIGNED, 2, ["--mesh=dp=2,tp=2", *DP, *TP]),
    "an axis of size 1": (ALIGNED, 2, ["--mesh=dp=1,tp=2", *DP, *SEQUENCE]),
    "such an axis beside another": (ONE_ROW, 2, ["--mesh=cp=1,tp=2", *CONTEXT, *SEQUENCE]),
    "sequence": (ALIGNED, 2, ["--mesh=dp=2,tp=2", *DP, *SEQUENCE]),
    "sequence of one row": (ONE_ROW, 2, ["--mesh=tp=2", *SEQUENCE]),
    "context": (ONE_ROW, 2, ["--mesh=cp=2,tp=2", *CONTEXT, *SEQUENCE]),
    "uneven weights": (ODD, 3, ["--mesh=tp=3", *SEQUENCE]),
    "unequal micro-batches": (ODD, 4, ["--mesh=tp=3", *TP, "--micro-batches=4"]),
    "ZeRO-3": (ALIGNED, 2, ["--mesh=dp=2,tp=2", *DP, *SEQUENCE, "--zero=3", "--recompute=model.*"]),
    "pipeline": (
        ALIGNED,
        2,
        ["--mesh=pp=2,tp=2", *SEQUENCE, "--pipeline-axis=pp", "--micro-batches=2", "--schedule=zb"],
    ),
}


def calls(run):
    return sum(run.report["ranks"][0]["collectives"].values())


def whole_and_cut(autopar, program, pieces, *flags, inputs):
    whole, cut = (
        autopar.run(program, "--target=cuda", f"--overlap-pieces={count}", *flags, inputs=inputs)
        for count in (1, pieces)
    )
    assert calls(cut) > calls(whole)
    for field in ("received_bytes", "matmul_flops"):
        assert each_rank(cut.report, field) == each_rank(whole.report, field)
    return whole, cut


@pytest.mark.parametrize("split", SPLITS)
def test_pieces_train_like_the_whole(autopar, split):
    model, pieces, flags = SPLITS[split]
    inputs = model.inputs() | {"labels": np.abs(model.inputs()["labels"]) % model.vocab}
    flags = [*flags, *ADAMW, "--steps=2", "--grads"]
    whole, cut = whole_and_cut(autopar, model.write(autopar), pieces, *flags, inputs=inputs)
    assert_close(cut.tensors, whole.tensors)


def test_pieces_take_the_casts_of_their_weights_along(autopar):
    flags = ["--mesh=tp=2", *SEQUENCE, "--amp=bf16", "--optimizer=none", "--grads"]
    whole, cut = whole_and_cut(autopar, ALIGNED.write(autopar), 2, *flags, inputs=ALIGNED.inputs())
    assert_close(cut.tensors, whole.tensors, tolerance=2**-8)


def test_a_batched_product_of_two_gathers_that_are_results_too(autopar):
    mesh = Mesh("m", {"tp": 2}, [0, 1])
    graph, random = Graph([mesh]), np.random.default_rng(0)
    split, copied = Layout(mesh, [[], ["tp"], []]), Layout(mesh, [[], [], []])
    given = [random.standard_normal((4, 8, 8)) for _ in range(2)]
    left, right = (
        graph.op("reshard", graph.argument(each, layout=split), layout=copied) for each in given
    )
    graph.results = [graph.op("matmul", left, right, layout=copied), left, right]
    _, cut = whole_and_cut(autopar, autopar.write(str(graph)), 2, inputs=graph.inputs)
    assert_close(cut.tensors, {"out0": given[0] @ given[1], "out1": given[0], "out2": given[1]})
