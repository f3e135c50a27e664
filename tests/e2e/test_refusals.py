"""A wrong input gets its place, its cause and the right exit status, and never a crash."""

import os
import re
import subprocess
from random import Random

import numpy as np
import pytest
from cases import draw
from harness import OPT, assert_same_bits, save

PROGRAM = """\
ap.mesh @m axes = ["dp", "tp"] shape = [2, 2]
func.func @main(%x: tensor<8x4xf32, #ap.dist<@m, [["dp"], []]>> {ap.name = "x", ap.batch},
                %w: tensor<4x6xf32> {ap.name = "w", ap.param},
                %y: tensor<8xi64> {ap.name = "y", ap.batch}) -> (tensor<f32>) {
  %0 = ap.relu %x : (tensor<8x4xf32, #ap.dist<@m, [["dp"], []]>>) -> tensor<8x4xf32>
  %1 = ap.matmul %0, %w : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  %2 = ap.softmax %1 {dim = 1} : (tensor<8x6xf32>) -> tensor<8x6xf32>
  %3 = ap.cross_entropy %2, %y : (tensor<8x6xf32>, tensor<8xi64>) -> tensor<f32>
  return %3 : tensor<f32>
}
"""
INPUTS = {"x": np.ones((8, 4)), "w": np.ones((4, 6)), "y": np.arange(8) % 6}
MUTANTS = int(os.environ.get("AUTOPAR_TEST_MUTANTS", "300"))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("ap.relu", "ap.rellu", 5, "ap.rellu"),
        ("%0, %w :", "%0, %v :", 6, "undeclared"),
        ("4x6xf32", "5x6xf32", 6, "ap.matmul"),
        ("8x6xf32", "8x7xf32", 6, "8x6"),
        ("dim = 1", "dim = 2", 7, "dim"),
        ("dim = 1", "dim = -1", 7, "dim"),
        ("dim = 1", "axis = 1", 7, "axis"),
        ("8xi64", "8xf32", 8, "labels"),
        ("8xi64", "7xi64", 8, "labels"),
        ("4x6xf32", "4x?xf32", 6, "dynamic"),
        ("4x6xf32", "4x6xf64", 6, "element type"),
        ('[["dp"], []]', '[["pp"], []]', 2, "pp"),
        ('[["dp"], []]', '[["dp"], ["dp"]]', 2, "twice"),
        ('[["dp"], []]', '[["dp"]]', 2, "dim"),
        ("<@m,", "<@other,", 2, "other"),
        ("shape = [2, 2]", "shape = [2]", 1, "axes"),
        ("shape = [2, 2]", "shape = [2, 0]", 1, "size"),
        ("shape = [2, 2]", "shape = [2, 2] ranks = [0, 1, 1, 2]", 1, "twice"),
        ('"w", ap.param', '"x", ap.param', 3, "'x'"),
        ("ap.param", "ap.parameter", 3, "ap.parameter"),
        ('"y", ap.batch', '"y", ap.param', 4, "ap.param"),
    ],
)
def test_a_wrong_program_is_located(autopar, old, new, line, cause):
    assert old in PROGRAM
    autopar.write(PROGRAM.replace(old, new))
    message = autopar.refuse("run", "program.mlir", "--optimizer=sgd")
    assert re.search(rf"program\.mlir:{line}:\d+: .*{re.escape(cause)}", message), message


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--stpes 2", 2, "--steps"),
        ("--steps", 2, "--steps"),
        ("--steps -1", 2, "--steps"),
        ("--optimizer adam", 2, "adamw"),
        ("--optimizer sgd --lr fast", 2, "--lr"),
        ("--optimizer adamw --betas 0.9,1", 2, "--betas"),
        ("--mesh dp", 2, "--mesh"),
        ("--shard w", 2, "--shard"),
        ("other.mlir", 2, "other.mlir"),
        ("--mesh dp=2", 1, "declares"),
        ("--shard v=tp,_", 1, "matches no argument"),
        ("--shard w=tp", 1, "has 2"),
        ("--shard w=pp,_", 1, "pp"),
        ("--input absent.safetensors", 1, "absent.safetensors"),
        ("--input program.mlir", 1, "safetensors"),
        ("--output absent/out.safetensors", 1, "absent/out.safetensors"),
        ("--rank 4", 2, "rank"),
    ],
)
def test_a_wrong_flag_is_named(autopar, flags, status, cause):
    assert cause in autopar.refuse("run", autopar.write(PROGRAM), *flags.split(), status=status)


