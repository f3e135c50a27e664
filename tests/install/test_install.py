"""What `meson install` gives, as another project sees it."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def output_of(*command, **settings):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **settings
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    staging = tmp_path_factory.mktemp("staging")
    build = os.environ["AUTOPAR_BUILD_DIR"]
    output_of("meson", "install", "-C", build, "--no-rebuild", "--destdir", staging)
    return staging / os.environ["AUTOPAR_PREFIX"].lstrip("/")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libautopar.so")).parent


@pytest.fixture(scope="module")
def environment(libraries):
    return os.environ | {
        "PKG_CONFIG_PATH": str(libraries / "pkgconfig"),
        "LD_LIBRARY_PATH": str(libraries),
    }


def flags_of(package, environment):
    return shlex.split(output_of("pkg-config", "--cflags", "--libs", package, env=environment))


def exports_of(library):
    return {
        line.split()[-1] for line in output_of("nm", "-D", "--defined-only", library).splitlines()
    }


def test_the_libraries_export_the_public_names_and_no_others(prefix, libraries, environment):
    includes = "".join(f'#include "{path}"\n' for path in (prefix / "include/autopar").iterdir())
    text = output_of("cc", "-E", "-", *flags_of("autopar", environment), input=includes)
    declared = set(re.findall(r"\b(ap_\w+)\((?!\*)", text))
    runtime = exports_of(libraries / "libautopar-runtime.so")
    compiler = exports_of(libraries / "libautopar.so")
    mlir = {name for name in compiler if name.startswith("mlir")}
    assert not runtime & compiler
    assert (runtime | compiler) - mlir == declared
    assert {"mlirContextCreate", "mlirCreateExternalPass", "mlirOperationWalk"} <= mlir


def test_the_runtime_needs_no_mlir_and_neither_needs_mpi_or_cuda(libraries):
    def needs(name):
        text = output_of("readelf", "-d", libraries / name)
        return set(re.findall(r"NEEDED.*\[lib([\w+-]+)\.so", text))

    # An older glibc has dl and pthread apart, and conda-forge has an iconv of its own.
    common = {"c", "m", "dl", "pthread", "iconv", "jansson"}
    assert needs("libautopar-runtime.so") <= common
    assert needs("libautopar.so") <= common | {"autopar-runtime", "stdc++", "gcc_s", "z", "zstd"}


def expected_losses(steps):
    """The example's model and AdamW, in numpy."""
    index = np.arange(16 * 8 + 3 * 80)
    x, *weights = np.split(index * index % 101 / 101 - 0.5, [128, 208, 288])
    x = x.reshape(16, 8)
    weights = [w.reshape(s) for w, s in zip(weights, [(8, 10), (8, 10), (10, 8)], strict=True)]
    moments = [[0, 0] for _ in weights]
    for step in range(1, steps + 1):
        gate, up = x @ weights[0], x @ weights[1]
        sigmoid = 1 / (1 + np.exp(-gate))
        miss = gate * sigmoid * up @ weights[2] - x
        yield np.mean(miss**2)
        back = 2 * miss / miss.size
        hidden = back @ weights[2].T
        gradients = [
            x.T @ (hidden * up * sigmoid * (1 + gate * (1 - sigmoid))),
            x.T @ (hidden * gate * sigmoid),
            (gate * sigmoid * up).T @ back,
        ]
        for weight, gradient, m in zip(weights, gradients, moments, strict=True):
            m[:] = 0.9 * m[0] + 0.1 * gradient, 0.999 * m[1] + 0.001 * gradient**2
            weight *= 1 - 0.03 * 0.01
            weight -= 0.03 * m[0] / (1 - 0.9**step) / (np.sqrt(m[1] / (1 - 0.999**step)) + 1e-8)


def test_the_example_builds_against_the_installed_copy_and_trains(prefix, environment, tmp_path):
    build, plan, report = tmp_path / "build", tmp_path / "toy.plan", tmp_path / "report.json"
    output_of("meson", "setup", build, ROOT / "examples/embed", "--werror", env=environment)
    output_of("ninja", "-C", build)
    text = output_of(build / "framework", plan, env=environment)
    assert "the gradient of down comes from ap.all_reduce" in text
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+),", text)}
    expected = list(expected_losses(20))
    assert [losses[1], losses[20]] == pytest.approx([expected[0], expected[19]], rel=1e-4)

    # The plan holds the framework's op, so it runs where that was never declared.
    alone = output_of(build / "run-plan", plan, env=environment)
    output_of(prefix / "bin/autopar", "run", plan, "--report", report)
    assert alone == f"loss {json.loads(report.read_text())['steps'][0]['loss']:.6f}\n"


def test_a_context_from_a_second_mlir_is_refused(environment, tmp_path):
    source = tmp_path / "second.cpp"
    source.write_text(
        "#include <autopar/embed.h>\n#include <cstdio>\n"
        "int main() { ap_error err = {};\n"
        '  printf("%d ", ap_load_dialects(mlirContextCreate(), &err)); puts(err.message); }\n'
    )
    ours, archives = flags_of("autopar", environment), os.environ["AUTOPAR_MLIR_ARCHIVES"].split()
    output_of("c++", source, *ours, "-o", tmp_path / "right")
    assert output_of(tmp_path / "right", env=environment) == "0 \n"
    system = ["-lz", "-lzstd", "-ldl", "-pthread"]
    output_of("c++", source, *archives, *ours, *system, "-o", tmp_path / "wrong")
    assert "another copy of MLIR" in output_of(tmp_path / "wrong", env=environment)
