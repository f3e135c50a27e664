"""One turn of one side: a new process that trains a Llama for some steps on pinned cores."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import llama
import numpy as np
from commands import first_cores, output_of, pinned_to
from llama import Timing

HERE = Path(__file__).resolve().parent
LOSS_TOLERANCE, BF16_LOSS_TOLERANCE = 1e-4, 2e-2


@dataclass(frozen=True)
class Peer:
    title: str
    package: str
    script: str
    flags: tuple[str, ...] = ()


PEERS = {
    "eager": Peer("PyTorch eager", "torch", "llama_torch.py"),
    "compile": Peer("torch.compile", "torch", "llama_torch.py", ("--compile",)),
    "jax": Peer("JAX", "jax", "llama_jax.py"),
}


@dataclass(frozen=True)
class Model:
    size: llama.Size
    program: Path
    tensors: Path


def write_model(text: str, folder: Path) -> Model:
    folder.mkdir()
    model = Model(llama.size_of_program(text), folder / "llama.mlir", folder / "llama.safetensors")
    model.program.write_text(text)
    llama.save(model.tensors, llama.seeded_tensors(model.size))
    return model


@dataclass(frozen=True)
class Work:
    """A model under a strategy, and the programs that train it."""

    model: Model
    strategy: str
    ranks: int
    device: str
    autopar: Path
    peer_python: Path
    amp: bool = False

    @property
    def title(self) -> str:
        names = {"one": "1 rank", "dp": "dp={}", "tp": "tp={}", "zero3": "dp={}, ZeRO-3"}
        return names.get(self.strategy, "tp={}, sequence").format(self.ranks) + ", bf16" * self.amp

    @property
    def report(self) -> Path:
        return self.model.program.with_name("report.json")

    def pinned(self) -> list[str]:
        """A rank has one core: autopar and JAX would otherwise use all that they find."""
        return pinned_to(first_cores(self.ranks)) if self.device == "cpu" else []

    def autopar_command(self, verb: str) -> list[object]:
        return [
            *(self.autopar, verb, self.model.program, "--target", self.device),
            *llama.ADAMW_FLAGS.split(),
            *llama.STRATEGIES[self.strategy].format(ranks=self.ranks).split(),
            *["--amp=bf16"] * self.amp,
        ]

    def command(self, side: str, steps: int) -> list[object]:
        """`side` is "autopar" or a key of PEERS. The command writes `report`."""
        if side == "autopar":
            files = ("--input", self.model.tensors, "--report", self.report)
            return [*self.autopar_command("run"), *files, "--steps", steps]
        peer = PEERS[side]
        return [
            *(self.peer_python, "-B", HERE / peer.script, self.model.tensors, self.report),
            *("--strategy", self.strategy, "--ranks", self.ranks, "--device", self.device),
            *("--steps", steps, *peer.flags),
            *["--amp"] * self.amp,
        ]

    def read_report(self, side: str) -> Timing:
        report = json.loads(self.report.read_text())
        self.report.unlink()
        if side != "autopar":
            return Timing(**report)
        # The report has no clock time, and the end of the process is no earlier.
        losses, seconds = ([step[key] for step in report["steps"]] for key in ("loss", "seconds"))
        return Timing(losses, seconds, time.time())

    def turn(self, side: str, steps: int, **variables: str) -> Timing:
        output_of(*self.pinned(), *self.command(side, steps), **variables)
        return self.read_report(side)

    def figures(self) -> dict[str, int]:
        """What `explain` says of rank 0."""
        report = json.loads(output_of(*self.autopar_command("explain"), "--json"))
        return {key: report["ranks"][0][key] for key in ("matmul_flops", "peak_bytes")}

    def compare_losses(self, ours: Timing, peer: str, theirs: Timing) -> float:
        """Returns the largest relative difference, and ends the benchmark if it is too large."""
        error = float(np.max(np.abs(np.array(ours.losses, float) / theirs.losses - 1)))
        if not error <= (BF16_LOSS_TOLERANCE if self.amp else LOSS_TOLERANCE):
            raise SystemExit(
                f"{self.title}: the losses differ.\n"
                f"autopar: {ours.losses}\n{PEERS[peer].title}: {theirs.losses}"
            )
        return error
