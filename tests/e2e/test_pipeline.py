"""What pipelines promise: makespans, memory, shared weights, and plans that do not grow."""

from collections import deque

import numpy as np
import pytest
from clusters import cluster_file
from graph import Graph
from harness import Json, assert_close, each_rank
from layouts import Layout, Mesh
from llama import DP, TP, Llama
from reference import Training, evaluate

DEEP = Llama(layers=12, seq=64, batch=16)


def pipeline(autopar, schedule, stages, micro_batches, chunks=1) -> Json:
    return autopar.explain(
        DEEP.write(autopar),
        *("--optimizer=adamw", f"--mesh=pp={stages}", "--pipeline-axis=pp", f"--chunks={chunks}"),
        *(f"--schedule={schedule}", f"--micro-batches={micro_batches}"),
    )


def makespan(report: Json) -> int:
    """F takes one unit, and the backward pass two, which B shares with W where there is one."""
    queues = [deque(tuple(j) for j in jobs if j[0] in "FBW") for jobs in each_rank(report, "jobs")]
    planned = {job for queue in queues for job in queue}
    ends, clocks = {}, [0] * len(queues)
    while any(queues):
        done = len(ends)
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            kind, part, chunk = queue[0]
            needs = {
                "F": {("F", part, chunk - 1)},
                "B": {("F", part, chunk), ("B", part, chunk + 1)},
                "W": {("B", part, chunk), ("B", part, chunk + 1)},
            }[kind] & planned
            if needs <= ends.keys():
                is_split = {("B", part, chunk), ("W", part, chunk)} <= planned
                start = max([clocks[rank], *(ends[job] for job in needs)])
                clocks[rank] = ends[queue.popleft()] = start + (1 if kind == "F" or is_split else 2)
        assert len(ends) > done, "the jobs wait for each other"
    return max(clocks)


@pytest.mark.parametrize("schedule", ["fthenb", "1f1b"])
@pytest.mark.parametrize(("p", "m"), [(2, 1), (4, 2), (3, 7), (4, 16)])
def test_makespan_without_interleaving(autopar, schedule, p, m):
    assert makespan(pipeline(autopar, schedule, p, m)) == 3 * (m + p - 1)


@pytest.mark.parametrize(("p", "m", "v"), [(2, 2, 2), (2, 8, 3), (4, 8, 2), (3, 6, 4)])
def test_makespan_of_vpp(autopar, p, m, v):
    assert makespan(pipeline(autopar, "vpp", p, m, v)) == 3 * (m * v + p - 1)


@pytest.mark.parametrize(("p", "m"), [(2, 2), (3, 7), (4, 4), (4, 16)])
def test_makespan_of_zb(autopar, p, m):
    assert makespan(pipeline(autopar, "zb", p, m)) == 3 * m + p - 1


@pytest.mark.parametrize(("p", "m"), [(2, 3), (3, 7), (4, 8), (4, 16)])
def test_zbv_has_no_bubble_but_the_first_forwards(autopar, p, m):
    assert makespan(pipeline(autopar, "zbv", p, m, 2)) == 6 * m + p - 1


@pytest.mark.parametrize(("p", "m"), [(1, 2), (2, 1), (4, 2), (3, 4)])
def test_zbv_goes_down_the_stages_and_back(autopar, p, m):
    for stage, jobs in enumerate(each_rank(pipeline(autopar, "zbv", p, m, 2), "jobs")):
        wanted = [[part, chunk] for part in range(m) for chunk in (stage, 2 * p - 1 - stage)]
        for kind in "FBW":
            assert sorted(job[1:] for job in jobs if job[0] == kind) == wanted


@pytest.mark.parametrize(
    "flags", [["--mesh=pp=3"], ["--mesh=pp=2,dp=2,tp=2", *DP, *TP, "--zero=2"]], ids=len
)
def test_zbv_keeps_the_numbers(autopar, flags):
    program = Llama(layers=4).write(autopar)
    flags = [*flags, "--optimizer=adamw", "--pipeline-axis=pp", "--schedule=zbv"]
    assert "passed" in autopar.run(program, *flags, "--micro-batches=3", "--check").messages
    assert "two chunks on each stage" in autopar.refuse("explain", program, *flags, "--chunks=3")


def test_a_pending_sum_is_reduced_before_it_leaves_its_stage(autopar):
    model = Llama(layers=8, hidden=256, seq=256)
    flags = ["--mesh=pp=2,tp=2", *TP, "--pipeline-axis=pp", "--sequence-parallel=tp"]
    cluster = cluster_file(autopar, ranks_per_node=2, network_bytes_per_second=1e6)
    report = autopar.explain(
        model.write(autopar), "--optimizer=sgd", f"--cluster={cluster}", *flags
    )
    there_and_back = 2 * model.stream_bytes / 2
    assert report["predicted"]["step_seconds"] == pytest.approx(there_and_back / 1e6, rel=0.01)


