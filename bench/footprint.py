"""What a run costs besides its steps: its memory, and the wait for its first step."""

import sys
import tempfile
import time

from commands import output_of, under_mpi
from results import Target
from sides import HERE, Work

# By the third step, PyTorch has its optimizer's state and its final buckets.
MEMORY_STEPS = 3


def peak_resident_bytes(work: Work, command: list[object]) -> int:
    return int(output_of(*work.pinned(), sys.executable, "-B", HERE / "peak_memory.py", *command))


def memory_targets(work: Work, title: str) -> list[Target]:
    """Under MPI, where a rank is a process as it is in PyTorch."""
    launcher = under_mpi(work.ranks)
    ours = peak_resident_bytes(work, [*launcher, *work.command("autopar", MEMORY_STEPS)])
    our_steps = work.read_report("autopar")
    theirs = peak_resident_bytes(work, work.command("eager", MEMORY_STEPS))
    work.compare_losses(our_steps, "eager", work.read_report("eager"))
    planned = work.figures()["peak_bytes"]
    return [
        Target(
            title,
            "half of PyTorch eager's",
            f"{ours / theirs:.2f} ({ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB)",
            2 * ours <= theirs,
        ),
        Target(
            title,
            "within 10% + 30 MB of `peak_bytes`",
            f"{(ours - planned) / 1e6:+.0f} MB on {planned / 1e6:.0f} MB",
            abs(ours - planned) <= 0.1 * planned + 30e6,
        ),
    ]


def cold_start_target(work: Work, title: str) -> Target:
    """From the start of the process, with nothing in either side's cache of compiled code."""
    turns, waits = {}, {}
    with tempfile.TemporaryDirectory() as empty:
        for side in ("autopar", "jax"):
            start = time.time()
            turns[side] = work.turn(
                side, 1, AUTOPAR_CACHE_DIR=empty, JAX_ENABLE_COMPILATION_CACHE="false"
            )
            waits[side] = turns[side].first_step_end - start
    work.compare_losses(turns["autopar"], "jax", turns["jax"])
    measured = f"{waits['autopar']:.1f} s against {waits['jax']:.1f} s"
    return Target(title, "first step done before JAX's", measured, waits["autopar"] < waits["jax"])
