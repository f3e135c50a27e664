"""The autopar command on the stand-ins, with threads and with processes. $AUTOPAR is the binary."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
AUTOPAR = os.environ["AUTOPAR"]
TRAIN = [
    str(ROOT / "tests/gpu/block.mlir"),
    *("--target", "cuda", "--optimizer", "adamw", "--clip-norm", "1", "--steps", "2", "--grads"),
    *("--mesh", "dp=2,tp=2", "--shard", "ids=dp,_", "--shard", "labels=dp,_"),
    *("--shard", "table=tp,_", "--shard", "query=_,tp", "--shard", "key=_,tp"),
    *("--shard", "up=_,tp", "--shard", "down=tp,_"),
]
SAVE = ["--output", "out", "--report", "report"]

# Rank 0 is idle, and each block is larger than the pieces in which it travels there.
FAR_FROM_RANK_0 = """
ap.mesh @m axes = ["x"] shape = [2] ranks = [2, 1]
#rows = #ap.dist<@m, [["x"], []]>
func.func @main(%a: tensor<2101x1001xf32, #rows>) -> tensor<2101x1001xf32, #rows> {
  %0 = ap.neg %a : (tensor<2101x1001xf32, #rows>) -> tensor<2101x1001xf32, #rows>
  return %0 : tensor<2101x1001xf32, #rows>
}
"""
LOOK_UP = """
func.func @main(%table: tensor<3x1xf32> {ap.name = "table"}, %ids: tensor<2xi64> {ap.name = "ids"})
    -> tensor<2x1xf32> {
  %0 = ap.embedding %table, %ids : (tensor<3x1xf32>, tensor<2xi64>) -> tensor<2x1xf32>
  return %0 : tensor<2x1xf32>
}
"""

needs_mpirun = pytest.mark.skipif(
    not shutil.which("mpirun") or os.environ.get("AUTOPAR_TEST_MPI") == "false",
    reason="Open MPI is not installed, or this build has no MPI transport",
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(*words, **settings):
    return subprocess.run(
        words, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False
    )


def mpirun(ranks, *words, **settings):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]
    launcher += ["--mca", "btl", "^tcp"]  # about whose interfaces Open MPI 5 may complain
    # Open MPI never frees what it starts with.
    return call(*launcher, AUTOPAR, "run", *words, ASAN_OPTIONS="detect_leaks=0", **settings)


def srun(ranks, *words, **settings):
    """As srun would, but waits for every rank to end by itself."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(ranks)}
    processes = [
        subprocess.Popen(
            [AUTOPAR, "run", *words],
            env=os.environ | settings | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in map(str, range(ranks))
    ]
    texts = [process.communicate(timeout=300) for process in processes]
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *text)
        for process, text in zip(processes, texts, strict=True)
    ]


def saved(*runs):
    """What successful runs with SAVE left, less the times."""
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * len(runs)
    report = json.loads(Path("report").read_text())
    result = Path("out").read_bytes(), report["ranks"], [step["loss"] for step in report["steps"]]
    Path("out").unlink()
    Path("report").unlink()
    return result


def test_runs_repeat_bit_for_bit_whichever_stream_is_early():
    first = saved(call(AUTOPAR, "run", *TRAIN, *SAVE, "--check"))
    for stream in "01":
        assert saved(call(AUTOPAR, "run", *TRAIN, *SAVE, FAKE_GPU_EAGER_STREAM=stream)) == first


def test_a_plan_with_cubins_builds_nothing(tmp_path):
    assert call(AUTOPAR, "compile", *TRAIN, "--arch", "sm_80", "-o", "plan").returncode == 0
    bare = {"PATH": str(tmp_path), "AUTOPAR_CACHE_DIR": str(tmp_path / "cache")}
    from_plan = saved(call(AUTOPAR, "run", "plan", "--steps", "2", "--grads", *SAVE, **bare))
    assert from_plan == saved(call(AUTOPAR, "run", *TRAIN, *SAVE))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"FAKE_GPU_COUNT": "3"}, "found 3 GPUs, and this machine needs 4"),
        ({"FAKE_GPU_MEMORY_MIB": "8"}, "MiB free of 8.0 MiB"),
        ({"FAKE_NCCL_VERSION": "21903"}, "found NCCL 2.19.3"),
        ({"FAKE_NCCL_ERROR_AT": "2", "FAKE_NCCL_FAULTY_GPU": "3"}, "NCCL failed: a remote error"),
    ],
)
def test_a_failure_is_one_message_and_no_file(settings, words):
    run = call(AUTOPAR, "run", *TRAIN, *SAVE, **settings)
    assert (run.returncode, run.stdout, run.stderr.count("autopar: ")) == (1, "", 1)
    assert words in run.stderr.partition("autopar: ")[2]
    assert not list(Path().iterdir())


