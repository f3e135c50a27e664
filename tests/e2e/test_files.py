"""A program means the same however an editor or a tool saved it."""

import json
import subprocess

import pytest
from harness import BINARY, assert_same_bits
from models import network

TEXT = "// naïve comment\n" + str(network())
SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "CR": TEXT.replace("\n", "\r").encode(),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "UTF-16 and CRLF": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "tabs and no last newline": TEXT.replace("  ", "\t").rstrip().encode(),
    "in a module": f"module {{\n{TEXT}}}\n".encode(),
}
NOT_TEXT = "this is not text in UTF-8, or in UTF-16 with a byte-order mark"
REFUSED = {
    "UTF-16 with no mark": (TEXT.encode("utf-16-le"), f"1:2: {NOT_TEXT}"),
    "UTF-16, cut short": ("//\n/".encode("utf-16")[:-1], f"2:1: {NOT_TEXT}"),
    "UTF-32": (TEXT.encode("utf-32"), f"1:1: {NOT_TEXT}"),
    "Latin-1": (TEXT.encode("latin-1"), f"1:6: {NOT_TEXT}"),
    "pasted from a page": (f"\n \u00a0{TEXT}".encode(), "2:2: a character beyond ASCII"),
}


def outputs(autopar, program):
    return autopar.run(program, "--optimizer=sgd").tensors


@pytest.mark.parametrize("form", SAVED)
def test_text(autopar, form):
    saved = autopar.write(SAVED[form], "my modèl (1).mlir")
    assert_same_bits(outputs(autopar, saved), outputs(autopar, autopar.write(TEXT)))


@pytest.mark.parametrize("form", REFUSED)
def test_other_encodings_are_refused_at_their_place(autopar, form):
    content, cause = REFUSED[form]
    assert f"program.mlir:{cause}" in autopar.refuse("explain", autopar.write(content))


@pytest.mark.parametrize("flag", ["--emit-bytecode", "--mlir-print-op-generic", "--canonicalize"])
def test_what_autopar_opt_writes(autopar, flag):
    program, written = autopar.write(TEXT), autopar.folder / "written"
    autopar.opt(program, flag, "-o", written)
    assert_same_bits(outputs(autopar, written), outputs(autopar, program))


def test_standard_input(autopar):
    flags = ("--json", "--optimizer=sgd")
    status, out, _ = autopar.call("run", "-", *flags, stdin=TEXT.encode())
    assert status == 0
    assert json.loads(out)["steps"][0]["loss"] == autopar.run(autopar.write(TEXT), *flags).losses[0]


def test_a_plan_through_a_pipe(autopar):
    program = autopar.write(TEXT)
    plan = subprocess.check_output([BINARY, "compile", program, "-o", "-"], cwd=autopar.folder)
    status, out, _ = autopar.call("run", "-", "--report", "-", stdin=plan)
    assert status == 0 and not (autopar.folder / "-").exists()
    assert json.loads(out)["steps"][0]["loss"] == autopar.run(program).losses[0]


def test_spaces_in_flag_lists(autopar):
    spaced = (
        "--betas= 0.8 , 0.9",
        "--lr-schedule=warmup = 1, cosine ",
        "--shard=a0 = tp + dp, _",
    )
    program, flags = autopar.write(TEXT), ("--optimizer=adamw", "--steps", " 3 ")
    plain = autopar.run(program, *flags, *(flag.replace(" ", "") for flag in spaced))
    assert_same_bits(autopar.run(program, *flags, *spaced).tensors, plain.tensors)
    passes = "--ap-optimizer=optimizer=adamw betas=0.8, 0.9"
    assert autopar.opt(program, passes) == autopar.opt(program, passes.replace(", ", ","))


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_error_keeps_its_line(autopar, encoding, line_end):
    lines = TEXT.replace("ap.tanh", "ap.thanh").splitlines()
    line = 1 + next(index for index, text in enumerate(lines) if "ap.thanh" in text)
    autopar.write(line_end.join(lines).encode(encoding))
    assert f"program.mlir:{line}:9:" in autopar.refuse("explain", "program.mlir")
