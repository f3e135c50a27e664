"""What both sides of the benchmark share: the sizes, tensors, optimizer and strategies."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

LR, BETAS, EPS, WEIGHT_DECAY = 1e-3, (0.9, 0.95), 1e-8, 0.1
NORM_EPS, ROPE_THETA = 1e-5, 10000.0
SMALL = {
    "layers": 4,
    "hidden": 512,
    "ffn": 1408,
    "heads": 8,
    "kv-heads": 4,
    "vocab": 8192,
    "seq": 256,
    "batch": 8,
}
ADAMW_FLAGS = (
    f"--optimizer adamw --lr {LR} --betas {BETAS[0]},{BETAS[1]} --eps {EPS}"
    f" --weight-decay {WEIGHT_DECAY}"
)
DP = "--mesh dp={ranks} --shard input_ids=dp,_ --shard labels=dp,_"
TP = (
    "--mesh tp={ranks} --shard *_proj.weight=tp,_ --shard *.o_proj.weight=_,tp"
    " --shard *.down_proj.weight=_,tp --shard *embed_tokens.weight=tp,_ --shard lm_head.weight=tp,_"
)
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
class Timing:
    losses: list[float]
    seconds: list[float]


def seeded_tensors(program: str) -> Tensors:
    """A batch, RoPE's tables and fresh weights for the arguments of a Llama program."""
    shapes = {name: tuple(map(int, dims.split("x"))) for dims, name in ARGUMENT.findall(program)}
    if not {"input_ids", "labels", "rope.cos", "rope.sin", "lm_head.weight"} <= shapes.keys():
        raise SystemExit("the program is not a Llama with the arguments of examples/llama.c")
    (batch, seq), (_, depth) = shapes["input_ids"], shapes["rope.cos"]
    random = np.random.default_rng(0)
    ids = random.integers(shapes["lm_head.weight"][0], size=(batch, seq + 1))
    angles = np.outer(np.arange(seq), np.tile(ROPE_THETA ** -(np.arange(0, depth, 2) / depth), 2))
    tensors: Tensors = {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}
    tensors |= {"rope.cos": np.cos(angles), "rope.sin": np.sin(angles)}
    for name, shape in shapes.items():
        if name.endswith(".weight"):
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
