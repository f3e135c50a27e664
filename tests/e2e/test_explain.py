"""What the command shows people: explain as text and as a page, the trace, and learning rates."""

import json
import math
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from clusters import cluster_file
from harness import assert_same_bits

TRAIN = ("--optimizer", "sgd")
DATA_PARALLEL = (*TRAIN, "--mesh", "dp=4", "--shard", "x=dp,_")


def layers(count, prefix="layers", side=8):
    """A chain of equal products. Layer i is on line count + 4 + i."""
    tensor, weight = f"tensor<{2 * side}x{side}xf32>", f"tensor<{side}x{side}xf32>"
    lines = ["func.func @main("]
    for i in range(count):
        lines.append(f'  %w{i}: {weight} {{ap.name = "{prefix}.{i}.w", ap.param}},')
    lines.append(f'  %h0: {tensor} {{ap.name = "x", ap.batch}})')
    lines.append('  -> (tensor<f32> {ap.name = "loss"}) {')
    for i in range(count):
        lines.append(f"  %h{i + 1} = ap.matmul %h{i}, %w{i} : ({tensor}, {weight}) -> {tensor}")
    mean = '{kind = "mean", dims = [0, 1]}'
    lines.append(f"  %loss = ap.reduce %h{count} {mean} : ({tensor}) -> tensor<f32>")
    return "\n".join([*lines, "  return %loss : tensor<f32>", "}"])


def explain(autopar, program, *flags):
    text = autopar.succeed("explain", program, *flags)[0]
    assert max(map(len, text.splitlines())) <= 100
    return text


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + " "


def test_repeated_layers_share_a_row_with_their_cause(autopar):
    text = explain(autopar, autopar.write(layers(12)), *DATA_PARALLEL)
    row = r"12  all_reduce\+? +dp +8x8xf32 +384 B +4.61 kB +program.mlir:(16|27)\n"
    assert re.search(row + r" +the gradient of layers\.\*\.w: \[_, _\] sum\(dp\) -> \[_, _\]", text)
    assert text.count("all_reduce") == 1
    assert re.search(r"forward +0 +0 B +6.14 kFLOP\n +backward +\d+ +4.61 kB +11.8 kFLOP", text)


def test_equal_ranks_are_folded(autopar):
    program = autopar.write(layers(2))
    flags = ("--mesh", "dp=16384", "--shard", "x=dp,_")
    assert re.findall(r"^  (\d+-\d+) ", explain(autopar, program, *flags), re.MULTILINE) == [
        "0-15",
        "16-16383",
    ]
    assert re.search(
        r"^  99 +0 +0 B +0 FLOP", explain(autopar, program, *flags, "--rank", 99), re.MULTILINE
    )


def test_a_stored_plan_keeps_its_warnings_and_causes(autopar):
    program = autopar.write(layers(2))
    flags = (*TRAIN, "--mesh", "dp=2,tp=2", "--shard", "x=dp,_")
    autopar.succeed("compile", program, "-o", "a.plan", *flags)
    text = explain(autopar, "a.plan")
    assert "repeat each other's work" in " ".join(text.split("Warnings")[1].split())
    assert text.split("Each rank")[1] == explain(autopar, program, *flags).split("Each rank")[1]


def test_names_cannot_steer_the_page_or_the_terminal(autopar):
    program = autopar.write(layers(2, r"<script>\1B&"), "<img src=x>.mlir")
    text = explain(autopar, program, *DATA_PARALLEL, "--html", "page.html")
    assert "<script>?&.*.w" in text
    page = Page(autopar.folder / "page.html")
    assert "<script>?&.*.w" in page.text
    assert "<img src=x>.mlir" in page.text
    tags = Counter(tag for tag, _ in page.elements)
    assert (tags["svg"], tags["script"], tags["img"]) == (2, 0, 0)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)


def test_a_page_that_cannot_be_written_is_an_error(autopar):
    program = autopar.write(layers(1))
    assert "absent/a.html" in autopar.refuse("explain", program, "--html", "absent/a.html")


