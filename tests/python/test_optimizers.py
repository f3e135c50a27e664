"""PyTorch's optimizers, groups and schedulers are followed step by step."""

import copy
from functools import partial

import autopar
import pytest
import torch
from eager import (
    Loss,
    Twins,
    adamw,
    assert_same_state,
    assert_trains_alike,
    eager_step,
    regression,
    regression_batches,
)
from torch import nn, optim
from torch.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def grouped(kind, first, second, model):
    return kind(
        [
            {"params": model.net[0].parameters(), **first},
            {"params": model.net[2].parameters(), **second},
        ],
        lr=0.05,
    )


GROUPS = {
    "adamw": partial(
        grouped,
        optim.AdamW,
        {"weight_decay": 0.5, "betas": (0.6, 0.8)},
        {"weight_decay": 0, "lr": 0.01, "eps": 0.1},
    ),
    "adam": partial(grouped, optim.Adam, {"weight_decay": 0.5}, {"betas": (0.0, 0.9)}),
    "sgd": partial(grouped, optim.SGD, {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.3}),
}
SCHEDULERS = {
    "by group": partial(lr_scheduler.LambdaLR, lr_lambda=[lambda t: t / 3, lambda t: 0.5**t]),
    "with momentum": partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.3], total_steps=8),
}


@pytest.mark.parametrize("kind", GROUPS)
def test_each_group_has_its_own_settings(kind):
    assert_trains_alike(regression(), regression_batches(), GROUPS[kind], mesh={"dp": 2}, zero=1)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_a_scheduler_changes_them_on_every_stage(kind, name):
    assert_trains_alike(
        regression(),
        regression_batches(),
        GROUPS[kind],
        SCHEDULERS[name],
        mesh={"pp": 2},
        pipeline_axis="pp",
    )


def test_frozen_unlisted_and_unused_parameters_stay():
    model = regression()
    model.unused = nn.Parameter(torch.ones(3))
    model.net[0].weight.requires_grad_(False)
    trainer = assert_trains_alike(
        model,
        regression_batches(),
        lambda m: optim.AdamW([m.unused, *m.net[0].parameters(), m.net[2].weight], lr=0.1),
        mesh={"tp": 2},
        shard={"net.0.weight": ("tp", None)},
    )
    assert trainer.gradients().keys() == {"net.0.bias", "net.2.weight"}


def test_weights_that_share_memory_are_tied():
    model = Loss(lambda m, x: m.b(m.a(x)).square().mean(), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    twin, batch = copy.deepcopy(model), {"x": torch.randn(3, 4)}
    model.load_state_dict(model.state_dict(), assign=True)
    assert model.a.weight is not model.b.weight
    trainer = autopar.parallelize(model, batch, optimizer=adamw(model))
    trainer.step(**batch)
    eager_step(twin, adamw(twin), batch)
    assert_same_state(trainer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_training_goes_on_from_pytorch_and_through_a_checkpoint(kind, tmp_path):
    model, batches = regression(), regression_batches(7)
    fresh, optimizer = copy.deepcopy(model), GROUPS[kind](model)
    for batch in batches[:3]:
        eager_step(model, optimizer, batch)
    first = autopar.parallelize(model, batches[0], optimizer=optimizer, mesh={"dp": 2}, zero=3)
    model, optimizer = copy.deepcopy((model, optimizer))
    losses = [first.step(**batch) for batch in batches[3:5]]
    first.save(tmp_path / "state")
    second = autopar.parallelize(fresh, batches[0], optimizer=GROUPS[kind](fresh))
    second.load(tmp_path / "state")
    losses += [second.step(**batch) for batch in batches[5:]]
    assert losses == pytest.approx([eager_step(model, optimizer, x) for x in batches[3:]], abs=1e-5)
    assert_same_state(second.state_dict(), model.state_dict())


def test_flags_describe_an_optimizer_too_and_clipping_applies():
    model, (batch,) = regression(), regression_batches(1)
    trainer = autopar.parallelize(model, batch, optimizer="sgd", lr=0.5, clip_norm=0.1)
    model = copy.deepcopy(model)
    trainer.step(**batch)
    model(**batch).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
    optim.SGD(model.parameters(), lr=0.5).step()
    assert_same_state(trainer.state_dict(), model.state_dict(), tolerance=1e-6)


def test_a_step_that_bf16_skips_does_not_count():
    model, (batch,) = regression(), regression_batches(1)
    plain, disturbed = (
        autopar.parallelize(each, batch, optimizer=adamw(each), amp="bf16")
        for each in (copy.deepcopy(model), copy.deepcopy(model))
    )
    with pytest.warns(RuntimeWarning, match="step 1 changed nothing.*its loss is inf"):
        disturbed.step(**batch | {"y": batch["y"] / 0})
    losses = [plain.step(**batch) for _ in range(3)]
    assert [disturbed.step(**batch) for _ in range(3)] == losses
    assert losses[0] == pytest.approx(model(**batch).item(), rel=2e-2) and losses[2] < losses[0]


def test_momentum_may_start_late_and_pause():
    twins = Twins(make_optimizer=lambda m: optim.SGD(m.parameters(), lr=0.1)).step()
    for momentum in (0.9, 0, 0.5):
        twins.change(lambda m, o, x=momentum: o.param_groups[0].update(momentum=x)).step(2)
        twins.assert_alike()


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_each_group_says_whether_its_decay_is_decoupled(kind):
    groups = ({"weight_decay": 0.5, "decoupled_weight_decay": x} for x in (True, False))
    Twins(make_optimizer=partial(grouped, kind, *groups)).step(3).assert_alike()


def test_a_skipped_step_is_not_in_the_optimizers_count():
    twins, (batch,) = Twins(amp="bf16"), regression_batches(1)
    for counts in ([], [1] * 4):
        with pytest.warns(RuntimeWarning, match="changed nothing"):
            twins.trainer.step(**batch | {"x": batch["x"] * torch.nan})
        assert [state["step"] for state in twins.optimizer.state.values()] == counts
        twins.trainer.step(**batch)
