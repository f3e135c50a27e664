"""A rank that is killed or stops answering ends the others, which say where they waited."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from background import (
    finish,
    mpirun,
    needs_mpirun,
    process_of_rank,
    started,
    two_machines,
    wait_for_a_step,
)
from harness import ROOT
from llama import DP, Llama

FOREVER = [ROOT / "examples/mlp.mlir", "--optimizer=sgd", "--steps=1000000000"]
PLACE = r"(all_reduce|all_gather|reduce_scatter) over \w+, in the group of ranks \d, \d"

# Rank 1 alone has a row, and its attention would take hours.
SLOW_RANK_1 = """
ap.mesh @m axes = ["x"] shape = [2] ranks = [1, 0]
!q = tensor<1x1x4000000x1xf32, #ap.dist<@m, [["x"], [], [], []]>>
!sums = tensor<1x1xf32, #ap.dist<@m, [[], []]>>
func.func @main(%q: !q) -> TYPE {
  %own = ap.attention %q, %q, %q : (!q, !q, !q) -> !q
  %shared = ap.reduce %own {kind = "sum", dims = [0, 2]} : (!q) -> !sums
  return VALUE : TYPE
}
"""


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@needs_mpirun
def test_a_killed_process_is_named_by_the_others(autopar):
    with started(autopar, *FOREVER, launcher=mpirun(4)) as process:
        wait_for_a_step(process)
        os.kill(process_of_rank(process, 2), signal.SIGKILL)
        status, messages = finish(process)
    assert status != 0
    for rank in (0, 1, 3):
        assert re.search(f"autopar: rank {rank}: .*{PLACE}.*rank 2 has ended", messages), messages


@needs_mpirun
def test_a_process_killed_on_another_machine_is_not_a_silent_end(autopar):
    flags = [Llama(layers=1).write(autopar), "--mesh=dp=2", *DP, *FOREVER[1:]]
    with started(autopar, *flags, launcher=two_machines()) as process:
        wait_for_a_step(process)
        os.kill(process_of_rank(process, 1), signal.SIGKILL)
        status, messages = finish(process)
    assert status != 0
    # Open MPI 5 ends the process itself when a socket closes.
    assert re.search(f"rank 0.*{PLACE}|Peer host: +machine2", messages), messages


@needs_mpirun
def test_the_others_sleep_until_a_stopped_process_times_out(autopar):
    with started(autopar, *FOREVER, "--timeout=4", launcher=mpirun(4)) as process:
        wait_for_a_step(process)
        waiter = process_of_rank(process, 0)
        os.kill(process_of_rank(process, 2), signal.SIGSTOP)
        before = processor_seconds(waiter)
        time.sleep(2)
        assert processor_seconds(waiter) - before < 0.2
        status, messages = finish(process)
    assert status == 1
    for rank in (0, 1, 3):
        assert re.search(f"autopar: rank {rank}: .*timed out after 4 s in {PLACE}", messages)


@pytest.mark.parametrize("launcher", [[], pytest.param(mpirun(4), marks=needs_mpirun)])
def test_a_job_that_is_suspended_whole_does_not_time_out(autopar, launcher):
    with started(autopar, *FOREVER, "--timeout=3", launcher=launcher) as process:
        wait_for_a_step(process)
        ranks = [process_of_rank(process, rank) for rank in range(4)] if launcher else [process.pid]
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(3.5)
        for pid in ranks:
            os.kill(pid, signal.SIGCONT)
        os.kill(ranks[0], signal.SIGTERM)
        status, messages = finish(process)
    assert status == 128 + signal.SIGTERM, messages


@pytest.mark.parametrize(
    ("value", "kind", "place"),
    [
        ("%shared", "!sums", "in all_reduce over x, in the group of ranks 1, 0"),
        ("%own", "!q", "at the end of step 1"),
    ],
)
def test_a_thread_that_does_not_answer_ends_the_process(autopar, value, kind, place):
    program = autopar.write(SLOW_RANK_1.replace("VALUE", value).replace("TYPE", kind))
    message = autopar.refuse("run", program, "--timeout=0.2")
    assert f"timed out after 0.2 s {place}, waiting for rank 1" in message
