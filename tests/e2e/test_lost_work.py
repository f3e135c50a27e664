"""Kills, signals and full disks cost no finished work."""

import json
import os
import random
import re
import signal
import subprocess
import time

import numpy as np
import pytest
from background import finish, mpirun, needs_mpirun, process_of_rank, started, wait_for_a_step
from checkpoints import INDEX, contents_of, index_of, strays_in, tensors_of
from harness import PATIENCE_SECONDS, assert_same_bits, load, save
from models import tied_model

FOREVER = "--steps=1000000000"


@pytest.fixture
def plan(autopar):
    strategy = ["--mesh=dp=2", "--shard=a[01]=dp", "--zero=1", "--optimizer=adamw", "--lr=0.01"]
    autopar.succeed("compile", autopar.write(str(tied_model(32))), *strategy, "-o", "a.plan")
    return autopar.folder / "a.plan"


def wait_until(process, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_continues(autopar, plan):
    """Two more steps from `c` must end as a run that was never stopped. Returns the step of `c`."""
    step = index_of(autopar.folder / "c")["step"]
    resumed = autopar.run(plan, "--resume=c", "--steps=2")
    whole = autopar.run(plan, f"--steps={step + 2}")
    assert resumed.losses == whole.losses[step:]
    assert_same_bits(resumed.tensors, whole.tensors)
    return step


def test_a_save_killed_at_20_random_moments(autopar, plan):
    """The process is frozen at random times, and killed once it is caught inside a save."""
    folder, moments, losses = autopar.folder / "c", random.Random(0), {}
    flags = [plan, "--resume=c", "--checkpoint=c"]

    def is_caught_saving(process):
        time.sleep(moments.uniform(0, 0.005))
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if strays_in(folder):
            return True
        process.send_signal(signal.SIGCONT)
        return False

    autopar.succeed("run", plan, "--checkpoint=c")
    for _ in range(20):
        with started(autopar, *flags, "--checkpoint-every=1", FOREVER) as process:
            wait_for_a_step(process)
            wait_until(process, lambda process=process: is_caught_saving(process))
            process.kill()
            assert finish(process)[0] == -signal.SIGKILL
        report = json.loads(autopar.succeed("run", *flags, "--json")[0])
        losses[report["steps_before"]] = report["steps"][0]["loss"]
        assert not strays_in(folder)
    whole = autopar.run(plan, f"--steps={max(losses) + 1}", "--checkpoint=whole")
    assert len(losses) == 20
    assert losses == {step: whole.losses[step] for step in losses}
    assert_same_bits(tensors_of(folder), tensors_of(autopar.folder / "whole"))


@pytest.mark.parametrize("flag", ["--checkpoint=c", "--output=out", "--report=out", "--trace=out"])
def test_a_write_that_fails_midway_leaves_what_was_there(autopar, plan, flag):
    autopar.succeed("run", plan, "--checkpoint=c")
    autopar.write("old", "out")
    before, names = contents_of(autopar.folder / "c"), {*autopar.folder.iterdir()}
    limit = ["prlimit", "--fsize=5000"]
    with started(autopar, plan, "--resume=c", "--steps=200", flag, launcher=limit) as process:
        wait_for_a_step(process)
        status, message = finish(process)
    assert status == 1 and message.endswith("cannot write it: File too large\n")
    assert contents_of(autopar.folder / "c") == before
    assert (autopar.folder / "out").read_text() == "old" and {*autopar.folder.iterdir()} == names


def test_a_full_disk_is_found_early_and_costs_no_checkpoint(autopar, plan):
    """The disk is a tmpfs that only this test's shell can see, with room for one checkpoint."""
    (autopar.folder / "disk").mkdir()
    shell = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64k tmpfs disk"
    if subprocess.run([*shell, mount], cwd=autopar.folder, check=False).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    script = f'{mount} && "$@" >/dev/null && ! "$@" --resume=disk/c && cp -r disk/c .'
    with started(autopar, plan, "--checkpoint=disk/c", launcher=[*shell, script, "sh"]) as process:
        assert process.stdout.read() == ""
        status, message = finish(process)
    assert status == 0 and "disk/c: no space for a checkpoint" in message
    assert assert_continues(autopar, plan) == 1


def batches(count):
    ids, labels = np.random.default_rng(0).integers(5, size=(2, count, 8))
    labels[:, 0] = -100
    return tied_model(32).inputs | {"a0": ids, "a1": labels}


@pytest.mark.parametrize(
    ("launcher", "wrong", "words"),
    [
        ([], 5, "step 4: a1[7] is 5"),
        ([], 0.5, "is 0.5, which is not an i64"),
        pytest.param(mpirun(2), -1, "step 4: a1[7] is -1", marks=needs_mpirun),
    ],
)
def test_a_wrong_batch_costs_no_earlier_step(autopar, plan, launcher, wrong, words):
    good = batches(6)
    whole = autopar.run(plan, "--steps=6", inputs=good)
    labels = good["a1"].astype(type(wrong))
    labels[3, 7] = wrong
    given = save(autopar.folder / "in", good | {"a1": labels})
    flags = [plan, "--input", given, "--checkpoint=c", "--steps=6"]
    with started(autopar, *flags, launcher=launcher) as process:
        status, message = finish(process)
    assert status == 1 and words in message and "saved after step 3" in message
    labels[3, 7] = good["a1"][3, 7]
    resumed = autopar.run(plan, "--resume=c", "--steps=3", inputs=good | {"a1": labels})
    assert_same_bits(resumed.tensors, whole.tensors)


def write_in_place(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(8))


@pytest.mark.parametrize("change", [write_in_place, lambda path: os.truncate(path, 0)])
def test_an_input_that_is_rewritten_ends_the_run_with_a_save(autopar, plan, change):
    given = save(autopar.folder / "in", batches(10**5))
    with started(autopar, plan, "--input", given, "--checkpoint=c", f"--steps={10**5}") as process:
        wait_for_a_step(process)
        change(given)
        status, message = finish(process)
    step = index_of(autopar.folder / "c")["step"]
    assert status == 1 and "in: the file was rewritten" in message
    assert f"saved after step {step};" in message
    autopar.run(plan, f"--steps={step}", "--checkpoint=whole", inputs=batches(10**5))
    assert_same_bits(tensors_of(autopar.folder / "c"), tensors_of(autopar.folder / "whole"))


def test_a_run_that_diverges_keeps_the_last_good_checkpoint(autopar, plan):
    autopar.succeed("run", plan, "--checkpoint=c")
    before = contents_of(autopar.folder / "c")
    flags = [plan, "--resume=c", "--lr=1e30", "--steps=9"]
    assert "holds a NaN" in autopar.refuse("run", *flags, "--checkpoint=c")
    assert contents_of(autopar.folder / "c") == before


def test_periodic_saves_count_from_the_first_step_of_all(autopar, plan):
    autopar.succeed("run", plan, "--checkpoint=c", "--steps=3")
    flags = ["--resume=c", "--checkpoint=c", "--checkpoint-every=10", FOREVER]
    with started(autopar, plan, *flags) as process:
        wait_until(process, lambda: index_of(autopar.folder / "c")["step"] > 3)
    assert assert_continues(autopar, plan) % 10 == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_last_finished_step(autopar, plan, number):
    autopar.write("old", "out")
    flags = ["--checkpoint=c", "--output=out", "--report=report", FOREVER]
    with started(autopar, plan, *flags) as process:
        wait_for_a_step(process)
        process.send_signal(number)
        status, message = finish(process)
    step = assert_continues(autopar, plan)
    assert status == 128 + number
    assert f"after step {step}; continue with --resume c --steps {10**9 - step}" in message
    assert len(json.loads((autopar.folder / "report").read_text())["steps"]) == step
    assert (autopar.folder / "out").read_text() == "old"


def test_a_second_ctrl_c_ends_a_run_that_cannot_finish(autopar, plan):
    """The report goes to a pipe that no one opens."""
    os.mkfifo(autopar.folder / "pipe")
    with started(autopar, plan, "--checkpoint=c", "--report=pipe", FOREVER) as process:
        wait_for_a_step(process)
        process.send_signal(signal.SIGINT)
        wait_until(process, (autopar.folder / "c" / INDEX).exists)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert finish(process)[0] == -signal.SIGINT


def test_a_reader_that_leaves_costs_no_checkpoint(autopar, plan):
    """As `tee` does at a Ctrl-C, and perhaps before the run hears of it."""
    with started(autopar, plan, "--checkpoint=c", "--steps=300") as process:
        process.stdout.close()
        process.wait(PATIENCE_SECONDS)
    assert index_of(autopar.folder / "c")["step"] == 300


def test_a_file_on_standard_output_is_appended_and_alone(autopar, plan):
    log = autopar.write("earlier\n", "log")
    for flag in ("--report", "--output"):
        with log.open("a") as stream:
            with started(autopar, plan, flag, "/dev/stdout", stdout=stream) as process:
                assert finish(process)[0] == 0
    earlier, report, tensors = log.read_bytes().split(b"\n", 2)
    assert earlier == b"earlier" and len(json.loads(report)["steps"]) == 1
    assert_same_bits(load(autopar.write(tensors, "tensors")), autopar.run(plan).tensors)


@needs_mpirun
def test_processes_and_threads_write_and_read_the_same_files(autopar, plan):
    autopar.succeed("run", plan, "--checkpoint=c", "--steps=2")
    autopar.succeed("run", plan, "--checkpoint=threads", "--resume=c")
    with started(autopar, plan, "--checkpoint=c", "--resume=c", launcher=mpirun(2)) as process:
        assert finish(process) == (0, "")
    assert contents_of(autopar.folder / "c") == contents_of(autopar.folder / "threads")


@needs_mpirun
def test_a_signal_to_one_process_stops_all_at_one_step(autopar, plan):
    with started(autopar, plan, "--checkpoint=c", FOREVER, launcher=mpirun(2)) as process:
        wait_for_a_step(process)
        os.kill(process_of_rank(process, 1), signal.SIGTERM)
        status, message = finish(process)
    assert status == 128 + signal.SIGTERM
    assert re.findall(r"saved after step (\d+)", message) == [str(assert_continues(autopar, plan))]


@needs_mpirun
def test_a_run_whose_rank_is_killed_resumes(autopar, plan):
    flags = ["--checkpoint=c", "--checkpoint-every=50", FOREVER]
    with started(autopar, plan, *flags, launcher=mpirun(2)) as process:
        wait_until(process, (autopar.folder / "c" / INDEX).exists)
        os.kill(process_of_rank(process, 1), signal.SIGKILL)
        assert finish(process)[0] != 0
    assert assert_continues(autopar, plan) % 50 == 0


@needs_mpirun
def test_a_folder_that_the_ranks_do_not_share_is_found_early(autopar, plan):
    apart = 'mkdir "$OMPI_COMM_WORLD_RANK" && cd "$OMPI_COMM_WORLD_RANK" && exec "$@"'
    launcher = [*mpirun(2), "sh", "-c", apart, "sh"]
    with started(autopar, plan, "--checkpoint=c", launcher=launcher) as process:
        assert process.stdout.read().count("loss") == 0
        status, message = finish(process)
    assert status == 1 and message.count("all ranks must share the folder") == 1
