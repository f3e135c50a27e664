#!/usr/bin/env python3
"""Predicts a step of Llama 8B on eight H100s, by playing its plan's two streams at assumed rates.

Nothing runs on a GPU. docs/performance.md gives the method.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import llama
from commands import output_of
from results import table

RANKS = 8
LLAMA_8B = llama.Size(32, 4096, 14336, heads=32, kv_heads=8, vocab=128256, seq=4096, batch=64)
OPTIONS = (
    f"optimizer=adamw mesh=dp={RANKS} shard=input_ids=dp,_ shard=labels=dp,_ zero=3 zero-axis=dp"
    " micro-batches=4 clip-norm=1 amp=bf16 target=cuda"
)
PEAK_FLOPS, PRODUCT_FLOPS, MEMORY_BYTES, NCCL_BYTES = 989e12, 798e12, 3e12, 360e9
# For each element of q and each key, with half of the keys hidden; and the rate.
ATTENTION = {"attention": (2, 550e12), "attention_backward": (5, 450e12)}
BUFFER = re.compile(r"(%\d+) = plan\.buffer .*?bytes (\d+).*tensor<(?:\d+x)*[a-z]+(\d+)")


def unrolled(lines: list[str]) -> Iterator[str]:
    at = 0
    while at < len(lines):
        if loop := re.match(r"( *)plan\.loop (\d+)", lines[at]):
            end = lines.index(loop[1] + "}", at)
            yield from lines[at + 1 : end] * int(loop[2])
            at = end
        else:
            yield lines[at]
        at += 1


@dataclass
class Step:
    buffers: dict[str, tuple[int, int]]  # bytes, and bits of an element
    clocks: dict[str, float] = field(default_factory=lambda: {"compute": 0, "communication": 0})
    events: dict[str, float] = field(default_factory=dict)
    busy: dict[str, float] = field(default_factory=dict)
    flops: float = 0

    def cost(self, op: str, line: str) -> tuple[str, float]:
        tensors = [self.buffers[name] for name in re.findall(r"%\d+", line) if name in self.buffers]
        elements = [8 * size / bits for size, bits in tensors]
        if op == "launch":
            moved = re.search(r"moves (\d+)", line)
            return "generated kernels", int(moved[1]) / MEMORY_BYTES if moved else 0
        if op == "cublas.gemm":
            self.flops += (flops := 2 * math.sqrt(math.prod(elements)))
            return "products", flops / PRODUCT_FLOPS
        if op == "call":
            factor, rate = ATTENTION[line.split('"')[1]]
            self.flops += (flops := factor * elements[0] * LLAMA_8B.seq)
            return "attention", flops / rate
        passes = 2 if op == "nccl.all_reduce" else 1
        whole = max(size for size, _ in tensors[:2])
        return "collectives", passes * whole * (RANKS - 1) / RANKS / NCCL_BYTES

    def play(self, line: str) -> None:
        found = re.search(r'plan\.(\S+) (?:event (\d+))?.*on "(\w+)"', line)
        if not found:
            return
        op, event, stream = found.groups()
        if op == "record":
            self.events[event] = self.clocks[stream]
        elif op == "wait":
            self.clocks[stream] = max(self.clocks[stream], self.events.get(event, 0))
        else:
            kind, seconds = self.cost(op, line)
            self.busy[kind] = self.busy.get(kind, 0) + seconds
            self.clocks[stream] += seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    build = parser.parse_args().build
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "llama.mlir"
        program.write_text(output_of(build / "examples/write-llama", *LLAMA_8B.flags()))
        plan = output_of(build / "tools/autopar-opt", program, f"--ap-pipeline={OPTIONS}")
    step = Step({name: (int(size), int(bits)) for name, size, bits in BUFFER.findall(plan)})
    for line in unrolled(plan[plan.index("plan.program") :].splitlines()):
        step.play(line)
    seconds, serial = max(step.clocks.values()), sum(step.busy.values())
    hidden = serial - seconds
    rows = step.busy | {"hidden behind compute": -hidden, "the step": seconds}
    print(table(["Predicted", "Seconds"], [[name, f"{each:.2f}"] for name, each in rows.items()]))
    shares = [step.flops / PEAK_FLOPS / each for each in (seconds, serial)]
    print("\nThat is {:.0%} of the GPUs' peak, and {:.0%} with no overlap.".format(*shares))


if __name__ == "__main__":
    main()
