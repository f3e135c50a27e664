"""Names stay text wherever they go, whatever they hold."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import assert_same_bits, save

NAMES = {
    "scripts": "权重 ü λ وزن 🙂",
    "C": '*/ #error "x"\n#error y\\',
    "formats": "%s%n$0${HOME}{0}",
    "shell": "$(touch made)`touch made`;'../made",
    "HTML": "</title></td><script>a</script>&amp;",
    "terminal": "\x1b]0;a\x07\x1b[2J\r\x9b2J\u202e",
}
STEERS_A_TERMINAL = re.compile("[\0-\t\x0b-\x1f\x7f-\x9f\u202e\ufffd]")
FLAGS = ("--optimizer=adamw", "--zero=1", "--recompute=*")


def quoted(name):
    return '"' + "".join(f"\\{byte:02X}" for byte in name.encode()) + '"'


def program(name):
    """The name is that of the mesh, an axis, the arguments, the result, a scope and a file."""
    text = quoted(name)
    x = f"tensor<4x3xf32, #ap.dist<@{text}, [[{text}], []]>>"
    return f"""
    ap.mesh @{text} axes = [{text}] shape = [2]
    func.func @main(%x: {x} {{ap.name = {quoted(name + ".x")}, ap.batch}},
                    %w: tensor<3x2xf32> {{ap.name = {quoted(name + ".w")}, ap.param}})
        -> (tensor<f32> {{ap.name = {text}}}) {{
      %0 = ap.matmul %x, %w {{ap.scope = {text}}}
          : ({x}, tensor<3x2xf32>) -> tensor<4x2xf32> loc({text}:1:1)
      %1 = ap.reduce %0 {{kind = "max", dims = [0, 1]}}
          : (tensor<4x2xf32>) -> tensor<f32> loc({text}:2:1)
      return %1 : tensor<f32>
    }}"""


def inputs(name):
    return {f"{name}.x": np.arange(12).reshape(4, 3), f"{name}.w": np.ones((3, 2))}


def tags(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.add((tag, *dict(attributes)))
    parser.feed(page.read_text())
    return found


@pytest.fixture(params=NAMES)
def name(request):
    return NAMES[request.param]


def test_files_hold_the_name_and_the_same_numbers(autopar, name):
    plain = autopar.run(autopar.write(program("plain")), *FLAGS, inputs=inputs("plain"))
    path = autopar.write(program(name), name.replace("/", "") + ".mlir")
    run = autopar.run(path, *FLAGS, "--trace=trace", "--checkpoint=saved", inputs=inputs(name))
    assert_same_bits(run.tensors, {k.replace("plain", name): v for k, v in plain.tensors.items()})
    assert run.report["ranks"][0]["params"] == [f"{name}.w"]
    assert json.dumps(f"{name}:1:1") in json.dumps(json.loads((path.parent / "trace").read_text()))
    assert not list(autopar.folder.parent.rglob("made*"))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_kernels_do_not_depend_on_it(autopar, name, target):
    def kernels(text):
        pipeline = f"--ap-pipeline=optimizer=adamw target={target}"
        lines = autopar.opt(autopar.write(text), pipeline).splitlines()
        return [line for line in lines if "AP_KERNEL" in line]

    assert kernels(program(name)) == kernels(program("plain")) != []


def test_the_page_gains_no_element(autopar, name):
    autopar.succeed("explain", autopar.write(program("plain")), *FLAGS, "--html=plain")
    path = autopar.write(program(name), name.replace("/", "") + ".mlir")
    autopar.succeed("explain", path, *FLAGS, "--html=named")
    assert tags(autopar.folder / "named") == tags(autopar.folder / "plain")


def test_the_terminal_only_shows_it(autopar, name):
    path = autopar.write(program(name))
    converted = save(autopar.folder / "integers", inputs(name))
    misshapen = save(autopar.folder / "misshapen", inputs(name) | {f"{name}.w": np.ones(1)})
    for words in (
        ("explain", path, *FLAGS),
        ("run", path, "--check", "--input", converted),
        ("run", path, "--input", misshapen),
        ("run", path, "--sequence-parallel", name + "x"),
    ):
        _, out, err = autopar.call(*words)
        assert STEERS_A_TERMINAL.sub("?", name)[:1] in out + err
        assert not STEERS_A_TERMINAL.search(out + err), words
        assert name != NAMES["scripts"] or name in out + err


def test_a_name_that_is_not_utf_8_is_refused_at_its_place(autopar):
    autopar.write(program("a").replace(quoted("a.w"), '"größe"').encode("latin-1"))
    assert re.search(r"program.mlir:4:\d+: .*UTF-8", autopar.refuse("explain", "program.mlir"))
