"""A signal abandons the step in flight, and leaves the state of the last finished one."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from background import (
    descendants_of,
    finish,
    mpirun,
    needs_mpirun,
    process_of_rank,
    started,
    wait_for_a_step,
)
from checkpoints import INDEX, index_of, tensors_of
from harness import EXTRA_FLAGS, PATIENCE_SECONDS, ROOT, assert_same_bits
from models import tied_model

FOREVER = "--steps=1000000000"
PIPELINE = "--mesh=pp=2 --pipeline-axis=pp --micro-batches=2"


@pytest.fixture(autouse=True)
def hangups_are_not_ignored():
    """Under nohup the command would inherit that, and rightly not catch them."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def endless_program(layers=400, rows=1 << 16):
    """Half a petaflop in each step, and little memory in each of 1024 micro-batches."""
    lines = [
        f"!H = tensor<{rows}x2048xf32>",
        "!W = tensor<2048x2048xf32>",
        f"func.func @main(%x: tensor<{rows}x1xf32> {{ap.batch}}, %w: !W {{ap.param}})",
        "    -> tensor<f32> {",
        f"%h0 = ap.broadcast %x : (tensor<{rows}x1xf32>) -> !H",
        *(f"%h{i + 1} = ap.matmul %h{i}, %w : (!H, !W) -> !H" for i in range(layers)),
        f'%loss = ap.reduce %h{layers} {{kind = "mean", dims = [0, 1]}} : (!H) -> tensor<f32>',
        "return %loss : tensor<f32> }",
    ]
    return "\n".join(lines)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_work(pid):
    """Until the process catches SIGHUP, as it does from its first step on, and has run further."""

    def catches():
        mask = Path(f"/proc/{pid}/status").read_text().split("SigCgt:")[1].split()[0]
        return int(mask, 16) >> (signal.SIGHUP - 1) & int(mask, 16) >> (signal.SIGUSR1 - 1) & 1

    def ticks():
        return int(Path(f"/proc/{pid}/stat").read_text().split()[13])

    wait_until(catches)
    start = ticks()
    wait_until(lambda: ticks() > start + 20)


@pytest.mark.parametrize(
    ("strategy", "launcher"),
    [
        ("", []),
        ("--mesh=dp=2 --zero=1 --amp=bf16", []),
        ("--mesh=pp=2 --pipeline-axis=pp --schedule=zb", []),
        pytest.param("--mesh=dp=2", mpirun(2), marks=needs_mpirun),
    ],
)
def test_a_step_that_would_not_end_is_abandoned(autopar, strategy, launcher):
    flags = [*strategy.split(), "--optimizer=sgd", "--micro-batches=1024"]
    autopar.succeed("compile", autopar.write(endless_program()), *flags, "-o", "a.plan")
    with started(autopar, "a.plan", "--checkpoint=c", "--report=r", launcher=launcher) as process:
        if launcher:
            wait_until(lambda: len(descendants_of(process.pid)) >= 2)
            time.sleep(0.2)
        wait_for_work(process_of_rank(process, 0) if launcher else process.pid)
        process.send_signal(signal.SIGUSR1)
        status, message = finish(process)
    assert status == 128 + signal.SIGUSR1 and "before any step was finished" in message
    assert not (autopar.folder / "c" / INDEX).exists()


@pytest.mark.skipif("cuda" not in " ".join(EXTRA_FLAGS), reason="only GPUs replay their steps")
@pytest.mark.parametrize("rows", [8, 1024])
def test_a_long_step_is_not_replayed(autopar, rows):
    """A graph cannot be abandoned. The first step may be long for other reasons."""
    program = autopar.write(endless_program(1 + rows // 256, rows))
    flags = ["--optimizer=sgd", "--lr=0", "--micro-batches=4", "--checkpoint=c", "--steps=3"]
    *earlier, last = json.loads(autopar.succeed("run", program, *flags, "--json")[0])["steps"]
    assert last.get("replayed", False) == (min(x["seconds"] for x in earlier) <= 0.5)


def assert_is_as_if_never_stopped(autopar, *flags):
    step = index_of(autopar.folder / "c")["step"]
    autopar.succeed("run", *flags, f"--steps={step}", "--checkpoint=whole")
    assert_same_bits(tensors_of(autopar.folder / "c"), tensors_of(autopar.folder / "whole"))


@pytest.mark.parametrize(
    ("program", "strategy"),
    [
        (None, "--mesh=dp=3 --shard=a[01]=dp --zero=3 --clip-norm=1"),
        (None, f"{PIPELINE} --schedule=zb --amp=bf16"),
        (ROOT / "tests/e2e/data/buffers.mlir", "--mesh=dp=2"),
    ],
)
def test_signals_at_any_moment_leave_whole_steps(autopar, program, strategy):
    program = program or autopar.write(str(tied_model(32)))
    autopar.succeed("compile", program, *strategy.split(), "--optimizer=adamw", "-o", "a.plan")
    for turn in range(8):
        flags = ["--checkpoint=c", FOREVER, *["--resume=c"] * (turn > 0)]
        with started(autopar, "a.plan", *flags) as process:
            wait_for_a_step(process)
            time.sleep(turn / 1000)
            process.terminate()
            assert finish(process)[0] == 128 + signal.SIGTERM
    assert_is_as_if_never_stopped(autopar, "a.plan")


@needs_mpirun
def test_the_signal_that_precedes_a_launchers_sigterm_saves_and_goes_on(autopar):
    flags = [autopar.write(str(tied_model(32))), *PIPELINE.split(), "--optimizer=adamw"]
    with started(autopar, *flags, "--checkpoint=c", FOREVER, launcher=mpirun(2)) as process:
        wait_for_a_step(process)
        step = 0
        for turn in range(20):
            pid = process_of_rank(process, turn % 2)

            def has_saved(step=step, pid=pid):
                os.kill(pid, signal.SIGCONT)
                index = autopar.folder / "c" / INDEX
                return index.exists() and index_of(index.parent)["step"] > step

            wait_until(has_saved)
            step = index_of(autopar.folder / "c")["step"]
    assert_is_as_if_never_stopped(autopar, *flags)
