"""The example Llama at a size of the test's choice, and the flags that split it."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import BINARY, Autopar, Tensors
from ops import IGNORED_LABEL

WRITER = os.environ.get("AUTOPAR_WRITE_LLAMA") or BINARY.parent.parent / "examples/write-llama"


def shards(*rules: str) -> list[str]:
    return [f"--shard={rule}" for rule in rules]


DP = shards("input_ids=dp,_", "labels=dp,_")
CONTEXT = shards("input_ids=_,cp", "labels=_,cp")
TP = shards(
    "*_proj.weight=tp,_",
    "*.o_proj.weight=_,tp",
    "*.down_proj.weight=_,tp",
    "*embed_tokens.weight=tp,_",
    "lm_head.weight=tp,_",
)
# A larger epsilon keeps the update of a gradient near zero from being the sign of its rounding.
ADAMW = ["--optimizer=adamw", "--lr=0.01", "--eps=1e-3", "--clip-norm=1"]


@dataclass(frozen=True)
class Llama:
    layers: int = 2
    hidden: int = 32
    ffn: int = 88
    heads: int = 4
    kv_heads: int = 2
    vocab: int = 100
    seq: int = 12
    batch: int = 8

    def write(self, autopar: Autopar) -> Path:
        sizes = [f"--{name.replace('_', '-')}={size}" for name, size in vars(self).items()]
        return autopar.write(subprocess.check_output([WRITER, *sizes]), "llama.mlir")

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        hidden, keys = self.hidden, self.hidden // self.heads * self.kv_heads
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.ffn, hidden),
            "mlp.up_proj": (self.ffn, hidden),
            "mlp.down_proj": (hidden, self.ffn),
        }
        shapes = {"model.embed_tokens": (self.vocab, hidden), "model.norm": (hidden,)}
        shapes["lm_head"] = (self.vocab, hidden)
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(int(np.prod(shape)) for shape in self.weights.values())

    @property
    def stream_bytes(self) -> int:
        """Of the residual stream."""
        return 4 * self.batch * self.seq * self.hidden

    def inputs(self) -> Tensors:
        """Early rows ignore more labels than late ones, so a mean of means would be wrong."""
        random = np.random.default_rng(0)
        ids, labels = random.integers(self.vocab, size=(2, self.batch, self.seq))
        ignored = random.random(ids.shape) < np.linspace(1, 0, self.batch)[:, None]
        angles = random.uniform(0, 7, (self.seq, self.hidden // self.heads))
        return {
            "input_ids": ids,
            "labels": np.where(ignored, IGNORED_LABEL, labels),
            "rope.cos": np.cos(angles),
            "rope.sin": np.sin(angles),
        } | {
            name: (len(shape) == 1) + random.standard_normal(shape) / np.sqrt(shape[-1])
            for name, shape in self.weights.items()
        }
