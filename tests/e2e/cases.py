"""One case of the property test: what a seed draws, and what must hold of it."""

from dataclasses import dataclass, field
from random import Random

import numpy as np
from conditioning import BF16, F32, Fragile, Precision, difference, robust_answer
from graph import Graph
from harness import QUICK_COMPILER, Autopar, Tensors, each_rank
from layouts import lacking
from random_graphs import Grower
from random_layouts import draw_layout, draw_meshes, draw_shape, reductions_for
from reference import Training, evaluate

ELEMENT_BYTES = {"f32": 4, "bf16": 2, "i64": 8, "i1": 1}


@dataclass
class Case:
    graph: Graph
    answer: Tensors
    flags: list[str] = field(default_factory=list)
    precision: Precision = F32
    floor: list[int] | None = None  # the bytes that each rank must receive, and may not exceed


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


def draw_program(random: Random) -> Case:
    precision = BF16 if random.random() < 0.08 else F32
    meshes = draw_meshes(random, random.choice((1, 1, 1, 1, 2, 2, 3)))
    training = draw_training(random) if random.random() < 0.75 else None
    steps = random.choice((1, 2, 3)) if training else 1
    count = random.choice((1, 2, 3, 4, 6, 8, 10, 14, 20))
    while True:
        grower = Grower(random, meshes, precision)
        try:
            grower.grow(count, stages=len(meshes) * random.choice((1, 1, 2)))
            graph = grower.finish(trains=training is not None)
            answer = robust_answer(graph, training, steps, precision)
        except Fragile:
            steps = max(steps - 1, 1)
            continue
        if not training or any(name.endswith(".grad") for name in answer):
            flags = [*training.flags, "--grads"] if training else []
            return Case(
                graph, answer, [*flags, f"--steps={steps}", f"--seed={graph.seed}"], precision
            )


def draw(seed: int) -> Case:
    random = Random(seed)
    return draw_reshard(random) if seed % 5 == 0 else draw_program(random)


def check(case: Case, autopar: Autopar) -> None:
    program = autopar.write(str(case.graph))
    # Under bf16, --check asks more of a small gradient than the conditioning promises.
    against_one_rank = ["--check"] if case.precision is F32 else []
    run = autopar.run(program, *case.flags, *against_one_rank, inputs=case.graph.inputs)
    assert run.tensors.keys() == case.answer.keys(), (
        f"the output has {sorted(run.tensors)}, not {sorted(case.answer)}"
    )
    for name, wanted in case.answer.items():
        assert run.tensors[name].shape == wanted.shape, f"'{name}' has another shape"
        error = difference(run.tensors[name], wanted)
        assert error <= case.precision.tolerance, f"'{name}' differs from numpy's by {error:.3g}"
    if case.floor:
        received = each_rank(run.report, "received_bytes")
        assert received == case.floor, f"ranks receive {received} bytes; the floor is {case.floor}"


def failure_of(seed: int, autopar: Autopar) -> str | None:
    """Runs a seed's case, and says how to repeat it if it fails."""
    case = draw(seed)
    autopar.compiler = "cc" if seed % 32 == 1 else QUICK_COMPILER
    try:
        check(case, autopar)
    except AssertionError as error:
        return f"seed {seed}: {error}\n{case.graph}{autopar.last_command}\n"
    return None
