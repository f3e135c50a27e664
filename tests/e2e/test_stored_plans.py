"""Plans that earlier builds compiled still train. The files are never written again.

Each is `model()` as model.mlir, compiled with TRAINING's flags, SPLIT, and its own in PLANS.
Those of version 1 come from the last compiler that wrote that version.
"""

from pathlib import Path

import numpy as np
import pytest
from graph import Graph
from harness import EXTRA_FLAGS, assert_close, assert_same_bits, each_rank
from reference import Training, evaluate

DATA = Path(__file__).parent / "data"
TRAINING = Training("adamw", lr=0.1, eps=0.1, clip_norm=0.5)
SPLIT = ["--mesh=pp=2,dp=2", "--shard=a0=dp", "--shard=a1=dp", "--pipeline-axis=pp"]
PLANS = {
    "version-1": ["--micro-batches=3"],
    "version-1-cuda": ["--micro-batches=2", "--zero=3", "--target=cuda"],
    "version-2": ["--micro-batches=4", "--schedule=vpp", "--chunks=2"],
    "version-3": ["--micro-batches=2", "--zero=1"],
    "version-4": ["--micro-batches=4", "--schedule=zbv", "--recompute-cheap"],
}
TARGET = "cuda" if "cuda" in EXTRA_FLAGS else "cpu"
RUNNABLE = [
    name for name, flags in PLANS.items() if ("--target=cuda" in flags) == (TARGET == "cuda")
]
SEED = 7


def model() -> Graph:
    """A table that both stages use, and dropout."""
    graph, random = Graph(seed=SEED), np.random.default_rng(0)
    ids, labels = (graph.argument(random.integers(5, size=16), "ap.batch") for _ in range(2))
    table = graph.argument(random.standard_normal((5, 4)), "ap.param")
    weights = [graph.argument(random.standard_normal((4, 4)) / 2, "ap.param") for _ in range(3)]
    x = graph.op("dropout", graph.op("embedding", table, ids), p=0.25)
    for weight in weights:
        x = graph.op("tanh", graph.op("matmul", x, weight))
    logits = graph.op("matmul", x, table, transpose_b=True)
    graph.results = [graph.op("cross_entropy", logits, labels)]
    return graph


def train(autopar, name, steps, *flags):
    flags += (f"--steps={steps}", f"--seed={SEED}", "--grads")
    return autopar.run(DATA / f"{name}.plan", *flags, inputs=model().inputs)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_stored_plan_trains_and_resumes(autopar, name):
    whole = train(autopar, name, 3)
    assert_close(whole.tensors, evaluate(model(), TRAINING, steps=3))
    train(autopar, name, 2, "--checkpoint=state")
    assert_same_bits(train(autopar, name, 1, "--resume=state").tensors, whole.tensors)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_new_plan_takes_over_from_a_stored_one(autopar, name):
    train(autopar, name, 2, "--checkpoint=state")
    flags = [*TRAINING.flags, f"--seed={SEED}", "--grads", "--resume=state"]
    run = autopar.run(autopar.write(str(model())), *flags, inputs=model().inputs)
    assert_close(run.tensors, evaluate(model(), TRAINING, steps=3))


@pytest.mark.skipif(TARGET != "cpu", reason="the plan is for the CPU")
def test_migration_keeps_the_figures_that_the_release_reported(autopar):
    report = autopar.explain(DATA / "version-1.plan")
    assert each_rank(report, "peak_bytes") == [5376, 5376, 4864, 4864]
    assert each_rank(report, "received_bytes") == [420, 420, 364, 364]
    assert each_rank(report, "matmul_flops") == [1536, 1536, 1728, 1728]


def test_the_files_have_their_versions():
    for name in PLANS:
        version = int.from_bytes((DATA / f"{name}.plan").read_bytes()[8:16], "little")
        assert name.startswith(f"version-{version}")
