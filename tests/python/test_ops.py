"""The results and gradients of PyTorch's ops, whole and on operands that are split.

One model holds every sample. Each result is multiplied by a parameter, whose gradient it then is.
"""

import copy
import math

import autopar
import pytest
import torch
from eager import Samples
from torch.nn import functional as F

IDS = torch.tensor([[4, 0, 4], [2, 2, 1], [3, 0, 0]])
LABELS = torch.tensor([[4, -100, 0], [2, 2, 1], [1, 3, -100]])
SEEN = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]]).bool()
EDGES = torch.tensor([-200, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 6, 200])
POSITIVE = torch.linspace(0.1, 3, 12).reshape(3, 4)
CHANCES = torch.tensor([0, 1e-9, 0.3, 0.9, 1])
M, CUBE, IMAGE, Q, KV = (3, 4), (3, 4, 5), (3, 4, 7, 6), (3, 4, 4, 2), (3, 2, 4, 2)
sdpa = F.scaled_dot_product_attention


def written_in_place(x, y):
    x = x.clone()
    x[:, 1] += y[:, 0]
    x[1:, 2:].mul_(y[:2, :2])
    x[0, 1::2] = y[2, :2]
    x.t()[0].zero_()
    x[y > 0.5] = 2.0
    return x.relu_()


def without_gradients(x):
    with torch.no_grad():
        first = x.exp()
    with torch.inference_mode():
        second = x.sin()
    return x * first + second + x.data * x + x.detach() * x


