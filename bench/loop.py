"""Measures the Python package in a real loop: batches of changing lengths, and loading from files.

Run it with the Python that has the package. docs/performance.md gives the method.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import autopar
import torch
import transformers
from results import Target, table_of_targets

SMALL = {"vocab_size": 8192, "hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2}
# Few layers, so that the weights and not the compiler decide the memory.
LARGE = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
}
LARGE |= {"num_attention_heads": 16}
PROCESSES = 4


def llama(sizes: dict[str, int]) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


def tokens(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(SMALL["vocab_size"], (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def lengths(folder: Path) -> list[Target]:
    os.environ["AUTOPAR_CACHE_DIR"] = str(folder / "empty cache")
    twin = copy.deepcopy(model := llama(SMALL))
    batches = [tokens(4, 200 + 3 * (7 * i % 40)) for i in range(60)]
    times, losses = [time.perf_counter()], []
    optimizer = torch.optim.AdamW(model.parameters())
    with autopar.parallelize(model, batches[0], optimizer=optimizer, mesh={"dp": 2}) as trainer:
        for batch in batches:
            losses.append(trainer.step(**batch))
            times.append(time.perf_counter())
        on_ranks = sum(x["seconds"] for x in trainer.report()["steps"][42:])
    optimizer, start = torch.optim.AdamW(twin.parameters(), fused=True), time.perf_counter()
    for batch, loss in zip(batches, losses, strict=True):
        wanted = twin(**batch).loss
        wanted.backward()
        optimizer.step()
        optimizer.zero_grad()
        if abs(loss - wanted.item()) > 1e-2:
            sys.exit(f"the losses differ: {loss} and {wanted.item()}")
    eager, own = time.perf_counter() - start, times[-1] - times[0]
    # Batches 42 to 59 have the lengths of batches 2 to 19.
    new, known = times[20] - times[2], times[60] - times[42]
    whole = f"{eager / own:.2f}: {eager:.0f} s and {own:.0f} s"
    whole += f", of which the first two batches take {times[2] - times[0]:.0f}"
    return [
        Target(
            "sixty batches of forty lengths", "eager's time over ours, 1.0", whole, eager >= own
        ),
        Target(
            "a step at a new length", "at most two steps", f"{new / known:.2f}", new <= 2 * known
        ),
        Target(
            "the checks and the feeding around a step",
            "under 1% of it",
            f"{known / on_ranks - 1:.1%}: {(known - on_ranks) / 18 * 1e3:.1f} ms",
            known < 1.01 * on_ranks,
        ),
    ]


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(x.split()[1]) for x in lines if x.startswith("VmHWM")) * 1024


def load_in_one_process(folder: Path) -> None:
    """Its own memory is what it has once it has run a tiny model in the same way."""

    def run(sizes: dict[str, int], **source: Any) -> tuple[int, int]:
        with torch.device("meta"):
            model = llama(sizes)
        optimizer, batch = torch.optim.SGD(model.parameters()), tokens(PROCESSES, 16)
        strategy = {"mesh": {"dp": PROCESSES}, "zero": 3, **source}
        with autopar.parallelize(model, batch, optimizer=optimizer, **strategy) as trainer:
            trainer.step(**batch)
            trainer.save_pretrained(folder / "saved")
            return trainer.rank, trainer.report(trainer.rank)["ranks"][0]["peak_bytes"]

    torch.manual_seed(0)
    run(SMALL | {"hidden_size": 12, "intermediate_size": 8})
    own = peak_bytes()
    rank, planned = run(LARGE, weights=folder / "source")
    (folder / f"{rank}.json").write_text(json.dumps([peak_bytes(), own, planned]))


def loading(folder: Path) -> list[Target]:
    model = llama(LARGE)
    model.save_pretrained(folder / "source")
    sizes = [x.nbytes for x in model.parameters()]
    del model
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(PROCESSES)]
    subprocess.run([*launcher, sys.executable, __file__, "--process-in", folder], check=True)
    figures = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(PROCESSES)]
    peak, own, planned = max(figures, key=lambda x: x[0] - x[1] - x[2])
    work = f"load {sum(sizes) / 1e6:.0f} MB on {PROCESSES} processes, step and save"
    target = f"{planned / 1e6:.0f} MB planned, {own / 1e6:.0f} its own, "
    target += f"{max(sizes) / 1e6:.0f} the largest tensor"
    return [
        Target(work, target, f"{peak / 1e6:.0f} MB at most", peak <= planned + own + max(sizes))
    ]


def main() -> None:
    parts = {"lengths": lengths, "loading": loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--process-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.process_in:
        return load_in_one_process(args.process_in)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        chosen = [parts[args.only]] if args.only else parts.values()
        print(table_of_targets([x for part in chosen for x in part(Path(folder))]))


if __name__ == "__main__":
    main()