@pytest.mark.parametrize("folder", ["autopar.scripts", "autopar/lib"])
def test_the_libraries_are_found_where_pytorchs_wheels_put_them(tmp_path, folder):
    stand_ins = Path(os.environ["AUTOPAR_BUILD_DIR"]) / "tests/gpu/stand_ins"
    site = tmp_path / "site [packages]"
    packages = {"nvrtc": "cuda_nvrtc", "cublasLt": "cublas", "nccl": "nccl", "cudnn": "cudnn"}
    places = {stem: site / "nvidia" / name / "lib" for stem, name in packages.items()}
    copies = []
    for stem, place in (places | {"cuda": tmp_path / "driver"}).items():
        place.mkdir(parents=True)
        copies += [shutil.copy(x, place) for x in stand_ins.glob(f"lib{stem}.so.*[0-9]")]
    (site / folder).mkdir(parents=True)
    command = shutil.copy(AUTOPAR, site / folder)
    settings = {"LD_LIBRARY_PATH": str(tmp_path / "driver"), "LD_DEBUG": "files"}
    run = call(command, "run", *TRAIN, "--amp=bf16", **settings)
    assert run.returncode == 0, run.stderr[-2000:]
    loaded = {os.path.realpath(x) for x in re.findall("calling init: (.*)", run.stderr)}
    assert len(copies) >= 4 and loaded >= set(map(os.path.realpath, copies))


def test_a_checkpoint_passes_between_threads_processes_and_targets():
    whole = saved(call(AUTOPAR, "run", *TRAIN, *SAVE, "--steps=3"))
    step = [*TRAIN, *SAVE, "--steps=1", "--checkpoint=c"]
    saved(call(AUTOPAR, "run", *step))
    saved(*srun(4, *step, "--resume=c", AUTOPAR_RENDEZVOUS="meeting"))
    on_cpu = saved(call(AUTOPAR, "run", *TRAIN, *SAVE, "--target=cpu", "--resume=c", "--steps=1"))
    assert on_cpu[2] == pytest.approx(whole[2][2:], rel=1e-5)
    assert saved(call(AUTOPAR, "run", *step, "--resume=c"))[0] == whole[0]


@needs_mpirun
def test_mpirun_gives_the_bits_of_threads_and_prints_once():
    run = mpirun(4, *TRAIN, *SAVE, "--check")
    assert saved(run) == saved(call(AUTOPAR, "run", *TRAIN, *SAVE))
    assert run.stdout.count("check against one rank passed") == 1


@needs_mpirun
def test_a_wrong_launch_is_refused():
    run = mpirun(2, *TRAIN)
    assert run.returncode == 1
    assert "mpirun started 2 processes, and the plan needs 4" in run.stderr
    first, *others = srun(4, *TRAIN, "--target", "cpu")
    assert all(rank.returncode == 1 for rank in [first, *others])
    assert "use the mpirun that comes with the MPI library, or srun --mpi=pmix" in first.stderr


def test_an_idle_rank_0_collects_large_blocks():
    Path("far.mlir").write_text(FAR_FROM_RANK_0)
    ranks = srun(3, "far.mlir", "--target", "cuda", *SAVE)
    assert saved(*ranks)[0] == saved(call(AUTOPAR, "run", "far.mlir", *SAVE))[0]
    assert [rank.stdout for rank in ranks[1:]] == ["", ""]
    assert [path.name for path in Path().iterdir()] == ["far.mlir"]


def test_each_process_writes_its_own_trace():
    Path("far.mlir").write_text(FAR_FROM_RANK_0)
    saved(*srun(3, "far.mlir", "--target", "cuda", "--trace", "trace", *SAVE))
    for rank, name in enumerate(["trace", "trace.1", "trace.2"]):
        events = json.loads(Path(name).read_text())["traceEvents"]
        assert "waiting for the GPU after each instruction" in events[0]["args"]["name"]
        assert {event["tid"] for event in events} == {rank}
        assert any(event.get("cat") == "job" for event in events) == (rank > 0)


def test_a_wrong_id_on_another_process_is_named_by_rank_0():
    Path("look_up.mlir").write_text(LOOK_UP)
    header = json.dumps(
        {
            "ids": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
            "table": {"dtype": "F32", "shape": [3, 1], "data_offsets": [16, 28]},
        }
    ).encode()
    data = struct.pack("<2q3f", 1, 9, 0, 0, 0)
    Path("input").write_bytes(struct.pack("<Q", len(header)) + header + data)
    flags = ["--target", "cuda", "--mesh", "dp=2", "--shard", "ids=dp", "--input", "input"]
    ranks = srun(2, "look_up.mlir", *flags)
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "ids[1] is 9, outside the range 0 to 2" in ranks[0].stderr


def test_every_process_outlives_a_hang_by_its_timeout():
    assert call(AUTOPAR, "run", *TRAIN).returncode == 0  # So that no rank is late from building.
    for rank in srun(4, *TRAIN, "--timeout", "3", FAKE_NCCL_HANG_AT="1"):
        assert rank.returncode == 1
        assert "timed out after 3 s" in rank.stderr


def test_gpu_check_passes_and_can_fail():
    check = [sys.executable, "bundle/gpu-check", "--only"]
    prepared = call(ROOT / "scripts/gpu-check", "--prepare", "bundle", PYTHON=sys.executable)
    assert prepared.returncode == 0, prepared.stderr
    run = call(*check, "answers,one-gpu", FAKE_GPU_COUNT="1")
    assert run.returncode == 0, run.stdout
    assert "skipped  answers: dp2-tp2: it needs 4 GPUs" in run.stdout
    assert "passed   one-gpu: dp2-tp2" in run.stdout

    answer = Path("bundle/answers/adamw.safetensors")
    answer.write_bytes(answer.read_bytes()[:-4] + struct.pack("<f", 100))
    run = call(*check, "answers", FAKE_GPU_COUNT="1")
    assert run.returncode == 1
    assert "FAILED   answers: adamw" in run.stdout
    assert call(*check, "answers", FAKE_GPU_COUNT="0").returncode == 1