def hand_written_rms_norm(x, weight):
    return x / (x.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() * (1 + weight)


def future(size):
    return torch.full((size, size), -math.inf).triu(1)


# A function and its operands. A shape stands for random floats.
SAMPLES = {
    **{
        name: (getattr(torch, name), M)
        for name in "neg exp tanh sigmoid sin cos tan sinh cosh erf exp2 square".split()
    },
    **{
        name: (getattr(torch, name), POSITIVE)
        for name in "log log2 log10 sqrt rsqrt reciprocal".split()
    },
    **{name: (getattr(torch, name), EDGES) for name in "abs sign floor ceil round trunc".split()},
    **{
        name: (getattr(F, name), EDGES)
        for name in (
            "relu relu6 gelu silu mish elu selu leaky_relu softplus softsign hardtanh logsigmoid"
        ).split()
    },
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), EDGES),
    "glu": (F.glu, M),
    "hardswish": (F.hardswish, M),
    "log1p": (lambda x: torch.log1p(x * 1e-6) * 1e6 + torch.log1p(x), POSITIVE),
    "expm1": (lambda x: torch.expm1(x * 1e-6) * 1e6 + torch.expm1(x), M),
    "arithmetic": (
        lambda x, y: (1 - x) * y / 3 + torch.sub(x, y, alpha=2) + 2 / (y * y + 1),
        M,
        (4,),
    ),
    "powers": (lambda x: x**2.5 + x**-3 + x**0 + 2**x + x ** x.flip(0), POSITIVE),
    "signed powers": (lambda x: x.abs() ** 1.5 + x ** torch.arange(10).remainder(4), EDGES / 100),
    "extremes": (lambda x, y: torch.maximum(x, y) + 2 * torch.min(x, y), M, (3, 1)),
    "clamp": (lambda x: x.clamp(-1, 1.5) + x.clamp(min=0), EDGES),
    "logic": (lambda x, s: ((x > 0) & s | ~s ^ (x <= -1)) + x.isnan() + x.isinf(), M, SEEN),
    "where": (lambda x, s: torch.where(s, x, 2.0).masked_fill(x > 1, -3), M, SEEN),
    "integers": (lambda i: (i * 3 - 5).abs() + (i > 1.5) + i.int().clamp(max=2) + i / 2, IDS),
    "casts": (lambda x: (x * 3).long() + x.bool() + x.to(torch.bfloat16).float(), EDGES),
    "in place": (written_in_place, M, M),
    "without gradients": (without_gradients, M),
    "views": (lambda x: x.transpose(0, 2).reshape(10, 6).t().reshape(4, 15).t(), CUBE),
    "heads": (lambda x: x.view(3, 2, 2, 5).permute(1, 3, 0, 2)[1].flatten(0, 1)[None], CUBE),
    "slices": (lambda x: x[1:, -3::2, 1::3] + x[-1, :2, :2], CUBE),
    "split": (lambda x: torch.stack([part.sum(-1) for part in x.split(2, -1)], 1), CUBE),
    "cat": (
        lambda x: torch.cat([x, x[:, :0], *x.unbind(1)[0][None, :, None].repeat(60, 1, 1)], 1),
        M,
    ),
    "repeat": (lambda x: x.repeat(2, 1, 3).repeat_interleave(2, 1), M),
    "pad": (
        lambda x: F.pad(x, (2, -1, 0, 1), value=3) + F.pad(x, (1, 0, 1, 0), mode="reflect"),
        CUBE,
    ),
    "roll": (lambda x: x.roll(1, 1).flip(0, 2).tril(), CUBE),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=0), (5, 4), IDS),
    "gather": (lambda x, i: x.gather(1, i) + x.gather(1, i[:, :1]), (4, 5), IDS),
    "scatter": (lambda x, i: x.scatter(1, i[:, :1], 2.0).scatter_add(1, i, x[:, :3]), (3, 5), IDS),
    "one_hot": (lambda i: F.one_hot(i, 5), IDS),
    "index rows": (lambda x, i: x[:, i - 2], CUBE, IDS),
    "index apart": (lambda x, i: x[i[1], :, i], CUBE, IDS),
    "index by batch": (lambda x, i: x[torch.arange(3), i[1]], CUBE, IDS),
    "index_select": (lambda x, i: x.index_select(2, i[0]), CUBE, IDS),
    "sums": (
        lambda x: x.sum() + x.mean((0, 2)) + x.amax((0, 2)) + x.min() + x.cumsum(1)[0, :, 0],
        CUBE,
    ),
    "any": (lambda s: s.any(1) * 2 + s.all(1) + s.sum(1), SEEN),
    "ties": (lambda x: x.max(1).values + 2 * x.min(1)[0] + x.argmin(1) + x.argmax(), SEEN.float()),
    "topk": (lambda x: sum(x.topk(2, 1)) + x.topk(2, 1, largest=False)[0], CUBE),
    "a dim of a scalar": (
        lambda x, i: (
            x.sum().topk(1)[0]
            + x[0, 1].gather(0, i[0, 1:2]) * x[0].gather(0, i[1, 0])
            + x[1, 1].index_select(0, i[0, 1]).flip(0)
            + x[2, 2].scatter_add(0, i[0, 1], x[2, 0] * 3)
            + x[2, 1].scatter(0, i[0, 1], 2.0)
            + x[1, 2].softmax(0) * x[1, 3].cumsum(0)
        ),
        M,
        IDS,
    ),
    "variance": (lambda x: x.var(1) + x.std(1, unbiased=False) + torch.var_mean(x)[0], CUBE),
    "norms": (lambda x: x.norm(dim=1) + x.norm(1, 1) + x.norm(math.inf, 1), SEEN * POSITIVE),
    "normalize": (lambda x, y: F.normalize(x) * F.cosine_similarity(x, y)[:, None], M, M),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(0) + x.logsumexp(2, keepdim=True), CUBE),
    "matmul": (lambda x, y: x @ y.mT + (x @ y[0, 0])[..., None] + y[0, 0] @ y[1, 1], CUBE, CUBE),
    "outer": (lambda x, y: x @ y, (3, 4, 1), (1, 5)),
    "linear": (lambda x, w, b: F.linear(x.transpose(0, 1), w, b), CUBE, (2, 5), (2,)),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=3), (5,), M, (4, 5)),
    "einsum": (lambda x, y: torch.einsum("bij,kj,ki->bk", x, y, y[:, :4]), CUBE, (2, 5)),
    "layer_norm": (lambda x, w: F.layer_norm(x, (4, 5), w) + F.layer_norm(x, (5,)), CUBE, (4, 5)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (5,), w) + hand_written_rms_norm(x, w), CUBE, (5,)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w) + F.instance_norm(x), IMAGE, (4,)),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, w, training=True), IMAGE, (4,)),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=2, groups=4), CUBE, (8, 1, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2)), IMAGE, (2, 4, 3, 2), (2,)),
    "patches": (lambda x, w: F.conv2d(x, w, stride=3, groups=2), IMAGE, (4, 2, 3, 3)),
    "max_pool": (lambda x: F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True) + x.sum(), IMAGE),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), CUBE),
    "avg_pool": (
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        IMAGE,
    ),
    "pool_channels_last": (lambda x: F.adaptive_avg_pool1d(x.transpose(1, 2), 1), CUBE),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 1.5)), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, (5, 9), mode="bilinear", align_corners=True), IMAGE),
    "bicubic": (lambda x: F.interpolate(x, scale_factor=(1.3, 2), mode="bicubic"), IMAGE),
    "causal": (
        lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
        Q,
        KV,
        KV,
    ),
    "masked": (lambda q, k, s: sdpa(q, k, k, s[:, None, None] & (future(4) == 0)), Q, Q, SEEN),
    "windowed": (lambda q, k: sdpa(q, k, k, future(4) + future(4).triu(2).t()), Q, Q),
    "biased": (lambda q, k, bias: sdpa(q, k, k, bias + future(4)), (3, 4, 2), (3, 4, 2), (4, 4)),
    "unfused": (
        lambda q, k, v, s: sdpa(q, k, v, s[:, None, None], enable_gqa=True),
        *(Q, KV, (3, 2, 4, 3), SEEN),
    ),
    "cross_entropy": (lambda x, i: F.cross_entropy(x, i, ignore_index=2), (3, 5, 3), IDS),
    "smoothed": (
        lambda x, i: F.cross_entropy(x, i, torch.arange(1.0, 6), label_smoothing=0.2),
        *((3, 5, 3), LABELS),
    ),
    "unreduced": (
        lambda x, i: F.cross_entropy(
            x.transpose(0, 1).flatten(0, 1), i.flatten(), reduction="none"
        ),
        *((3, 3, 5), LABELS),
    ),
    "summed": (lambda x, i: F.cross_entropy(x, i, reduction="sum"), (3, 5, 3), LABELS),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1), M, M),
    "nll_loss": (lambda x, i: F.nll_loss(x.log_softmax(1), i), (3, 5, 3), LABELS),
    **{
        name: (getattr(F, name), M, M)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
    },
    "kl_div": (lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"), M, M),
    "bce": (lambda p: F.binary_cross_entropy(p, CHANCES.flip(0), reduction="none"), CHANCES),
    "bce_with_logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, (EDGES < 1).float()),
        EDGES,
    ),
}


