"""The example Llama trains as on one rank under every split, at the textbook's traffic."""

import numpy as np
import pytest
from harness import ROOT, Autopar, assert_close, assert_same_bits, each_rank
from llama import ADAMW, CONTEXT, DP, TP, Llama, shards

MODEL = Llama()
TRAINING = [*ADAMW, "--steps=3", "--grads"]
SPLITS = {
    "dp": ["--mesh=dp=2", *DP],
    "tp": ["--mesh=tp=2", *TP],
    "dp x tp": ["--mesh=dp=2,tp=2", *DP, *TP],
    "uneven, with empty blocks": ["--mesh=dp=5,tp=3", *DP, *TP],
    "fewer key heads than ranks": ["--mesh=tp=4", *TP],
    "context": ["--mesh=cp=5", *CONTEXT],
    "dp x context x tp": ["--mesh=dp=2,cp=2,tp=2", *shards("input_ids=dp,cp", "labels=dp,cp"), *TP],
    "ZeRO-3 in unequal micro-batches": [
        *("--mesh=dp=3", *DP, "--zero=3", "--zero-axis=dp", "--micro-batches=2"),
    ],
    "everything": [
        *(
            "--mesh=pp=2,dp=2,tp=2",
            *DP,
            *TP,
            "--zero=2",
            "--zero-axis=dp",
            "--sequence-parallel=tp",
        ),
        *("--pipeline-axis=pp", "--chunks=2", "--schedule=zb", "--micro-batches=4"),
        "--recompute=model.layers.*",
    ],
}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    autopar = Autopar(tmp_path_factory.mktemp("one_rank"))
    return autopar.run(MODEL.write(autopar), *TRAINING, inputs=MODEL.inputs())


def ring_bytes(size: int, ranks: int) -> int:
    return 2 * (ranks - 1) * size // ranks


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_trains_like_one_rank(autopar, one_rank, split):
    run = autopar.run(MODEL.write(autopar), *SPLITS[split], *TRAINING, inputs=MODEL.inputs())
    assert_close(run.tensors, one_rank.tensors)
    np.testing.assert_allclose(run.losses, one_rank.losses, rtol=1e-5)


def test_bf16_trains_nearly_like_f32(autopar, one_rank):
    flags = [*SPLITS["dp x tp"], "--amp=bf16", *TRAINING]
    run = autopar.run(MODEL.write(autopar), *flags, inputs=MODEL.inputs())
    np.testing.assert_allclose(run.losses, one_rank.losses, rtol=1e-2)
    assert run.losses != one_rank.losses


def test_seeded_values_train(autopar):
    run = autopar.run(MODEL.write(autopar), *SPLITS["dp x tp"], *ADAMW, "--steps=10", "--check")
    assert run.losses[0] == pytest.approx(np.log(MODEL.vocab), rel=0.2)
    assert run.losses[-1] < run.losses[0] / 2


def test_the_example_mlp_trains(autopar):
    run = autopar.run(ROOT / "examples/mlp.mlir", *ADAMW, "--steps=20", "--check")
    assert run.losses[-1] < run.losses[0]


@pytest.mark.parametrize("ranks", [2, 4])
def test_dp_reduces_each_gradient_once(autopar, ranks):
    report = autopar.explain(MODEL.write(autopar), f"--mesh=dp={ranks}", *DP, "--optimizer=adamw")
    count_of_labels = 8
    textbook = ring_bytes(MODEL.weight_bytes + count_of_labels, ranks)
    assert each_rank(report, "received_bytes") == [textbook] * ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_tp_reduces_the_stream_four_times_a_layer(autopar, ranks):
    model = Llama(kv_heads=4)
    report = autopar.explain(model.write(autopar), f"--mesh=tp={ranks}", *TP, "--optimizer=adamw")
    embedding_and_head = 2
    statistics_of_logits = 3 * 4 * model.batch * model.seq
    streams = (4 * model.layers + embedding_and_head) * model.stream_bytes
    textbook = ring_bytes(streams + statistics_of_logits, ranks)
    assert each_rank(report, "received_bytes") == [textbook] * ranks


@pytest.mark.parametrize("split", ["dp", "tp", "dp x tp", "context"])
def test_no_rank_repeats_a_product(autopar, one_rank, split):
    report = autopar.explain(MODEL.write(autopar), *SPLITS[split], *TRAINING)
    assert [sum(each_rank(report, "matmul_flops"))] == each_rank(one_rank.report, "matmul_flops")


def test_two_runs_and_a_plan_give_the_same_bits(autopar, one_rank):
    autopar.compiler = "cc"
    program, strategy = MODEL.write(autopar), [*SPLITS["dp x tp"], *ADAMW]
    first, second = (
        autopar.run(program, *strategy, "--steps=3", "--grads", inputs=MODEL.inputs())
        for _ in range(2)
    )
    assert_close(first.tensors, one_rank.tensors)
    assert_same_bits(second.tensors, first.tensors)

    plan, again = autopar.folder / "llama.plan", autopar.folder / "again.plan"
    for path in (plan, again):
        autopar.succeed("compile", program, *strategy, "-o", path)
    assert plan.read_bytes() == again.read_bytes()
    program.unlink()
    from_plan = autopar.run(plan, "--steps=3", "--grads", inputs=MODEL.inputs())
    assert_same_bits(from_plan.tensors, first.tensors)
    assert from_plan.report["ranks"] == first.report["ranks"]
