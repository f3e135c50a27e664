"""A head and its loss in chunks of rows, against the float64 reference."""

import numpy as np
import pytest
from graph import Graph
from harness import assert_close, each_rank
from reference import Training, evaluate

ROWS, WIDTH = 2, 6


def model(loss, tied=False, cap=False, shifted=False, length=23, classes=17):
    graph, random = Graph(), np.random.default_rng(0)
    ids, labels = random.integers(classes, size=(2, ROWS, length))
    table = graph.argument(random.standard_normal((classes, WIDTH)), "ap.param")
    head = table if tied else graph.argument(random.standard_normal(table.shape), "ap.param")
    hidden = graph.op("embedding", table, graph.argument(ids, "ap.batch"))
    # A pipeline's first stage needs work, or the cut would fall between the head and its loss.
    heads = graph.op("reshape", graph.op("tanh", hidden), shape=[ROWS, 1, length, WIDTH])
    heads = graph.op("attention", heads, heads, heads, causal=True)
    hidden = graph.op("reshape", heads, shape=[ROWS, length, WIDTH])
    logits = graph.op("matmul", hidden, head, transpose_b=True)
    logits = graph.op("add", logits, graph.argument(random.standard_normal(classes), "ap.param"))
    if cap:
        three = graph.op("constant", value=np.array(3.0))
        logits = graph.op("mul", graph.op("tanh", graph.op("div", logits, three)), three)
    if shifted:
        logits = graph.op("slice", logits, starts=[0, 0, 0], ends=[ROWS, length - 1, classes])
    graph.results = [loss(graph, logits, labels[:, shifted:])]
    return graph


def cross_entropy(graph, logits, labels):
    labels = np.where(labels % 5 == 0, -100, labels)
    return graph.op("cross_entropy", logits, graph.argument(labels, "ap.batch"))


def preference(graph, logits, labels):
    """As in DPO, each token's gradient depends on the log-probability of its whole row."""
    top = graph.op("reduce", logits, kind="max", dims=[2], keep_dims=True)
    shifted = graph.op("sub", logits, top)
    total = graph.op("reduce", graph.op("exp", shifted), kind="sum", dims=[2], keep_dims=True)
    chances = graph.op("sub", shifted, graph.op("log", total))
    picked = graph.op("gather", chances, graph.argument(labels[..., None], "ap.batch"), dim=2)
    of_rows = graph.op("reduce", picked, kind="mean", dims=[1, 2])
    return graph.op("reduce", graph.op("sigmoid", of_rows), kind="mean", dims=[0])


def train(autopar, graph, *flags, tolerance=2e-5):
    """Returns the products' work in chunks, over their work on whole logits."""
    program, flags = autopar.write(str(graph)), ("--optimizer=none", *flags)
    run = autopar.run(program, *flags, "--loss-chunks=3", "--grads", inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, Training()), tolerance)
    whole = autopar.explain(program, *flags, "--loss-chunks=1")
    calls = [sum(x["matmul"] for x in each_rank(r, "library_calls")) for r in (run.report, whole)]
    assert calls[0] >= 2 * calls[1], "the head was not cut"
    return sum(each_rank(run.report, "matmul_flops")) / sum(each_rank(whole, "matmul_flops"))


STRATEGIES = {
    "one-rank": [],
    "split-vocabulary": ["--mesh=tp=2", "--shard=a[01]=tp,_", "--sequence-parallel=tp"],
    "uneven-sequence": ["--mesh=cp=3", "--zero=3"],
    "pipeline": ["--mesh=pp=2", "--pipeline-axis=pp", "--micro-batches=2", "--schedule=zb"],
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shifted", [False, True])
def test_a_cross_entropy_takes_no_more_arithmetic(autopar, strategy, shifted):
    tied = strategy != "split-vocabulary"
    graph = model(cross_entropy, tied=tied and not shifted, cap=not shifted, shifted=shifted)
    assert train(autopar, graph, *STRATEGIES[strategy]) == 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_loss_across_rows_computes_the_logits_twice(autopar, strategy):
    ratio = train(autopar, model(preference, shifted=True), *STRATEGIES[strategy])
    assert ratio == pytest.approx(4 / 3)


def test_nothing_of_a_loss_across_rows_is_as_large_as_the_logits(autopar):
    program = autopar.write(str(model(preference, length=1024, classes=1024)))
    report = autopar.explain(program, "--optimizer=none", "--loss-chunks=16")
    assert report["ranks"][0]["peak_bytes"] < 0.4 * (4 * ROWS * 1024 * 1024)


def test_in_bf16(autopar):
    assert train(autopar, model(cross_entropy), "--amp=bf16", "--mesh=cp=2", tolerance=0.02) == 1


def large_head(results="tensor<f32>", values="%1"):
    return f"""!h = tensor<1x16384x64xf32>
!w = tensor<8192x64xf32>
!logits = tensor<1x16384x8192xf32>
!labels = tensor<1x16384xi64>
func.func @main(%x: !h, %v: tensor<64x64xf32> {{ap.param}}, %w: !w {{ap.param}}, %labels: !labels)
    -> ({results}) {{
  %h = ap.matmul %x, %v : (!h, tensor<64x64xf32>) -> !h
  %0 = ap.matmul %h, %w {{transpose_b}} : (!h, !w) -> !logits
  %1 = ap.cross_entropy %0, %labels : (!logits, !labels) -> tensor<f32>
  return {values} : {results}
}}"""


@pytest.mark.parametrize("flags", [[], ["--optimizer=none"], ["--optimizer=none", "--schedule=zb"]])
def test_large_logits_are_cut_unless_they_are_a_result(autopar, flags):
    def explain(text):
        return autopar.explain(autopar.write(text), *flags)["ranks"][0]

    logits_bytes = 4 * 16384 * 8192
    assert explain(large_head())["peak_bytes"] < 0.35 * logits_bytes
    whole = explain(large_head("tensor<f32>, !logits", "%1, %0"))
    assert whole["library_calls"]["matmul"] == (5 if flags else 2)
