"""A resumed run is the run that was never stopped, and a wrong checkpoint is refused."""

import shutil

import numpy as np
import pytest
from checkpoints import INDEX, contents_of, index_of, shards_of, strays_in, tensors_of
from graph import Graph
from harness import ROOT, Autopar, assert_close, assert_same_bits, load, save
from layouts import Layout, Mesh
from models import network, tied_model

DATA = ROOT / "tests/e2e/data"
# A larger epsilon keeps the update of a gradient near zero from being the sign of its rounding.
ADAMW = ["--optimizer=adamw", "--lr=0.05", "--eps=1e-3", "--clip-norm=1"]
DP = ["--shard=a[01]=dp"]
STRATEGIES = {
    "one rank": [],
    "dp": ["--mesh=dp=2", *DP],
    "zero 1": ["--mesh=dp=3", *DP, "--zero=1"],
    "zero 3": ["--mesh=dp=4", *DP, "--zero=3"],
    "tp": ["--mesh=tp=4", "--shard=a2=tp,_", "--shard=a[345]=_,tp"],
    "pipeline": ["--mesh=pp=3", "--pipeline-axis=pp", "--micro-batches=2"],
    "all": [
        *("--mesh=pp=2,dp=2,tp=2", *DP, "--shard=a2=tp,_", "--zero=2", "--zero-axis=dp"),
        *("--pipeline-axis=pp", "--micro-batches=2", "--schedule=zb"),
    ],
}
SCHEDULE = "--lr-schedule=warmup=2,cosine=6,min=0.1"


def with_batches(count, seed=1):
    ids, labels = np.random.default_rng(seed).integers(5, size=(2, count, 8))
    return tied_model().inputs | {"a0": ids, "a1": labels}


def train(autopar, *flags, inputs=None):
    return autopar.run(autopar.write(str(tied_model())), *flags, inputs=inputs)


def assert_resumes_exactly(autopar, graph, *flags, inputs=None, cut=3):
    def run(*more):
        return autopar.run(autopar.write(str(graph)), *flags, *more, inputs=inputs)

    whole = run("--seed=7", "--steps=6", "--checkpoint=whole")
    first = run("--seed=7", f"--steps={cut}", "--checkpoint=parts")
    second = run(f"--steps={6 - cut}", "--resume=parts", "--checkpoint=parts")
    assert first.losses + second.losses == whole.losses
    assert second.report["steps_before"] == cut
    assert "note" not in second.messages
    assert_same_bits(second.tensors, whole.tensors)
    assert_same_bits(tensors_of(autopar.folder / "parts"), tensors_of(autopar.folder / "whole"))
    return whole


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_same_strategy_continues_bit_for_bit(autopar, strategy):
    flags = [*STRATEGIES[strategy], *ADAMW, SCHEDULE]
    assert_resumes_exactly(autopar, tied_model(), *flags, inputs=with_batches(6))


def test_momentum_seeded_inputs_and_an_unused_weight_continue(autopar):
    assert_resumes_exactly(autopar, network(), "--optimizer=sgd", "--lr=0.1", "--momentum=0.9")


def test_a_parameter_with_a_pending_sum_continues(autopar):
    mesh = Mesh("m", {"x": 3}, [0, 1, 2])
    graph = Graph([mesh])
    weight = graph.argument(np.ones(4), "ap.param", Layout(mesh, [[]], pending=("x",)))
    graph.results = [graph.op("reduce", graph.op("mul", weight, weight), kind="sum", dims=[0])]
    autopar.write(str(graph))
    first, second = (
        autopar.run(autopar.folder / "program.mlir", *ADAMW, *flags)
        for flags in (["--steps=2", "--checkpoint=c"], ["--steps=2", "--resume=c"])
    )
    whole = autopar.run(autopar.folder / "program.mlir", *ADAMW, "--steps=4")
    assert first.losses + second.losses == whole.losses