SCOPED = (
    PROGRAM.replace("{dim = 1}", '{dim = 1, ap.scope = "model.layers.0.mlp"}')
    .replace("(tensor<f32>) {", '(tensor<f32> {ap.name = "loss"}) {')
    .replace('"w"', '"model.layers.0.weight"')
)


def refused_by_opt(*words):
    done = subprocess.run([OPT, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("old", "new", "meant"),
    [
        ("ap.relu", "ap.rleu", "ap.relu"),
        ("ap.relu", "relu", "ap.relu"),
        ("ap.relu %x", '"ap.ReLU"(%x)', "ap.relu"),
        ("ap.mesh", "ap.mseh", "ap.mesh"),
        ("#ap.dist", "#ap.dits", "#ap.dist"),
        ("ap.param", "ap.parm", "ap.param"),
        ("ap.param", "pa.param", "ap.param"),
        ('ap.name = "loss"', 'ap.nmae = "loss"', "ap.name"),
        ("ap.scope", "ap.scop", "ap.scope"),
        ("dim = 1", "dims = 1", "dim"),
        ('[["dp"], []]', '[["pd"], []]', "dp"),
        ("<@m,", "<@M,", "m"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(autopar, old, new, meant):
    program = autopar.write(SCOPED.replace(old, new))
    wanted = rf"program\.mlir:\d+:\d+: .*; did you mean '{meant}'\?"
    assert re.search(wanted, autopar.refuse("explain", program))
    assert re.search(wanted, refused_by_opt(program, "--ap-autodiff"))


def test_attributes_of_other_dialects_are_no_misspellings(autopar):
    marks = 'ap.batch, op.name = "a", tf.param'
    autopar.succeed("explain", autopar.write(SCOPED.replace("ap.batch", marks)))


@pytest.mark.parametrize(
    ("option", "meant"),
    [
        ("optimiser=sgd", "(--)?optimizer"),
        ("optimizer=AdamW", "adamw"),
        ("schedule=1F1B", "1f1b"),
        ("target=gpu", "cuda"),
        ("sequence-parallel=pt", "tp"),
        ("shard=*.wieght=_,tp", "model.layers.0.weight"),
        ("recompute=model.layer.*", "model.layers.0"),
    ],
)
def test_a_misspelt_option_gets_the_nearest(autopar, option, meant):
    program, wanted = autopar.write(SCOPED), rf"; did you mean '{meant}'\?"
    for verb in ("run", "compile", "explain"):
        status, _, message = autopar.call(verb, program, "--optimizer=sgd", f"--{option}", "-o=p")
        assert status in (1, 2) and re.search(wanted, message), message
    assert re.search(wanted, refused_by_opt(program, f"--ap-pipeline=optimizer=sgd {option}"))


@pytest.mark.parametrize(
    "words",
    ["compile -o ./program.mlir", "explain --html link", "run --output link", "run --report in"],
)
def test_no_output_replaces_what_is_read(autopar, words):
    program, given = autopar.write(PROGRAM), save(autopar.folder / "in", INPUTS)
    (autopar.folder / "link").symlink_to(program)
    before = program.read_bytes(), given.read_bytes()
    assert "would replace" in autopar.refuse(*words.split(), program, "--input", given, status=2)
    assert (program.read_bytes(), given.read_bytes()) == before


def test_no_output_replaces_another(autopar):
    program = autopar.write(PROGRAM)
    assert "one file" in autopar.refuse("run", program, "--output=out", "--trace=out", status=2)
    assert "one file" in autopar.refuse("run", program, "--output=-", "--report=-", status=2)
    assert "both need" in autopar.refuse("run", program, "--output=-", "--json", status=2)
    autopar.succeed("run", program, "--output=/dev/null", "--trace=/dev/null")


def test_a_plan_larger_than_memory(autopar):
    program = autopar.write(PROGRAM.replace("<8x", f"<{2**42}x"))
    assert re.search("needs .* GB of memory", autopar.refuse("run", program))
    autopar.succeed("explain", program)


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [
        ("sgd", "--weight-decay=0 --momentum=0"),
        ("adamw", "--weight-decay=0.01 --betas=.9,.999 --eps=1e-8"),
    ],
)
def test_a_plan_accepts_the_defaults_that_it_was_compiled_with(autopar, optimizer, own):
    defaults = (
        f"{own} --micro-batches=1 --chunks=1 --schedule=1f1b --zero-axis=dp --keep-gathered=false"
    ).split()
    program, flags = autopar.write(PROGRAM), (f"--optimizer={optimizer}", "--zero=1")
    plan = autopar.folder / "plan"
    autopar.succeed("compile", program, *flags, "-o", plan)
    stored, fresh = (autopar.run(it, *flags, *defaults, "--steps=3") for it in (plan, program))
    assert_same_bits(stored.tensors, fresh.tensors)
    for other in ("--weight-decay=0.5", "--micro-batches=2", "--zero-axis=tp", "--zero=0"):
        assert "contradicts" in autopar.refuse("run", plan, other, status=2)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"x": INPUTS["x"], "y": INPUTS["y"]}, "'w'"),
        (INPUTS | {"w": np.ones((6, 4))}, "[6, 4]"),
        (INPUTS | {"y": np.arange(8)}, "outside the range 0 to 5"),
        (INPUTS | {"y": np.full(8, 0.5)}, "'y'"),
    ],
)
def test_wrong_tensors_leave_the_old_output(autopar, inputs, cause):
    given, output = save(autopar.folder / "in", inputs), autopar.write("old", "out")
    assert cause in autopar.refuse(
        "run", autopar.write(PROGRAM), "--input", given, "--output", output
    )
    assert output.read_text() == "old"


