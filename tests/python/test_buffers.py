"""The buffers that a model writes live on the ranks, and in checkpoints."""

import json
from pathlib import Path

import autopar
import pytest
import torch
from eager import Loss, adamw, assert_same_state, assert_trains_alike, eager_step, regression
from safetensors.torch import load_file
from test_modules import run_command
from torch import nn

STORED = Path(__file__).parent / "data/checkpoint-1-batch-norm"


class Normed(nn.Module):
    """The model of the stored checkpoint, whose notes then have every kind of element."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0).reshape(3, 2).cos())
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("peak", torch.tensor([-torch.inf, torch.inf, torch.nan, -9.0]))
        self.register_buffer("is_odd", torch.tensor(False))
        self.register_buffer("last_NaN", torch.zeros(2, dtype=torch.bfloat16))

    def forward(self, x):
        y = self.norm(x @ self.weight)
        self.peak.add_(y.detach().max())
        self.is_odd.logical_not_()
        self.last_NaN.copy_(x[0, :2])
        return (y - x[:, 1:]).square().mean()


def batch(step):
    return {"x": (torch.arange(12.0).reshape(4, 3) * (step + 1)).sin()}


def trained(*steps):
    model = Normed()
    optimizer = adamw(model)
    for step in steps:
        eager_step(model, optimizer, batch(step))
    return model.state_dict()


def assert_state(got, wanted):
    torch.testing.assert_close(dict(got), dict(wanted), atol=1e-5, rtol=0, equal_nan=True)


def trainer_of(model, **strategy):
    return autopar.parallelize(model, batch(0), optimizer=adamw(model), **strategy)


def test_the_buffers_in_the_notes_of_version_1_load_and_move_into_the_shards(tmp_path):
    """Release 0.1.0 saved it after three steps on dp=2 with zero=1."""
    trainer = trainer_of(Normed(), mesh={"dp": 2}, shard={"peak": ("dp",), "weight": (None, "dp")})
    trainer.load(STORED)
    assert_state(trainer.state_dict(), trained(0, 1, 2))
    trainer.step(**batch(3))
    trainer.save(tmp_path)
    index = json.loads((tmp_path / "autopar-index.json").read_text())
    assert "buffers" not in index["notes"]["python.state"]
    assert sum(tensor["role"] == "buffer" for tensor in index["tensors"]) == 6
    trainer = trainer_of(Normed())
    trainer.load(tmp_path)
    trainer.step(**batch(4))
    assert_state(trainer.state_dict(), trained(0, 1, 2, 3, 4))


def test_they_load_into_a_model_in_eval_mode_too():
    trainer = trainer_of(Normed().eval())
    trainer.load(STORED)
    assert_state(trainer.state_dict(), trained(0, 1, 2))


@pytest.mark.parametrize(
    ("peak", "cause"),
    [
        (torch.zeros(3), "'peak' has 4 elements in the checkpoint, but is 3xf32"),
        (torch.zeros(4, dtype=torch.bool), "'peak' is 4xi1 in the program, but has other elements"),
    ],
)
def test_another_buffer_than_that_of_the_notes_is_refused_and_nothing_changes(peak, cause):
    class Other(Normed):
        def forward(self, x):
            self.peak.fill_(1)
            return self.norm(x @ self.weight).sin().mean()

    model = Other()
    model.peak = peak
    trainer = trainer_of(model)
    with pytest.raises(autopar.Error, match=cause):
        trainer.load(STORED)
    assert_same_state(trainer.state_dict(), model.state_dict(), tolerance=0)


def test_the_command_carries_the_buffers_of_an_export_from_step_to_step(tmp_path):
    program, weights, output = (tmp_path / name for name in ("model.mlir", "in", "out"))
    autopar.export(Normed(), batch(3), program, weights=weights)
    run = ["autopar", "run", program, "--optimizer=adamw", "--lr=0.01", "--eps=1e-4"]
    run += ["--input", weights, "--output", output]
    for flags, wanted in [
        (["--steps=2"], trained(3, 3)),
        (["--resume", STORED, "--checkpoint", tmp_path / "c"], trained(0, 1, 2, 3)),
        (["--resume", tmp_path / "c"], trained(0, 1, 2, 3, 3)),
    ]:
        run_command(*run, *flags)
        got = load_file(output)
        assert_state({name: got[name] for name in wanted}, wanted)
        assert got["norm.running_var.next"].equal(got["norm.running_var"])


def normed_regression():
    layers = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8)]
    return regression(*layers, nn.Tanh(), nn.Linear(8, 3))


def regression_batch():
    return {"x": torch.randn(8, 6), "y": torch.randn(8, 3)}


@pytest.mark.parametrize(
    "strategy",
    [
        {"mesh": {"dp": 2}, "shard": {"[xy]": ("dp", None)}, "zero": 3, "recompute": "net.*"},
        {
            "mesh": {"pp": 2, "tp": 2},
            "shard": {"net.0.weight": ("tp", None)},
            "pipeline_axis": "pp",
        },
    ],
)
def test_batch_norm_trains_as_in_pytorch(strategy):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    assert_trains_alike(
        normed_regression(), [regression_batch() for _ in range(3)], sgd, **strategy
    )


def test_without_an_optimizer_the_buffers_change_too():
    model = Normed()
    trainer = autopar.parallelize(Normed(), batch(0))
    for step in range(2):
        assert trainer.step(**batch(step)) == pytest.approx(model(**batch(step)).item())
    assert_state(trainer.state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_a_copy_into_a_buffer_converts_and_broadcasts(dtype):
    def loss(model, x):
        y = model.net(x) + model.kept
        model.kept.copy_(3 * x[0, 0])
        return y.square().mean()

    model = Loss(loss, net=nn.Linear(6, 3))
    model.register_buffer("kept", torch.zeros(3, dtype=dtype))
    assert_trains_alike(model, [{"x": torch.randn(4, 6)} for _ in range(3)])


def test_a_skipped_step_leaves_batch_norms_statistics():
    model, good = normed_regression(), regression_batch()
    trainer = autopar.parallelize(model, good, optimizer=adamw(model), amp="bf16")
    trainer.step(**good)
    before = trainer.state_dict()
    assert before["net.1.num_batches_tracked"] == 1
    with pytest.warns(RuntimeWarning, match="step 2 changed nothing"):
        trainer.step(**good | {"x": good["x"] * torch.nan})
    assert_same_state(trainer.state_dict(), before, tolerance=0)
