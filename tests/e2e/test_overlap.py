"""What a CUDA plan overlaps, read from the plan dialect. Nothing here runs on a GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import cluster_file
from llama import DP, TP, Llama
from plan_text import read_plan

MATRICES_A_LAYER = 7
ZERO = {
    "zero0": [],
    "zero1": ["--zero=1"],
    "zero2": ["--zero=2"],
    "zero3": ["--zero=3"],
    "kept": ["--zero=3", "--keep-gathered=true"],
}
# With the number of layers: a job must have more than one.
PIPELINES = {
    "flat": ([], 3),
    "fthenb": (["--pipeline-axis=pp", "--schedule=fthenb"], 4),
    "1f1b": (["--pipeline-axis=pp", "--schedule=1f1b"], 4),
    "vpp": (["--pipeline-axis=pp", "--schedule=vpp", "--chunks=2"], 6),
    "zb": (["--pipeline-axis=pp", "--schedule=zb"], 4),
}
SEQUENCE = ["--sequence-parallel=tp"]
OTHERS = [
    [[], ["--amp=bf16"]],
    [[], ["--micro-batches=2"]],
    [[], ["--recompute=model.layers.*"]],
    [[], TP, TP + SEQUENCE],
    [[], ["--clip-norm=1"]],
]


def sized(layers, batch=8):
    """Each layer is over the size at which a bucket may end, and pieces pay in some places."""
    return Llama(layers, 2048, 8192, 16, 4, vocab=8192, seq=2048, batch=batch)


def plan_of(autopar, program, *flags):
    options = " ".join(flag.removeprefix("--") for flag in flags)
    pipeline = f"--ap-pipeline=optimizer=sgd target=cuda {options}"
    return read_plan(autopar.opt(program, "--verify-each=false", pipeline))


def moves_weights(program, call):
    """Or their gradients. Only those travel over dp as float vectors and matrices."""
    if '"dp"' not in call.axes:
        return False
    source = program.buffers[call.reads[0]]
    return source.rank in (1, 2) and source.dtype != "i64"


def products_in(program, first, end):
    return sum(call.is_product for call in program.calls[first:end])


def bucket_faults(calls):
    """The table, the last norm and the head are layers too, and a chunk may split a layer.

    Under zb, B has the head's gradient, and of the layers only their vectors.
    """
    for kind in {(call.name, call.axes) for _, call in calls}:
        alike = [call.members for _, call in calls if (call.name, call.axes) == kind]
        layers = sum(alike) // (2 if "tp" in kind[1] else MATRICES_A_LAYER)
        if len(alike) > max(layers, 1) + 3:
            yield f"{kind[0]} goes in calls of {alike}"


def prefetch_faults(program, calls):
    """A gather is issued before the weights of the one before it are read."""
    gathers = [index for index, call in calls if call.name == "plan.nccl.all_gather"]
    for earlier, later in itertools.pairwise(gathers):
        if products_in(program, program.first_read(earlier), later):
            yield f"gather {later} is issued after the products of the layer before it"


def stall_faults(program, job, calls):
    """Only what a job issues before its first work or after its last may stall it."""
    kind = program.jobs[job]
    work = [
        index
        for index, call in program.of_job(job)
        if (not call.is_collective if kind == "O" else call.is_product)
    ]
    for index, call in calls[1:-1] if kind == "O" else calls:
        inside = work and (kind == "O" or work[0] < index < work[-1])
        if inside and call.awaited and not any(index < each < call.awaited for each in work):
            yield f"compute waits for {call.name} {index} at once"


def first_pass_faults(program, calls):
    """The prologue's gathers are waited for one by one, as the forward pass reaches their layer.

    Collectives have one stream, so the first one after the prologue waits for all that are left.
    """
    later = (i for i, call in enumerate(program.calls) if call.is_collective and call.job > 0)
    blocked = next(later, len(program.calls))
    for index, call in calls:
        if products_in(program, call.awaited, min(program.first_read(index), blocked)):
            yield f"compute waits for gather {index} before an earlier layer's products"


def faults(program):
    for job, kind in enumerate(program.jobs):
        calls = [each for each in program.of_job(job) if moves_weights(program, each[1])]
        found = [*bucket_faults(calls), *stall_faults(program, job, calls)]
        if kind in "FB":
            found += prefetch_faults(program, calls)
        if kind == "P":
            found += first_pass_faults(program, calls)
        yield from (f"{kind}: {fault}" for fault in found)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("zero", ZERO)
def test_every_combination_of_flags_overlaps(autopar, zero, pipeline):
    stages, layers = PIPELINES[pipeline]
    program = sized(layers).write(autopar)

    def check(choice):
        flags = [*ZERO[zero], *stages, *itertools.chain(*choice)]
        mesh = "dp=2" + ",tp=2" * (TP[0] in flags) + ",pp=2" * bool(stages)
        plan = plan_of(autopar, program, f"--mesh={mesh}", *DP, *flags)
        assert all(any(moves_weights(part, call) for call in part.calls) for part in plan)
        shown = " ".join(flag for flag in flags if flag not in TP[1:])
        return [f"{shown}: {fault}" for part in plan for fault in faults(part)]

    with ThreadPoolExecutor(2) as pool:
        found = list(itertools.chain(*pool.map(check, itertools.product(*OTHERS))))
    assert not found, "\n".join(found)


def large(batch):
    """One layer of Llama 8B."""
    return Llama(1, 4096, 14336, 32, 8, vocab=32768, seq=4096, batch=batch)


EIGHT_WAYS = ["--mesh=dp=2,tp=8", *DP, *TP, "--amp=bf16"]


@pytest.mark.parametrize(("batch", "flags"), [(2, []), (4, []), (4, SEQUENCE)])
def test_pieces_cost_no_bytes_and_no_copies(autopar, batch, flags):
    """On a link that small pieces fill too."""
    program = large(batch).write(autopar)
    rates = {"products_bf16": 798e12, "kernels": 3e12, "link": [[2.5e5, 360e9]]}
    flags = [*flags, f"--cluster={cluster_file(autopar, launch_seconds=5e-6, **rates)}"]
    whole, cut = (
        autopar.explain(program, "--optimizer=sgd", "--target=cuda", *EIGHT_WAYS, *flags, *more)
        for more in (["--overlap-pieces=1"], [])
    )
    whole, cut = whole["ranks"][0], cut["ranks"][0]
    assert sum(cut["collectives"].values()) > sum(whole["collectives"].values())
    for field in ("received_bytes", "matmul_flops"):
        assert cut[field] == whole[field]
    assert cut["kernel_bytes"] <= whole["kernel_bytes"]
    # An all-reduce in pieces no longer works in place, which costs a rank's stream in bf16.
    assert cut["peak_bytes"] <= whole["peak_bytes"] + large(batch).stream_bytes / 4


@pytest.mark.parametrize("flags", [[], SEQUENCE], ids=str)
def test_the_default_pieces_are_predicted_to_gain(autopar, flags):
    flags = ["--optimizer=sgd", "--target=cuda", "--cluster=h100", *EIGHT_WAYS, *flags]
    whole, cut = (
        autopar.explain(large(16).write(autopar), *flags, *more)
        for more in (["--overlap-pieces=1"], [])
    )
    assert cut["predicted"]["step_seconds"] < 0.98 * whole["predicted"]["step_seconds"]
    for field in ("received_bytes", "matmul_flops"):
        assert cut["ranks"][0][field] == whole["ranks"][0][field]


@pytest.mark.parametrize("flags", [[], SEQUENCE], ids=str)
def test_of_a_collective_only_one_piece_is_exposed(autopar, flags):
    def exposed(pieces):
        """The bytes that no product runs beside, in whole streams."""
        program = large(16).write(autopar)
        (plan,) = plan_of(autopar, program, *EIGHT_WAYS, *flags, f"--overlap-pieces={pieces}")
        sizes = [
            max(plan.buffers[name].size for name in (call.reads[0], call.writes[0]))
            for index, call in enumerate(plan.calls)
            if "tp" in call.axes
            and plan.buffers[call.reads[0]].dtype == "bf16"
            and products_in(plan, index, call.awaited) == 0
        ]
        return sum(sizes) / (large(16).stream_bytes / 4)

    beside_the_table = 2 if flags else 1  # A lookup is no product.
    assert exposed(1) >= beside_the_table + 2
    assert exposed(4) - beside_the_table <= (exposed(1) - beside_the_table) / 4


def test_small_collectives_stay_whole(autopar):
    program = Llama(hidden=256, ffn=704, seq=128).write(autopar)
    flags = ["--mesh=tp=2", *TP, *SEQUENCE]
    assert plan_of(autopar, program, *flags) == plan_of(
        autopar, program, *flags, "--overlap-pieces=1"
    )
