"""What each memory technique promises, on the example Llama and on small programs."""

import re

import numpy as np
import pytest
from checkpoints import tensors_of
from graph import Graph
from harness import assert_close, assert_same_bits, each_rank
from layouts import Layout, Mesh
from llama import DP, TP, Llama
from models import network, tied_model

RANKS = 4
BF16 = "--amp=bf16"
# Its weights outweigh its activations, so that ZeRO shows in the peak.
HEAVY = Llama(layers=12, hidden=256, ffn=704, vocab=512, seq=4, batch=16)
# The other way round.
LONG = Llama(layers=8, kv_heads=4, seq=256, batch=16)
ONE_PASS = (RANKS - 1) / RANKS * HEAVY.weight_bytes


def first_rank(autopar, model, *flags):
    return autopar.explain(model.write(autopar), "--optimizer=adamw", *flags)["ranks"][0]


def heavy_under_dp(autopar, *flags, model=HEAVY):
    return first_rank(autopar, model, f"--mesh=dp={RANKS}", *DP, *flags)


def zero(stage):
    return [f"--zero={stage}", "--zero-axis=dp"] if stage else []


@pytest.mark.parametrize(("stage", "whole", "split"), [(0, 3, 0), (1, 1, 2), (2, 1, 2), (3, 0, 3)])
def test_zero_splits_the_state(autopar, stage, whole, split):
    held = heavy_under_dp(autopar, *zero(stage))["state_bytes"]
    assert held == (whole + split / RANKS) * HEAVY.weight_bytes


def test_each_zero_stage_peaks_lower(autopar):
    peaks = [
        heavy_under_dp(autopar, *zero(stage), "--micro-batches=2")["peak_bytes"]
        for stage in range(4)
    ]
    saved = -np.diff(peaks) / ONE_PASS
    # The moments, the gradients and the weights; a layer or two stay whole.
    assert saved == pytest.approx([2, 1, 1], abs=0.3)


def test_accumulation_needs_no_second_copy_of_the_gradients(autopar):
    plain, cut = (heavy_under_dp(autopar, f"--micro-batches={m}")["peak_bytes"] for m in (1, 2))
    assert cut < plain + 0.5 * HEAVY.weight_bytes


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        (["--micro-batches=4"], 2, 2),
        (zero(1), 2, 2),
        ([*zero(1), "--micro-batches=3"], 2, 2),
        (zero(2), 2, 2),
        ([*zero(2), "--micro-batches=3"], 4, 4),
        (zero(3), 2.7, 3),
        ([*zero(3), "--keep-gathered"], 1.95, 2),
    ],
    ids=str,
)
def test_passes_over_the_weights(autopar, flags, least, most):
    """A gather or a reduce-scatter is one pass, and an all-reduce two."""
    count_of_labels = 12
    received = heavy_under_dp(autopar, *flags)["received_bytes"]
    assert least * ONE_PASS <= received <= most * ONE_PASS + count_of_labels


@pytest.mark.parametrize("amp", [[], [BF16]], ids=str)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_zero_3_makes_about_three_collectives_a_layer(autopar, amp, micro_batches):
    def calls(layers):
        model = Llama(layers, hidden=512, ffn=1408, heads=8, kv_heads=4, vocab=8192, seq=256)
        flags = [*zero(3), *amp, f"--micro-batches={micro_batches}"]
        return sum(heavy_under_dp(autopar, *flags, model=model)["collectives"].values())

    assert calls(12) - calls(4) <= 3.5 * 8 * micro_batches


@pytest.mark.parametrize("stage", [1, 2])
def test_bf16_splits_the_weights_with_the_state(autopar, stage):
    rank = heavy_under_dp(autopar, *zero(stage), BF16, "--micro-batches=2")
    assert rank["state_bytes"] == pytest.approx(3 / RANKS * HEAVY.weight_bytes, abs=8)
    # One gather of half the bytes, and each reduce-scatter in f32.
    assert rank["received_bytes"] == pytest.approx((0.5 + stage) * ONE_PASS, rel=0.001)
    whole = 0.5 + (stage == 1)  # The bf16 weights, and at stage 1 the gradients.
    split = (3 + (stage == 2)) / RANKS
    assert rank["peak_bytes"] < (whole + split + 0.3) * HEAVY.weight_bytes


