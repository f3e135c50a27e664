"""Buffers that a program writes are state, under every strategy."""

import functools
import os
import re
from pathlib import Path
from random import Random

import numpy as np
import pytest
from cases import assert_agree, draw_program, draw_strategy
from checkpoints import index_of, tensors_of
from harness import assert_close, assert_same_bits, each_rank, save
from random_layouts import draw_layout

PROGRAM = Path(__file__).parent / "data/buffers.mlir"
STEPS, RATE = 3, 0.25
SGD = ["--optimizer=sgd", f"--lr={RATE}"]
WEIGHTS = ["w0", "w1", "w2", "w3"]
BUFFERS = ["mean", "count", "a", "b", "average", "last", "hidden", "peak", "seen", "fixed"]

DP = "--mesh=dp=2 --shard=x=dp,_"
TP = "--shard=w[02]=_,tp --shard=w[13]=tp,_"
STRATEGIES = {
    "one rank": "",
    "dp": "--mesh=dp=3 --shard=x=dp,_",
    "tp": f"--mesh=dp=2,tp=2 --shard=x=dp,_ {TP}",
    "split buffers": f"{DP} --shard=a=dp --shard=mean=dp --shard=last=_,dp --shard=hidden=_,dp",
    "sequence": f"--mesh=tp=2 {TP} --sequence-parallel=tp",
    "zero 1": f"{DP} --zero=1",
    "zero 3": f"{DP} --zero=3",
    "recompute": f"{DP} --recompute=layers.*",
    "micro-batches": f"{DP} --micro-batches=3",
    "stages": "--mesh=pp=4 --pipeline-axis=pp",
    "vpp": "--mesh=pp=2 --pipeline-axis=pp --chunks=2 --schedule=vpp --micro-batches=4",
    "zb": "--mesh=pp=3 --pipeline-axis=pp --schedule=zb --micro-batches=3",
    "all": f"--mesh=pp=2,dp=2,tp=2 --shard=x=dp,_ {TP} --pipeline-axis=pp --micro-batches=2 "
    "--zero=3 --recompute=layers.*",
}
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def inputs():
    random = np.random.default_rng(0)
    shapes = {"x": (8, 6), "hidden": (8, 6)} | dict.fromkeys([*WEIGHTS, "average", "last"], (6, 6))
    shapes |= dict.fromkeys(["mean", "a", "b", "peak", "fixed"], (6,))
    floats = {name: random.standard_normal(shape, "f4") / 2 for name, shape in shapes.items()}
    return floats | {"count": np.array(2**40), "seen": np.arange(6) % 2 == 0}


def step(state, rate):
    """The program and its gradients, in numpy."""
    x, hidden, mean, a, b = (
        state[name].astype(float) for name in ("x", "hidden", "mean", "a", "b")
    )
    w0, w1, w2, w3 = (state[name].astype(float) for name in WEIGHTS)
    first = (x + hidden) @ w0
    h0 = np.tanh(first - mean)
    h1 = np.tanh(h0 @ w1 * a)
    h2 = np.tanh(h1 @ w2 + state["peak"])
    error = h2 @ w3 * mean - state["fixed"]
    g3 = 2 * error / error.size * mean
    g2 = g3 @ w3.T * (1 - h2**2)
    g1 = g2 @ w2.T * (1 - h1**2) * a
    g0 = g1 @ w1.T * (1 - h0**2)
    gradients = [(x + hidden).T @ g0, h0.T @ g1, h1.T @ g2, h2.T @ g3]
    return (
        state
        | {name: state[name] - rate * g for name, g in zip(WEIGHTS, gradients, strict=True)}
        | {"mean": 0.9 * mean + 0.1 * first.mean(0), "count": state["count"] + 1, "a": b, "b": a}
        | {"average": (state["average"] + w1 + first.mean(0)) / 2, "last": w2, "hidden": h2}
        | {"peak": first.max(0), "seen": state["seen"] != (a < b)}
        | {"loss": (error**2).mean(), "old_a": a}
    )


def expected(trains, steps=STEPS):
    state = functools.reduce(step, [RATE * trains] * steps, inputs())
    return {name: state[name] for name in ["loss", "old_a", *BUFFERS, *WEIGHTS * trains]}


def only(tensors, names):
    return {name: tensors[name] for name in names}


@each_strategy
@pytest.mark.parametrize("trains", [True, False], ids=["training", "forward"])
def test_each_step_reads_the_old_values_and_leaves_the_next(autopar, strategy, trains):
    flags = [*strategy.split(), *SGD * trains, f"--steps={STEPS}", "--check"]
    run = autopar.run(PROGRAM, *flags, inputs=inputs())
    assert_close(run.tensors, expected(trains))
    assert run.tensors["count"] == 2**40 + STEPS
    assert f"passed for {2 + len(BUFFERS) + len(WEIGHTS) * trains} tensors" in run.messages


