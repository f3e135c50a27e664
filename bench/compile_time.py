#!/usr/bin/env python3
"""Times `autopar compile` beside XLA's passes, and as layers, ranks and micro-batches grow.

Our time is that of the whole process, from reading the text to writing the plan, which holds its
kernels as source. The cases take turns, and each reports its median.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import llama
from commands import output_of
from results import Target, table, table_of_targets

HERE = Path(__file__).resolve().parent
PEER_TARGET, LAYERS_TARGET, RANKS_TARGET, MICRO_BATCHES_TARGET = 10, 12, 1.5, 2
DP, TP, WIDE_DP = 8, 8, 2048
LLAMA_70B = llama.Size(80, 8192, 28672, heads=64, kv_heads=8, vocab=128256, seq=4096, batch=64)
LLAMA_405B = llama.Size(
    126, 16384, 53248, heads=128, kv_heads=8, vocab=128256, seq=8192, batch=2048
)
ZERO3 = f"{llama.DP_SHARDS} {llama.TP_SHARDS} --zero 3 --zero-axis dp {llama.ADAMW_FLAGS}"
PIPELINE = (
    "--pipeline-axis pp --sequence-parallel tp --recompute model.layers.* --amp bf16 --target cuda"
)


@dataclass
class Case:
    title: str
    size: llama.Size
    mesh: str
    flags: str = ""
    times: list[float] = field(default_factory=list)
    cpu_times: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    plan_bytes: int = 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def row(self) -> list[str]:
        cpu = statistics.median(self.cpu_times)
        figures = [f"{self.seconds:.3f}", f"{cpu:.3f}", f"{self.peak_bytes / 1e6:.0f}"]
        figures.append(f"{self.plan_bytes / 1e6:.2f}")
        return [self.title, str(self.size.layers), self.mesh, *figures]


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(cases: list[Case], build: Path, rounds: int, folder: Path) -> None:
    commands = []
    for index, case in enumerate(cases):
        program = folder / f"{index}.mlir"
        program.write_text(output_of(build / "examples/write-llama", *case.size.flags()))
        flags = f"--mesh {case.mesh} {ZERO3} {case.flags}".split()
        plan = program.with_suffix(".plan")
        commands.append([build / "tools/autopar", "compile", program, "-o", plan, *flags])
        case.peak_bytes = int(output_of(sys.executable, HERE / "peak_memory.py", *commands[-1]))
        case.plan_bytes = plan.stat().st_size
    for _ in range(rounds):
        for case, command in zip(cases, commands, strict=True):
            start, cpu = time.perf_counter(), cpu_of_children()
            output_of(*command)
            case.times.append(time.perf_counter() - start)
            case.cpu_times.append(cpu_of_children() - cpu)


def growth_target(work: str, small: Case, large: Case, limit: float) -> Target:
    slower, larger = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
    return Target(
        work,
        f"at most {limit}x the compile time and memory",
        f"{slower:.2f}x the time, {larger:.2f}x the memory",
        max(slower, larger) <= limit,
    )


def micro_batches_target(few: Case, many: Case) -> Target:
    slower, larger = many.seconds / few.seconds, many.plan_bytes / few.plan_bytes
    return Target(
        "llama_405b, 16 to 2,048 micro-batches",
        f"at most {MICRO_BATCHES_TARGET}x the compile time and the plan",
        f"{slower:.2f}x the time, {larger:.2f}x the plan",
        max(slower, larger) <= MICRO_BATCHES_TARGET,
    )


def peer_target(case: Case, python: Path) -> tuple[Target, str]:
    """And a sentence on where JAX's time went."""
    size = json.dumps(vars(case.size))
    words = [python, "-B", HERE / "compile_jax.py", "--size", size, "--dp", DP, "--tp", TP]
    jax = json.loads(output_of(*words))
    passes = jax["shardy"] + jax["spmd"]
    target = Target(
        f"{case.title}, {case.mesh}, ZeRO-3, text to plan",
        f"{PEER_TARGET}x faster than XLA's Shardy and SPMD passes",
        f"{passes / case.seconds:.1f}x ({case.seconds:.2f} s against {passes:.2f} s)",
        passes >= PEER_TARGET * case.seconds,
    )
    return target, (
        f"JAX lowers the step in {jax['lower']:.1f} s and compiles it in {jax['compile']:.1f} s."
        f" Of that, Shardy takes {jax['shardy']:.2f} s and SPMD partitioning {jax['spmd']:.2f} s."
    )


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, default=HERE.parent / "build", help="default: %(default)s")
    add("--peer-python", type=Path, help="a Python that has jax; without it, only growth is judged")
    add("--rounds", type=int, default=5, help="timed compiles of each case; default: %(default)s")
    add("--json", type=Path, help="write the targets here, and leave them out of what is printed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return args


def main() -> None:
    args = read_arguments()
    mesh, big_batch = f"dp={DP},tp={TP}", replace(LLAMA_70B, batch=WIDE_DP)
    base = Case("llama_70b", LLAMA_70B, mesh)
    shallow = Case("a tenth of its layers", replace(LLAMA_70B, layers=8), mesh)
    deep = Case("ten times its layers", replace(LLAMA_70B, layers=800), mesh)
    narrow = Case(f"its batch at {WIDE_DP} rows", big_batch, mesh)
    wide = Case("the same on 16,384 ranks", big_batch, f"dp={WIDE_DP},tp={TP}")
    few, many = (
        Case(
            f"llama_405b, {count:,} micro-batches",
            replace(LLAMA_405B, batch=2 * count),
            "pp=8,dp=2,tp=8",
            f"{PIPELINE} --micro-batches {count}",
        )
        for count in (16, 2048)
    )
    cases = [base, shallow, deep, narrow, wide, few, many]
    with tempfile.TemporaryDirectory() as folder:
        measure(cases, args.build, args.rounds, Path(folder))

    targets = [
        growth_target("llama_70b, 8 to 80 layers", shallow, base, LAYERS_TARGET),
        growth_target("llama_70b, 80 to 800 layers", base, deep, LAYERS_TARGET),
        growth_target("llama_70b, 64 to 16,384 ranks", narrow, wide, RANKS_TARGET),
        micro_batches_target(few, many),
    ]
    heads = [
        "Compiled with ZeRO-3 and AdamW",
        "Layers",
        "Mesh",
        "Seconds",
        "CPU seconds",
        "Peak MB",
        "Plan, MB",
    ]
    sections = [table(heads, [case.row() for case in cases])]
    if args.peer_python:
        target, details = peer_target(base, args.peer_python)
        targets.insert(0, target)
        sections.append(details)
    if args.json:
        args.json.write_text(json.dumps([vars(target) for target in targets]))
    else:
        sections.insert(0, table_of_targets(targets))
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
