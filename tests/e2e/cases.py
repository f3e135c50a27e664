"""One case of the property test: what a seed draws, and what must hold of it."""

import math
import re
from dataclasses import dataclass, field
from random import Random
from subprocess import TimeoutExpired

import numpy as np
from batch_rows import MayMix
from conditioning import BF16, F32, LEAST_SCALE, Fragile, Precision, difference, robust_answer
from graph import Graph, Value
from harness import QUICK_COMPILER, Autopar, Tensors, each_rank
from layouts import Mesh, lacking
from random_graphs import Grower, Habit
from random_layouts import AXES, draw_axes, draw_layout, draw_meshes, draw_shape, reductions_for
from reference import Training, evaluate

SCHEDULES = ("fthenb", "1f1b", "vpp", "zb", "zbv")
ELEMENT_BYTES = {"f32": 4, "bf16": 2, "i64": 8, "i1": 1}


@dataclass
class Case:
    graph: Graph
    answer: Tensors
    training_flags: list[str] = field(default_factory=list)
    precision: Precision = F32
    strategy_flags: list[str] = field(default_factory=list)
    compiler: str = QUICK_COMPILER
    excuses: list[str] = field(default_factory=list)  # patterns of the refusals that are right
    floor: list[int] | None = None  # the bytes that each rank must receive, and may not exceed

    @property
    def flags(self) -> list[str]:
        return self.training_flags + self.strategy_flags

    @property
    def suits_check(self) -> bool:
        """--check judges a tensor by its own norm, which is all rounding if its terms cancel."""
        floats = (x for x in self.answer.values() if x.dtype.kind == "f" and x.size)
        return self.precision is F32 and all(np.abs(x).max() > LEAST_SCALE / 10 for x in floats)


def draw_reshard(random: Random) -> Case:
    meshes = draw_meshes(random, random.choice((1, 2)))
    shape = draw_shape(random, may_be_empty=random.random() < 0.1, most=5000)
    dtype = random.choice(("f32", "f32", "i64", "i1"))
    reductions = reductions_for(dtype) if random.random() < 0.4 else ()
    source, target = (draw_layout(random, meshes[end], len(shape), reductions) for end in (0, -1))
    numbers = np.random.default_rng(random.getrandbits(32)).integers(-999, 1000, shape)
    data = {"f32": numbers / 64, "i64": numbers << 40, "i1": numbers > 0}[dtype]
    graph = Graph(meshes)
    graph.results = [graph.op("reshard", graph.argument(data, layout=source), layout=target)]
    case = Case(graph, evaluate(graph))
    if not source.pending and not target.pending:
        world = 1 + max(rank for mesh in meshes for rank in mesh.ranks)
        size = ELEMENT_BYTES[dtype]
        case.floor = [size * lacking(source, target, shape, rank) for rank in range(world)]
    return case


def draw_training(random: Random) -> Training:
    training = Training(random.choice(("none", "sgd", "adamw")), random.choice((0.02, 0.1)))
    if training.optimizer == "none":
        return training
    training.weight_decay = random.choice((None, 0.0, 0.3))
    training.clip_norm = random.choice((None, None, 0.1, 1.0, 100.0))
    if training.optimizer == "sgd":
        training.momentum = random.choice((None, 0.8))
    else:
        training.betas = random.choice((None, (0.5, 0.75)))
        # With a tiny one, the update of a gradient near zero is the sign of its rounding error.
        training.eps = 0.1
    return training


def grow_case(random: Random, habit: Habit, training: Training | None, count: int) -> Case:
    steps = random.choice((1, 2, 3)) if training else 1
    while True:
        grower = Grower(random, habit)
        try:
            grower.grow(count, stages=len(habit.meshes) * random.choice((1, 1, 2)))
            graph = grower.finish(trains=training is not None)
            answer = robust_answer(graph, training, steps, habit.precision)
        except (Fragile, MayMix):
            steps = max(steps - 1, 1)
            continue
        if not training or any(name.endswith(".grad") for name in answer):
            flags = [*training.flags, "--grads"] if training else []
            flags += [f"--steps={steps}", f"--seed={graph.seed}"]
            return Case(graph, answer, flags, habit.precision)


def draw_program(random: Random) -> Case:
    meshes = draw_meshes(random, random.choice((1, 1, 1, 1, 2, 2, 3)))
    habit = Habit(meshes, BF16 if random.random() < 0.08 else F32, is_large=random.random() < 0.02)
    training = draw_training(random) if random.random() < 0.75 else None
    count = random.choice((1, 2, 3, 4, 6, 8, 10, 14, 20))
    case = grow_case(random, habit, training, min(count, 6) if habit.is_large else count)
    if habit.is_large or random.random() < 0.02:
        case.compiler = "cc"
    return case


def draw_pipeline(random: Random) -> tuple[list[Mesh], list[str], int]:
    """Returns the meshes, the flags and the least number of ops."""
    kind = random.choice(("none", "none", "meshes", "axis"))
    if kind == "none":
        return draw_meshes(random, 1), [], 1
    schedule = random.choice(([], *([f"--schedule={name}"] for name in SCHEDULES)))
    if kind == "meshes":
        meshes = draw_meshes(random, random.choice((2, 2, 3, 4)))
        return meshes, schedule, len(meshes)
    stages, chunks = random.choice((1, 2, 2, 3, 4)), random.choice((1, 1, 2, 3))
    chunks = 2 if schedule == ["--schedule=zbv"] else chunks
    axes = list(draw_axes(random, most=4).items())
    axes.insert(random.randint(0, len(axes)), ("pp", stages))
    world = math.prod(size for _, size in axes)
    ranks = random.choice((list(range(world)), random.sample(range(world), world)))
    flags = ["--pipeline-axis=pp", f"--chunks={chunks}", *schedule]
    return [Mesh("m", dict(axes), ranks)], flags, stages * chunks


