"""Batches of any shape, evaluation between steps, outputs, and independent micro-batches."""

import copy
import os
from pathlib import Path
from unittest import mock

import autopar
import pytest
import torch
from eager import Loss, Twins, adamw, assert_same_state, assert_trains_alike, eager_step, regression
from hugging_face import VOCABULARY, gpt2, llama
from torch import nn
from torch.nn import functional as F


@pytest.fixture
def traces(monkeypatch):
    counted = mock.Mock(wraps=autopar.compiling.trace_model)
    monkeypatch.setattr(autopar.compiling, "trace_model", counted)
    return counted


def rows_of(*counts):
    return [{"x": torch.randn(n, 6), "y": torch.randn(n, 3)} for n in counts]


def text(rows, length):
    ids = torch.randint(VOCABULARY, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def tagger():
    def loss(m, ids, labels):
        h = m.table(ids) + m.places(torch.arange(ids.shape[1]))
        return F.cross_entropy(m.head(m.middle(h).tanh()).flatten(0, 1), labels.flatten())

    layers = {"middle": nn.Linear(4, 4), "head": nn.Linear(4, 40)}
    return Loss(loss, table=nn.Embedding(40, 4), places=nn.Embedding(30, 4), **layers)


def tagged(rows, length):
    return {name: torch.randint(40, (rows, length)) for name in ("ids", "labels")}


@pytest.mark.parametrize(
    "strategy",
    [
        {"mesh": {"dp": 4}, "zero": 3, "micro_batches": 2},
        {"mesh": {"pp": 2, "dp": 2}, "pipeline_axis": "pp", "micro_batches": 3, "zero": 1},
    ],
)
def test_one_session_takes_all_shapes(strategy, traces):
    shapes = [(8, 3), (9, 20), (2, 7), (3, 2), (40, 11), (1, 5), (8, 3)]
    with mock.patch.object(autopar.ranks.Ranks, "_reopen", None):
        assert_trains_alike(tagger(), [tagged(*x) for x in shapes], **strategy)
    assert traces.call_count == 3  # the example, one symbolic trace, and a single row


def test_kernels_and_memory_do_not_grow_with_the_shapes(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", os.fspath(tmp_path))
    monkeypatch.setattr(autopar.library, "MAX_STEPS", 4)
    trainer = assert_trains_alike(tagger(), [tagged(4, n) for n in (17, 18, 30)], mesh={"dp": 2})
    built = set(Path(tmp_path).rglob("*.so"))
    for length in range(19, 30):
        trainer.step(**tagged(4, length))
    assert built and set(Path(tmp_path).rglob("*.so")) == built
    assert len(trainer._ranks.session._plans) == 4 + 1  # and the place of a transport


def test_a_branch_on_a_size_is_traced_again():
    def loss(m, x, y):
        return F.mse_loss(m.a(x) * (2 if len(x) > 4 else len(x) ** 0.5), y)

    assert_trains_alike(Loss(loss, a=nn.Linear(6, 3)), rows_of(2, 3, 4, 5, 6, 2, 7), mesh={"dp": 2})


def test_near_lengths_share_a_plan_up_to_the_models_limit():
    batches = [tagged(2, n) for n in (5, 9, 12, 16, 4, 27)]
    with mock.patch.object(autopar.native, "Plan", wraps=autopar.native.Plan) as plans:
        assert_trains_alike(tagger(), batches, pad={"ids": 0, "labels": -100})
    assert plans.call_count == 3  # 5, 16 and 27, as the model has no place 31


def test_evaluation_under_a_pipeline_with_a_tied_weight():
    twin = copy.deepcopy(model := gpt2(dropout=0.0))
    optimizer, strategy = adamw(twin), {"pipeline_axis": "pp", "micro_batches": 2, "zero": 3}
    trainer = autopar.parallelize(
        model,
        text(4, 6),
        optimizer=adamw(model),
        mesh={"pp": 2, "dp": 2},
        outputs=["logits"],
        **strategy,
    )
    for batch in text(4, 6), text(4, 6):
        logits = twin(**batch).logits
        eager_step(twin, optimizer, batch)
        trainer.step(**batch)
        torch.testing.assert_close(trainer.outputs["logits"], logits, atol=1e-4, rtol=0)
        norm = nn.utils.get_total_norm([x.grad for x in twin.parameters()])
        assert trainer.grad_norm == pytest.approx(norm.item(), rel=1e-4)
        ids = torch.arange(9).reshape(3, 3)
        output = trainer.evaluate(input_ids=ids)
        torch.testing.assert_close(output.logits, twin(ids).logits, atol=1e-4, rtol=0)
    assert output.loss is None and trainer.steps == 2 and model.training


def test_evaluation_follows_the_live_model(traces):
    twins = Twins(regression(nn.Linear(6, 3), nn.BatchNorm1d(3)), zero=3)
    (batch,) = rows_of(5)
    for _ in range(3):
        twins.step().change(lambda m, _: nn.init.constant_(m.net[0].bias, 0.5))
        with torch.no_grad():
            torch.testing.assert_close(twins.trainer.evaluate(**batch), twins.twin.eval()(**batch))
        twins.twin.train()
    twins.assert_alike()
    assert traces.call_count == 2


def test_a_buffer_that_only_evaluation_writes():
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (self.calls if self.training else self.calls.add_(1))

    layer = Counting(6, 3)
    layer.register_buffer("calls", torch.zeros(()))
    twins, (batch,) = Twins(regression(layer)), rows_of(3)
    for _ in range(2):
        torch.testing.assert_close(
            twins.step().trainer.evaluate(**batch), twins.twin.eval()(**batch)
        )
        twins.twin.train()
    twins.assert_alike()


def test_a_missing_field_is_named():
    model = llama(num_hidden_layers=1)
    with pytest.raises(autopar.Error, match="no field 'logit'; it has.*'logits'"):
        autopar.parallelize(model, text(2, 4), outputs=["logit"])


def contrastive(m, x, y):
    scores = m.norm(m.a(x)) @ m.b(y).T
    return F.cross_entropy(scores, torch.arange(len(x)))


@pytest.mark.parametrize(
    "strategy",
    [{"mesh": {"dp": 2}, "zero": 3}, {"mesh": {"pp": 2}, "pipeline_axis": "pp"}],
)
def test_independent_micro_batches_are_an_accumulation_loop(strategy):
    model = Loss(
        contrastive, a=nn.Linear(6, 5, bias=False), norm=nn.BatchNorm1d(5), b=nn.Linear(3, 5)
    )
    twin, batches = copy.deepcopy(model), rows_of(9, 9, 6, 8)
    trainer = autopar.parallelize(
        model,
        batches[0],
        optimizer=adamw(model),
        micro_batches=3,
        independent_micro_batches=True,
        **strategy,
    )

    def looped(_, x, y):
        return torch.stack(
            [twin(x=a, y=b) for a, b in zip(x.chunk(3), y.chunk(3), strict=True)]
        ).mean()

    optimizer = adamw(twin)
    for batch in batches:
        wanted = eager_step(Loss(looped), optimizer, batch)
        assert trainer.step(**batch) == pytest.approx(wanted, abs=1e-4)
    assert_same_state(trainer.state_dict(), twin.state_dict(), 2e-4)


def test_independent_micro_batches_draw_their_own_masks():
    def loss(m, x):
        q = x[:, None, None, :].expand(-1, 1, 8, -1)
        return (F.dropout(x) * m.w).sum() + (
            F.scaled_dot_product_attention(q, q, q, dropout_p=0.5) * m.v
        ).sum()

    def gradients(**strategy):
        model = Loss(
            loss, w=nn.Parameter(torch.ones(2, 32)), v=nn.Parameter(torch.ones(2, 1, 8, 32))
        )
        trainer = autopar.parallelize(
            model,
            {"x": torch.ones(2 * strategy["micro_batches"], 32)},
            optimizer="none",
            independent_micro_batches=True,
            **strategy,
        )
        trainer.step(x=torch.ones(2 * strategy["micro_batches"], 32))
        return trainer.gradients()

    one, two = gradients(micro_batches=1), gradients(micro_batches=2)
    assert set(two["w"].flatten().tolist()) == {0, 1, 2} and not two["v"].allclose(one["v"])
    torch.testing.assert_close(gradients(micro_batches=2, mesh={"dp": 2}), two)


@pytest.mark.parametrize("strategy", [{}, {"zero": 3, "amp": "bf16"}])
def test_an_index_of_the_weights_out_of_range_changes_nothing(strategy):
    def loss(m, x, y):
        h = m.a(x)
        return (m.table(h.argmax(1) + y[:, 0].gt(9).long() * 3) * h).mean()

    twins = Twins(Loss(loss, a=nn.Linear(6, 3), table=nn.Embedding(3, 3)), **strategy)
    (batch,) = rows_of(4)
    twins.trainer.step(**batch)
    before = twins.trainer.state_dict()
    with pytest.raises(autopar.Error, match="outside the range 0 to 2"):
        twins.trainer.step(**batch | {"y": batch["y"].index_fill(0, torch.tensor(3), 10)})
    assert_same_state(twins.trainer.state_dict(), before, 0)
    held = twins.trainer._ranks.session.fetch(autopar.native.PARAM, "a.weight")
    assert held.equal(before["a.weight"]) and twins.trainer.steps == 1
    twins.trainer.step(**batch)
    assert not twins.trainer.state_dict()["a.weight"].equal(held)


@pytest.mark.parametrize("optimizer", ["sgd", None])
def test_each_evaluation_draws_anew_and_changes_no_steps_draws(optimizer):
    def run(evaluations):
        model = Loss(lambda m, x: (m.a(x) * 0 + torch.randn_like(x)).mean(), a=nn.Linear(6, 6))
        trainer = autopar.parallelize(model, batch, optimizer=optimizer, mesh={"dp": 2})
        losses = [trainer.evaluate(**batch).item() for _ in range(evaluations)]
        return [*losses, trainer.step(**batch)]

    batch = {"x": torch.ones(4, 6)}
    losses = run(3)
    assert len(set(losses)) == 4 and losses[-1:] == run(0)