def test_skipped_steps_stay_out_of_the_bias_correction(autopar):
    graph = network()
    batches = np.stack([graph.inputs["a0"]] * 6)
    batches[1, 0, 0] = np.inf
    inputs = graph.inputs | {"a0": batches}
    whole = assert_resumes_exactly(autopar, graph, *ADAMW, "--amp=bf16", inputs=inputs)
    assert ["skipped" in step for step in whole.report["steps"]] == [False, True] + [False] * 4
    flags = [*ADAMW, "--resume=whole", "--input=input.safetensors"]
    assert "--amp skipped 1 of" in autopar.refuse("run", "program.mlir", *flags)


def test_amp_may_come_and_go(autopar):
    flags = [*ADAMW, "--checkpoint=c"]
    train(autopar, *flags)
    assert "saved without --amp" in train(autopar, *flags, "--resume=c", "--amp=bf16").messages
    assert "saved with --amp bf16" in train(autopar, *flags, "--resume=c").messages
    assert index_of(autopar.folder / "c")["step"] == 3


def test_each_strategy_continues_another(autopar):
    """One step under each, there and back again, and then the state is that of one rank's run."""
    order = [*STRATEGIES, *reversed(STRATEGIES)]
    flags, inputs = [*ADAMW, SCHEDULE], with_batches(len(order))
    whole = train(autopar, *flags, f"--steps={len(order)}", "--checkpoint=whole", inputs=inputs)
    for step, strategy in enumerate(order):
        more = [*STRATEGIES[strategy], "--checkpoint=c", *(["--resume=c"] if step else [])]
        [loss] = train(autopar, *flags, *more, inputs=inputs).losses
        assert loss == pytest.approx(whole.losses[step], rel=1e-5), strategy
        assert not strays_in(autopar.folder / "c")
    assert_close(tensors_of(autopar.folder / "c"), tensors_of(autopar.folder / "whole"), 1e-5)


@pytest.mark.parametrize("strategy", ["dp", "zero 3", "all"])
def test_each_element_is_stored_once(autopar, strategy):
    run = train(autopar, *STRATEGIES[strategy], *ADAMW, "--checkpoint=c")
    stored = tensors_of(autopar.folder / "c")
    del run.tensors["out0"]
    assert_same_bits({name: stored[name] for name in run.tensors}, run.tensors)
    sizes = [sum(t.size for t in load(path).values()) for path in shards_of(autopar.folder / "c")]
    assert sum(sizes) == 3 * sum(tensor.size for tensor in run.tensors.values())


def test_large_blocks_pass_in_pieces(autopar):
    """Each block is several times what a save or a load holds at once."""
    graph = Graph()
    graph.argument(np.zeros((1501, 2003)), "ap.param")
    scale = graph.argument(np.ones(()), "ap.param")
    graph.results = [graph.op("mul", scale, scale)]
    flags = [autopar.write(str(graph)), "--optimizer=sgd", "--mesh=x=2"]
    first = autopar.run(*flags, "--shard=a0=x,_", "--checkpoint=c")
    second = autopar.run(*flags, "--shard=a0=_,x", "--resume=c")
    assert np.array_equal(first.tensors["a0"], second.tensors["a0"])


def test_ranks_with_copies_share_the_writing(autopar):
    train(autopar, *STRATEGIES["dp"], *ADAMW, "--checkpoint=c")
    one, other = (shard["bytes"] for shard in index_of(autopar.folder / "c")["shards"])
    assert one == pytest.approx(other, rel=0.2)


def test_a_cosine_without_a_length_ends_with_the_resumed_run(autopar):
    train(autopar, *ADAMW, "--steps=2", "--checkpoint=c")
    flags = [*ADAMW, "--lr-schedule=cosine"]
    resumed = train(autopar, *flags, "--steps=3", "--resume=c")
    whole = train(autopar, *flags, "--steps=5")
    assert [s["lr"] for s in resumed.report["steps"]] == [
        s["lr"] for s in whole.report["steps"][2:]
    ]
    assert "saved without --lr-schedule, and this run has cosine" in resumed.messages