def draw_recomputation(random: Random, graph: Graph) -> list[str]:
    scopes = [value.scope for value in graph.live_values() if value.operands and value.scope]
    globs = ["model.layers.*", "model.layers.*", "model", random.choice(scopes or [""])]
    whole = [f"--recompute={random.choice(globs)}"] if scopes else []
    return random.choice((whole, ["--recompute-cheap"], [*whole, "--recompute-cheap"]))


def add_micro_batches(case: Case, habit: Habit, count: int) -> None:
    """A rank's block must have a row for each, and the compiler may be the one to choose it."""
    first = next(value for value in case.graph.arguments if value.mark == "ap.batch")
    if first.layout:
        count = min(count, -(-first.shape[0] // first.layout.parts(0)))
    elif count > first.shape[0] / max(len(mesh.ranks) for mesh in habit.meshes):
        case.excuses.append("rows that a rank has")
    if count > 1 and not habit.keeps_rows_apart:
        case.excuses.append(r"program\.mlir:\d+:\d+: .*cannot be cut into micro-batches")
    case.strategy_flags.append(f"--micro-batches={count}")


def count_model_ops(graph: Graph) -> int:
    """Those that need both a parameter and an input, which are what a pipeline shares out."""
    sources: dict[Value, set[bool]] = {}
    for value in graph.live_values():
        own = {value.mark == "ap.param"} if value.op == "argument" else set()
        sources[value] = own.union(*(sources[operand] for operand in value.operands))
    return sum(len(found) == 2 for found in sources.values())


def draw_strategy(random: Random) -> Case:
    """A program with a batch, and any mix of the flags that must not change its numbers."""
    meshes, flags, least_ops = draw_pipeline(random)
    axes = [axis for axis in meshes[0].axes if axis in AXES]
    training = draw_training(random) if random.random() < 0.9 else None
    if training and random.random() < 0.5:
        stage = random.randint(1, 3)
        flags += [f"--zero={stage}", f"--zero-axis={random.choice(axes)}"]
        flags += ["--keep-gathered"] * (stage == 3 and random.random() < 0.3)
    if random.random() < 0.25:
        flags.append(f"--sequence-parallel={random.choice(axes)}")
    amp = random.random() < 0.15
    flags += ["--amp=bf16"] * amp
    micro_batches = random.choice((1, 1, 1, 2, 2, 3, 3, 4, 5, 7))
    habit = Habit(
        meshes,
        BF16 if amp else F32,
        batch=random.choice((2, 3, 4, 6, 7, 8, 11, 12, 13, 16, 24)),
        keeps_rows_apart=micro_batches > 1 and random.random() < 0.85,
    )
    case = grow_case(random, habit, training, least_ops + random.choice((0, 1, 2, 4, 6, 9, 14)))
    case.strategy_flags += flags
    if training and random.random() < 0.35:
        case.strategy_flags += draw_recomputation(random, case.graph)
    add_micro_batches(case, habit, micro_batches)
    if count_model_ops(case.graph) < least_ops:
        case.excuses.append("ops to share out")
    return case


KINDS = {"reshard": draw_reshard, "program": draw_program, "strategy": draw_strategy}


def kind_of(seed: int) -> str:
    return ("reshard", "program", "program", "strategy", "strategy")[seed % 5]


def draw(seed: int) -> Case:
    return KINDS[kind_of(seed)](Random(seed))


def assert_agree(got: Tensors, wanted: Tensors, precision: Precision, whose: str) -> None:
    assert got.keys() == wanted.keys(), f"the output has {sorted(got)}, not {sorted(wanted)}"
    for name in wanted:
        assert got[name].shape == wanted[name].shape, f"'{name}' has another shape"
        error = difference(got[name], wanted[name])
        assert error <= precision.tolerance, f"'{name}' differs from {whose} by {error:.3g}"


def check(case: Case, autopar: Autopar) -> str:
    """Returns "right", or "rightly refused"."""
    program, inputs = autopar.write(str(case.graph)), case.graph.inputs
    autopar.compiler = case.compiler
    if case.excuses:
        status, _, message = autopar.call("explain", program, *case.flags)
        if status == 1 and re.search("|".join(case.excuses), message):
            return "rightly refused"
    run = autopar.run(program, *case.flags, *["--check"] * case.suits_check, inputs=inputs)
    assert_agree(run.tensors, case.answer, case.precision, "numpy's")
    if not case.suits_check:
        whole = autopar.write(str(case.graph.without_layouts()), "one_rank.mlir")
        alone = autopar.run(whole, *case.training_flags, inputs=inputs)
        assert_agree(run.tensors, alone.tensors, case.precision, "one rank's")
    if case.floor:
        received = each_rank(run.report, "received_bytes")
        assert received == case.floor, f"ranks receive {received} bytes; the floor is {case.floor}"
    return "right"


class Wrong(Exception):
    """Says how to repeat a failure."""


def check_seed(seed: int, autopar: Autopar) -> str:
    case = draw(seed)
    try:
        return check(case, autopar)
    except (AssertionError, TimeoutExpired) as error:
        raise Wrong(f"seed {seed}: {error}\n{case.graph}{autopar.last_command}\n") from None
