#!/usr/bin/python3
"""Measures autopar beside PyTorch, JAX and Open MPI, and prints each target as met or missed.

It installs the peers under the build folder, unless --peer-python names a Python that has them.
It fails if the sides' losses differ, and never for a miss. docs/performance.md gives the method.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import chart
import footprint
import llama
import peers
import step_time
from commands import output_of
from results import Target, table_of_targets
from sides import HERE, PEERS, Model, Work, write_model

SPEED_TARGETS = {"dp": 1.1, "zero3": 1.1, "tp": 1.25, "sequence": 1.25}
LIMIT_TARGET, OVERHEAD_TARGET, GPU_TARGET = 0.82, 3, 1.1
# Rounding errors grow as the tiny model learns its batch, and the losses must still agree.
OVERHEAD_STEPS = 40


@dataclass
class Bench:
    args: argparse.Namespace
    folder: Path
    targets: list[Target] = field(default_factory=list)
    races: list[step_time.Race] = field(default_factory=list)
    details: list[str] = field(default_factory=list)

    @cached_property
    def peer_python(self) -> Path:
        given: Path | None = self.args.peer_python
        return given or peers.set_up(self.args.build / "peers")

    def generated(self, size: llama.Size, name: str) -> Model:
        text = output_of(self.args.build / "examples/write-llama", *size.flags())
        return write_model(text, self.folder / name)

    @cached_property
    def model(self) -> Model:
        if self.args.program:
            return write_model(self.args.program.read_text(), self.folder / "program")
        if self.args.device == "cuda":
            return self.generated(llama.LARGE, "llama_large")
        return self.generated(llama.SMALL, "llama_small")

    def work(self, model: Model, strategy: str) -> tuple[Work, str]:
        """And its title, which the progress line shows."""
        ranks = 1 if strategy == "one" else self.args.ranks
        autopar = self.args.build / "tools/autopar"
        device, amp = self.args.device, self.args.amp
        work = Work(model, strategy, ranks, device, autopar, self.peer_python, amp)
        title = f"{model.program.parent.name}, {work.title}"
        print(f"  {title}", file=sys.stderr, flush=True)
        return work, title

    def step(self) -> None:
        args = self.args
        for strategy in args.strategies:
            has_targets = args.device == "cpu" and strategy in SPEED_TARGETS and not args.amp
            work, title = self.work(self.model, strategy)
            race = step_time.race(work, title, args.peers, args.steps, args.rounds, has_targets)
            self.races.append(race)
            if has_targets:
                self.targets.append(race.speed_target(SPEED_TARGETS[strategy]))
                self.targets.append(race.limit_target(LIMIT_TARGET))
            elif args.device == "cuda":
                self.targets.append(race.speed_target(GPU_TARGET))

    def overhead(self) -> None:
        work, title = self.work(self.generated(llama.TINY, "llama_tiny"), "tp")
        race = step_time.race(work, title, self.args.peers, OVERHEAD_STEPS, self.args.rounds, False)
        self.races.append(race)
        self.targets.append(race.speed_target(OVERHEAD_TARGET))

    def memory(self) -> None:
        work, title = self.work(self.model, "dp")
        self.targets += footprint.memory_targets(work, f"{title}: a rank's peak resident size")

    def cold_start(self) -> None:
        work, title = self.work(self.model, "dp")
        self.targets.append(footprint.cold_start_target(work, f"{title}: cold start"))

    def script(self, name: str, *flags: object) -> None:
        """A benchmark that also runs alone: it prints details, and writes its targets as JSON."""
        listing = self.folder / "targets.json"
        words = [sys.executable, "-B", HERE / name, "--build", self.args.build, "--json", listing]
        self.details.append(output_of(*words, *flags).strip())
        self.targets += [Target(**target) for target in json.loads(listing.read_text())]

    def compile_time(self) -> None:
        self.script("compile_time.py", "--peer-python", self.peer_python)

    def collectives(self) -> None:
        self.script("collectives.py")

    def print_results(self) -> None:
        sections = [table_of_targets(self.targets)] if self.targets else []
        if self.races:
            packages = dict.fromkeys(PEERS[peer].package for peer in self.args.peers)
            versions = [f"{name} {peers.version_of(self.peer_python, name)}" for name in packages]
            self.args.chart.write_text(chart.draw(self.races))
            sections.append(step_time.table_of(self.races))
            sections.append(f"With {' and '.join(versions)}. The chart is {self.args.chart}.")
        print("\n\n".join(sections + self.details))


PARTS: dict[str, Callable[[Bench], None]] = {
    "step": Bench.step,
    "overhead": Bench.overhead,
    "memory": Bench.memory,
    "cold-start": Bench.cold_start,
    "compile-time": Bench.compile_time,
    "collectives": Bench.collectives,
}


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    build = Path(os.environ.get("AUTOPAR_BUILD_DIR") or HERE.parent / "build")
    add("--only", nargs="+", choices=PARTS, help="default: all on the CPU, and step on GPUs")
    add("--peer-python", type=Path, help="a Python that has torch, jax and numpy")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="in step and overhead")
    add("--strategies", nargs="+", choices=llama.STRATEGIES, default=list(SPEED_TARGETS))
    add("--program", type=Path, help="a Llama from write-llama, in place of the default")
    add("--ranks", type=count, default=2, help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--amp", action="store_true", help="bf16, beside PyTorch's autocast")
    add("--steps", type=count, default=3, help="timed steps in a turn; default: %(default)s")
    add("--rounds", type=count, default=2, help="turns of each side; default: %(default)s")
    add("--build", type=Path, default=build, help="default: %(default)s")
    add("--chart", type=Path, help="default: step-time.svg in the build folder")
    args = parser.parse_args()
    args.only = list(dict.fromkeys(args.only or (PARTS if args.device == "cpu" else ["step"])))
    args.chart = args.chart or args.build / "step-time.svg"
    if args.device == "cuda" and args.only != ["step"]:
        parser.error("on GPUs, only step is measured")
    if args.amp and "jax" in args.peers:
        parser.error("--amp needs --peers without jax")
    for path in (args.build / "tools/autopar", args.program, args.chart.parent):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return args


def main() -> None:
    args = read_arguments()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        # A part that fails should not take the earlier ones' figures with it.
        try:
            for part in args.only:
                print(f"Measuring {part}", file=sys.stderr, flush=True)
                PARTS[part](bench)
        finally:
            bench.print_results()


if __name__ == "__main__":
    main()
