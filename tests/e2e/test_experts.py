"""Grouped products, and the axis that deals out experts."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from background import mpirun, needs_mpirun
from graph import Graph
from harness import EXTRA_FLAGS, ROOT, assert_close, assert_same_bits, each_rank
from reference import Training, evaluate

EXAMPLE = ROOT / "examples/experts.mlir"
TRAINING = Training("sgd", lr=0.1)
FLAGS = [*TRAINING.flags, "--grads", "--steps=2"]
WIDTH, INNER = 8, 6


@dataclass
class Mixture:
    """Gated experts as Hugging Face's import, with the router's choices as an input."""

    tokens: int = 24
    experts: int = 6
    chosen: int = 2
    layers: int = 1
    biases: bool = False
    odds: tuple[float, ...] | None = None  # by default the experts take turns
    used: int = 0  # or only that many of them

    def ids(self) -> np.ndarray:
        shape = (self.tokens, self.chosen)
        if self.odds:
            return np.random.default_rng(1).choice(self.experts, shape, p=self.odds)
        return np.arange(np.prod(shape)).reshape(shape) % (self.used or self.experts)

    def project(self, graph, random, rows, ids, width):
        shape = (self.experts, rows.shape[-1], width)
        stack = graph.argument(random.standard_normal(shape) / 2, "ap.param")
        rows = graph.op("grouped_matmul", rows, stack, ids)
        if not self.biases:
            return rows
        table = graph.argument(random.standard_normal((self.experts, width)), "ap.param")
        return graph.op("add", rows, graph.op("embedding", table, ids))

    def layer(self, graph, random, x, ids):
        pairs, count = (self.tokens, self.chosen), self.tokens * self.chosen
        rows = graph.op("reshape", x, shape=(self.tokens, 1, WIDTH))
        rows = graph.op("broadcast", rows, shape=(*pairs, WIDTH))
        both = self.project(graph, random, rows, ids, 2 * INNER)
        both = graph.op("reshape", both, shape=(count, 2 * INNER))
        gate = graph.op("slice", both, starts=[0, 0], ends=[count, INNER])
        up = graph.op("slice", both, starts=[0, INNER], ends=[count, 2 * INNER])
        inner = graph.op("mul", graph.op("silu", gate), up)
        inner = graph.op("reshape", inner, shape=(*pairs, INNER))
        rows = self.project(graph, random, inner, ids, WIDTH)
        router = graph.argument(random.standard_normal((WIDTH, self.chosen)), "ap.param")
        shares = graph.op("softmax", graph.op("matmul", x, router), dim=1)
        rows = graph.op("mul", rows, graph.op("reshape", shares, shape=(*pairs, 1)))
        return graph.op("tanh", graph.op("reduce", rows, kind="sum", dims=[1]))

    def graph(self) -> Graph:
        graph, random = Graph(), np.random.default_rng(0)
        x = graph.argument(random.standard_normal((self.tokens, WIDTH)), "ap.batch")
        ids = [graph.argument(self.ids(), "ap.batch") for _ in range(self.layers)]
        x = graph.op("mul", x, graph.argument(random.standard_normal(WIDTH), "ap.param"))
        for number in range(self.layers):
            first = len(graph.values)
            x = self.layer(graph, random, x, ids[number])
            for value in graph.values[first:]:
                value.scope = f"layers.{number}"
        graph.results = [graph.op("reduce", graph.op("mul", x, x), kind="mean", dims=[0, 1])]
        return graph

    def stacks(self) -> list[str]:
        return [value.name for value in self.graph().arguments if len(value.shape) == 3]

    def train(self, autopar, *flags):
        graph = self.graph()
        run = autopar.run(autopar.write(str(graph)), *FLAGS, *flags, inputs=graph.inputs)
        assert_close(run.tensors, evaluate(graph, TRAINING, steps=2))
        return run


SKEWED = Mixture(tokens=23, layers=2, biases=True, odds=(0.7, 0.2, 0, 0.05, 0, 0.05))
TIGHT = "--expert-capacity=1"
PIPED = ["--mesh=pp=2,ep=3", "--pipeline-axis=pp", "--micro-batches=3", TIGHT]
STRATEGIES = {
    "one rank": [],
    "a rank with no expert": ["--mesh=ep=4"],
    "rounds": ["--mesh=ep=3", TIGHT],
    "rounds and ZeRO": ["--mesh=dp=2,ep=3", "--zero=3", "--micro-batches=2", TIGHT],
    "rounds and recomputation": ["--mesh=ep=6", "--recompute=layers.*"],
    "rounds in a pipeline": PIPED,
    "rounds with split backward jobs": [*PIPED, "--schedule=zb"],
    "a rank with no token": ["--mesh=ep=7", "--micro-batches=4"],
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_uneven_routing_drops_no_token(autopar, name):
    tokens = SKEWED.train(autopar, *STRATEGIES[name]).report["expert_tokens"]
    wanted = np.bincount(SKEWED.ids().ravel(), minlength=SKEWED.experts).tolist()
    assert tokens == {"layers.0": wanted, "layers.1": wanted}


def test_tensor_parallelism_inside_experts_counts_each_token_once(autopar):
    up, down, *_ = SKEWED.stacks()
    flags = ["--mesh=tp=2,ep=3", f"--shard={up}=_,_,tp", f"--shard={down}=_,tp,_", TIGHT]
    tokens = SKEWED.train(autopar, *flags).report["expert_tokens"]["layers.0"]
    assert sum(tokens) == SKEWED.tokens * SKEWED.chosen


def activation_bytes(autopar, mixture, *flags):
    """What each rank receives in a forward pass, if the experts take turns."""
    graph = mixture.graph()
    program = autopar.write(str(graph))
    run = autopar.run(program, *flags, inputs=graph.inputs)
    predicted = autopar.explain(program, *flags)
    for field in ("received_bytes", "collectives", "matmul_flops", "library_calls"):
        assert each_rank(predicted, field) == each_rank(run.report, field), field
    return run.report["ranks"][0]


def test_an_all_to_all_moves_each_row_once_each_way(autopar):
    rank = activation_bytes(autopar, Mixture(tokens=36), "--mesh=ep=3")
    rows, counts = 12 * 2 * 2 // 3, 2 * 6 * 8
    assert rank["received_bytes"] == 2 * rows * WIDTH * 4 + counts
    assert rank["collectives"] == {"all_to_all": 2, "all_gather": 1}


def test_tokens_are_gathered_where_they_choose_more_experts_than_there_are_ranks(autopar):
    rank = activation_bytes(autopar, Mixture(chosen=4, biases=True), "--mesh=ep=2")
    assert "all_to_all" not in rank["collectives"]
    ids, shares = 12 * 4 * 8, 12 * 4 * 4
    assert rank["received_bytes"] == 2 * 12 * WIDTH * 4 + ids + shares


@pytest.mark.parametrize("flags", [["--mesh=ep=2"], ["--mesh=ep=3,dp=2", "--micro-batches=2"]])
def test_gathered_tokens_train_alike(autopar, flags):
    run = replace(SKEWED, chosen=4).train(autopar, *flags)
    assert "all_to_all" not in run.report["ranks"][0]["collectives"]


def test_experts_on_an_axis_that_splits_no_token(autopar):
    mixture = Mixture(biases=True, odds=SKEWED.odds)
    splits = [f"--shard={name}=tp,_,_" for name in mixture.stacks()]
    mixture.train(autopar, "--mesh=dp=2,tp=2", *splits)


def test_work_and_traffic_follow_the_counts(autopar):
    """All rows choose rank 0, in three rounds. Further rounds repeat the first product."""
    mixture = Mixture(tokens=36, used=2)
    report = mixture.train(autopar, "--mesh=ep=3", TIGHT).report
    router = 3 * 2 * 12 * WIDTH * 2
    up, down = 2 * WIDTH * 2 * INNER, 2 * INNER * WIDTH
    served = 3 * 72 * (up + down) + 48 * up
    assert each_rank(report, "matmul_flops") == [router + served, router, router]
    busy, idle, _ = each_rank(report, "received_bytes")
    # The others' 48 rows arrive, then their gradients, and then again the 36 of further rounds.
    assert busy - idle == (2 * 48 + 36 - 2 * 24) * WIDTH * 4


def test_rounds_bound_the_memory(autopar):
    program = autopar.write(str(Mixture(tokens=2**13, experts=32, layers=4).graph()))

    def peak(*flags):
        return autopar.explain(program, *FLAGS, "--mesh=ep=32", *flags)["ranks"][0]["peak_bytes"]

    assert peak() < peak("--expert-capacity=32") / 8


def test_a_checkpoint_loads_under_another_number_of_ranks(autopar):
    graph, training = SKEWED.graph(), Training("adamw", lr=0.1, eps=0.1)
    program, flags = autopar.write(str(graph)), [*training.flags, "--grads"]
    autopar.run(program, *flags, "--mesh=ep=4", "--checkpoint=state", inputs=graph.inputs)
    run = autopar.run(program, *flags, "--mesh=ep=3", "--resume=state", inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, training, steps=2))


@needs_mpirun
@pytest.mark.skipif("cuda" in EXTRA_FLAGS, reason="the stand-in for NCCL has one process")
def test_processes_give_the_bits_and_the_counts_of_threads(autopar):
    threads = SKEWED.train(autopar, "--mesh=ep=3", TIGHT)
    processes = SKEWED.train(replace(autopar, launcher=mpirun(3)), "--mesh=ep=3", TIGHT)
    assert_same_bits(processes.tensors, threads.tensors)
    for field in ("ranks", "expert_tokens"):
        assert processes.report[field] == threads.report[field]


def test_explain_gives_the_causes(autopar):
    text, warnings = autopar.succeed("explain", EXAMPLE, "--mesh=ep=4")
    assert "rows go to their experts" in text
    assert "rows return from their experts" in text
    assert "warning" not in text + warnings


def test_the_example_is_the_same_on_any_mesh(autopar):
    flags = ["--mesh=ep=2,tp=2", "--shard=up=_,_,tp", "--shard=down=_,tp,_"]
    autopar.run(EXAMPLE, *TRAINING.flags, "--steps=3", "--check", *flags)


def test_ep_deals_out_the_experts_and_their_state(autopar):
    expert, router = 2 * 16 * 24 * 4, 16 * 6 * 4
    report = autopar.explain(EXAMPLE, "--mesh=ep=4", "--optimizer=adamw")
    assert each_rank(report, "state_bytes") == [3 * (n * expert + router) for n in (2, 2, 2, 0)]


@pytest.mark.parametrize(
    "shards", [["a1=x,_,_"], ["a1=x,_,_", "a0=x,_", "a2=x"], ["a1=_,x,_"], ["a1=_,_,x"]]
)
def test_an_idle_expert_and_ids_of_no_expert(autopar, shards):
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.argument(random.standard_normal((140, 5)), "ap.param")
    stack = graph.argument(random.standard_normal((3, 5, 4)), "ap.param")
    ids = graph.argument(random.choice([0, 2, 3, -1], 140, p=[0.85, 0.05, 0.05, 0.05]))
    y = graph.op("cos", graph.op("grouped_matmul", x, stack, ids))
    graph.results = [graph.op("reduce", y, kind="mean", dims=[0, 1]), y]
    flags = [*TRAINING.flags, "--grads", "--mesh=x=2", *(f"--shard={shard}" for shard in shards)]
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, TRAINING, steps=1))
    assert not run.tensors["a1.grad"][1].any()


def test_an_f32_router_chooses_alike_under_amp(autopar):
    exact, rounded = (autopar.run(EXAMPLE, "--mesh=ep=4", *x) for x in ([], ["--amp=bf16"]))
    assert rounded.report["expert_tokens"] == exact.report["expert_tokens"]
    assert 0 < abs(rounded.tensors["loss"] - exact.tensors["loss"]) < 0.02
