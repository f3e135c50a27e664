"""Trains the Llama of examples/llama.c in JAX, and writes each step's loss and time.

The sizes, weights and batch come from the tensors that autopar is given. The whole step is one
jitted function, which Shardy partitions. Every layout is pinned, as a careful user would pin it.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

Params = dict[str, jax.Array]
State = tuple[Params, Params, Params, jax.Array]  # the weights, both moments and the step


class Llama:
    """On a mesh of `data` x `tp` devices, of which JAX must have just as many."""

    def __init__(
        self, size: llama.Size, data: int, tp: int, zero3: bool = False, sequence: bool = False
    ) -> None:
        self.size, self.zero3 = size, zero3
        self.mesh = Mesh(np.array(jax.devices()).reshape(data, tp), ("data", "tp"))
        self.stream = Spec("data", "tp" if sequence else None, None)
        zero = "data" if zero3 else None
        self.params: dict[str, jax.ShapeDtypeStruct] = {}
        for name, shape in size.weights().items():
            matrix = Spec(zero, "tp") if llama.splits_inputs(name) else Spec("tp", zero)
            spec = Spec(zero) if len(shape) == 1 else matrix
            self.params[name] = self.abstract(shape, jnp.float32, spec)

    def abstract(self, shape: tuple[int, ...], dtype: Any, spec: Spec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

    def pin(self, x: jax.Array, spec: Spec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def loss(self, params: Params, ids: jax.Array, labels: jax.Array) -> jax.Array:
        size, half = self.size, self.size.depth // 2
        angle = jnp.arange(size.seq)[:, None, None] * llama.ROPE_THETA ** (-jnp.arange(half) / half)
        cos, sin = jnp.cos(angle), jnp.sin(angle)

        def weight(module: str) -> jax.Array:
            name = f"{module}.weight"
            stored = self.params[name].sharding.spec
            return self.pin(params[name], Spec(*(None if x == "data" else x for x in stored)))

        def stream(x: jax.Array) -> jax.Array:
            return self.pin(x, self.stream)

        def norm(x: jax.Array, module: str) -> jax.Array:
            scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + llama.NORM_EPS)
            return self.pin(stream(x * scale * weight(module)), Spec("data", None, None))

        def linear(x: jax.Array, module: str) -> jax.Array:
            def apply(x: jax.Array) -> jax.Array:
                return jnp.einsum("bsi,oi->bso", x, weight(module))

            # Under ZeRO-3, the backward pass gathers the weight again.
            return jax.checkpoint(apply)(x) if self.zero3 and module != "lm_head" else apply(x)

        def column(x: jax.Array, module: str) -> jax.Array:
            return self.pin(linear(x, module), Spec("data", None, "tp"))

        def row(x: jax.Array, module: str) -> jax.Array:
            return stream(linear(self.pin(x, Spec("data", None, "tp")), module))

        def rope(x: jax.Array) -> jax.Array:
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        x = stream(weight("model.embed_tokens")[ids])
        for index in range(size.layers):
            scope = f"model.layers.{index}"
            y = norm(x, f"{scope}.input_layernorm")
            q, k, v = (
                column(y, f"{scope}.self_attn.{name}_proj").reshape(*ids.shape, -1, size.depth)
                for name in "qkv"
            )
            y = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
            x = stream(x + row(y.reshape(x.shape), f"{scope}.self_attn.o_proj"))
            y = norm(x, f"{scope}.post_attention_layernorm")
            y = jax.nn.silu(column(y, f"{scope}.mlp.gate_proj")) * column(y, f"{scope}.mlp.up_proj")
            x = stream(x + row(y, f"{scope}.mlp.down_proj"))
        logits = column(norm(x, "model.norm"), "lm_head")
        picked = jnp.sum(logits * jax.nn.one_hot(labels, size.vocab), -1)
        return jnp.mean(jax.nn.logsumexp(logits, -1) - picked)

    def step(self, state: State, ids: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
        params, first, second, step = state
        loss, grads = jax.value_and_grad(self.loss)(params, ids, labels)
        (b1, b2), step = llama.BETAS, step + 1
        first = {name: b1 * first[name] + (1 - b1) * g for name, g in grads.items()}
        second = {name: b2 * second[name] + (1 - b2) * g * g for name, g in grads.items()}
        c1, c2, decay = 1 - b1**step, 1 - b2**step, 1 - llama.LR * llama.WEIGHT_DECAY
        params = {
            name: p * decay
            - llama.LR * (first[name] / c1) / (jnp.sqrt(second[name] / c2) + llama.EPS)
            for name, p in params.items()
        }
        return (params, first, second, step), loss

    def lower(self) -> jax.stages.Lowered:
        state = (self.params, self.params, self.params, self.abstract((), jnp.float32, Spec()))
        ids = self.abstract((self.size.batch, self.size.seq), jnp.int32, Spec("data"))
        results = jax.tree.map(lambda array: array.sharding, (state, state[3]))
        return jax.jit(self.step, donate_argnums=0, out_shardings=results).lower(state, ids, ids)


def train(args: argparse.Namespace) -> llama.Timing:
    tensors = llama.load(args.tensors)
    size = llama.size_of({name: tensor.shape for name, tensor in tensors.items()})
    data, tp = (1, args.ranks) if args.strategy in ("tp", "sequence") else (args.ranks, 1)
    model = Llama(size, data, tp, args.strategy == "zero3", args.strategy == "sequence")
    step = model.lower().compile()
    weights = {name: tensors[name].copy() for name in model.params}
    first, second = (jax.tree.map(np.zeros_like, weights) for _ in range(2))
    batch = [tensors[name].astype(np.int32) for name in ("input_ids", "labels")]
    inputs = ((weights, first, second, np.float32(0)), *batch)
    state, ids, labels = jax.device_put(inputs, step.input_shardings[0])
    del tensors, weights, first, second, inputs
    losses, seconds, ends = [], [], []
    for _ in range(args.steps):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, ids, labels))
        seconds.append(time.perf_counter() - start)
        ends.append(time.time())
        losses.append(float(loss))
    return llama.Timing(losses, seconds, ends[0])


def main() -> None:
    args = llama.peer_arguments(__doc__).parse_args()
    jax.config.update("jax_platforms", args.device)
    if args.device == "cpu":
        jax.config.update("jax_num_cpu_devices", args.ranks)
    else:
        jax.config.update("jax_default_matmul_precision", "highest")  # not TF32
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(args.ranks))))
    train(args).write(args.report)


if __name__ == "__main__":
    main()
