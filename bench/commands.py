"""Running the programs that the benchmark measures."""

import os
import shlex
import subprocess


def output_of(*words: object, **variables: str) -> str:
    """Ends the benchmark, with the command's own message, if it fails."""
    command = [str(word) for word in words]
    try:
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=True
        )
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{shlex.join(command)} failed:\n{error.stderr}") from None
    return done.stdout


def first_cores(count: int) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < count:
        raise SystemExit(f"{count} ranks need a core each, but only {len(cores)} may be used")
    return cores[:count]


def pinned_to(cores: list[int]) -> list[str]:
    """The words that go before a command."""
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def under_mpi(ranks: int) -> list[str]:
    """The words that go before a command. The ranks keep the launcher's cores."""
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", "-n", str(ranks), "--bind-to", "none", "--oversubscribe", *as_root]