@pytest.fixture(scope="module", params=["whole", "split"])
def gradients(request):
    """Ours and PyTorch's, by parameter."""
    torch.manual_seed(0)
    model = Samples(SAMPLES)
    twin = copy.deepcopy(model)
    twin(**twin.inputs).backward()
    tensors = dict(model.named_parameters()) | model.inputs
    shard = {
        name: [{0: "a", x.dim() - 1: "b"}.get(dim) for dim in range(x.dim())]
        for name, x in tensors.items()
        if not name.startswith("probes")
    }
    strategy = {"mesh": {"a": 2, "b": 2}, "shard": shard} if request.param == "split" else {}
    trainer = autopar.parallelize(model, model.inputs, optimizer="none", **strategy)
    trainer.step(**model.inputs)
    return trainer.gradients(), {name: x.grad for name, x in twin.named_parameters()}


@pytest.mark.filterwarnings("ignore::autopar.LayoutWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_result_and_gradients(gradients, name):
    got, wanted = gradients
    for key in [f"probes.{name}", *(f"weights.{name} {i}" for i in range(len(SAMPLES[name]) - 1))]:
        torch.testing.assert_close(
            got.get(key),
            wanted.get(key),
            rtol=1e-4,
            atol=1e-5,
            msg=lambda text, k=key: f"{k}: {text}",
        )
