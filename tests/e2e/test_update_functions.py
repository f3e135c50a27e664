"""A program's own optimizer, frozen weights under ZeRO, and independent micro-batches."""

import numpy as np
import pytest
from harness import assert_close, each_rank

MODEL = """
!X = tensor<ROWSx6xf32>
!W = tensor<6x6xf32>
!S = tensor<f32>
func.func @main(%x: !X {ap.name = "x", ap.batch}, %f: !W {ap.name = "f", ap.frozen},
    %w: !W {ap.name = "w", ap.param, ap.optimizer = @own}) -> (!S {ap.name = "loss"}) {
  %0 = ap.matmul %x, %f : (!X, !W) -> !X
  %1 = ap.matmul %0, %w : (!X, !W) -> !X
  %2 = ap.mul %1, %1 : (!X, !X) -> !X
  %3 = ap.reduce %2 {kind = "mean", dims = [0, 1]} : (!X) -> !S
  %4 = ap.sqrt %3 : (!S) -> !S
  return %4 : !S
}
"""
ELEMENTWISE = """
func.func private @own(%w: !S, %g: !S, %m: !S {ap.name = "m", ap.state}) -> (!S, !S)
    attributes {ap.optimizer} {
  %0 = ap.add %m, %g : (!S, !S) -> !S
  %1 = ap.learning_rate : () -> !S
  %2 = ap.mul %0, %1 : (!S, !S) -> !S
  %3 = ap.sub %w, %2 : (!S, !S) -> !S
  return %3, %g : !S, !S
}
"""
OF_MATRICES = """
func.func private @own(%w: !W, %g: !W, %m: !S {ap.name = "m", ap.state}) -> (!W, !S)
    attributes {ap.optimizer} {
  %0 = ap.reduce %g {kind = "max", dims = [0, 1]} : (!W) -> !S
  %1 = ap.add %m, %0 : (!S, !S) -> !S
  %2 = ap.matmul %g, %g {transpose_b} : (!W, !W) -> !W
  %3 = ap.mul %2, %1 : (!W, !S) -> !W
  %4 = ap.sub %w, %3 : (!W, !W) -> !W
  return %4, %1 : !W, !S
}
"""
RULES = {
    ELEMENTWISE: lambda w, g, m: (w - 0.1 * (m + g), g),
    OF_MATRICES: lambda w, g, m: (w - g @ g.T * (m + g.max()), m + g.max()),
}


def program(autopar, function, rows=8):
    return autopar.write(MODEL.replace("ROWS", str(rows)) + function)


def inputs():
    draws = np.random.default_rng(0)
    return {
        k: draws.normal(size=(n, 6)).astype(np.float32) / 2
        for k, n in zip("xfw", (8, 6, 6), strict=True)
    }


def trained(function, parts):
    given = inputs()
    w, state = given["w"].astype(np.float64), 0
    for _ in range(3):
        hs = np.split(given["x"] @ given["f"], parts)
        gradients = [h.T @ h @ w / (h.size * np.sqrt(np.mean((h @ w) ** 2))) for h in hs]
        w, state = RULES[function](w, np.mean(gradients, 0), state)
    return {"w": w}


@pytest.mark.parametrize("function", RULES, ids=["elementwise", "of matrices"])
@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("", 1),
        ("--mesh=dp=2,tp=2 --shard=w=_,tp --zero=3", 1),
        ("--mesh=dp=2,pp=2 --pipeline-axis=pp --zero=2 --micro-batches=2", 2),
        ("--mesh=dp=3 --zero=3 --micro-batches=4", 4),
    ],
)
def test_it_trains_as_written(autopar, function, flags, parts):
    flags = [
        *flags.split(),
        "--optimizer=own",
        "--lr=0.1",
        "--steps=3",
        "--check",
        "--independent-micro-batches",
    ]
    run = autopar.run(program(autopar, function, 8 // parts), *flags, inputs=inputs())
    assert_close({"w": run.tensors["w"]}, trained(function, parts))


def test_independent_gradients_travel_once(autopar):
    flags = ["--mesh=dp=2", "--optimizer=own", "--independent-micro-batches"]
    reports = (
        autopar.explain(program(autopar, ELEMENTWISE), *flags, f"--micro-batches={n}")
        for n in (2, 4)
    )
    two, four = (each_rank(x, "received_bytes")[0] for x in reports)
    rows = 2 * 2 * 6 * 4  # of the two further micro-batches, which come from the other rank
    assert rows <= four - two < rows + 6 * 6 * 4


@pytest.mark.parametrize(("axes", "parts"), [("", 4), ("--zero-axis=b", 2), ("--zero-axis=a+b", 4)])
def test_zero_splits_frozen_weights_over_the_batchs_axes(autopar, axes, parts):
    flags = f"--mesh=a=2,b=2 --shard=x=a+b,_ --optimizer=own --zero=3 {axes}".split()
    path = autopar.write((MODEL.replace("ROWS", "8") + ELEMENTWISE).replace("6", "512"))
    marked, plain = (
        autopar.explain(path, *flags),
        autopar.explain(autopar.write(path.read_text().replace(", ap.frozen", "")), *flags),
    )
    assert each_rank(marked, "state_bytes") == [2 * 512 * 512 * 4 // parts] * 4
    assert "all_gather" in marked["ranks"][0]["collectives"]
    assert (
        marked["ranks"][0]["received_bytes"] - plain["ranks"][0]["received_bytes"]
        == 512 * 512 * 4 * (parts - 1) // parts
    )


def test_the_norm_is_reported(autopar):
    flags = ["--mesh=dp=2", "--zero=2", "--optimizer=own", "--grad-norm", "--grads"]
    run = autopar.run(program(autopar, ELEMENTWISE), *flags, inputs=inputs())
    assert run.report["steps"][0]["grad_norm"] == pytest.approx(
        np.linalg.norm(run.tensors["w.grad"])
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= @own", "= @other", "must name a private func.func"),
        (", ap.optimizer = @own", "", "--optimizer own needs an ap.optimizer"),
        (", ap.state}", "}", "takes a weight and its gradient"),
        ("ap.state})", "ap.state}, %eps: !S)", "needs an ap.group"),
        ("ap.add %m, %g : (!S, !S)", "ap.dropout %g {p = 0.5} : (!S)", "draw nothing"),
        ("ap.frozen", "ap.frozen, ap.param", "cannot go with"),
    ],
)
def test_a_wrong_function_is_refused_at_its_place(autopar, old, new, message):
    path = autopar.write((MODEL.replace("ROWS", "8") + ELEMENTWISE).replace(old, new))
    said = autopar.refuse("explain", path, "--optimizer=own")
    assert message in said and "program.mlir:" in said


def test_the_command_refuses_torchrun(autopar, monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    for name, value in (variables | {"LOCAL_WORLD_SIZE": "2", "SLURM_STEP_NUM_TASKS": "1"}).items():
        monkeypatch.setenv(name, value)
    assert "under torchrun" in autopar.refuse("run", program(autopar, ELEMENTWISE), "--mesh=dp=2")
