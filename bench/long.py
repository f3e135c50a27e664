"""Measures long sequences on the CPU: memory, context parallelism, and a window beside PyTorch.

Run it with the Python that has the package.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import autopar
import torch
import transformers
from commands import first_cores, output_of, pinned_to
from loop import SMALL
from models import pytorch_side
from results import Target, table, table_of_targets

HERE = Path(__file__).parent
COMMAND = Path(sys.executable).with_name("autopar")
LENGTHS = (2048, 4096, 8192, 12288, 20480)
DOCUMENT, WINDOW, ROW = 1000, 512, 16384
LINEAR_SLACK, SPLIT_TARGET, WINDOW_TARGET = 1.1, 1.7, 2.9


def mistral(layers: int, window: int | None) -> Any:
    settings = SMALL | {"num_hidden_layers": layers, "sliding_window": window, "use_cache": False}
    return transformers.MistralForCausalLM(transformers.MistralConfig(**settings))


def text(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(SMALL["vocab_size"], (rows, length))
    return {"input_ids": ids, "labels": ids}


def run_words(folder: Path, model: Any, batch: dict[str, torch.Tensor], steps: int) -> list[object]:
    """The command that trains the model. Its report is report.json in the folder."""
    program, tensors = folder / "model.mlir", folder / "model.safetensors"
    autopar.export(model, batch, program, weights=tensors)
    flags = ["--optimizer=adamw", f"--steps={steps}", f"--report={folder / 'report.json'}"]
    return [COMMAND, "run", program, "--input", tensors, *flags]


def memory(folder: Path, lengths: list[int]) -> Target:
    """The first run of each length fills the cache, so that the C compiler's memory is left out."""
    resident, rows = [], []
    for length in lengths:
        batch = text(1, length) | {"position_ids": (torch.arange(length) % DOCUMENT)[None]}
        words = run_words(folder, mistral(2, WINDOW), batch, 1)
        output_of(*words)
        resident.append(int(output_of(sys.executable, "-B", HERE / "peak_memory.py", *words)))
        planned = json.loads((folder / "report.json").read_text())["ranks"][0]["peak_bytes"]
        rows.append([f"{length:,}", f"{resident[-1] / 1e6:.0f} MB", f"{planned / 1e6:.0f} MB"])
    print(table(["Packed tokens", "Resident", "`peak_bytes`"], rows), end="\n\n")
    middle = len(lengths) // 2
    early, late = (
        (resident[j] - resident[i]) / (lengths[j] - lengths[i])
        for i, j in ((0, middle), (middle, -1))
    )
    measured = f"{early / 1e3:.1f} kB a token up to {lengths[middle]:,}, then {late / 1e3:.1f} kB"
    return Target("memory", "linear in the tokens", measured, late <= LINEAR_SLACK * early)


def split(folder: Path, length: int, rounds: int) -> Target:
    words = run_words(folder, mistral(1, None), text(1, length), 2)
    sides = {1: [], 2: ["--mesh=cp=2"]}
    times: dict[int, list[float]] = {1: [], 2: []}
    losses = []
    for _ in range(rounds):
        for cores, flags in sides.items():
            output_of(*pinned_to(first_cores(cores)), *words, *flags)
            last = json.loads((folder / "report.json").read_text())["steps"][-1]
            times[cores].append(last["seconds"])
            losses.append(last["loss"])
    if not max(losses) - min(losses) <= 1e-4 * max(losses):
        sys.exit(f"the losses differ: {losses}")
    one, two = map(statistics.median, times.values())
    measured = f"{one / two:.2f}x ({two:.2f} s against {one:.2f} s)"
    work = f"`cp=2`, one causal row of {length:,}"
    return Target(work, f"{SPLIT_TARGET}x one core", measured, one / two >= SPLIT_TARGET)


def window(rounds: int) -> Target:
    model, batch = mistral(1, WINDOW), text(2, 4096)
    peer = pytorch_side(copy.deepcopy(model), lambda x: x)
    optimizer = torch.optim.AdamW(model.parameters())
    with autopar.parallelize(model, batch, optimizer=optimizer, mesh={"dp": 2}) as trainer:
        losses = [peer(**batch), trainer.step(**batch)]
        if not max(losses) - min(losses) <= 1e-4 * max(losses):
            sys.exit(f"the losses differ: {losses}")
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            for step, seconds in zip((peer, trainer.step), times, strict=True):
                start = time.perf_counter()
                step(**batch)
                seconds.append(time.perf_counter() - start)
    theirs, own = map(statistics.median, times)
    measured = f"{theirs / own:.2f}x ({own:.2f} s against {theirs:.2f} s)"
    work = f"2 x 4,096 tokens, a window of {WINDOW}"
    return Target(work, f"{WINDOW_TARGET}x PyTorch eager", measured, theirs / own >= WINDOW_TARGET)


def main() -> None:
    parts = ("memory", "split", "window")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    targets = []
    with tempfile.TemporaryDirectory() as folder:
        if "memory" in args.only:
            targets.append(memory(Path(folder), list(LENGTHS)))
        if "split" in args.only:
            targets.append(split(Path(folder), ROW, args.rounds))
    if "window" in args.only:
        targets.append(window(args.rounds))
    print(table_of_targets(targets))


if __name__ == "__main__":
    main()
