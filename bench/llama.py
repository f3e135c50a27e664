"""What all sides of the benchmark share: the sizes, tensors, optimizer and strategies."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

LR, BETAS, EPS, WEIGHT_DECAY = 1e-3, (0.9, 0.95), 1e-8, 0.1
NORM_EPS, ROPE_THETA = 1e-5, 10000.0
ADAMW_FLAGS = (
    f"--optimizer adamw --lr {LR} --betas {BETAS[0]},{BETAS[1]} --eps {EPS}"
    f" --weight-decay {WEIGHT_DECAY}"
)
DP_SHARDS = "--shard input_ids=dp,_ --shard labels=dp,_"
TP_SHARDS = (
    "--shard *_proj.weight=tp,_ --shard *.o_proj.weight=_,tp --shard *.down_proj.weight=_,tp"
    " --shard *embed_tokens.weight=tp,_ --shard lm_head.weight=tp,_"
)
DP = "--mesh dp={ranks} " + DP_SHARDS
TP = "--mesh tp={ranks} " + TP_SHARDS
STRATEGIES = {
    "one": "",
    "dp": DP,
    "tp": TP,
    "zero3": f"{DP} --zero 3 --zero-axis dp",
    "sequence": f"{TP} --sequence-parallel tp",
}
ARGUMENT = re.compile(r'tensor<([\dx]+)x\w+> \{[^}]*ap\.name = "([^"]+)"')
DTYPES = {"F32": "<f4", "I64": "<i8"}

Tensors = dict[str, npt.NDArray[np.generic]]


@dataclass(frozen=True)
class Size:
    """The flags of examples/llama.c."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int
    seq: int
    batch: int

    @property
    def depth(self) -> int:
        return self.hidden // self.heads

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={size}" for name, size in vars(self).items()]

    def weights(self) -> dict[str, tuple[int, ...]]:
        hidden, ffn, kv = self.hidden, self.ffn, self.kv_heads * self.depth
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (kv, hidden),
            "self_attn.v_proj": (kv, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (ffn, hidden),
            "mlp.up_proj": (ffn, hidden),
            "mlp.down_proj": (hidden, ffn),
        }
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (self.vocab, hidden)}
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {"model.norm": (hidden,), "lm_head": (self.vocab, hidden)}
        return {f"{module}.weight": shape for module, shape in shapes.items()}


SMALL = Size(layers=4, hidden=512, ffn=1408, heads=8, kv_heads=4, vocab=8192, seq=256, batch=8)
# Large enough to fill a GPU, in about 30 GB.
LARGE = Size(layers=8, hidden=2048, ffn=7168, heads=16, kv_heads=4, vocab=32000, seq=4096, batch=4)
TINY = Size(layers=4, hidden=64, ffn=160, heads=8, kv_heads=4, vocab=256, seq=32, batch=16)


@dataclass(frozen=True)
class Timing:
    """What a side reports of its steps."""

    losses: list[float]
    seconds: list[float]
    first_step_end: float  # by time.time()

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self)))


def splits_inputs(name: str) -> bool:
    """Whether tensor parallelism cuts this matrix along dim 1, rather than dim 0."""
    return name.endswith((".o_proj.weight", ".down_proj.weight"))


def size_of(shapes: dict[str, tuple[int, ...]]) -> Size:
    """From the shapes of a Llama's arguments."""
    try:
        (batch, seq), (_, depth) = shapes["input_ids"], shapes["rope.cos"]
        vocab, hidden = shapes["lm_head.weight"]
        ffn, kv = (
            shapes[f"model.layers.0.{name}_proj.weight"][0] for name in ("mlp.up", "self_attn.k")
        )
    except (KeyError, ValueError):
        raise SystemExit("not a Llama with the arguments of examples/llama.c") from None
    layers = sum(name.endswith("input_layernorm.weight") for name in shapes)
    return Size(layers, hidden, ffn, hidden // depth, kv // depth, vocab, seq, batch)


def size_of_program(text: str) -> Size:
    arguments = ARGUMENT.findall(text)
    return size_of({name: tuple(map(int, dims.split("x"))) for dims, name in arguments})


def seeded_tensors(size: Size) -> Tensors:
    """A batch, RoPE's tables and fresh weights."""
    random = np.random.default_rng(0)
    ids = random.integers(size.vocab, size=(size.batch, size.seq + 1))
    rates = ROPE_THETA ** -(np.arange(0, size.depth, 2) / size.depth)
    angles = np.outer(np.arange(size.seq), np.tile(rates, 2))
    tensors: Tensors = {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}
    tensors |= {"rope.cos": np.cos(angles), "rope.sin": np.sin(angles)}
    for name, shape in size.weights().items():
        tensors[name] = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)
    return tensors


def save(path: Path, tensors: Tensors) -> None:
    """Writes safetensors, with every float as f32."""
    header, parts, offset = {}, [], 0
    for name, tensor in tensors.items():
        dtype = "F32" if tensor.dtype.kind == "f" else "I64"
        parts.append(tensor.astype(DTYPES[dtype]).tobytes())
        offsets = [offset, offset + len(parts[-1])]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        offset = offsets[1]
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *parts]))


def load(path: Path) -> Tensors:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    body, tensors = memoryview(data)[start:], {}
    for name, entry in json.loads(data[8:start]).items():
        flat = np.frombuffer(body[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
        tensors[name] = flat.reshape(entry["shape"])
    return tensors


def peer_arguments(description: str | None) -> argparse.ArgumentParser:
    """The command line of each peer's script."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tensors", type=Path, help="a safetensors file")
    parser.add_argument("report", type=Path)
    parser.add_argument("--strategy", choices=STRATEGIES, required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--amp", action="store_true", help="bf16 autocast; PyTorch only")
    return parser