def test_the_input_goes_on_where_it_was_and_a_new_one_starts_at_its_start(autopar):
    batches = {name: with_batches(7)[name] for name in ("a0", "a1")}

    def part(start, end):
        return {name: tensor[start:end] for name, tensor in batches.items()}

    whole = train(autopar, *ADAMW, "--steps=7", inputs=with_batches(7))
    flags = [*ADAMW, "--checkpoint=c", "--resume=c"]
    runs = [
        train(autopar, *flags[:-1], "--steps=2", inputs=with_batches(7) | part(0, 2)),
        train(autopar, *flags, "--steps=1", inputs=part(0, 3)),
        train(autopar, *flags, "--steps=2", inputs=part(3, 7)),
        train(autopar, *flags, "--steps=2", inputs=part(3, 7)),
    ]
    assert sum((run.losses for run in runs), []) == whole.losses
    assert ["first batch is next" in run.messages for run in runs] == [False, False, True, False]
    message = autopar.refuse("run", "program.mlir", *flags, "--input=input.safetensors")
    assert "each of 4 steps, too few for --steps 1 after the checkpoint's 4" in message


def test_the_checkpoint_has_the_last_word_on_the_seed(autopar):
    train(autopar, *ADAMW, "--seed=7", "--checkpoint=c")
    resumed = train(autopar, *ADAMW, "--seed=8", "--resume=c")
    assert resumed.losses == train(autopar, *ADAMW, "--seed=7", "--steps=2").losses[1:]
    assert "seed, 7, takes the place of --seed" in resumed.messages


def test_the_check_starts_from_a_checkpoint_that_the_run_replaces(autopar):
    flags = [*STRATEGIES["tp"], *ADAMW, "--steps=2", "--checkpoint=c"]
    train(autopar, *flags)
    run = train(autopar, *flags, "--resume=c", "--checkpoint-every=1", "--check")
    assert "check against one rank passed" in run.messages
    assert index_of(autopar.folder / "c")["step"] == 4


def test_a_run_that_updates_nothing_takes_the_parameters(autopar):
    first = train(autopar, *ADAMW, "--steps=2", "--checkpoint=c")
    frozen = train(autopar, "--optimizer=none", "--resume=c")
    assert_same_bits(frozen.tensors | {"out0": first.tensors["out0"]}, first.tensors)
    assert train(autopar, "--resume=c").losses == pytest.approx(frozen.losses, rel=1e-6)
    assert "would lose" in autopar.refuse("run", "program.mlir", "--resume=c", "--checkpoint=./c")
    assert "would lose" in autopar.refuse("run", "program.mlir", "--checkpoint=c")


def test_version_1_resumes(autopar):
    flags = [DATA / "tiny.mlir", "--optimizer=adamw", "--lr=0.1"]
    resumed = autopar.run(*flags, "--steps=2", "--resume", DATA / "checkpoint-1")
    assert_close(resumed.tensors, autopar.run(*flags, "--steps=5", "--seed=5").tensors, 1e-5)


