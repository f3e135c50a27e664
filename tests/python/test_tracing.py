"""What `torch.export` cannot see is imported rightly or refused, and leaves no mark behind."""

import copy
import functools
import itertools
import random
import sys
import types

import autopar
import numpy as np
import pytest
import torch
from autopar.importer import Inputs, eager_check, trace_model
from eager import Loss, assert_same_state, assert_trains_alike, eager_step
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

CALLS = 0


def net(function, **members):
    """`function(model, h)` lies between the layers `a` and `b`."""

    def loss(model, x):
        h = model.a(x)
        return (model.b(function(model, h * 2)) + h).square().mean()

    return Loss(loss, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **members)


def batches(count=3):
    return [{"x": torch.randn(6, 4)} for _ in range(count)]


def decaying(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4, weight_decay=0.5)


def generators():
    numpy = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().tolist()


def detaches_in_place(m, h):
    before = h + 1
    h.detach_()
    return h * before


def freezes_for_a_term(m, h):
    m.b.requires_grad_(False)
    h = m.b(h)
    for weight in m.b.parameters():
        weight.requires_grad = True
    return h


def asks_for_gradients(m, h):
    return h * h.detach().requires_grad_() + torch.ones(4).requires_grad_()


def takes_a_gradient(m, h):
    return h + torch.autograd.grad((h * h).sum(), h, retain_graph=True)[0]


def detaches_a_gate(m, h):
    value, gate = m.extra(h).chunk(2, -1)
    return value * gate.detach().sigmoid()


def overwrites_a_layer(m, h):
    return h + (h @ m.unheard.weight).zero_() + torch.cat([m.unheard.bias[:0], h[0]])


def never_drops_a_layer(m, h):
    is_dropped = random.random() < 0.0 or np.random.uniform(0, 1) < 0 or 0 > random.uniform(0, 1)
    return h if is_dropped or not np.random.rand() <= 1 else h.tanh()


def keeps_a_table_and_a_note(m, h):
    if getattr(m, "table", None) is None:
        m.table = torch.arange(4.0).cos()
    m.last, m.notes = h.detach(), types.SimpleNamespace(h=[h.detach()], rows=len(h))
    return h * m.table + m.last


@functools.cache
def ramp(size):
    return torch.arange(size) / size


def test_what_a_step_can_follow_trains_as_in_pytorch():
    functions = [detaches_in_place, freezes_for_a_term, asks_for_gradients, detaches_a_gate]
    functions += [
        overwrites_a_layer,
        never_drops_a_layer,
        keeps_a_table_and_a_note,
        takes_a_gradient,
    ]

    def all_of_them(m, h):
        return sum(function(m, h * ramp(4)) for function in functions) / len(functions)

    model = net(all_of_them, extra=nn.Linear(4, 8), unheard=nn.Linear(4, 4))
    assert_trains_alike(model, batches(), decaying, mesh={"dp": 2})


def test_parameters_and_buffers_in_lists_and_objects():
    def function(m, h):
        m.held.means[0].lerp_(h.detach().mean(0), 0.5)
        return h @ m.listed[0].T + m.listed[1]["bias"].square() - m.held.means[0].clone()

    model = net(function)
    model.register_buffer("mean", torch.zeros(4))
    model.listed = [model.a.weight, {"bias": model.b.bias}]
    model.held = types.SimpleNamespace(means=[model.mean])
    assert_trains_alike(model, batches(), decaying)


def test_a_parameter_in_a_closure():
    weight = nn.Parameter(torch.randn(4))
    model, batch = net(lambda m, h: h * weight, scale=weight), batches(1)[0]
    (wanted,) = torch.autograd.grad(model(**batch), weight)
    trainer = autopar.parallelize(model, batch, optimizer="none")
    trainer.step(**batch)
    torch.testing.assert_close(trainer.gradients()["scale"], wanted)


def counts_in_a_global(m, h):
    global CALLS
    CALLS += 1
    return h * (CALLS > 100)


def counts_in_a_closure():
    calls = 0

    def function(m, h):
        nonlocal calls
        calls += 1
        return h

    return function


def counts_in_a_class(m, h):
    type(m.helper).calls += 1
    return h


def counts_in_a_tensor(m, h):
    m.plain = m.plain + 1
    return h * (m.plain > 100)


def remembers(m, h):
    last, m.last = getattr(m, "last", h.detach()), h.detach()
    return h + last


def remembers_in_an_object(m, h):
    last, m.prior = m.prior.loc, torch.distributions.Normal(h.detach(), 1, validate_args=False)
    return h + last


def keeps_a_weight(m, h):
    if not hasattr(m, "kept"):
        m.kept = m.b.bias.detach().clone()
    return h + m.kept


