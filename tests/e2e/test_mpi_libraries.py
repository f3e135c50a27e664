"""MPICH gives the bits of threads, and a library that cannot serve is refused by name.

$AUTOPAR_TEST_MPICH is the folder in which MPICH is installed. scripts/test-mpich sets it.
"""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from background import LEAKY
from harness import BINARY, PATIENCE_SECONDS, ROOT, assert_same_bits
from llama import ADAMW, DP, TP, Llama

pytestmark = pytest.mark.skipif(
    os.environ.get("AUTOPAR_TEST_MPI") == "false", reason="this build does not test MPI"
)
MPICH = Path(os.environ.get("AUTOPAR_TEST_MPICH", "/nonexistent"))
needs_mpich = pytest.mark.skipif(not MPICH.exists(), reason="scripts/test-mpich runs this")
ABI = (ROOT / "runtime/transport/mpi/abi.h").read_text()
MLP = ROOT / "examples/mlp.mlir"
ONE_OF_FOUR = {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "4"}


def mpiexec(ranks):
    return [*LEAKY, f"LD_LIBRARY_PATH={MPICH / 'lib'}", MPICH / "bin/mpiexec", "-n", str(ranks)]


def failure_of(*words, **settings):
    done = subprocess.run(
        words, env=os.environ | settings, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode != 0
    return done.stderr


@needs_mpich
@pytest.mark.parametrize(
    "flags",
    [
        ["--mesh=dp=2,tp=2", *DP, *TP, "--zero=3"],
        ["--mesh=pp=2,dp=2", *DP, "--pipeline-axis=pp", "--micro-batches=2"],
    ],
)
def test_mpich_gives_the_bits_of_threads(autopar, flags):
    training = [*ADAMW, "--steps=2", "--grads"]
    autopar.succeed("compile", Llama(layers=2).write(autopar), *flags, *training, "-o", "plan")
    threads = autopar.run(autopar.folder / "plan", *training)
    processes = replace(autopar, launcher=mpiexec(4)).run(autopar.folder / "plan", *training)
    assert_same_bits(processes.tensors, threads.tensors)
    assert processes.report["ranks"] == threads.report["ranks"]


@needs_mpich
def test_under_mpich_a_rank_that_fails_tells_the_others():
    script = 'test "$PMI_RANK" = 2 && set -- "$@" --input=absent; exec "$@"'
    messages = failure_of(*mpiexec(4), "sh", "-c", script, "sh", BINARY, "run", MLP)
    assert re.search("because of rank 2: .*absent", messages), messages


@needs_mpich
def test_the_constants_are_those_of_mpichs_header():
    rows = re.findall(r"X\([\w *]+, ([a-z]\w+), (?:-?\d+, )?(-?\d\w*)\)", ABI)
    assert len(rows) == 14
    checks = (f"(long)MPI_{name.removeprefix('op_').upper()} == {value}" for name, value in rows)
    text = "#include <mpi.h>\n" + "".join(f'_Static_assert({x}, "");\n' for x in checks)
    command = ["cc", f"-I{MPICH / 'include'}", "-fsyntax-only", "-xc", "-"]
    subprocess.run(command, input=text, text=True, check=True)


@pytest.mark.parametrize(
    "version, message",
    [
        ("Open MPI v3.1.6, package: mock", "found Open MPI 3.1; 4.1 or later is needed"),
        ("Open MPI v4.0.1, package: mock", "found Open MPI 4.0; 4.1 or later is needed"),
        (
            "Open MPI v5.0.0, package: mock",
            "MPI cannot reach the other ranks through this launcher",
        ),
        ("Other MPI 1.0", "(Other MPI 1.0) has the ABI of neither Open MPI nor MPICH"),
    ],
)
def test_an_unfit_library_is_refused(tmp_path, version, message):
    names = set(re.findall(r"X\((MPI_[A-Z][a-z_]+), (?![a-z]\w+, 0x)", ABI))
    lines = [f"int {x}() {{ return 0; }}" for x in names - {"MPI_Get_library_version"}]
    lines += [
        "#include <string.h>",
        f'int MPI_Get_library_version(char *to) {{ strcpy(to, "{version}"); return 0; }}',
    ]
    if version.startswith("Open"):
        lines += [f"int ompi_mpi_{x};" for x in re.findall(r"X\(\w+, (\w+), 0x", ABI)]
    mock = tmp_path / "mock.so"
    command = ["cc", "-shared", "-fPIC", "-o", mock, "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    assert message in failure_of(BINARY, "run", MLP, AUTOPAR_MPI_LIBRARY=str(mock), **ONE_OF_FOUR)


def test_a_named_library_that_is_missing_is_refused():
    messages = failure_of(BINARY, "run", MLP, AUTOPAR_MPI_LIBRARY="/absent.so", **ONE_OF_FOUR)
    assert "found no MPI at AUTOPAR_MPI_LIBRARY (/absent.so" in messages