@pytest.mark.parametrize("content", [b"", b"\0" * 64, b"\x89PNG\r\n", b"[" * 100_000, b"ML\xefR\1"])
def test_a_file_that_is_no_program_is_named(autopar, content):
    assert "program.mlir" in autopar.refuse("run", autopar.write(content))


def test_a_plan_refuses_damage_and_other_flags(autopar):
    plan = autopar.folder / "plan"
    autopar.succeed("compile", autopar.write(PROGRAM), "--optimizer=sgd", "-o", plan)
    assert "--optimizer" in autopar.refuse("run", plan, "--optimizer=adamw", status=2)
    whole = plan.read_bytes()
    middle = len(whole) // 2
    for damaged in (
        whole[:middle],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        assert re.search("damaged|cut short", autopar.refuse("run", autopar.write(damaged, "plan")))


TOKEN = re.compile(r'"[^"]*"|[%@#]?[a-z_][a-wyz_.]*\d*|-?\d+')
NUMBERS = ["0", "1", "2", "3", "-1", "9", "64", "4294967296", "9223372036854775807"]


def mutate(text: str, random: Random) -> str:
    """Mostly swaps a token for another of its sort, since the parser stops cruder changes."""
    tokens = list(TOKEN.finditer(text))
    victim = random.choice(tokens)
    old = victim[0]
    if old[-1].isdigit() and old[0] in "-0123456789":
        new = random.choice(NUMBERS)
    else:
        new = random.choice([t[0] for t in tokens if t[0][:3] == old[:3] or t[0][0] == old[0]])
    lines = text.splitlines(keepends=True)
    line = random.randrange(len(lines))
    match random.randrange(10):
        case 0:
            return "".join(
                lines[:line] + lines[line : line + 1] * random.choice((0, 2)) + lines[line + 1 :]
            )
        case 1:
            return text[: victim.start()] + random.choice(("", text[victim.end() :]))
        case 2 | 3 | 4:
            return TOKEN.sub(lambda token: new if token[0] == old else token[0], text)
    return text[: victim.start()] + new + text[victim.end() :]


@pytest.mark.parametrize("seed", range(0, MUTANTS, 10))
def test_a_mutated_program_is_accepted_or_refused(autopar, seed):
    case, random = draw(seed + 1), Random(seed)
    for _ in range(10):
        text = mutate(str(case.graph), random)
        verb = "explain" if re.search(r"\d{10}", text) else "run"
        status, _, message = autopar.call(verb, autopar.write(text), *case.flags)
        assert status in (0, 1), f"{text}{autopar.last_command}\n{message}"
        assert status == 0 or message.strip(), text
