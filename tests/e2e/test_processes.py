"""Ranks that are processes under mpirun give the bits of threads, and refuse to disagree."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import line
import numpy as np
import pytest
from background import mpirun, needs_mpirun, two_machines
from harness import BINARY, PATIENCE_SECONDS, ROOT, assert_same_bits, save
from llama import ADAMW, DP, TP, Llama

pytestmark = needs_mpirun

MODEL = Llama(layers=2)
TRAINING = [*ADAMW, "--steps=2", "--grads", "--seed=5"]
SPLITS = {
    "three addends, in bf16": (3, ["--mesh=tp=3", *TP, "--amp=bf16"]),
    "ZeRO-3 on four": (4, ["--mesh=dp=4", *DP, "--zero=3"]),
    "uneven stages": (6, ["--mesh=pp=2,dp=3", *DP, "--pipeline-axis=pp", "--micro-batches=2"]),
}
# Rank 0 holds nothing.
FAR_FROM_RANK_0 = """
ap.mesh @m axes = ["x"] shape = [2] ranks = [2, 1]
#columns = #ap.dist<@m, [[], ["x"]]>
func.func @main(%a: tensor<701x1001xf32, #columns>) -> tensor<701x1001xf32, #columns> {
  %0 = ap.neg %a : (tensor<701x1001xf32, #columns>) -> tensor<701x1001xf32, #columns>
  return %0 : tensor<701x1001xf32, #columns>
}
"""
LOOK_UP = """
func.func @main(%table: tensor<3x1xf32> {ap.name = "table"}, %ids: tensor<2xi64> {ap.name = "ids"})
    -> tensor<2x1xf32> {
  %0 = ap.embedding %table, %ids : (tensor<3x1xf32>, tensor<2xi64>) -> tensor<2x1xf32>
  return %0 : tensor<2x1xf32>
}
"""


def total_of(rows: int, columns: int) -> str:
    x = f"tensor<{rows}x{columns}xf32>"
    return f"""
    func.func @main(%x: {x} {{ap.name = "x", ap.param}}) -> tensor<f32> {{
      %0 = ap.reduce %x {{kind = "sum", dims = [0, 1]}} : ({x}) -> tensor<f32>
      return %0 : tensor<f32>
    }}"""


def our_lines(messages: str) -> list[str]:
    return re.findall(r"^autopar: (.*)", messages, re.MULTILINE)


@pytest.mark.parametrize("split", SPLITS)
def test_every_run_gives_the_same_bits_on_threads_and_processes(autopar, split):
    ranks, flags = SPLITS[split]
    autopar.succeed("compile", MODEL.write(autopar), *flags, *TRAINING, "-o", "plan")
    launched = replace(autopar, launcher=mpirun(ranks))
    first, *others = (
        command.run(autopar.folder / "plan", *TRAINING)
        for command in (autopar, autopar, launched, launched)
    )
    for run in others:
        assert_same_bits(run.tensors, first.tensors)
        assert (run.losses, run.report["ranks"]) == (first.losses, first.report["ranks"])


def test_one_rank_prints_and_each_traces(autopar):
    autopar.launcher = mpirun(2)
    inputs = save(autopar.folder / "input", MODEL.inputs())
    files = ["--input", inputs, "--report=report", "--trace=trace", "--output=output"]
    out, err = autopar.succeed(
        "run", MODEL.write(autopar), "--mesh=tp=2", *TP, *TRAINING, "--check", *files
    )
    assert (out.count("step 2/2"), out.count("check against one rank passed"), err) == (1, 1, "")
    assert len(json.loads((autopar.folder / "report").read_text())["ranks"]) == 2
    for rank, name in enumerate(["trace", "trace.1"]):
        events = json.loads((autopar.folder / name).read_text())["traceEvents"]
        assert {event["tid"] for event in events} == {rank}


def test_a_trace_to_a_device_makes_no_files_beside_it(autopar):
    autopar.launcher = mpirun(2)
    (autopar.folder / "trace").symlink_to("/dev/null")
    autopar.succeed("run", MODEL.write(autopar), "--mesh=tp=2", *TP, "--trace=trace")
    assert not (autopar.folder / "trace.1").exists()


def test_an_idle_rank_0_collects_the_blocks(autopar):
    values = np.random.default_rng(0).random((701, 1001), np.float32)
    autopar.launcher = mpirun(3)
    run = autopar.run(autopar.write(FAR_FROM_RANK_0), inputs={"arg0": values})
    assert_same_bits(run.tensors, {"out0": -values})


def test_a_wrong_id_on_another_rank_is_named_once(autopar):
    inputs = save(autopar.folder / "input", {"table": np.zeros((3, 1)), "ids": np.array([1, 9])})
    autopar.launcher = mpirun(2)
    flags = ["--mesh=dp=2", "--shard=ids=dp", "--input", inputs]
    (line,) = our_lines(autopar.refuse("run", autopar.write(LOOK_UP), *flags))
    assert "ids[1] is 9, outside the range 0 to 2" in line


@pytest.mark.parametrize(
    ("others", "flags", "words"),
    [
        (2, [], "mpirun started 3 processes, and the plan needs 2"),
        (1, ["--shard=x=_,dp"], "rank 1 has a different plan than rank 0"),
        (1, ["--seed=3"], "rank 1 has the seed 3 and rank 0 the seed 0"),
        (1, ["--steps=3"], "rank 1 and rank 0 differ in --steps"),
        (1, ["--lr-schedule=warmup=2"], "rank 1 has the learning rate 0 and rank 0 the rate 0.5"),
    ],
)
def test_processes_that_disagree_are_refused_in_one_line(autopar, others, flags, words):
    same = [autopar.write(total_of(2, 4)), "--mesh=dp=2", "--optimizer=sgd", "--lr=0.5"]
    autopar.launcher = [*mpirun(1), BINARY, "run", *same, ":", "-np", others]
    status, out, err = autopar.call("run", *same, *flags)
    (line,) = our_lines(err)
    assert (status, out) == (1, "")
    assert words in line


def test_a_rank_that_fails_before_the_start_tells_the_others(autopar):
    autopar.launcher = mpirun(2)
    status, _, err = autopar.call("run", "-", "--mesh=dp=2", stdin=total_of(2, 4).encode())
    assert status == 1
    assert "stopped in the start-up, because of rank 1: <stdin>" in err
    assert "rank 0 alone; name a file" in err


@pytest.mark.parametrize(("dtype", "split"), [("F32", "_,x"), ("BF16", "x,_"), (None, "x,_")])
def test_no_process_holds_more_than_its_block(autopar, dtype, split):
    """From a file as it is, converted, and seeded."""
    side, ranks = 5120, 2
    flags = [autopar.write(total_of(side, side)), f"--mesh=x={ranks}", f"--shard=x={split}"]
    if dtype:
        size = side * side * {"F32": 4, "BF16": 2}[dtype]
        entry = {"dtype": dtype, "shape": [side, side], "data_offsets": [0, size]}
        header = json.dumps({"x": entry}).encode()
        path = autopar.write(len(header).to_bytes(8, "little") + header, "zeros")
        os.truncate(path, 8 + len(header) + size)
        flags += ["--input", path]
    planned = autopar.explain(*flags)["ranks"][0]["peak_bytes"]
    autopar.launcher = [sys.executable, ROOT / "bench/peak_memory.py", *mpirun(ranks)]
    assert planned < int(autopar.succeed("run", *flags)[0]) < planned + 35e6


@pytest.mark.parametrize("owner", ["own", "theirs"])
def test_an_embedder_opens_sessions_in_turn(autopar, owner):
    autopar.succeed(
        "compile", autopar.write(total_of(2, 4)), "--mesh=x=2", "--shard=x=_,x", "-o", "plan"
    )
    script = [sys.executable, "-B", Path(__file__).parent / "embedder.py"]
    library = BINARY.parents[1] / "lib/libautopar-runtime.so"
    output = subprocess.check_output(
        [*mpirun(2), *script, library, autopar.folder / "plan", owner],
        env=os.environ | {"AUTOPAR_CC": autopar.compiler},
        timeout=PATIENCE_SECONDS,
    )
    ranks = [json.loads(text) for text in output.splitlines()]
    assert sorted(found["rank"] for found in ranks) == [0, 1]
    for found in ranks:
        assert found["processes"] == found["threads"]
        assert found["processes"][0] != found["processes"][1]
        assert "rank 1 has the seed 1" in found["refusal"]
        assert owner == "theirs" or "MPI has ended" in found["after the end"]


def test_weights_are_rank_0s_and_a_batch_that_differs_is_refused(autopar):
    program = autopar.write(line.PROGRAM)
    autopar.succeed("compile", program, "--mesh=dp=2", "--optimizer=sgd", "-o", "plan")
    script = [sys.executable, "-B", Path(__file__).parent / "feeder.py"]
    output = subprocess.check_output(
        [*mpirun(2), *script, BINARY.parents[1] / "lib/libautopar-runtime.so", "plan"],
        cwd=autopar.folder,
        env=os.environ | {"AUTOPAR_CC": autopar.compiler},
        timeout=PATIENCE_SECONDS,
    )
    first, second = map(json.loads, output.splitlines())
    assert first == second
    assert "step 1: 'x' differs between rank 1 and rank 0" in first["refusal"]
    assert first["loss"] == pytest.approx((3 * 1 * 3 * 2) ** 2)
    assert "other values of the frozen 'base.weight'" in first["load"]


@pytest.mark.parametrize(("name", "step"), [("head.weight", 1), ("x", 3)])
def test_input_files_that_differ_are_refused(autopar, name, step):
    """They differ in one element, which for `x` is not in rank 1's block."""
    tensors = line.TENSORS | {"x": np.stack([line.BATCH["x"]] * 4)}
    changed = tensors[name].copy()
    changed[2, 0] += 1
    save(autopar.folder / "in0", tensors)
    save(autopar.folder / "in1", tensors | {name: changed})
    autopar.launcher = [*mpirun(2), "sh", "-c", 'exec "$@" --input=in$OMPI_COMM_WORLD_RANK', "sh"]
    flags = ["--mesh=dp=2", "--optimizer=sgd", "--steps=4", "--checkpoint=c"]
    message = autopar.refuse("run", autopar.write(line.PROGRAM), *flags)
    assert message.count(f"step {step}: '{name}' differs between rank 1 and rank 0") == 1
    assert ("saved after step 2" in message) == (step == 3)


def test_the_command_needs_no_mpi_to_start():
    assert b"libmpi" not in subprocess.check_output(["ldd", BINARY])


def test_training_across_two_machines(autopar):
    flags = [MODEL.write(autopar), "--mesh=dp=2", *DP, "--zero=1", *TRAINING]
    apart = replace(autopar, launcher=two_machines()).run(*flags)
    assert_same_bits(apart.tensors, autopar.run(*flags).tensors)
    (link,) = json.loads((autopar.folder / "link.json").read_text())
    assert link["stats64"]["rx"]["bytes"] > 2 * apart.report["ranks"][0]["received_bytes"]