@each_strategy
def test_a_step_that_amp_skips_leaves_them(autopar, strategy):
    flags, given = [*strategy.split(), *SGD, "--amp=bf16"], inputs()
    good = autopar.run(PROGRAM, *flags, "--steps=2", inputs=given).tensors
    assert_close(good, expected(True, 2), 3e-2)
    given["x"] = np.stack([given["x"], np.full((8, 6), np.nan), given["x"]])
    run = autopar.run(PROGRAM, *flags, "--steps=3", inputs=given)
    assert [each.get("skipped", False) for each in run.report["steps"]] == [False, True, False]
    assert_same_bits(run.tensors, good)


def test_amp_does_not_round_a_running_value(autopar):
    """Past 256, bf16 has no odd numbers."""
    program = autopar.write("""
    !T = tensor<2x2xf32>
    func.func @main(%x: !T {ap.name = "x"}, %sum: !T {ap.name = "sum", ap.buffer}) {
      %0 = ap.matmul %x, %x : (!T, !T) -> !T
      %1 = ap.add %sum, %0 : (!T, !T) -> !T
      ap.update %sum, %1 : !T, !T
      return
    }""")
    given = {"x": np.eye(2), "sum": np.full((2, 2), 1000.0)}
    run = autopar.run(program, "--amp=bf16", "--steps=3", inputs=given)
    assert run.tensors["sum"].tolist() == [[1003, 1000], [1000, 1003]]


@pytest.mark.parametrize("flags", [[], [*SGD, "--micro-batches=2"], [*SGD, "--amp=bf16"]])
@pytest.mark.parametrize("axis", [None, "s", "t"])
def test_a_program_on_several_meshes_has_buffers(autopar, axis, flags):
    """@third has no parameter."""
    text = PROGRAM.read_text()
    meshes = "".join(
        f'ap.mesh @{name} axes = ["{name[0]}"] shape = [1] ranks = [{rank}]\n'
        for rank, name in enumerate(["first", "second", "third"])
    )
    shards = ["--shard=w[01]=f,_", "--shard=w[23]=s,_"]
    if axis:
        shards.append(f"--shard=hidden={axis},_")
    run = autopar.run(autopar.write(meshes + text), *shards, *flags, "--steps=2", inputs=inputs())
    assert_close(run.tensors, expected(bool(flags), 2), 3e-2 if "--amp=bf16" in flags else 1e-4)


@pytest.mark.parametrize("flags", [[], [*SGD, "--amp=bf16"]])
def test_a_buffer_with_a_pending_sum_needs_no_traffic(autopar, flags):
    program = autopar.write("""
    ap.mesh @m axes = ["dp"] shape = [2]
    !X = tensor<4x3xf32, #ap.dist<@m, [["dp"], []]>>
    !P = tensor<3xf32, #ap.dist<@m, [[]], sum = ["dp"]>>
    !V = tensor<3xf32>
    !S = tensor<f32>
    func.func @main(%x: !X {ap.name = "x"}, %sum: !P {ap.name = "sum", ap.buffer},
                    %w: !S {ap.name = "w", ap.param}) -> !S {
      %0 = ap.reduce %x {kind = "sum", dims = [0]} : (!X) -> !V
      %1 = ap.add %sum, %0 : (!P, !V) -> !P
      ap.update %sum, %1 : !P, !P
      %2 = ap.mul %w, %w : (!S, !S) -> !S
      return %2 : !S
    }""")
    given = {"x": np.arange(12.0).reshape(4, 3), "sum": np.ones(3), "w": np.array(1.0)}
    run = autopar.run(program, *flags, "--steps=2", inputs=given)
    assert run.tensors["sum"] == pytest.approx(1 + 2 * given["x"].sum(0))
    assert each_rank(run.report, "received_bytes") == [0, 0]


def test_they_count_as_state_and_have_no_gradient(autopar):
    given = inputs()
    run = autopar.run(PROGRAM, *SGD, "--grads", inputs=given)
    assert {name for name in run.tensors if ".grad" in name} == {f"{w}.grad" for w in WEIGHTS}
    held = sum(given[name].nbytes for name in WEIGHTS + BUFFERS)
    assert each_rank(run.report, "state_bytes") == [held]


@pytest.mark.parametrize("after", ["all", "split buffers"])
def test_a_checkpoint_holds_them(autopar, after):
    first = [*STRATEGIES["all"].split(), *SGD, "--checkpoint=c"]
    saved = autopar.run(PROGRAM, *first, inputs=inputs()).tensors
    assert index_of(autopar.folder / "c")["version"] == 2
    assert_close(tensors_of(autopar.folder / "c"), only(saved, WEIGHTS + BUFFERS), 1e-7)
    flags = [*STRATEGIES[after].split(), *SGD, "--resume=c", f"--steps={STEPS - 1}", "--check"]
    run = autopar.run(PROGRAM, *flags, inputs=only(inputs(), ["x"]))
    assert_close(run.tensors, expected(True))
    assert "buffers" not in run.messages