def viewed_weights():
    """One weight is read through views, one also in f32, and one is returned."""
    mesh = Mesh("m", {"dp": 2}, [0, 1])
    graph, random = Graph([mesh]), np.random.default_rng(0)
    x = graph.argument(random.standard_normal((4, 6)), "ap.batch", Layout(mesh, [["dp"], []]))
    fused, penalized, returned = (
        graph.argument(random.standard_normal(shape) / 3, "ap.param")
        for shape in ((8, 6), (6, 6), (6, 6))
    )
    part = graph.op("slice", fused, starts=[1, 0], ends=[7, 6])
    for weight in (graph.op("transpose", part, perm=[1, 0]), penalized, returned):
        x = graph.op("tanh", graph.op("matmul", x, weight))
    sums = [
        graph.op("reduce", graph.op("mul", y, y), kind="sum", dims=[0, 1]) for y in (x, penalized)
    ]
    graph.results = [graph.op("add", *sums), returned]
    return graph


def on_two_ranks(autopar, model):
    if model == "llama":
        return [Llama().write(autopar), "--mesh=dp=2", *DP], Llama().inputs()
    graph = tied_model() if model == "tied" else viewed_weights()
    flags = ["--mesh=dp=2", "--shard=a[01]=dp"] if model == "tied" else []
    return [autopar.write(str(graph)), *flags], graph.inputs


