"""What is over a limit is refused by both commands, in little time and memory."""

import os
import subprocess
from random import Random

import pytest
from harness import BINARY, OPT, PATIENCE_SECONDS
from models import network

MUTANTS = int(os.environ.get("AUTOPAR_TEST_MUTANTS", "100"))
# Processor time, which a busy machine does not stretch. Without its guard, each case takes more.
CONFINED = ["prlimit", "--cpu=20", "--as=1500000000"]
COMMANDS = {"autopar": [BINARY, "explain"], "autopar-opt": [OPT]}
MANY = 300_000
SCOPED = '%y = ap.neg %x\n{ap.scope = "SCOPE"} : (tensor<f32>) -> tensor<f32>\nreturn'


def attribute(text):
    return f"module attributes {{a.a = {text}}} {{}}"


def function(argument, body="return"):
    return f"func.func @main(%x: {argument}) {{\n{body}\n}}"


def chain(sigil, first, step, count):
    lines = [f"{sigil}a{i + 1} = {step.format(f'{sigil}a{i}')}\n" for i in range(count)]
    return f"{sigil}a0 = {first}\n{''.join(lines)}"


OVER_A_LIMIT = {
    "brackets": (attribute("[" * MANY + "]" * MANY), "nest"),
    "regions": ("module {" * MANY, "nest"),
    "brackets among comparisons": (attribute("[affine_set<(d) : (d >= 0)>, " * 9000), "nest"),
    "a chain of aliases": (chain("#", "[1]", "[{0}]", 20_000) + attribute("#a20000"), "nest"),
    "aliases that double": (chain("!", "f32", "tuple<{0}, {0}>", 60) + function("!a60"), "16 MiB"),
    "aliases among comments": (
        chain("!", "f32", "tuple<{0}, {0}>", 60).replace(" =", " //\n=") + function("!a60"),
        "16 MiB",
    ),
    "an alias used often": (
        chain("#", "[1]", "[{0}, {0}]", 18) + attribute(f"[{'#a18, ' * 9000}1]"),
        "1024 MiB",
    ),
    "signs": (attribute(f"affine_map<(d) -> ({'-' * MANY}d)>"), "affine"),
    "products": (attribute(f"affine_map<(d)[s] -> (d{' * s' * MANY})>"), "affine"),
    "digits": (attribute("1" * 10 * MANY), "4096 characters"),
    "wide integers": (attribute(f"dense<[{'1,' * 999}2]> : tensor<1000xi16000000>"), "128 bits"),
    "a result's number": (function("f32", "return %x#2000000000 : f32"), "result's number"),
    "a long constant": (attribute(f"dense<[{'1,' * 2**20}2]>"), "distinct elements"),
    "a long shape": (function(f"tensor<{'1x' * MANY}f32>"), "shape"),
    "dims": (function(f"tensor<{'1x' * 13}f32>"), "12"),
    "elements": (function(f"tensor<{2**30}x{2**30}xf32>"), "elements"),
    "ranks": (f'ap.mesh @m axes = ["a", "b"] shape = [{2**40}, {2**40}]', "ranks"),
    "many large meshes": (
        "".join(f'ap.mesh @m{i} axes = ["a"] shape = [{2**20}]\n' for i in range(4096)),
        "together",
    ),
    "a scope": (function("tensor<f32>", SCOPED.replace("SCOPE", "a." * MANY)), "ap.scope"),
    "a rank's number": (f'ap.mesh @m axes = ["a"] shape = [2] ranks = [0, {2**40}]', "rank"),
}


def call(command, *words, stdin=subprocess.DEVNULL):
    line = [*CONFINED, *COMMANDS[command], *words]
    done = subprocess.run(
        line, stdin=stdin, capture_output=True, check=False, timeout=PATIENCE_SECONDS
    )
    return done.returncode, done.stderr.decode(errors="replace")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("case", OVER_A_LIMIT)
def test_text(autopar, command, case):
    text, cause = OVER_A_LIMIT[case]
    passes = ["--ap-pipeline"] if command == "autopar-opt" else []
    status, message = call(command, autopar.write(text), *passes)
    first = message.partition("\n")[0].partition("program.mlir:")[2]
    assert status == 1 and "limit" in first and cause in first, message[:500]
    assert len(message) < 2000


@pytest.mark.parametrize(
    ("layers", "flags", "cause"),
    [
        (
            512,
            "--mesh=pp=8 --pipeline-axis=pp --chunks=64 --schedule=vpp",
            "chunks of 4096 micro-batches",
        ),
        (1, f"--mesh=dp={2**20} --shard=arg0=_,_ --json", "choose one with --rank"),
    ],
)
def test_flags_that_multiply(autopar, layers, flags, cause):
    batch, weight = "tensor<4096x2xf32>", "tensor<2x2xf32>"
    step = f"ap.matmul %v{{}}, %w : ({batch}, {weight}) -> {batch}"
    body = "".join(f"%v{i + 1} = {step.format(i)}\n" for i in range(layers))
    text = f"func.func @main(%v0: {batch} {{ap.batch}}, %w: {weight}) -> {batch} {{\n"
    text += f"{body}return %v{layers} : {batch} }}"
    status, message = call("autopar", autopar.write(text), "--micro-batches=4096", *flags.split())
    assert status == 1 and "limit" in message and cause in message


def test_a_rule_for_each_of_very_many_weights(autopar):
    rules = ["--shard", "arg[0123456789]*=_"] * 20_000
    program = autopar.write(function("tensor<2xf32>"))
    assert call("autopar", program, *rules) == (0, "")


def test_brackets_in_strings_and_comments_and_aliases_in_turn_are_not_nesting(autopar):
    brackets = "([{<" * 1000
    aliases = "".join(f"#a{i} = [[{i}]]\n" for i in range(1000))
    text = f"// {brackets}\n{aliases}" + attribute(f'["\\"{brackets}", #a999]')
    assert call("autopar-opt", autopar.write(text)) == (0, "")


@pytest.mark.parametrize("command", COMMANDS)
def test_endless_standard_input(command):
    with subprocess.Popen(["yes", "// more"], stdout=subprocess.PIPE) as endless:
        status, message = call(command, "-", stdin=endless.stdout)
    assert status == 1 and "standard input: the file is over the limit" in message


@pytest.mark.parametrize("command", COMMANDS)
def test_a_huge_file_is_not_read(autopar, command):
    program = autopar.write("// a comment\n")
    os.truncate(program, 2**40)
    status, message = call(command, program)
    assert status == 1 and "over the limit" in message


def test_damaged_bytecode(autopar):
    """Some of these crash MLIR's reader, which is what the last line makes sure of."""
    whole = subprocess.check_output([OPT, "--emit-bytecode"], input=str(network()).encode())
    random, crashes = Random(0), 0
    for index in range(MUTANTS):
        damaged, at = bytearray(whole), random.randrange(4, len(whole))
        # A zero byte starts an integer of 64 bits.
        damaged[at] = random.choice((0, damaged[at] ^ 1 << random.randrange(8)))
        end = at if index % 10 == 0 else None
        command = random.choice(list(COMMANDS))
        status, message = call(command, autopar.write(bytes(damaged[:end])))
        assert status == 0 or (status == 1 and message), f"{command}, mutant {index}: {message}"
        crashes += "reading it crashes" in message
    assert crashes > 0