def test_version_2_resumes(autopar):
    """Two steps of AdamW at 0.1 from the seed 5, on two ranks, with a buffer and frozen weights."""
    flags = [DATA / "tiny-with-buffer.mlir", "--optimizer=adamw"]
    resume = ["--steps=2", "--resume", DATA / "checkpoint-2"]
    whole = autopar.run(*flags, "--lr=0.1", "--steps=4", "--seed=5")
    assert_close(autopar.run(*flags, *resume).tensors, whole.tensors, 1e-5)
    other = save(autopar.folder / "in", {"x": np.ones((2, 3)), "scale": np.ones(3)})
    assert "frozen 'scale'" in autopar.refuse("run", *flags, *resume, "--input", other)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with checkpoints of steps 1 and 2."""
    autopar = Autopar(tmp_path_factory.mktemp("saved"))
    for steps in (1, 2):
        train(autopar, *STRATEGIES["dp"], *ADAMW, f"--steps={steps}", f"--checkpoint={steps}")
    return autopar.folder


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


# Each takes the folder, its last shard, and the folder of another step.
DAMAGE = {
    "a bit of a tensor": (lambda _, shard, __: flip(shard, -1), "checksum does not match"),
    "a bit of a header": (lambda _, shard, __: flip(shard, 20), "checksum does not match"),
    "a short shard": (lambda _, shard, __: shard.write_bytes(b""), "has 0 bytes"),
    "a missing shard": (lambda _, shard, __: shard.unlink(), "cannot open this shard"),
    "another step's shard": (
        lambda _, shard, other: shutil.copy(shards_of(other)[-1], shard),
        "checksum does not match",
    ),
    "another step's index": (lambda c, _, other: shutil.copy(other / INDEX, c), "cannot open this"),
    "an edited index": (lambda c, *_: edit(c / INDEX, '"step": 2', '"step": 3'), "or edited"),
    "an empty index": (lambda c, *_: (c / INDEX).write_text(""), "cut short"),
    "no index": (lambda c, *_: (c / INDEX).unlink(), f"has no {INDEX}"),
    "no folder": (lambda c, *_: shutil.rmtree(c), "does not exist"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_gets_one_line(autopar, saved, kind):
    damage, words = DAMAGE[kind]
    folder = shutil.copytree(saved / "2", autopar.folder / "copy")
    damage(folder, shards_of(folder)[-1], saved / "1")
    message = autopar.refuse("run", saved / "program.mlir", *ADAMW, "--resume=copy")
    assert message.startswith("autopar: copy") and message.count("\n") == 1
    assert words in message


TEXT = str(tied_model())


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (
            str(tied_model(7)),
            ADAMW,
            "'a2' is 5x6xf32 in the checkpoint, but 5x7xf32 in the program",
        ),
        (TEXT.replace('"a5"', '"a55"'), ADAMW, "has no parameter 'a55'; did you mean 'a5'?"),
        (TEXT.replace('"a5", ap.param', '"a5"'), ADAMW, "the parameter 'a5', which this run lacks"),
        (TEXT, ["--optimizer=sgd"], "with the optimizer adamw, and cannot continue with sgd"),
    ],
    ids=["shape", "name", "fewer", "optimizer"],
)
def test_another_model_or_optimizer_is_refused(autopar, saved, text, flags, words):
    assert words in autopar.refuse("run", autopar.write(text), *flags, "--resume", saved / "2")


def test_momentum_is_neither_dropped_nor_invented(autopar):
    train(autopar, "--optimizer=sgd", "--checkpoint=plain")
    train(autopar, "--optimizer=sgd", "--momentum=0.9", "--checkpoint=heavy")
    for flags in (["--resume=plain", "--momentum=0.9"], ["--resume=heavy", "--momentum=0"]):
        assert ".momentum_buffer'" in autopar.refuse(
            "run", "program.mlir", "--optimizer=sgd", *flags
        )


def test_the_new_folder_can_take_other_files_of_the_run(autopar):
    train(autopar, *ADAMW, "--checkpoint=runs/1/", "--report=runs/1/report.json")
    assert strays_in(autopar.folder / "runs/1") == {"report.json"}


def test_other_files_stay_and_leftovers_go(autopar, saved):
    folder = shutil.copytree(saved / "2", autopar.folder / "c")
    own = {"index.json", "rank-0.safetensors", ".autopar-0123456789abcdef", f"{INDEX}.bak"}
    own |= {"autopar-rank-01.draft", "autopar-rank-0-best.safetensors"}
    leftovers = {"autopar-rank-9.draft", "autopar-index.draft", shards_of(saved / "1")[0].name}
    for name in own | leftovers:
        (folder / name).write_text("text")
    train(autopar, *ADAMW, "--checkpoint=c", "--overwrite")
    assert strays_in(folder) == own
    assert {contents_of(folder)[name] for name in own} == {b"text"}


@pytest.mark.parametrize("folder", ["program.mlir", "program.mlir/c", "/proc/c", "/proc"])
def test_an_unwritable_folder_is_found_before_the_first_step(autopar, folder):
    status, out, err = autopar.call("run", autopar.write(TEXT), *ADAMW, "--checkpoint", folder)
    assert (status, out) == (1, "")
    assert err.startswith(f"autopar: {folder}")
