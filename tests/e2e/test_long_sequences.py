"""Attention whose mask is structure, and context parallelism, against the float64 reference."""

import numpy as np
import pytest
from graph import Graph
from harness import EXTRA_FLAGS, assert_close, each_rank
from reference import Training, evaluate

METHODS = ("gather", "heads", "ring")
TRAIN = ("--optimizer=none", "--grads")


def sum_of(graph, x):
    return graph.op("reduce", x, kind="sum", dims=list(range(len(x.shape))))


def layer(length, heads=(4, 2), value_depth=8, rows=2, mask=None, dropout=False, **attrs):
    """Projections and attention, on tokens that have learnt positions."""
    graph, random = Graph(), np.random.default_rng(0)

    def weight(*shape):
        return graph.argument(random.standard_normal(shape) / 2, "ap.param")

    def project(count, depth):
        flat = graph.op("matmul", x, weight(6, count * depth))
        by_token = graph.op("reshape", flat, shape=(rows, length, count, depth))
        return graph.op("transpose", by_token, perm=[0, 2, 1, 3])

    x = graph.argument(random.standard_normal((rows, length, 6)), "ap.batch")
    x = graph.op("add", x, weight(length, 6))
    x = graph.op("dropout", x, p=0.25) if dropout else x
    operands = [project(heads[0], 8), project(heads[1], 8), project(heads[1], value_depth)]
    if mask == "padding":  # on the left, so that some queries see no key
        kept = np.arange(length) >= np.arange(rows).reshape(rows, 1, 1, 1) * (length // 2)
        numbers = (graph.op("constant", value=np.array(x)) for x in (0.0, -np.inf))
        operands.append(graph.op("select", graph.argument(kept, "ap.batch"), *numbers))
    elif mask == "bias":
        operands.append(weight(heads[0], length, length))
    if attrs.get("documents"):
        ids = np.cumsum(random.random((rows, length)) < 4 / length, 1) % 3  # an id may come again
        operands += [graph.argument(ids, "ap.batch")] * 2
    if attrs.get("sinks"):
        operands.append(weight(heads[0]))
    out = graph.op("attention", *operands, **attrs)
    factors = graph.argument(random.random(out.shape), "ap.batch")
    graph.results = [sum_of(graph, graph.op("mul", graph.op("mul", out, out), factors)), out]
    for value in graph.values:
        value.scope = "layer"
    return graph


def train(autopar, graph, *flags, tolerance=2e-5):
    text = str(graph).replace("-Infinity", "0xFF800000")
    run = autopar.run(autopar.write(text), *TRAIN, *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, Training()), tolerance)
    return run


STRUCTURES = {
    "window": dict(causal=True, window=70),
    "window-both-ways": dict(window=40),
    "documents": dict(causal=True, documents=True),
    "cap-sinks-and-padding": dict(causal=True, softcap=1.5, sinks=True, mask="padding"),
    "deeper-values-and-a-bias": dict(value_depth=24, mask="bias", softcap=2.0, window=20),
    "all": dict(causal=True, window=90, documents=True, sinks=True, p=0.25, dropout=True),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("amp", [False, True])
def test_structure(autopar, name, amp):
    """There are more queries and keys than a tile has."""
    flags, tolerance = (["--amp=bf16"], 0.03) if amp else ([], 2e-5)
    train(autopar, layer(150, (2, 1), **STRUCTURES[name]), *flags, tolerance=tolerance)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("length", "ranks", "name"),
    [
        (151, 3, "all"),
        (70, 2, "cap-sinks-and-padding"),
        (45, 4, "deeper-values-and-a-bias"),
        (5, 4, "documents"),  # the last rank has no token, and the one before it one
    ],
)
def test_each_method(autopar, method, length, ranks, name):
    graph = layer(length, **STRUCTURES[name])
    train(autopar, graph, f"--mesh=cp={ranks}", f"--context-method={method}")