def test_the_trace_nests_instructions_in_jobs(autopar):
    program = autopar.write(layers(3))
    flags = (*DATA_PARALLEL, "--steps", 2)
    run = autopar.run(program, *flags, "--trace", "trace.json")
    assert_same_bits(run.tensors, autopar.run(program, *flags).tensors)
    events = json.loads((autopar.folder / "trace.json").read_text())["traceEvents"]
    for rank in run.report["ranks"]:
        own = [event for event in events if event["ph"] == "X" and event["tid"] == rank["rank"]]
        jobs = [event for event in own if event["cat"] == "job"]
        assert [[job["name"][0], *job["args"].values()] for job in jobs] == rank["jobs"]
        assert Counter(e["name"] for e in own if e["cat"] == "collective") == rank["collectives"]
        assert sum(event["cat"] == "matmul" for event in own) == 8
        clock = job_end = 0
        for event in own:
            start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            if event["cat"] == "job":
                assert start >= job_end
                clock, job_end = start, start + length
            else:
                assert clock <= start < start + length <= job_end
                clock = start + length


def cosine(done, length, floor=0.0):
    return floor + (1 - floor) * (1 + math.cos(math.pi * min(done / length, 1))) / 2


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1] * 6),
        ("warmup=4", [0, 0.25, 0.5, 0.75, 1, 1]),
        ("warmup=2,cosine", [0, 0.5, *(cosine(i, 4) for i in range(4))]),
        ("min=0.1,cosine=4,warmup=1", [0, *(cosine(i, 3, 0.1) for i in range(5))]),
    ],
)
def test_a_stored_plan_follows_a_schedule(autopar, schedule, factors):
    """The loss is linear in the one weight, so each step lowers it in proportion to its rate."""
    autopar.succeed("compile", autopar.write(layers(1)), "-o", "a.plan", *DATA_PARALLEL)
    run = autopar.run("a.plan", "--lr", 8, "--steps", 6, "--lr-schedule", schedule)
    assert [step["lr"] for step in run.report["steps"]] == pytest.approx([8 * f for f in factors])
    steady = autopar.run("a.plan", "--lr", 8, "--steps", 2).losses
    expected = [steady[0] + (steady[1] - steady[0]) * sum(factors[:i]) for i in range(6)]
    assert steady[1] < steady[0] - 0.01
    assert run.losses == pytest.approx(expected, abs=1e-5)


def pipeline_page(autopar, schedule, *flags):
    """Eight equal layers on four stages, with eight micro-batches."""
    program = autopar.write(layers(8, side=256))
    flags += ("--mesh", "pp=4", "--pipeline-axis", "pp", "--micro-batches", 8, *TRAIN)
    report = autopar.explain(program, *flags, "--schedule", schedule, "--html", "page.html")
    return report, Page(autopar.folder / "page.html")


def bubble(page):
    return float(re.search(r"bubble ([\d.]+)%", page.text)[1]) / 100


def test_the_bubble_is_that_of_the_schedule(autopar):
    """In products: F is 2 and B is 4, but the first layer has no input gradient."""
    busy = 8 * (4 * 6 - 1)
    products = "--cluster", cluster_file(autopar, products_f32=1e9)
    plain = bubble(pipeline_page(autopar, "1f1b", *products)[1])
    assert plain == pytest.approx(1 - busy / (4 * (6 * (8 + 3) - 1)), abs=1e-3)
    assert 0 < bubble(pipeline_page(autopar, "zb", *products)[1]) < 0.6 * plain
    assert 0 < bubble(pipeline_page(autopar, "vpp", "--chunks", 2, *products)[1]) < 0.7 * plain


@pytest.mark.parametrize("flags", [("fthenb",), ("1f1b",), ("zb",), ("vpp", "--chunks", 2)])
def test_the_page_has_every_job_and_about_the_planned_memory(autopar, flags):
    report, page = pipeline_page(autopar, *flags)
    drawn = Counter(attrs["class"][0] for tag, attrs in page.elements if tag == "rect")
    planned = Counter(job[0] for rank in report["ranks"] for job in rank["jobs"])
    assert [drawn[kind] for kind in "FWO"] == [planned[kind] for kind in "FWO"]
    peaks = re.findall(r"rank \d ([\d.]+) MB", page.text)
    for peak, rank in zip(peaks, report["ranks"], strict=True):
        assert 0.8 * rank["peak_bytes"] <= float(peak) * 1e6 <= rank["peak_bytes"] + 5000


