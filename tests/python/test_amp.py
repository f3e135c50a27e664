"""`amp` against PyTorch's autocast."""

import copy

import autopar
import pytest
import torch
import torch.nn.functional as F
import transformers
from eager import Loss, exported_ops
from torch import nn
from transformers.utils.generic import maybe_autocast

LEAST = torch.finfo(torch.float32).min


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def assert_step(model, batch, tolerance, autocast=True, **strategy):
    """Holds the loss and the gradients to PyTorch's, under its autocast or else in f32."""
    twin = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = twin(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    with autopar.parallelize(model, batch, optimizer="none", amp="bf16", **strategy) as trainer:
        assert trainer.step(**batch) == pytest.approx(loss.item(), rel=tolerance)
        gradients = trainer.gradients()
    for name, weight in twin.named_parameters():
        if weight.grad is not None and weight.grad.norm() > 1e-6:
            assert distance(gradients[name], weight.grad) < tolerance, name


def disabled(device):
    def function(m, h, x):
        with torch.autocast(device, enabled=False):
            return (x * 100) @ m.table

    return function


def disabled_if_on(m, h, x):
    with maybe_autocast("cpu", enabled=False):
        return F.linear(x * 100, m.table)


def disabled_if_asked(m, h, x):
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return disabled_if_asked(m, h, x)
    return (x * 100) @ m.table


def written_into_f32(m, h, x):
    whole = torch.zeros(h.shape)
    whole[:, :] = h
    return whole + 300


# Each gives angles that bf16 would put off by radians. `h` is a product that bf16 holds exactly.
KEPT = {
    "autocast disabled": disabled("cpu"),
    "autocast disabled for CUDA": disabled("cuda"),
    "autocast disabled by transformers": disabled_if_on,
    "autocast disabled if it is on": disabled_if_asked,
    "float()": lambda m, h, x: h.float() * 101.3,
    "float() and a view": lambda m, h, x: h.to(torch.float32).T.contiguous().T * 101.3,
    "type_as": lambda m, h, x: h.type_as(x) + 300,
    "a residual stream": lambda m, h, x: x * 101.3 + h,
    "a vector after a product": lambda m, h, x: h + m.table[0] * 300,
    "a full tensor": lambda m, h, x: h + torch.full(h.shape, 300.3),
    "a join": lambda m, h, x: torch.cat([h[:, :2], x[:, 2:] * 101.3], 1) + h,
    "a choice": lambda m, h, x: torch.where(x > 0, h, x * 101.3),
    "a copy": written_into_f32,
    "an embedding": lambda m, h, x: F.embedding((x[:, 0] > 0).long(), m.table * 300) + h,
    "an index": lambda m, h, x: m.table[(x[:, 0] > 0).long()] * 300 + h,
    "a loss": lambda m, h, x: F.smooth_l1_loss(h, h.flip(0), reduction="none", beta=7) * 301.3,
    "a dtype argument": lambda m, h, x: h.softmax(-1, dtype=torch.float32) * 301.3,
    "exp, as on CUDA": lambda m, h, x: (h / 4).exp() * 101.3,
    "a running sum, as on CUDA": lambda m, h, x: h.cumsum(0) * 101.3,
    "a norm, as on CUDA": lambda m, h, x: F.layer_norm(h, [4]) * 101.3,
}


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("name", KEPT)
def test_what_autocast_keeps_in_f32_stays_f32(name):
    def loss(m, x):
        return KEPT[name](m, x @ m.w, x).sin().sum()

    model = Loss(loss, w=nn.Parameter(torch.randint(-2, 3, (4, 4)) / 2), table=torch.randn(4, 4))
    batch = {"x": torch.randint(-4, 5, (8, 4)) / 2}
    trainer = autopar.parallelize(model, batch, amp="bf16")
    assert trainer.step(**batch) == pytest.approx(model(**batch).item(), abs=2e-3)


def test_switching_autocast_off_by_hand_is_refused():
    def loss(m, x):
        torch.set_autocast_enabled("cpu", False)
        return m.a(x).sum()

    with pytest.raises(autopar.Error, match=r"use torch.autocast\(enabled=False\)"):
        autopar.parallelize(Loss(loss, a=nn.Linear(4, 4)), {"x": torch.randn(2, 4)}, amp="bf16")


def test_a_difference_of_long_sums_of_log_probabilities():
    def loss(m, x, y):
        ours, theirs = (
            head(x).float().log_softmax(-1).gather(-1, y).sum((1, 2)) for head in (m.a, m.b)
        )
        return F.softplus(theirs - ours).mean()

    model = Loss(loss, a=nn.Linear(8, 300), b=nn.Linear(8, 300))
    model.b.weight.data = model.a.weight.data + torch.randn(300, 8) / 100
    model.b.bias.data = model.a.bias.data.clone()
    assert_step(model, {"x": torch.randn(2, 300, 8), "y": torch.randint(300, (2, 300, 1))}, 0.01)


def test_a_linear_layer_rounds_once():
    model = Loss(lambda m, x: m.a(x).float().square().sum(), a=nn.Linear(2, 700))
    model.a.weight.data = torch.tensor([256.0, 1]).repeat(700, 1)
    model.a.bias.data = -256.0 + torch.arange(700) % 7
    trainer = autopar.parallelize(model, {"x": torch.ones(3, 2)}, amp="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        wanted = model(x=torch.ones(3, 2)).item()
    assert trainer.step(x=torch.ones(3, 2)) == wanted == 3 * 100 * 140


def test_a_model_may_mix_bf16_and_f32():
    def loss(m, x):
        h = m.base(x) + m.adapter(x.bfloat16())
        return F.mse_loss(F.scaled_dot_product_attention(h, x, x) @ m.adapter.weight, h)

    model = Loss(loss, base=nn.Linear(4, 4).bfloat16(), adapter=nn.Linear(4, 4))
    assert_step(model, {"x": torch.randn(2, 6, 4)}, 0.02)


def test_the_loss_of_a_bf16_model_is_f32():
    model = Loss(lambda m, x, y: F.cross_entropy(m.a(x), y), a=nn.Linear(4, 50)).bfloat16()
    batch = {"x": torch.randn(8, 4).bfloat16(), "y": torch.randint(50, (8,))}
    with torch.autocast("cpu", torch.bfloat16):
        wanted = model(**batch).item()
    got = autopar.parallelize(model, batch, amp="bf16").step(**batch)
    assert got == pytest.approx(wanted, rel=1e-5)


def test_resized_class_ids_are_not_rounded():
    def loss(m, x, y):
        labels = F.interpolate(y[:, None].float(), size=(3, 3))[:, 0].long()
        return F.cross_entropy(m.head(x), labels)

    batch = {"x": torch.randn(2, 4, 3, 3), "y": torch.randint(500, 999, (2, 6, 6))}
    assert_step(Loss(loss, head=nn.Conv2d(4, 1000, 1)), batch, 0.01)


MASKS = {
    "added": lambda s, keep: s + (~keep) * LEAST,
    "subtracted": lambda s, keep: s - (~keep) * -LEAST,
    "filled and scaled": lambda s, keep: s.masked_fill(~keep, LEAST) * 0.5,
    "filled in place": lambda s, keep: s.masked_fill_(~keep, LEAST),
    "chosen and biased": lambda s, keep: torch.where(keep, s, LEAST) + s.tanh(),
    "blended": lambda s, keep: s * keep + (1 - keep.to(s.dtype)) * LEAST,
    "clamped": lambda s, keep: (s + (~keep) * LEAST).clamp(min=LEAST),
    "capped": lambda s, keep: torch.minimum(s, torch.where(keep, -LEAST, LEAST)),
    "transposed": lambda s, keep: s.mT.masked_fill(~keep.mT, LEAST).mT,
    "joined": lambda s, keep: torch.cat(s.masked_fill(~keep, LEAST).chunk(2, -1), -1),
    "centered": lambda s, keep: (t := s.masked_fill(~keep, LEAST)) - t.amax(-1, True).detach(),
    "scaled from bf16": lambda s, keep: s + (s * 0).masked_fill(~keep, 1).detach() * LEAST,
    "of -inf, replaced": lambda s, keep: s.masked_fill(~keep, -torch.inf).nan_to_num(),
}


def masked_batch():
    keep = torch.rand(2, 6, 6) > 0.3
    keep[0, 4:] = False
    return {"x": torch.randn(2, 6, 4), "keep": keep}


@pytest.mark.parametrize("name", MASKS)
def test_the_least_f32_stays_finite(name):
    def loss(m, x, keep):
        return (MASKS[name](m.q(x) @ x.mT, keep).softmax(-1) @ x).square().mean()

    assert_step(Loss(loss, q=nn.Linear(4, 4)), masked_batch(), 0.03, autocast=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_least_f32_stays_finite_as_a_mask_of_attention(dtype):
    def loss(m, x, keep):
        q, k, v = (each.to(dtype) for each in (m.q(x), x, m.v(x)))
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, ~keep * LEAST).float().square().mean()

    model = Loss(loss, q=nn.Linear(4, 4), v=nn.Linear(4, 4))
    assert_step(model, masked_batch(), 0.03, autocast=False)


def test_the_least_f32_stays_finite_as_a_bias():
    def loss(m, x):
        logs = F.linear(x, m.w, m.mask).log_softmax(-1)
        return (logs.exp() * logs).sum()

    mask = nn.Parameter(torch.tensor([0, LEAST, 0, 0]), requires_grad=False)
    model = Loss(loss, w=nn.Parameter(torch.randn(4, 4)), mask=mask)
    assert_step(model, {"x": torch.randn(8, 4)}, 0.03, autocast=False)


SIZES = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False}
DECODERS = {
    "xglm": {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 2},
    "codegen": {"n_embd": 32, "n_layer": 1, "n_head": 4, "rotary_dim": 4, "n_positions": 16},
}


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_with_left_padding(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **DECODERS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids, mask = torch.randint(2, 50, (2, 6)), torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    assert_step(model, batch, 0.05, autocast=False)


def test_a_weight_that_many_products_read_sums_its_gradient_in_f32():
    def loss(m, x):
        return sum((row @ m.w).sum() for row in x.unbind(1))

    model = Loss(loss, w=nn.Parameter(torch.eye(4)))
    assert_step(model, {"x": torch.rand(2, 100, 4) / 8 + 1}, 0.001, autocast=False, mesh={"dp": 2})


def test_a_product_over_dims_that_do_not_merge_sums_in_f32():
    def loss(m, x):
        return (x @ (m.a @ m.b)).sum()

    model = Loss(loss, a=nn.Parameter(torch.rand(2, 4, 4)), b=nn.Parameter(torch.rand(4, 4)))
    assert_step(model, {"x": torch.rand(1024, 2, 8, 4)}, 0.01, autocast=False)


def test_only_the_ops_that_amp_would_round_are_marked(tmp_path):
    def loss(m, x):
        return (F.gelu(m.a(x.tanh())).float() * 3).sin().mean()

    ops = exported_ops(tmp_path, Loss(loss, a=nn.Linear(4, 4)), {"x": torch.randn(2, 4)})
    assert [name for name, lines in ops.items() if "ap.keep_f32" in lines[0]] == ["scale"]
