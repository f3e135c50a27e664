"""What `search` and --auto find, and what they leave as it is given."""

import itertools
import json
import re

import numpy as np
import pytest
from clusters import cluster_file
from graph import Graph
from harness import ROOT, each_rank
from llama import DP, TP, Llama

LARGE = Llama(4, 4096, 14336, 32, 8, vocab=32000, seq=2048, batch=16)
SMALL = Llama(layers=4, batch=6)
ON_GPUS = ["--optimizer=adamw", "--amp=bf16", "--target=cuda", "--cluster=h100"]


def search(autopar, program, *flags):
    return json.loads(autopar.succeed("search", program, "--json", *flags)[0])["candidates"]


def value_of(candidate, name):
    words = [word.partition("=") for word in candidate["strategy"]]
    return next((value for flag, _, value in words if flag == f"--{name}"), None)


def test_candidates_are_ranked_and_their_flags_give_their_figures(autopar):
    program = LARGE.write(autopar)
    found = search(autopar, program, *ON_GPUS, "--ranks=8")
    times = [candidate["predicted"]["step_seconds"] for candidate in found]
    assert times == sorted(times) and len(times) >= 4
    assert search(autopar, program, *ON_GPUS, "--ranks=8") == found
    for candidate in found[:3]:
        again = autopar.explain(program, *candidate["strategy"])
        assert again["predicted"] == pytest.approx(candidate["predicted"])
        assert max(each_rank(again, "peak_bytes")) == candidate["peak_bytes"]
    assert (
        autopar.explain(program, *ON_GPUS, "--auto", "--ranks=8")["strategy"]
        == found[0]["strategy"]
    )
    table, _ = autopar.succeed("search", program, *ON_GPUS, "--ranks=8")
    assert "Predictions for 8 ranks" in table and f"--mesh={value_of(found[0], 'mesh')}" in table


@pytest.mark.parametrize("memory", [80, 12, 7])
def test_it_is_no_slower_than_the_usual_strategies_that_fit(autopar, memory):
    program = LARGE.write(autopar)
    best = search(autopar, program, *ON_GPUS, "--ranks=8", f"--memory={memory}GB")[0]
    room = (memory - 2) * 1e9
    assert best["peak_bytes"] <= room
    meshes = [["--mesh=dp=8"], ["--mesh=dp=2,tp=4", *TP, "--sequence-parallel=tp"]]
    savings = [["--zero=1"], ["--zero=3", "--micro-batches=2", "--recompute=model.layers.*"]]
    usual = [
        autopar.explain(program, *ON_GPUS, *DP, *mesh, *saving)
        for mesh, saving in itertools.product(meshes, savings)
    ]
    fitting = [each for each in usual if max(each_rank(each, "peak_bytes")) <= room]
    limit = min(each["predicted"]["step_seconds"] for each in fitting)
    assert best["predicted"]["step_seconds"] <= 1.01 * limit


def test_it_finds_megatrons_splits_with_no_help_from_names(autopar):
    named = LARGE.write(autopar)
    flags = [*ON_GPUS, "--mesh=tp=8", "--micro-batches=1"]
    numbers = itertools.count()
    text = re.sub(r'"[\w.]+\.weight"', lambda _: f'"w{next(numbers)}"', named.read_text())
    best = search(autopar, autopar.write(text), *flags)[0]
    rules = dict(word[8:].split("=") for word in best["strategy"] if word.startswith("--shard="))
    names = re.findall(r'"([\w.]+\.weight)"', named.read_text())
    for number, name in enumerate(names):
        wanted = None if "norm" in name else "_,tp" if re.search("o_proj|down", name) else "tp,_"
        assert rules.get(f"w{number}") == wanted, name


@pytest.mark.parametrize(
    "given",
    [
        ["--zero=2"],
        ["--micro-batches=4"],
        ["--mesh=dp=2,tp=4"],
        ["--pipeline-axis=stages", "--schedule=zb"],
        ["--recompute=model.layers.1"],
        ["--shard=lm_head.weight=_,model"],
        ["--context-parallel=cp", "--context-method=ring"],
    ],
    ids=" ".join,
)
def test_what_is_given_stays(autopar, given):
    program = Llama(4, 256, 512, 8, 4, vocab=512, seq=128, batch=16).write(autopar)
    for candidate in search(autopar, program, *ON_GPUS, "--ranks=8", *given):
        assert {*given, *ON_GPUS} <= {*candidate["strategy"]}
        assert not {"--tf32", "--independent-micro-batches"} & {*candidate["strategy"]}


