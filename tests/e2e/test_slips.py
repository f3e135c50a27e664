"""A slip on the command line costs no trained state."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import INDEX, index_of, shards_of
from harness import Autopar, assert_same_bits, load, save
from line import BASE, BATCH, HEAD, PROGRAM, TENSORS

RUN = "run program.mlir"
TRAIN = f"{RUN} --optimizer=sgd"
GO_ON = f"{TRAIN} --input=all --resume=c"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    autopar = Autopar(tmp_path_factory.mktemp("trained"))
    autopar.write(PROGRAM)
    save(autopar.folder / "all", TENSORS)
    save(autopar.folder / "huge", TENSORS | {"x": BATCH["x"] * 1e30})
    save(autopar.folder / "rebased", TENSORS | {"base.weight": BASE["base.weight"] + 1e-6})
    autopar.succeed(*f"{TRAIN} --input=all --steps=3 --checkpoint=c --output=out".split())
    autopar.write("{}", "report")
    (autopar.folder / "link").symlink_to(f"c/{INDEX}")
    (autopar.folder / "dangling").symlink_to("new")
    shutil.copytree(autopar.folder / "c", autopar.folder / "backup")
    (shutil.copytree(autopar.folder / "c", autopar.folder / "damaged") / INDEX).write_text("{")
    return autopar


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{TRAIN} --input=all --checkpoint=c", "neither resumed nor wrote"),
        (f"{GO_ON} --checkpoint=backup", "neither resumed nor wrote"),
        (f"{TRAIN} --checkpoint=damaged", "to replace it, use --overwrite"),
        (f"{TRAIN} --resume=c --checkpoint=c", "give --input"),
        (f"{TRAIN} --resume=c --output=out", "give --input"),
        (f"{RUN} --resume=c", "give --input"),
        (f"{RUN} --input=c", "which --resume reads"),
        (f"{TRAIN} --input=rebased --resume=c --checkpoint=c", "frozen 'base.weight'"),
        (f"{GO_ON} --report=c/{INDEX}", "a file of a checkpoint"),
        (f"{GO_ON} --trace=link", "a file of a checkpoint"),
        (f"{RUN} --output=SHARD", "a file of a checkpoint"),
        (f"{TRAIN} --checkpoint=d --output=d/{INDEX}", "a file of a checkpoint"),
        (f"{RUN} --output=c/autopar-idle-0.safetensors", "a file of a checkpoint"),
        ("compile program.mlir -o SHARD", "a file of a checkpoint"),
        (f"explain program.mlir --html=backup/{INDEX}", "a file of a checkpoint"),
        (f"{RUN} --output=new --report=./c/../new", "name one file"),
        (f"{RUN} --output=new --trace=dangling", "name one file"),
        (f"{TRAIN} --checkpoint=d --output=d/new --report=./d//new", "name one file"),
        (f"{RUN} --report=out", "a file of tensors"),
        ("compile program.mlir -o out", "a file of tensors"),
        (f"{TRAIN} --input=all --output=all", "drop its tensor 'x'"),
    ],
)
def test_a_slip_is_refused_before_the_first_step(trained, command, words):
    before = files_in(trained.folder)
    command = command.replace("SHARD", str(shards_of(trained.folder / "c")[0]))
    status, out, err = trained.call(*command.split())
    assert status in (1, 2) and not out and words in err
    assert files_in(trained.folder) == before


@pytest.mark.parametrize(
    "flags",
    ["", "--checkpoint=c", "--checkpoint=c --overwrite", "--checkpoint=fresh", "--output=out"],
)
@pytest.mark.parametrize("cause", ["--input=huge", "--input=all --lr=1e30 --steps=2"])
def test_weights_that_are_not_finite_replace_no_file(trained, cause, flags):
    before = files_in(trained.folder)
    message = trained.refuse(*f"{TRAIN} --resume=c --report=report {cause} {flags}".split())
    assert "'head.weight' holds a NaN or an infinity" in message
    assert files_in(trained.folder) == before


def test_a_run_ends_soon_after_it_diverges(trained):
    assert "step 2: " in trained.refuse(*f"{TRAIN} --lr=1e30 --steps=1000000000".split())


def test_overwrite_replaces_a_checkpoint(autopar, trained):
    for name in "c", "damaged":
        folder = shutil.copytree(trained.folder / name, autopar.folder / name)
        autopar.run(autopar.write(PROGRAM), "--optimizer=sgd", "--checkpoint", name, "--overwrite")
        assert index_of(folder)["step"] == 1


def test_weights_alone_may_be_trained_in_place(autopar):
    whole = autopar.run(autopar.write(PROGRAM), "--optimizer=sgd", "--steps=2", inputs=TENSORS)
    save(autopar.folder / "rest", BATCH | BASE)
    weights = save(autopar.folder / "weights", HEAD)
    for _ in range(2):
        autopar.succeed(*f"{TRAIN} --input=rest --input=weights --output=weights".split())
    assert_same_bits(load(weights), whole.tensors)


def test_the_parameters_are_exported_without_the_input(autopar, trained):
    run = autopar.run(autopar.write(PROGRAM), "--optimizer=none", "--resume", trained.folder / "c")
    assert np.array_equal(run.tensors["head.weight"], load(trained.folder / "out")["head.weight"])


@pytest.mark.parametrize(
    "settings",
    [
        "--optimizer=adamw --lr=0.0123456789012 --betas=0.5,0.6 --eps=0.1 --weight-decay=0",
        "--optimizer=sgd --lr=0.1 --momentum=0.5 --clip-norm=0.1 --lr-schedule=warmup=3",
    ],
)
def test_a_resumed_run_keeps_the_settings_that_it_leaves_out(autopar, settings):
    program, flags = autopar.write(PROGRAM), settings.split()
    whole = autopar.run(program, *flags, "--steps=4")
    autopar.run(program, *flags, "--steps=2", "--checkpoint=c")
    _, err = autopar.succeed("run", program, flags[0], "--steps=2", "--resume=c", "--output=out")
    assert not err
    assert_same_bits(load(autopar.folder / "out"), whole.tensors)


def test_a_rate_that_is_given_wins_over_the_checkpoint(autopar):
    def rate(*flags):
        out, _ = autopar.succeed("run", "a.plan", "--json", "--checkpoint=c", *flags)
        return json.loads(out)["steps"][0]["lr"]

    autopar.succeed(
        "compile", autopar.write(PROGRAM), "--optimizer=sgd", "--lr=0.1", "-o", "a.plan"
    )
    assert [rate("--lr=0.2"), rate("--resume=c"), rate("--resume=c", "--lr=0.3")] == [0.2, 0.2, 0.3]
    autopar.succeed("compile", "program.mlir", "--optimizer=sgd", "--lr=0.4", "-o", "a.plan")
    assert rate("--resume=c") == 0.4


def test_seeded_frozen_weights_are_known_too(autopar):
    autopar.run(autopar.write(PROGRAM), "--optimizer=sgd", "--checkpoint=c")
    save(autopar.folder / "all", TENSORS)
    assert "frozen 'base.weight'" in autopar.refuse(*GO_ON.split())


def test_another_batch_and_strategy_may_follow(autopar, trained):
    flags = ["--optimizer=sgd", "--resume", trained.folder / "c", "--mesh=x=2"]
    other = BASE | {"x": BATCH["x"] + 1}
    run = autopar.run(autopar.write(PROGRAM), *flags, "--shard=base*=_,x", inputs=other)
    weights = BASE["base.weight"] @ load(trained.folder / "out")["head.weight"]
    assert run.losses == pytest.approx([np.mean((other["x"] @ weights) ** 2)])


def test_skipped_steps_are_told_and_a_run_of_nothing_else_fails(trained):
    flags = f"{TRAIN} --input=huge --amp=bf16".split()
    assert "skipped the update in 2 of 2 steps" in trained.succeed(*flags, "--steps=2")[1]
    assert "nothing was trained" in trained.refuse(*flags, "--steps=10")