def keeps_a_mask(m, h):
    if not hasattr(m, "mask"):
        m.mask = F.dropout(torch.ones(4))
    return h * m.mask


def starts_from_its_first_batch(m, h):
    if not hasattr(m, "is_ready"):
        m.mean.copy_(h.detach().mean(0))
        m.is_ready = True
    return h - m.mean


def fills_a_buffer(m, h):
    m.empty = h.detach()
    return h


def hooks_a_grad_fn(m, h):
    h.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    return h


def saves_signs(m, h):
    with torch.autograd.graph.saved_tensors_hooks(torch.sign, lambda x: x):
        return h.sin()


def fails(m, h):
    m.last, m.empty = h, h
    m.history.append(h)
    m.b.requires_grad_(False)
    raise ValueError("no")


def counts_in_a_slot(m, h):
    m.helper.slot += 1
    return h


class Helper:
    __slots__ = ("slot",)
    calls = 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (counts_in_a_global, "changes 'CALLS' at every call"),
        (counts_in_a_closure(), "changes 'calls' at every call"),
        (counts_in_a_class, "changes 'Helper.calls' at every call"),
        (counts_in_a_slot, "changes 'model.helper.slot' at every call"),
        (counts_in_a_tensor, "changes 'model.plain' at every call"),
        (lambda m, h: h * m.plain.add_(1), r"py:\d+: add_ changes a tensor that outlives"),
        (lambda m, h: h * next(m.count), "changes 'model.count' at every call"),
        (
            lambda m, h: h * next(m.cycle),
            # Python 3.14 hides a cycle's position, so only the comparison with PyTorch finds it.
            "changes 'model.cycle' at every call" if sys.version_info < (3, 14) else "differs from",
        ),
        (lambda m, h: m.history.append(1) or h, r"changes 'model.history\[1\]' at every call"),
        (remembers, "changes 'model.last'"),
        (remembers_in_an_object, "changes 'model.prior' and reads it in its next call"),
        (keeps_a_weight, "changes 'model.kept' and reads it in its next call"),
        (keeps_a_mask, "changes 'model.mask' and reads it in its next call"),
        (starts_from_its_first_batch, "'model.is_ready' so that its next call computes something"),
        (fills_a_buffer, "creates, replaces or removes 'empty'"),
        (lambda m, h: h if random.random() < 0.1 else -h, r"py:\d+: .* from random.random\(\)"),
        (lambda m, h: h * np.random.uniform(1, 2), r"from numpy.random.uniform|a random generator"),
        (lambda m, h: h.roll(random.randrange(4), 1), "draws a number from Python's generator"),
        (
            lambda m, h: h * torch.tensor(np.random.rand(4) > 0.5),
            "draws a number from NumPy's generator",
        ),
        (lambda m, h: h * m.rng.integers(1, 2, endpoint=True), "draws a number from model.rng"),
        (lambda m, h: h * np.random.default_rng().random(), "default_rng"),
        (lambda m, h: h * random.Random().randrange(1, 3), r"test_tracing.py:\d+: .* Random.seed"),
        (lambda m, h: h * random.SystemRandom().randrange(1, 3), "SystemRandom.getrandbits"),
        (lambda m, h: torch.manual_seed(1) and F.dropout(h), "torch.manual_seed"),
        (lambda m, h: h @ m.transposed, "made from 'a.weight' before the step"),
        (lambda m, h: h + m.shifted, "made from 'a.bias' before the step"),
        (lambda m, h: m.b.requires_grad_(False) and h, "freezes 'b.weight'"),
        (lambda m, h: h * m.frozen.requires_grad_(), "unfreezes 'frozen'"),
        (hooks_a_grad_fn, r"test_tracing.py:\d+: torch.export drops the hook on MulBackward"),
        (lambda m, h: h.sum().backward(retain_graph=True) or h, "writes gradients"),
        (saves_signs, "differs from PyTorch on the example: the gradient of 'a.weight'"),
        (lambda m, h: h + torch.compiler.is_exporting(), "differs from PyTorch .* the loss is"),
        (fails, "ValueError: no"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(function, message):
    model = net(function, plain=torch.zeros(()), count=itertools.count(), history=[])
    model.helper, model.rng = Helper(), np.random.default_rng(0)
    model.helper.slot, model.prior = 0, torch.distributions.Normal(0, 1)
    model.cycle = itertools.cycle([1, 1, 2])
    assert sum(itertools.islice(model.cycle, 4)) == 5
    model.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
    model.transposed, model.shifted = model.a.weight.t(), model.a.bias + 1
    model.register_buffer("mean", torch.zeros(4))
    model.register_buffer("empty", None)
    batch, attributes, drawn = batches(1)[0], dict(vars(model)), generators()
    with pytest.raises(autopar.Error, match=message):
        trace_model(model, Inputs(batch))
    assert list(vars(model)) == list(attributes)
    assert all(vars(model)[name] is x for name, x in attributes.items())
    assert (model.history, model.empty, model.plain, CALLS, Helper.calls) == ([], None, 0, 0, 0)
    assert [x.requires_grad for x in model.parameters()] == [False, True, True, True, True]
    assert model.helper.slot == 0
    assert generators() == drawn and model.rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("symbolic", [(), {("ids", 0), ("ids", 1)}])
def test_a_step_too_large_for_eager_is_checked_on_a_short_example(symbolic, monkeypatch):
    def loss(m, ids):
        h = m.a(m.table(ids))
        return (saves_signs(m, h) if m.is_wrong else h).square().mean()

    monkeypatch.setattr(autopar.importer.eager_check, "MAX_MULTIPLICATIONS", 0)
    model = Loss(loss, table=nn.Embedding(9, 2100), a=nn.Linear(2100, 4), is_wrong=False)
    inputs, eager = Inputs({"ids": torch.randint(9, (9, 20))}), []
    monkeypatch.setattr(
        autopar.importer.eager_check,
        "example_for",
        lambda _, x: eager.append(x.shapes) or tuple(x.tensors.values()),
    )
    trace_model(model, inputs, symbolic=symbolic)
    assert set(eager) == {((2, 8),)}
    model.is_wrong = True
    with pytest.raises(autopar.Error, match="differs from PyTorch on the example: the gradient"):
        trace_model(model, inputs, symbolic=symbolic)


def test_a_hook_on_a_parameters_accumulator():
    model = net(lambda m, h: h)
    model.node = torch.autograd.graph.get_gradient_edge(model.a.bias).node
    model.node.register_prehook(lambda gradients: (gradients[0] * 0,))
    with pytest.raises(autopar.Error, match="'a.bias' has a hook"):
        trace_model(model, Inputs(batches(1)[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_eager_step_agrees_under_dropout_and_leaves_no_mark(dtype, monkeypatch):
    def function(m, h):
        h = m.encoder(F.dropout1d(m.norm(h).t(), 0.2).t()[None])[0]
        return F.dropout(h.t(), 0.3).t() * torch.empty_like(h).bernoulli_(0.7)

    model = net(
        function,
        norm=nn.BatchNorm1d(4),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True),
    ).to(dtype)
    batch, gradient = {"x": torch.randn(6, 4, dtype=dtype)}, torch.ones(4, dtype=dtype)
    model.a.bias.grad = gradient
    state, drawn = copy.deepcopy(model.state_dict(keep_vars=True)), generators()
    versions = [x._version for x in model.state_dict().values()]
    verdicts, compare = [], eager_check._difference
    monkeypatch.setattr(
        eager_check, "_difference", lambda *x: verdicts.append(compare(*x)) or verdicts[-1]
    )
    trace_model(model, Inputs(batch))
    assert verdicts[-1] is None
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [x._version for x in model.state_dict().values()] == versions
    assert model.a.bias.grad is gradient and (gradient == 1).all() and model.a.weight.grad is None
    assert generators() == drawn


def test_a_model_too_large_for_one_device_is_not_run():
    def loss(model, x):
        if not torch.compiler.is_exporting():
            pytest.fail("the model was run")
        return model.a(x).expand(1 << 28, 4).sin().sum()

    trace_model(Loss(loss, a=nn.Linear(4, 4)), Inputs({"x": torch.ones(1, 4)}))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_weights_that_hooks_compute_before_each_call():
    model, batch = net(lambda m, h: h), batches(1)[0]
    nn.utils.weight_norm(model.a)
    prune.l1_unstructured(model.b, "weight", 0.5)
    wanted = torch.autograd.grad(model(**batch), list(model.parameters()))
    trainer = autopar.parallelize(model, batch, optimizer="none")
    trainer.step(**batch)
    names = [name for name, _ in model.named_parameters()]
    torch.testing.assert_close(trainer.gradients(), dict(zip(names, wanted, strict=True)))


LABELS = torch.tensor([0, 3, 1, 2])
# Each with a wrong second element of its input, and the range that the refusal gives.
REJECTED = {
    "ignoring": (lambda h, y: F.cross_entropy(h, y, ignore_index=0), LABELS, -100, "0 to 3"),
    "smoothed": (lambda h, y: F.cross_entropy(h, y, label_smoothing=0.1), LABELS, 4, "0 to 3"),
    "nll": (F.nll_loss, LABELS, -1, "0 to 3"),
    "margin": (F.multi_margin_loss, LABELS, 4, "0 to 3"),
    "one_hot": (lambda h, y: (h * F.one_hot(y, 4)).sum(), LABELS, 4, "0 to 3"),
    "index": (lambda h, y: h[:, y].sum(), LABELS - 4, -5, "-4 to 3"),
    "binary": (lambda h, y: F.binary_cross_entropy(h[0].sigmoid(), y), LABELS / 3, 1.5, "0 to 1"),
}


def test_a_batch_that_pytorch_rejects_is_refused_before_its_step():
    def loss(m, x, **labels):
        return sum(REJECTED[name][0](m.a(x), y) for name, y in labels.items())

    model = Loss(loss, a=nn.Linear(4, 4))
    good = {"x": torch.randn(4, 4)} | {name: case[1] for name, case in REJECTED.items()}
    wanted, twin = model(**good).item(), copy.deepcopy(model)
    trainer = autopar.parallelize(model, good, optimizer=decaying(model))
    for name, (_, labels, wrong, allowed) in REJECTED.items():
        bad = good | {name: labels.where(torch.arange(4) != 1, wrong)}
        with pytest.raises((RuntimeError, IndexError)):
            twin(**bad)
        with pytest.raises(autopar.Error, match=rf"{name}\[1\] is {wrong}, .* range {allowed}"):
            trainer.step(**bad)
    assert trainer.step(**good) == pytest.approx(wanted, rel=1e-5)


# Each with a wrong second element of its input, and the value that the model makes of it.
COMPUTED = {
    "shifted": (lambda h, y: F.embedding(y + 1, h).sum(), LABELS % 3, 3, 4),
    "masked": (lambda h, y: F.cross_entropy(h, y.masked_fill(y == 0, -100)), LABELS, 7, 7),
    "counted": (lambda h, y: F.embedding(y[None].cumsum(1) - 1, h).sum(), LABELS * 0 + 1, 9, 9),
    "mapped": (lambda h, y: h[0, torch.tensor([0, 1, 2, 3, 8])[y]].sum(), LABELS, 4, 8),
    "binned": (lambda h, y: F.nll_loss(h, (y * 4).long()), LABELS / 4, 1.0, 4),
}


def test_a_computed_index_out_of_range_is_refused_before_its_step():
    def loss(m, x, **labels):
        return sum(COMPUTED[name][0](m.a(x), y) for name, y in labels.items())

    model = Loss(loss, a=nn.Linear(4, 4))
    good = {"x": torch.randn(4, 4)} | {name: case[1] for name, case in COMPUTED.items()}
    twin = copy.deepcopy(model)
    trainer = autopar.parallelize(model, good, optimizer=decaying(model), mesh={"dp": 2})
    optimizer = decaying(twin)
    for name, (_, labels, wrong, made) in COMPUTED.items():
        assert trainer.step(**good) == pytest.approx(eager_step(twin, optimizer, good), abs=1e-4)
        bad = good | {name: labels.where(torch.arange(4) != 1, wrong)}
        with pytest.raises((RuntimeError, IndexError)):
            twin(**bad)
        with pytest.raises(autopar.Error, match=rf"py:\d+: the computed value.* is {made}, outs"):
            trainer.step(**bad)
    assert_same_state(model.state_dict(), twin.state_dict())


def test_a_counter_that_runs_off_its_table_costs_no_training():
    def function(m, h):
        m.count += 1
        return h * m.schedule.index_select(0, m.count - 1)

    model = net(function, schedule=torch.tensor([1.0, 0.5, 0.25]))
    model.register_buffer("count", torch.zeros(1, dtype=torch.long))
    trainer = assert_trains_alike(model, batches(3), decaying, mesh={"dp": 2})
    trained = trainer.state_dict()
    with pytest.raises(autopar.Error, match="is 3, outside the range 0 to 2"):
        trainer.step(**batches(1)[0])
    assert_same_state(model.state_dict(), trained, tolerance=0)
    model.count.zero_()
    trainer.step(**batches(1)[0])
    assert model.count == 1


def test_a_computed_probability_above_1_fails_its_step():
    model = Loss(lambda m, x: F.binary_cross_entropy(x * m.w, x / 4), w=nn.Parameter(torch.ones(2)))
    trainer = autopar.parallelize(model, {"x": torch.rand(2)}, optimizer="none")
    with pytest.raises(autopar.Error, match="is 3, outside the range 0 to 1"):
        trainer.step(x=torch.tensor([0.5, 3]))


def test_a_constant_index_out_of_range():
    model = net(lambda m, h: h * torch.ones(3)[torch.arange(4)])
    with pytest.raises(autopar.Error, match=r"test_tracing.py:\d+: aten.index.*out of bounds"):
        trace_model(model, Inputs(batches(1)[0]))
