"""A checkpoint has all that a run needs to go on, and replaces no other run's."""

import copy
from pathlib import Path

import autopar
import pytest
import torch
from eager import Twins, adamw, eager_step, regression, regression_batches
from torch import nn, optim
from torch.optim import lr_scheduler


def resumed(first, fresh, folder, **strategy):
    """New objects for the trainer's side, beside the old run's plain loop."""
    second = Twins(fresh, **strategy)
    second.trainer.load(folder)
    second.twin, second.twin_optimizer = first.twin, first.twin_optimizer
    return second


def test_the_settings_and_the_scheduler_go_on(tmp_path):
    def schedule(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, total_iters=2),
            lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    first, second = Twins(zero=3), Twins(mesh={"dp": 4})
    plain, saved, loaded = map(schedule, (first.twin_optimizer, first.optimizer, second.optimizer))
    first.change(lambda m, o: o.param_groups[0].update(betas=(0.5, 0.6), weight_decay=0.3))
    for _ in range(3):
        first.step(), plain.step(), saved.step()
    first.trainer.save(tmp_path, scheduler=saved)
    for scheduler, cause in [
        (None, "give yours as scheduler="),
        (lr_scheduler.StepLR(optim.SGD(regression().parameters()), 1), "not a StepLR"),
    ]:
        with pytest.raises(autopar.Error, match=cause):
            second.trainer.load(tmp_path, scheduler=scheduler)
        second.assert_alike()
    second.trainer.load(tmp_path, scheduler=loaded)
    assert second.trainer.steps == 3 and loaded.state_dict() == saved.state_dict()
    assert (
        second.optimizer.state_dict()["param_groups"]
        == first.optimizer.state_dict()["param_groups"]
    )
    second.twin, second.twin_optimizer = first.twin, first.twin_optimizer
    for _ in range(4):
        second.step(), plain.step(), loaded.step()
    second.assert_alike()


def test_momentum_comes_with_the_checkpoint(tmp_path):
    first = Twins(make_optimizer=lambda m: optim.SGD(m.parameters(), 0.1, 0.9)).step(2)
    first.trainer.save(tmp_path)
    second = resumed(first, None, tmp_path, make_optimizer=lambda m: optim.SGD(m.parameters()))
    second.step(2).assert_alike()


def test_a_save_replaces_only_this_runs_checkpoint(tmp_path):
    first, second = Twins().step(), Twins()
    first.trainer.save(tmp_path)
    first.change(lambda m, o: m.net[0].requires_grad_(False)).step().trainer.save(tmp_path)
    files = {x.name: x.read_bytes() for x in tmp_path.iterdir()}
    with pytest.raises(autopar.Error, match="overwrite"):
        second.trainer.save(tmp_path)
    with pytest.raises(autopar.Error, match="belongs to the checkpoint"):
        autopar.export(second.model, regression_batches(1)[0], tmp_path / "autopar-index.json")
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == files
    second.trainer.save(tmp_path, overwrite=True)
    assert not list(tmp_path.glob("autopar-idle-*"))
    with pytest.raises(autopar.Error, match="overwrite"):
        first.trainer.save(tmp_path)


def test_other_frozen_weights_are_refused_and_nothing_changes(tmp_path):
    model = regression(nn.Linear(6, 3).requires_grad_(False), nn.BatchNorm1d(3).eval())
    fresh, first = copy.deepcopy(model), Twins(model).step(2)
    first.trainer.save(tmp_path)
    second = Twins(fresh)
    for name in ("net.0.weight", "net.1.running_mean"):
        second.change(lambda m, o, x=name: m.state_dict()[x].add_(1))
        with pytest.raises(autopar.Error, match=f"other values of '{name}'"):
            second.trainer.load(tmp_path)
        second.assert_alike()
        second.change(lambda m, o, x=name: m.state_dict()[x].copy_(model.state_dict()[x]))
    second.trainer.load(tmp_path)
    second.twin, second.twin_optimizer = first.twin, first.twin_optimizer
    second.step().assert_alike()


@pytest.mark.parametrize(
    "strategy", [{"zero": 3, "micro_batches": 2}, {"mesh": {"pp": 2}, "pipeline_axis": "pp"}]
)
def test_what_was_trained_and_then_frozen_is_saved_with_its_moments(strategy, tmp_path):
    first = Twins(**strategy).step(2).change(lambda m, o: m.net[0].requires_grad_(False)).step()
    first.trainer.save(tmp_path)
    fresh = regression()
    fresh.net[0].requires_grad_(False)
    second = resumed(first, fresh, tmp_path).step()
    second.change(lambda m, o: m.requires_grad_(True)).step(2).assert_alike()
    next(tmp_path.glob("autopar-idle-*")).write_bytes(b"")
    with pytest.raises(autopar.Error, match="autopar-idle.*damaged"):
        second.trainer.load(tmp_path)


def test_batch_norms_statistics_are_saved_and_loaded_in_eval_mode(tmp_path):
    def normed():
        return regression(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))

    first = Twins(normed()).step(2).change(lambda m, o: m.eval()).step()
    first.trainer.save(tmp_path)
    resumed(first, normed().eval(), tmp_path).step().assert_alike()


def test_a_save_has_the_edits_since_the_last_step_and_a_load_undoes_later_ones(tmp_path):
    twins = Twins().step(2).change(lambda m, o: m.net[0].bias.data.zero_())
    twins.trainer.save(tmp_path)
    twins.trainer.step(**regression_batches(1)[0])
    nn.init.ones_(twins.model.net[0].weight)
    twins.optimizer.state.clear()
    twins.trainer.load(tmp_path)
    twins.assert_alike()
    twins.step(2).assert_alike()


def test_a_named_optimizers_keyword_cannot_be_forgotten(tmp_path):
    model, (batch,) = regression(), regression_batches(1)
    autopar.parallelize(model, batch, optimizer="sgd", lr=0.5).save(tmp_path)
    with pytest.raises(autopar.Error, match="its run had lr=0.5"):
        autopar.parallelize(model, batch, optimizer="sgd").load(tmp_path)


def stored_run(steps):
    """The first layer joins a step late, so it has a count of its own."""
    model = regression(nn.Linear(2, 2), nn.Linear(2, 1))
    with torch.no_grad():
        for i, x in enumerate(model.parameters()):
            x.copy_(torch.arange(float(i), i + x.numel()).cos().reshape(x.shape))
    optimizer, x = adamw(model), torch.arange(8.0).sin().reshape(4, 2)
    batch = {"x": x, "y": x[:, :1]}
    for step in range(steps):
        model.net[0].requires_grad_(step > 0)
        eager_step(model, optimizer, batch)
    return model, optimizer, batch


@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_notes_resume(version):
    """A trainer on dp=2 with zero=1 saved them after three steps."""
    model, optimizer, batch = stored_run(0)
    trainer = autopar.parallelize(model, batch, optimizer=optimizer)
    trainer.load(Path(__file__).parent / f"data/notes-{version}")
    trainer.step(**batch)
    wanted = stored_run(4)
    torch.testing.assert_close(model.state_dict(), wanted[0].state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], wanted[1].state_dict()["state"])
