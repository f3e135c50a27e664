#!/usr/bin/env python3
"""Times a Llama's training step under autopar and under PyTorch eager, and prints the ratios.

Both get the same weights, batch, optimizer and strategy, and take turns, so that a change in the
machine's speed touches both. Their losses must agree. An environment for --peer-python:

    python3 -m venv peer && peer/bin/pip install torch numpy
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import llama
import numpy as np
from llama import Timing

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("AUTOPAR_BUILD_DIR") or HERE.parent / "build")
# PyTorch's DDP rebuilds its buckets in its second step.
WARM_UP_STEPS = 2
LOSS_TOLERANCE = 1e-4


def output_of(*words: object) -> str:
    command = [str(word) for word in words]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{shlex.join(command)} failed:\n{error.stderr}") from None


@dataclass(frozen=True)
class Bench:
    args: argparse.Namespace
    folder: Path

    def prepare(self) -> None:
        sizes = [f"--{name}={size}" for name, size in llama.SMALL.items()]
        given = self.args.program
        text = given.read_text() if given else output_of(BUILD / "examples/write-llama", *sizes)
        (self.folder / "llama.mlir").write_text(text)
        tensors = llama.seeded_tensors(text)
        llama.save(self.folder / "tensors.safetensors", tensors)

    def ranks(self, strategy: str) -> int:
        return 1 if strategy == "one" else int(self.args.ranks)

    def time_autopar(self, strategy: str) -> Timing:
        # PyTorch's ranks have one core each, and autopar would share out all that it finds.
        cores = sorted(os.sched_getaffinity(0))[: self.ranks(strategy)]
        pinned = ["taskset", "-c", ",".join(map(str, cores))] if self.args.device == "cpu" else []
        report = output_of(
            *pinned,
            *(self.args.autopar, "run", self.folder / "llama.mlir", "--json"),
            *("--input", self.folder / "tensors.safetensors", "--target", self.args.device),
            *("--steps", WARM_UP_STEPS + self.args.steps),
            *llama.ADAMW_FLAGS.split(),
            *llama.STRATEGIES[strategy].format(ranks=self.ranks(strategy)).split(),
        )
        steps = json.loads(report)["steps"]
        return Timing([step["loss"] for step in steps], [step["seconds"] for step in steps])

    def time_pytorch(self, strategy: str) -> Timing:
        report = self.folder / "peer.json"
        output_of(
            *(self.args.peer_python, "-B", HERE / "llama_torch.py"),
            *(self.folder / "tensors.safetensors", report, "--strategy", strategy),
            *("--ranks", self.ranks(strategy), "--device", self.args.device),
            *("--steps", WARM_UP_STEPS + self.args.steps),
        )
        return Timing(**json.loads(report.read_text()))

    def row(self, strategy: str) -> str:
        ours: list[float] = []
        theirs: list[float] = []
        worst = 0.0
        for _ in range(self.args.rounds):
            autopar, pytorch = self.time_autopar(strategy), self.time_pytorch(strategy)
            error = float(np.max(np.abs(np.array(autopar.losses, float) / pytorch.losses - 1)))
            if not error <= LOSS_TOLERANCE:
                raise SystemExit(f"{strategy}: losses differ: {autopar.losses}, {pytorch.losses}")
            worst = max(worst, error)
            ours += autopar.seconds[WARM_UP_STEPS:]
            theirs += pytorch.seconds[WARM_UP_STEPS:]
        ratio = statistics.median(ours) / statistics.median(theirs)
        cells = [strategy, self.ranks(strategy), spread(ours), spread(theirs), f"{ratio:.2f}"]
        return "| " + " | ".join(map(str, [*cells, f"{worst:.0e}"])) + " |"


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})"


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer-python", required=True, help="a Python that has torch and numpy")
    parser.add_argument("--autopar", default=BUILD / "tools/autopar", help="default: %(default)s")
    parser.add_argument("--program", type=Path, help="a Llama from write-llama, of any size")
    parser.add_argument(
        "--strategies",
        nargs="+",
        choices=llama.STRATEGIES,
        default=[name for name in llama.STRATEGIES if name != "one"],
    )
    parser.add_argument("--ranks", type=count, default=2, help="default: %(default)s")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=count, default=5, help="timed steps a turn (%(default)s)")
    parser.add_argument("--rounds", type=count, default=2, help="turns a side (%(default)s)")
    args = parser.parse_args()
    version = output_of(args.peer_python, "-c", "import torch; print(torch.__version__)").strip()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        bench.prepare()
        print(
            f"| Strategy | Ranks | autopar, s | PyTorch {version}, s | Ratio | Losses differ by |"
        )
        print("|---" * 6 + "|", flush=True)
        for strategy in args.strategies:
            print(bench.row(strategy), flush=True)


if __name__ == "__main__":
    main()