@pytest.mark.parametrize("schedule", ["fthenb", "1f1b", "vpp", "zb"])
@pytest.mark.parametrize(("p", "m", "v"), [(4, 1, 2), (4, 3, 3), (3, 5, 2)])
def test_any_count_runs_each_job_once(autopar, schedule, p, m, v):
    report = pipeline(autopar, schedule, p, m, v)
    for stage, jobs in enumerate(each_rank(report, "jobs")):
        forwards = sorted(job[1:] for job in jobs if job[0] == "F")
        assert forwards == [[part, chunk] for part in range(m) for chunk in range(stage, p * v, p)]
    assert makespan(report) >= 3 * m * v


def test_1f1b_and_zb_hold_a_few_micro_batches(autopar):
    peak = {
        schedule: max(each_rank(pipeline(autopar, schedule, 4, 16), "peak_bytes"))
        for schedule in ("fthenb", "1f1b", "zb")
    }
    assert peak["1f1b"] < 0.4 * peak["fthenb"]
    assert peak["zb"] < 1.25 * peak["1f1b"]


def test_stages_share_the_work_and_pass_only_the_stream(autopar):
    report = pipeline(autopar, "1f1b", 4, 4)
    flops = each_rank(report, "matmul_flops")
    assert max(flops) < 1.15 * np.mean(flops)
    assert sorted(sum(each_rank(report, "params"), [])) == sorted(DEEP.weights)
    assert sum(each_rank(report, "state_bytes")) == 3 * DEEP.weight_bytes
    assert each_rank(report, "received_bytes") == [n * DEEP.stream_bytes for n in (1, 2, 2, 1)]


def test_every_stage_keeps_the_split_of_the_batch(autopar):
    flags = ["--mesh=pp=4,dp=2,tp=2", *DP, *TP, "--pipeline-axis=pp", "--micro-batches=4"]
    whole, split = (
        autopar.explain(DEEP.write(autopar), "--optimizer=adamw", *more) for more in ([], flags)
    )
    assert [sum(each_rank(split, "matmul_flops"))] == each_rank(whole, "matmul_flops")


@pytest.mark.parametrize("schedule", ["1f1b", "zb"])
def test_a_weight_of_three_stages_stays_one_weight(autopar, schedule):
    """Each stage also returns its copy, as it was before the last step."""
    meshes = [Mesh(f"s{stage}", {"dp": 2}, [2 * stage, 2 * stage + 1]) for stage in range(3)]
    graph, random = Graph(meshes), np.random.default_rng(0)
    x = graph.argument(random.standard_normal((7, 4)), "ap.batch", Layout(meshes[0], [["dp"], []]))
    weight, copies = graph.argument(random.standard_normal((4, 4)) / 2, "ap.param"), []
    for mesh in meshes:
        x = graph.op("reshard", x, layout=Layout(mesh, [["dp"], []]))
        x = graph.op("tanh", graph.op("matmul", x, weight))
        copies.append(graph.op("neg", weight, layout=Layout(mesh, [[], []])))
    graph.results = [graph.op("reduce", x, kind="sum", dims=[0, 1]), *copies]
    training = Training("sgd", lr=0.5, momentum=0.9, clip_norm=0.1)
    flags = [*training.flags, "--steps=4", "--grads", "--micro-batches=3", f"--schedule={schedule}"]
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, training, steps=4), tolerance=1e-5)
    assert each_rank(run.report, "params") == [[weight.name]] * 6
    assert len({run.tensors[f"out{1 + stage}"].tobytes() for stage in range(3)}) == 1


def plan_bytes(autopar, dp, micro_batches, *flags):
    """The weights split evenly, since ragged blocks need kernels of their own."""
    sizes = {"hidden": 2048, "ffn": 4096, "vocab": 1024, "heads": 16}
    model = Llama(layers=8, batch=dp * micro_batches, **sizes)
    plan = autopar.folder / "plan"
    autopar.succeed(
        *("compile", model.write(autopar), "-o", plan, f"--micro-batches={micro_batches}", *flags),
        *(f"--mesh=pp=4,dp={dp},tp=2", *DP, *TP, "--pipeline-axis=pp"),
        *("--optimizer=adamw", "--zero=1", "--zero-axis=dp"),
    )
    return plan.stat().st_size


def test_a_plan_does_not_grow_with_dp(autopar):
    assert plan_bytes(autopar, 512, 4) < 1.05 * plan_bytes(autopar, 2, 4)


@pytest.mark.parametrize("schedule", ["fthenb", "1f1b", "zb", "vpp --chunks 2"])
def test_a_plan_does_not_grow_with_its_micro_batches(autopar, schedule):
    flags = ("--schedule", *schedule.split())
    assert plan_bytes(autopar, 2, 2048, *flags) < 1.05 * plan_bytes(autopar, 2, 16, *flags)
