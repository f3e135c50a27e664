"""Assertions, writes to the batch, and what forward reads from the system."""

import copy
import os

import autopar
import pytest
import torch
from eager import Loss, adamw, eager_step
from torch import nn


def pair(function):
    model = Loss(function, a=nn.Linear(3, 2))
    twin = copy.deepcopy(model)
    trainer = autopar.parallelize(model, {"x": torch.rand(4, 3)}, optimizer=adamw(model))
    optimizer = adamw(twin)
    return trainer, lambda x: eager_step(twin, optimizer, {"x": x})


def test_a_write_to_the_batch_reaches_the_caller():
    trainer, eager = pair(lambda m, x: m.a(x.mul_(2)).square().mean())
    ours = torch.rand(4, 3)
    theirs = ours.clone()
    for _ in range(3):
        assert trainer.step(x=ours) == pytest.approx(eager(theirs), rel=1e-5)
        assert torch.equal(ours, theirs)


def test_a_batch_that_could_not_be_written_is_not_used_again():
    trainer, eager = pair(lambda m, x: m.a(x.add_(m.a.weight[0].detach())).square().mean())
    x = torch.rand(4, 3)
    assert trainer.step(x=x) == pytest.approx(eager(x.clone()), rel=1e-5)
    with pytest.raises(autopar.Error, match="writes to 'x'"):
        trainer.step(x=x)
    assert trainer.step(x=x.clone()) == pytest.approx(eager(x.clone()), rel=1e-5)


def test_an_assertion_refuses_its_batch_and_training_goes_on():
    def asserts(m, x):
        torch._assert_async((x >= 0).all(), "x is negative")
        return m.a(x).square().mean()

    trainer, eager = pair(asserts)
    x = torch.rand(4, 3)
    with pytest.raises(autopar.Error, match="assertion.* fails: x is negative"):
        trainer.step(x=-x)
    assert trainer.step(x=x) == pytest.approx(eager(x), rel=1e-5)


def test_a_variable_of_the_environment_is_followed(monkeypatch):
    trainer, eager = pair(lambda m, x: m.a(x).square().mean() * float(os.getenv("SCALE", "1")))
    x = torch.rand(4, 3)
    for scale in ("1", "3"):
        monkeypatch.setenv("SCALE", scale)
        assert trainer.step(x=x) == pytest.approx(eager(x), rel=1e-5)


def test_random_bytes_are_refused():
    with pytest.raises(autopar.Error, match=r"os\.urandom"):
        pair(lambda m, x: m.a(x).mean() * os.urandom(1)[0])
