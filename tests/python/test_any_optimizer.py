"""Any optimizer's step becomes an update function, whose state is split and saved."""

import copy
import math
from functools import partial

import autopar
import pytest
import torch
import transformers
from eager import Loss, Twins, assert_same_state, eager_step, regression, regression_batches
from torch import nn, optim

SPLIT = {"mesh": {"dp": 2, "tp": 2}, "shard": {"net.0.weight": ("tp", None)}, "zero": 3}


class Lamb(optim.Optimizer):
    """With Python's own counts, a norm, state that starts as the weight, and `foreach` ops."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for i, p in enumerate(x for x in group["params"] if x.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(count=0, start=p.clone(), size=torch.zeros(()))
                    state["last"] = torch.zeros(p.shape, device=p.device)
                state["count"] += 1
                state["size"].mul_(0.5).add_(p.grad.norm())
                update = (p.grad + state["last"]) / math.sqrt(state["count"] + self.calls + i)
                state["last"] = p.grad.clone()
                if state["count"] % 2:
                    torch._foreach_add_([update], [p - state["start"]], alpha=0.1)
                p.data.add_(update, alpha=-group["lr"] * min(2.0, 1 / state["size"].item()))


KINDS = {
    "Adadelta": optim.Adadelta,
    "Adafactor": partial(optim.Adafactor, weight_decay=0.1),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adam": partial(optim.Adam, lr=0.01, amsgrad=True, maximize=True, fused=True),
    "Adamax": optim.Adamax,
    "ASGD": partial(optim.ASGD, t0=2),
    "NAdam": partial(optim.NAdam, foreach=True),
    "RAdam": partial(optim.RAdam, lr=0.01),
    "RMSprop": partial(optim.RMSprop, lr=1e-3, centered=True, momentum=0.5),
    "Rprop": optim.Rprop,
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "transformers' Adafactor": transformers.Adafactor,
    "own": Lamb,
}


@pytest.mark.parametrize("name", KINDS)
def test_it_trains_and_resumes_as_in_pytorch(name, tmp_path):
    def make(model):
        return KINDS[name](model.parameters())

    twins = Twins(make_optimizer=make, **SPLIT).step(3)
    twins.trainer.save(tmp_path)
    twins.model = regression()
    twins.optimizer = make(twins.model)
    twins.wrap(zero=1)
    twins.trainer.load(tmp_path)
    twins.step(4).assert_alike()


def test_muon_is_dealt_over_the_ranks():
    def both(m):
        return [
            optim.Muon([x.weight for x in m.net], lr=0.02),
            optim.AdamW([x.bias for x in m.net]),
        ]

    def flops(trainer):
        return [x["matmul_flops"] for x in trainer.report()["ranks"]]

    model = regression(*(nn.Linear(*x) for x in [(6, 3), (3, 8), (8, 3), (3, 3)]))
    start, twin, alone = (copy.deepcopy(model) for _ in range(3))
    # Where a gradient lacks full rank, Muon blows up its rounding.
    batches = [{"x": torch.randn(64, 6), "y": torch.randn(64, 3)} for _ in range(2)]
    optimizers = both(twin)
    trainer = autopar.parallelize(model, batches[0], optimizer=both(model), mesh={"dp": 2}, zero=3)
    for batch in batches:
        optimizers[1].zero_grad()
        eager_step(twin, optimizers[0], batch)
        optimizers[1].step()
        trainer.step(**batch)
    for own, wanted, old in zip(*(x.parameters() for x in (model, twin, start)), strict=True):
        assert (own - wanted).norm() < 0.1 * (wanted - old).norm()  # its products are in bf16
    (total,) = flops(autopar.parallelize(alone, batches[0], optimizer=both(alone)))
    assert sum(flops(trainer)) == total and max(flops(trainer)) < 0.6 * total


def test_a_fused_weight_stays_whole_for_a_norm():
    def loss(m, x, y):
        first, second = m.a(x).chunk(2, dim=1)
        return nn.functional.mse_loss(first * second, y)

    Twins(Loss(loss, a=nn.Linear(6, 6)), lambda m: Lamb(m.parameters())).step(2).assert_alike()


def test_a_skipped_step_leaves_pythons_counts_alone():
    twins, (batch,) = (
        Twins(make_optimizer=lambda m: Lamb(m.parameters()), amp="bf16"),
        regression_batches(1),
    )
    twins.trainer.step(**batch)
    before = twins.trainer.state_dict()
    with pytest.warns(RuntimeWarning, match="changed nothing"):
        twins.trainer.step(**batch | {"x": batch["x"] * torch.nan})
    assert twins.optimizer.calls == 1 and {x["count"] for x in twins.optimizer.state.values()} == {
        1
    }
    assert_same_state(twins.trainer.state_dict(), before, 0)


def custom(update):
    class Custom(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            update(self, self.param_groups[0]["params"])

    return lambda parameters: Custom(parameters, {})


@pytest.mark.parametrize(
    "make, message",
    [
        (optim.LBFGS, "LBFGS cannot be traced.*closure"),
        (
            custom(lambda _, ps: ps[0].grad.sum() > 0 and ps[0].zero_()),
            r"test_any_optimizer.py:\d+: .*asks for the value",
        ),
        (custom(lambda _, ps: ps[0].mul_(ps[1].norm())), "from another's values"),
        (custom(lambda o, ps: setattr(o, "last", ps[0] * 2)), "keeps a tensor in 'last'"),
        (
            custom(lambda _, ps: ps[0].add_(torch.randn_like(ps[0]))),
            "cannot be compiled(?s:.*)rand",
        ),
    ],
)
def test_what_cannot_be_traced_is_refused(make, message):
    with pytest.raises(autopar.Error, match=message):
        Twins(make_optimizer=lambda m: make(m.parameters()))


def test_another_optimizers_checkpoint_is_refused(tmp_path):
    Twins(make_optimizer=lambda m: optim.Adamax(m.parameters())).step().trainer.save(tmp_path)
    twins = Twins(make_optimizer=lambda m: optim.NAdam(m.parameters())).step()
    with pytest.raises(autopar.Error, match=r"optimizers \['Adamax'\], not \['NAdam'\]"):
        twins.trainer.load(tmp_path)
    twins.step().assert_alike()