@pytest.mark.parametrize(
    ("method", "attrs", "in_cudnn"),
    [
        ("ring", dict(value_depth=16), True),
        ("gather", dict(window=20, mask="padding", softcap=2.0, sinks=True), True),
        ("ring", dict(window=50, documents=True, softcap=2.0, value_depth=24), False),
    ],
)
def test_on_tensor_cores(autopar, method, attrs, in_cudnn):
    """On CUDA, cuDNN takes a block a piece at a time, or else the generated kernels take it."""
    flags = ("--mesh=cp=3", f"--context-method={method}", "--amp=bf16")
    run = train(autopar, layer(200, (2, 1), causal=True, **attrs), *flags, tolerance=0.03)
    for calls in each_rank(run.report, "library_calls"):
        assert (calls["attention"] > 0) == (in_cudnn and "cuda" in EXTRA_FLAGS)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "flags",
    [
        ["--mesh=dp=2,cp=2", "--zero=3", "--micro-batches=2"],
        ["--mesh=tp=2,s=2", "--context-parallel=s", "--shard=a[58]=_,tp", "--sequence-parallel=tp"],
        ["--mesh=pp=2,cp=2", "--pipeline-axis=pp", "--micro-batches=2", "--schedule=zb"],
        ["--mesh=cp=4", "--recompute=layer", "--zero=1"],
    ],
    ids=["zero", "tensor", "pipeline", "one-head"],
)
def test_with_other_strategies(autopar, method, flags):
    graph = layer(23, (2, 1), rows=4, causal=True, p=0.25, dropout=True)
    for value in graph.values:
        value.scope = "layer" if value.op in ("attention", "mul", "reduce") else "before"
    train(autopar, graph, *flags, f"--context-method={method}")


def attention_only(length, heads, kv_heads, attrs="causal"):
    q, k = (f"tensor<1x{count}x{length}x64xf32>" for count in (heads, kv_heads))
    return f"""func.func @main(%x: {q} {{ap.batch}}, %y: {k} {{ap.batch}},
    %w: tensor<64xf32> {{ap.param}}) -> tensor<f32> {{
  %q = ap.mul %x, %w : ({q}, tensor<64xf32>) -> {q}
  %k = ap.mul %y, %w : ({k}, tensor<64xf32>) -> {k}
  %0 = ap.attention %q, %k, %k {{{attrs}}} : ({q}, {k}, {k}) -> {q}
  %1 = ap.reduce %0 {{kind = "sum", dims = [0, 1, 2, 3]}} : ({q}) -> tensor<f32>
  return %1 : tensor<f32>
}}"""


@pytest.mark.parametrize("method", METHODS)
def test_all_ranks_do_an_equal_share_of_the_causal_work(autopar, method):
    length, ranks = 2**15 + 5, 8
    program = autopar.write(attention_only(length, 8, 8))
    flags = (f"--mesh=cp={ranks}", f"--context-method={method}", "--optimizer=none")
    work = each_rank(autopar.explain(program, *flags), "attention_flops")
    # Two products forward and five backward, over half of the scores.
    assert work == pytest.approx([7 * 2 * 64 * 8 * length**2 / 2 / ranks] * ranks, rel=0.03)


def test_a_window_leaves_only_its_tiles(autopar):
    program = autopar.write(attention_only(2**15, 1, 1, "causal, window = 2048"))
    (work,) = each_rank(autopar.explain(program), "attention_flops")
    assert work == pytest.approx(2 * 2 * 64 * 2**15 * 2048, rel=0.04)


@pytest.mark.parametrize(("ranks", "cheapest"), [(2, "gather"), (8, "heads"), (16, "heads")])
def test_the_default_method_has_the_least_traffic(autopar, ranks, cheapest):
    program = autopar.write(attention_only(1024, 32, 8))

    def received(*flags):
        report = autopar.explain(program, f"--mesh=cp={ranks}", "--optimizer=none", *flags)
        return max(each_rank(report, "received_bytes"))

    each = {method: received(f"--context-method={method}") for method in METHODS}
    assert received() == each[cheapest] == min(each.values())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mesh=dp=2", "--context-method=ring"], "--context-method needs --context-parallel"),
        (["--mesh=dp=2", "--context-parallel=cp"], "names 'cp', which is no axis"),
        (["--mesh=s=2", "--context-parallel=s", "--sequence-parallel=s"], "both name 's'"),
    ],
)
def test_refusals(autopar, flags, words):
    assert words in autopar.refuse("explain", autopar.write(attention_only(8, 1, 1)), *flags)


def test_sequence_parallelism_sums_no_gradient_of_a_whole_table(autopar):
    graph, random = Graph(), np.random.default_rng(0)
    table = graph.argument(random.standard_normal((500, 4)), "ap.param")
    ids = graph.argument(random.integers(500, size=(2, 7)), "ap.batch")
    hidden = graph.op("tanh", graph.op("embedding", table, ids))
    graph.results = [graph.op("reduce", hidden, kind="mean", dims=[0, 1, 2])]
    flags = "--optimizer=none", "--mesh=tp=2", "--sequence-parallel=tp", "--grads"
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, Training()), 2e-5)
    assert 0 < max(each_rank(run.report, "received_bytes")) < 4 * 2 * 7 * 4
