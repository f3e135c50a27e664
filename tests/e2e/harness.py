"""Calls the command as a user would, and reads and writes its files.

$AUTOPAR names the binary, and $AUTOPAR_TEST_FLAGS holds flags for every call, such as a target.
With $AUTOPAR_TEST_ARCH, as in sm_80,sm_90, NVRTC also builds the kernels of each program that runs.
If $AUTOPAR_REAL_CUDNN then names real_cudnn, cuDNN compiles the program's graphs.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
Tensors = dict[str, np.ndarray]

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("AUTOPAR") or ROOT / "build/tools/autopar").resolve()
OPT = BINARY.with_name("autopar-opt")
EXTRA_FLAGS = shlex.split(os.environ.get("AUTOPAR_TEST_FLAGS", ""))
ARCH = os.environ.get("AUTOPAR_TEST_ARCH")
REAL_CUDNN = os.environ.get("AUTOPAR_REAL_CUDNN")
# The system's compiler takes most of a small run's time.
QUICK_COMPILER = "tcc" if shutil.which("tcc") else "cc"
PATIENCE_SECONDS = 300
WORK = ("launches", "kernel_bytes", "matmul_flops", "library_calls")
DTYPES = {"F32": "<f4", "I64": "<i8", "BOOL": "?", "BF16": "<u2"}


def load(path: Path) -> Tensors:
    """Reads safetensors, widening bf16 to f32."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name == "__metadata__":
            continue
        first, end = entry["data_offsets"]
        flat = np.frombuffer(data[start + first : start + end], DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            flat = (flat.astype("<u4") << 16).view("<f4")
        tensors[name] = flat.reshape(entry["shape"])
    return tensors


def save(path: Path, tensors: Tensors) -> Path:
    """Writes safetensors, with every float as f32."""
    header, body = {}, b""
    for name, tensor in tensors.items():
        dtype = {"f": "F32", "i": "I64", "b": "BOOL"}[tensor.dtype.kind]
        data = tensor.astype(DTYPES[dtype]).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


def each_rank(report: Json, field: str) -> list[Any]:
    return [rank[field] for rank in report["ranks"]]


def assert_same_bits(got: Tensors, wanted: Tensors) -> None:
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert got[name].tobytes() == wanted[name].tobytes(), f"'{name}' has other bits"


def assert_close(got: Tensors, wanted: Tensors, tolerance: float = 1e-4) -> None:
    """Each tensor must be within `tolerance` of its norm."""
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert got[name].shape == wanted[name].shape, name
        error = np.linalg.norm(got[name].astype(float) - wanted[name].astype(float))
        norm = np.linalg.norm(wanted[name].astype(float))
        assert error <= tolerance * norm, f"'{name}' is off by {error:.3g}; its norm is {norm:.3g}"


@dataclass
class Run:
    tensors: Tensors
    report: Json
    messages: str

    @property
    def losses(self) -> list[float]:
        return [step["loss"] for step in self.report["steps"]]


@dataclass
class Autopar:
    """The command, working in `folder`."""

    folder: Path
    compiler: str = QUICK_COMPILER
    last_command: str = ""
    launcher: Sequence[object] = ()  # the words that go before `autopar run` and `probe`

    def write(self, text: str | bytes, name: str = "program.mlir") -> Path:
        path = self.folder / name
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def call(self, *words: object, stdin: bytes = b"") -> tuple[int, str, str]:
        """Returns the exit status, the standard output and the standard error."""
        launcher = self.launcher if words[:1] in [("run",), ("probe",)] else ()
        command = [*map(str, [*launcher, BINARY, *words]), *EXTRA_FLAGS]
        self.last_command = f"AUTOPAR_CC={self.compiler} {shlex.join(command)}"
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            check=False,
            cwd=self.folder,
            env=os.environ | {"AUTOPAR_CC": self.compiler},
            timeout=PATIENCE_SECONDS,
        )
        out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return done.returncode, out, err

    def succeed(self, *words: object) -> tuple[str, str]:
        status, out, err = self.call(*words)
        assert status == 0, f"exit status {status}: {err.strip()}"
        return out, err

    def refuse(self, *words: object, status: int = 1) -> str:
        """Returns the message."""
        got, _, err = self.call(*words)
        assert got == status, f"exit status {got}, not {status}: {err.strip()}"
        return err

    def opt(self, *words: object) -> str:
        """Returns what autopar-opt prints."""
        command = [str(OPT), *map(str, words)]
        return subprocess.check_output(command, text=True, timeout=PATIENCE_SECONDS)

    def explain(self, program: Path, *flags: object) -> Json:
        return json.loads(self.succeed("explain", program, "--json", *flags)[0])

    def build_for_gpus(self, program: Path, *flags: object) -> None:
        plan = self.folder / "cubins"
        self.succeed("compile", program, *flags, "--target=cuda", "--arch", ARCH, "-o", plan)
        calls = each_rank(self.explain(plan), "library_calls") if REAL_CUDNN else []
        has_graphs = any(x["attention"] or x["convolution"] for x in calls)
        for capability in re.findall(r"\d+", ARCH) if has_graphs else ():
            done = subprocess.run(
                [REAL_CUDNN, capability, plan],
                env=os.environ | {"LD_LIBRARY_PATH": os.path.dirname(REAL_CUDNN)},
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
            assert done.returncode == 0, done.stdout + done.stderr

    def run(self, program: Path, *flags: object, inputs: Tensors | None = None) -> Run:
        """Runs a program or a plan, and holds what the run counted to what `explain` predicts."""
        predicted = self.explain(program, *flags)
        if ARCH and program.suffix == ".mlir":
            self.build_for_gpus(program, *flags)
        if inputs is not None:
            flags += ("--input", save(self.folder / "input.safetensors", inputs))
        output = self.folder / "output.safetensors"
        out, err = self.succeed("run", program, "--json", "--output", output, *flags)
        counted = json.loads(out)
        # `explain` counts the work of both sides of a choice.
        may_skip = b"ap.cond" in (self.folder / program).read_bytes()
        unknown = WORK if may_skip else ()
        # It takes all experts to be chosen equally often.
        unknown = (
            (*WORK, "received_bytes", "collectives") if "expert_tokens" in counted else unknown
        )
        for field in predicted["ranks"][0]:
            said, seen = each_rank(predicted, field), each_rank(counted, field)
            assert said == seen or field in unknown, f"{field}: explain says {said}, and run {seen}"
        return Run(load(output), counted, err)
