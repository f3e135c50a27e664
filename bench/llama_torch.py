"""Trains the Llama of examples/llama.c in PyTorch, and writes each step's loss and time.

The sizes, weights and batch come from the tensors that autopar is given. Each rank is a process,
with one core and gloo on the CPU, or with one GPU and NCCL.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import llama
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.multiprocessing.spawn import start_processes
from torch.nn import functional

Weights = Callable[[str], nn.Parameter]


def linear(weight: nn.Parameter) -> nn.Linear:
    module = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = weight
    return module


def norm(weight: nn.Parameter) -> nn.RMSNorm:
    module = nn.RMSNorm(weight.shape[0], llama.NORM_EPS, device="meta")
    module.weight = weight
    return module


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self, weights: Weights, scope: str) -> None:
        super().__init__()
        self.attention_norm = norm(weights(f"{scope}.input_layernorm"))
        self.mlp_norm = norm(weights(f"{scope}.post_attention_layernorm"))
        self.q, self.k, self.v, self.o = (
            linear(weights(f"{scope}.self_attn.{name}_proj")) for name in "qkvo"
        )
        self.gate, self.up, self.down = (
            linear(weights(f"{scope}.mlp.{name}_proj")) for name in ("gate", "up", "down")
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = self.attention_norm(x)
        heads = (-1, 2 * cos.shape[-1])
        q, k, v = (w(y).unflatten(-1, heads).transpose(1, 2) for w in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(
            rope(q, cos, sin), rope(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(y.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return torch.add(x, self.down(functional.silu(self.gate(y)) * self.up(y)))


class Llama(nn.Module):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()

        def weights(module: str) -> nn.Parameter:
            return nn.Parameter(tensors[f"{module}.weight"])

        layers = sum(name.endswith("input_layernorm.weight") for name in tensors)
        table = tensors["model.embed_tokens.weight"]
        self.embed = nn.Embedding(table.shape[0], table.shape[1], _weight=table)
        self.layers = nn.ModuleList(Layer(weights, f"model.layers.{i}") for i in range(layers))
        self.norm, self.head = norm(weights("model.norm")), linear(weights("lm_head"))
        self.cos, self.sin = (
            tensors[name].chunk(2, -1)[0].contiguous() for name in ("rope.cos", "rope.sin")
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        logits: Tensor = self.head(self.norm(x))
        return logits


def split_tensors(model: Llama, mesh: DeviceMesh, sequence: bool) -> None:
    """Megatron's plan, tuned: each norm's output is one DTensor, so that the input gradients of
    q, k and v share an all-reduce."""
    stream = Shard(1) if sequence else Replicate()

    def share(_module: nn.Module, _inputs: Any, y: Tensor) -> DTensor:
        if not isinstance(y, DTensor):
            y = DTensor.from_local(y, mesh, [stream], run_check=False)
        return y.redistribute(placements=[Replicate()]) if sequence else y

    plan: dict[str, ParallelStyle] = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "head": ColwiseParallel(use_local_output=False),
    }
    plan |= {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel(output_layouts=stream) for name in ("o", "down")}
    if sequence:
        plan |= {name: SequenceParallel() for name in ("norm", "layers.*.*_norm")}
    parallelize_module(model, mesh, plan)
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.register_forward_hook(share)


def build_step(args: argparse.Namespace, rank: int) -> Callable[[], Tensor]:
    arrays = llama.load(args.tensors)
    tensors = {name: torch.tensor(array, device=args.device) for name, array in arrays.items()}
    mesh = init_device_mesh(args.device, (args.ranks,))
    whole = Llama(tensors)
    model: nn.Module = whole
    ids, labels = tensors["input_ids"], tensors["labels"]
    splits_logits = args.strategy in ("tp", "sequence")
    if splits_logits:
        split_tensors(whole, mesh, sequence=args.strategy == "sequence")
    else:
        ids, labels = ids.chunk(args.ranks)[rank], labels.chunk(args.ranks)[rank]
    cross_entropy: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy
    if args.compile:
        for layer in whole.layers:
            layer.compile()
        cross_entropy = cross_entropy if splits_logits else torch.compile(cross_entropy)
    if args.strategy == "dp":
        model = nn.parallel.DistributedDataParallel(whole, gradient_as_bucket_view=True)
    if args.strategy == "zero3":
        for module in (whole.embed, *whole.layers, whole):
            fully_shard(module, mesh=mesh, reshard_after_forward=module is not whole)

    # The fused AdamW refuses a group that mixes DTensors with plain tensors.
    groups: dict[bool, list[Tensor]] = {}
    for weight in model.parameters():
        groups.setdefault(isinstance(weight, DTensor), []).append(weight)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups.values()],
        llama.LR,
        llama.BETAS,
        llama.EPS,
        llama.WEIGHT_DECAY,
        fused=True,
    )

    def step() -> Tensor:
        with loss_parallel() if splits_logits else contextlib.nullcontext():
            with torch.autocast(args.device, torch.bfloat16, enabled=args.amp):
                loss = cross_entropy(model(ids).flatten(0, 1), labels.flatten())
            torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return (loss.full_tensor() if isinstance(loss, DTensor) else loss).detach()

    return step


def train(rank: int, args: argparse.Namespace, store: str) -> None:
    on_gpu = args.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    else:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", f"file://{store}", rank=rank, world_size=args.ranks
    )

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        if args.ranks > 1:
            dist.barrier()
        return time.perf_counter()

    step = build_step(args, rank)
    losses, seconds, ends = [], [], []
    for _ in range(args.steps):
        start = now()
        losses.append(step())
        seconds.append(now() - start)
        ends.append(time.time())
    means = torch.stack(losses) / args.ranks
    dist.all_reduce(means)
    if rank == 0:
        llama.Timing(means.tolist(), seconds, ends[0]).write(args.report)
    # Tearing down gloo can hang once the other ranks have gone, so a finished rank just leaves.
    dist.barrier()
    os._exit(0)


def main() -> None:
    parser = llama.peer_arguments(__doc__)
    parser.add_argument("--compile", action="store_true", help="each layer, and an unsplit loss")
    args = parser.parse_args()
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1"
    )
    with tempfile.TemporaryDirectory() as folder:
        start: Callable[..., object] = start_processes
        start(train, (args, f"{folder}/store"), args.ranks)


if __name__ == "__main__":
    main()
