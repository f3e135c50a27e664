"""Trains a model in PyTorch and under autopar, side by side."""

import copy

import autopar
import pytest
import torch
from torch import nn


class Loss(nn.Module):
    """A model from a function of itself and its inputs, and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, **inputs):
        return self.function(self, **inputs)


def regression(*layers):
    layers = layers or (nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    return Loss(lambda m, x, y: nn.functional.mse_loss(m.net(x), y), net=nn.Sequential(*layers))


def regression_batches(count=5):
    return [{"x": torch.randn(4, 6), "y": torch.randn(4, 3)} for _ in range(count)]


def adamw(model):
    """Under a tiny eps, a key's bias would follow the rounding noise of its zero gradient."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def eager_step(model, optimizer, batch):
    optimizer.zero_grad()
    output = model(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_state(got, wanted, tolerance=1e-4):
    assert list(got) == list(wanted)
    for name in wanted:
        torch.testing.assert_close(
            got[name], wanted[name], atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def assert_trains_alike(model, batches, make_optimizer=adamw, make_scheduler=None, **strategy):
    """Leaves the model as it is, and returns the trainer."""
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = make_optimizer(model), make_optimizer(twin)
    schedulers = [make_scheduler(each) for each in (optimizer, twin_optimizer) if make_scheduler]
    trainer = autopar.parallelize(model, batches[0], optimizer=optimizer, **strategy)
    for batch in batches:
        wanted = eager_step(twin, twin_optimizer, batch)
        assert trainer.step(**batch) == pytest.approx(wanted, abs=1e-4)
        for scheduler in schedulers:
            scheduler.step()
    assert_same_state(trainer.state_dict(), twin.state_dict())
    return trainer


def exported_ops(folder, model, example):
    """The lines of the exported program's ops, by their names."""
    autopar.export(model, example, folder / "model.mlir")
    ops = {}
    for line in (folder / "model.mlir").read_text().splitlines():
        if " = ap." in line:
            ops.setdefault(line.split()[2].removeprefix("ap."), []).append(line)
    return ops
