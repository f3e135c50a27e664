"""Runs in the background and under launchers, for tests that disturb them."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import BINARY, EXTRA_FLAGS, PATIENCE_SECONDS

needs_mpirun = pytest.mark.skipif(
    not shutil.which("mpirun") or os.environ.get("AUTOPAR_TEST_MPI") == "false",
    reason="Open MPI is not installed, or this build has no MPI transport",
)
# Open MPI never frees what it starts with.
LEAKY = ["env", "ASAN_OPTIONS=detect_leaks=0"]


def mpirun(ranks: int) -> list[str]:
    """Without TCP, about whose interfaces Open MPI 5 complains on some machines."""
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "^tcp"]
    return [*LEAKY, "mpirun", *options, "-np", str(ranks)]


def two_machines() -> list[object]:
    """A launcher of two ranks that have nothing but TCP between them."""
    script = Path(__file__).parent / "two-machines"
    probe = subprocess.run([script, "--probe"], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        pytest.skip(f"cannot make two network namespaces: {probe.stderr.strip()}")
    return [*LEAKY, script, "-np", "2"]


@contextmanager
def started(autopar, *words, launcher=(), **options):
    """`autopar run` in the background."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(
        [*launcher, BINARY, "run", *words, *EXTRA_FLAGS],
        cwd=autopar.folder,
        env=os.environ | {"AUTOPAR_CC": autopar.compiler},
        **options,
    ) as process:
        try:
            yield process
        finally:
            for pid in descendants_of(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()


def descendants_of(parent: int) -> list[int]:
    children = []
    with suppress(OSError):
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    return [pid for child in map(int, children) for pid in (child, *descendants_of(child))]


def process_of_rank(launcher: subprocess.Popen, rank: int) -> int:
    """By the test's folder, since Open MPI 5's daemon on another machine is no descendant."""
    folder = os.readlink(f"/proc/{launcher.pid}/cwd")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "cwd") == folder:
                variables = (process / "environ").read_bytes().split(b"\0")
                if f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
                    return int(process.name)
    raise AssertionError(f"rank {rank} is not running")


def finish(process) -> tuple[int, str]:
    _, messages = process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode, messages


def wait_for_a_step(process) -> None:
    assert "loss" in process.stdout.readline(), process.stderr.read()
