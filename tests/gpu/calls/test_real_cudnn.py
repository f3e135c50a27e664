"""The real cuDNN compiles our graphs, with no device. $AUTOPAR_REAL_CUDNN is real_cudnn.c."""

import os
import subprocess

import pytest
from harness import Autopar
from llama import DP, TP, Llama
from padded import CONVNET, PACKED, PROGRAM, SPLITS, TRAIN

CAPABILITIES = [80, 90, 100]
# Every layer makes the same calls, so one stands for all.
LLAMA_8B = Llama(1, 4096, 14336, 32, 8, 128256, seq=8192, batch=32)
LLAMA_70B = Llama(1, 8192, 28672, 64, 8, 128256, seq=8192, batch=32)
DATA_PARALLEL = ["--mesh=dp=8", *DP, "--zero=3", "--micro-batches=4"]


def tensor_parallel(ranks):
    return [f"--mesh=dp=2,tp={ranks}", *DP, *TP, "--sequence-parallel=tp", "--micro-batches=8"]


# With the batch, the heads and the key/value heads of a call.
LLAMAS = [
    (LLAMA_8B, DATA_PARALLEL, "batch=1 heads=32/8"),
    (LLAMA_8B, tensor_parallel(4), "batch=2 heads=8/2"),
    (LLAMA_70B, DATA_PARALLEL, "batch=1 heads=64/8"),
    (LLAMA_70B, tensor_parallel(8), "batch=2 heads=8/1"),
    (Llama(), ["--mesh=dp=2,tp=2", *DP, *TP], "batch=4 heads=2/1"),
]


# The depths of the keys and the values, the attributes, and the flags.
LONG = [
    ((128, 128, "causal, window = 512"), ["--mesh=cp=2", "--context-method=gather"]),
    ((64, 64, "window = 65"), []),
    ((128, 128, "causal, window = 512, softcap = 50.0"), []),
    ((192, 128, "causal"), []),
]


def long_attention(depth, value_depth, attributes):
    ids = "tensor<1x4096xi64>"
    operands, types = (", %ids, %ids", f", {ids}, {ids}") if "documents" in attributes else ("", "")
    q, k, v, out = (
        f"tensor<1x{heads}x4096x{size}xf32>"
        for heads, size in ((8, depth), (2, depth), (2, value_depth), (8, value_depth))
    )
    return f"""func.func @main(%q: {q} {{ap.param}}, %k: {k} {{ap.param}}, %v: {v} {{ap.param}},
    %ids: {ids}) -> tensor<f32> {{
  %0 = ap.attention %q, %k, %v{operands} {{{attributes}}} : ({q}, {k}, {v}{types}) -> {out}
  %1 = ap.reduce %0 {{kind = "sum", dims = [0, 1, 2, 3]}} : ({out}) -> tensor<f32>
  return %1 : tensor<f32>
}}"""


def compile_graphs(capability, *plans):
    command = [os.environ["AUTOPAR_REAL_CUDNN"], str(capability), *plans]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)


def compiled(capability, *plans):
    done = compile_graphs(capability, *plans)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_plan(autopar, name, program, *flags):
    autopar.succeed("compile", program, *TRAIN, "--target=cuda", *flags, "-o", name)
    return autopar.folder / name


@pytest.fixture(scope="module")
def autopar(tmp_path_factory):
    return Autopar(tmp_path_factory.mktemp("plans"))


@pytest.fixture(scope="module")
def llama_plans(autopar):
    return [
        write_plan(autopar, f"llama{i}", model.write(autopar), *flags)
        for i, (model, flags, _) in enumerate(LLAMAS)
    ]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_cases_of_the_unit_tests(capability):
    lines = compiled(capability)
    assert "compiled forward" in lines and "compiled backward" in lines
    assert f"mask kernels for sm_{capability}" in lines


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_llamas(llama_plans, capability):
    lines = compiled(capability, *llama_plans)
    for model, _, block in LLAMAS:
        sizes = f"queries={model.seq} keys={model.seq} depth={model.hidden // model.heads}"
        for direction in ("forward", "backward"):
            assert f"compiled {direction} {block} {sizes}" in lines


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_program_with_padding(autopar, capability):
    plans = [write_plan(autopar, name, PROGRAM, *flags) for name, flags in SPLITS.items()]
    assert compiled(capability, *plans).count("compiled backward") >= len(plans)


def test_windows_caps_depths_and_zigzag_pieces(autopar):
    plans = [
        write_plan(autopar, f"long{i}", autopar.write(long_attention(*sizes)), *flags)
        for i, (sizes, flags) in enumerate(LONG)
    ]
    lines = compiled(90, *plans)
    assert "compiled backward batch=1 heads=8/2 queries=1024 keys=1535 " in lines
    assert lines.count("compiled backward") >= len(plans)


@pytest.mark.parametrize("capability", [90, 100])
def test_documents(autopar, capability):
    long = autopar.write(long_attention(128, 128, "causal, documents"))
    plans = [write_plan(autopar, f"packed{i}", x) for i, x in enumerate([PACKED, long])]
    assert compiled(capability, *plans).count("compiled backward") == len(plans)


@pytest.mark.parametrize("precision", [[], ["--tf32"], ["--amp=bf16"]])
def test_convolutions(autopar, precision):
    autopar.succeed(
        "compile", CONVNET, "--optimizer=none", "--target=cuda", *precision, "-o", "cnn"
    )
    for capability in CAPABILITIES:
        assert compiled(capability, autopar.folder / "cnn").count("compiled convolution") == 11


def test_a_graph_that_cudnn_refuses_fails_the_check(llama_plans):
    done = compile_graphs(990, llama_plans[-1])
    assert done.returncode == 1
    assert "refused forward" in done.stdout and "on sm_990" in done.stderr