@pytest.mark.parametrize("model", ["llama", "tied", "views"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_gathering_bf16_changes_no_bit(autopar, model, micro_batches):
    """A sum over two ranks has one order, and nothing here sums over a split weight."""
    words, inputs = on_two_ranks(autopar, model)
    words += ["--optimizer=adamw", "--lr=0.01", BF16, f"--micro-batches={micro_batches}"]
    plain, split = (
        autopar.run(*words, *zero(stage), "--steps=3", f"--checkpoint={stage}", inputs=inputs)
        for stage in (0, 1)
    )
    assert split.losses == plain.losses
    assert_same_bits(split.tensors, plain.tensors)
    assert_same_bits(tensors_of(autopar.folder / "1"), tensors_of(autopar.folder / "0"))


def test_each_weight_is_gathered_once_in_the_dtype_that_its_users_need(autopar):
    def received(model, *flags):
        words, _ = on_two_ranks(autopar, model)
        return autopar.explain(*words, BF16, *flags)["ranks"][0]["received_bytes"]

    assert received("views", *zero(1)) - received("views") == (2 * 48 + 4 * 36 + 4 * 36) / 2
    assert received("tied", *zero(1)) - received("tied") <= 2 * (5 * 6 + 3 * 36) / 2


REMEMBERS_ITS_WEIGHT = """
!T = tensor<4x4xf32>
func.func @main(%x: !T {ap.batch, ap.name = "x"}, %w: !T {ap.param, ap.name = "w"},
                %b: !T {ap.buffer, ap.name = "b"}) -> (tensor<f32>, !T {ap.name = "before"}) {
  %0 = ap.matmul %x, %w : (!T, !T) -> !T
  %1 = ap.reduce %0 {kind = "sum", dims = [0, 1]} : (!T) -> tensor<f32>
  ap.update %b, %w : !T, !T
  return %1, %b : tensor<f32>, !T
}
"""


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_buffer_gets_a_weight_in_f32(autopar, stage, micro_batches):
    values = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)
    flags = ["--mesh=dp=2", "--shard=x=dp,_", *zero(stage), f"--micro-batches={micro_batches}"]
    run = autopar.run(
        autopar.write(REMEMBERS_ITS_WEIGHT),
        *(*flags, BF16, "--optimizer=sgd", "--steps=2"),
        inputs=dict(zip("xwb", values, strict=True)),
    )
    assert np.array_equal(run.tensors["before"], values[1])


def test_a_checkpoint_of_whole_weights_resumes_with_split_ones(autopar):
    words, inputs = on_two_ranks(autopar, "llama")
    words += ["--optimizer=adamw", "--lr=0.01", BF16]
    whole = autopar.run(*words, "--steps=4", inputs=inputs)
    autopar.run(*words, "--steps=2", "--checkpoint=half", inputs=inputs)
    resumed = autopar.run(*words, *zero(2), "--steps=2", "--resume=half", inputs=inputs)
    assert_same_bits(resumed.tensors, whole.tensors)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("amp", [[], [BF16]], ids=str)
@pytest.mark.parametrize(
    "flags",
    [
        ["--mesh=dp=4"],
        ["--mesh=dp=4", "--recompute=model.*"],
        ["--mesh=dp=3,tp=2", *TP, "--sequence-parallel=tp", "--micro-batches=2"],
        ["--mesh=dp=2,pp=2", "--pipeline-axis=pp", "--chunks=2", "--micro-batches=2"],
    ],
    ids=["dp", "recompute", "tp", "pipeline"],
)
def test_a_forward_plan_stores_parameters_as_the_training_plan_does(autopar, stage, amp, flags):
    def layouts(program, *more):
        options = " ".join(flag[2:] for flag in [*flags, *DP, *zero(stage), *amp, *more])
        text = autopar.opt(program, f"--ap-pipeline={options}", "--mlir-print-local-scope")
        return re.findall(r'plan\.binding "param" ("[^"]*").* : (tensor.*)', text)

    # ZeRO-3 gathers the smallest table, and looks the others up where they lie.
    for model in (Llama(vocab=vocab) for vocab in (8, 40, 400)):
        program = model.write(autopar)
        forward = layouts(program)
        assert len(forward) == len(model.weights)
        assert forward == layouts(program, "--optimizer=adamw")


def test_sequence_parallelism_saves_memory_at_megatrons_traffic(autopar):
    plain, split = (
        first_rank(autopar, LONG, "--mesh=tp=4", *TP, *flags)
        for flags in ([], ["--sequence-parallel=tp"])
    )
    # The backward pass gathers each norm's output again, so that only a block of it is kept.
    gathered_again = (2 * LONG.layers + 1) * LONG.stream_bytes * 3 / 4
    assert split["received_bytes"] <= 1.001 * (plain["received_bytes"] + gathered_again)
    assert split["matmul_flops"] == plain["matmul_flops"]
    assert split["peak_bytes"] < 0.9 * plain["peak_bytes"]
    assert min(split["collectives"][kind] for kind in ("all_gather", "reduce_scatter")) > 0


def test_recomputation_trades_one_forward_pass_for_memory(autopar):
    plain, again = (
        first_rank(autopar, LONG),
        first_rank(autopar, LONG, "--recompute=model.layers.*"),
    )
    assert plain["matmul_flops"] < again["matmul_flops"] <= 4 / 3 * plain["matmul_flops"]
    assert again["peak_bytes"] < 0.4 * plain["peak_bytes"]


def test_micro_batches_divide_the_activations(autopar):
    plain, cut = first_rank(autopar, LONG), first_rank(autopar, LONG, "--micro-batches=4")
    assert cut["matmul_flops"] == plain["matmul_flops"]
    assert cut["peak_bytes"] < 0.3 * plain["peak_bytes"]


def test_bf16_halves_activations_and_keeps_the_state(autopar):
    plain, half = (
        first_rank(autopar, LONG, "--mesh=tp=2", *TP, *flags) for flags in ([], ["--amp=bf16"])
    )
    assert half["received_bytes"] == pytest.approx(plain["received_bytes"] / 2, rel=0.01)
    assert half["peak_bytes"] < 0.65 * plain["peak_bytes"]
    assert half["state_bytes"] == pytest.approx(plain["state_bytes"], abs=8)


@pytest.mark.parametrize("flags", [[], [*zero(3), "--micro-batches=2"]], ids=str)
def test_a_step_with_a_non_finite_gradient_is_as_if_it_never_was(autopar, flags):
    graph = network()
    program, good = autopar.write(str(graph)), graph.inputs["a0"]
    bad = good.copy()
    bad[-1, 0] = np.nan  # Only some ranks hold this row.
    flags = ["--optimizer=adamw", "--lr=0.1", "--amp=bf16", *flags]

    def train(*batches):
        inputs = graph.inputs | {"a0": np.stack(batches)}
        return autopar.run(program, *flags, f"--steps={len(batches)}", inputs=inputs)

    spoiled, clean = train(good, bad, good), train(good, good)
    assert [step.get("skipped", False) for step in spoiled.report["steps"]] == [False, True, False]
    assert "skipped" in spoiled.messages
    assert_same_bits(spoiled.tensors, clean.tensors)


def rows_and_weight():
    mesh = Mesh("m", {"dp": 2}, [0, 1])
    graph = Graph([mesh])
    x = graph.argument(np.ones((11, 6)), "ap.batch", Layout(mesh, [["dp"], []]))
    return graph, graph.op("mul", x, graph.argument(np.ones(6), "ap.param"))


@pytest.mark.parametrize(
    "flags",
    [["--recompute=*"], ["--micro-batches=4"], ["--recompute=*", "--micro-batches=3"]],
    ids=str,
)
def test_dropout_keeps_its_masks(autopar, flags):
    graph, y = rows_and_weight()
    dropped = graph.op("dropout", y, p=0.5)
    squares = graph.op("mul", dropped, dropped)
    dropped.scope = squares.scope = "layer"
    graph.results = [graph.op("reduce", squares, kind="sum", dims=[0, 1]), dropped]
    program, common = autopar.write(str(graph)), ("--optimizer=none", "--grads", "--steps=2")
    plain, other = (
        autopar.run(program, *common, *more, inputs=graph.inputs) for more in ([], flags)
    )
    assert set(plain.tensors["out1"].flat) == {0, 2}
    assert_same_bits(other.tensors, plain.tensors)


MIXERS = {
    "softmax": lambda graph, y: graph.op("softmax", y, dim=0),
    "matmul": lambda graph, y: graph.op("matmul", y, y, transpose_b=True),
    "slice": lambda graph, y: graph.op("slice", y, starts=[1, 0], ends=[11, 6]),
    "embedding": lambda graph, y: graph.op("embedding", y, graph.argument(np.array([0, 1]))),
    "sub": lambda graph, y: graph.op("sub", y, graph.op("reduce", y, kind="mean", dims=[0])),
    "tanh": lambda graph, y: graph.op("tanh", graph.op("reduce", y, kind="sum", dims=[0])),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_micro_batches_refuse_a_program_that_mixes_rows(autopar, mixer):
    graph, y = rows_and_weight()
    mixed = MIXERS[mixer](graph, graph.op("tanh", y))
    graph.results = [graph.op("reduce", mixed, kind="sum", dims=list(range(len(mixed.shape))))]
    program = autopar.write(str(graph))
    message = autopar.refuse("explain", program, "--optimizer=sgd", "--micro-batches=2")
    assert re.search(r"program\.mlir:\d+:\d+: .*micro-batches.*(mixes rows|linear)", message)
    autopar.explain(program, "--optimizer=sgd", "--micro-batches=1")


@pytest.mark.parametrize(
    "flags", [[], zero(2), ["--mesh=dp=2,pp=2", "--pipeline-axis=pp"]], ids=str
)
def test_a_bf16_gradient_is_summed_over_micro_batches_in_f32(autopar, flags):
    program = autopar.write("""!x = tensor<1200x2xbf16>
        !w = tensor<2x2xbf16>
        func.func @main(%v: !w {ap.name = "v", ap.param}, %w: !w {ap.name = "w", ap.param},
                        %x: !x {ap.name = "x", ap.batch}) -> tensor<bf16> {
          %0 = ap.matmul %x, %v {ap.scope = "0"} : (!x, !w) -> !x
          %1 = ap.matmul %0, %w {ap.scope = "1"} : (!x, !w) -> !x
          %2 = ap.reduce %1 {kind = "sum", dims = [0, 1]} : (!x) -> tensor<bf16>
          return %2 : tensor<bf16>
        }""")
    inputs = {"v": np.eye(2, dtype="f4"), "w": np.eye(2, dtype="f4"), "x": np.ones((1200, 2), "f4")}
    flags = ["--mesh=dp=2", *flags, "--optimizer=sgd", "--grads", "--micro-batches=600"]
    run = autopar.run(program, *flags, inputs=inputs)
    assert (run.tensors["v.grad"] == 1200).all() and (run.tensors["w.grad"] == 1200).all()
    assert run.tensors["out0"] == 2400


@pytest.mark.parametrize("flags", [[], ["--amp=bf16"]], ids=str)
def test_cheap_recomputation_saves_memory_and_repeats_no_product(autopar, flags):
    program = Llama(layers=8, hidden=64, ffn=224, seq=256).write(autopar)
    plain, cheap = (
        autopar.explain(program, "--optimizer=sgd", *flags, *more)["ranks"][0]
        for more in ([], ["--recompute-cheap"])
    )
    assert cheap["peak_bytes"] < 0.8 * plain["peak_bytes"]
    for field in ("matmul_flops", "attention_flops"):
        assert cheap[field] == plain[field]


@pytest.mark.parametrize(
    "flags",
    [
        ["--mesh=dp=2,tp=2", *DP, *TP, "--sequence-parallel=tp", "--zero=3"],
        ["--mesh=pp=2", "--pipeline-axis=pp", "--micro-batches=3", "--recompute=model.layers.1"],
    ],
    ids=len,
)
def test_cheap_recomputation_keeps_the_numbers_and_the_traffic(autopar, flags):
    model = Llama(layers=3)
    program = model.write(autopar)
    plain, cheap = (
        autopar.run(program, "--optimizer=sgd", "--grads", *flags, *more, inputs=model.inputs())
        for more in ([], ["--recompute-cheap"])
    )
    assert_close(cheap.tensors, plain.tensors, 1e-5)
    assert each_rank(cheap.report, "received_bytes") == each_rank(plain.report, "received_bytes")


def test_sequence_parallelism_gets_no_warning_for_its_own_gathers(autopar):
    flags = ["--mesh=tp=2", *TP, "--sequence-parallel=tp"]
    out, err = autopar.succeed("explain", Llama().write(autopar), *flags)
    assert "all_gather" in out and "no annotation asks" not in out + err