def attention(dtype="bf16", depth=8, attrs="causal"):
    """Two attentions in a row, on lines 3 and 4."""
    tensor = f"tensor<4x2x16x{depth}x{dtype}>"
    types = f"{{{attrs}}} : ({tensor}, {tensor}, {tensor}) -> {tensor}"
    return f"""func.func @main(%x: {tensor} {{ap.batch}}, %w: {tensor} {{ap.param}})
        -> tensor<f32> {{
      %0 = ap.attention %x, %w, %w {types}
      %1 = ap.attention %0, %x, %x {types}
      %2 = ap.cast %1 : ({tensor}) -> {tensor.replace(dtype, "f32")}
      %3 = ap.reduce %2 {{kind = "sum", dims = [0, 1, 2, 3]}}
          : ({tensor.replace(dtype, "f32")}) -> tensor<f32>
      return %3 : tensor<f32>
    }}"""


FALLBACKS = "Ops that run in a generated kernel instead of a library"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ({"dtype": "f32"}, "cuDNN takes bf16"),
        ({"depth": 12}, "cuDNN takes a depth that is a multiple of 8"),
        ({"attrs": "p = 0.5"}, "cuDNN's dropout would draw other masks"),
    ],
)
def test_a_fallback_is_listed_with_its_count_place_and_reason(autopar, kind, reason):
    program, flags = autopar.write(attention(**kind)), ("--target=cuda", "--micro-batches=2")
    autopar.succeed("compile", program, *flags, "-o", "a.plan")
    table = explain(autopar, "a.plan", "--html", "page.html").split(FALLBACKS)[1]
    assert re.search(r"^ +4 +program.mlir:3\n +" + reason, table, re.MULTILINE)
    assert reason in Page(autopar.folder / "page.html").text
    assert not autopar.explain("a.plan")["ranks"][0]["library_calls"].get("attention")
    assert FALLBACKS not in explain(autopar, program, "--target=cpu")


def test_attention_in_the_library_is_counted_and_is_no_fallback(autopar):
    program, flags = autopar.write(attention()), ("--target=cuda", "--micro-batches=2")
    assert FALLBACKS not in explain(autopar, program, *flags)
    assert autopar.explain(program, *flags)["ranks"][0]["library_calls"]["attention"] == 4


def test_calls_launches_and_kernel_bytes_match_a_count_by_hand(autopar):
    """Each of two kernels reads and writes 6x4 floats, and the first reads a row of 4 too."""
    x, w = "tensor<6x4xf32>", "tensor<4x4xf32>"
    program = autopar.write(f"""func.func @main(%x: {x}, %w: {w}, %row: tensor<4xf32>) -> {x} {{
      %0 = ap.matmul %x, %w : ({x}, {w}) -> {x}
      %1 = ap.mul %0, %row : ({x}, tensor<4xf32>) -> {x}
      %2 = ap.tanh %1 : ({x}) -> {x}
      %3 = ap.matmul %2, %w : ({x}, {w}) -> {x}
      %4 = ap.relu %3 : ({x}) -> {x}
      return %4 : {x}
    }}""")
    (rank,) = autopar.run(program).report["ranks"]
    assert {name: count for name, count in rank["library_calls"].items() if count} == {"matmul": 2}
    assert rank["launches"] == 2
    assert rank["kernel_bytes"] == 4 * ((24 + 4 + 24) + (24 + 24))


def test_a_tied_name_is_not_shown_as_a_flag(autopar):
    program = autopar.write(layers(1).replace("ap.param", 'ap.param, ap.tied = ["twin"]'))
    text = explain(autopar, program, *TRAIN)
    assert "--optimizer=sgd" in text
    assert "twin" not in text
