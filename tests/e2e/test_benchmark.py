"""bench/run.py reaches the right verdicts. A stand-in plays the peers, so nothing is timed."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import BINARY, PATIENCE_SECONDS, QUICK_COMPILER, ROOT

BUILD = BINARY.parents[1]
# Reports one rank's losses times $LOSS_FACTOR, with $SECONDS_OF_PEER for each step, or ten times
# that as PyTorch.
STAND_IN = f"""#!{sys.executable} -B
import json, os, subprocess, sys
sys.path.insert(0, {str(ROOT / "bench")!r})
import llama
if sys.argv[1] == "-c":
    sys.exit(print("0.0"))
args = llama.peer_arguments("").parse_args(sys.argv[3:])
command = [{str(BINARY)!r}, "run", args.tensors.with_suffix(".mlir"), "--input", args.tensors]
command += ["--steps", str(args.steps), "--json", *llama.ADAMW_FLAGS.split()]
steps = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["steps"]
losses = [step["loss"] * float(os.environ["LOSS_FACTOR"]) for step in steps]
seconds = float(os.environ["SECONDS_OF_PEER"]) * (10 if "torch" in sys.argv[2] else 1)
llama.Timing(losses, [seconds] * args.steps, 0).write(args.report)
"""


def benchmark(
    folder: Path, strategy: str, seconds: float, loss_factor: str = "1"
) -> subprocess.CompletedProcess[str]:
    peer, program = folder / "peer", folder / "llama.mlir"
    peer.write_text(STAND_IN)
    peer.chmod(0o755)
    sizes = "--layers 1 --hidden 16 --ffn 24 --vocab 32 --seq 4 --batch 2".split()
    program.write_bytes(subprocess.check_output([BUILD / "examples/write-llama", *sizes]))
    command = [sys.executable, "-B", ROOT / "bench/run.py", "--build", BUILD, "--program", program]
    command += ["--peer-python", peer, "--peers", "eager", "jax", "--chart", folder / "chart.svg"]
    command += ["--only", "step", "--strategies", strategy, "--rounds", "1", "--steps", "1"]
    command += ["--ranks", str(min(2, len(os.sched_getaffinity(0))))]
    variables = {"SECONDS_OF_PEER": str(seconds), "LOSS_FACTOR": loss_factor}
    return subprocess.run(
        command,
        env=os.environ | variables | {"AUTOPAR_CC": QUICK_COMPILER},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


@pytest.mark.parametrize(
    ("strategy", "seconds", "outcome"), [("zero3", 1e4, "met"), ("sequence", 1e-9, "**missed**")]
)
def test_the_verdict_is_against_the_best_peer(
    tmp_path: Path, strategy: str, seconds: float, outcome: str
) -> None:
    done = benchmark(tmp_path, strategy, seconds)
    assert done.returncode == 0, done.stderr
    speed, limit = done.stdout.splitlines()[2:4]
    assert speed.endswith(f"x JAX | {outcome} |")
    assert "of sgemm's rate" in limit
    labels = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").getroot()]
    assert {"autopar", "PyTorch eager", "JAX"} <= set(labels)


@pytest.mark.parametrize("loss_factor", ["1.0003", "nan"])
def test_other_losses_fail_it(tmp_path: Path, loss_factor: str) -> None:
    done = benchmark(tmp_path, "one", 1, loss_factor)
    assert done.returncode == 1
    assert "the losses differ" in done.stderr
    assert "|" not in done.stdout