def test_a_checkpoint_and_a_program_may_differ_in_their_buffers(autopar):
    plain = autopar.write(PROGRAM.read_text().replace('"fixed", ap.buffer', '"fixed"'))
    autopar.run(plain, *SGD, "--checkpoint=without", inputs=inputs())
    run = autopar.run(PROGRAM, *SGD, "--resume=without", "--checkpoint=with", inputs=inputs())
    assert "lacks, such as 'fixed', start from --input" in run.messages
    assert_close(run.tensors, expected(True, 2))
    assert "'fixed' is a buffer in the checkpoint" in autopar.refuse("run", plain, "--resume=with")
    renamed = autopar.write(PROGRAM.read_text().replace('"fixed"', '"new"'))
    given = save(autopar.folder / "in", inputs() | {"new": inputs()["fixed"]})
    flags = [renamed, *SGD, "--input", given, "--resume=with"]
    autopar.succeed("run", *flags, "--checkpoint=elsewhere")
    assert "would lose 'fixed'" in autopar.refuse("run", *flags, "--checkpoint=with")
    other = autopar.write(PROGRAM.read_text().replace("!N = tensor<i64>", "!N = tensor<2xi64>"))
    assert "'count' is i64 in the checkpoint" in autopar.refuse("run", other, *SGD, "--resume=with")


def test_the_input_must_hold_them(autopar):
    given = save(autopar.folder / "in", only(inputs(), ["x", *WEIGHTS, *BUFFERS[:-1]]))
    assert "'fixed'" in autopar.refuse("run", PROGRAM, "--input", given)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"count", ap.buffer', '"count"', 15, "ap.update writes this argument, so mark it"),
        ('"count", ap.buffer', '"count", ap.bufer', 15, "did you mean 'ap.buffer'"),
        ('"fixed", ap.buffer', '"fixed", ap.buffer = 1', 23, "ap.buffer takes no value"),
        ('"last", ap.buffer', '"last", ap.buffer, ap.param', 19, "cannot also be an ap.param"),
        ('"last", ap.buffer', '"last", ap.buffer, ap.batch', 19, "cannot also be an ap.param"),
        ('"old_a"', '"a"', 16, "a buffer and a result are both named 'a'"),
        ("ap.update %b, %a", "ap.update %a, %a", 28, "is written a second time"),
        ("%last, %w2 : !W, !W", "%last, %a : !W, !V", 30, "pairs 6x6xf32 with 6xf32"),
        ("%last, %w2 : !W, !W", "%last, %w2, %w0, %w1 : !W, !W, !W, !W", 30, "together with"),
        ("ap.update %peak,", "ap.update %2,", 40, "needs an argument for operand 0"),
    ],
)
def test_misuse_is_refused_at_its_place(autopar, old, new, line, cause):
    message = autopar.refuse("explain", autopar.write(PROGRAM.read_text().replace(old, new)))
    assert f"program.mlir:{line}:" in message and cause in message


def draw_updates(random, case):
    """Makes buffers of plain arguments and of new ones, and gives each a value of the program."""
    graph, updates = case.graph, {}
    values = [value for value in graph.live_values() if np.isfinite(value.data).all()]
    for argument in graph.arguments:
        is_pending = argument.layout and argument.layout.pending
        if not argument.mark and not is_pending and np.isfinite(argument.data).all():
            alike = [x for x in values if x.type_text(False) == argument.type_text(False)]
            updates[argument] = random.choice([argument, *alike])
    for value in random.choices(values, k=3):
        buffer = graph.argument(np.zeros_like(value.data))
        buffer.dtype, updates[buffer] = value.dtype, value
        if "--pipeline-axis=pp" not in case.flags and random.random() < 0.5:
            buffer.layout = draw_layout(random, random.choice(graph.meshes), len(value.shape), ())
    for buffer in updates:
        buffer.mark = "ap.buffer"
    return updates


def with_updates(graph, updates):
    """Each update stands as early as it can, before the ops that read the buffer."""
    text = str(graph)
    for buffer, value in updates.items():
        types = f"{buffer.type_text()}, {value.type_text()}"
        before = f"{value}\n" if value.op != "argument" else ") {\n"
        text = text.replace(
            before, f"{before}  ap.update %{buffer.name}, %{value.name} : {types}\n"
        )
    return text


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOPAR_TEST_CASES", "60"))))
def test_buffers_in_a_random_program(autopar, seed):
    """They take numpy's values, and the step's other outputs stay as they were."""
    random = Random(seed)
    case = (draw_strategy if seed % 3 else draw_program)(random)
    flags = [flag for flag in case.flags if not flag.startswith("--steps")]
    plain = autopar.write(str(case.graph))
    status, _, message = autopar.call("explain", plain, *flags)
    if status:
        assert case.excuses and re.search("|".join(case.excuses), message)
        return
    wanted = autopar.run(plain, *flags, inputs=case.graph.inputs).tensors
    updates = draw_updates(random, case)
    wanted |= {buffer.name: value.data for buffer, value in updates.items()}
    program = autopar.write(with_updates(case.graph, updates))
    run = autopar.run(program, *flags, inputs=case.graph.inputs)
    assert_agree(run.tensors, wanted, case.precision, "the program without buffers")