def test_a_slow_network_gets_the_axis_that_talks_least(autopar):
    cluster = cluster_file(autopar, products_bf16=7e14, link=3e11, network_bytes_per_second=1e9)
    flags = [*ON_GPUS, f"--cluster={cluster}", "--ranks=16"]
    best = search(autopar, LARGE.write(autopar), *flags)[0]
    assert value_of(best, "mesh").startswith("pp=")


def test_it_recomputes_no_more_than_it_must(autopar):
    program = LARGE.write(autopar)
    flags = [*ON_GPUS, "--ranks=1", "--micro-batches=1"]
    peaks = [
        autopar.explain(program, *ON_GPUS, *more)["ranks"][0]["peak_bytes"]
        for more in ([], ["--recompute-cheap"])
    ]
    ample, tight = (
        search(autopar, program, *flags, f"--memory={2e9 + peak}B")[0] for peak in peaks
    )
    assert value_of(ample, "recompute") is None and "--recompute-cheap" not in ample["strategy"]
    assert value_of(tight, "recompute") is None and "--recompute-cheap" in tight["strategy"]


def test_if_nothing_fits_it_says_how_many_ranks_would_do(autopar):
    flags = [LARGE.write(autopar), *ON_GPUS, "--memory=6GB"]
    message = autopar.refuse("search", *flags, "--ranks=2")
    assert re.search(
        r"no strategy fits 2 ranks .* The closest needs [\d.]+ GB, with --mesh", message
    )
    enough = int(re.search(r"(\d+) ranks would do", message)[1])
    assert enough <= 32
    assert search(autopar, *flags, f"--ranks={enough}")


@pytest.mark.parametrize("ranks", [1, 4, 7])
@pytest.mark.parametrize("cluster", ["cpu", "h100"])
def test_the_choice_keeps_the_numbers(autopar, ranks, cluster):
    flags = ["--optimizer=adamw", "--auto", f"--ranks={ranks}", f"--cluster={cluster}", "--check"]
    run = autopar.run(SMALL.write(autopar), *flags)
    assert len(run.report["ranks"]) == ranks and "check against one rank passed" in run.messages


@pytest.mark.parametrize("example", ["mlp", "experts"])
def test_a_written_mesh_and_experts(autopar, example):
    flags = ["--optimizer=adamw", "--auto", "--ranks=4", "--check"]
    assert len(autopar.run(ROOT / f"examples/{example}.mlir", *flags).report["ranks"]) == 4


def test_a_program_that_cannot_accumulate_gets_no_micro_batches(autopar):
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.argument(random.standard_normal((512, 64)), "ap.batch")
    y = graph.op("matmul", x, graph.argument(random.standard_normal((64, 64)), "ap.param"))
    pairs = graph.op("matmul", y, y, transpose_b=True)
    graph.results = [graph.op("reduce", graph.op("tanh", pairs), kind="mean", dims=[0, 1])]
    found = search(autopar, autopar.write(str(graph)), "--optimizer=sgd", "--ranks=2")
    assert found and not any(value_of(candidate, "micro-batches") for candidate in found)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["search"], "a search needs a mesh, or --ranks"),
        (["search", "--ranks=3", "--mesh=dp=2"], "--ranks is 3, but the mesh has 2"),
        (["search", "--ranks=2", "--memory=70"], "expected an amount with a unit"),
        (["search", "--ranks=2", "--memory=1GB", "--cluster=h100"], "--memory leaves nothing"),
        (["explain", "--ranks=2"], "--ranks needs --auto"),
    ],
)
def test_wrong_command_lines_say_why(autopar, words, cause):
    assert cause in autopar.refuse(*words, SMALL.write(autopar), status=2)


def test_a_wrong_program_gets_its_own_error(autopar):
    message = autopar.refuse("search", SMALL.write(autopar), "--ranks=2", "--shard=lm_haed.*=tp,_")
    assert "lm_haed" in message
    autopar.succeed("compile", SMALL.write(autopar), "-o", "step.plan")
    assert "needs the program" in autopar.refuse("search", "step.plan", "--ranks=2", status=2)
