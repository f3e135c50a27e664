"""A step does what the plain loop would do with the live model and optimizer, or raises."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import autopar
import numpy as np
import pytest
import torch
from eager import Loss, Twins, adamw, assert_same_state, eager_step, regression, regression_batches
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

SCALE = 1.0


@pytest.fixture
def traces(monkeypatch):
    counted = mock.Mock(wraps=autopar.compiling.trace_model)
    monkeypatch.setattr(autopar.compiling, "trace_model", counted)
    return counted


def reloaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def normed():
    return regression(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))


class Plain(nn.Linear):
    def forward(self, x, y):
        return F.mse_loss(super().forward(x), y)


def test_every_way_to_read_gives_the_trained_values():
    twins, (batch,) = Twins(Plain(6, 3), zero=3), regression_batches(1)
    for read in [
        lambda m, o: m(**batch),
        lambda m, o: m.weight[0] * 1,
        lambda m, o: m.weight.data,
        lambda m, o: m.bias.tolist(),
        lambda m, o: torch.cat([x.flatten() for x in m.parameters()]),
        lambda m, o: m.state_dict(),
        lambda m, o: copy.deepcopy(m).weight,
        lambda m, o: pickle.loads(pickle.dumps(m)).weight,
        lambda m, o: reloaded(m).weight,
        lambda m, o: reloaded(o.state_dict())["state"],
        lambda m, o: copy.deepcopy(o).state_dict()["state"],
        lambda m, o: o.state[m.bias]["exp_avg"].norm(),
    ]:
        twins.step()
        got, wanted = read(twins.model, twins.optimizer), read(twins.twin, twins.twin_optimizer)
        assert type(got) is type(wanted)
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
        del got


@pytest.mark.parametrize("closes", [True, False])
def test_the_trained_values_outlive_the_trainer(closes):
    twins = Twins(normed(), zero=3).step(2)
    if closes:
        twins.trainer.close()
        assert {type(x) for x in twins.model.parameters()} == {nn.Parameter}
        assert_same_state(twins.trainer.state_dict(), twins.twin.state_dict())
    del twins.trainer
    twins.assert_alike()
    (batch,) = regression_batches(1)
    twins.change(lambda m, o: eager_step(m, o, batch)).assert_alike()


def test_a_loop_that_reads_no_values_copies_none_and_traces_once(monkeypatch, traces):
    twins = Twins(normed()).step()
    twins.model.history = []
    fetch, feed = mock.Mock(), mock.Mock()
    monkeypatch.setattr(autopar.native.Session, "fetch", fetch)
    monkeypatch.setattr(autopar.mirror.Slot, "feed", feed)
    for step in range(3):
        twins.optimizer.zero_grad()
        twins.model.eval().train().requires_grad_(True)
        twins.model.global_step = step
        twins.model.history.append(sum(x.numel() for x in twins.model.parameters()))
        twins.step()
    assert (fetch.call_count, feed.call_count, traces.call_count) == (0, 0, 1)


def halve_weights(model, optimizer):
    model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()})


def replace_data(model, optimizer):
    model.net[0].bias.data = torch.ones(8)


def rewind_counts(model, optimizer):
    optimizer.state[model.net[0].bias]["step"].zero_()


def reload_optimizer(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg"] += 1
    state["param_groups"][0]["lr"] = 0.1
    optimizer.load_state_dict(state)


def test_edits_of_weights_and_state_reach_the_next_step(traces):
    model = regression()
    model.net[2].bias.requires_grad_(False)
    twins, (batch,) = Twins(model, zero=3), regression_batches(1)
    for edit in [
        halve_weights,
        replace_data,
        lambda m, o: m.net[0].weight.data.clamp_(-0.1, 0.1),
        lambda m, o: nn.init.ones_(m.net[2].weight),
        lambda m, o: m.net[0].bias.detach().numpy().fill(0.5),
        lambda m, o: o.state[m.net[0].weight]["exp_avg_sq"].mul_(9),
        lambda m, o: eager_step(m, o, batch),
        reload_optimizer,
        lambda m, o: o.state.clear(),
    ]:
        twins.change(edit).step(2)
    assert traces.call_count == 1
    twins.change(lambda m, o: m.net[2].bias.data.add_(1)).change(rewind_counts).step(2)
    twins.assert_alike()


def test_a_tensor_that_shares_a_weights_memory_follows_it_and_changes_it():
    twins = Twins().step()
    ours, theirs = (x.net[0].weight.data[0] for x in (twins.model, twins.twin))
    twins.step(2)
    torch.testing.assert_close(ours, theirs)
    ours.zero_(), theirs.zero_()
    twins.step().assert_alike()


def test_large_aliases_are_named_as_a_cost(monkeypatch):
    monkeypatch.setattr(autopar.running, "ALIASED_BYTES", 1)
    twins = Twins()
    kept = twins.model.state_dict()
    with pytest.warns(RuntimeWarning, match="share the memory of 'net.0.bias' and 3 more"):
        twins.step(10)
    assert_same_state(kept, twins.twin.state_dict())


def test_modes_switch_and_each_is_traced_once(traces):
    twins = Twins(normed()).step()
    for is_training in (False, True, False, True):
        twins.change(lambda m, o, x=is_training: m.train(x)).step(2)
    twins.assert_alike()
    assert traces.call_count == 2 and len(twins.trainer.report()["steps"]) == 9


def test_dropout_stops_in_eval_mode():
    model, (batch,) = regression(nn.Linear(6, 3), nn.Dropout()), regression_batches(1)
    trainer = autopar.parallelize(model, batch)
    noisy, wanted = trainer.step(**batch), model.eval()(**batch).item()
    assert trainer.step(**batch) == pytest.approx(wanted) != noisy


def test_python_values_and_constants_may_be_annealed(monkeypatch):
    shared = {"weight": 1.0}

    def loss(m, x, y):
        scale = SCALE * shared["weight"] * m.config.rates[0] * float(m.array[0]) * m.table * m.tau
        return F.mse_loss(m.net(x), y) * scale

    config, table = types.SimpleNamespace(rates=[1.0]), torch.tensor(1.0)
    model = Loss(loss, net=nn.Linear(6, 3), config=config, array=np.ones(1), table=table)
    model.register_buffer("tau", torch.tensor(1.0))
    twins = Twins(model).step()
    for edit in [
        lambda m, o: monkeypatch.setitem(globals(), "SCALE", 0.5),
        lambda m, o: shared.update(weight=3.0),
        lambda m, o: m.config.rates.insert(0, 0.7),
        lambda m, o: m.array.fill(1.5),
        lambda m, o: m.table.data.mul_(0.9),
        lambda m, o: m.net.register_forward_hook(lambda _, x, y: y + 1),
    ]:
        twins.change(edit).step()
    with pytest.warns(RuntimeWarning, match="8 times, lately because tau changed"):
        twins.change(lambda m, o: m.tau.mul_(0.5)).step()
    with mock.patch.object(autopar.compiling, "trace_model", None):
        twins.change(lambda m, o: m.tau.mul_(0.5)).step()
        twins.change(lambda m, o: setattr(m, "tau", torch.tensor(2.0))).step().assert_alike()


def test_layers_freeze_and_join_and_the_others_keep_their_moments():
    twins = Twins(make_optimizer=lambda m: adamw(m.net[2]), zero=1).step(2)
    twins.change(lambda m, o: m.zero_grad())
    twins.change(lambda m, o: o.add_param_group({"params": m.net[0].parameters(), "lr": 0.1}))
    twins.step(2).change(lambda m, o: m.net[2].requires_grad_(False)).step(2)
    twins.change(lambda m, o: m.requires_grad_(True)).step(2).assert_alike()
    assert twins.trainer.steps == len(twins.trainer.report()["steps"]) == 8


def test_a_named_optimizer_keeps_its_state_when_a_layer_freezes():
    twins, (batch,) = Twins(), regression_batches(1)
    twins.trainer = autopar.parallelize(twins.model, batch, optimizer="adamw", lr=0.01, eps=1e-4)
    twins.step(2).change(lambda m, o: m.net[0].requires_grad_(False)).step(3)
    twins.model.requires_grad_(True)
    with pytest.raises(autopar.Error, match="'net.0.bias' joins the training late"):
        twins.trainer.step(**batch)


def test_a_second_trainer_on_the_model_sees_the_firsts_weights():
    twins, (batch,) = Twins(), regression_batches(1)
    scorer = autopar.parallelize(twins.model, batch)
    for _ in range(2):
        twins.step(2)
        assert scorer.step(**batch) == pytest.approx(twins.twin(**batch).item(), abs=1e-5)
    twins.wrap(zero=3)
    twins.step(2).assert_alike()


def test_what_a_compiled_step_cannot_do_is_refused_and_changes_nothing():
    twins, (batch,) = Twins().step(), regression_batches(1)
    optimizer, weight = twins.optimizer, twins.model.net[0].weight
    for context, cause in [
        (torch.no_grad, "no_grad"),
        (torch.inference_mode, "inference_mode"),
        (lambda: torch.autocast("cpu"), "takes amp='bf16'"),
        (lambda: optimizer.register_step_pre_hook(print), "has a hook"),
        (lambda: optimizer.register_step_post_hook(print), "has a hook"),
        (lambda: register_optimizer_step_post_hook(print), "has a hook"),
        (lambda: mock.patch.object(optimizer, "step"), "has been replaced"),
        (lambda: mock.patch.dict(optimizer.param_groups[0], lr=float("nan")), "not finite"),
        (lambda: weight.register_hook(torch.neg), "'net.0.weight' has a hook"),
    ]:
        with context(), pytest.raises(autopar.Error, match=cause):
            twins.trainer.step(**batch)
        twins.step()
    twins.assert_alike()


def test_after_a_failed_step_the_lost_weights_raise_until_they_are_loaded():
    model = Loss(lambda m, ids: m.table(ids).sum(), table=nn.Embedding(3, 2))
    start, ids = copy.deepcopy(model.state_dict()), torch.tensor([0, 1])
    with autopar.parallelize(model, {"ids": ids}, optimizer=adamw(model)) as trainer:
        trainer.step(ids=ids)
        trainer._step.limits.clear()  # so that the kernel meets the id
        with pytest.raises(autopar.Error, match="outside the range"):
            trainer.step(ids=ids + 2)
    with pytest.raises(autopar.Error, match="trained values of 'table.weight' cannot be had"):
        model.state_dict()
    model.load_state_dict(start)
    assert_same_state(model.state_dict(), start, tolerance=0)


def test_ctrl_c_in_a_step_leaves_the_objects_as_after_it(monkeypatch):
    twins, step = Twins(), autopar.native.Session.step

    def interrupted(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(autopar.native.Session, "step", interrupted)
    with pytest.raises(KeyboardInterrupt), twins.trainer:
        twins.step()
    twins.assert_alike()


def test_compiled_and_scripted_uses_of_the_model_follow_it():
    twins, x = Twins(), torch.randn(2, 6)
    for wrap in (lambda net: torch.compile(net, backend="eager"), torch.jit.script):
        wrapped = wrap(twins.model.net)
        twins.step()
        with torch.no_grad():
            torch.testing.assert_close(wrapped(x), twins.twin.net(x))


def test_dropping_the_model_and_the_trainer_ends_the_session():
    twins = Twins().step()
    session = twins.trainer._ranks.session.close
    del twins
    gc.collect()
    assert not session.alive


def test_threads_take_turns():
    twins, (batch,) = Twins(), regression_batches(1)
    calls = [lambda: twins.trainer.step(**batch), twins.trainer.state_dict] * 20
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(), calls))
    for _ in range(20):
        eager_step(twins.twin, twins.twin_optimizer, batch)
    twins.assert_alike()


def test_a_forked_child_gets_errors_or_the_gathered_values():
    def in_child(work):
        if (child := os.fork()) == 0:
            try:
                work()
                os._exit(0)
            except autopar.Error as error:
                os._exit(1 if "forked" in str(error) else 2)
            finally:
                os._exit(2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    twins = Twins().step()
    assert [in_child(x) for x in (twins.step, twins.assert_alike, twins.trainer.close)] == [1, 1, 0]
    twins.trainer.gather()
    assert in_child(twins.assert_alike) == 0
    twins.step().assert_alike()


def assigned(weight):
    x = torch.zeros(())
    x.data = weight
    return x


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_constructor_reads_the_trained_weight():
    twins = Twins()
    reads = (
        nn.Parameter,
        lambda x: x.as_subclass(torch.Tensor),
        torch.tensor,
        torch.Tensor,
        torch.zeros(()).new_tensor,
        lambda x: torch.asarray(x, copy=True),
        lambda x: torch.as_tensor(x, dtype=torch.float64),
        assigned,
    )
    pairs = (twins.model, twins.optimizer), (twins.twin, twins.twin_optimizer)
    for read in reads:
        twins.step()
        got, right = ([m.net[0].weight, o.state[m.net[0].bias]["exp_avg"]] for m, o in pairs)
        torch.testing.assert_close([*map(read, got)], [*map(read, right)])
    twins.step()
    weight = twins.model.net[0].weight
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    assert weight.is_leaf and weight.grad_fn is None
    torch.as_tensor(weight, dtype=torch.float64).sum().backward()
    assert weight.grad.equal(torch.ones_like(weight))
    twins.step().assert_alike()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("is_traced", [True, False])
def test_torchscript_takes_and_saves_the_trained_weights(is_traced):
    twins, x, file = Twins().step(), torch.randn(2, 6), io.BytesIO()
    net = twins.model.net
    module = torch.jit.trace(net, x, check_trace=False) if is_traced else torch.jit.script(net)
    torch.jit.save(module, file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(x), twins.twin.net(x))
    twins.step(2)
    torch.testing.assert_close(module(x), twins.twin.net(x))
    twins.assert_alike()


def test_a_step_may_follow_a_call_of_the_model_under_one_autocast():
    twins, (batch,) = Twins(amp="bf16"), regression_batches(1)
    with torch.autocast("cpu"):
        with torch.no_grad():
            wanted = twins.model(**batch).item()
        assert twins.trainer.step(**batch) == pytest.approx(wanted, rel=0.02)
    assert not torch.tensor(twins.model.net[0].weight).equal(twins.twin.net[0].weight)


def test_an_argument_or_a_rate_that_the_model_reads_is_followed():
    def loss(m, x, settings):
        return (m.a(x) * settings.scale).square().mean() * optimizer.param_groups[0]["eps"]

    model, settings = Loss(loss, a=nn.Linear(2, 2)), types.SimpleNamespace(scale=1.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, eps=1)
    batch = {"x": torch.randn(4, 2), "settings": settings}
    trainer = autopar.parallelize(model, batch, optimizer=optimizer)
    first = trainer.step(**batch)
    settings.scale = 2.0
    assert trainer.step(**batch) == pytest.approx(4 * first)
    optimizer.param_groups[0]["eps"] = 0.5
    assert trainer.step(**batch) == pytest.approx(2 * first)


def test_gradients_that_a_step_would_not_deliver_are_refused():
    twins, batch = Twins().step(), regression_batches(1)[0]
    with pytest.raises(autopar.Error, match="'x' requires a gradient"):
        twins.trainer.step(**batch | {"x": nn.Linear(6, 6)(batch["x"])})
    accumulator = torch.autograd.graph.get_gradient_edge(twins.model.net[0].bias).node
    with accumulator.register_prehook(print), pytest.raises(autopar.Error, match="has a hook"):
        twins.trainer.step(**batch)
    twins.step().assert_alike()


def test_what_forward_only_stores_is_never_read_out_of_date(monkeypatch, tmp_path):
    def loss(m, x, y):
        m.last = m.log["loss"] = (result := F.mse_loss(m.net(x), y)).detach()
        return result

    twins, (batch,) = Twins(Loss(loss, net=nn.Linear(6, 3), log={})), regression_batches(1)
    model = twins.step().model
    monkeypatch.setattr(autopar.compiling, "trace_model", None)
    twins.step().trainer.save(tmp_path)
    for read in float, torch.exp, np.asarray, lambda x: x.item(), lambda x: 1 + x, "{:.2f}".format:
        for value in model.last, model.log["loss"]:
            with pytest.raises(autopar.Error, match="step does not compute 'model.l"):
                read(value)
    assert copy.deepcopy(model).last is None
    monkeypatch.undo()
    assert model(**batch) == model.last
    twins.step().assert_alike()
    with pytest.raises(autopar.Error, match="does not compute"):
        model.last.item()


def test_a_hook_that_only_logs_is_refused_and_others_have_their_effect():
    def loss(m, x, y):
        return F.mse_loss(m.net(x), y) + (m.net.seen.square().mean() if m.training else 0)

    def keep(module, given, result):
        module.seen = result

    def measure(module, given, result):
        module.size.copy_(result.detach().norm())

    model, stats = Loss(loss, net=nn.Linear(6, 3)), {}
    model.net.register_buffer("size", torch.zeros(()))
    for hook in keep, measure:
        model.net.register_forward_hook(hook)
    twins, (batch,) = Twins(model).step(), regression_batches(1)
    twins.trainer.evaluate(**batch)
    for hook in print, lambda _, x, y: stats.update(last=y):
        with model.net.register_forward_hook(hook):
            for call in (twins.trainer.step, twins.trainer.evaluate)[: 1 + (hook is print)]:
                with pytest.raises(autopar.Error, match="hook on 'net' changes nothing"):
                    call(**batch)
    twins.step().assert_alike()


def test_pytorchs_attention_still_runs_on_threads_after_a_step():
    script = """
import autopar, torch
from eager import Twins
torch.set_num_threads(2)
Twins().step()
q = torch.randn(4, 6, 263, 64)
for _ in range(5):
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, check=True, timeout=120
    )
